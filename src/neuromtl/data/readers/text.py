"""Decoding and parsing of numeric text files. Arrow parses them, since it releases the GIL."""

import io
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from charset_normalizer import from_bytes

from neuromtl.data.readers.limits import MAX_TEXT_BYTES, check_bytes
from neuromtl.errors import InputError

WINDOWS_ENCODING = "cp1252"
ENCODINGS = ["utf_8", "utf_16", WINDOWS_ENCODING]
# In order of precedence. The comma is last because it is also a decimal mark.
SEPARATORS = "\t;|,"
NOT_TEXT_REMEDY = "If it is text, save it as UTF-8. Otherwise decompress it, or rename it with its format's extension."
REPLACE_REMEDY = "Download or export the file again."
BAD_LINE_REMEDY = "If it is a scan, correct that line or replace the file. Otherwise exclude it from data.files."


def create_read_error(path: Path, error: OSError) -> InputError:
    if path.is_symlink() and not path.exists():
        return InputError(
            f"{path} is a link to {path.readlink()}, which does not exist. Restore that file or, in a "
            "DataLad dataset, fetch it with `datalad get`."
        )
    return InputError(f"Cannot read {path}: {error.strerror}. Check the path and its permissions.")


@contextmanager
def translate_read_errors(path: Path, format_name: str, remedy: str) -> Iterator[None]:
    """Convert any exception from a library's reader to InputError, since corrupt files raise nearly every type."""
    try:
        yield
    except InputError:
        raise
    except (FileNotFoundError, PermissionError) as error:
        raise create_read_error(path, error) from None
    except Exception as error:
        raise InputError(f"Cannot read {path} as {format_name} ({error}). If truncated, replace it. {remedy}") from None


def check_file_size(path: Path) -> None:
    try:
        check_bytes(path, path.stat().st_size, MAX_TEXT_BYTES, "Check that it is the right file, or split it.")
    except OSError as error:
        raise create_read_error(path, error) from None


def read_text(path: Path) -> str:
    return decode_file(path)[0]


def decode_file(path: Path) -> tuple[str, str]:
    check_file_size(path)
    try:
        data = path.read_bytes()
    except OSError as error:
        raise create_read_error(path, error) from None
    # An empty sample disables the language statistics, which mistake numbers and IDs for noise. The result is the
    # first encoding that decodes the whole file.
    match = from_bytes(
        data, steps=1, chunk_size=0, threshold=np.inf, cp_isolation=ENCODINGS, preemptive_behaviour=False
    ).best()
    if match is None:
        raise InputError(f"{path} is not text in UTF-8, UTF-16 or Windows-1252. {NOT_TEXT_REMEDY}")
    text = str(match)
    if not text or text.isspace():
        raise InputError(f"{path} is empty. {REPLACE_REMEDY}")
    return text, match.encoding


def detect_separator(lines: Sequence[str]) -> str | None:
    """Return the separator (tab, ``;``, ``|``, ``,``) that splits the most ``lines`` into equally many cells, or None.

    Return a space if the commas are decimal marks, or if only spaces split the lines consistently.
    """
    lines = [re.sub(r'"[^"]*"', "0", line).strip(" \n") for line in lines]

    def count_agreeing_lines(separator: str) -> int:
        counts = Counter(len(line.split()) - 1 if separator == " " else line.count(separator) for line in lines)
        return max((line_count for count, line_count in counts.items() if count), default=0)

    best = max(SEPARATORS, key=count_agreeing_lines)
    if best == "," and 2 * sum(map(_has_decimal_commas, lines)) > len(lines):
        return " "
    if count_agreeing_lines(best) < min(2, len(lines)) and count_agreeing_lines(" ") == len(lines):
        return " "
    return best if count_agreeing_lines(best) else None


def _has_decimal_commas(line: str) -> bool:
    if " " not in line or not re.search(r"\d +[-+]?\d+,\d", line):
        return False
    return all(re.fullmatch(r"[^,]*|[-+]?\d*,\d+([eE][-+]?\d+)?", cell) for cell in line.split())


def parse_numbers(
    path: Path,
    text: str,
    separator: str | None = None,
    *,
    column_count: int | None = None,
    skip_lines: int = 0,
    skip_columns: int = 0,
) -> np.ndarray:
    """Parse ``text``, read from ``path``, into float64 ``[row, column]``; InputError if it is ragged or non-numeric.

    ``separator`` is one ASCII character, or None for any run of white space. ``column_count`` includes the skipped
    columns, and defaults to that of the first line. Blank lines are skipped.
    """
    # Several times faster than ``text.split``, which holds the GIL.
    lines = [line.strip() for line in io.BytesIO(text.encode())][skip_lines:]
    line_numbers = [number for number, line in enumerate(lines, skip_lines + 1) if line]
    if not line_numbers:
        raise InputError(f"{path} has a header but no numbers. {REPLACE_REMEDY}")
    cells, cell_counts = _split_cells([line for line in lines if line], separator)
    column_count = column_count or int(cell_counts[0])
    if len(ragged_indices := np.flatnonzero(cell_counts != column_count)):
        raise InputError(
            f"{path}, line {line_numbers[ragged_indices[0]]}: {cell_counts[ragged_indices[0]]} values where "
            f"{column_count} are expected, so the file is truncated or is not a rectangular array. {BAD_LINE_REMEDY}"
        )

    if skip_columns:
        cells = cells.filter(np.tile(np.arange(column_count) >= skip_columns, len(cell_counts)))
    try:
        return cells.cast(pa.float64()).to_numpy().reshape(len(cell_counts), -1)
    except pa.ArrowInvalid:
        position = _find_first_non_number(cells)
        row, column = divmod(position, column_count - skip_columns)
        raise InputError(
            f"{path}, line {line_numbers[row]}, column {column + skip_columns + 1}: "
            f"{cells[position].as_py()[:40]!r} is not a number. {BAD_LINE_REMEDY}"
        ) from None


def _split_cells(lines: list[bytes], separator: str | None) -> tuple[pa.Array, np.ndarray]:
    """Return the stripped cells of the stripped ``lines``, and the number of cells in each line.

    NumPy finds the separators, and Arrow uses their positions as offsets into the same bytes. Splitting in Arrow takes
    as long as parsing the numbers.
    """
    separator_bytes = (separator or " ").encode()
    text = bytearray(separator_bytes).join([b"", *lines, b""])
    codes = np.frombuffer(text, np.uint8)
    if separator:
        starts = np.flatnonzero(codes == ord(separator_bytes))
        if not separator.isspace():
            codes[starts] = ord(" ")
    else:
        whitespace_mask = (codes == ord(" ")) | ((codes >= ord("\t")) & (codes <= ord("\r")))
        whitespace_mask[1:] &= ~whitespace_mask[:-1]
        starts = np.flatnonzero(whitespace_mask)
    cells = pa.LargeStringArray.from_buffers(len(starts) - 1, pa.py_buffer(starts), pa.py_buffer(text))
    first_cells = np.searchsorted(starts, np.cumsum([0, *(len(line) + 1 for line in lines)]))
    return pc.ascii_trim_whitespace(cells), np.diff(first_cells)


def _find_first_non_number(cells: pa.Array) -> int:
    """Return the index of the first non-numeric cell, by bisection, since Arrow's error has no position."""
    low, high = 0, len(cells)
    while high - low > 1:
        middle = (low + high) // 2
        try:
            cells[low:middle].cast(pa.float64())
            low = middle
        except pa.ArrowInvalid:
            high = middle
    return low
