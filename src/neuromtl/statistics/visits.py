"""Scores between and within people who have several scans, and the reliability of their predictions."""

from dataclasses import replace

import numpy as np
import pandas as pd

from neuromtl.statistics.estimates import Estimate, average_repeats, estimate_pooled
from neuromtl.statistics.intervals import Uncertainty, compute_overlap_factor
from neuromtl.statistics.prediction_tables import create_task_scorer
from neuromtl.statistics.results import Interval, VisitInterval, VisitScores
from neuromtl.statistics.scoring import TaskScorer
from neuromtl.tasks.metrics import Sample

#: A score needs this many people: with several scans, with a target that changes, or with a class that does not.
MIN_PERSON_COUNT = 10


def score_visits(scores: TaskScorer, subjects: pd.DataFrame) -> VisitScores | None:
    """Return the scores between and within people, or None if too few have several scans or the task is multiclass.

    ``subjects`` has the rows of ``Cohort.subjects`` that ``scores`` describes.
    """
    if "person" not in subjects or scores.task.kind.is_multiclass:
        return None
    if len(subjects) - subjects["person"].fillna(subjects["subject"]).nunique() < MIN_PERSON_COUNT:
        return None
    sample = scores.sample
    if sample.tested_mask is not None:
        subjects = subjects[sample.tested_mask[0]]
        sample = replace(sample.select_repeat(0).take(sample.tested_mask[0]), tested_mask=None)
    person_ids = subjects["person"].fillna(subjects["subject"])
    persons = subjects.groupby([subjects["cohort"], person_ids], sort=False, dropna=False).ngroup().to_numpy()
    scan_counts = np.bincount(persons)
    if (scan_counts > 1).sum() < MIN_PERSON_COUNT:
        return None
    uncertainty = Uncertainty(pd.factorize(subjects["group"])[0], scores.uncertainty.fold_count)
    repeated_mask = scan_counts[persons] > 1
    changing_mask = pd.Series(sample.target).groupby(persons).transform("nunique").to_numpy() > 1
    # A person whose class changes is neither a case nor a control.
    between_mask = ~changing_mask if scores.task.kind.is_classification else np.ones(len(persons), bool)
    between = within = None
    if len(set(persons[between_mask])) >= MIN_PERSON_COUNT:
        interval = _score_between(scores, sample.take(between_mask), subjects[between_mask], persons[between_mask])
        between = _add_counts(interval, persons[between_mask])
    if len(set(persons[changing_mask])) >= MIN_PERSON_COUNT:
        estimate_within = _estimate_auroc_within if scores.task.kind.is_classification else _estimate_r_within
        estimate = estimate_within(sample, persons)
        interval = replace(uncertainty, tested_mask=changing_mask).compute_interval(estimate, scores.primary_metric)
        within = _add_counts(interval, persons[changing_mask])
    repeated_uncertainty = replace(uncertainty, families=uncertainty.families[repeated_mask])
    icc = compute_icc(sample.score[:, repeated_mask], persons[repeated_mask], repeated_uncertainty)
    return VisitScores(between, within, _add_counts(icc, persons[repeated_mask]))


def compute_icc(values: np.ndarray, persons: np.ndarray, uncertainty: Uncertainty) -> Interval:
    """Return ICC(1,1) (Shrout and Fleiss, 1979) of ``[repeat, scan]`` ``values``, for any number of scans per person.

    The interval is symmetric in log F, the ratio of the mean squares between and within ``persons`` (``[scan]`` codes).
    Its variance treats families as the unit, and is at least that of independent, normally distributed people.
    """
    persons = pd.factorize(persons)[0]
    scan_counts = np.bincount(persons)
    scan_count = len(persons)
    person_count = len(scan_counts)
    means = _average_by_person(values, persons)[:, persons]
    between = (means - values.mean(1, keepdims=True)) ** 2
    within = (values - means) ** 2
    between_df = person_count - 1
    within_df = scan_count - person_count
    person_fraction = 1 / scan_counts[persons]
    with np.errstate(divide="ignore", invalid="ignore"):
        log_ratio = np.log(between.sum(1) / between_df) - np.log(within.sum(1) / within_df)
        influence = between / between.sum(1, keepdims=True) - person_fraction / person_count
        influence -= within / within.sum(1, keepdims=True) - (1 - person_fraction) / within_df
    estimate = average_repeats((log_ratio, influence, person_count))
    variance, _ = uncertainty.compute_variance(estimate)
    min_variance = compute_overlap_factor(uncertainty.fold_count) * (2 / between_df + 2 / within_df)
    if 0 < variance < min_variance:
        estimate = replace(estimate, influence=estimate.influence * np.sqrt(min_variance / variance))
    interval = uncertainty.compute_interval(estimate)
    effective_count = (scan_count - (scan_counts**2).sum() / scan_count) / between_df

    def convert_to_icc(value: float | None) -> float | None:
        return None if value is None else float(np.expm1(value) / (np.expm1(value) + effective_count))

    return Interval(*map(convert_to_icc, (interval.value, interval.low, interval.high)))


def _average_by_person(values: np.ndarray, persons: np.ndarray) -> np.ndarray:
    """Return the ``[repeat, person]`` means of ``[repeat, scan]`` ``values``. ``persons`` are codes from 0."""
    # Shifting by a person's first value makes the mean of equal values exact.
    first = values[:, np.unique(persons, return_index=True)[1]]
    sums = np.stack([np.bincount(persons, row) for row in values - first[:, persons]])
    return first + sums / np.bincount(persons)


def _score_between(scores: TaskScorer, sample: Sample, subjects: pd.DataFrame, persons: np.ndarray) -> Interval:
    persons = pd.factorize(persons)[0]
    first_rows = np.unique(persons, return_index=True)[1]
    means = replace(
        sample.take(first_rows),
        target=_average_by_person(sample.target[None], persons)[0],
        decision=_average_by_person(sample.score, persons),
    )
    fold_count = scores.uncertainty.fold_count
    scorer = create_task_scorer(scores.task, means, subjects.iloc[first_rows], fold_count, scores.by_site)
    return scorer.compute_interval(scorer.primary_estimate)


def _estimate_r_within(sample: Sample, persons: np.ndarray) -> Estimate:
    """Return the repeated-measures correlation (Bland and Altman, 1995): r after subtracting each person's means."""
    target = sample.target - _average_by_person(sample.target[None], persons)[0, persons]
    decision = sample.score - _average_by_person(sample.score, persons)[:, persons]
    estimate = estimate_pooled("pearson_r", replace(sample, target=target, decision=decision))
    return replace(estimate, size=len(persons) - int(persons.max()))


def _estimate_auroc_within(sample: Sample, persons: np.ndarray) -> Estimate:
    """Return the mean, over people with scans of both classes, of the AUROC among that person's scans."""
    ranks = pd.DataFrame(sample.score.T).groupby(persons).rank().to_numpy().T
    scan_counts = np.bincount(persons)
    case_counts = np.bincount(persons, sample.target)
    pair_counts = case_counts * (scan_counts - case_counts)
    has_pairs = pair_counts > 0
    rank_sums = np.stack([np.bincount(persons, row * sample.target) for row in ranks])
    aurocs = (rank_sums - case_counts * (case_counts + 1) / 2) / pair_counts.clip(1)
    values = aurocs[:, has_pairs].mean(1)
    person_influence = (aurocs - values[:, None]) * has_pairs / has_pairs.sum()
    return average_repeats((values, (person_influence / scan_counts)[:, persons], int(has_pairs.sum())))


def _add_counts(interval: Interval, persons: np.ndarray) -> VisitInterval:
    return VisitInterval(interval.value, interval.low, interval.high, people=len(set(persons)), scans=len(persons))
