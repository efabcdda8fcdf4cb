"""Tables that hold each subject's ID, phenotypes and named edges in one row."""

import csv
import io
from collections.abc import Collection
from dataclasses import replace
from itertools import islice
from pathlib import Path

import numpy as np

from neuromtl.data.participants.table_keys import ID_NAMES, NDA_NAMES, find_columns
from neuromtl.data.participants.tables import MISSING_NUMBERS, Table, normalise_id
from neuromtl.data.readers.blocks import Block
from neuromtl.data.readers.edge_names import find_edge_columns
from neuromtl.data.readers.text import detect_separator, read_text
from neuromtl.errors import InputError

#: The header may follow a title.
SAMPLED_LINES = 5


def is_wide_table(path: Path) -> bool:
    """Return whether a text table has a named column for every edge, plus other columns besides a leading ID."""
    lines = list(islice(filter(str.strip, io.StringIO(read_text(path), newline=None)), SAMPLED_LINES))
    separator = detect_separator(lines) or "\t"
    for line in lines:
        try:
            header = [name.strip() for name in next(csv.reader([line], delimiter=separator))]
        except csv.Error:
            return False
        if indices := find_edge_columns(header):
            return indices[0] > 1 or any(header[indices[0] + len(indices) :])
    return False


def remove_edge_columns(table: Table) -> Table:
    columns = table.frame.columns
    return replace(table, frame=table.frame.drop(columns=columns[find_edge_columns(list(columns))]))


def read_wide_rows(path: Path, table_ids: Collection[str]) -> list[tuple[str, Block]]:
    """Return (subject ID, ``[1, edge]`` Block) per row. The known ``table_ids`` help to identify the ID column."""
    table = Table.read(path)
    phenotypes = remove_edge_columns(table)
    edges = table.frame.drop(columns=phenotypes.frame.columns)
    try:
        values = edges.replace("", "nan").to_numpy(object).astype(float)
        values[np.isin(values, list(MISSING_NUMBERS))] = np.nan
    except ValueError:
        # Slower, but it accepts words for missing values and locates any other cell.
        values = np.column_stack([replace(table, frame=edges[[name]]).parse_numbers(name) for name in edges])
    names = tuple(edges.columns)
    ids = phenotypes.get_cells(_find_id_column(phenotypes, table_ids))
    return [(subject, Block(row[None], names)) for subject, row in zip(ids, values, strict=True)]


def _find_id_column(table: Table, table_ids: Collection[str]) -> str:
    standard_columns = find_columns(table, (*ID_NAMES, *NDA_NAMES))
    candidates = standard_columns or table.frame
    match_counts = {name: len(set(map(normalise_id, table.get_cells(name))) & set(table_ids)) for name in candidates}
    best_columns = [name for name, count in match_counts.items() if count == max(match_counts.values())]
    if not standard_columns and len(best_columns) > 1:
        raise InputError(
            f"{table.title}: the ID column is ambiguous ({', '.join(best_columns)}). Rename it to participant_id."
        )
    return best_columns[0]
