"""The parts of a study that can run in any order and in any process. Each is saved to its own checkpoint file."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from torch import Tensor

from neuromtl.data.cohort import Cohort
from neuromtl.errors import InputError
from neuromtl.fits import Split, State
from neuromtl.models.base import FeatureMatrix
from neuromtl.models.engine import Engine
from neuromtl.statistics.permutations import create_permuted_targets
from neuromtl.study.design import Design
from neuromtl.study.fitting.chunks import read_inputs, run_chunk, run_within_memory
from neuromtl.study.fitting.lesions import Lesion, plan_lesions, run_lesion
from neuromtl.study.fitting.results import ChunkResult
from neuromtl.study.outputs.storage import load_state, save_state
from neuromtl.study.preparation import adapt_design
from neuromtl.study.run_folder import RunFolder


@dataclass
class Study:
    """A validated cohort, design and splits. ``inputs`` caches the raw ``[subject, feature]`` matrix, or is None."""

    cohort: Cohort
    design: Design
    splits: list[Split]
    inputs: FeatureMatrix | None = None

    @cached_property
    def targets(self) -> Tensor:
        """The ``[permutation, subject, task]`` targets of the permutation test. Permutation 0 is the true targets."""
        return create_permuted_targets(self.cohort, self.splits, self.design.permutations, self.design.seed)


@dataclass(frozen=True)
class WorkUnit(ABC):
    """An independent part of a study, saved at ``path``. Its ``index`` within its subclass determines its shard."""

    study: Study
    path: Path
    index: int

    @abstractmethod
    def run(self, engine: Engine) -> Any:
        """Return the result that ``save`` stores and ``load`` reads: by default a nested dictionary of tensors."""

    def save(self, result: Any) -> None:
        save_state(self.path, result)

    def load(self) -> Any:
        return load_state(self.path)


@dataclass(frozen=True)
class FoldChunkUnit(WorkUnit):
    """The work unit that trains one chunk: the inner and outer fits of ``splits``."""

    splits: list[Split]

    def run(self, engine: Engine) -> ChunkResult:
        study = self.study
        if study.inputs is None:
            study.inputs = read_inputs(study.cohort, study.design, engine)
        try:
            return run_within_memory(study.cohort, study.inputs, study.targets, study.design, self.splits, engine)
        except InputError:
            if self.splits[0].role != "stacking":
                raise
            # Half of the subjects can be too few for the model. Only the gain over the covariates is then undefined.
            return ChunkResult([], 0, {}, {"features": 0.0, "train": 0.0})

    def save(self, result: ChunkResult) -> None:
        try:
            save_state(self.path, result.to_state())
        except InputError as error:
            # If an estimator cannot be stored safely, the run keeps its scores and has no saved model.
            for fold in result.folds:
                fold.fits = [{"unsaved": str(error)} for _ in fold.fits]
            save_state(self.path, result.to_state())

    def load(self) -> ChunkResult:
        return ChunkResult.from_state(load_state(self.path), self.splits)


class FallbackModelUnit(WorkUnit):
    """Trains a second final model on connectome edges alone, for new scans without time series or extra inputs."""

    def run(self, engine: Engine) -> State:
        cohort = self.study.cohort.keep_edges_only()
        design, _ = adapt_design(cohort, self.study.design)
        inputs = read_inputs(cohort, design, engine)
        (result,) = run_chunk(cohort, inputs, self.study.targets[:1], design, self.study.splits[:1], engine).folds
        return {"fits": result.fits, "calibration": result.calibration, "margins": result.margins}

    def save(self, result: State) -> None:
        try:
            save_state(self.path, result)
        except InputError as error:
            save_state(self.path, {"unsaved": str(error)})


@dataclass(frozen=True)
class LesionUnit(WorkUnit):
    """Cross-validates without one brain network, or with it alone, computing the reduced connectomes only once."""

    lesion: Lesion

    def run(self, engine: Engine) -> State:
        study = self.study
        # Lesions run after all fold chunks, and need the memory for their own inputs.
        study.inputs = None
        return run_lesion(study.cohort, study.design, study.splits, self.lesion, replace(engine, log=None))


def create_work_units(study: Study, run: RunFolder, chunks: list[list[int]]) -> list[WorkUnit]:
    """Return the study's work units in execution order. ``chunks`` holds each chunk's indices into ``study.splits``."""
    # The file numbers are part of the run format: fold chunks, then lesions, then the fallback model.
    units: list[WorkUnit] = []
    for index, chunk in enumerate(chunks):
        splits = [study.splits[split_index] for split_index in chunk]
        units.append(FoldChunkUnit(study, run.get_checkpoint_path(len(units)), index, splits))
    for index, lesion in enumerate(plan_lesions(study.cohort, study.design)):
        units.append(LesionUnit(study, run.get_checkpoint_path(len(units)), index, lesion))
    if study.design.features.get_extra_inputs(study.cohort):
        # It directly follows the final model's chunk, so that a study that cannot produce a model fails early.
        units.insert(1, FallbackModelUnit(study, run.get_checkpoint_path(len(units)), 0))
    return units


def load_results(units: list[WorkUnit]) -> tuple[ChunkResult, dict[Lesion, State]]:
    """Return ``(all chunks' results merged, with the final model's first, {lesion: its predictions and warnings})``."""
    merged = ChunkResult.merge([unit.load() for unit in units if isinstance(unit, FoldChunkUnit)])
    final = merged.folds[0]
    for fallback in (unit.load() for unit in units if isinstance(unit, FallbackModelUnit)):
        if "unsaved" in fallback:
            final.fits = [fallback for _ in final.fits]
        final.fallback = None if "unsaved" in final.fits[0] else fallback
    return merged, {unit.lesion: unit.load() for unit in units if isinstance(unit, LesionUnit)}
