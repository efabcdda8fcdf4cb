"""Conformal prediction intervals and sets. A task's ``margin`` is a quantile of its held-out nonconformity scores.

The score is the absolute residual, or 1 minus the probability of the true class (Sadinle, Lei and Wasserman, 2019).
"""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from neuromtl.tasks import Task, group_by_name

SET_COLUMN = "prediction_set"
SET_SEPARATOR = "|"
BINARY_LABELS = ("control", "case")


def compute_conformal_quantile(scores: np.ndarray, groups: np.ndarray, coverage: float) -> float:
    """Return the finite-sample ``coverage`` quantile of ``scores``; NaN if they have too few distinct ``groups``.

    Each group (a family, or a person's visits or repeats) has weight 1, as does a new group at infinity (Lee, Barber
    and Willett, 2023). For n unrelated subjects, this is the ceil((n + 1) * coverage)-th smallest score.
    """
    _, group, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    order = scores.argsort()
    index = np.searchsorted((1 / sizes[group[order]]).cumsum(), coverage * (len(sizes) + 1) - 1e-7)
    return float(scores[order[index]]) if index < len(scores) else np.nan


def compute_margin(
    task: Task, targets: np.ndarray, predictions: np.ndarray, groups: np.ndarray, coverage: float
) -> float:
    """Return ``task``'s margin from held-out ``[subject, column]`` ``predictions``. Rows with NaN are ignored."""
    valid_mask = np.isfinite(targets + predictions).all(1)
    targets = targets[valid_mask]
    predictions = predictions[valid_mask]
    if task.kind.is_classification:
        scores = 1 - (_expand_classes(targets) * _expand_classes(predictions)).sum(1)
    else:
        scores = np.abs(targets - predictions)[:, 0]
    return compute_conformal_quantile(scores, groups[valid_mask], coverage)


def compute_margins(
    tasks: Sequence[Task], targets: np.ndarray, predictions: np.ndarray, groups: np.ndarray, coverage: float
) -> np.ndarray:
    """Return ``[task]`` margins from ``[subject, task]`` arrays. The classes of a multiclass task share one margin."""
    margins = np.empty(len(tasks))
    for task, columns in group_by_name(tasks):
        margins[columns] = compute_margin(task, targets[:, columns], predictions[:, columns], groups, coverage)
    return margins


def create_intervals(classes: Sequence[Task], predictions: np.ndarray, margins: np.ndarray) -> dict[str, np.ndarray]:
    """Return ``lower`` and ``upper``, or ``prediction_set``, by subject; missing where the margin is NaN.

    ``classes`` are the target columns of one task, ``predictions`` is ``[subject, column]`` and ``margins`` is
    ``[subject]``. A set always includes the most probable class, so it is never empty.
    """
    if not classes[0].kind.is_classification:
        return {"lower": predictions[:, 0] - margins, "upper": predictions[:, 0] + margins}
    probabilities = _expand_classes(predictions)
    member_mask = (1 - probabilities <= margins[:, None]) | (probabilities == probabilities.max(1, keepdims=True))
    labels = _get_class_labels(classes)
    patterns, pattern_index = np.unique(member_mask, axis=0, return_inverse=True)
    sets = np.array([SET_SEPARATOR.join(labels[pattern]) for pattern in patterns], object)[pattern_index]
    sets[np.isnan(margins + predictions[:, 0])] = None
    return {SET_COLUMN: sets}


def add_interval_columns(table: pd.DataFrame, tasks: Sequence[Task], margins: np.ndarray) -> pd.DataFrame:
    """Return the predictions ``table`` with its intervals and sets, from a margin per row; unchanged if all are NaN.

    The rows of a subject's classes must be consecutive, and in the order of ``tasks``.
    """
    if np.isnan(margins).all():
        return table
    predictions = table["prediction"].to_numpy(float)
    rows_by_name = table.groupby("task").indices
    added: dict[str, np.ndarray] = {}
    for task, columns in group_by_name(tasks):
        if task.name not in rows_by_name:
            continue
        rows = np.reshape(rows_by_name[task.name], (-1, len(columns)))
        classes = [tasks[index] for index in columns]
        for name, values in create_intervals(classes, predictions[rows], margins[rows[:, 0]]).items():
            if name not in added:
                added[name] = np.full(len(table), np.nan, values.dtype)
            added[name][rows] = values[:, None]
    return table.assign(**{name: added[name] for name in ("lower", "upper", SET_COLUMN) if name in added})


def measure_intervals(classes: Sequence[Task], table: pd.DataFrame) -> pd.DataFrame:
    """Return the rows of one task's ``table`` that have an interval, with ``coverage`` (0 or 1) and ``width``.

    A multiclass task keeps one row of each subject. The width of a set is its number of classes.
    """
    if not classes[0].kind.is_classification:
        table = table[table["lower"].notna()]
        is_covered = table["target"].between(table["lower"], table["upper"])
        return table.assign(coverage=is_covered.astype(float), width=table["upper"] - table["lower"])
    targets = _expand_classes(table["target"].to_numpy(float).reshape(-1, len(classes)))
    table = table.iloc[:: len(classes)]
    valid_mask = table[SET_COLUMN].notna().to_numpy()
    table = table[valid_mask]
    sets = [text.split(SET_SEPARATOR) for text in table[SET_COLUMN]]
    labels = _get_class_labels(classes)[targets[valid_mask].argmax(1)]
    coverage = np.array([label in members for label, members in zip(labels, sets, strict=True)], float)
    return table.assign(coverage=coverage, width=np.array(list(map(len, sets)), float))


def _expand_classes(values: np.ndarray) -> np.ndarray:
    """Return ``[subject, class]`` probabilities: a binary task's single column becomes control and case."""
    return np.hstack([1 - values, values]) if values.shape[1] == 1 else values


def _get_class_labels(classes: Sequence[Task]) -> np.ndarray:
    if len(classes) == 1:
        return np.array(BINARY_LABELS)
    return np.array([task.label.replace(SET_SEPARATOR, "¦") for task in classes])
