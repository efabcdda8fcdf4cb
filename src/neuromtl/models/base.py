"""The ``Model`` interface, its argument (``Problem``) and result (``Trained``), and training in batches of fits."""

import gc
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from math import ceil, inf
from typing import Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor

from neuromtl.components import Component
from neuromtl.data.cohort import Cohort
from neuromtl.data.readers.limits import get_physical_memory
from neuromtl.data.series import Series
from neuromtl.errors import InputError
from neuromtl.features.base import Features
from neuromtl.fits import Fits, Split, Splits, State, get_prediction_indices
from neuromtl.models.engine import Engine
from neuromtl.object_hashing import compute_class_digest
from neuromtl.tasks import Task


@dataclass(frozen=True, eq=False)
class FeatureMatrix:
    """A ``[subject, feature]`` matrix: the selected ``columns`` of ``base``, copied only when ``values`` is called."""

    base: Tensor
    columns: Tensor | None = None
    #: Tensors that a model has computed from the matrix, for reuse between inner and outer fits.
    derived_cache: dict[object, Tensor] = field(default_factory=dict)
    #: Whether the matrix is the same for every fold of the study.
    is_shared: bool = False
    #: Whether the columns are coordinates in the linear span of the training subjects' feature vectors.
    is_span: bool = False

    @property
    def feature_count(self) -> int:
        return self.base.shape[1] if self.columns is None else len(self.columns)

    @property
    def device(self) -> torch.device:
        return self.base.device

    @property
    def dtype(self) -> torch.dtype:
        return self.base.dtype

    def values(self) -> Tensor:
        return self.base if self.columns is None else self.base[:, self.columns.to(self.base.device)]

    def get_columns(self, columns: Tensor | slice | None) -> Tensor:
        """Return ``values()[:, columns]``, or all of ``values()`` for None."""
        if columns is None:
            return self.values()
        return self.base[:, columns if self.columns is None else self.columns.cpu()[columns]]

    def copy_rows(self, rows: Tensor) -> Tensor:
        """Return a copy of the rows of ``values()`` at the indices ``rows``."""
        return self.values().index_select(0, rows.to(self.device))

    def combine_rows(self, weights: Tensor) -> Tensor:
        """Return ``weights @ values()`` in the dtype of the features. The last axis of ``weights`` is ``subject``."""
        return weights.to(self.device, self.dtype) @ self.values()


@dataclass(frozen=True)
class Problem:
    """The fits to train, with their feature matrices and targets."""

    matrices: Sequence[FeatureMatrix]
    #: ``[permutation, subject, task]``, float64. NaN, in every permutation, where a subject is not in a task.
    targets: Tensor
    tasks: tuple[Task, ...]
    fits: Fits
    #: Whether the loss should give cases and controls the same total weight.
    balanced: bool = False
    #: ``[subject]`` family indices, or None if all subjects are independent.
    groups: Tensor | None = None
    #: The time series, for a model that ``reads_series``.
    series: Series | None = None

    @classmethod
    def create_single_fit(
        cls, x: Tensor, targets: Tensor, tasks: Sequence[Task], settings: Mapping[str, float], seed: int = 0
    ) -> Self:
        """Return a problem with one fit on all of ``x`` ``[subject, feature]`` and ``targets`` ``[subject, task]``."""
        train_mask = np.ones(len(x), bool)
        fits = Fits.from_splits([Split(train_mask, ~train_mask, seed, "final")], settings)
        return cls([FeatureMatrix(x)], targets.double().cpu()[None], tuple(tasks), fits)

    @property
    def device(self) -> torch.device:
        return self.matrices[0].device

    @cached_property
    def membership(self) -> Tensor:
        """The ``[subject, task]`` mask of the subjects in each task."""
        return ~self.targets[0].isnan()

    def get_prediction_indices(self, split_index: int) -> tuple[Tensor, Tensor]:
        """Return the subject indices and task indices of the test (subject, task) pairs of split ``split_index``."""
        return get_prediction_indices(self.membership, self.fits.splits[split_index].test)

    def create_empty_scores(self) -> Tensor:
        """Return a ``[fit, prediction]`` tensor of NaN, sized for the split with most test (subject, task) pairs."""
        prediction_count = (self.fits.splits.test * self.membership.sum(1)).sum(1).max()
        return torch.full((len(self.fits), int(prediction_count)), torch.nan, dtype=torch.float64)

    def select_task(self, task: int) -> Self:
        """Return the same fits restricted to the task at index ``task``, training on its subjects only."""
        task_mask = self.membership[:, task].numpy()
        splits = Splits(replace(split, train=split.train & task_mask) for split in self.fits.splits)
        fits = replace(self.fits, splits=splits)
        return replace(self, targets=self.targets[..., task : task + 1], tasks=(self.tasks[task],), fits=fits)


@dataclass(frozen=True)
class Trained:
    """The results of training several fits together. A prediction is a (test subject, task) pair.

    Attributes:
        scores: ``[fit, prediction]`` in the order of ``Problem.get_prediction_indices``, padded with NaN. In the
            target's unit for a continuous task; higher for cases in a binary task.
        state: maps a fit index to the state that ``Model.predict`` takes.
        warning_masks: ``[fit]`` masks of affected fits, keyed by a warning text that completes "3 fits ...".
        curves: ``[fit, step]`` training histories, by name.
        nonzero: ``[fit, task]`` counts of nonzero weights, for a sparse model.
        probe_scores: outputs for feature-shuffled training subjects (see ``probes``), if the model discards states.
        column_weights: maps a fit index and column indices to ``[task, column]`` weights, for a linear model that
            computes them faster than its whole ``state``.
        single_task_scores: ``scores`` without the transfer from other targets, for a model that adds it as a term.
    """

    scores: Tensor
    state: Callable[[int], State]
    warning_masks: dict[str, Tensor] = field(default_factory=dict)
    curves: dict[str, Tensor] = field(default_factory=dict)
    nonzero: Tensor | None = None
    probe_scores: Tensor | None = None
    column_weights: Callable[[int, Tensor], Tensor] | None = None
    single_task_scores: Tensor | None = None

    def convert_states(self, convert: Callable[[State], State]) -> Self:
        """Return a copy whose ``state`` is passed through ``convert``."""
        return replace(self, state=lambda fit: convert(self.state(fit)))


def encode_grid(grid: list[dict[str, Any]]) -> dict[str, Tensor]:
    """Return each setting's ``[candidate]`` values as ``Fits.settings`` holds them: text becomes an index."""
    columns = {name: [point[name] for point in grid] for name in grid[0]}
    for name, values in columns.items():
        if any(isinstance(value, str) for value in values):
            columns[name] = [values.index(value) for value in values]
    return {name: torch.tensor(values, dtype=torch.float64) for name, values in columns.items()}


class Model(Component):
    """Base class of the options of the config group ``model``. A subclass implements ``train`` and ``predict``."""

    config_group: ClassVar[str] = "model"
    #: Whether tasks are trained independently, so that hyperparameters can be selected per task.
    separable: ClassVar[bool] = False
    #: The names of the per-fit settings. A list of values for any of them is searched by inner cross-validation.
    tunable: ClassVar[tuple[str, ...]] = ()

    def grid(self) -> list[dict[str, float]]:
        """Return the candidates: a ``{setting: value}`` for each combination of the ``tunable`` settings' values."""
        values = (getattr(self, name) for name in self.tunable)
        axes = (value if isinstance(value, tuple) else (value,) for value in values)
        return [dict(zip(self.tunable, point, strict=True)) for point in itertools.product(*axes)]

    def group_tasks(self, tasks: tuple[Task, ...]) -> list[list[int]]:
        """Return lists of indices into ``tasks`` tuned together: one list per task if ``separable``, else one list."""
        return [[index] for index in range(len(tasks))] if self.separable else [list(range(len(tasks)))]

    def uses_transfer(self, tasks: tuple[Task, ...]) -> bool:
        """Return whether the inner folds learn a term that adds other targets' scores to those of ``tasks``."""
        return False

    def adapt_to_cohort(self, cohort: Cohort) -> Self:
        """Return the model with any settings that depend on ``cohort`` resolved."""
        return self

    def check(self, cohort: Cohort) -> None:
        """Raise ``InputError`` if the model does not support ``cohort``."""

    @property
    def reads_series(self) -> bool:
        """Whether ``train`` reads ``Problem.series``, and ``predict`` takes a ``Series`` in place of features."""
        return False

    def adapt_features(self, features: Features, cohort: Cohort) -> tuple[Features, list[str]]:
        """Return the part of ``features`` that this model can read, and a note to the user for each change."""
        return features, []

    def check_features(self, features: Features, cohort: Cohort) -> None:
        """Raise ``InputError`` if the model cannot read ``features``, which are adapted to ``cohort``."""

    def compute_code_digest(self) -> str | None:
        """Return the digest of the user's code that this model runs, or None if there is none."""
        return compute_class_digest(self)

    def describe_for_storage(self) -> dict[str, Any]:
        """Return the config that a saved model stores."""
        return self.describe()

    def attach_network(self, network: Any) -> Self:
        """Return this saved model with the user's ``network`` class, which may be None. Only ``torch`` takes one."""
        if network is not None:
            raise InputError(f"network= is for a run of model=torch, and this one has model={self.name}. Omit it.")
        return self

    def validation_share(self) -> float:
        """Return the fraction of each training set to hold out for early stopping."""
        return 0.0

    def bytes_per_fit(self, problem: Problem, width: int, itemsize: int) -> float:
        """Return the estimated bytes of one fit on ``width`` features of ``itemsize`` bytes, to size fit batches."""
        return itemsize * width * len(problem.tasks)

    def train(self, problem: Problem, engine: Engine) -> Trained:
        """Train each of ``problem.fits`` on its training subjects only, and score its test subjects."""
        raise NotImplementedError

    def predict(self, state: State, x: Tensor) -> Tensor:
        """Return ``[subject, task]`` scores (target values, or higher for cases) for ``x`` ``[subject, feature]``."""
        raise NotImplementedError

    def weights(self, state: State, x: Tensor, membership: Tensor) -> Tensor:
        """Return the ``[task, feature]`` gradient of ``predict`` at ``x``, averaged over each task's subjects.

        ``x`` is ``[subject, feature]``, and ``membership`` the ``[subject, task]`` mask of the subjects in each task.
        """
        x = x.detach().requires_grad_()
        with torch.enable_grad():
            means = (self.predict(state, x) * membership).sum(0) / membership.sum(0)
            return torch.stack([torch.autograd.grad(mean, x, retain_graph=True)[0].sum(0) for mean in means])

    def get_probe_mask(self, membership: Tensor) -> Tensor | None:
        """Return the ``[subject, task]`` mask of the subjects to shuffle into probes: by default, ``membership``.

        Probes estimate a fit's mean output for new subjects. A model with an unpenalised intercept may return None.
        """
        return membership

    def get_sharing_warning(self) -> str | None:
        """Return a warning for a user who distributes the saved model, or None."""
        return None

    def gate_use(self, state: State, x: Tensor, membership: Tensor) -> Tensor | None:
        """Return MMoE's ``[task, expert]`` gate weights, averaged over each task's subjects, or None without gates."""
        return None


class NeuralModel(Model):
    """A model that Lightning trains from a random initialisation, so several seeds can form an ensemble.

    Its binary scores are logits. Those of any other model are calibrated by inner cross-validation.
    """


class PathModel(Model):
    """A sparse model whose fits on one split and permutation warm-start each other, so they are trained together."""


class LeaveOutModel(Model):
    """A model tuned by closed-form scores that leave out one subject or family at a time, instead of by inner folds."""


class FeatureSetModel(Model):
    """A model that predicts from named subsets of the features, such as CPM's positive and negative edges."""

    def get_feature_sets(self, state: State) -> dict[str, Tensor]:
        """Return the ``[task, feature]`` mask of each subset of features in one fit's ``state``, by name."""
        raise NotImplementedError


def _compute_max_chunk_size(model: Model, problem: Problem, engine: Engine) -> int:
    feature_count = max(problem.matrices[index].feature_count for index in problem.fits.matrix.unique().tolist())
    fit_bytes = model.bytes_per_fit(problem, feature_count, engine.dtype.itemsize)
    max_bytes = get_physical_memory() if engine.device.type == "cpu" else inf
    if fit_bytes > max_bytes:
        raise InputError(
            f"One fit of model={model.name} on {feature_count:,} features needs about {fit_bytes / 2**30:,.0f} GiB, "
            f"but this machine has {max_bytes / 2**30:,.0f} GiB. Use a smaller model or fewer features."
        )
    return max(1, int(min(engine.memory, max_bytes) // fit_bytes))


def train_in_chunks(model: Model, problem: Problem, engine: Engine) -> Iterator[tuple[Tensor, Trained]]:
    """Train fits in batches; yield each one's fit indices and results. Raise InputError if a fit exceeds memory."""
    fit_count = len(problem.fits)
    max_chunk_size = _compute_max_chunk_size(model, problem, engine)
    # Fits with the same group index must be in the same chunk.
    group = torch.arange(fit_count)
    if isinstance(model, PathModel):
        group = problem.fits.split * len(problem.targets) + problem.fits.permutation_index
    start = 0
    while start < fit_count:
        chunk_count = ceil((fit_count - start) / max_chunk_size)
        stop = int(torch.searchsorted(group, group[start + (fit_count - start - 1) // chunk_count], right=True))
        indices = torch.arange(start, stop)
        chunk_engine = engine.rescale_progress(start / fit_count, stop / fit_count)
        try:
            trained = model.train(replace(problem, fits=problem.fits.take(indices)), chunk_engine)
        except torch.OutOfMemoryError:
            if max_chunk_size == 1 or group[start] == group[stop - 1]:
                raise InputError(
                    f"The GPU ran out of memory on a single fit of model={model.name}, with a budget of "
                    f"{engine.memory / 1e9:.1f} GB. Use fewer features, a smaller model, or trainer.accelerator=cpu."
                ) from None
            max_chunk_size = max(1, min(max_chunk_size, len(indices)) // 2)
        else:
            yield indices, trained
            del trained
            chunk_engine.progress(1.0)
            start = stop
            continue
        # The failed Trainer and its tensors form a reference cycle.
        gc.collect()
