"""Tables with one row per visit, in which ``data.query`` selects the visit."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace

from neuromtl.data.participants.query import evaluate_query
from neuromtl.data.participants.records import Participants
from neuromtl.data.participants.tables import Table, normalise_id
from neuromtl.data.readers.scan_sources import ScanFile
from neuromtl.errors import InputError

VISIT_SELECTED_NOTE = "data.query selects one row of each subject who has several."
ORDER_DIFFERS_NOTE = "The table's visits do not all list the same subjects in the same order."
SESSION_NOTE = "The table has a session column, so each row takes only the scans of its own session."
DUPLICATE_ID_REMEDY = (
    "Keep one of the rows or, if they are visits, select one with data.query, as in "
    "'data.query=\"eventname == baseline\"'."
)


def select_visit_rows(table: Table, column: str, query: str | None) -> Table:
    """Return ``table`` with only the rows that match ``query``, if an ID in ``column`` has several rows.

    An ID without a match keeps its first row, so that it is counted as excluded.
    """
    visits = defaultdict(list)
    for row, subject in enumerate(table.get_cells(column)):
        visits[normalise_id(subject) if subject else row].append(row)
    if not query or len(visits) == len(table.frame):
        return table
    match_mask = evaluate_query(table, query)
    indices = [row for rows in visits.values() for row in [row for row in rows if match_mask[row]] or rows[:1]]
    notes = (VISIT_SELECTED_NOTE,) if indices == sorted(indices) else (VISIT_SELECTED_NOTE, ORDER_DIFFERS_NOTE)
    return replace(table.take(sorted(indices)), notes=(*table.notes, *notes))


def check_stack_order(participants: Participants, stack_ids: Iterable[str | None]) -> None:
    """Raise InputError if ``data.stack_ids=table`` and the table's visits list the subjects in different orders."""
    if "table" in stack_ids and ORDER_DIFFERS_NOTE in participants.table.notes:
        raise InputError(
            f"{ORDER_DIFFERS_NOTE} So data.stack_ids=table could assign scans to the wrong subjects. Set it to a "
            "text file with the IDs in the scans' order."
        )


def check_sessions(participants: Participants, files: Sequence[ScanFile], notes: Sequence[str]) -> None:
    """Raise InputError if ``data.query`` selects a visit, ``files`` span sessions, and no session column matches them.

    The first session would be read, which need not be that visit. ``notes`` come from the discovery of ``files``.
    """
    if VISIT_SELECTED_NOTE not in participants.table.notes or SESSION_NOTE in notes:
        return
    required_ids = participants.get_required_ids()
    sessions = {
        file.session: file.source for file in files if file.subject in required_ids and not file.exclusion_reason
    }
    if len(sessions) > 1:
        first, second, *_ = sessions.values()
        raise InputError(
            f"data.query selects one visit, but the scans are of several sessions, such as {first.name} and "
            f"{second.name}. Set data.session to that visit's session, or set data.combine_sessions=true."
        )
