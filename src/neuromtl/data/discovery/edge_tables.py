"""Text files that hold the edges of all subjects, with one row per subject."""

import math
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from neuromtl.data.discovery.filenames import match_subjects
from neuromtl.data.discovery.wide_tables import is_wide_table, read_wide_rows
from neuromtl.data.inference.edge_order import has_edge_names, is_flattened_matrix
from neuromtl.data.participants.table_keys import ID_NAMES
from neuromtl.data.participants.tables import normalise_id, normalise_name
from neuromtl.data.readers.arrays import read_ids
from neuromtl.data.readers.blocks import Block, read_text_block
from neuromtl.data.readers.edge_names import infer_region_count
from neuromtl.data.readers.registry import SCAN_READERS
from neuromtl.data.readers.scan_sources import PartSource, ScanSource
from neuromtl.errors import InputError

TEXT_SUFFIXES = (".csv", ".tsv", ".txt", ".dat")

#: Each row's ID and its edges.
Rows = list[tuple[str, Block]]


def read_rows(path: Path, has_ids: bool) -> Rows:
    """Return (name, ``[1, edge]`` Block) per row. The name is the subject ID if ``has_ids``, else ``path[row]``."""
    id_names = set(map(normalise_name, ID_NAMES))
    block = read_text_block(path, (lambda name: normalise_name(name) in id_names) if has_ids else None)
    names = block.rows if has_ids and block.rows else [f"{path}[{row}]" for row in range(len(block.values))]
    rows = [Block(row[None], block.columns) for row in block.values]
    rows[-1] = Block(rows[-1].values, block.columns, truncated_line=block.truncated_line)
    return list(zip(names, rows, strict=True))


def read_cohort_rows(path: Path, subject_by_id: Mapping[str, str], stack_ids: str | None) -> Rows | None:
    """Return (subject ID, ``[1, edge]`` values) per row of ``path``; None unless it is text with a row per subject.

    IDs come from a column or ``stack_ids``. Raise InputError if rows look like edges but have no known ID.
    """
    if not _is_text_table(path):
        return None
    if is_wide_table(path):
        return read_wide_rows(path, subject_by_id)
    if stack_ids:
        names = read_ids(stack_ids, list(subject_by_id), {})
        rows = read_rows(path, has_ids=False)
        if len(names) != len(rows):
            raise InputError(
                f"{path} has {len(rows):,} rows, but data.stack_ids={stack_ids} gives {len(names):,} IDs. Expected one "
                "row of edges per ID. Correct the IDs or the file."
            )
        return [(name, block) for name, (_, block) in zip(names, rows, strict=True)]
    filename_has_id = normalise_id(match_subjects([path], list(subject_by_id))[0]) in subject_by_id
    try:
        rows = read_rows(path, has_ids=True)
    except InputError:
        if filename_has_id:
            return None
        raise
    first_row = rows[0][1]
    matched_ids = [name for name, _ in rows if normalise_id(name) in subject_by_id]
    # Numeric row names may be volume numbers, and a number in the file name may be the atlas size.
    if has_edge_names(first_row) or (matched_ids and not (filename_has_id and all(map(str.isdecimal, matched_ids)))):
        if matched_ids and not _are_row_numbers([name for name, _ in rows], subject_by_id):
            return rows
    elif filename_has_id:
        return None
    value_counts = (first_row.values.size, first_row.values.size + 1)
    if has_edge_names(first_row) or any(
        infer_region_count(count) or math.isqrt(count) ** 2 == count for count in value_counts
    ):
        raise InputError(
            f"Neither the name of {path} nor its first column holds an ID of data.table. If it is one subject's scan, "
            "put the ID in its name. If it has a row of edges per subject, put the IDs in its first column, or set "
            "data.stack_ids to a text file that lists them (data.stack_ids=table uses the table's row order)."
        )
    return None


def read_prediction_rows(path: Path, region_count: int | None) -> Rows | None:
    """Return (name, ``[1, edge]`` Block) per row if ``path`` is a text table of flattened connectomes; else None."""
    if not _is_text_table(path):
        return None
    if is_wide_table(path):
        return read_wide_rows(path, ())
    for has_ids in (True, False):
        with suppress(InputError):
            rows = read_rows(path, has_ids)
            first_row = rows[0][1]
            value_count = first_row.values.size
            is_full_matrix = region_count and value_count == region_count**2 and is_flattened_matrix(first_row.values)
            # A time series with one row per region may have any number of columns.
            is_ambiguous = region_count in (None, value_count, len(rows))
            is_triangle = not is_ambiguous and infer_region_count(value_count) == region_count
            if (has_ids or len(rows) > 1) and (has_edge_names(first_row) or is_full_matrix or is_triangle):
                return rows
    return None


def label_parts(path: Path, rows: Rows) -> list[tuple[str, ScanSource]]:
    return [(name, PartSource(path, index, block)) for index, (name, block) in enumerate(rows)]


def _is_text_table(path: Path) -> bool:
    return path.suffix.casefold() in TEXT_SUFFIXES and not SCAN_READERS.find_reader(path)


def _are_row_numbers(names: list[str], subject_by_id: Mapping[str, str]) -> bool:
    """Return whether ``names`` look like row numbers (from 0 in pandas, 1 in R) rather than the table's subject IDs."""
    sequences = [list(map(str, range(start, start + len(names)))) for start in (0, 1)]
    if names not in sequences or all(name in subject_by_id for name in names):
        return False
    return len(names) == len(subject_by_id) or (names[0] == "0" and "0" not in subject_by_id)
