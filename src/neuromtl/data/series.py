"""The time series of a cohort's subjects, which may differ in length."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import chain
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from neuromtl.errors import InputError
from neuromtl.hashing import compute_digest


@dataclass(frozen=True, eq=False)
class Series:
    """Standardised time series. Selecting subjects or regions never copies ``values``.

    Attributes:
        values: ``[volume, column]`` float32 volumes of all subjects, usually memory-mapped. In each run, a column has
            zero mean and unit variance, or is zero if its region has no signal.
        starts, lengths: ``[subject]`` index of each subject's first row of ``values``, and its number of rows.
        columns: ``[region]`` index of each region's column, or -1 for a region that the scans lack. None means all
            columns, in order.
    """

    values: np.ndarray
    starts: np.ndarray
    lengths: np.ndarray
    columns: np.ndarray | None = None

    @classmethod
    def from_arrays(cls, arrays: Iterable[ArrayLike]) -> Self:
        """Standardise one ``[volume, region]`` array per subject, in memory. A constant or all-NaN region is zero."""
        runs = [np.asarray(array) for array in arrays]
        if not runs:
            raise InputError("Series.from_arrays(arrays) is empty; expected a [volume, region] array per subject.")
        for index, run in enumerate(runs):
            if run.ndim != 2 or len(run) < 2 or run.shape[1:] != runs[0].shape[1:]:
                raise InputError(
                    f"Series.from_arrays: arrays[{index}] has shape {run.shape}; expected [volume, region] with at "
                    "least 2 volumes, and the same region count in every array."
                )
            if not (np.isfinite(run).all(0) | np.isnan(run).all(0)).all():
                raise InputError(
                    f"Series.from_arrays: arrays[{index}] has a non-finite value outside an all-NaN region; expected "
                    "finite numbers. Remove that volume."
                )
        lengths = np.array([len(run) for run in runs], np.int64)
        starts = lengths.cumsum() - lengths
        values = np.empty((lengths.sum(), runs[0].shape[1]), np.float32)
        for start, run in zip(starts, runs, strict=True):
            values[start : start + len(run)] = standardise_run(run)
        return cls(values, starts, lengths)

    def __len__(self) -> int:
        return len(self.starts)

    @property
    def region_count(self) -> int:
        return self.values.shape[1] if self.columns is None else len(self.columns)

    def take(self, rows: np.ndarray) -> Self:
        """Return the series of the subjects at ``rows``, a mask or indices."""
        return replace(self, starts=self.starts[rows], lengths=self.lengths[rows])

    def select_regions(self, order: np.ndarray) -> Self:
        """Return the series of the regions whose indices are in ``order``, where -1 is a region without signal."""
        return replace(self, columns=compose_columns(self.columns, order))

    def read_subjects(self, rows: np.ndarray) -> Iterator[np.ndarray]:
        """Yield the ``[volume, region]`` series of each subject index in ``rows``. It may be a view of ``values``."""
        for start, length in zip(self.starts[rows], self.lengths[rows], strict=True):
            yield select_columns(self.values[start : start + length], self.columns)

    def compute_digest(self) -> str:
        """Return the SHA-256 of the selected subjects and regions, independent of their layout in ``values``."""
        shape = np.array([len(self), self.region_count, *self.lengths], np.int64)
        blocks = chain([shape], self.read_subjects(np.arange(len(self))))
        return compute_digest(block.tobytes() for block in blocks)


def standardise_run(values: np.ndarray) -> np.ndarray:
    """Return ``[volume, region]`` ``values`` as float32 z-scores of each region, zero if it is constant or NaN."""
    signal_mask = values.max(0) > values.min(0)
    # A fixed memory order makes the rounding, and so the digest, independent of the layout of ``values``.
    centred = np.array(values, np.float64, order="C")
    centred[:, ~signal_mask] = 0
    centred -= centred.mean(0)
    stds = centred.std(0)
    centred /= np.where(stds > 0, stds, 1)
    return centred.astype(np.float32)


def compose_columns(columns: np.ndarray | None, order: np.ndarray) -> np.ndarray:
    """Return the ``Series.columns`` that result from selecting the regions ``order`` (-1 if absent) of ``columns``."""
    return order if columns is None else np.where(order < 0, -1, columns[order])


def select_columns(values: np.ndarray, columns: np.ndarray | None) -> np.ndarray:
    """Return the ``columns`` of ``[volume, column]`` ``values``: zero for an index of -1, and all for None."""
    return values if columns is None else np.where(columns < 0, np.float32(0), values[:, columns])
