"""Reading of the time series of scans that have already been reduced to connectomes."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from neuromtl.data.assembly.connectomes import MEASURES, ExpectedRegions, align_scan, compute_run_views
from neuromtl.data.cache import CacheKey
from neuromtl.data.lazy_series import LazySeries, SeriesReader
from neuromtl.data.readers.formats import Format, PerCohortFormat, Scan
from neuromtl.data.readers.scan_sources import PartSource, ScanSource
from neuromtl.data.series import standardise_run
from neuromtl.data.views.series import AUTOCORRELATION
from neuromtl.errors import InputError, UnusableScanError
from neuromtl.hashing import compute_digest

#: Allows for rounding that differs between machines that share a cache.
AUTOCORRELATION_TOLERANCE = 1e-3


def defer_series(
    sessions: Sequence[Sequence[ScanSource]],
    file_format: Format,
    expected: ExpectedRegions,
    measures: np.ndarray,
    views: Mapping[str, np.ndarray],
    cache_key: CacheKey | None = None,
) -> LazySeries | None:
    """Return the unread series of the ``[subject][run]`` ``sessions``, or None if no subject has one.

    ``measures``, ``views`` and ``expected.labels`` are those of the connectomes, and ``cache_key`` is their key.
    """
    if AUTOCORRELATION not in views:
        return None
    lengths = np.nan_to_num(measures[:, MEASURES.index("volumes")]).astype(np.int64)
    runs = [[_detach_run(source, file_format) for source in sources] for sources in sessions]
    reader = _ScanReader(lengths, len(expected.labels), runs, expected, views[AUTOCORRELATION], cache_key)
    return LazySeries.from_reader(reader)


def _detach_run(source: ScanSource, file_format: Format) -> tuple[ScanSource, Format]:
    """Return ``source`` and its own format, without references that would keep a multi-scan file in memory."""
    if isinstance(file_format, PerCohortFormat):
        file_format = file_format.formats[file_format.cohort_indices[source]]
    if isinstance(source, PartSource) and source.reopen:
        source = replace(source, content=None, convert=None)
    return source, file_format


@dataclass(frozen=True, eq=False, repr=False)
class _ScanReader(SeriesReader):
    """Reader of the ``[subject][run]`` ``runs``.

    ``autocorrelations`` is the ``[subject, region]`` view that was computed with the connectomes. It detects a file
    or an array that has changed since.
    """

    runs: Sequence[Sequence[tuple[ScanSource, Format]]]
    expected: ExpectedRegions
    autocorrelations: np.ndarray
    cache_key: CacheKey | None

    def read_subjects(self, rows: np.ndarray) -> Iterator[np.ndarray]:
        list_parts = cache(lambda reopen: dict(enumerate(part for _, part in reopen())))
        for row in rows:
            scans = []
            for source, file_format in self.runs[row]:
                opened: ScanSource | None = source
                if isinstance(source, PartSource) and source.reopen:
                    opened = list_parts(source.reopen).get(source.index)
                if opened is not None:
                    with suppress(UnusableScanError):
                        scans.append(align_scan(opened, file_format.read(opened), self.expected))
            if not self._matches_connectome(row, scans):
                raise InputError(
                    f"{' or '.join(str(source) for source, _ in self.runs[row])} changed after its connectome was "
                    "computed; expected the same time series. Read the cohort again."
                )
            yield np.concatenate([standardise_run(scan.values) for scan in scans])

    def create_cache_key(self) -> CacheKey | None:
        stamp = compute_digest([self.lengths.tobytes(), self.autocorrelations.tobytes()])
        return self.cache_key and replace(self.cache_key, stamp=stamp)

    def _matches_connectome(self, row: int, scans: Sequence[Scan]) -> bool:
        if sum(len(scan.values) for scan in scans) != self.lengths[row]:
            return False
        actual = compute_run_views(scans)[AUTOCORRELATION]
        return np.allclose(actual, self.autocorrelations[row], rtol=0, atol=AUTOCORRELATION_TOLERANCE, equal_nan=True)
