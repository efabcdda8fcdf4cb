"""Matching scan files to rows of the participants table by a session column, or by ``data.file_column``."""

import os
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path, PurePosixPath

from neuromtl.data.discovery.filenames import parse_path_labels
from neuromtl.data.participants.records import ScanReference
from neuromtl.data.participants.sessions import normalise_session
from neuromtl.data.participants.tables import Table, normalise_id, parse_cell
from neuromtl.data.participants.task_keys import format_values
from neuromtl.data.participants.visits import DUPLICATE_ID_REMEDY, SESSION_NOTE
from neuromtl.errors import InputError

#: The scan reference of each row, by subject name.
References = Mapping[str, ScanReference]
FILE_COLUMN_REMEDY = "set data.file_column to a column that names each row's file"


def match_sessions(
    paths: Sequence[Path], ids: Sequence[str], references: References, use_sessions: bool
) -> tuple[list[str], list[str]]:
    """Return the subject (table row) name for each path, or a display name if no row matches, and notes for the user.

    ``ids`` has the ID in each path. Sessions must match too if ``use_sessions``, or if an ID has several rows.
    """
    rows: dict[str, dict[str, str]] = defaultdict(dict)
    for name, reference in references.items():
        rows[reference.subject_id][reference.session] = name
    has_repeated_ids = len(rows) < len(references)
    cells = set().union(*{reference.table_sessions for reference in references.values()})
    table_sessions = set(map(normalise_session, cells)) - {""}
    keys = list(map(normalise_id, ids))
    sessions = _find_sessions(paths, table_sessions) if table_sessions else [""] * len(paths)
    file_sessions = {session for key, session in zip(keys, sessions, strict=True) if session and key in rows}
    has_bids_labels = any(cell.startswith("ses-") for cell in cells)
    is_comparable = bool(file_sessions) and (has_bids_labels or bool(file_sessions & table_sessions))
    if not (has_repeated_ids or (use_sessions and is_comparable)):
        return [next(iter(rows.get(key, {}).values()), name) for key, name in zip(keys, ids, strict=True)], []

    row_sessions = {reference.session for reference in references.values()}
    if not row_sessions & file_sessions or (not has_bids_labels and _is_offset(table_sessions, file_sessions)):
        remedy = (
            DUPLICATE_ID_REMEDY if has_repeated_ids else "Or set data.session to the session to read for every row."
        )
        raise InputError(
            f"The rows of data.table have the sessions {format_values(row_sessions - {''})}, and the paths of "
            f"data.files, such as {paths[0]}, have {format_values(file_sessions) or 'none'}. Write each row's session "
            f"as in its path (ses-LABEL), or {FILE_COLUMN_REMEDY}. {remedy}"
        )
    labelled_ids = {key for key, session in zip(keys, sessions, strict=True) if session}
    names = []
    for name, key, session in zip(ids, keys, sessions, strict=True):
        candidates = rows.get(key, {})
        # If an ID has one row, a session that only the row or only the paths state is not a conflict.
        if len(candidates) == 1 and ("" in candidates or key not in labelled_ids):
            names.append(next(iter(candidates.values())))
        elif session and session in candidates:
            names.append(candidates[session])
        else:
            names.append(f"{name} (session {session or 'unknown'})" if candidates else name)
    return names, [SESSION_NOTE]


def match_file_column(paths: Sequence[Path], references: References) -> tuple[dict[Path, str], set[str]]:
    """Return (subject name by path, ``data.file_column`` values that match no path).

    Raises InputError if a value matches several paths, or two subjects name the same path.
    """
    by_location = {_get_location(path): path for path in paths}
    by_suffix = defaultdict(list)
    for path in paths:
        parts = path.absolute().parts
        for start in range(1, len(parts)):
            by_suffix[parts[start:]].append(path)

    def find_paths(text: str, directory: Path) -> set[Path]:
        if "\0" in text:
            return set()
        relative = PurePosixPath(os.path.expanduser(text.replace("\\", "/")))  # noqa: PTH111
        locations = {_get_location(base / relative) for base in (Path(), directory)}
        return {by_location[key] for key in locations & by_location.keys()} or set(by_suffix[relative.parts])

    subject_by_path: dict[Path, str] = {}
    unmatched = set()
    for name, reference in references.items():
        texts = [reference.files]
        if not find_paths(reference.files, reference.directory):
            texts = [text.strip() for text in re.split(r"[;,|]", reference.files)]
        for text in (text for text in texts if parse_cell(text) is not None):
            matches = sorted(find_paths(text, reference.directory))
            if not matches:
                unmatched.add(text)
            elif len(matches) > 1:
                raise InputError(
                    f"In data.file_column, {text!r} of subject {name} names both {matches[0]} and {matches[1]}. "
                    "Use a longer path, or restrict data.files."
                )
            elif subject_by_path.setdefault(matches[0], name) != name:
                raise InputError(
                    f"In data.file_column, subjects {subject_by_path[matches[0]]} and {name} both name {matches[0]}. "
                    "Correct one of the rows."
                )
    return subject_by_path, unmatched


def suggest_file_column(table: Table, paths: Sequence[Path]) -> str:
    """Return an error hint to set ``data.file_column``, naming the ``table`` column with the file names, if any."""
    names = {path.name for path in paths}
    counts = {
        column: len({re.split(r"[/\\]", cell)[-1] for cell in table.get_cells(column)} & names)
        for column in table.frame
    }
    column = max(counts, key=counts.__getitem__)
    if not counts[column]:
        return f"Or {FILE_COLUMN_REMEDY}."
    return f"Or set data.file_column={column}, since that column holds the files' names."


def _get_location(path: Path) -> Path:
    """Return ``path`` with only its directory resolved, since DataLad links files with equal content to one target."""
    return path.parent.resolve() / path.name


def _find_sessions(paths: Sequence[Path], table_sessions: set[str]) -> list[str]:
    """Return each path's session: its ``ses-`` label, else its one word in ``table_sessions``, else an empty string."""
    root = os.path.commonpath([path.absolute().parent for path in paths])
    sessions = []
    for path in paths:
        text = path.absolute().relative_to(root).as_posix()
        words = {word for pattern in (r"[^\W_]+", r"[^/]+") for word in re.findall(pattern, text)}
        matches = {normalise_session(word) for word in words if not word.isdecimal()} & table_sessions
        label = normalise_session(parse_path_labels(path).get("ses", ""))
        sessions.append(label or (matches.pop() if len(matches) == 1 else ""))
    return sessions


def _is_offset(table_sessions: set[str], file_sessions: set[str]) -> bool:
    """Return whether the table and the paths may count sessions from different numbers, as with 0, 1 and 1, 2."""
    if not all(map(str.isdecimal, table_sessions | file_sessions)):
        return False
    first_numbers = {min(map(int, sessions)) for sessions in (table_sessions, file_sessions)}
    is_nested = table_sessions <= file_sessions or file_sessions <= table_sessions
    return len(first_numbers) > 1 and not is_nested
