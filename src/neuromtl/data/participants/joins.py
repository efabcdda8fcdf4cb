"""``data.join``: more columns for a participants table, matched by ID and, where both tables have one, by session."""

import glob
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import pandas as pd

from neuromtl.data.participants.sessions import find_session_column, normalise_session
from neuromtl.data.participants.tables import Table, normalise_id, normalise_name, parse_cell
from neuromtl.errors import InputError

#: BIDS's table of one participant's sessions, whose ID is in its name only.
SESSIONS_FILE = re.compile(r"(sub-[^\W_]+)_sessions\.tsv")
BIDS_ID = "participant_id"
#: The header that an unnamed first column gets. R and pandas write row numbers there.
INDEX_COLUMN = "column 1"


def find_join_paths(patterns: Sequence[str]) -> list[Path]:
    """Return the distinct files that match ``patterns`` (paths or globs). Raise InputError if one matches none."""
    paths: list[Path] = []
    for pattern in patterns:
        path = Path(pattern).expanduser()
        # Path.glob takes no absolute pattern.
        matches = [path] if path.exists() else sorted(map(Path, glob.glob(str(path), recursive=True)))  # noqa: PTH207
        if not matches:
            raise InputError(f"data.join={pattern} matches no file, starting from {Path.cwd()}. Correct the path.")
        paths += matches
    return list(dict.fromkeys(paths))


def read_join_tables(patterns: Sequence[str]) -> list[Table]:
    """Return a table per file that matches ``patterns``; all ``sub-<ID>_sessions.tsv`` are merged into the first."""
    tables, session_tables = [], []
    for path in find_join_paths(patterns):
        table = Table.read(path)
        if match := SESSIONS_FILE.fullmatch(path.name):
            session_tables.append(replace(table, frame=table.frame.assign(**{BIDS_ID: match[1]})))
        else:
            tables.append(table)
    if session_tables:
        tables.insert(0, replace(Table.stack(session_tables), title="sub-*_sessions.tsv"))
    return tables


def join_table(table: Table, id_column: str, other: Table, other_id_column: str) -> tuple[Table, set[int]]:
    """Return ``table`` with the columns of ``other``, and the indices of the rows of ``other`` that matched.

    If only ``other`` has a session column, a row of ``table`` is repeated for each of its sessions there.
    Raise InputError if ``other`` repeats an ID and session, or a column of both tables has conflicting values.
    """
    session_column = find_session_column(table)
    other_session_column = find_session_column(other)
    _check_unique_keys(other, other_id_column, other_session_column)
    if not (session_column and other_session_column):
        session_column = other_session_column = None
    indices = defaultdict(list)
    for index, key in enumerate(_get_keys(other, other_id_column, other_session_column)):
        if key[0]:
            indices[key].append(index)
    keys = _get_keys(table, id_column, session_column)
    pairs = [(row, index) for row, key in enumerate(keys) for index in indices.get(key, [-1])]
    table = table.take([row for row, _ in pairs])
    other_rows = [index for _, index in pairs]
    other_locations = [other.locations[index] if index >= 0 else "" for index in other_rows]
    added = other.frame.reindex(other_rows, fill_value="").reset_index(drop=True)
    added = added.drop(columns=[other_id_column, other_session_column, INDEX_COLUMN], errors="ignore")
    names = {normalise_name(name): name for name in table.frame}
    common_columns = {name: names[normalise_name(name)] for name in added if normalise_name(name) in names}
    merged = {
        name: _merge_cells(table, name, added[other_name].tolist(), other_locations)
        for other_name, name in common_columns.items()
    }
    locations = tuple(" and ".join(filter(None, pair)) for pair in zip(table.locations, other_locations, strict=True))
    frame = pd.concat([table.frame.assign(**merged), added.drop(columns=list(common_columns))], axis=1)
    value_labels = {**other.value_labels, **table.value_labels}
    return replace(table, frame=frame, locations=locations, value_labels=value_labels), set(other_rows) - {-1}


def describe_join(other: Table, id_column: str, matched_rows: set[int]) -> str:
    """Return a note that counts the matched and unmatched rows of ``other``. Raise InputError if none matched."""
    ids = other.get_cells(id_column)
    if not matched_rows:
        session_column = find_session_column(other)
        raise InputError(
            f"No row of {other.title} in data.join matches a row of data.table; its first {id_column} is "
            f"{ids[0]!r}. Give both tables the same IDs{f' and values of {session_column}' if session_column else ''}."
        )
    note = f"data.join: {len(matched_rows):,} rows of {other.title} are joined by {id_column}"
    if unmatched := [subject for row, subject in enumerate(ids) if row not in matched_rows]:
        note += f"; {len(unmatched):,} match no row of data.table and are ignored, such as {unmatched[0]}"
    return f"{note}."


def _get_keys(table: Table, id_column: str, session_column: str | None) -> list[tuple[str, str]]:
    sessions = table.get_cells(session_column) if session_column else [""] * len(table.frame)
    return list(zip(map(normalise_id, table.get_cells(id_column)), map(normalise_session, sessions), strict=True))


def _check_unique_keys(table: Table, id_column: str, session_column: str | None) -> None:
    first_rows: dict[tuple[str, str], int] = {}
    for row, key in enumerate(_get_keys(table, id_column, session_column)):
        if key[0] and first_rows.setdefault(key, row) != row:
            raise InputError(
                f"{table.locations[row]} has the same {' and '.join(filter(None, (id_column, session_column)))} as "
                f"{table.locations[first_rows[key]]}. A table in data.join needs one row for each ID, or for each ID "
                "and session_id."
            )


def _merge_cells(table: Table, column: str, other_cells: Sequence[str], other_locations: Sequence[str]) -> list[str]:
    """Return ``column`` with its missing cells filled from ``other_cells``. Raise InputError if two values differ."""
    cells = table.get_cells(column)
    for row, other_cell in enumerate(other_cells):
        if parse_cell(cells[row]) is None:
            cells[row] = other_cell or cells[row]
        elif parse_cell(other_cell) not in (None, parse_cell(cells[row])):
            raise InputError(
                f"data.join: {column} is {cells[row]!r} at {table.locations[row]}, but {other_cell!r} at "
                f"{other_locations[row]}. Correct one value, or rename the column in one table."
            )
    return cells
