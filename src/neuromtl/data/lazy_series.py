"""Time series that are read on first use, into one memory-mapped file."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby
from typing import Any, Self

import numpy as np

from neuromtl.data.cache import CacheKey, map_or_write
from neuromtl.data.series import Series, compose_columns, select_columns


@dataclass(frozen=True, eq=False, repr=False)
class SeriesReader(ABC):
    """The origin of a cohort's series, which all copies of the cohort share.

    Attributes:
        lengths: ``[subject]`` volume counts, 0 for a subject without a series.
    """

    lengths: np.ndarray
    region_count: int

    @abstractmethod
    def read_subjects(self, rows: np.ndarray) -> Iterator[np.ndarray]:
        """Yield the standardised ``[volume, region]`` float32 series of each subject index in ``rows``."""

    def create_cache_key(self) -> CacheKey | None:
        """Return the series' identity in the cache, or None to store them in a temporary file."""
        return None

    @cached_property
    def series(self) -> Series:
        shape = (int(self.lengths.sum()), self.region_count)
        values = map_or_write(self.create_cache_key(), shape, lambda: self.read_subjects(np.flatnonzero(self.lengths)))
        return Series(values, self.lengths.cumsum() - self.lengths, self.lengths)

    def __getstate__(self) -> dict[str, Any]:
        # A memory map would be copied into memory.
        return {name: value for name, value in vars(self).items() if name != "series"}


@dataclass(frozen=True, eq=False)
class LazySeries:
    """The subjects ``rows`` and the regions ``columns`` (-1 if absent) of ``reader``. Only ``load`` reads scans."""

    reader: SeriesReader
    rows: np.ndarray
    columns: np.ndarray | None = None

    @classmethod
    def from_reader(cls, reader: SeriesReader) -> Self:
        return cls(reader, np.arange(len(reader.lengths)))

    @property
    def lengths(self) -> np.ndarray:
        return self.reader.lengths[self.rows]

    @property
    def region_count(self) -> int:
        return self.reader.region_count if self.columns is None else len(self.columns)

    def take(self, rows: np.ndarray) -> Self:
        return replace(self, rows=self.rows[rows])

    def select_regions(self, order: np.ndarray) -> Self:
        return replace(self, columns=compose_columns(self.columns, order))

    def load(self) -> Series:
        return replace(self.reader.series.take(self.rows), columns=self.columns)

    def read_subjects(self, rows: np.ndarray) -> Iterator[np.ndarray]:
        """Yield the ``[volume, region]`` series of each subject index in ``rows``, without storing them."""
        return (select_columns(values, self.columns) for values in self.reader.read_subjects(self.rows[rows]))


def concatenate_series(parts: Sequence[Series | LazySeries | None], subject_counts: Sequence[int]) -> LazySeries | None:
    """Return the subjects of all ``parts``, which have the same regions. A None part's subjects have no series."""
    present = [part for part in parts if part is not None]
    if not present:
        return None
    lengths = [
        np.zeros(count, int) if part is None else part.lengths
        for part, count in zip(parts, subject_counts, strict=True)
    ]
    starts = np.cumsum([0, *subject_counts])[:-1]
    by_start = {int(start): part for start, part in zip(starts, parts, strict=True) if part is not None}
    return LazySeries.from_reader(_ConcatenatedReader(np.concatenate(lengths), present[0].region_count, by_start))


@dataclass(frozen=True, eq=False, repr=False)
class _ConcatenatedReader(SeriesReader):
    """``parts`` maps the index of each part's first subject to the part."""

    parts: dict[int, Series | LazySeries]

    def read_subjects(self, rows: np.ndarray) -> Iterator[np.ndarray]:
        starts = np.array(list(self.parts))
        row_starts = starts[np.searchsorted(starts, rows, side="right") - 1]
        for start, group in groupby(zip(row_starts, rows, strict=True), key=lambda pair: pair[0]):
            yield from self.parts[start].read_subjects(np.array([row - start for _, row in group]))

    def create_cache_key(self) -> CacheKey | None:
        keys = []
        for part in self.parts.values():
            if isinstance(part, Series) or (key := part.reader.create_cache_key()) is None:
                return None
            selection = (part.rows.tolist(), None if part.columns is None else part.columns.tolist())
            keys.append(replace(key, name=repr((key.name, selection))))
        files = [file for key in keys for file in key.files]
        return CacheKey(keys[0].directory, repr([key.name for key in keys]), files, repr([key.stamp for key in keys]))
