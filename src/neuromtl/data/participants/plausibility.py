"""Detection of implausible measurements: missing-value codes, and entry errors such as a year in an age column."""

import re

import numpy as np

#: Missing-value codes in some cohorts and true values in others.
SENTINEL_CODES = (88, 97, 98, 99, 555, 666, 777, 888, 997, 998, 999, 7777, 8888, 9997, 9998, 9999, 99999)
CODE_GAP_RATIO = 1.0  # A sentinel code is an outlier beyond a gap of this multiple of the other values' range.
OUTLIER_GAP_RATIO = 5.0  # Likewise for any other number.
#: Distant values in more than this fraction of a column are a subgroup, such as adults among children.
MAX_OUTLIER_FRACTION = 0.1
MIN_DISTINCT_VALUES = 8  # The range of fewer values is uninformative.
MAX_AGE_YEARS = 122


def find_implausible(values: np.ndarray, column: str) -> np.ndarray:
    """Return the mask of ``values`` that are far outliers, or impossible ages if the name ``column`` means age."""
    observed_mask = ~np.isnan(values)
    outlier_mask = np.zeros(len(values), bool)
    code_mask = np.isin(np.abs(values), SENTINEL_CODES)
    others = values[observed_mask & ~code_mask]
    if len(others) > 1:
        gap = np.maximum(values - others.max(), others.min() - values)
        outlier_mask |= code_mask & (gap > CODE_GAP_RATIO * np.ptp(others))
    if len(inliers := np.sort(values[observed_mask & ~outlier_mask])):
        low, high = _compute_inlier_range(inliers)
        outlier_mask |= (values < low) | (values > high)
    if re.match(r"age(?![a-z])", column, re.IGNORECASE) and (observed_mask & ~outlier_mask).any():
        inliers = values[observed_mask & ~outlier_mask]
        # Ages may be centred, or in months.
        outlier_mask |= np.isin(values, (-1, -9)) & (inliers[~np.isin(inliers, (-1, -9))] >= 0).all()
        is_rare = np.mean(inliers > 0.8 * MAX_AGE_YEARS) < MAX_OUTLIER_FRACTION / 2
        outlier_mask |= (values > MAX_AGE_YEARS) & is_rare & _has_gap_at(inliers, MAX_AGE_YEARS)
    return outlier_mask if (observed_mask & ~outlier_mask).any() else np.zeros_like(outlier_mask)


def _compute_inlier_range(sorted_values: np.ndarray) -> tuple[float, float]:
    """Return the minimum and maximum of ``sorted_values``, ignoring the few outliers beyond a wide gap."""
    tail_count = max(1, int(MAX_OUTLIER_FRACTION * len(sorted_values)))
    core = sorted_values[tail_count:-tail_count]
    if len(np.unique(core)) < MIN_DISTINCT_VALUES:
        return sorted_values[0], sorted_values[-1]
    low, high = core[[0, -1]]
    tails = [*sorted_values[:tail_count], *sorted_values[-tail_count:]]
    for value in sorted(tails, key=lambda value: abs(value - core[len(core) // 2])):
        if max(value - high, low - value) <= OUTLIER_GAP_RATIO * (high - low):
            low = min(low, value)
            high = max(high, value)
    return low, high


def _has_gap_at(values: np.ndarray, limit: float) -> bool:
    below = values[values <= limit]
    above = values[values > limit]
    return bool(len(below) and len(above) and above.min() > 1.4 * below.max())
