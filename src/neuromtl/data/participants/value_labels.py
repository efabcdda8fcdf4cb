"""SPSS and Stata value labels, which map a column's numeric codes to text."""

from collections.abc import Collection
from dataclasses import replace

import pandas as pd

from neuromtl.data.participants.tables import CODE_SUFFIX, Table, parse_cell
from neuromtl.data.participants.task_keys import format_values


def apply_value_labels(table: Table, missing: Collection[str] = (), keep: Collection[str] = ()) -> Table:
    """Return ``table`` with codes replaced by their SPSS or Stata labels, in fully labelled columns not in ``keep``.

    The codes move to ``<column>_code``. A code whose label is a missing value or is in ``missing`` becomes blank.
    """
    missing_codes = {None, *map(parse_cell, missing)}
    label_columns = {}
    code_columns = {}
    for column, labels in table.value_labels.items():
        if column in keep or not table.has_column(column):
            continue
        cells = table.get_cells(column)
        valid_codes = {cell for cell in set(cells) if parse_cell(cell) is not None}
        valid_codes -= {cell for cell, label in labels.items() if parse_cell(label) in missing_codes}
        valid_cells = [cell if cell in valid_codes else "" for cell in cells]
        if valid_codes and all(map(labels.get, valid_codes)):
            label_columns[column] = [labels[cell] if cell in valid_codes else "" for cell in cells]
            if not table.has_column(column + CODE_SUFFIX):
                code_columns[column + CODE_SUFFIX] = valid_cells
        else:
            code_columns[column] = valid_cells
    if not (label_columns or code_columns):
        return table
    changed = pd.DataFrame(label_columns | code_columns, dtype=str)
    order = list(dict.fromkeys([*table.frame, *changed]))
    frame = pd.concat([table.frame.drop(columns=changed.columns, errors="ignore"), changed], axis=1)[order]
    notes = table.notes
    if label_columns:
        names = format_values(label_columns)
        notes += (f"{table.title}: value labels are read for {names}. Append {CODE_SUFFIX} to a name for its codes.",)
    value_labels = {column: labels for column, labels in table.value_labels.items() if column not in label_columns}
    return replace(table, frame=frame, value_labels=value_labels, notes=notes)
