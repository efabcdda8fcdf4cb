"""Borrowing: ``model=centralized_ridge`` uses the predictions of pretrained ("source") models as its prior mean."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from neuromtl.data.cohort import Cohort
from neuromtl.data.covariates import get_metadata_key
from neuromtl.data.participants.classes import check_classes, check_sexes, match_classes
from neuromtl.errors import InputError
from neuromtl.features.covariates import check_pretrained_covariates
from neuromtl.features.pipeline import list_covariate_entries
from neuromtl.models.linear.centralized_ridge import CentralizedRidge
from neuromtl.models.linear.coupled_system import SourcePredictions
from neuromtl.study.design import Design
from neuromtl.study.outputs.saved_model import SavedModel, predict_sources
from neuromtl.study.outputs.value_ranges import ValueRange, check_unit
from neuromtl.tasks import Task, group_by_name


def compute_source_predictions(sources: Sequence[SavedModel], cohort: Cohort) -> tuple[SourcePredictions, list[str]]:
    """Return the predictions of ``sources`` with prior slopes, and notes; ``InputError`` if classes or units differ."""
    slope, std = torch.cat([source.skill for source in sources if source.skill is not None]).T
    scores = predict_sources(sources, cohort)
    task_counts = [len(source.tasks) for source in sources]
    factors = []
    parts = zip(sources, scores.split(task_counts, 1), (slope > 0).split(task_counts), strict=True)
    for number, (source, source_scores, predictive_mask) in enumerate(parts, 1):
        with identify_run_in_errors(number, len(sources)):
            _check_source_covariates(source, cohort)
            factors.append(_match_tasks(cohort, source, source_scores, predictive_mask))
    factor = torch.cat(factors, 1)
    # Several scores for one task are averaged, weighted by the variance that each explained in its run.
    weights = torch.nn.functional.normalize((factor != 0) * (slope * std).square(), p=1, eps=1e-300)
    prior = factor * weights * slope
    scale = (slope / std).where(slope > 0, 0.0)
    # A matching score has already used its run's other targets, which would only add variance in a small cohort.
    is_unmatched = torch.cat([~part.any(1, keepdim=True).expand_as(part) for part in factors], 1)
    names = tuple(f"pretrained {title}" for title in list_source_titles(sources))
    predictions = SourcePredictions(scores, prior, scale, is_unmatched & (slope > 0), names)
    notes = _describe_prior(cohort.tasks, sources, prior, slope > 0)
    messages = dict.fromkeys(message for source in sources for message in source.list_imputation_warnings(cohort))
    return predictions, [*notes, *(f"Borrowing: {message}" for message in messages)]


def list_source_titles(sources: Sequence[SavedModel]) -> list[str]:
    """Return the title of every task of ``sources``, with its run's number if there are several runs."""
    return [
        task.title + (f" (run {number})" if len(sources) > 1 else "")
        for number, source in enumerate(sources, 1)
        for task in source.tasks
    ]


@contextmanager
def identify_run_in_errors(number: int, run_count: int) -> Iterator[None]:
    """Prefix an ``InputError`` with the 1-based ``number`` of its pretrained run, if ``run_count`` is above 1."""
    try:
        yield
    except InputError as error:
        if run_count == 1:
            raise
        raise InputError(f"Pretrained run {number} of {run_count}: {error}") from None


def remove_source_model(cohort: Cohort, design: Design) -> Design:
    assert isinstance(design.model, CentralizedRidge)
    return replace(design, model=design.model.attach_source_predictions(None).adapt_to_cohort(cohort), pretrained=())


def _check_source_covariates(source: SavedModel, cohort: Cohort) -> None:
    """Raise ``InputError`` if ``source``, or a model that it borrows from, reads a covariate that reveals a target."""
    for model, matched in source.iterate_models(cohort):
        used_keys = model.get_used_metadata(matched)
        entries = list_covariate_entries(model.features)
        check_pretrained_covariates(matched, [entry for entry in entries if get_metadata_key(entry) in used_keys])


def _match_tasks(cohort: Cohort, source: SavedModel, scores: Tensor, predictive_mask: Tensor) -> Tensor:
    """Return the ``[task, source task]`` change of a target per unit of a source's target; 0 if they do not match."""
    factor = scores.new_zeros(len(cohort.tasks), len(source.tasks))
    for index, task in enumerate(cohort.tasks):
        source_index = _find_source_task(task, source)
        if source_index is None or not predictive_mask[source_index]:
            continue
        source_task = source.tasks[source_index]
        check_classes(source_task, task, declared=True)
        check_sexes(source_task, task, cohort.targets[:, index], cohort.subjects["sex"].to_numpy())
        if not task.kind.is_classification:
            source_range = source.target_ranges.get(source_task.title)
            _check_target_unit(task, cohort.targets[:, index], source_range, scores[:, source_index].numpy())
        factor[index, source_index] = 1
    for task, indices in group_by_name(cohort.tasks):
        if not task.kind.is_multiclass or factor[indices].any():
            continue
        for source_index, source_task in enumerate(source.tasks):
            if predictive_mask[source_index] and source_task.kind.is_classification and not source_task.label:
                signs = scores.new_tensor(match_classes(source_task, [cohort.tasks[index] for index in indices]))
                # Classes on one side divide its probability equally. Their sizes would include test subjects' labels.
                factor[indices, source_index] = signs / (signs[:, None] == signs).sum(1)
    return factor


def _describe_prior(
    tasks: Sequence[Task], sources: Sequence[SavedModel], prior: Tensor, predictive_mask: Tensor
) -> list[str]:
    run, possessive = ("run", "run's") if len(sources) == 1 else ("runs", "runs'")
    if not predictive_mask.any():
        return [f"No task of the earlier {run} clearly beat chance within sites, so nothing is borrowed."]
    titles = np.array(list_source_titles(sources))
    predictive = ", ".join(titles[predictive_mask.numpy()])
    notes = []
    for task, slopes in zip(tasks, prior.numpy(), strict=True):
        if slopes.any():
            matched = [f"{'not ' * int(slopes[index] < 0)}{titles[index]}" for index in slopes.nonzero()[0]]
            notes.append(f"{task.title} starts from the earlier {possessive} score for {' and '.join(matched)}.")
        else:
            notes.append(
                f"{task.title} has no score of its own in the earlier {run}, and may use those for: {predictive}."
            )
    return notes


def _check_target_unit(
    task: Task, target: np.ndarray, source_range: ValueRange | None, source_predictions: np.ndarray
) -> None:
    if source_range is None and np.nanstd(source_predictions) > np.nanstd(target):
        # A format 2 model without its run has no range. Its predictions vary less than its targets did.
        source_range = ValueRange.from_values(source_predictions)
    remedy = "rename the column and its task, so that the pretrained run's score is only one more input"
    check_unit(f"The target of task {task.title}", target, source_range, remedy, fits_intercept=True)


def _find_source_task(task: Task, source: SavedModel) -> int | None:
    """Return the index of the source task of the same kind with the same title, else the same target; or None."""
    candidates = {index: other for index, other in enumerate(source.tasks) if other.kind == task.kind}
    quantity = task.quantity.casefold()
    same_title = [index for index, other in candidates.items() if other.title.casefold() == task.title.casefold()]
    if source.data.get("split_by") and source.data.get("target"):
        # Such tasks are named after their groups instead of the predicted quantity.
        same_title = [index for index in same_title if candidates[index].quantity.casefold() == quantity]
    if same_title:
        return same_title[0]
    same_quantity = [
        index
        for index, other in candidates.items()
        if quantity
        and quantity in (other.name.casefold(), other.quantity.casefold())
        # One column can hold several diagnoses.
        and (not task.cases or not other.cases or set(task.cases) == set(other.cases))
    ]
    return same_quantity[0] if len(same_quantity) == 1 else None
