"""Detection of implausible cells in tabular features: missing-value codes and unit errors.

One such cell dominates its column's SD, so standardisation erases the column. A table may have thousands of skewed
columns, so the limits are wider than those of a target, and only a common code is rejected near the other values.
"""

from collections.abc import Sequence

import numpy as np

from neuromtl.data.participants.plausibility import SENTINEL_CODES
from neuromtl.data.participants.tables import MISSING_NUMBERS, parse_cell
from neuromtl.errors import InputError

NEGATIVE_CODES = (-1, -7, -8, -9, *(-code for code in SENTINEL_CODES))
MISSING_CODES = np.array((*SENTINEL_CODES, 999999, *NEGATIVE_CODES), np.float32)
#: Gaps in multiples of the range of the other values: for a code, for a code among integers, and for any value.
CODE_GAP, INTEGER_CODE_GAP, ANY_GAP = 1.0, 4.0, 20.0
#: Fewer values, or fewer different values for ``ANY_GAP``, do not define a range.
MIN_VALUE_COUNT = 8
#: The fraction of a column, on each side, that may be outliers other than codes.
MAX_OUTLIER_FRACTION = 0.1
UNLIMITED = (-np.inf, np.inf)


def clean_features(
    values: np.ndarray,
    names: Sequence[str],
    row_locations: Sequence[str],
    missing: Sequence[str] | None,
    extremes: Sequence[float] | None,
) -> np.ndarray:
    """Return ``[subject, feature]`` float32 values with NaN for the default and the ``missing`` codes.

    Raise InputError if another cell is implausible and is not among ``extremes``.
    """
    codes = [code for code in map(parse_cell, missing or ()) if isinstance(code, float)]
    values = values.astype(np.float32)
    values[np.isin(values, np.array([*MISSING_NUMBERS, *codes], np.float32))] = np.nan
    limits = np.array([_compute_robust_limits(column) for column in values.T]).T
    check_limits(values, limits, names, row_locations, extremes, "that feature's other values")
    return values


def compute_limits(values: np.ndarray) -> np.ndarray:
    """Return ``[4, feature]`` lower and upper outlier limits for missing-value codes (999), then for any value."""
    columns = (column[~np.isnan(column)] for column in values.T)
    return np.array([(*_get_code_limits(column), *_get_value_limits(column)) for column in columns]).T


def check_limits(
    values: np.ndarray,
    limits: np.ndarray,
    names: Sequence[str],
    row_locations: Sequence[str],
    extremes: Sequence[float] | None,
    reference: str,
) -> None:
    """Raise InputError for the first of ``[subject, feature]`` ``values`` outside ``limits`` and not in ``extremes``.

    ``limits`` is ``[4, feature]``: lower and upper bounds for codes such as 999, then for any value. ``reference``
    describes their source in the message.
    """
    is_outlier = np.isin(values, MISSING_CODES) & ((values < limits[0]) | (values > limits[1]))
    is_outlier |= (values < limits[2]) | (values > limits[3])
    is_outlier &= np.isfinite(values) & ~np.isin(values, np.array(extremes or (), np.float32))
    if not is_outlier.any():
        return
    row, column = np.argwhere(is_outlier)[0]
    listed = ",".join(map(_format_value, np.unique(values[is_outlier])[:10]))
    name = names[column] if names else f"feature {column + 1}"
    raise InputError(
        f"{row_locations[row]}: {name} is {_format_value(values[row, column])}, far from {reference}. "
        f"Implausible cells: {is_outlier.sum():,}. Correct it or make it blank (NaN), or set "
        f"'data.missing=[{listed}]' for unknown, or 'data.extremes=[{listed}]' for true values."
    )


def _compute_robust_limits(column: np.ndarray) -> tuple[float, ...]:
    """Return one column's lower and upper limits for missing-value codes, then for any value, ignoring outliers."""
    column = np.sort(column[np.isfinite(column)])
    is_code = np.isin(column, MISSING_CODES)
    # A long tail reaches one code by chance, but not the same one twice.
    is_repeated = bool((np.diff(column[is_code & (np.abs(column) > 1)]) == 0).any())
    others = column[~is_code]
    trim_count = max(1, int(MAX_OUTLIER_FRACTION * len(others)))
    accepted = others[trim_count:-trim_count]
    while True:
        lower, upper = _get_value_limits(accepted)
        widened = others[(others >= lower) & (others <= upper)]
        if len(widened) <= len(accepted):
            break
        accepted = widened
    return *_get_code_limits(accepted, is_repeated), lower, upper


def _get_code_limits(values: np.ndarray, is_repeated: bool = False) -> tuple[float, float]:
    if len(values) < MIN_VALUE_COUNT:
        return UNLIMITED
    minimum, maximum = _get_rounded_bounds(values)
    gap = CODE_GAP if is_repeated or (values % 1).any() else INTEGER_CODE_GAP
    margin = gap * (maximum - minimum or max(abs(maximum), 1.0) * 2)
    lower = minimum - margin
    # -1 may be the other level of a contrast, but no lower code is a value of a non-negative feature.
    return max(lower, -1.0) if minimum >= 0 else lower, maximum + margin


def _get_value_limits(values: np.ndarray) -> tuple[float, float]:
    if len(np.unique(values)) < MIN_VALUE_COUNT:
        return UNLIMITED
    minimum, maximum = _get_rounded_bounds(values)
    margin = ANY_GAP * (maximum - minimum)
    lower, upper = minimum - margin, maximum + margin
    # A skewed feature is judged on the logarithmic scale too: its gap must exceed the range there.
    if values.min() >= 0:
        upper = max(upper, maximum**2 / float(values[values > 0].min()))
    elif values.max() <= 0:
        lower = min(lower, minimum**2 / float(values[values < 0].max()))
    return lower, upper


def _get_rounded_bounds(values: np.ndarray) -> tuple[float, float]:
    """Return the minimum and maximum, rounded outward so that a saved model holds no subject's value."""
    minimum, maximum = float(values.min()), float(values.max())
    step = 2.0 ** np.floor(np.log2((maximum - minimum) / 8 or 1.0))
    return np.floor(minimum / step) * step, np.ceil(maximum / step) * step


def _format_value(value: np.floating) -> str:
    return np.format_float_positional(value, trim="-")
