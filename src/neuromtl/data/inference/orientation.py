"""Whether the rows of a time series are volumes or regions."""

from collections import Counter
from collections.abc import Mapping
from typing import Literal

import numpy as np

from neuromtl.data.inference.result import Inference
from neuromtl.data.readers.blocks import Block, are_sequential_labels, create_numeric_labels
from neuromtl.data.readers.formats import MIN_VOLUMES
from neuromtl.data.readers.scan_sources import ScanSource
from neuromtl.errors import InputError

Orientation = Literal["auto", "time_by_region", "region_by_time"]

# Thresholds for the ratio of the mean squared difference between adjacent regions to that between adjacent volumes. The
# median is 3.3 in ABIDE and 1.3 in ds000228, whose series are not band-pass filtered.
STRONG_SMOOTHNESS, WEAK_SMOOTHNESS = 2.0, 1.3
# Threshold for how much closer to zero the means along one axis are than those along the other.
STRONG_CENTRING = 10.0


def infer_orientation(
    series: Mapping[ScanSource, Block], region_count: int | None, trained: Orientation
) -> Inference[Orientation]:
    """Return whether ``series`` are time_by_region or region_by_time; if ambiguous, ``trained`` or else InputError."""
    transposed, evidence = _detect_transposition(series, region_count, trained) if series else (False, "")
    rows = "regions" if transposed else "volumes"
    reason = evidence and f"The series' rows are read as {rows}, since {evidence}. data.orientation overrides this."
    return Inference("region_by_time" if transposed else "time_by_region", reason)


def _detect_transposition(
    blocks: Mapping[ScanSource, Block], region_count: int | None, trained: Orientation
) -> tuple[bool, str]:
    """Return (whether rows are regions, the reason or "" if they are certainly volumes). InputError if ambiguous."""
    source, first = next(iter(blocks.items()))
    shapes = np.array([block.values.shape for block in blocks.values()])
    has_column_labels = first.columns not in (None, create_numeric_labels(len(first.columns or ())))
    # Times and volume numbers also label rows, so only labels with letters indicate regions.
    has_row_names = any(map(str.isalpha, "".join(first.rows or ())))
    # A single file of a different length is more likely corrupt than a longer or shorter scan.
    length_varies = [len(blocks) - max(Counter(lengths).values()) > 1 for lengths in shapes.T]
    # Scans that each lack a named region differ in size too.
    length_varies[0] &= not has_row_names or are_sequential_labels(first.rows or ())
    length_varies[1] &= all(are_sequential_labels(block.columns or ()) for block in blocks.values())
    for (rows_are_regions, columns_are_regions), reason in (
        ((shapes == region_count).any(axis=0), "their count equals the atlas's region count"),
        ((source.name.endswith(".netts"), False), "AFNI writes one region per row"),
        ((length_varies[1], length_varies[0]), "the number of columns differs between scans"),
        ((has_row_names, has_column_labels or (first.columns is not None and first.rows is None)), "they have names"),
    ):
        if rows_are_regions != columns_are_regions:
            return bool(rows_are_regions), reason if rows_are_regions else ""
    if trained != "auto":
        return trained == "region_by_time", "the training files had that orientation"
    smoothness, centring = np.median([_measure_time_axis(block.values) for block in blocks.values()], axis=0)
    for transposed, power in ((False, 1), (True, -1)):
        if centring**power > STRONG_CENTRING and smoothness**power > 1 / WEAK_SMOOTHNESS:
            return transposed, "each region then has a mean of zero"
        if smoothness**power > STRONG_SMOOTHNESS and centring**power > 1 / STRONG_CENTRING:
            return transposed, "the signal is then smooth in time"
    row_count, column_count = first.values.shape
    is_tall = np.median(shapes[:, 0] - shapes[:, 1]) >= 0
    if is_tall and smoothness > 1 / WEAK_SMOOTHNESS and centring > 1 / STRONG_CENTRING:
        return False, "that is the usual orientation and nothing in the files contradicts it"
    raise InputError(
        f"{source} has {row_count} rows and {column_count} columns, and the region axis is ambiguous. Set "
        f"data.orientation=time_by_region for {column_count} regions, or data.orientation=region_by_time for "
        f"{row_count} regions."
    )


def _measure_time_axis(values: np.ndarray) -> tuple[float, float]:
    """Return two ratios that exceed 1 if rows are volumes: how much smoother, and nearer zero mean, the columns are."""
    values = np.nan_to_num(values, posinf=0, neginf=0)
    # Constant regions would appear smooth and centred.
    signal = values[np.ptp(values, axis=1) > 0][:, np.ptp(values, axis=0) > 0]
    if min(signal.shape) < MIN_VOLUMES:
        return 1.0, 1.0
    signal = signal / np.abs(signal).max()
    steps = [np.mean(np.diff(signal, axis=axis) ** 2) + 1e-30 for axis in (0, 1)]
    # The floor prevents rounding error from deciding between two centred axes.
    floor = 1e-2 * signal.std()
    offsets = [np.sqrt(signal.shape[axis] * np.mean(signal.mean(axis) ** 2)) + floor for axis in (0, 1)]
    return steps[1] / steps[0], offsets[1] / offsets[0]
