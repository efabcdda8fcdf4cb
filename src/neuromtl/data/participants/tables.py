"""Participants tables: read as text, then parsed by column, with errors that give the file and line."""

import math
import re
import unicodedata
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

import numpy as np
import pandas as pd

from neuromtl.data.participants.plausibility import find_implausible
from neuromtl.data.readers.cells import Sheet
from neuromtl.data.readers.sheets import read_sheets
from neuromtl.errors import InputError

MISSING_WORDS = frozenset(
    {"", ".", "?", "n/a", "#n/a", "na", "<na>", "nan", "null", "missing", "pending", "withheld", "unknown"}
)
MISSING_NUMBERS = frozenset({-999.0, -9999.0})
SHEET_COLUMN = "sheet"
CODE_SUFFIX = "_code"  # The suffix of the column that holds a labelled column's numeric codes.
WHOLE_NUMBER = re.compile(r"0*(\d+)(\.0*)?")


def normalise_text(text: str) -> str:
    """Return ``text`` casefolded, with whitespace collapsed and Unicode in NFC form."""
    return unicodedata.normalize("NFC", " ".join(text.split())).casefold()


def normalise_id(text: str) -> str:
    """Return an ID's canonical form: ``7`` for ``sub-007``, ``007`` and ``7.0``; ``ndarinv1`` for ``NDAR_INV1``."""
    text = normalise_text(text).removeprefix("sub-").replace("ndar_inv", "ndarinv")
    number = WHOLE_NUMBER.fullmatch(text)
    return number[1] if number else text


def normalise_name(name: str) -> str:
    """Return the column ``name`` without case, whitespace, underscores, dots or hyphens."""
    return re.sub(r"[\s_.-]", "", normalise_text(name))


def get_natural_key(text: str) -> tuple[list[str | int], str]:
    """Return a sort key that orders ``s2`` before ``s10``."""
    parts = re.split(r"(\d+)", text.casefold())
    return [int(part) if index % 2 else part for index, part in enumerate(parts)], text


def parse_cell(text: str) -> str | float | None:
    """Return the cell ``text`` as a float if it is numeric, None if it is missing, and otherwise normalised text."""
    text = normalise_text(text)
    if text in MISSING_WORDS:
        return None
    try:
        number = float(unicodedata.normalize("NFKC", text).replace("\u2212", "-"))
    except ValueError:
        return text
    return None if number in MISSING_NUMBERS else number


def parse_label(text: str) -> str | None:
    """Return ``text`` as a normalised category, None if missing. ``01`` equals ``1.0``; ``1.1`` is not ``1.10``."""
    if parse_cell(text) is None:
        return None
    text = normalise_text(text)
    number = WHOLE_NUMBER.fullmatch(text)
    return number[1] if number else text


def map_canonical_spellings(cells: Iterable[str]) -> dict[str, str]:
    """Map each non-missing cell to the first, in sorted order, of the ``cells`` with an equal ``parse_label``."""
    labels = {cell: label for cell in sorted(set(cells), reverse=True) if (label := parse_label(cell)) is not None}
    cell_by_label = {label: cell for cell, label in labels.items()}
    return {cell: cell_by_label[label] for cell, label in labels.items()}


@dataclass(frozen=True)
class Table:
    """A table of text cells."""

    frame: pd.DataFrame
    locations: tuple[str, ...]  # Each row's file and line, for messages.
    title: str
    extremes: tuple[float, ...] = ()  # The outlying values that the user has confirmed as valid.
    value_labels: Mapping[str, Mapping[str, str]] = field(default_factory=dict)  # SPSS or Stata, by column and code.
    notes: tuple[str, ...] = ()

    @classmethod
    def read(cls, path: Path, separator: str | None = None, sheet: str | Sequence[str] | None = None) -> Self:
        """Return the table at ``path``, concatenating several ``sheet`` names. ``separator`` is inferred if None."""
        tables = [cls._from_sheet(item, str(path)) for item in read_sheets(path, separator, sheet)]
        return replace(cls.stack(tables), title=str(path)) if len(tables) > 1 else tables[0]

    @classmethod
    def _from_sheet(cls, sheet: Sheet, title: str) -> Self:
        frame = pd.DataFrame(list(sheet.rows.values()), columns=sheet.header, dtype=str)
        if sheet.name is not None:
            if SHEET_COLUMN in map(normalise_name, frame.columns):
                raise InputError(f"{title} has a column called {SHEET_COLUMN}, which is reserved. Rename it.")
            frame = frame.assign(**{SHEET_COLUMN: sheet.name})
        locations = tuple(f"{sheet.location} {number}" for number in sheet.rows)
        return cls(frame, locations, title, value_labels=sheet.value_labels, notes=sheet.notes)

    @classmethod
    def from_frame(cls, frame: pd.DataFrame) -> Self:
        """Return ``frame`` as text, with a named index as a column. Raise InputError if empty or if names repeat."""
        frame = frame.reset_index(drop=not any(name and name not in frame for name in frame.index.names))
        if frame.empty:
            raise InputError(f"The table has shape {frame.shape}; expected at least one row and one column.")
        if repeated := frame.columns[frame.columns.duplicated()].tolist():
            raise InputError(f"The table repeats the column {repeated[0]!r}; expected unique column names. Rename one.")
        cells = frame.astype(object).map(
            lambda cell: "" if pd.isna(cell) else str(int(cell) if isinstance(cell, bool) else cell)
        )
        locations = tuple(f"The table, row {number}" for number in range(1, len(frame) + 1))
        return cls(cells.rename(columns=str).astype(str), locations, "The table")

    @classmethod
    def stack(cls, tables: Sequence[Self]) -> Self:
        """Concatenate the rows of ``tables``, merging the columns whose names differ only in case."""
        column_names = {name.casefold(): name for table in reversed(tables) for name in table.frame.columns}
        frames = [table.frame.rename(columns=lambda name: column_names[name.casefold()]) for table in tables]
        frame = pd.concat(frames, ignore_index=True).fillna("")
        locations = tuple(location for table in tables for location in table.locations)
        labels = [item for table in tables for item in table.value_labels.items() if item[0] in table.frame]
        value_labels = {column_names[name.casefold()]: mapping for name, mapping in labels}
        notes = tuple(note for table in tables for note in table.notes)
        return cls(frame, locations, ", ".join(table.title for table in tables), (), value_labels, notes)

    def take(self, rows: Sequence[int]) -> Self:
        frame = self.frame.iloc[list(rows)].reset_index(drop=True)
        return replace(self, frame=frame, locations=tuple(self.locations[row] for row in rows))

    def mask_rows(self, row_mask: np.ndarray) -> Self:
        """Return the table with every row outside ``row_mask`` blank."""
        frame = self.frame.copy()
        frame.iloc[np.flatnonzero(~row_mask)] = ""
        return replace(self, frame=frame)

    def mask_values(self, missing: Sequence[str], keep: Sequence[str] = ()) -> Self:
        """Return the table with every cell that is in ``missing`` blank, except in the columns ``keep``."""
        codes = set(map(parse_cell, missing))
        frame = self.frame.map(lambda cell: "" if parse_cell(cell) in codes else cell) if codes else self.frame
        return replace(self, frame=frame.assign(**{column: self.frame[column] for column in keep}))

    def has_column(self, column: str) -> bool:
        return normalise_name(column) in map(normalise_name, self.frame.columns)

    def resolve_column(self, column: str) -> str:
        """Return the table's name for ``column``, ignoring case and punctuation if needed, or raise InputError."""
        for key in (str, str.casefold, normalise_name):
            matches = [name for name in self.frame if key(name) == key(column)]
            if len(matches) == 1:
                return matches[0]
        names = ", ".join(self.frame.columns)
        raise InputError(f"{self.title} has no column {column!r}. Add or rename it; the columns are: {names}.")

    def get_cells(self, column: str) -> list[str]:
        return [cell.strip() for cell in self.frame[self.resolve_column(column)].tolist()]

    def parse_ids(self, column: str, remedy: str = "Keep one of the rows.") -> list[str]:
        """Return the cells of ``column``. Raise InputError for a blank, or with ``remedy`` for a duplicate ID."""
        ids = self.get_cells(column)
        first_locations: dict[str, str] = {}
        for subject, location in zip(ids, self.locations, strict=True):
            if not subject:
                raise InputError(f"{location}: {column} is blank. Fill it in or remove the row.")
            first = first_locations.setdefault(normalise_id(subject), location)
            if first != location:
                raise InputError(f"{location}: {column} {subject} is also the ID at {first}. {remedy}")
        return ids

    def parse_labels(self, column: str, names: Mapping[str, str] | None = None) -> list[str]:
        """Return ``column`` as categories, with codes replaced by their ``names`` and missing cells by ``unknown``."""
        cells = self.get_cells(column)
        # A cell that differs from another only in character width or final punctuation is the same label.
        variants = {cell: unicodedata.normalize("NFKC", cell).rstrip(".,;:") for cell in set(cells)}
        cells = [variants[cell] if variants[cell] in variants else cell for cell in cells]
        canonical = map_canonical_spellings(cells)
        name_by_label = {parse_label(code): name for code, name in (names or {}).items()}
        return [name_by_label.get(parse_label(cell), canonical.get(cell, "unknown")) for cell in cells]

    def parse_numbers(self, column: str) -> np.ndarray:
        """Return ``column`` as floats, NaN where missing. Raise InputError for a cell that is not a finite number."""
        return self._convert_column(
            column, lambda code: code if isinstance(code, float) and math.isfinite(code) else None, "a number"
        )

    def parse_measurements(self, column: str) -> tuple[np.ndarray, str]:
        """Return ``column`` as floats, NaN where missing or an outlier, and a warning about outliers (or ``''``)."""
        values = self.parse_numbers(column)
        # A label on a number may say "refused" as well as "worst".
        labels = {
            parse_cell(code): label for code, label in self.value_labels.get(self.resolve_column(column), {}).items()
        }
        labelled_mask = np.array([value in labels for value in values], bool)
        outlier_mask = find_implausible(values, column)
        if (~labelled_mask & ~np.isnan(values)).any():
            outlier_mask |= labelled_mask
        outlier_mask &= ~np.isin(values, self.extremes)
        if not outlier_mask.any():
            return values, ""
        row = int(outlier_mask.argmax())
        inliers = values[~outlier_mask]
        outliers = ",".join(f"{value:.15g}" for value in np.unique(values[outlier_mask]))
        override = f"[{outliers}]" if "," in outliers else outliers
        label = f" (labelled {labels[values[row]]!r})" if labelled_mask[row] else ""
        return np.where(outlier_mask, np.nan, values), (
            f"{self.locations[row]}: {column} is {values[row]:g}{label}, and the others lie between "
            f"{np.nanmin(inliers):g} and {np.nanmax(inliers):g}. Correct it, or set 'data.missing={override}' for "
            f"missing values, or 'data.extremes={override}' for valid values."
        )

    def decode_column(self, column: str, code_values: Mapping[str, float]) -> np.ndarray:
        """Return each cell's number in ``code_values``, NaN where missing. Raise InputError for an unlisted cell."""
        normalised = {parse_cell(code): value for code, value in code_values.items()}
        return self._convert_column(column, normalised.get, f"one of {', '.join(code_values)}")

    def _convert_column(self, column: str, convert: Callable[[str | float], float | None], expected: str) -> np.ndarray:
        values = np.full(len(self.frame), np.nan)
        for row, cell in enumerate(self.get_cells(column)):
            if (code := parse_cell(cell)) is None:
                continue
            if (value := convert(code)) is None:
                raise InputError(
                    f"{self.locations[row]}: {column} is {cell!r}, which is not {expected}. "
                    "Correct it, or leave it blank if it is missing."
                )
            values[row] = value
        return values
