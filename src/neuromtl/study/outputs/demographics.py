"""``demographics.tsv``: each task's subjects by class and by site. It holds only aggregates over subjects."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pandas as pd

from neuromtl.data.cohort import Cohort
from neuromtl.tasks import group_by_name

#: Fewer observed values than this are not summarised, since the summary would disclose them.
MIN_SUMMARY_SIZE = 3
#: Two contingency tables whose probabilities differ by less than this fraction are equally likely.
TIE_TOLERANCE = 1e-9
MEASURES = ("target", "age", "motion")
#: By name, the ``[subject]`` values of the target and of the subject metadata.
Variables = dict[str, np.ndarray]


def create_demographics_table(cohort: Cohort) -> pd.DataFrame:
    """Return counts, age, sex and motion by task, site and class; an empty ``site`` or ``class`` means all of them.

    The p-values compare the classes, and are in the rows whose ``class`` is empty.
    """
    table = cohort.subjects.reindex(columns=["age", "sex", "motion"])
    metadata = {str(name): values.to_numpy(float) for name, values in table.items()}
    sites = cohort.subjects.groupby("site").indices
    rows = []
    for task, columns in group_by_name(cohort.tasks):
        target = cohort.targets[:, columns[0]]
        variables = metadata | {"target": np.full(len(cohort), np.nan) if task.kind.is_classification else target}
        labels = [cohort.tasks[column].label for column in columns]
        class_masks = task.kind.get_class_masks(cohort.targets[:, columns], labels)
        task_mask = ~np.isnan(target)
        task_sites = {site: indices[task_mask[indices]] for site, indices in sites.items() if task_mask[indices].any()}
        subsets = {"": np.flatnonzero(task_mask)} | (task_sites if len(task_sites) > 1 else {})
        for site, indices in subsets.items():
            if len(indices):
                keys = {"task": task.name, "site": site}
                rows += [keys | row for row in _generate_rows(variables, indices, class_masks)]
    return pd.DataFrame(rows, columns=None if rows else ["task", "site", "class", "subjects"])


def _generate_rows(
    variables: Variables, indices: np.ndarray, class_masks: dict[str, np.ndarray]
) -> Iterator[dict[str, Any]]:

    def select_observed(rows: np.ndarray) -> Variables:
        return {name: values[rows][np.isfinite(values[rows])] for name, values in variables.items()}

    members = {name: indices[mask[indices]] for name, mask in class_masks.items()}
    groups = {name: select_observed(rows) for name, rows in members.items()}
    tests: dict[str, Callable[[list[np.ndarray]], float]] = {
        "age": _test_means,
        "sex": _test_proportions,
        "motion": _test_means,
    }
    p_values = {}
    for name, test in tests.items():
        samples = [group[name] for group in groups.values() if len(group[name]) >= MIN_SUMMARY_SIZE]
        p_values[f"{name}_p"] = test(samples) if len(samples) == len(groups) > 1 else np.nan
    yield {"class": "", "subjects": len(indices), **_summarise_variables(select_observed(indices)), **p_values}
    for name, group in groups.items():
        yield {"class": name, "subjects": len(members[name]), **_summarise_variables(group)}


def _summarise_variables(variables: Variables) -> dict[str, float]:
    summary: dict[str, float] = {}
    for name in MEASURES:
        values = variables[name]
        mean, sd = (values.mean(), values.std(ddof=1)) if len(values) >= MIN_SUMMARY_SIZE else (np.nan, np.nan)
        summary |= {f"{name}_known": len(values), f"{name}_mean": mean, f"{name}_sd": sd}
    sex = variables["sex"]
    return summary | {"sex_known": len(sex), "males": sex.sum() if len(sex) >= MIN_SUMMARY_SIZE else np.nan}


def _test_means(samples: list[np.ndarray]) -> float:
    """Return the p-value of Welch's t-test for two ``samples``, or one-way ANOVA for more; NaN if all are constant."""
    # These tests are written out, since importing scipy.stats would take half a second of every such study.
    from scipy.special import fdtrc, stdtr

    if not any(np.ptp(sample) for sample in samples):
        return np.nan
    sizes, means, variances = np.array([(len(sample), sample.mean(), sample.var(ddof=1)) for sample in samples]).T
    if len(samples) > 2:
        between_df = len(samples) - 1
        within_df = sizes.sum() - len(samples)
        explained = sizes @ (means - np.average(means, weights=sizes)) ** 2 / between_df
        return float(fdtrc(between_df, within_df, explained / ((sizes - 1) @ variances / within_df)))
    errors = variances / sizes
    degrees_of_freedom = errors.sum() ** 2 / (errors**2 / (sizes - 1)).sum()
    return float(2 * stdtr(degrees_of_freedom, -abs(means[0] - means[1]) / errors.sum() ** 0.5))


def _test_proportions(samples: list[np.ndarray]) -> float:
    """Return the p-value of Fisher's exact test for two 0/1 ``samples``, or chi-squared for more; NaN if all equal."""
    from scipy.special import chdtrc, gammaln, softmax

    counts = np.array([[sample.sum(), len(sample) - sample.sum()] for sample in samples], int)
    if not counts.sum(0).all():
        return np.nan
    if len(samples) > 2:
        expected = np.outer(counts.sum(1), counts.sum(0)) / counts.sum()
        return float(chdtrc(len(samples) - 1, ((counts - expected) ** 2 / expected).sum()))
    # Every table with these margins, by how many subjects move along its diagonal.
    moves = np.arange(-counts.diagonal().min(), counts[::-1].diagonal().min() + 1)
    probabilities = softmax(-gammaln(1 + counts.ravel() + np.outer(moves, [1, -1, -1, 1])).sum(1))
    return min(1.0, float(probabilities[probabilities <= probabilities[moves == 0] * (1 + TIE_TOLERANCE)].sum()))
