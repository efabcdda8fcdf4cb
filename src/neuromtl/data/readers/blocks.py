"""Parsing of a scan into a ``Block``: a 2-D array with labels, not yet identified as a time series or a matrix."""

import csv
import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np

from neuromtl.data.readers.limits import MAX_ARRAY_BYTES, check_bytes
from neuromtl.data.readers.text import REPLACE_REMEDY, detect_separator, parse_numbers, read_text
from neuromtl.errors import InputError

NUMBER = re.compile(r"[-+]?((\d+[.,]?\d*|[.,]\d+)(e[-+]?\d+)?|nan|inf(inity)?)|n/?a|", re.IGNORECASE)
# Common names of a first column that is an index and not a region.
INDEX_NAME = re.compile(r"|node|unnamed: 0|index|time(\W.*|_?points?)?|volume|frame", re.IGNORECASE)
# The default column names of R and MATLAB, which do not identify the axis.
PLACEHOLDER = re.compile(r"(?:V|X|Var)(\d+)")
NUMBERED_LABEL = re.compile(r"(\D*)([0-9]{1,9}(?:\.[0-9]+)?)(\D*)")
# XCP-D's multiverse layout adds this to the names of files and columns.
HASH = re.compile(r"_hash-[0-9A-Za-z+]+")
TRUNCATION_CHECK_LINES = 12
#: An index or time column with more steps than this may have gaps, and steps that are rounded or jittered.
MIN_IRREGULAR_STEPS = 20
#: The rounding or jitter that is allowed, as a fraction of one step.
STEP_TOLERANCE = 0.2
#: What ``parse_axis_labels`` appends to the second and later occurrences of a name.
REPEAT_SUFFIX = re.compile(r" \(\d+\)$")
# A file that lacks more than this fraction of the regions, and more than one, uses a different atlas.
MAX_ABSENT_FRACTION = 0.1

Layout = Literal["auto", "series", "matrices"]


@dataclass(frozen=True)
class Block:
    """One scan's raw 2-D ``values``, as stored, with labels for its ``columns`` and ``rows`` (None if unlabelled).

    Attributes:
        truncated_line: the number of the last line, if the file may be truncated inside it.
        layout, fisher_z, repetition_time: what the file itself declares: time series (then ``[volume, region]``) or
            connectivity matrix, whether the values are Fisher z, and the TR in seconds.
        notes: a sentence for each row or column of the file that is not in ``values``.
    """

    values: np.ndarray
    columns: tuple[str, ...] | None = None
    rows: tuple[str, ...] | None = None
    truncated_line: int | None = None
    layout: Layout | None = None
    fisher_z: bool = False
    repetition_time: float = np.nan
    notes: tuple[str, ...] = ()


def parse_axis_labels(names: Sequence[object]) -> tuple[str, ...] | None:
    """Return ``names`` as unique labels, minus ``#`` or ``Mean_``; None for defaults like 0, 1 or V1, V2."""
    labels = tuple(re.sub(f"^#|^Mean_|{HASH.pattern}$", "", str(name).strip()) for name in names)
    if labels == tuple(map(str, range(len(labels)))):
        return None
    placeholders = [match[1] for label in labels if (match := PLACEHOLDER.fullmatch(label))]
    return None if placeholders == [str(n + 1) for n in range(len(labels))] else number_repeats(labels)


def number_repeats(labels: Sequence[str]) -> tuple[str, ...]:
    """Return ``labels`` with ``(2)``, ``(3)`` and so on appended to each repeated one."""
    counts: Counter[str] = Counter()
    unique_labels = []
    for label in labels:
        counts[label] += 1
        unique_labels.append(label if counts[label] == 1 else f"{label} ({counts[label]})")
    return tuple(unique_labels)


def are_sequential_labels(labels: Sequence[str]) -> bool:
    """Return whether ``labels`` differ only by an evenly spaced number (ROI1, ROI2, ...), so may be mere indices."""
    parts = [NUMBERED_LABEL.fullmatch(label) for label in labels]
    if len({part and (part[1], part[3]) for part in parts}) > 1 or None in parts:
        return False
    steps = np.diff([float(part[2]) for part in parts if part])
    return bool(np.allclose(steps, steps[:1], rtol=1e-3))


def read_text_block(path: Path, is_id: Callable[[str], bool] | None = None) -> Block:
    """Return the numbers and labels in a delimited text file, which may have a title, a header and label columns.

    If ``is_id``, a predicate on column names, is given, the result's ``rows`` are verbatim subject IDs. They come from
    the first column, or from the second if only its name satisfies ``is_id``, as after pandas' and R's row numbers.
    """
    text = _replace_all(read_text(path), {"\u2212": "-", "\r\n": "\n", "\r": "\n"})
    lines = text.split("\n")
    line_indices = [index for index, line in enumerate(lines) if line.strip("\t;,| ")]
    if not line_indices:
        raise InputError(f"{path} has no numbers. Replace it, or exclude it from data.files.")
    # Lines from the middle are neither a title nor truncated.
    middle_lines = [lines[index] for index in line_indices[len(line_indices) // 2 :][:3]]
    separator = detect_separator(middle_lines)
    separator = None if separator == " " else separator
    if len(line_indices) == 1 and not is_id and not lines[-1] and separator != ";":
        # Fast path for a single long line of edges that holds only numbers.
        with suppress(InputError):
            return Block(parse_numbers(path, text, separator))
    # Two lines are checked, so that one corrupt number is not mistaken for a label column.
    label_count = min(_count_leading_labels(_split_cells(line, separator)) for line in middle_lines[:2])
    cell_count = len(_trim_cells(_split_cells(middle_lines[0], separator)))
    while len(line_indices) > 1 and _is_title(lines[line_indices[0]], lines[line_indices[1]], separator, cell_count):
        line_indices.pop(0)

    first_index = line_indices[0]
    header = _trim_cells(_split_cells(lines[first_index].removeprefix("#"), separator))
    column_count = None
    if _is_header(header[label_count:] if header[label_count:] and header[0] else header):
        line_indices.pop(0)
        # R and space-separated pandas write nothing above the column of row names.
        header = [""] * (cell_count == len(header) + 1) + header
        label_count = max(label_count, int(bool(INDEX_NAME.fullmatch(header[0]))))
        column_count = len(header)
    if not line_indices:
        raise InputError(f"{path} has a header but no numbers. {REPLACE_REMEDY}")
    id_column = int(bool(is_id and column_count and column_count > 1 and is_id(header[1]) and not is_id(header[0])))
    label_count = max(label_count, id_column + 1) if is_id else label_count
    if not (label_count or column_count) and (triangle := _parse_triangle(path, lines, line_indices, separator)):
        return triangle

    body = [""] * len(lines)
    row_names = []
    has_adjacent_separators = bool(separator and _has_adjacent_pair(text, separator))
    for index in line_indices:
        line = lines[index]
        needs_splitting = '"' in line or (separator and _has_empty_cell(line, separator, has_adjacent_separators))
        if label_count == 1 and separator and not needs_splitting:
            name, _, numbers = line.partition(separator)
            row_names.append(name.strip())
            line = f"x{separator}{numbers}"
        elif label_count or needs_splitting:
            cells = _split_cells(line, separator)
            cells = cells[: max(1, len(_trim_cells(cells)), column_count or cell_count)]
            # An edge list names each edge's two regions in two columns.
            row_names.append("<->".join(cells[id_column : id_column + 1] if is_id else cells[:label_count][-2:]))
            line = (separator or " ").join(["x"] * label_count + [cell or "nan" for cell in cells[label_count:]])
        body[index] = line
    text = _replace_all("\n".join(body), {"n/a": "nan", "N/A": "nan", "NA": "nan"})
    text = text if separator == "," else text.replace(",", ".")
    values = parse_numbers(path, text, separator, column_count=column_count, skip_columns=label_count)

    columns = header[label_count:] if column_count else None
    # Truncation inside the last number leaves a row that parses, so only a lower digit count shows it.
    last_lines = lines[-TRUNCATION_CHECK_LINES:] if lines[-1].strip() else []
    last_cells = [cell for line in last_lines for cell in _split_cells(line, separator)[label_count:]]
    digit_counts = [len(cell.lstrip("+-")) for cell in last_cells]
    cut_at = len(lines) if len(digit_counts) > 1 and 0 < digit_counts[-1] < min(digit_counts[:-1]) else None
    labels = parse_axis_labels(columns) if columns else None
    if is_id:
        return Block(values, labels, tuple(row_names), cut_at)
    if not label_count:
        block = strip_index(values, columns, cut_at)
        # A missing row of a file with an index column still has its index, so its empty lines are padding.
        if separator and block.values.shape == values.shape:
            header_index = first_index if column_count else None
            block = replace(block, values=_insert_missing_rows(values, lines, line_indices, header_index, separator))
        return block
    rows = parse_axis_labels(row_names) if label_count == 1 or values.shape[1] == 1 else None
    if rows and (rows == labels or values.shape[1] == 1):
        return Block(values, labels, rows, cut_at)
    names = header if column_count else [""] * label_count
    titles = ", ".join(names[index] or f"column {index + 1}" for index in range(label_count))
    return Block(values, labels, rows, cut_at, notes=(f"Read as row labels, not as a region: {titles}.",))


def _insert_missing_rows(
    values: np.ndarray, lines: list[str], line_indices: list[int], header_index: int | None, separator: str
) -> np.ndarray:
    """Return ``values`` with a row of NaN for each line that holds only separators, which is how pandas writes one.

    Such lines are padding in a square matrix, and before or after the numbers unless they complete a square.
    """
    row_count, column_count = values.shape
    if row_count == column_count:
        return values
    empty_line = separator * (column_count - 1)
    start = 0 if header_index is None else header_index + 1
    empty_indices = [index for index in range(start, len(lines)) if empty_line and lines[index] == empty_line]
    if row_count + len(empty_indices) != column_count:
        start = line_indices[0] if header_index is None else start
        empty_indices = [index for index in empty_indices if start <= index < line_indices[-1]]
    return np.insert(values, np.searchsorted(line_indices, empty_indices), np.nan, axis=0) if empty_indices else values


def strip_index(values: np.ndarray, columns: Sequence[str] | None = None, cut_at: int | None = None) -> Block:
    """Return ``values``, with header ``columns``, as a Block, minus a leading label row or label/index/time column."""
    rows = None
    notes = []
    title = columns[0] if columns else "column 1"
    if columns is None and len(values) > 1 and _are_labels(values[0], values[1:]):
        columns = [f"{label:.0f}" for label in values[0]]
        values = values[1:]
        notes.append("Read as column labels: row 1, which holds distinct integers.")
    if values.shape[1] > 1:
        if has_labels := _are_labels(values[:, 0], values[:, 1:]):
            rows = parse_axis_labels([f"{label:.0f}" for label in values[:, 0]])
        is_time = title.casefold() in ("t", "tr") and (np.diff(values[:, 0]) > 0).all()
        if has_labels or is_time or is_index(values[:, 0]):
            values = values[:, 1:]
            columns = columns and columns[1:]
            reason = "holds distinct integers" if has_labels else "counts volumes or time"
            notes.append(f"Read as row labels, not as a region: {title}, which {reason}.")
    return Block(values, parse_axis_labels(columns) if columns else None, rows, cut_at, notes=tuple(notes))


def _parse_triangle(path: Path, lines: list[str], line_indices: list[int], separator: str | None) -> Block | None:
    """Return a triangle of ``lines`` as a zero-padded square; else None. InputError if its diagonal varies."""
    size = len(line_indices)
    end_lengths = [len(_trim_cells(_split_cells(lines[line_indices[end]], separator))) for end in (0, -1)]
    if size < 3 or sorted(end_lengths) != [1, size]:
        return None
    rows = [list(filter(None, _split_cells(lines[index], separator))) for index in line_indices]
    is_lower = len(rows[0]) == 1
    if [len(row) for row in (rows if is_lower else rows[::-1])] != list(range(1, size + 1)):
        return None
    if len({row[-1 if is_lower else 0] for row in rows}) > 1:
        raise InputError(
            f"{path} is one triangle of a matrix, which may or may not include the diagonal. Save it as a square "
            "matrix, with zeros in the other triangle."
        )
    padded = [""] * len(lines)
    for index, row in zip(line_indices, rows, strict=True):
        zeros = ["0"] * (size - len(row))
        padded[index] = " ".join(row + zeros if is_lower else zeros + row).replace(",", ".")
    return Block(parse_numbers(path, "\n".join(padded)))


def _replace_all(text: str, replacements: dict[str, str]) -> str:
    for old, new in replacements.items():
        # Searching for one character is many times faster than searching for a substring.
        if old[0] in text:
            text = text.replace(old, new)
    return text


def _split_cells(line: str, separator: str | None) -> list[str]:
    if '"' not in line:
        return list(map(str.strip, line.split(separator)))
    cells = next(csv.reader([line.strip(" ")], delimiter=separator or " ", skipinitialspace=True))
    return [cell.strip() for cell in cells]


def _count_leading_labels(cells: list[str]) -> int:
    first = next((index for index, cell in enumerate(cells) if cell and NUMBER.fullmatch(cell)), 0)
    return len(_trim_cells(cells[:first]))


def _trim_cells(cells: list[str]) -> list[str]:
    return cells[: next((end for end in range(len(cells), 0, -1) if cells[end - 1]), 0)]


def _has_adjacent_pair(text: str, character: str) -> bool:
    """Return ``character * 2 in text``, ten times faster than Python does if ``character`` is frequent."""
    match_mask = np.frombuffer(text.encode(), np.uint8) == ord(character)
    return bool((match_mask[1:] & match_mask[:-1]).any())


def _has_empty_cell(line: str, separator: str, has_adjacent_separators: bool) -> bool:
    return (has_adjacent_separators and separator * 2 in line) or separator in (line[0], line.rstrip(" ")[-1])


def _is_title(line: str, next_line: str, separator: str | None, column_count: int) -> bool:
    """Return whether ``line`` has too few words to be a header, or is a comment above another comment."""
    if line.startswith("#") and next_line.startswith("#"):
        return True
    cells = _trim_cells(_split_cells(line.removeprefix("#"), separator))
    is_short = 2 * len(cells) <= column_count or (line.startswith("#") and len(cells) < column_count - 1)
    return is_short and not all(map(NUMBER.fullmatch, cells))


def _is_header(cells: list[str]) -> bool:
    """Return whether ``cells`` are names or increasing atlas labels. One word among numbers is a corrupt volume."""
    cells = list(filter(None, cells))
    numbers = list(filter(NUMBER.fullmatch, cells))
    if len(numbers) < len(cells) / 2:
        return True
    return len(numbers) > 1 and all(map(str.isdecimal, numbers)) and all(np.diff(np.array(numbers, float)) > 0)


def _are_labels(line: np.ndarray, rest: np.ndarray) -> bool:
    """Return whether the row or column ``line`` holds distinct integers, while most of ``rest`` is fractional."""
    if len(line) < 4 or not (line == np.rint(line)).all() or len(np.unique(line)) < len(line):
        return False
    return bool(np.mean(rest == np.rint(rest)) < 0.5)


def is_index(column: np.ndarray) -> bool:
    """Return whether ``column`` rises in equal steps. A long one may skip steps, and restart for another run."""
    if len(column) < 4 or not np.isfinite(column).all():
        return False
    steps = np.diff(column)
    rises = steps[steps > 0]
    if len(rises) <= MIN_IRREGULAR_STEPS:
        return bool(steps[0] > 0 and np.allclose(steps, steps[0], rtol=1e-3, atol=0))
    if len(rises) < 0.9 * len(steps):
        return False
    multiples = rises / rises[rises < 1.5 * rises.min()].mean()
    return bool(np.abs(multiples - np.rint(multiples)).max() < STEP_TOLERANCE)


def create_numeric_labels(region_count: int) -> tuple[str, ...]:
    return tuple(str(number + 1) for number in range(region_count))


def is_nearly_complete_subset(labels: Sequence[str], atlas: Sequence[str]) -> bool:
    """Return whether ``labels`` unambiguously name all of ``atlas`` except one region, or up to 10% of its regions."""
    return (
        0 < len(atlas) - len(labels) <= max(1, MAX_ABSENT_FRACTION * len(atlas))
        and len(set(labels) & set(atlas)) == len(labels)
        # Sequential labels may have been assigned after a region was dropped.
        and not are_sequential_labels(labels)
        # Of regions with the same name, any may be the absent one.
        and not any(map(REPEAT_SUFFIX.search, set(atlas) - set(labels)))
    )


def stack_rows(rows: Iterable[Any]) -> np.ndarray:
    try:
        return np.array(list(rows), float)
    except (TypeError, ValueError) as error:
        raise InputError(f"The scans must hold numbers only; put subject IDs in the index: {error}") from None


def convert_to_matrix(name: str, array: np.ndarray) -> np.ndarray:
    """Return the scan ``array`` as a two-dimensional float64 copy. ``name`` identifies it in errors."""
    if array.ndim == 3 and 1 in array.shape:
        array = array.squeeze()
    if array.ndim != 2 or array.dtype.kind not in "bfiu":
        remedy = " If it holds all subjects, set data.files to this file alone and set data.stack_ids."
        raise InputError(
            f"{name} holds {array.dtype} values of shape {array.shape}; expected a two-dimensional numeric array: a "
            f"time series or a connectivity matrix.{remedy if array.ndim > 2 else ''}"
        )
    check_bytes(name, 8 * array.size, MAX_ARRAY_BYTES, "Average the voxels of each region first.")
    return np.array(array, float, order="C")
