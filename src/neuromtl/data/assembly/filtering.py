"""Application of ``data.query`` and the quality thresholds to an assembled cohort."""

from collections.abc import Collection

import numpy as np

from neuromtl.data.checks.quality import Quality
from neuromtl.data.cohort import NO_TARGET, Cohort
from neuromtl.data.participants.column_tasks import has_too_few_subjects
from neuromtl.data.participants.query import UNSELECTED_REASON, select_query_rows
from neuromtl.data.participants.tables import Table
from neuromtl.data.participants.task_keys import format_values
from neuromtl.errors import InputError


def filter_cohort(cohort: Cohort, query: str | None, quality: Quality, predicting: bool) -> Cohort:
    """Return ``cohort`` without the subjects that ``query`` or ``quality`` excludes; raise InputError if none is left.

    Unless ``predicting``, tasks that have no target left are dropped.
    """
    frame = cohort.columns.assign(**cohort.format_metadata()).fillna("")
    table = Table(frame, tuple(f"Subject {name}" for name in cohort.subjects["subject"]), "the cohort")
    reasons = np.where(
        select_query_rows(table, query), quality.get_exclusion_reasons(cohort.subjects), UNSELECTED_REASON
    )
    if (reasons != "").all():
        raise InputError(f"No subject is left: {'; '.join(sorted(set(reasons)))}. Loosen or unset those keys.")
    for reason in sorted(set(reasons) - {""}):
        mask = reasons == reason
        reasons = reasons[~mask]
        cohort = cohort.leave_out(mask, reason)
        cohort = cohort.add_notes(f"Of those, {mask.sum():,} are left out ({reason}), and {len(cohort):,} remain.")
    if predicting:
        return cohort
    remaining = drop_empty_tasks(cohort)
    empty = ", ".join(task.name for task in cohort.tasks if task not in remaining.tasks)
    return remaining.add_notes(f"Nobody is left in: {empty}.") if empty else cohort


def drop_rare_tasks(cohort: Cohort, optional_names: Collection[str]) -> Cohort:
    """Return ``cohort`` without the tasks in ``optional_names`` that have too few subjects, or empty auxiliary ones."""
    names = {
        task.name
        for task, target in zip(cohort.tasks, cohort.targets.T, strict=True)
        if (task.name in optional_names and has_too_few_subjects(task, target))
        or (task.auxiliary and np.isnan(target).all())
    }
    return drop_tasks(cohort, names, "too few of their subjects have a usable scan")


def drop_tasks(cohort: Cohort, names: Collection[str], reason: str) -> Cohort:
    """Return ``cohort`` without the tasks ``names`` and the subjects with no other target, and note ``reason``."""
    if not names:
        return cohort
    cohort = cohort.select_tasks([task.name not in names for task in cohort.tasks])
    unused_mask = np.isnan(cohort.targets).all(1)
    note = f"These tasks are dropped, since {reason}: {format_values(names)}."
    if unused_mask.all():
        raise InputError(f"{note} No task is left; expected at least one. Set data.target or data.targets.")
    if unused_mask.any():
        note += f" {unused_mask.sum():,} subjects have no other target, and are left out."
        cohort = cohort.leave_out(unused_mask, NO_TARGET)
    return cohort.add_notes(note)


def drop_empty_tasks(cohort: Cohort) -> Cohort:
    """Return ``cohort`` without the tasks that have no observed target."""
    return cohort.select_tasks(~np.isnan(cohort.targets).all(0))
