"""Assembles the assessment of every task from a study's out-of-fold predictions."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd
from torch import Tensor

from neuromtl.data.cohort import Cohort
from neuromtl.fits import Split, derive_seed
from neuromtl.statistics.class_pairs import score_class_pairs
from neuromtl.statistics.confounding import assess_confounding
from neuromtl.statistics.covariates import Covariates, collect_covariates, find_diagnostic_groups
from neuromtl.statistics.findings import describe_lesions, describe_test_set, list_findings
from neuromtl.statistics.input_contributions import score_inputs
from neuromtl.statistics.metrics import (
    DECISION_COLUMN,
    SINGLE_TASK_COLUMN,
    WITHOUT_BORROWING_COLUMN,
    describe_targets,
    remove_borrowing,
    remove_other_targets,
    summarise_metrics,
)
from neuromtl.statistics.multiplicity import correct_assessments
from neuromtl.statistics.prediction_tables import build_sample, create_task_scorer
from neuromtl.statistics.results import CovariateBaselines, Interval, LesionScore, TargetSummary, TaskAssessment
from neuromtl.statistics.run_metrics import OverallScores, RunMetrics
from neuromtl.statistics.scoring import TaskScorer
from neuromtl.statistics.subgroups import score_subgroups
from neuromtl.statistics.visits import score_visits
from neuromtl.study.fitting.lesions import Lesion
from neuromtl.study.fitting.results import FoldResult
from neuromtl.study.folds import partition_subjects
from neuromtl.tasks import Task, group_by_name
from neuromtl.tasks.metrics import Sample

#: If the study's folds cannot train the covariate baselines, those are cross-validated among the tested subjects.
BASELINE_FOLD_COUNT = 10


@dataclass(frozen=True)
class EvaluationFold:
    """A saved model's evaluation as one fold that tests everyone. ``imaging`` has an output per observed target."""

    split: Split
    imaging: Tensor
    views: dict[str, Tensor] = field(default_factory=dict)


@dataclass(frozen=True)
class _TaskData:
    """The part of a study that concerns one task.

    Attributes:
        rows, columns: the task's subjects and target columns, as indices into ``Cohort.targets``.
        folds: the study's folds, restricted to ``rows``.
        imaging: each fold's ``[subject, column]`` held-out model outputs, to combine with covariates, or None.
    """

    cohort: Cohort
    task: Task
    rows: np.ndarray
    columns: list[int]
    folds: list[Split]
    imaging: list[np.ndarray | None]

    def read_sample(self, predictions: pd.DataFrame) -> Sample:
        targets = self.cohort.targets[self.rows][:, self.columns]
        return build_sample(self.task, predictions, self.rows, targets, 1 + max(fold.repeat for fold in self.folds))


def assess_predictions(
    cohort: Cohort,
    results: Sequence[FoldResult | EvaluationFold],
    predictions: pd.DataFrame,
    by_site: bool = False,
    lesion_predictions: Mapping[Lesion, pd.DataFrame] | None = None,
    *,
    groups: pd.DataFrame | None = None,
    seed: int = 0,
) -> tuple[RunMetrics, pd.DataFrame]:
    """Return ``(metrics, table of scores by site)``; the metrics hold each task's scores, intervals and baselines.

    Args:
        predictions: a row per test subject, task and repeat of ``results``, indexed by the subject's row in ``cohort``.
        by_site: whether scores are means over sites.
        lesion_predictions: the same table for each virtual lesion of a brain network.
        groups: a row per subject and a column per subgroup variable, such as sex, holding the subject's subgroup.
        seed: of the folds in which the covariates are cross-validated, if the study's folds cannot be used.
    """
    results = [result for result in results if result.split.role == "score"]
    metrics = RunMetrics(
        tasks={}, targets={}, mean_over_sites=by_site, overall=_pool_tasks(cohort, predictions, by_site)
    )
    tables = dict(iter(predictions.groupby("task")))
    column_of_pair = np.nonzero(~np.isnan(cohort.targets))[1]
    view_scores = _collect_view_scores(cohort, results)
    site_tables = []
    for task, columns in group_by_name(cohort.tasks):
        rows = np.flatnonzero(~np.isnan(cohort.targets[:, columns[0]]))
        pairs = np.flatnonzero(np.isin(column_of_pair, columns)).reshape(len(rows), -1)
        folds = [result.split.select_subjects(rows) for result in results]
        imaging = [None if result.imaging is None else result.imaging.numpy()[pairs] for result in results]
        data = _TaskData(cohort, task, rows, columns, folds, imaging)
        table = tables[task.name]
        subjects = cohort.subjects.iloc[rows]
        fold_count = sum(fold.repeat == 0 and bool(fold.test.any()) for fold in folds)
        scores = create_task_scorer(task, data.read_sample(table), subjects, fold_count, by_site)
        assessment = _assess_task(data, scores, table, view_scores, lesion_predictions or {}, seed)
        metrics.tasks[task.name] = summarise_metrics(task, table, by_site)
        metrics.targets[task.name] = _describe_tested_targets(scores, subjects, assessment.constant.score)
        metrics.assessment[task.name] = assessment
        if groups is not None and len(groups.columns):
            metrics.subgroups[task.name] = {name: score_subgroups(scores, groups[name].iloc[rows]) for name in groups}
        site_tables.append(scores.create_sites_table())
    for name, assessment in correct_assessments(metrics.assessment).items():
        metrics.assessment[name] = _add_findings(assessment)
    return metrics, pd.concat(site_tables, ignore_index=True)


def _assess_task(
    data: _TaskData,
    scores: TaskScorer,
    predictions: pd.DataFrame,
    view_scores: Mapping[str, np.ndarray],
    lesion_predictions: Mapping[Lesion, pd.DataFrame],
    seed: int,
) -> TaskAssessment:
    kind = data.task.kind
    intervals = scores.compute_intervals()
    borrowing = None
    if WITHOUT_BORROWING_COLUMN in predictions:
        borrowing = scores.score_borrowing(data.read_sample(remove_borrowing(predictions)))
    lesions = []
    for lesion, table in lesion_predictions.items():
        score, change = scores.score_change(data.read_sample(table[table["task"] == data.task.name]))
        lesions.append(LesionScore(lesion.network, lesion.lesion, lesion.regions, score, change))
    partitions = [] if kind.is_classification else find_diagnostic_groups(data.cohort, data.task, data.rows)
    multi_task = None
    if SINGLE_TASK_COLUMN in predictions:
        multi_task = scores.score_multi_task(data.read_sample(remove_other_targets(predictions)), partitions)
    covariates = collect_covariates(data.cohort, data.task, data.rows, scores.sample.target)
    assessment = TaskAssessment(
        metric=kind.primary_metric,
        chance=kind.chance,
        above_chance=intervals[kind.primary_metric].exceeds(kind.chance),
        p=scores.uncertainty.compute_p_value(scores.primary_estimate, kind.chance, kind.primary_metric),
        intervals=intervals,
        within_site=scores.score_within_sites(),
        constant=scores.compare_with_constant(),
        covariates=_assess_covariates(data, scores, covariates, seed),
        confounding=assess_confounding(scores, covariates.values),
        borrowing=borrowing,
        multi_task=multi_task,
        views={name: _score_view(data, scores, values) for name, values in view_scores.items()},
        visits=score_visits(scores, data.cohort.subjects.iloc[data.rows]),
        inputs=score_inputs(scores, {name: part[data.rows][:, data.columns] for name, part in view_scores.items()}),
        lesions=lesions,
        within_groups=[scores.score_within_groups(groups) for groups in partitions],
        findings=[],
    )
    if kind.is_multiclass:
        classes = scores.assess_classes([data.cohort.tasks[column].label for column in data.columns])
        assessment = replace(assessment, class_pairs=score_class_pairs(scores, list(classes)))
        return replace(assessment, classes=classes, confusion=scores.compute_confusion_matrix())
    return replace(assessment, calibration=scores.assess_calibration(scores.sample))


def _add_findings(assessment: TaskAssessment) -> TaskAssessment:
    findings = list_findings(assessment)
    # Calibration is assessed only on a test set.
    is_test_set = assessment.calibration or any(item.calibration for item in assessment.classes.values())
    test_set_findings = describe_test_set(assessment, findings) if is_test_set else ()
    return replace(assessment, findings=[*findings, *test_set_findings, *describe_lesions(assessment)])


def _assess_covariates(data: _TaskData, scores: TaskScorer, covariates: Covariates, seed: int) -> CovariateBaselines:
    """Return the scores of models on covariates such as site and age, in the study's folds if usable, else new."""
    cohort = data.cohort
    site = cohort.subjects["site"].factorize()[0][data.rows]
    tested = np.flatnonzero(np.any([fold.test for fold in data.folds], 0))
    is_new_site = np.concatenate([~np.isin(site[fold.test], site[fold.train]) for fold in data.folds])
    # A baseline cannot learn a held-out site, but a score that pools such sites still gains from their differences.
    pools_new_sites = not scores.by_site and is_new_site.mean() > 0.5 and len(set(site[tested])) > 1
    if data.folds[0].train.any() and not pools_new_sites:
        return scores.score_covariates(covariates, data.folds, data.imaging)
    rows = data.rows[tested]
    test_masks = partition_subjects(
        cohort, np.isin(np.arange(len(cohort)), rows), "group", BASELINE_FOLD_COUNT, derive_seed(seed)
    )
    folds = [Split(~mask, mask).select_subjects(rows) for mask in test_masks]
    sample = replace(scores.sample.select_repeat(0).take(tested), tested_mask=None)
    fold_count = sum(bool(fold.test.any()) for fold in folds)
    tested_scores = create_task_scorer(data.task, sample, cohort.subjects.iloc[rows], fold_count, by_site=False)
    # One model's scores are held out in every one of these folds. Several models have trained on each other's.
    imaging = data.imaging[0][tested] if scores.is_test_set and data.imaging[0] is not None else None
    covariates = collect_covariates(cohort, data.task, rows, scores.sample.target[tested])
    return tested_scores.score_covariates(covariates, folds, [imaging] * len(folds))


def _collect_view_scores(cohort: Cohort, results: Sequence[FoldResult | EvaluationFold]) -> dict[str, np.ndarray]:
    """Return, by view (named set of feature columns), its ``[subject, task]`` part of the outputs in repeat 0."""
    view_scores = {name: np.full(cohort.targets.shape, np.nan) for name in results[0].views}
    for result in results:
        for name, values in result.views.items():
            view_scores[name][~np.isnan(cohort.targets) & result.split.test[:, None]] = values.numpy()
    return view_scores


def _score_view(data: _TaskData, scores: TaskScorer, view_scores: np.ndarray) -> Interval:
    first_repeat = scores.sample.select_repeat(0)
    decision = view_scores[data.rows][:, data.columns].reshape(first_repeat.prediction.shape)
    return scores.score_sample(scores.primary_metric, replace(first_repeat, decision=decision))


def _describe_tested_targets(scores: TaskScorer, subjects: pd.DataFrame, constant_score: float | None) -> TargetSummary:
    tested_mask = scores.sample.is_tested.any(0)
    summary = describe_targets(scores.task, scores.sample.target[tested_mask], subjects[tested_mask])
    # Under cv=site the constant's score is a mean over sites, as the model's score is.
    changes: dict[str, Any] = {scores.task.kind.constant_key: constant_score}
    return replace(summary, **changes, explicit_keys=tuple(changes))


def _pool_tasks(cohort: Cohort, predictions: pd.DataFrame, by_site: bool) -> OverallScores | None:
    """Return scores pooled over tasks that are one continuous target in disjoint subjects (age by sex), else None."""
    task = cohort.tasks[0]
    has_single_quantity = len({(other.kind, other.quantity) for other in cohort.tasks}) == 1
    are_disjoint = len(cohort.tasks) > 1 and np.isfinite(cohort.targets).sum(1).max() == 1
    if task.kind.is_classification or not (has_single_quantity and are_disjoint):
        return None
    metrics = summarise_metrics(task, predictions, by_site)
    # Decision scores are centred in each task, so r is computed with the targets centred in each task too.
    grouped = predictions.groupby(["task", "repeat"])
    names = [name for name in ("target", "prediction", DECISION_COLUMN) if name in predictions]
    centred = predictions.assign(**{name: predictions[name] - grouped[name].transform("mean") for name in names})
    metrics[task.kind.primary_metric] = summarise_metrics(task, centred, by_site)[task.kind.primary_metric]
    rows = predictions.index.unique().sort_values()
    return OverallScores(metrics, describe_targets(task, cohort.targets[rows].ravel(), cohort.subjects.iloc[rows]))
