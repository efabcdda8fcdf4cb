"""The results of an outer fold and of a chunk of folds."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Self

import torch
from torch import Tensor

from neuromtl.fits import Split, State


@dataclass
class FoldResult:
    """The results of one outer fold. The field names are keys of the checkpoint format.

    Attributes:
        candidate, calibration, threshold: by task, the chosen hyperparameter index, Platt coefficients and case cutoff.
        quality, nonzero: ``[candidate, task]`` inner-fold scores, and a sparse model's nonzero weight counts.
        used: ``[task, edge]`` mask of the edges that its model reads; ``[task, 1]`` where that is all of them.
        predictions: ``[prediction]`` for its test subjects, in the order of subject, then task.
        decision_scores: ``[permutation, prediction]`` test outputs, standardised by the training subjects' outputs.
        score_unit: ``[task]``, the divisor of the true targets' decision scores. It is inf for a constant model.
        alone: the ``[2, prediction]`` predictions and decision scores without the pretrained model's prior, if any.
        single_task: like ``alone``, without the other targets, if the study compares them.
        transfer: ``[task, source]``, the signed SD of each source's part in a task's score, in SDs of its target.
        imaging: an out-of-sample decision score (or NaN) for each (subject, task), training subjects included, for
            stacking with the covariates.
        views: ``[prediction]``, the part of the decision scores that comes from each view (named feature subset).
        fits: for the final fold, the state of each fit of the saved model.
        fallback: for the final fold, the ``fits`` and ``calibration`` of the model for scans with only edges.
        maps: for the final fold and split-half fits, ``[task, edge]`` weights, Haufe patterns and p-values.
        projections: for a split-half fit, the ``[task, subject]`` dot products of its pattern with others' edges.
        sets: ``[task, edge]`` masks of the edges that its model selected, such as CPM's two networks.
        gates: for the final fold of a gated network, ``[task, expert]`` mean gate weights.
    """

    split: Split
    candidate: Tensor
    quality: Tensor
    calibration: Tensor
    threshold: Tensor
    nonzero: Tensor | None
    used: Tensor
    predictions: Tensor = field(default_factory=lambda: torch.empty(0))
    decision_scores: Tensor = field(default_factory=lambda: torch.empty(0))
    score_unit: Tensor | None = None
    alone: Tensor | None = None
    single_task: Tensor | None = None
    transfer: Tensor | None = None
    imaging: Tensor | None = None
    views: dict[str, Tensor] = field(default_factory=dict)
    curves: dict[str, Tensor] = field(default_factory=dict)
    fits: list[State] = field(default_factory=list)
    fallback: State | None = None
    maps: dict[str, Tensor] = field(default_factory=dict)
    projections: Tensor | None = None
    sets: dict[str, Tensor] = field(default_factory=dict)
    gates: Tensor | None = None


@dataclass(frozen=True)
class ChunkResult:
    """The results of several folds, their number of fits, and the number of fits with each warning."""

    folds: list[FoldResult]
    fit_count: int
    warning_counts: dict[str, int]
    seconds: dict[str, float]

    @classmethod
    def merge(cls, chunks: list[Self]) -> Self:
        folds = [fold for chunk in chunks for fold in chunk.folds]
        counts = sum((Counter(chunk.warning_counts) for chunk in chunks), Counter[str]())
        seconds = {stage: sum(chunk.seconds[stage] for chunk in chunks) for stage in chunks[0].seconds}
        return cls(folds, sum(chunk.fit_count for chunk in chunks), dict(counts), seconds)

    def to_state(self) -> State:
        """Return the results as a nested dictionary to checkpoint, without the splits, which can be recomputed."""
        folds = [{key: value for key, value in vars(fold).items() if key != "split"} for fold in self.folds]
        return {"folds": folds, "fits": self.fit_count, "faults": self.warning_counts, "seconds": self.seconds}

    @classmethod
    def from_state(cls, state: State, splits: list[Split]) -> Self:
        # A chunk of stacking splits that could not be trained has no results.
        folds = [FoldResult(split, **fold) for split, fold in zip(splits, state["folds"], strict=False)]
        return cls(folds, state["fits"], state["faults"], state["seconds"])


def filter_scored_folds(results: list[FoldResult]) -> list[FoldResult]:
    return [result for result in results if result.split.role == "score"]
