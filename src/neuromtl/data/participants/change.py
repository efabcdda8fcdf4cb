"""Change from baseline as a target: a person's first scan predicts their last value minus their first."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime

import numpy as np
import pandas as pd

from neuromtl.data.participants.records import Participants
from neuromtl.data.participants.sessions import SESSION_PREFIX, find_session_column, normalise_session
from neuromtl.data.participants.tables import Table, parse_cell
from neuromtl.data.participants.task_keys import TaskKeys, TaskRows, format_values
from neuromtl.errors import InputError

#: A larger number in a session column may be a date in any order of day, month and year, or a scan's ID.
MAX_VISIT_NUMBER = 9999
#: A pair of visit labels that fewer people share may be one person's dates, and is not listed.
MIN_LISTED_COUNT = 10
ORDER_REMEDY = (
    "Set its visit_column to a column of numbers or YYYY-MM-DD dates, or list the labels in order, as in "
    "visits: [pre, post]."
)


def read_change(keys: TaskKeys, table: Table, participants: Participants) -> TaskRows:
    """Return the task of ``keys``, whose target is the change in its column, in each person's baseline row only.

    The baseline is a person's first visit among the rows that the query, the filter and ``keys.visits`` select. The
    follow-up is their last visit with a value, and needs no scan. Raise InputError if the order is ambiguous.
    """
    predicting = participants.predicting
    (levels,) = keys.model_copy(update={"kind": "continuous"}).read(table, predicting)
    task = replace(levels.task, name=keys.title, quantity=f"{levels.task.quantity} change")
    metadata = participants.metadata
    visits = pd.DataFrame(
        {
            "cohort": metadata.get("cohort", ""),
            "person": metadata.get("person", participants.ids),
            "value": levels.values,
        }
    )
    selected_mask = ~visits.index.isin(list(participants.excluded))
    visits = visits[selected_mask if levels.eligible is None else selected_mask & levels.eligible]
    visits = visits[visits.groupby(["cohort", "person"])["value"].transform("count") > 1]
    if len(visits):
        visits = _sort_visits(keys, table, visits)
    changes = np.full(len(table.frame), np.nan)
    spans: Counter[str] = Counter()
    for _, person_visits in visits.groupby(["cohort", "person"]):
        observed = person_visits.dropna(subset="value")
        if len(observed) > 1 and observed.index[0] == person_visits.index[0]:
            changes[observed.index[0]] = observed["value"].iloc[-1] - observed["value"].iloc[0]
            spans[f"{observed['label'].iloc[0]} to {observed['label'].iloc[-1]}"] += 1
    if not spans and not predicting:
        raise InputError(
            f"{table.title}: task {keys.title} has change: true, but no person has a value of {keys.column} at their "
            "first visit and at a later one; expected a row for each visit. Check data.person, and that data.query and "
            "the task's filter and visits select at least two visits."
        )
    note = f"{keys.title}: the first scan predicts the last {keys.column} minus the first, in {spans.total():,} people."
    if frequent := [f"{span} ({count:,})" for span, count in spans.most_common() if count >= MIN_LISTED_COUNT]:
        note += f" Frequent visits: {', '.join(frequent)}."
    return TaskRows(task, changes, levels.eligible, (note,) if spans else ())


def _sort_visits(keys: TaskKeys, table: Table, visits: pd.DataFrame) -> pd.DataFrame:
    """Return the rows of ``visits`` that ``keys.visits`` selects in temporal order, with the column ``label``."""
    column = table.resolve_column(keys.visit_column) if keys.visit_column else find_session_column(table)
    if column is None:
        raise InputError(
            f"{table.title} has no session column to order the visits of task {keys.title}. Set its visit_column to "
            "a column of numbers or YYYY-MM-DD dates, such as age."
        )
    labels = np.array(table.get_cells(column), object)[visits.index].tolist()
    visits = visits.assign(label=labels)
    if keys.visits:
        visits = visits.assign(time=_rank_labels(keys, column, labels)).dropna(subset="time")
    else:
        visits = visits.assign(time=_parse_times(labels, is_declared=bool(keys.visit_column)))
    for error_mask, problem in (
        (visits["time"].isna(), "gives no certain order"),
        (visits.duplicated(["cohort", "person", "time"]), "occurs twice in one person"),
    ):
        if error_mask.any():
            row = visits.index[error_mask][0]
            raise InputError(
                f"{table.locations[row]}: {column} is {visits['label'][row]!r}, which {problem}, so task {keys.title} "
                f"cannot order the visits. {ORDER_REMEDY}"
            )
    return visits.sort_values("time")


def _rank_labels(keys: TaskKeys, column: str, labels: Sequence[str]) -> list[float]:
    """Return the index of each of ``labels`` in ``keys.visits``, or NaN."""
    sessions = list(map(normalise_session, labels))
    ranks = {normalise_session(visit): rank for rank, visit in enumerate(keys.visits or ())}
    if len(ranks) < max(2, len(keys.visits or ())) or not ranks.keys() <= set(sessions):
        raise InputError(
            f"Task {keys.title} has visits: {list(keys.visits or ())}; expected at least two different values of "
            f"{column}. Choose from {format_values(set(labels))}."
        )
    return [ranks.get(session, np.nan) for session in sessions]


def _parse_times(labels: Sequence[str], is_declared: bool) -> list[float]:
    """Return ``labels`` as numbers, or as ISO dates in seconds if none is a number; NaN for any other label."""
    numbers = [parse_cell(SESSION_PREFIX.sub("", label)) for label in labels]
    if not any(isinstance(number, float) for number in numbers):
        return list(map(_parse_date, labels))
    limit = np.inf if is_declared else MAX_VISIT_NUMBER
    return [number if isinstance(number, float) and number <= limit else np.nan for number in numbers]


def _parse_date(label: str) -> float:
    try:
        return (datetime.fromisoformat(label).replace(tzinfo=None) - datetime.min).total_seconds()
    except ValueError:
        return np.nan
