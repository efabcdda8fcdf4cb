"""Cohorts from in-memory scans, with or without a participants table."""

from collections.abc import Iterable, Mapping, Sequence, Sized
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Any, ClassVar, get_args

import numpy as np
import pandas as pd
from pydantic import Field

from neuromtl.data.assembly.cohort_reader import create_cohort, create_inclusion_table, create_subjects, join_files
from neuromtl.data.assembly.connectomes import MEASURES, ExpectedRegions, read_connectomes
from neuromtl.data.assembly.scan_series import defer_series
from neuromtl.data.checks.duplicates import find_duplicates, mark_duplicates
from neuromtl.data.checks.feature_outliers import clean_features
from neuromtl.data.cohort import SCANS, Cohort, CohortFactory, Input
from neuromtl.data.discovery.edge_tables import label_parts, read_prediction_rows
from neuromtl.data.inference.edge_order import is_flattened_matrix
from neuromtl.data.inference.format_inference import DEFAULT_FORMAT_SETTINGS, FormatSettings, infer_scan_format
from neuromtl.data.inference.orientation import Orientation
from neuromtl.data.inference.triangle import Triangle
from neuromtl.data.participants.records import Participants
from neuromtl.data.participants.table_keys import ID_NAMES, find_columns
from neuromtl.data.participants.tables import Table, normalise_id
from neuromtl.data.readers.arrays import create_parts, read_content
from neuromtl.data.readers.blocks import Layout, stack_rows
from neuromtl.data.readers.edge_names import infer_region_count
from neuromtl.data.readers.formats import Format, Scan
from neuromtl.data.readers.matlab import is_matlab
from neuromtl.data.readers.scan_sources import FileSource, MemorySource, ScanFile, ScanSource
from neuromtl.data.regions.atlas_files import create_regions
from neuromtl.data.sources.inputs import SecondaryInput, join_inputs
from neuromtl.data.sources.table import TableCohort
from neuromtl.data.tabular_features import TabularKeys
from neuromtl.data.views.connectivity import count_dead_regions
from neuromtl.errors import InputError, UnusableScanError

NAME = "scans"
#: The column that numbers the rows of a table without IDs.
ROW = "row"
#: Longer rows with the length of a matrix triangle are connectomes, and are not checked for missing-value codes.
MAX_CHECKED_EDGES = 1000


class ArrayKeys(TableCohort):
    """The keys of ``data=table`` for a table and scans that are passed as objects."""

    requires_paths: ClassVar[bool] = False

    table: str | tuple[str, ...] = Field(default=(), exclude=True)
    files: str | tuple[str, ...] = Field(default=(), exclude=True)


class ArrayCohortFactory(CohortFactory):
    name: ClassVar[str] = "arrays"

    def create_cohort(self, scans: Any, table: Any, region_names: Any, keys: Mapping[str, Any], inputs: Any) -> Cohort:
        source = ArrayKeys.parse(keys, "data")
        if not isinstance(inputs, list | tuple):
            raise InputError(f"Cohort.from_arrays(inputs=...) has type {type(inputs).__name__}; expected a list.")
        cohort = _read_input(scans, table, region_names, source.model_copy())
        others = [_read_secondary_input(item, table, source, cohort) for item in inputs]
        if others:
            cohort = join_inputs(source.name, cohort, others, predicting=False)
        return source.add_covariates(source.apply_region_names(cohort))


def _read_secondary_input(item: Any, table: Any, source: TableCohort, first: Cohort) -> SecondaryInput:
    has_keys = isinstance(item, Mapping) and item.keys() & {"scans", "features", "columns"}
    keys = dict(item) if has_keys else {"scans": item}
    features = keys.get("features")
    if isinstance(features, pd.DataFrame):
        cells = Table.from_frame(features)
        id_column = keys.get("id") or source.id
        if (id_column and cells.has_column(id_column)) or find_columns(cells, ID_NAMES):
            return SecondaryInput.from_tabular(
                *TabularKeys.parse(keys | {"features": cells.title}, "inputs").read(first, source, cells)
            )
    if "scans" not in keys and isinstance(features, str | PathLike | None):
        keys["features"] = features and str(features)
        return SecondaryInput.from_tabular(*TabularKeys.parse(keys, "inputs").read(first, source))
    is_tabular = "scans" not in keys
    values = keys.pop("features" if is_tabular else "scans")
    names = keys.pop("region_names", None)
    cohort = _read_input(values, table, names, source.override_scan_keys(keys).disable_thresholds(), is_tabular)
    if cohort.regions is not None:
        return SecondaryInput.from_cohort(cohort, first, source)
    columns = tuple(map(str, values.columns)) if isinstance(values, pd.DataFrame) else ()
    return SecondaryInput.from_tabular(
        replace(SecondaryInput.from_cohort(cohort, first, source).values, columns=columns), cohort.notes[:1]
    )


def _read_input(
    scans: Any, table: Any, region_names: Sequence[str] | None, source: TableCohort, is_tabular: bool = False
) -> Cohort:
    """Return the cohort of one input's ``scans``. If ``is_tabular``, vectors are plain features, never edge vectors."""
    if isinstance(table, str | PathLike):
        cells = Table.read(Path(table).expanduser(), sheet=source.sheet)
    else:
        table = pd.DataFrame(table)
        cells = Table.from_frame(table)
    table_source = source
    if not (source.id or find_columns(cells, ID_NAMES) or isinstance(scans, Mapping)):
        cells = replace(cells, frame=cells.frame.assign(**{ROW: [str(row) for row in range(len(cells.frame))]}))
        table_source = source.model_copy(update={"id": ROW})
    participants, (id_map,) = table_source.load_participants([cells])
    items = _index_by_subject(scans, id_map, table.index if isinstance(table, pd.DataFrame) else None)
    names = None if region_names is None else tuple(map(str, region_names))
    origin = source.describe()
    if is_tabular and (shapes := [np.shape(item) for item in items.values() if np.ndim(item) != 1]):
        raise InputError(
            f"In Cohort.from_arrays(inputs=...), a subject's features have shape {shapes[0]}; expected a vector per "
            "subject. Pass matrices and time series under the key 'scans'."
        )
    if all(np.ndim(item) == 1 for item in items.values()):
        lengths = {len(item) for item in items.values()}
        if len(lengths) > 1:
            raise InputError(
                f"Cohort.from_arrays: subjects' vectors have {min(lengths)} to {max(lengths)} values; expected one "
                "length. Use NaN for missing values."
            )
        items = dict(zip(items, stack_rows(items.values()), strict=True))
        feature_names = tuple(map(str, scans.columns)) if isinstance(scans, pd.DataFrame) else ()
        if is_tabular or not (infer_region_count(min(lengths)) or all(map(is_flattened_matrix, items.values()))):
            return replace(_create_tabular_cohort(participants, items, source, feature_names), origin=origin)
        # The number of tabular features may equal a triangle's edge count by chance. Counts can have any value.
        if min(lengths) <= MAX_CHECKED_EDGES and np.nan_to_num(np.modf(list(items.values()))[0]).any():
            rows = _clean_rows(items, source, feature_names)
            items = dict(zip(items, np.where(np.isnan(rows), np.nan, list(items.values())), strict=True))
        if source.fisher_z is None and all(np.nanmax(np.abs(item), initial=0) <= 1 for item in items.values()):
            source = source.model_copy(update={"fisher_z": False})
    files = [ScanFile(MemorySource(f"The scan of {subject}", scan), subject) for subject, scan in items.items()]
    if names and not source.get_region_file():
        source._region_count = len(names)
    outputs = source.infer_format(files, participants.get_required_ids(), source.variable)
    outputs = replace(outputs, file_format=_NamedRegionsFormat(outputs.file_format, names))
    return replace(source.create_cohort(participants, outputs, None), origin=origin)


def _index_by_subject(scans: Any, id_map: Mapping[str, str], table_index: pd.Index | None) -> dict[str, Any]:
    """Return ``scans`` by subject, matched by ID or else in table order. ``id_map`` maps normalised IDs to subjects."""
    if isinstance(scans, pd.DataFrame | pd.Series) and not _is_id_index(scans.index, id_map, table_index):
        scans = scans.to_numpy()
    if isinstance(scans, Mapping | pd.DataFrame | pd.Series):
        pairs = list(scans.items() if isinstance(scans, Mapping) else zip(scans.index, scans.to_numpy(), strict=True))
        items = {id_map.get(normalise_id(str(name)), str(name)): scan for name, scan in pairs}
        if not items:
            raise InputError("Cohort.from_arrays(scans=...) is empty; expected one scan per ID.")
        if len(items) < len(pairs):
            raise InputError(
                f"Cohort.from_arrays(scans=...) repeats {len(pairs) - len(items):,} IDs. Keep one of each."
            )
        return items
    if isinstance(scans, str) or not isinstance(scans, Iterable) or len(scans := list(scans)) != len(id_map):
        received = f"{len(scans):,} scans" if isinstance(scans, list) else f"type {type(scans).__name__}"
        raise InputError(
            f"Cohort.from_arrays: scans must have one scan for each of the table's {len(id_map):,} rows, or be a "
            f"dict by ID; got {received}."
        )
    return dict(zip(id_map.values(), scans, strict=True))


def _is_id_index(index: pd.Index, id_map: Mapping[str, str], table_index: pd.Index | None) -> bool:
    """Return whether the scans' ``index`` holds IDs. If not, it means table order. InputError if ambiguous."""
    if table_index is not None and index.equals(table_index) and index.name == table_index.name:
        return False
    if index.name is not None or index.dtype.kind not in "iu":
        if any(normalise_id(str(name)) in id_map for name in index):
            return True
    elif index.equals(pd.RangeIndex(len(index))) and (table_index is None or not index.isin(table_index).all()):
        return False
    raise InputError(
        f"Cohort.from_arrays: the index of scans, {index[:3].tolist()}..., is neither the table's index nor "
        "recognisable as its IDs. Name the index if it holds IDs, or pass scans.to_numpy() in table order."
    )


def _clean_rows(rows: Mapping[str, np.ndarray], source: TableCohort, feature_names: Sequence[str]) -> np.ndarray:
    locations = [f"Subject {subject}" for subject in rows]
    return clean_features(stack_rows(rows.values()), feature_names, locations, source.missing, source.extremes)


def _create_tabular_cohort(
    participants: Participants, rows: Mapping[str, Any], source: TableCohort, feature_names: Sequence[str]
) -> Cohort:
    files = [ScanFile(MemorySource(subject, row), subject) for subject, row in rows.items()]
    inclusion, sessions = join_files(NAME, participants, files)
    used_rows = np.flatnonzero(inclusion["used"])
    rows = {runs[0].subject: rows[runs[0].subject] for runs in sessions}
    values = _clean_rows(rows, source, feature_names)
    if (infinite_mask := np.isinf(values).any(axis=1)).any():
        raise InputError(f"Subject {list(rows)[infinite_mask.argmax()]} has an infinite feature. Replace it with NaN.")
    subjects = create_subjects(NAME, participants.ids).assign(**participants.metadata)
    subjects = subjects.iloc[used_rows].assign(volumes=np.nan, dead_regions=0.0)
    cohort = create_cohort(participants, subjects, Input(values), inclusion.assign(site=subjects["site"]))
    note = f"{values.shape[1]:,} values are read as tabular features, and not as a matrix's triangle."
    return mark_duplicates(cohort.add_notes(note, *participants.notes), find_duplicates(values, "plain"))


def from_scans(
    scans: Any,
    region_names: Sequence[str] | None = None,
    expected_regions: int | Sized | None = None,
    variable: str | None = None,
    trained: FormatSettings = DEFAULT_FORMAT_SETTINGS,
    **format_settings: Any,
) -> Cohort:
    """Return a cohort without targets that has one subject per scan, in order. An unusable scan raises InputError.

    Args:
        scans: a series or matrix as a path, an array or a DataFrame; a list of them; or an array with the
            subjects first. An edge vector is a scan too, and one path may be a table of them.
        region_names: the name of each region, in the scans' order.
        expected_regions: the atlas's regions or their number, which determines the orientation of a series.
        variable, format_settings: the array to read in a .mat or .npz file, and keys such as ``orientation``.
        trained: the format settings of a model's training files, used where those of ``scans`` are ambiguous.
    """
    declared = FormatSettings(**format_settings)
    for key, allowed in (("layout", Layout), ("orientation", Orientation), ("triangle", Triangle)):
        value = (declared.triangle or "upper") if key == "triangle" else getattr(declared, key)
        if value not in get_args(allowed):
            raise InputError(f"Scan format {key}={value!r} is invalid; expected one of {', '.join(get_args(allowed))}.")
    names = None if region_names is None else tuple(map(str, region_names))
    regions = names or expected_regions
    region_count = len(regions) if isinstance(regions, Sized) else regions
    labelled_sources = _list_sources(scans, variable, region_count)
    if not labelled_sources:
        raise InputError("The list of scans is empty; expected a time series or connectivity matrix per subject.")
    ids, sources = map(list, zip(*labelled_sources, strict=True))
    file_format, notes = infer_scan_format(sources, variable, declared, trained, region_count)
    named_format = _NamedRegionsFormat(file_format, names)
    sessions = [[source] for source in sources]
    connectomes = read_connectomes(sessions, named_format)
    for name, error in zip(ids, connectomes.errors, strict=True):
        if error:
            raise UnusableScanError(name, error)
    aligned = ExpectedRegions(connectomes.labels, "the first scan", is_strict=False)
    series = defer_series(sessions, named_format, aligned, connectomes.measures, connectomes.views)
    scans = Input(
        connectomes.edges, create_regions(connectomes.labels), connectomes.weights, connectomes.views, series=series
    )
    volumes = connectomes.measures[:, MEASURES.index("volumes")]
    subjects = create_subjects(NAME, ids).assign(volumes=volumes, dead_regions=count_dead_regions(connectomes.edges))
    targets = np.empty((len(ids), 0))
    inclusion = create_inclusion_table(subjects)
    return Cohort(subjects, subjects[["subject"]], {SCANS: scans}, (), targets, inclusion, (*notes, *connectomes.notes))


def _list_sources(scans: Any, variable: str | None, region_count: int | None) -> list[tuple[str, ScanSource]]:
    is_single = isinstance(scans, str | PathLike) or getattr(scans, "ndim", 3) < 3
    sources: list[tuple[str, ScanSource]] = []
    for number, item in enumerate([scans] if is_single else scans, 1):
        if isinstance(item, str | PathLike):
            sources.append((str(item), FileSource(Path(item).expanduser())))
        else:
            sources.append((f"scan {number}", MemorySource(f"scan {number}", item)))
    if len(sources) != 1 or isinstance(sources[0][1], MemorySource):
        return sources
    path = sources[0][1].path
    if is_single and is_matlab(path):
        # A cell array, a struct array or CONN's group file lists several scans.
        array, as_block = read_content(path, variable)
        if array.dtype == object and array.size > 1:
            return [(str(part), part) for part in create_parts(path, array, as_block)]
    return label_parts(path, read_prediction_rows(path, region_count) or []) or sources


@dataclass(frozen=True)
class _NamedRegionsFormat:
    file_format: Format
    names: tuple[str, ...] | None

    def read(self, source: ScanSource) -> Scan:
        scan = self.file_format.read(source)
        if self.names is None:
            return scan
        if len(self.names) != scan.region_count:
            raise InputError(
                f"{source} has {scan.region_count} regions, but region_names has {len(self.names)}. Give one each."
            )
        return replace(scan, labels=self.names)
