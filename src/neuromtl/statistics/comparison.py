"""Paired tests of two runs' predictions on the same folds."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from neuromtl.statistics.estimates import average_repeats, score_over_sites, score_repeats, score_within_strata
from neuromtl.statistics.metrics import DECISION_COLUMN
from neuromtl.statistics.prediction_tables import create_scorer_from_table, index_by_subject
from neuromtl.statistics.scoring import TaskScorer
from neuromtl.tasks import Task
from neuromtl.tasks.metrics import RepeatScores

#: Differences are rounded to this many decimals, so that rounding errors do not break ties.
DECIMALS = 12


class PairedTest(NamedTuple):
    """Two runs' scores, their difference (a - b) with its 95% limits, and its paired t-test. NaN if undefined."""

    mean_a: float
    mean_b: float
    difference: float
    low: float
    high: float
    t: float
    p: float


def compare_predictions(task: Task, metric: str, tables: list[pd.DataFrame], by_site: bool) -> PairedTest:
    """Return the paired t-test of the first run's ``metric`` minus the second's, corrected for fold overlap.

    ``tables`` has one DataFrame per run: its ``predictions.tsv`` rows for ``task``, on the same folds, plus a ``group``
    (family) column. With ``by_site``, ``metric`` is averaged over sites instead of pooled over subjects.
    """
    from scipy.special import stdtr, stdtrit

    has_decision_scores = all(DECISION_COLUMN in table for table in tables)
    if not has_decision_scores:
        tables = [table.drop(columns=DECISION_COLUMN, errors="ignore") for table in tables]
    runs = [create_scorer_from_table(task, table, by_site) for table in tables]
    if by_site:
        scores = [score_over_sites(metric, run.sample, [*run.sites.values()]) for run in runs]
    elif has_decision_scores or metric != task.kind.primary_metric or runs[0].is_test_set:
        scores = [score_repeats(metric, run.sample) for run in runs]
    else:
        scores = [_score_within_folds(run, tables[0]) for run in runs]
    is_paired = np.isfinite(scores[0][0]) & np.isfinite(scores[1][0])
    uncertainty = runs[0].uncertainty
    a, b = (
        uncertainty.apply_variance_floor(
            average_repeats((np.where(is_paired, values, np.nan), influence, size)), metric
        )
        for values, influence, size in scores
    )
    difference = round(a.value - b.value, DECIMALS)
    variance, size = uncertainty.compute_variance(a - b, metric)
    standard_error = np.sqrt(round(variance, 2 * DECIMALS))
    # A difference without variance has no test, unless it is zero.
    t = np.nan if difference else 0.0
    if standard_error:
        t = difference / standard_error
    margin = stdtrit(size - 1, 0.975) * standard_error if np.isfinite(t) else np.nan
    p = float(2 * stdtr(size - 1, -abs(t)))
    return PairedTest(a.value, b.value, difference, difference - margin, difference + margin, float(t), p)


def _score_within_folds(scores: TaskScorer, table: pd.DataFrame) -> RepeatScores:
    """Return each repeat's primary metric computed within folds, its influence values, and the smallest sample size."""
    # The score of predictions pooled over folds would be biased low.
    parts = []
    for repeat, rows in index_by_subject(table).groupby("repeat"):
        folds = [fold.index.unique().to_numpy() for _, fold in rows.groupby("fold", dropna=False)]
        parts.append(score_within_strata(scores.primary_metric, scores.sample.select_repeat(repeat), folds))
    values, influences, sizes = zip(*parts, strict=True)
    return np.concatenate(values), np.concatenate(influences), min(sizes)


def compute_wilcoxon_p(differences: np.ndarray) -> float:
    """Return the Wilcoxon signed-rank p-value of per-fold ``differences``: NaN for fewer than 2, 1 if all are 0."""
    # It takes half a second to import, which every evaluation would pay.
    from scipy.stats import wilcoxon

    differences = differences.round(DECIMALS)
    if len(differences) < 2:
        return np.nan
    return float(wilcoxon(differences).pvalue) if differences.any() else 1.0
