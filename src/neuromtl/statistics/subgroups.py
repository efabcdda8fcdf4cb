"""Scores within groups of subjects, such as the sexes or bands of age, and the differences between them."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Annotated, Any

import numpy as np
import pandas as pd
from pydantic import BeforeValidator, Field

from neuromtl.data.cohort import Cohort
from neuromtl.data.participants.tables import get_natural_key, parse_cell
from neuromtl.errors import InputError
from neuromtl.statistics.estimates import Estimate, estimate_pooled, estimate_within_strata
from neuromtl.statistics.results import SubgroupScore, SubgroupScores
from neuromtl.statistics.run_metrics import CoverageScore, RunMetrics
from neuromtl.statistics.scoring import TaskScorer
from neuromtl.statistics.serialization import to_json

#: Columns, each as its name, or with cut points as in ``{"age": [12, 18]}``.
Subgroups = Annotated[
    tuple[str | dict[str, Annotated[tuple[float, ...], Field(min_length=1)]], ...] | None,
    BeforeValidator(lambda value: [value] if isinstance(value, str | Mapping) else value or None),
]

#: A subgroup is scored if it has this many subjects, and this many in each class.
MIN_SUBGROUP_SIZE = 20
MIN_CLASS_SIZE = 5
#: A numeric column with more than ``MAX_CODE_COUNT`` distinct values is cut into bins of equal size.
MAX_CODE_COUNT = 10
BIN_COUNT = 3
COLUMNS = ["task", "by", "subgroup", "subjects", "metric", "value", "low", "high", "reference"]
DIFFERENCE_COLUMNS = {"value": "difference", "low": "difference_low", "high": "difference_high"}


def assign_subgroups(cohort: Cohort, subgroups: Subgroups, tested: pd.Index | slice = slice(None)) -> pd.DataFrame:
    """Return each subject's subgroup name, NaN if missing, in a categorical column for each column in ``subgroups``.

    A numeric column is binned at its cut points or, with over 10 values, at tertiles of the subjects at the indices
    ``tested``. Raise InputError for an unknown column, or for cut points on a non-numeric one.
    """
    missing = [parse_cell(str(cell)) for cell in cohort.origin.get("missing") or ()]
    items = (item if isinstance(item, dict) else {item: ()} for item in subgroups or ())
    # This metadata has been decoded and validated, unlike the raw columns.
    metadata = cohort.format_metadata().filter(["sex", "age", "motion"])
    cohort = replace(cohort, columns=cohort.columns.assign(**metadata))
    columns = {}
    for name, cuts in (pair for item in items for pair in item.items()):
        cells = cohort.get_column_or_metadata(name, "subgroups")
        codes = {cell: parse_cell(cell) for cell in cells.dropna().unique() if parse_cell(cell) not in missing}
        is_numeric = all(isinstance(code, float) for code in codes.values())
        if cuts and not is_numeric:
            text = next(cell for cell, code in codes.items() if not isinstance(code, float))
            raise InputError(
                f"subgroups= has cut points {list(cuts)} for the column {name}, which is not numeric: it has {text!r}. "
                f"Correct the column, or use subgroups=[{name}] to make each value a subgroup."
            )
        if cuts or (is_numeric and len(codes) > MAX_CODE_COUNT):
            columns[name] = _cut_into_bins(cells.map(codes).astype(float), cuts, tested)
        else:
            columns[name] = cells.where(cells.isin(codes)).astype(
                pd.CategoricalDtype(sorted(codes, key=get_natural_key))
            )
    return pd.DataFrame(columns, index=range(len(cohort)))


def hash_subgroups(groups: pd.DataFrame) -> list[np.ndarray]:
    """Return one ``[subject]`` hash array per column of subgroup names in ``groups``, to detect changes on resuming."""
    return [pd.util.hash_pandas_object(column).to_numpy() for _, column in groups.items()]


def _cut_into_bins(values: pd.Series, cuts: Sequence[float], tested: pd.Index | slice) -> pd.Series:
    values = values.replace([np.inf, -np.inf], np.nan)
    quantiles = values.iloc[tested].quantile(np.arange(1, BIN_COUNT) / BIN_COUNT)
    cuts = sorted(set(cuts or (float(f"{cut:.3g}") for cut in quantiles.fillna(0))))
    between = (f"{low:.15g} to under {high:.15g}" for low, high in pairwise(cuts))
    names = [f"under {cuts[0]:.15g}", *between, f"{cuts[-1]:.15g} and over"]
    return pd.cut(values, [-np.inf, *cuts, np.inf], right=False, labels=names)


def score_subgroups(scores: TaskScorer, groups: pd.Series) -> SubgroupScores:
    """Return each large enough subgroup's metrics and differences from the largest's. ``groups``: name by subject."""
    tested_mask = scores.sample.is_tested
    groups = groups.where(tested_mask.any(0))
    sizes = {str(name): int(size) for name, size in groups.value_counts(sort=False).items() if size}
    masks = {name: (groups == name).to_numpy() for name, size in sizes.items() if size >= MIN_SUBGROUP_SIZE}
    estimates = {name: _estimate_metrics(scores, tested_mask & mask) for name, mask in masks.items()}
    estimates = {
        name: group for name, group in estimates.items() if group[scores.primary_metric].size >= MIN_CLASS_SIZE
    }
    reference = max(estimates, key=sizes.__getitem__, default=None)

    def score_group(name: str) -> SubgroupScore:
        assert reference is not None
        uncertainty = replace(scores.uncertainty, tested_mask=masks[name])
        pair_uncertainty = replace(scores.uncertainty, tested_mask=masks[name] | masks[reference])
        intervals = {}
        differences = {}
        for metric, estimate in estimates[name].items():
            baseline = estimates[reference][metric]
            intervals[metric] = uncertainty.compute_interval(estimate, metric)
            difference = replace(estimate - baseline, size=min(estimate.size, baseline.size))
            differences[metric] = pair_uncertainty.compute_interval(difference)
        return SubgroupScore(sizes[name], intervals, None if name == reference else differences)

    return SubgroupScores(
        reference,
        groups={name: score_group(name) for name in estimates},
        too_small={name: size for name, size in sizes.items() if name not in estimates},
        unknown=int((groups.isna() & tested_mask.any(0)).sum()),
    )


def _estimate_metrics(scores: TaskScorer, tested_mask: np.ndarray) -> dict[str, Estimate]:
    sample = replace(scores.sample, tested_mask=tested_mask)
    estimates = {metric: estimate_pooled(metric, sample) for metric in scores.task.kind.metrics}
    if scores.by_site:
        # Each site has a different model, and too few subjects of a subgroup for a score that could be averaged.
        estimates[scores.primary_metric] = estimate_within_strata(
            scores.primary_metric, sample, [*scores.sites.values()]
        )
    return estimates


def create_subgroups_table(metrics: RunMetrics) -> pd.DataFrame:
    """Return a row per task, column, subgroup and metric (``subgroups.tsv``), with coverage and width as metrics."""
    rows = (
        {"task": task, "by": column, **row}
        for task, by_column in metrics.subgroups.items()
        for column, scores in by_column.items()
        for row in _generate_rows(scores, metrics.coverage[task].subgroups[column] if task in metrics.coverage else {})
    )
    return pd.DataFrame(rows, columns=[*COLUMNS, *DIFFERENCE_COLUMNS.values()])


def _generate_rows(scores: SubgroupScores, coverage: Mapping[str, CoverageScore]) -> Iterator[dict[str, Any]]:
    for name, group in scores.groups.items():
        for metric, interval in group.intervals.items():
            row = {"subgroup": name, "subjects": group.subjects, "metric": metric, **to_json(interval)}
            if group.differences:
                row |= {DIFFERENCE_COLUMNS[key]: value for key, value in to_json(group.differences[metric]).items()}
            yield row | {"reference": scores.reference}
        if name in coverage:
            row = {"subgroup": name, "subjects": coverage[name].subjects}
            yield row | {"metric": "coverage", **to_json(coverage[name].coverage)}
            yield row | {"metric": "width", "value": coverage[name].width}
    yield from ({"subgroup": name, "subjects": size} for name, size in scores.too_small.items())
