"""Scan formats (frozen dataclasses whose ``read`` method returns a ``Scan``), and the validation of scan values."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np

from neuromtl.data.readers.scan_sources import ScanSource
from neuromtl.data.readers.text import REPLACE_REMEDY, parse_numbers, read_text
from neuromtl.errors import InputError, UnusableScanError

# Two volumes always correlate at 1 or -1.
MIN_VOLUMES = 3
# Allows for matrices rounded to three decimals.
TOLERANCE = 1.1e-3

#: A matrix of correlations with a larger fraction of zeros has been thresholded.
MAX_ZERO_FRACTION = 0.25

CENSORED_REASON = "too few volumes are left after censoring"


@dataclass(frozen=True)
class Scan:
    """The content of one scan file.

    Attributes:
        values: a ``[volume, region]`` time series, or a ``[region, region]`` matrix.
        labels: the region names in the file, if any.
        motion, minutes: mean framewise displacement in mm, and the duration after censoring; NaN if unknown.
        weights: whether a matrix holds connection weights instead of correlations.
        volume_mask: for each volume in the file, whether it is in ``values``; None if none was dropped.
        notes: a sentence for each part of the file that is not in ``values``.
    """

    values: np.ndarray
    is_series: bool
    labels: tuple[str, ...] | None = None
    motion: float = np.nan
    minutes: float = np.nan
    weights: bool = False
    volume_mask: np.ndarray | None = None
    notes: tuple[str, ...] = ()

    @property
    def region_count(self) -> int:
        return self.values.shape[1]


class Format(Protocol):
    """A reader of scans. Its ``repr`` is part of the cache key, so it must include every setting."""

    def read(self, source: ScanSource) -> Scan: ...


@dataclass(frozen=True)
class TextSeries:
    """Reader of a ``[volume, region]`` text series whose header, after ``skip_columns``, has ``prefix`` + label."""

    separator: str | None = "\t"
    prefix: str = ""
    skip_columns: int = 0

    def read(self, source: ScanSource) -> Scan:
        text = read_text(source.path)
        if "\n" not in text or text[text.rindex("\n") :].strip():
            # Truncation inside the last number leaves a row that parses, so only the missing newline shows it.
            raise create_truncation_error(source, text.count("\n") + 1)
        header = [name.strip() for name in text[: text.index("\n")].strip().split(self.separator)]
        names = header[self.skip_columns :]
        if not names or not all(name.startswith(self.prefix) for name in names):
            raise InputError(
                f"{source}, line 1: expected a header of region labels such as {self.prefix}1, "
                f"but found {' '.join(header)[:40]!r}. Restore the published file, or use data=table."
            )
        values = parse_numbers(
            source.path, text, self.separator, column_count=len(header), skip_lines=1, skip_columns=self.skip_columns
        )
        return create_series_scan(source, values, tuple(name.removeprefix(self.prefix) for name in names))


@dataclass(frozen=True)
class TextMatrix:
    """Reader of a ``[region, region]`` correlation matrix in whitespace-separated text, with no header."""

    def read(self, source: ScanSource) -> Scan:
        return create_matrix_scan(source, parse_numbers(source.path, read_text(source.path)))


@dataclass(frozen=True)
class PerCohortFormat:
    """Reader that delegates each scan to its cohort's reader, ``formats[cohort_indices[scan]]``."""

    formats: tuple[Format, ...]
    cohort_indices: Mapping[ScanSource, int] = field(repr=False)

    def __repr__(self) -> str:
        return repr((self.formats, list(self.cohort_indices.values())))

    def read(self, source: ScanSource) -> Scan:
        return self.formats[self.cohort_indices[source]].read(source)


def create_truncation_error(source: ScanSource, line: int) -> InputError:
    return InputError(
        f"{source}, line {line}: the file ends in the middle of a line, so it looks truncated. "
        f"{REPLACE_REMEDY} If it is complete, end it with a line break."
    )


def create_series_scan(source: ScanSource, values: np.ndarray, labels: tuple[str, ...] | None = None) -> Scan:
    """Return ``[volume, region]`` values as a Scan, minus all-zero or all-NaN volumes unless every volume is so.

    Raise InputError for fewer than 3 volumes, or for a non-finite value outside an all-NaN region.
    """
    if len(values) < MIN_VOLUMES:
        raise InputError(f"{source} has {len(values)} volumes; expected at least {MIN_VOLUMES}. Replace or remove it.")
    volume_mask = (np.abs(values) > 0).any(axis=1)
    if not np.isfinite(values).all():
        signal_mask = ~np.isnan(values[volume_mask]).all(axis=0)
        invalid_indices = np.argwhere(~np.isfinite(values) & signal_mask & volume_mask[:, None])
        if len(invalid_indices):
            volume, region = invalid_indices[0]
            raise InputError(
                f"{source}, volume {volume + 1}, region {labels[region] if labels else region + 1}: "
                f"{values[volume, region]} in a time series; expected a finite number. Remove that volume."
            )
    if volume_mask.all() or not volume_mask.any():
        return Scan(values, is_series=True, labels=labels)
    if volume_mask.sum() < MIN_VOLUMES:
        raise UnusableScanError(source, CENSORED_REASON)
    note = "Volumes that are zero or missing in every region are dropped as censored."
    return Scan(values[volume_mask], is_series=True, labels=labels, volume_mask=volume_mask, notes=(note,))


def create_matrix_scan(
    source: ScanSource,
    values: np.ndarray,
    labels: tuple[str, ...] | None = None,
    range_remedy: str = "",
    weights: bool = False,
) -> Scan:
    """Return symmetric ``[region, region]`` correlations, or any ``weights``, as a Scan; the diagonal is ignored.

    An all-zero region of unthresholded correlations becomes NaN. ``range_remedy`` ends the out-of-range InputError.
    """
    if values.shape[0] != values.shape[1]:
        raise InputError(
            f"{source} has {values.shape[0]} rows of {values.shape[1]} values, so it is truncated or not a "
            "connectivity matrix. Replace it if it is truncated, or set data.layout=series if it is a time series."
        )
    values = values.copy()
    np.fill_diagonal(values, 0)
    if weights:
        _reject_entries(source, values, np.isinf(values), f"is not a weight; expected a finite number. {range_remedy}")
    else:
        problem = f"is not a correlation; expected a value between -1 and 1. {range_remedy}"
        _reject_entries(source, values, np.abs(values) > 1 + TOLERANCE, problem)
    if (values != values.T).any():
        symmetric_mask = np.isclose(values, values.T, rtol=TOLERANCE * weights, atol=TOLERANCE, equal_nan=True)
        problem = "differs from its transposed entry, so the matrix is not symmetric."
        remedy = "If it is directed, data.symmetrize=true averages the two directions."
        _reject_entries(source, values, ~symmetric_mask, f"{problem} {remedy}")
    if not weights:
        no_signal_mask = (np.isnan(values) | (values == 0)).all(axis=0)
        signal_count = (~no_signal_mask).sum()
        if no_signal_mask.any() and signal_count:
            zero_count = (values[np.ix_(~no_signal_mask, ~no_signal_mask)] == 0).sum() - signal_count
            if zero_count > MAX_ZERO_FRACTION * signal_count**2:
                no_signal_mask = np.isnan(values).sum(axis=0) >= len(values) - 1
        values[no_signal_mask] = values[:, no_signal_mask] = np.nan
    return Scan(values, is_series=False, labels=labels, weights=weights)


def _reject_entries(source: ScanSource, values: np.ndarray, invalid_mask: np.ndarray, problem: str) -> None:
    if invalid_mask.any():
        row, column = np.argwhere(invalid_mask)[0]
        raise InputError(f"{source}, row {row + 1}, column {column + 1}: {values[row, column]:g} {problem}".strip())
