"""The brain-age gap of each test subject, and its difference between groups.

The gap is corrected with the subject's true age, so no score of the model may be computed from it.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from neuromtl.data.cohort import Cohort
from neuromtl.data.participants.tables import normalise_name
from neuromtl.statistics.adjusted_difference import estimate_adjusted_difference
from neuromtl.statistics.covariates import MIN_GROUP_SIZE, NAME_PATTERNS, find_diagnostic_groups
from neuromtl.statistics.findings import format_p_value, join_names
from neuromtl.statistics.multiplicity import SIGNIFICANCE_LEVEL, adjust_holm
from neuromtl.statistics.results import Finding, GapDifference, nan_to_none
from neuromtl.statistics.run_metrics import RunMetrics
from neuromtl.study.fitting.results import FoldResult, filter_scored_folds

GAP_COLUMN = "brain_age_gap"
#: Predictions level off at a cohort's extreme ages, which a linear adjustment would attribute to the groups.
AGE_DEGREE = 3
MAX_DESCRIBED_DIFFERENCES = 3

#: Each group's name, and its subjects' indices.
type Partition = dict[str, np.ndarray]


def add_gap_column(cohort: Cohort, results: list[FoldResult], predictions: pd.DataFrame) -> pd.DataFrame:
    """Return ``predictions`` with ``GAP_COLUMN``, which is NaN outside age tasks; unchanged if no subject has a gap."""
    gaps = np.full(len(predictions), np.nan)
    observed_mask = ~np.isnan(cohort.targets)
    for column, task in enumerate(cohort.tasks):
        if task.kind.is_classification or not _names_metadata(cohort, task.quantity or task.name, "age"):
            continue
        rows = np.flatnonzero(observed_mask[:, column])
        pair_mask = np.nonzero(observed_mask)[1] == column
        task_gaps = np.full((1 + predictions["repeat"].max(), len(cohort)), np.nan)
        for result in filter_scored_folds(results):
            if result.imaging is not None and result.score_unit is not None:
                split = result.split.select_subjects(rows)
                scores = result.imaging.numpy()[pair_mask]
                residuals = remove_age_trend(scores, cohort.targets[rows, column], split.train)
                # A constant model has an infinite unit, and scores of 0.
                unit = float(result.score_unit[column].nan_to_num(posinf=0))
                task_gaps[split.repeat, rows[split.test]] = unit * residuals[split.test]
        task_mask = (predictions["task"] == task.name).to_numpy()
        gaps[task_mask] = task_gaps[predictions["repeat"][task_mask], predictions.index[task_mask]]
    return predictions.assign(**{GAP_COLUMN: gaps}) if np.isfinite(gaps).any() else predictions


def remove_age_trend(scores: np.ndarray, ages: np.ndarray, train_mask: np.ndarray) -> np.ndarray:
    """Return ``[subject]`` ``scores`` minus the score expected at each age (Beheshti et al., 2019), or else NaN.

    ``scores`` are held out and centred on the training subjects, so only the slope is learned, from those of
    ``train_mask`` who have a score.
    """
    fit_mask = train_mask & np.isfinite(scores)
    if len(np.unique(ages[fit_mask])) < 2:
        return np.full(len(scores), np.nan)
    deviations = ages[fit_mask] - ages[fit_mask].mean()
    slope = deviations @ scores[fit_mask] / (deviations @ deviations)
    return scores - slope * (ages - ages[train_mask].mean())


def add_gap_differences(
    metrics: RunMetrics, cohort: Cohort, predictions: pd.DataFrame, groups: pd.DataFrame
) -> RunMetrics:
    """Return ``metrics`` with the gap's differences between diagnoses and ``groups`` (a column per subgroup variable).

    Tasks that are age in disjoint sets of subjects are also compared together, in ``metrics.overall``.
    """
    if GAP_COLUMN not in predictions:
        return metrics
    table = predictions.dropna(subset=GAP_COLUMN)
    assessments = dict(metrics.assessment)
    for name, task_table in table.groupby("task"):
        assessment = assessments[str(name)]
        differences = compare_gaps(cohort, task_table, groups)
        findings = [*assessment.findings, *_describe_differences(differences)]
        assessments[str(name)] = replace(assessment, brain_age=differences, findings=findings)
    overall = metrics.overall and replace(metrics.overall, brain_age=compare_gaps(cohort, table, groups))
    return replace(metrics, assessment=assessments, overall=overall)


def compare_gaps(cohort: Cohort, predictions: pd.DataFrame, groups: pd.DataFrame) -> list[GapDifference]:
    """Return each group's adjusted difference from the largest of its partition, in the mean gap over repeats."""
    table = predictions.groupby(level=0).agg({GAP_COLUMN: "mean", "target": "first", "task": "first"})
    rows = table.index.to_numpy()
    task = next(task for task in cohort.tasks if task.name == table["task"].iloc[0])
    partitions = [(partition, "") for partition in find_diagnostic_groups(cohort, task, rows)]
    for column, cells in groups.iloc[rows].items():
        name = str(column)
        if not _names_metadata(cohort, name, "age"):
            levels = cells.groupby(cells.to_numpy(), sort=False).indices
            partition = {f"{name}={level}": item for level, item in levels.items() if len(item) >= MIN_GROUP_SIZE}
            partitions.append((partition, name))
    covariates = _encode_covariates(cohort, table)
    gaps = table[GAP_COLUMN].to_numpy()
    families = cohort.subjects["group"].to_numpy()[rows]
    differences: dict[frozenset[bytes], GapDifference] = {}
    for partition, column in partitions:
        used = {name: values for name, values in covariates.items() if not _names_metadata(cohort, column, name)}
        design = np.hstack(list(used.values()))
        for name, reference in _list_comparisons(partition):
            indices = np.concatenate([partition[name], partition[reference]])
            group_mask = np.arange(len(indices)) < len(partition[name])
            interval, p = estimate_adjusted_difference(gaps[indices], group_mask, design[indices], families[indices])
            sizes = len(partition[name]), len(partition[reference])
            # A column of diagnoses may be listed in subgroups too.
            key = frozenset((partition[name].tobytes(), partition[reference].tobytes()))
            differences.setdefault(key, GapDifference(name, reference, *sizes, list(used), interval, p, None))
    corrected = adjust_holm(np.array([item.p for item in differences.values()], float))
    return [replace(item, p_holm=nan_to_none(p)) for item, p in zip(differences.values(), corrected, strict=True)]


def _list_comparisons(partition: Partition) -> list[tuple[str, str]]:
    """Return ``(group, reference)`` names. The reference is the largest group, or the last of equally large ones."""
    names = sorted(partition, key=lambda name: len(partition[name]))
    return [(name, names[-1]) for name in partition if name != names[-1]]


def _names_metadata(cohort: Cohort, column: str, name: str) -> bool:
    """Return whether the table's ``column`` holds the metadata ``name``: ``age``, ``sex`` or ``site``."""
    column = normalise_name(column)
    is_declared = column == normalise_name(cohort.metadata_columns.get(name, name))
    return is_declared or bool(re.fullmatch(NAME_PATTERNS[name], column))


def _encode_covariates(cohort: Cohort, table: pd.DataFrame) -> dict[str, np.ndarray]:
    """Return ``[subject, column]`` regressors for age (a curve for each task), and for sex and site if they vary."""
    ages = table["target"].to_numpy()
    powers = np.vander((ages - ages.mean()) / (ages.std() or 1), AGE_DEGREE + 1)
    tasks = pd.get_dummies(table["task"]).to_numpy(float)
    covariates = {"age": (tasks[:, :, None] * powers[:, None]).reshape(len(table), -1)}
    metadata = cohort.format_metadata().reindex(columns=["sex", "site", "cohort"]).iloc[table.index]
    for name, columns in {"sex": ["sex"], "site": ["site", "cohort"]}.items():
        indicators = pd.get_dummies(metadata.groupby(columns, dropna=False).ngroup()).to_numpy(float)
        if indicators.shape[1] > 1:
            covariates[name] = indicators
    return covariates


def _describe_differences(differences: Sequence[GapDifference]) -> Iterator[Finding]:
    tested = sorted((item for item in differences if item.p_holm is not None), key=lambda item: item.p or 0)
    for index, item in enumerate(tested[:MAX_DESCRIBED_DIFFERENCES]):
        assert item.p_holm is not None
        is_significant = item.p_holm <= SIGNIFICANCE_LEVEL
        if index and not is_significant:
            return
        interval = item.difference
        yield Finding(
            "brain_age_gap",
            False,
            f"The brain-age gap {'differs' if is_significant else 'is not shown to differ'} between groups: "
            f"{item.group} minus {item.reference} is {interval.value:+.2f} (95% interval {interval.low:+.2f} to "
            f"{interval.high:+.2f}, {'corrected ' if len(tested) > 1 else ''}{format_p_value(item.p_holm)}), "
            f"adjusted for {join_names(item.adjusted_for)}.",
        )
