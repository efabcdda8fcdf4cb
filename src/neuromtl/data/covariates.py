"""``data.covariates``: columns of the participants table, parsed into ``Cohort.subjects`` as numbers or categories."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

import numpy as np
import pandas as pd

from neuromtl.data.cohort import Cohort
from neuromtl.data.participants.tables import Table, get_natural_key, normalise_name, parse_cell, parse_label
from neuromtl.data.participants.task_keys import format_values
from neuromtl.errors import InputError

#: The covariates that every cohort has, under these names in ``Cohort.subjects``.
STANDARD_COVARIATES = ("age", "sex", "motion", "site", "volumes", "minutes", "dead_regions")
#: The names of other predictors in a run's results.
RESERVED_NAMES = ("scan length", "dead regions", "imaging", "covariates")
#: Starts the name of every other covariate in ``Cohort.subjects``, so that none can replace ``group`` or ``person``.
PREFIX = "covariate:"
KINDS = ("numeric", "categorical")
#: Whole numbers with at most this many distinct values are categories, whose indicators can also fit a linear trend.
MAX_CODE_COUNT = 6
#: With up to this many, the user is told how to declare the other kind.
MAX_HINTED_COUNT = 20
#: A category with fewer subjects is neither encoded nor summarised, since that would disclose their data.
MIN_LEVEL_SIZE = 3


def split_kind(entry: str) -> tuple[str, str | None]:
    """Return the column and the declared kind of ``entry``: ``scanner:categorical``, ``dose:numeric`` or ``iq``."""
    name, _, kind = entry.rpartition(":")
    return (name, kind) if name and kind in KINDS else (entry, None)


def get_metadata_key(entry: str) -> str:
    """Return the column of ``Cohort.subjects`` that holds the covariate ``entry``."""
    name = split_kind(entry)[0]
    return name if name in STANDARD_COVARIATES else PREFIX + normalise_name(name)


def list_covariates(cohort: Cohort) -> dict[str, pd.Series]:
    """Return the non-standard covariates by their name in the table: floats, or labels, with NaN where missing."""
    names = cohort.metadata_columns
    standard_columns = {names.get(name) for name in STANDARD_COVARIATES}
    keys = [key for key in cohort.subjects if key in names and key.startswith(PREFIX)]
    return {names[key]: cohort.subjects[key] for key in keys if names[key] not in standard_columns}


def is_categorical(values: pd.Series) -> bool:
    return values.dtype.kind != "f"


def list_levels(labels: pd.Series) -> list[str]:
    """Return the sorted categories that occur at least ``MIN_LEVEL_SIZE`` times in ``labels``."""
    counts = labels.value_counts()
    return sorted(counts.index[counts >= MIN_LEVEL_SIZE], key=get_natural_key)


def encode_levels(labels: pd.Series, levels: list[str]) -> np.ndarray:
    """Return ``[subject, level]`` indicators, with a row of NaN for each of ``labels`` that is not in ``levels``."""
    indicators = pd.Index(levels, dtype=object).get_indexer(pd.Index(labels))[:, None] == np.arange(len(levels))
    return np.where(indicators.any(1, keepdims=True), indicators, np.nan)


def parse_covariate(table: Table, column: str, kind: str) -> pd.Series:
    """Return ``column`` as floats if ``kind`` is ``numeric``, or else as normalised labels. NaN is missing."""
    if kind == "numeric":
        return pd.Series(table.parse_numbers(column))
    return pd.Series([parse_label(cell) for cell in table.get_cells(column)], dtype=object)


def add_covariates(cohort: Cohort, entries: Iterable[str], key: str, predicting: bool = False) -> Cohort:
    """Return ``cohort`` with the table's columns ``entries`` in ``subjects``, and a note on how each was read.

    Args:
        key: the config key that lists ``entries``, for messages.
        predicting: accept a column that is absent, empty or has too many categories.
    """
    for entry in entries:
        name, kind = split_kind(entry)
        metadata_key = get_metadata_key(entry)
        if name in STANDARD_COVARIATES:
            _check_standard_name(cohort, name, key)
            continue
        table = _select_column(cohort, name)
        if table is None and predicting:
            cohort = cohort.add_notes(f"The covariate {name} is unavailable: the table has no such column.")
            continue
        if table is None:
            raise InputError(
                f"{key} lists {name}; expected one of {', '.join(STANDARD_COVARIATES)}, or a column of the table: "
                f"{', '.join(cohort.columns)}."
            )
        column = table.frame.columns[0]
        if column in RESERVED_NAMES or cohort.metadata_columns.get(metadata_key, column) != column:
            raise InputError(f"{key} lists {column}, which is too like another predictor's name. Rename the column.")
        if metadata_key in cohort.subjects and not kind:
            continue
        values, note = _read_column(table, column, kind, key, predicting)
        standard_names = [name for name in STANDARD_COVARIATES if cohort.metadata_columns.get(name) == column]
        if standard_names:
            note += f" The baselines use it once, as {standard_names[0]}."
        cohort = _assign_covariate(cohort, column, values)
        cohort = cohort if note in cohort.notes else cohort.add_notes(note)
    return cohort


def read_trained_covariates(cohort: Cohort, kinds: Mapping[str, str]) -> Cohort:
    """Return ``cohort`` with those of a model's covariates, ``{entry: kind in training}``, that its table has."""
    for entry, kind in kinds.items():
        table = _select_column(cohort, split_kind(entry)[0])
        if table is not None:
            column = table.frame.columns[0]
            cohort = _assign_covariate(cohort, column, parse_covariate(table, column, kind))
    return cohort


def _assign_covariate(cohort: Cohort, column: str, values: pd.Series) -> Cohort:
    key = PREFIX + normalise_name(column)
    subjects = cohort.subjects.assign(**{key: values.set_axis(cohort.subjects.index)})
    return replace(cohort, subjects=subjects, metadata_columns={**cohort.metadata_columns, key: column})


def _select_column(cohort: Cohort, name: str) -> Table | None:
    """Return a table of only the column ``name``, with its missing-value codes blank; None if absent."""
    locations = tuple(f"Subject {subject}" for subject in cohort.subjects["subject"])
    table = Table(cohort.columns, locations, "The table", cohort.extremes)
    if not table.has_column(name):
        return None
    frame = table.frame[[table.resolve_column(name)]].fillna("").astype(str)
    return replace(table, frame=frame).mask_values(cohort.missing_codes)


def _check_standard_name(cohort: Cohort, name: str, key: str) -> None:
    """Raise InputError if ``data.covariates`` lists a column that has the ``name`` of other subject metadata."""
    if key != "data.covariates" or name not in cohort.columns or cohort.metadata_columns.get(name) == name:
        return
    metadata = cohort.subjects[name]
    if name in cohort.metadata_columns or metadata.isna().all() or name in ("volumes", "minutes", "dead_regions"):
        raise InputError(
            f"{key} lists {name}, which is both a column of the table and a standard covariate that is not read from "
            "that column. Rename the column."
        )


def _read_column(table: Table, column: str, kind: str | None, key: str, predicting: bool) -> tuple[pd.Series, str]:
    """Return the values of ``column``, inferring ``kind`` if it is None, and a note that describes them."""
    cells = [value for value in map(parse_cell, table.get_cells(column)) if value is not None]
    if not (cells or predicting):
        raise InputError(f"{key} lists {column}, but no subject has a value for it. Remove that entry.")
    numbers = [value for value in cells if isinstance(value, float)]
    are_whole = all(number.is_integer() for number in numbers)
    are_codes = are_whole and len(set(numbers)) <= MAX_CODE_COUNT
    is_inferred = kind is None
    kind = kind or ("categorical" if are_codes or 2 * len(numbers) < len(cells) else "numeric")
    values = parse_covariate(table, column, kind)
    if kind == "numeric":
        if warning := table.parse_measurements(column)[1]:
            raise InputError(warning)
        note = f"The covariate {column} is numeric"
    else:
        levels = list_levels(values)
        rare_count = len(cells) - values.isin(levels).sum()
        if 2 * rare_count > len(cells) and not predicting:
            raise InputError(
                f"{key} lists {column}, which has {values.nunique():,} categories in {len(cells):,} subjects; expected "
                f"most subjects in categories of at least {MIN_LEVEL_SIZE}. Merge its categories, or remove it."
            )
        note = f"The covariate {column} is categorical ({format_values(levels)})"
        if rare_count:
            note += f", with categories too small to use in {rare_count:,} of {len(values):,} subjects"
    if len(cells) < len(values):
        note += f", and unknown in {len(values) - len(cells):,} of {len(values):,} subjects"
    note += "."
    if is_inferred and are_whole and len(numbers) == len(cells) and 2 < len(set(numbers)) <= MAX_HINTED_COUNT:
        note += f" To change its kind, list it as {column}:{KINDS[kind == 'numeric']}."
    return values, note
