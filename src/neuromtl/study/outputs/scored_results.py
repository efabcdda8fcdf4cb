"""Restricts a study's results to its scored tasks, so that no table or statistic includes an auxiliary task."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from neuromtl.data.cohort import Cohort
from neuromtl.fits import State, get_prediction_indices
from neuromtl.study.fitting.results import FoldResult, filter_scored_folds

#: The fields of ``FoldResult`` that are indexed by task, and that axis. ``transfer`` keeps all its source columns.
TASK_AXES = {
    "candidate": 0,
    "quality": 1,
    "calibration": 0,
    "threshold": 0,
    "score_unit": 0,
    "nonzero": 1,
    "used": 0,
    "transfer": 0,
    "maps": 0,
    "projections": 0,
    "sets": 0,
    "gates": 0,
}
#: The fields whose last axis is the prediction.
PREDICTION_FIELDS = ("predictions", "decision_scores", "alone", "single_task", "views")


def select_scored_results(cohort: Cohort, results: list[FoldResult]) -> list[FoldResult]:
    """Return ``results`` as if ``cohort`` had only its scored tasks. Their ``fits`` and ``fallback`` are unchanged."""
    if cohort.scored_mask.all():
        return results
    task_mask = torch.from_numpy(cohort.scored_mask)
    membership = ~torch.from_numpy(cohort.targets).isnan()
    imaging_mask = task_mask.expand_as(membership)[membership]
    scored_results = []
    for result in results:
        prediction_mask = _get_prediction_mask(cohort, result)
        fields = {name: _select_values(getattr(result, name), axis, task_mask) for name, axis in TASK_AXES.items()}
        fields |= {name: _select_values(getattr(result, name), -1, prediction_mask) for name in PREDICTION_FIELDS}
        scored_results.append(replace(result, **fields, imaging=_select_values(result.imaging, 0, imaging_mask)))
    return scored_results


def select_scored_lesion(cohort: Cohort, results: list[FoldResult], state: State) -> State:
    """Return a lesion's ``state`` with the outputs of the scored tasks only. ``results`` give the folds."""
    masks = [_get_prediction_mask(cohort, result) for result in filter_scored_folds(results)]
    return state | {
        name: [values[..., mask] for values, mask in zip(state[name], masks, strict=True)]
        for name in state.keys() & PREDICTION_FIELDS
    }


def _get_prediction_mask(cohort: Cohort, result: FoldResult) -> Tensor:
    _, task = get_prediction_indices(~torch.from_numpy(cohort.targets).isnan(), result.split.test)
    return torch.from_numpy(cohort.scored_mask)[task]


def _select_values(values: Any, axis: int, mask: Tensor) -> Any:
    """Return the tensor or dictionary of tensors ``values`` at ``mask`` along ``axis``; unchanged if None or empty."""
    if isinstance(values, dict):
        return {name: _select_values(item, axis, mask) for name, item in values.items()}
    if values is None or not values.numel():
        return values
    return values.movedim(axis, 0)[mask].movedim(0, axis)
