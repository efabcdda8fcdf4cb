"""Parallel reading of all subjects' scan files into one array of connectomes."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np
import torch

from neuromtl.data.cache import Arrays, CacheKey
from neuromtl.data.cache_parts import SharedParts
from neuromtl.data.large_arrays import allocate_array, is_large, release_mapped_pages, split_rows
from neuromtl.data.readers.blocks import create_numeric_labels, is_nearly_complete_subset
from neuromtl.data.readers.formats import Format, Scan
from neuromtl.data.readers.limits import check_connectome_size
from neuromtl.data.readers.scan_sources import ScanSource
from neuromtl.data.views.connectivity import combine_runs, compute_pearson_edges, to_edges
from neuromtl.data.views.series import AMPLITUDE, AUTOCORRELATION, SCALED_VOLUMES, compute_series_views
from neuromtl.errors import InputError, UnusableScanError
from neuromtl.progress import ProgressPrinter

MEASURES = ("volumes", "motion", "minutes")
VIEW_NAMES = (SCALED_VOLUMES, AUTOCORRELATION, AMPLITUDE)
TEXT_NAMES = ("errors", "dropped", "notes")
PROGRESS_LABEL = "Reading the scans of {:,} subjects"
NO_SIGNAL = "no signal in its scan"


@dataclass(frozen=True)
class ExpectedRegions:
    """An atlas's region ``labels``, and the file that defines them. Unless ``is_strict``, a scan may lack a few."""

    labels: tuple[str, ...]
    origin: str
    is_strict: bool = True


class RegionMismatchError(InputError):
    """A file's regions differ from the expected ones."""


@dataclass(frozen=True)
class Connectomes:
    """The ``[subject, edge]`` float32 ``edges`` that ``read_connectomes`` returns, with their metadata.

    Attributes:
        views: ``[subject, edge or region]`` time-series summaries by name, NaN without series; empty if none has any.
        measures: ``[subject, 3]`` volume count, mean motion and minutes, NaN if missing.
        errors: for each subject, the reason that no run is usable; otherwise empty.
        dropped: the name and reason of each unusable run of a subject who also has usable ones.
        notes: the scans' notes, each with the number of scans that have it.
    """

    edges: np.ndarray
    views: dict[str, np.ndarray]
    measures: np.ndarray
    labels: tuple[str, ...]
    weights: bool
    errors: list[str]
    dropped: list[str]
    notes: list[str]


def read_connectomes(
    sessions: Sequence[Sequence[ScanSource]],
    file_format: Format,
    expected: ExpectedRegions | None = None,
    cache_key: CacheKey | None = None,
) -> Connectomes:
    """Return one connectome per subject, the mean over its usable runs in ``sessions``, which is ``[subject][run]``.

    Raise InputError if a scan's regions differ from ``expected`` (by default the first usable scan's), or if the
    files mix connection weights with correlations. With ``cache_key``, a large cohort is read in parts into mapped
    files, and other jobs can contribute parts.
    """
    sources = [source for runs in sessions for source in runs]
    origin, first_scan = _read_first_usable_scan(sources, file_format)
    inferred = _infer_regions(origin, first_scan)
    try:
        return _read_sessions(sessions, file_format, expected or inferred, origin, first_scan, cache_key)
    except RegionMismatchError:
        can_retry = not expected and first_scan.labels
        complete = _find_complete_regions(sources, file_format, inferred) if can_retry else inferred
        if complete is inferred:
            raise
    return _read_sessions(sessions, file_format, complete, origin, first_scan, cache_key)


def contribute_connectomes(
    sessions: Sequence[Sequence[ScanSource]], file_format: Format, expected: ExpectedRegions | None, cache_key: CacheKey
) -> None:
    """Read parts of a large cohort for another job that is in ``read_connectomes`` with the same arguments."""
    # That job reports an invalid scan, or reads again with more regions.
    with suppress(InputError):
        origin, first_scan = _read_first_usable_scan([source for runs in sessions for source in runs], file_format)
        expected = expected or _infer_regions(origin, first_scan)
        if parts := _create_parts(sessions, file_format, expected, origin, first_scan, cache_key):
            parts.contribute_parts()


def _infer_regions(origin: ScanSource, scan: Scan) -> ExpectedRegions:
    return ExpectedRegions(scan.labels or create_numeric_labels(scan.region_count), str(origin), is_strict=False)


def _create_parts(
    sessions: Sequence[Sequence[ScanSource]],
    file_format: Format,
    expected: ExpectedRegions,
    origin: ScanSource,
    first: Scan,
    cache_key: CacheKey,
) -> SharedParts | None:
    """Return the parts of a cohort that is too large to read into memory; None for a smaller one."""
    edge_count = math.comb(len(expected.labels), 2)
    if not is_large(4 * len(sessions) * edge_count):
        return None
    # A part holds two sets of edges.
    row_slices = list(split_rows(len(sessions), 2 * edge_count))
    directory = cache_key.get_parts_directory(expected.labels)
    return SharedParts(
        directory, row_slices, lambda rows: _read_part(sessions[rows], file_format, expected, origin, first)
    )


def _find_complete_regions(
    sources: Sequence[ScanSource], file_format: Format, subset: ExpectedRegions
) -> ExpectedRegions:
    """Return the largest scan's regions among ``sources`` that exceed ``subset`` by only a few; else ``subset``."""
    largest = subset
    for source in sources:
        with suppress(UnusableScanError):
            labels = file_format.read(source).labels or ()
            if len(labels) > len(largest.labels) and is_nearly_complete_subset(subset.labels, labels):
                largest = ExpectedRegions(labels, str(source), is_strict=False)
    return largest


def _read_sessions(
    sessions: Sequence[Sequence[ScanSource]],
    file_format: Format,
    expected: ExpectedRegions,
    origin: ScanSource,
    first: Scan,
    cache_key: CacheKey | None,
) -> Connectomes:
    region_count = len(expected.labels)
    if region_count < 3:
        raise InputError(f"{expected.origin} has {region_count} regions; expected at least 3. Check its layout.")
    if repeated := [label for label, count in Counter(expected.labels).items() if count > 1]:
        raise InputError(f"{expected.origin} repeats the region {repeated[0]!r}; expected unique labels. Rename one.")
    check_connectome_size(expected.origin, len(sessions), region_count, is_in_memory=cache_key is None)
    if cache_key and (parts := _create_parts(sessions, file_format, expected, origin, first, cache_key)):
        arrays = _join_parts(parts, len(sessions))
    else:
        arrays = _read_part(sessions, file_format, expected, origin, first)
    views = {name: arrays[name] for name in VIEW_NAMES if name in arrays}
    counts = sorted(Counter(arrays["notes"].tolist()).items())
    notes = [f"{note.removesuffix('.')} ({count:,} scans)." for note, count in counts]
    errors = arrays["errors"].tolist()
    dropped = sorted(arrays["dropped"].tolist())
    return Connectomes(
        arrays["edges"], views, arrays["measures"], expected.labels, first.weights, errors, dropped, notes
    )


def _join_parts(parts: SharedParts, subject_count: int) -> Arrays:
    """Concatenate the results of ``_read_part``. A view is NaN in the parts that lack it."""
    arrays: Arrays = {}
    text_parts = defaultdict(list)
    label = PROGRESS_LABEL.format(subject_count)
    for rows, part in zip(parts.row_slices, parts.iter_parts(label), strict=True):
        for name in TEXT_NAMES:
            text_parts[name].append(part.pop(name))
        for name in part.keys() - arrays.keys():
            arrays[name] = allocate_array(
                (subject_count, part[name].shape[1]), part[name].dtype, parts.directory.parent
            )
            arrays[name][: rows.start] = np.nan
        for name, values in arrays.items():
            values[rows] = part.get(name, np.nan)
    release_mapped_pages()
    return arrays | {name: np.concatenate(values) for name, values in text_parts.items()}


def _read_part(
    sessions: Sequence[Sequence[ScanSource]],
    file_format: Format,
    expected: ExpectedRegions,
    origin: ScanSource,
    first: Scan,
) -> Arrays:
    """Return ``edges``, ``measures``, ``TEXT_NAMES`` and, if a subject has series, ``VIEW_NAMES``, as arrays."""
    region_count = len(expected.labels)
    edges = np.empty((len(sessions), region_count * (region_count - 1) // 2), np.float32)
    measures = np.full((len(sessions), len(MEASURES)), np.nan)
    view_sizes = {SCALED_VOLUMES: edges.shape[1], AUTOCORRELATION: region_count, AMPLITUDE: region_count}
    # Pages that are never written are never allocated.
    views = {name: np.empty((len(sessions), size), np.float32) for name, size in view_sizes.items()}
    series_mask = np.zeros(len(sessions), bool)
    errors = [""] * len(sessions)
    dropped: list[str] = []
    notes: list[str] = []

    def read_subject(row: int) -> None:
        scans = []
        unusable = []
        for source in sessions[row]:
            try:
                scans.append(align_scan(source, file_format.read(source), expected))
            except UnusableScanError as error:
                unusable.append(error)
                continue
            if scans[-1].weights != first.weights:
                raise InputError(
                    f"{origin if first.weights else source} is read as connection weights, but "
                    f"{source if first.weights else origin} as correlations or a time series; they cannot be pooled. "
                    "Restrict data.files to one kind or, if no file holds weights, set data.weights=false."
                )
        if not scans:
            edges[row] = np.nan
            errors[row] = unusable[0].reason
            return
        dropped.extend(map(str, unusable))
        notes.extend([note for scan in scans for note in scan.notes])
        edges[row], measures[row] = _compute_connectome(scans)
        if all(scan.is_series for scan in scans):
            series_mask[row] = True
            for name, view in compute_run_views(scans).items():
                views[name][row] = view
        if np.isnan(edges[row]).all() or (first.weights and not edges[row].any()):
            errors[row] = NO_SIGNAL

    print_progress = ProgressPrinter(PROGRESS_LABEL.format(len(sessions)))
    # A subject stays on one core, whose cache holds the series from parsing to correlating.
    thread_count = torch.get_num_threads()
    try:
        with ThreadPoolExecutor(thread_count, initializer=torch.set_num_threads, initargs=(1,)) as pool:
            for count, _ in enumerate(pool.map(read_subject, range(len(sessions))), 1):
                print_progress(count / len(sessions))
    finally:
        torch.set_num_threads(thread_count)
    views = views if series_mask.any() else {}
    for view in views.values():
        view[~series_mask] = np.nan
    text = {name: np.array(lines, str) for name, lines in zip(TEXT_NAMES, (errors, dropped, notes), strict=True)}
    return {"edges": edges, "measures": measures, **views, **text}


def _read_first_usable_scan(sources: Sequence[ScanSource], file_format: Format) -> tuple[ScanSource, Scan]:
    for source in sources[:-1]:
        with suppress(UnusableScanError):
            return source, file_format.read(source)
    return sources[-1], file_format.read(sources[-1])


def align_scan(source: ScanSource, scan: Scan, expected: ExpectedRegions) -> Scan:
    """Return ``scan`` with its regions in the ``expected`` order; raise RegionMismatchError if the regions differ.

    Unless ``expected.is_strict``, a labelled scan may lack a few regions, which are filled with NaN.
    """
    if scan.labels and not expected.is_strict and is_nearly_complete_subset(scan.labels, expected.labels):
        absent = sorted(set(expected.labels) - set(scan.labels))
        padding = ((0, 0 if scan.is_series else len(absent)), (0, len(absent)))
        values = np.pad(scan.values, padding, constant_values=np.nan)
        scan = replace(scan, values=values, labels=(*scan.labels, *absent))
    remedy = "Every file must use the same atlas: replace or remove the file that differs."
    if scan.region_count != len(expected.labels):
        raise RegionMismatchError(
            f"{source} has {scan.region_count} regions, but {expected.origin} has {len(expected.labels)}. {remedy}"
        )
    if scan.labels is None or scan.labels == expected.labels:
        return scan
    indices = {label: index for index, label in enumerate(scan.labels)}
    if absent := [label for label in expected.labels if label not in indices]:
        raise RegionMismatchError(f"{source}, line 1: no region {absent[0]}, which {expected.origin} has. {remedy}")
    order = [indices[label] for label in expected.labels]
    values = scan.values[:, order] if scan.is_series else scan.values[np.ix_(order, order)]
    return replace(scan, values=values, labels=expected.labels)


def compute_run_views(runs: Sequence[Scan]) -> dict[str, np.ndarray]:
    """Return the ``compute_series_views`` of one subject: the mean over ``runs``, weighted by length."""
    views = [compute_series_views(torch.from_numpy(scan.values.copy())) for scan in runs]
    if len(runs) == 1:
        return {name: view.numpy() for name, view in views[0].items()}
    volume_counts = torch.tensor([len(scan.values) for scan in runs])
    return {name: combine_runs(torch.stack([run[name] for run in views]), volume_counts).numpy() for name in views[0]}


def _compute_connectome(runs: Sequence[Scan]) -> tuple[np.ndarray, tuple[float, ...]]:
    """Return the ``[edge]`` mean of ``runs``, weighted by length, and their volume count, mean motion and minutes."""
    # A copy, since torch takes neither read-only arrays nor negative strides.
    edges = [
        (compute_pearson_edges if scan.is_series else to_edges)(torch.from_numpy(scan.values.copy())) for scan in runs
    ]
    volumes = [len(scan.values) if scan.is_series else np.nan for scan in runs]
    if len(runs) == 1:
        return edges[0].numpy(), (volumes[0], runs[0].motion, runs[0].minutes)
    minutes = [scan.minutes for scan in runs]
    weights = next(lengths for lengths in np.array([volumes, minutes, [1.0] * len(runs)]) if (lengths > 0).all())
    motion = np.average([scan.motion for scan in runs], weights=weights)
    return combine_runs(torch.stack(edges), torch.from_numpy(weights)).numpy(), (sum(volumes), motion, sum(minutes))
