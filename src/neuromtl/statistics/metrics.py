"""Point estimates of the metrics, from a table of out-of-fold predictions."""

import numpy as np
import pandas as pd

from neuromtl.statistics.estimates import MIN_SITE_SIZE, estimate_site_mean, score_repeats
from neuromtl.statistics.results import MetricSummary, TargetSummary, nan_to_none
from neuromtl.tasks import Task
from neuromtl.tasks.metrics import Sample

#: Columns of ``predictions.tsv``.
DECISION_COLUMN = "decision_score"
WITHOUT_BORROWING_COLUMN = "without_borrowing"
SINGLE_TASK_COLUMN = "single_task"
SINGLE_TASK_DECISION_COLUMN = "decision_score_single_task"
DECISION_WITHOUT_BORROWING_COLUMN = "decision_score_without_borrowing"


def _split_classes(task: Task, rows: pd.DataFrame) -> list[pd.DataFrame]:
    return [class_rows for _, class_rows in rows.groupby("class", sort=False)] if task.kind.is_multiclass else [rows]


def _create_sample(task: Task, rows: pd.DataFrame) -> Sample:
    """Return the predictions table ``rows`` as one repeat's arrays. ``threshold`` is 0.5 if that column is absent."""
    parts = _split_classes(task, rows)

    def stack_column(name: str) -> np.ndarray:
        return np.stack([part[name].to_numpy(float) for part in parts], -1)

    thresholds = stack_column("threshold") if "threshold" in rows else 0.5
    decisions = stack_column(DECISION_COLUMN)[None] if DECISION_COLUMN in rows else None
    return task.kind.create_sample(stack_column("target"), stack_column("prediction")[None], thresholds, decisions)


def remove_borrowing(rows: pd.DataFrame) -> pd.DataFrame:
    """Return the predictions table ``rows`` with the outputs that the same study gives without the pretrained model."""
    return rows.assign(
        prediction=rows[WITHOUT_BORROWING_COLUMN], decision_score=rows[DECISION_WITHOUT_BORROWING_COLUMN]
    )


def remove_other_targets(rows: pd.DataFrame) -> pd.DataFrame:
    """Return the predictions table ``rows`` with the outputs of each task learned without the other targets."""
    return rows.assign(prediction=rows[SINGLE_TASK_COLUMN], decision_score=rows[SINGLE_TASK_DECISION_COLUMN])


def compute_metrics(task: Task, rows: pd.DataFrame) -> dict[str, float]:
    """Return every metric of ``task``, pooled over ``rows`` of a table of predictions. An undefined one is NaN."""
    return _measure_sample(task, _create_sample(task, rows))


def _measure_sample(task: Task, sample: Sample) -> dict[str, float]:
    return {metric: float(score_repeats(metric, sample)[0][0]) for metric in task.kind.metrics}


def summarise_metrics(task: Task, rows: pd.DataFrame, by_site: bool = False) -> dict[str, MetricSummary]:
    """Return each metric's mean and SD over repeats, from ``rows`` of ``predictions.tsv`` pooled within each repeat.

    With ``by_site``, return instead the mean over sites, and the SD over sites of at least 10 subjects: pooling sites
    that were held out in turn biases AUROC and r downwards whenever the target differs between sites.
    """
    if by_site:
        sample = _create_sample(task, rows)
        sites = list(_split_classes(task, rows)[0].groupby("site").indices.values())
        means = {metric: estimate_site_mean(metric, sample, sites).value for metric in task.kind.metrics}
        parts = [sample.take(site) for site in sites if len(site) >= MIN_SITE_SIZE]
        scores = pd.DataFrame([_measure_sample(task, part) for part in parts], columns=list(means), dtype=float)
    else:
        scores = pd.DataFrame([compute_metrics(task, part) for _, part in rows.groupby("repeat")])
        means = {str(metric): values.mean() for metric, values in scores.items()}
    stds = {metric: scores[metric].std(ddof=int(scores[metric].count() > 1)) for metric in means}
    return {
        metric: MetricSummary(nan_to_none(mean), nan_to_none(stds[metric]) if np.isfinite(mean) else None)
        for metric, mean in means.items()
    }


def describe_targets(task: Task, target: np.ndarray, subjects: pd.DataFrame) -> TargetSummary:
    """Return counts and a constant prediction's score for the non-NaN ``target`` of the table ``subjects``."""
    target = target[~np.isnan(target)]
    return TargetSummary(str(task.kind), len(target), people=count_people(subjects), **task.kind.describe(target))


def count_people(subjects: pd.DataFrame) -> int:
    """Count the distinct people in the rows ``subjects`` of ``Cohort.subjects``, which has a row for each visit."""
    person = subjects.get("person", subjects["subject"]).fillna(subjects["subject"])
    return len(set(zip(subjects["cohort"], person, strict=True)))
