"""The common representation of all table formats: cells as text."""

import datetime
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pandas as pd

from neuromtl.data.readers.limits import MAX_TEXT_BYTES, check_bytes, check_subject_count
from neuromtl.data.readers.text import check_file_size
from neuromtl.errors import InputError

FEWER_COLUMNS_REMEDY = "Save only the columns that the study needs."
BYTES_PER_CELL = 8

#: The cells of each row, by line number.
Rows = dict[int, list[str]]


@dataclass(frozen=True)
class Sheet:
    """One table or worksheet as text: ``rows`` maps each line number to its cells.

    Attributes:
        location: the prefix of a row number in messages, such as ``table.csv, line``.
        header: the column names, if the format stores them separately from the rows.
        name: the sheet's name, if ``data.sheet`` is a list.
        value_labels: for each column, the label of each code.
    """

    rows: Rows
    location: str
    header: list[str] | None = None
    name: str | None = None
    value_labels: Mapping[str, Mapping[str, str]] = field(default_factory=dict)
    notes: tuple[str, ...] = ()


def format_cell(value: object) -> str:
    """Format ``value`` as in a CSV file: integers without a decimal point, and dates without a midnight time."""
    if isinstance(value, str):
        return value
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    if pd.isna(value) is True:
        return ""
    if isinstance(value, float | np.floating) and float(value).is_integer():
        return str(int(value))
    text = str(value)
    return text.removesuffix(" 00:00:00") if isinstance(value, datetime.datetime) else text


def convert_frame(path: Path, frame: pd.DataFrame) -> Sheet:
    """Return ``frame``, read from ``path``, as text cells. float32 keeps its shortest form, so 0.1 stays 0.1."""
    columns = []
    for _, column in frame.items():
        cells = column.to_numpy() if column.dtype == np.float32 else column.tolist()
        columns.append([format_cell(int(cell) if isinstance(cell, bool) else cell) for cell in cells])
    rows = dict(enumerate(map(list, zip(*columns, strict=True)), 1))
    return Sheet(rows, f"{path}, row", list(map(str, frame.columns)))


def check_shape(path: Path, row_count: int, column_count: int) -> None:
    check_subject_count(str(path), row_count)
    check_bytes(path, BYTES_PER_CELL * row_count * column_count, MAX_TEXT_BYTES, FEWER_COLUMNS_REMEDY)


@contextmanager
def translate_table_errors(path: Path, format_name: str) -> Iterator[None]:
    """Raise InputError if ``path`` is unreadable or too large, or if the ``with`` body that parses it raises."""
    check_file_size(path)
    try:
        yield
    except (InputError, KeyboardInterrupt, SystemExit):
        raise
    # A panic in a Rust library does not derive from Exception.
    except BaseException as error:
        raise InputError(
            f"Cannot read {path} as {format_name} ({str(error).strip()[:200]}). Save it again without a password, or "
            "as CSV. If it is already text, change its extension to .csv."
        ) from None
