"""The observed coverage and width of prediction intervals and sets: overall, by site and by subgroup."""

from dataclasses import replace

import numpy as np
import pandas as pd

from neuromtl.data.cohort import Cohort
from neuromtl.data.participants.task_keys import format_values
from neuromtl.statistics.conformal import SET_COLUMN, measure_intervals
from neuromtl.statistics.estimates import Estimate
from neuromtl.statistics.intervals import Uncertainty
from neuromtl.statistics.run_metrics import CoverageScore, RunMetrics, TaskCoverage
from neuromtl.tasks import group_by_name

#: ``metrics.json`` lists the sites with at least this many unrelated subjects. ``sites.tsv`` has every site.
MIN_SITE_GROUP_COUNT = 10
#: Coverage that is significantly below the nominal level gives a warning if it is also lower by this much.
COVERAGE_TOLERANCE = 0.05


def add_coverage(
    metrics: RunMetrics,
    sites: pd.DataFrame,
    cohort: Cohort,
    predictions: pd.DataFrame,
    groups: pd.DataFrame,
    nominal: float,
) -> tuple[RunMetrics, pd.DataFrame]:
    """Return ``metrics`` and the table ``sites`` with the coverage of ``predictions``, indexed by row in ``cohort``.

    ``groups`` has a row per subject and a column per subgroup variable. Tasks without intervals are omitted.
    """
    families = cohort.subjects["group"].factorize()[0]
    tables = dict(iter(predictions.groupby("task")))
    coverage = {}
    site_rows = []
    for task, columns in group_by_name(cohort.tasks):
        if (SET_COLUMN if task.kind.is_classification else "lower") not in predictions:
            continue
        table = measure_intervals([cohort.tasks[index] for index in columns], tables[task.name])
        if table.empty:
            continue
        rows = table.index.to_numpy()
        values = np.column_stack([rows, families[rows], table["repeat"], table["coverage"], table["width"]])
        site_scores = {}
        for site, indices in table.groupby("site").indices.items():
            score = _score_coverage(values[indices])
            site_rows.append((task.name, site, score.coverage.value, score.width))
            if len(set(families[rows[indices]])) >= MIN_SITE_GROUP_COUNT:
                site_scores[str(site)] = score
        subgroups = {}
        for column, scores in metrics.subgroups.get(task.name, {}).items():
            masks = {name: (groups[column] == name).to_numpy()[rows] for name in scores.groups}
            subgroups[column] = {name: _score_coverage(values[mask]) for name, mask in masks.items() if mask.any()}
        coverage[task.name] = TaskCoverage(nominal, _score_coverage(values), site_scores, subgroups)
    if coverage:
        by_site = pd.DataFrame(site_rows, columns=["task", "site", "coverage", "width"])
        sites = sites.merge(by_site, how="left", on=["task", "site"])
    return replace(metrics, coverage=coverage), sites


def list_coverage_warnings(metrics: RunMetrics) -> list[str]:
    """Return a warning that names the tasks whose intervals miss too many targets, if there are any."""
    tasks = []
    for name, item in metrics.coverage.items():
        observed = item.overall.coverage
        if (observed.high or 1) < item.nominal and (observed.value or 0) < item.nominal - COVERAGE_TOLERANCE:
            tasks.append(f"{name} ({observed.value:.0%}, expected {item.nominal:.0%})")
    if not tasks:
        return []
    return [
        f"Prediction intervals or sets cover too few targets of {format_values(tasks)}. For a new site, run "
        "evaluate.py with recalibrate=true."
    ]


def _score_coverage(values: np.ndarray) -> CoverageScore:
    """Summarise ``values``, whose columns are the subject index, family index, repeat, coverage and width."""
    _, first_rows, subject = np.unique(values[:, 0], return_index=True, return_inverse=True)
    _, repeat, sizes = np.unique(values[:, 2], return_inverse=True, return_counts=True)
    mean, width = values[:, 3:].mean(0)
    influence = np.zeros((len(sizes), len(first_rows)))
    influence[repeat, subject] = (values[:, 3] - mean) / sizes[repeat]
    uncertainty = Uncertainty(values[first_rows, 1].astype(int), fold_count=1)
    interval = uncertainty.compute_interval(Estimate(mean, influence, len(first_rows)), "accuracy")
    return CoverageScore(len(first_rows), interval, float(width))
