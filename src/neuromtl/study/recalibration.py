"""Recalibrates a saved model to a new site, from that site's labelled subjects."""

from dataclasses import dataclass, field, replace

import numpy as np
import torch

from neuromtl.data.checks.overlap import TrainingScans
from neuromtl.data.cohort import Cohort
from neuromtl.errors import InputError
from neuromtl.statistics.calibration import compute_log_odds
from neuromtl.statistics.run_metrics import Recalibration
from neuromtl.study.fitting.recalibration import LocalSample
from neuromtl.study.outputs.saved_model import SavedModel
from neuromtl.tasks import Task, group_by_name

#: The minimum numbers of unrelated labelled subjects in a task, and in each of its classes.
MIN_GROUP_COUNT = 10
MIN_CLASS_GROUP_COUNT = 3


@dataclass(frozen=True)
class ModelOutputs:
    """A model's ``[subject, task]`` predictions and conformal margins for a cohort.

    After recalibration, labelled subjects have cross-validated values. Each fold's intercept depends on the other
    folds' targets, which biases r and AUROC downwards, so ``decision_scores`` has the outputs before recalibration.
    """

    model: SavedModel
    predictions: np.ndarray
    margins: np.ndarray
    decision_scores: np.ndarray | None = None
    recalibration: dict[str, Recalibration] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)


def recalibrate_model(model: SavedModel, cohort: Cohort, is_new: np.ndarray, seed: int) -> ModelOutputs:
    """Return ``model`` recalibrated to the labelled subjects in the mask ``is_new``, and its outputs for ``cohort``.

    ``cohort`` is in the model's regions. A task with too few subjects is unchanged; ``InputError`` if all are.
    """
    target_by_task = dict(zip(cohort.tasks, cohort.targets.T, strict=True))
    targets = np.full((len(cohort), len(model.tasks)), np.nan)
    for index, task in enumerate(model.tasks):
        if task in target_by_task and not task.auxiliary:
            targets[is_new, index] = target_by_task[task][is_new]
    groups = cohort.subjects["group"].factorize()[0]
    warnings = _remove_small_tasks(model.tasks, targets, groups)
    labelled_mask = np.isfinite(targets).any(1)
    if model.fallback and not model.features.get_supported_mask(cohort)[labelled_mask].all():
        model = _get_fallback_model(model)
        cohort = cohort.keep_edges_only()
        warnings.append("Labelled subjects lack a view or an input, so the recalibrated model uses edges alone.")
    decision_scores = model.predict_cohort(cohort)
    is_probability = np.array([task.kind.is_classification for task in model.tasks])
    decision_scores[:, is_probability] = compute_log_odds(decision_scores[:, is_probability])

    labelled = cohort.take(labelled_mask)
    fitted, samples, summaries = _fit_tasks(model, labelled, targets[labelled_mask], groups[labelled_mask], seed)
    if model.fallback:
        fallback, _, _ = _fit_tasks(
            _get_fallback_model(model), labelled.keep_edges_only(), targets[labelled_mask], groups[labelled_mask], seed
        )
        state = {**model.fallback, "calibration": fallback.calibration, "margins": fallback.margins}
        fitted = replace(fitted, fallback=state)
    if model.fingerprints is not None:
        fitted = replace(fitted, fingerprints=[*model.fingerprints, TrainingScans.from_cohort(labelled)])

    predictions = fitted.predict_cohort(cohort)
    margins = fitted.get_margins(cohort)
    for task, columns in group_by_name(model.tasks):
        if task.name in samples:
            cells = np.ix_(np.isfinite(targets[:, columns[0]]), columns)
            predictions[cells], margins[cells] = samples[task.name].cross_validate(fitted.coverage, seed)
            if np.isnan(margins[cells]).any():
                warnings.append(f"{task.name} has too few labelled subjects for {fitted.coverage:.0%} intervals.")
    return ModelOutputs(fitted, predictions, margins, decision_scores, summaries, warnings)


def compute_scores(model: SavedModel, cohort: Cohort) -> np.ndarray:
    """Return ``model``'s calibrated ``[subject, task]`` outputs before the link: logits, or target values."""
    # A continuous task's link is the identity.
    tasks = tuple(Task(task.title, "continuous") for task in model.tasks)
    return replace(model, tasks=tasks).predict_cohort(cohort)


def _fit_tasks(
    model: SavedModel, cohort: Cohort, targets: np.ndarray, groups: np.ndarray, seed: int
) -> tuple[SavedModel, dict[str, LocalSample], dict[str, Recalibration]]:
    """Return the model fitted to ``targets``, the sample of each labelled task, and each target column's summary."""
    scores = compute_scores(model, cohort)
    calibration = model.calibration.numpy().astype(float)
    margins = np.full(len(model.tasks), np.nan) if model.margins is None else model.margins.numpy().copy()
    samples = {}
    summaries = {}
    for task, columns in group_by_name(model.tasks):
        rows = np.isfinite(targets[:, columns[0]])
        if not rows.any():
            continue
        classes = tuple(model.tasks[index] for index in columns)
        sample = LocalSample(classes, scores[:, columns], targets[:, columns], groups).take(rows)
        samples[task.name] = sample
        coefficients = sample.fit_coefficients()
        calibration[columns] *= coefficients[:, :1]
        calibration[columns, 1] += coefficients[:, 1]
        margins[columns] = sample.fit_margin(model.coverage, seed)
        errors = (sample.predict_targets(np.array([[1.0, 0.0]])) - sample.targets).mean(0)
        for column, (slope, intercept), error in zip(classes, coefficients.tolist(), errors.tolist(), strict=True):
            summaries[column.title] = Recalibration(int(rows.sum()), slope, intercept, error)
    # The skill describes the predictions before recalibration.
    fitted = replace(model, calibration=torch.from_numpy(calibration), margins=torch.from_numpy(margins), skill=None)
    return fitted, samples, summaries


def _get_fallback_model(model: SavedModel) -> SavedModel:
    assert model.fallback is not None
    return replace(
        model,
        fits=model.fallback["fits"],
        calibration=model.fallback["calibration"],
        margins=model.fallback.get("margins"),
        fallback=None,
        secondary_inputs=(),
        feature_limits=model.feature_limits[:1],
    )


def _remove_small_tasks(tasks: tuple[Task, ...], targets: np.ndarray, groups: np.ndarray) -> list[str]:
    """Set ``targets`` to NaN in each task with too few families and return warnings; ``InputError`` if in all."""
    reasons = []
    for task, columns in group_by_name(tasks):
        if task.auxiliary:
            continue
        class_masks = task.kind.get_class_masks(targets[:, columns], [f"of class {tasks[i].label}" for i in columns])
        requirements = [("subjects", np.isfinite(targets[:, columns[0]]), MIN_GROUP_COUNT)]
        requirements += [(name, mask, MIN_CLASS_GROUP_COUNT) for name, mask in class_masks.items()]
        for name, mask, min_count in requirements:
            if (count := len(set(groups[mask]))) < min_count:
                reasons.append(f"{task.name} has {count} unrelated {name} (expected at least {min_count})")
                targets[:, columns] = np.nan
                break
    if np.isnan(targets).all():
        raise InputError(
            f"recalibrate=true needs labelled subjects who are new to the model, but {'; '.join(reasons)}. Add "
            "subjects with known targets, or omit recalibrate."
        )
    return [f"These tasks are not recalibrated: {'; '.join(reasons)}."] if reasons else []
