"""A table's session column, and the IDs of a table with a row for each participant and session."""

import re
from collections.abc import Sequence
from dataclasses import replace

from neuromtl.data.participants.tables import Table, normalise_id, normalise_name, parse_cell

# Compared without case, spaces or punctuation, in order of precedence.
SESSION_NAMES = (
    *(
        stem + suffix
        for stem in ("session", "ses", "visit", "timepoint", "wave")
        for suffix in ("id", "", "label", "name", "code", "number", "num", "no")
    ),
    *("eventname", "redcapeventname", "viscode"),
)
SESSION_PREFIX = re.compile(r"^(?:ses-|(?:session|ses|visit)[-_ ]?(?=\d))", re.IGNORECASE)


def find_session_column(table: Table) -> str | None:
    """Return the name of the non-empty column that comes first in ``SESSION_NAMES``; None if there is none."""
    columns = [column for name in SESSION_NAMES for column in table.frame if normalise_name(column) == name]
    return next((column for column in columns if any(map(normalise_session, table.get_cells(column)))), None)


def normalise_session(text: str) -> str:
    """Return one spelling for ``ses-01``, ``visit1`` and ``1.0``, without case or punctuation; empty if missing."""
    if parse_cell(text) is None:
        return ""
    return normalise_id(re.sub(r"[\W_]", "", normalise_id(SESSION_PREFIX.sub("", text))))


def create_session_ids(table: Table, id_column: str, session_column: str, remedy: str) -> list[str]:
    """Return an ID such as ``sub-01_ses-2`` for each row. Raise InputError with ``remedy`` if two rows share one."""
    ids = table.get_cells(id_column)
    sessions = table.get_cells(session_column)
    # Names that differ only in spelling, such as 01 and 1, must count as duplicates.
    spelling = {normalise_id(subject): subject for subject in reversed(ids)}
    labels = _get_labels(sessions)
    names = [
        spelling[normalise_id(subject)] + (f"_ses-{label}" if subject and label else "")
        for subject, label in zip(ids, labels, strict=True)
    ]
    return replace(table, frame=table.frame.assign(**{id_column: names})).parse_ids(id_column, remedy)


def _get_labels(sessions: Sequence[str]) -> list[str]:
    cells = {normalise_session(cell): SESSION_PREFIX.sub("", cell) for cell in sorted(set(sessions))}
    labels = {session: cell if session and cell.isalnum() else session for session, cell in cells.items()}
    return [labels[normalise_session(cell)] for cell in sessions]
