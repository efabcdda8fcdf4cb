"""The text overview of a cohort: task sizes, exclusions and scan quality."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from neuromtl.data.cohort import NO_ROW, Cohort, Input
from neuromtl.data.views.connectivity import count_dead_regions
from neuromtl.tasks import Task

# More tasks would push the rest of the summary off the screen.
MAX_SUMMARY_TASKS = 8
MEASURES = {"volumes": ("Volumes", ".0f"), "minutes": ("Minutes retained", ".1f"), "motion": ("Mean FD", ".3f")}


def describe_cohort(cohort: Cohort, detailed: bool = False) -> list[str]:
    """Return text lines on each task's size and, if ``detailed``, on sites, exclusions, scans and duplicates."""
    lines = []
    for task, targets in zip(cohort.tasks[: None if detailed else MAX_SUMMARY_TASKS], cohort.targets.T, strict=False):
        lines.append(
            f"{'Auxiliary task' if task.auxiliary else 'Task'} {task.title}: {_describe_targets(task, targets)}"
        )
        if detailed and cohort.subjects["site"].nunique() > 1:
            by_site = pd.Series(targets).dropna().groupby(cohort.subjects["site"])
            lines += [f"  {site}: {_describe_targets(task, values.to_numpy())}" for site, values in by_site]
    if detailed:
        return [
            *lines,
            *_describe_exclusions(cohort.inclusion_table),
            *_describe_scans(cohort),
            *_describe_duplicates(cohort),
        ]
    if len(cohort.tasks) > MAX_SUMMARY_TASKS:
        lines.append(f"{len(cohort.tasks) - MAX_SUMMARY_TASKS:,} more tasks.")
    return lines


def _describe_targets(task: Task, targets: np.ndarray) -> str:
    observed = targets[~np.isnan(targets)]
    return f"{len(observed):,} subjects, {task.kind.format_targets(observed)}" if len(observed) else "no known targets"


def _describe_exclusions(inclusion_table: pd.DataFrame) -> Iterator[str]:
    if inclusion_table["used"].all():
        yield "Left out: nobody. Every row has a scan and every scan a row."
    for reason, rows in inclusion_table[~inclusion_table["used"]].groupby("reason", sort=False):
        names = rows["unused_files" if reason == NO_ROW else "subject"]
        yield f"Left out, {reason} ({len(rows):,}): {', '.join(names)}"


def _describe_scans(cohort: Cohort) -> Iterator[str]:
    subjects = cohort.subjects
    for column, (title, spec) in MEASURES.items():
        values = subjects[column].dropna()
        if len(values):
            suffix = f"; unknown for {len(subjects) - len(values):,}" if len(values) < len(subjects) else ""
            yield f"{title}: {values.min():{spec}} to {values.max():{spec}}, median {values.median():{spec}}{suffix}"
    for name, scans in cohort.inputs.items():
        lines = _describe_input(scans, subjects["subject"])
        if len(cohort.inputs) > 1:
            kind = "connection weights" if scans.weights else "correlations"
            yield f"{name.capitalize()}: {'tabular features' if scans.regions is None else kind}"
            lines = (f"  {line}" for line in lines)
        yield from lines


def _describe_input(values: Input, subject_ids: pd.Series) -> Iterator[str]:
    if values.regions is None:
        yield f"Features: {values.edges.shape[1]:,}"
        counts = np.isnan(values.edges).sum(axis=1)
    else:
        yield f"Regions: {len(values.regions):,}"
        counts = count_dead_regions(values.edges)
    defect = "missing values" if values.regions is None else "dead regions"
    affected = [f"{name} ({count:.0f})" for name, count in zip(subject_ids, counts, strict=True) if count]
    yield f"Subjects with {defect} ({len(affected):,}): {', '.join(affected) or 'none'}"


def _describe_duplicates(cohort: Cohort) -> Iterator[str]:
    if "duplicate_of" in cohort.inclusion_table:
        cells = cohort.inclusion_table[["subject", "duplicate_of"]].to_numpy()
        pairs = [f"{name} and {other}" for name, cell in cells for other in cell.split("; ") if name < other]
        yield f"Pairs of duplicate scans ({len(pairs):,}): {', '.join(pairs) or 'none'}"
    sizes = cohort.subjects["group"].value_counts()
    if (sizes > 1).any():
        yield f"Groups that stay in one fold: {(sizes > 1).sum():,}, of up to {sizes.max():,} subjects"
