"""A sex column: decoded where the code for male is known, and otherwise kept as categories."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd

from neuromtl.data.participants.measurements import describe_unknown_cells
from neuromtl.data.participants.tables import Table, parse_cell, parse_label
from neuromtl.errors import InputError
from neuromtl.hashing import compute_digest

# Numbers are omitted because cohorts disagree on which of them is male.
SEXES = {"M": 1, "Male": 1, "F": 0, "Female": 0}
OTHER_SEXES = ("O", "Other", "X", "Intersex", "Non-binary", "Nonbinary", "U", "Prefer not to say")
MAX_SEX_CODES = 5
#: Beside a column's two most frequent codes, values in up to this fraction of the rows are outliers.
MAX_OUTLIER_FRACTION = 0.1
SEX_NAMES = {1.0: "Male", 0.0: "Female"}


def read_sex(
    table: Table, column: str, male: str | None, ids: Sequence[str], scopes: Sequence[str]
) -> tuple[dict[str, np.ndarray], list[str]]:
    """Return per-row metadata arrays by name, and notes. ``male`` is the code for male; ``scopes`` each row's cohort.

    ``sex`` is 1 for male, 0 for female or NaN. A cohort whose code for male is unknown gets ``sex_code`` instead:
    ``CODING:CODE``, where CODING is a digest of its IDs and codes, so that codes never match between tables.
    Raise InputError if ``column`` has several codes besides ``male`` or, without ``male``, more than five codes.
    """
    sex = np.full(len(ids), np.nan)
    sex_codes = np.full(len(ids), "", object)
    notes = []
    for scope in dict.fromkeys(scopes):
        mask = np.array(scopes) == scope
        scope_table = table.take(np.flatnonzero(mask).tolist())
        if outliers := _find_outliers(scope_table.get_cells(column), male):
            notes.append(describe_unknown_cells(scope_table, column, outliers))
            cells = ["" if cell in outliers else cell for cell in scope_table.get_cells(column)]
            scope_table = replace(
                scope_table, frame=scope_table.frame.assign(**{scope_table.resolve_column(column): cells})
            )
        codes = set(map(parse_cell, scope_table.get_cells(column))) - {None}
        if codes <= set(map(parse_cell, SEXES)):
            sex[mask] = scope_table.decode_column(column, SEXES)
        elif male is not None:
            if len(codes - {parse_cell(male)}) > 1:
                raise InputError(
                    f"{table.title}: {column} has several values other than data.male={male}; expected one, for "
                    "female. Correct data.male, or list the missing-value codes in data.missing."
                )
            sex[mask] = scope_table.decode_column(
                column, {str(code): float(code == parse_cell(male)) for code in codes}
            )
        elif len(codes) > MAX_SEX_CODES:
            raise InputError(
                f"{table.title}: {column} has {len(codes):,} values; expected at most {MAX_SEX_CODES} codes for sex."
            )
        else:
            labels = list(map(parse_label, scope_table.get_cells(column)))
            pairs = sorted(zip(np.array(ids)[mask].tolist(), map(str, labels), strict=True))
            coding = compute_digest(repr(pairs).encode(), 12)
            sex_codes[mask] = [f"{coding}:{label}" if label else "" for label in labels]
    return {"sex": sex, "sex_code": sex_codes} if any(sex_codes) else {"sex": sex}, notes


def _find_outliers(cells: Sequence[str], male: str | None) -> set[str]:
    """Return the distinct ``cells`` that denote neither male nor female; none if the column's coding is unclear."""
    counts = Counter(code for code in map(parse_cell, cells) if code is not None)
    sex_by_code = {parse_cell(label): value for label, value in SEXES.items()}
    valid_codes = counts.keys() & sex_by_code.keys()
    other_codes = counts.keys() - valid_codes
    # M beside W, or F beside H, is another language's coding, so both sexes must occur.
    has_both_sexes = len({sex_by_code[code] for code in valid_codes}) == 2
    is_majority = 2 * sum(counts[code] for code in valid_codes) > counts.total()
    if not (other_codes <= set(map(parse_cell, OTHER_SEXES)) or (has_both_sexes and is_majority)):
        if len(counts) <= 2:
            return set()
        first, second, *rest = [code for code, _ in counts.most_common()]
        valid_codes = {first, second}
        outlier_count = sum(counts[code] for code in rest)
        if outlier_count > MAX_OUTLIER_FRACTION * counts.total() or 2 * counts[rest[0]] >= counts[second]:
            return set()
        if male is None:
            # Without data.male, a third code is a separate category.
            has_mixed_types = type(first) is type(second) is float and str in map(type, rest)
            if len(counts) <= MAX_SEX_CODES and not has_mixed_types:
                return set()
        elif parse_cell(male) not in valid_codes:
            return set()
    return {cell for cell in cells if parse_cell(cell) not in (None, *valid_codes)}


def list_sex_codes(subjects: pd.DataFrame) -> list[str]:
    """Return the sorted distinct values of ``sex_code``, the sex of subjects whose code for male is unknown."""
    return sorted(set(_get_sex_codes(subjects)) - {""})


def encode_sex_codes(subjects: pd.DataFrame, codes: Sequence[str]) -> np.ndarray:
    """Return the ``[subject, code]`` one-hot encoding of ``sex_code``, NaN for the ``codes`` of another cohort."""
    values = _get_sex_codes(subjects)
    codings = np.array([value.partition(":")[0] for value in values], object)
    indicators = np.full((len(values), len(codes)), np.nan)
    for index, code in enumerate(codes):
        mask = codings == code.partition(":")[0]
        indicators[mask, index] = values[mask] == code
    return indicators


def omit_reference_codes(codes: Sequence[str]) -> list[str]:
    """Return sorted ``<table digest>:<sex code>`` ``codes`` without each table's first, its dummy-coding reference."""
    return [code for previous, code in pairwise(codes) if previous.partition(":")[0] == code.partition(":")[0]]


def _get_sex_codes(subjects: pd.DataFrame) -> np.ndarray:
    return subjects.reindex(columns=["sex_code"])["sex_code"].astype(object).fillna("").to_numpy(object)


def format_metadata(metadata: Mapping[str, Any]) -> dict[str, pd.Series]:
    formatters = {"sex": SEX_NAMES.get}
    return {name: pd.Series(values).map(formatters.get(name, str)).fillna("") for name, values in metadata.items()}
