"""Age and motion as covariates: units, bands and bounds are converted, and an unreadable cell affects its row only."""

import math
import re
from dataclasses import dataclass, replace

import numpy as np

from neuromtl.data.participants.plausibility import MAX_AGE_YEARS
from neuromtl.data.participants.tables import Table, normalise_name, parse_cell
from neuromtl.data.participants.task_keys import format_values

MAX_MOTION_MM = 20.0
UNITS_PER_YEAR = {"years": 1.0, "months": 12.0, "weeks": 365.25 / 7, "days": 365.25}
UNIT_BY_INITIAL = {unit[0]: unit for unit in UNITS_PER_YEAR}
NUMBER = r"\d+(?:\.\d+)?"
UNIT = r"y(?:rs?|ears?|/?o)?|m(?:os?|ths?|onths?)?|w(?:ks?|eeks?)?|d(?:ays?)?"
#: A number, a bound or a band, with an optional unit: 025Y, >89, 89+, 26-30 years, 90 or older.
AGE = re.compile(
    rf"(?:[<>]=?|[\u2264\u2265]|over|under)? ?(?P<low>{NUMBER})(?: ?(?:[-\u2013]|to) ?(?P<high>{NUMBER}))? ?\+? ?"
    rf"(?P<unit>{UNIT})?(?: ?\+| old| (?:or|and) (?:older|over|above))?"
)
YEARS_AND_MONTHS = re.compile(r"(\d+) ?y(?:rs?|ears?)?,? ?(\d+) ?m(?:os?|onths?)?")
#: For ``normalise_name`` of a column. NDA defines interview_age in months, and age_6months names a visit.
UNIT_NAMES = {
    "months": r"interviewage$|(?<!\d)month(s|\)?$)|age(in|\()?(m|mos?|mths?)\)?$",
    "weeks": r"(?<!\d)weeks|age(in|\()?wks?\)?$",
    "days": r"(?<!\d)days",
}


@dataclass(frozen=True)
class Measurement:
    """Each table row's age or motion, with messages on how the column was read."""

    values: np.ndarray
    warning: str  # Describes the implausible values, which are NaN in ``values``.
    notes: tuple[str, ...]
    has_text: bool  # Whether a non-numeric cell was converted or ignored.


def read_measurement(table: Table, field_name: str, column: str, strict: bool) -> Measurement:
    """Return ``column`` as ages in years if ``field_name`` is ``age``, or as millimetres if it is ``motion``.

    An unreadable cell is NaN. It raises InputError if ``strict``, or if most of the column is unreadable.
    """
    column = table.resolve_column(column)
    cells = table.get_cells(column)
    units = [unit for unit, pattern in UNIT_NAMES.items() if re.search(pattern, normalise_name(column))]
    unit = units[0] if field_name == "age" and units else "years"
    codes = {cell: code for cell in set(cells) if (code := parse_cell(cell)) is not None}
    numbers = {
        cell: _parse_age(str(code), unit) if field_name == "age" else _parse_motion(str(code))
        for cell, code in codes.items()
        if isinstance(code, str) or not math.isfinite(code)
    }
    converted = {cell: number for cell, number in numbers.items() if number is not None}
    unreadable = numbers.keys() - converted.keys()
    replacements = {cell: str(number) for cell, number in converted.items()}
    notes = []
    if unit != "years":
        notes.append(f"{column} is read in {unit}, and converted to years as a covariate.")
    if converted:
        rule = "in years: a band as its midpoint, a bound as its number" if field_name == "age" else "as numbers"
        notes.append(f"As a covariate, the values {format_values(converted)} of {column} are read {rule}.")
    unreadable_count = sum(cell in unreadable for cell in cells)
    if unreadable and not strict and 2 * unreadable_count < sum(cell in codes for cell in cells):
        replacements |= dict.fromkeys(unreadable, "")
        notes.append(describe_unknown_cells(table, column, unreadable))
    table = replace(table, frame=table.frame.assign(**{column: [replacements.get(c, c) for c in cells]}))
    values = table.parse_numbers(column)
    # A few subjects do move many times as much as the rest, and a converted age is not a missing-value code.
    valid = values[(values >= 0) & (values < MAX_MOTION_MM)] if field_name == "motion" else converted.values()
    values, warning = replace(table, extremes=(*table.extremes, *valid)).parse_measurements(column)
    return Measurement(values / UNITS_PER_YEAR[unit], warning, tuple(notes), bool(numbers))


def describe_unknown_cells(table: Table, column: str, values: set[str]) -> str:
    """Return a note that counts the cells of ``column`` that hold one of ``values``, and are treated as missing."""
    rows = [row for row, cell in enumerate(table.get_cells(column)) if cell in values]
    return (
        f"As a covariate, {table.resolve_column(column)} is unknown in {len(rows):,} of {len(table.frame):,} rows: "
        f"{format_values(map(repr, values))} (first at {table.locations[rows[0]]})."
    )


def _parse_age(text: str, column_unit: str) -> float | None:
    """Return the age in ``column_unit``, or None if ``text`` is not an age."""
    if match := YEARS_AND_MONTHS.fullmatch(text):
        years = int(match[1]) + int(match[2]) / 12
    elif match := AGE.fullmatch(text):
        low = float(match["low"])
        high = float(match["high"] or low)
        if high < low:
            return None
        unit = UNIT_BY_INITIAL[(match["unit"] or column_unit)[0]]
        years = (low + high) / 2 / UNITS_PER_YEAR[unit]
    else:
        return None
    return years * UNITS_PER_YEAR[column_unit] if years <= MAX_AGE_YEARS else None


def _parse_motion(text: str) -> float | None:
    match = re.fullmatch(rf"({NUMBER}) ?mm", text)
    return float(match[1]) if match else None
