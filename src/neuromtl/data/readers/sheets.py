"""Reading and cleaning of tables, from delimited text or from a registered table format."""

import csv
import io
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path

from neuromtl.data.readers.cells import Rows, Sheet
from neuromtl.data.readers.limits import check_subject_count
from neuromtl.data.readers.registry import TABLE_READERS
from neuromtl.data.readers.text import NOT_TEXT_REMEDY, WINDOWS_ENCODING, decode_file, detect_separator
from neuromtl.errors import InputError

SAMPLED_ROWS = 50
REPAIR_REMEDY = "Repair or replace the table."
COMMA_DECIMAL = re.compile(r"[-+\u2212]?\d*,\d+([eE][-+]?\d+)?")
THOUSANDS = re.compile(r"[-+\u2212]?[1-9]\d{0,2},\d{3}")
POINT_DECIMAL = re.compile(r"[-+\u2212]?\d*\.\d+")

#: The column that every table from the NIMH Data Archive has.
NDA_KEY = "subjectkey"


def read_sheets(path: Path, separator: str | None = None, sheet: str | Sequence[str] | None = None) -> list[Sheet]:
    """Return the sheets of ``path``, each with a header. Empty rows and a title above the header are dropped."""
    if reader := TABLE_READERS.find_reader(path):
        sheets = reader(path, sheet)
    else:
        text_sheet, separator = _read_delimited(path, separator)
        sheets = [text_sheet]
    return [_clean_sheet(path, raw_sheet, separator == ";") for raw_sheet in sheets]


def _read_delimited(path: Path, separator: str | None) -> tuple[Sheet, str]:
    text, encoding = decode_file(path)
    if "\0" in text:
        raise InputError(
            f"{path} contains a NUL byte at offset {text.index(chr(0))}; expected delimited text. {NOT_TEXT_REMEDY}"
        )
    sample = list(islice(filter(str.strip, io.StringIO(text, newline=None)), SAMPLED_ROWS))
    separator = separator or detect_separator(sample) or "\t"
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=separator, strict=True, skipinitialspace=True)
    try:
        rows = [(reader.line_num, row) for row in reader]
    except csv.Error as error:
        raise InputError(f"{path}, line {reader.line_num}: {error}. Check its quotes. {REPAIR_REMEDY}") from None
    note = f"{path} is read as Windows-1252. If its accents look wrong, save it as UTF-8."
    return Sheet(dict(rows), f"{path}, line", notes=(note,) if encoding == WINDOWS_ENCODING else ()), separator


def _clean_sheet(path: Path, sheet: Sheet, uses_semicolons: bool) -> Sheet:
    rows = {
        number: row if joined.isascii() else list(map(normalise_unicode, row))
        for number, row in sheet.rows.items()
        if (joined := "".join(row)).strip()
    }
    header_line = 0 if sheet.header else _find_header_line(rows)
    header = [normalise_unicode(name).strip() for name in sheet.header or rows.get(header_line, [])]
    rows = {number: row for number, row in rows.items() if number > header_line}
    notes = sheet.notes
    first_line = min(rows, default=0)
    if rows and _is_nda_description(header, rows[first_line]):
        notes += (f"{sheet.location} {first_line} holds NDA's descriptions of the columns, and is skipped.",)
        del rows[first_line]
    if not rows:
        raise InputError(f"{path} has no rows under a header. {REPAIR_REMEDY}")
    if not header:
        raise InputError(f"{path} has no header: no line names most of its columns. {REPAIR_REMEDY}")
    check_subject_count(str(path), len(rows))
    # Spreadsheets add empty columns on the right.
    while len(header) > 1 and not header[-1] and all(_count_cells(row) < len(header) for row in rows.values()):
        header.pop()
    header = [name or f"column {number}" for number, name in enumerate(header, 1)]
    name, count = Counter(header).most_common(1)[0]
    if count > 1:
        raise InputError(f"{sheet.location} {header_line}: {count} columns are named {name!r}. Rename all but one.")
    for number, row in rows.items():
        if not _count_cells(row) <= len(header) <= len(row):
            raise InputError(
                f"{sheet.location} {number}: {len(row)} cells where the header has {len(header)}, so the "
                "table is truncated or corrupt. Repair or replace it."
            )
    columns = [_replace_decimal_commas(column, uses_semicolons) for column in zip(*rows.values(), strict=False)]
    rows = dict(zip(rows, map(list, zip(*columns[: len(header)], strict=True)), strict=True))
    return replace(sheet, header=header, rows=rows, notes=notes)


def _is_nda_description(header: list[str], row: list[str]) -> bool:
    """Return whether ``row`` is the NIMH Data Archive's row of descriptions: its ``subjectkey`` is a sentence."""
    return any(name.casefold() == NDA_KEY and len(cell.split()) > 2 for name, cell in zip(header, row, strict=False))


def normalise_unicode(cell: str) -> str:
    """Return ``cell`` in Unicode NFC form, since macOS stores an accent separately from its letter."""
    return cell if cell.isascii() else unicodedata.normalize("NFC", cell.replace("\xa0", " "))


def _find_header_line(rows: Rows) -> int:
    """Return the line number of the first row that names most of the columns; 0 if there is none."""
    sample = dict(islice(rows.items(), SAMPLED_ROWS))
    cell_counts = Counter(map(_count_cells, sample.values()))
    modal_count = max(cell_counts, key=lambda count: (cell_counts[count], count), default=0)
    for number, row in sample.items():
        # pandas leaves the name of its index blank.
        filled_count = sum(bool(cell.strip()) for cell in row) + (not row[0].strip())
        if 2 * filled_count > modal_count and 4 * _count_cells(row) >= 3 * modal_count:
            return number
    return 0


def _replace_decimal_commas(column: tuple[str, ...], uses_semicolons: bool) -> tuple[str, ...]:
    """Return ``column`` with decimal commas replaced by points; unchanged if they may be thousands separators."""
    commas = [cell for cell in column if "," in cell and COMMA_DECIMAL.fullmatch(cell.strip())]
    if not commas or any(POINT_DECIMAL.fullmatch(cell.strip()) for cell in column):
        return column
    if not uses_semicolons and all(THOUSANDS.fullmatch(cell.strip()) for cell in commas):
        return column
    replacements = {cell: cell.replace(",", ".") for cell in commas}
    return tuple(replacements.get(cell, cell) for cell in column)


def _count_cells(row: list[str]) -> int:
    return next((count for count in range(len(row), 0, -1) if row[count - 1].strip()), 0)
