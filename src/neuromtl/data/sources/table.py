"""A user's cohort: participants tables and a file for each scan."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, Self

from pydantic import Field, model_validator

from neuromtl.data.assembly.cohort_reader import read_cohort
from neuromtl.data.assembly.targets import ListedSource
from neuromtl.data.cohort import Cohort, Locations
from neuromtl.data.discovery.cohort_files import IdMaps, find_scans
from neuromtl.data.discovery.derivatives import ScanSelection
from neuromtl.data.discovery.scan_keys import ScanKeys, ensure_tuple
from neuromtl.data.discovery.wide_tables import remove_edge_columns
from neuromtl.data.participants.grouping import ID_PREFIX, is_none
from neuromtl.data.participants.joins import find_join_paths, read_join_tables
from neuromtl.data.participants.records import Participants
from neuromtl.data.participants.table_keys import TableKeys, create_cohort_names
from neuromtl.data.participants.tables import Table, get_natural_key
from neuromtl.data.participants.value_labels import apply_value_labels
from neuromtl.data.participants.visits import check_sessions, check_stack_order
from neuromtl.data.readers import conn
from neuromtl.data.readers.scan_sources import MemorySource
from neuromtl.data.regions.atlas import Regions
from neuromtl.data.regions.atlas_files import create_regions
from neuromtl.data.sources.inputs import MultiInputSource
from neuromtl.data.tabular_features import TabularKeys
from neuromtl.errors import InputError

# The keys that a new cohort inherits from a model's training run: column names and reading options.
COLUMN_KEYS = ("id", "site", "cohort", "group", "person", "age", "sex", "motion", "split_by", "target", "file_column")
TABLE_READING_KEYS = ("sheet", "male", "covariates", "missing", "extremes")
SCAN_READING_KEYS = ("variable", "confounds", "combine_sessions", "censor_motion", "keep_columns", "symmetrize")
# Labels in the names of a pipeline's outputs, which would match none of another cohort's loose files.
LABEL_KEYS = ("pipeline", "task", "acq", "space", "reg", "entities")
# The keys that take a list, with a value for each cohort.
COHORT_KEYS = tuple(
    key for key in ScanKeys.model_fields if key not in ("files", "atlas", "ignore_entities", "keep_columns")
)


class TableCohort(ListedSource, MultiInputSource, TableKeys, ScanKeys):
    """Config of ``data=table``: each file that the glob ``files`` matches joins the ``table`` row with its ID.

    Several tables are several cohorts. With as many patterns as tables, each table takes its pattern's files.
    """

    name: ClassVar[str] = "table"
    scan_keys: ClassVar[tuple[str, ...]] = tuple(ScanKeys.model_fields)
    requires_paths: ClassVar[bool] = True

    table: str | tuple[str, ...]

    by_cohort: dict[str, tuple[Any, ...]] = Field(default={}, exclude=True)  # The COHORT_KEYS given as lists.

    @model_validator(mode="before")
    @classmethod
    def _extract_cohort_lists(cls, keys: dict[str, Any]) -> dict[str, Any]:
        if keys.get("inputs") and not keys.get("files"):
            keys = {**keys, "files": ()}
        lists = {key: keys[key] for key in COHORT_KEYS if isinstance(keys.get(key), list | tuple)}
        return {key: value for key, value in keys.items() if key not in lists} | {"by_cohort": lists}

    def describe(self) -> dict[str, Any]:
        return super().describe() | {key: list(values) for key, values in self.by_cohort.items()}

    @model_validator(mode="after")
    def _check_required_paths(self) -> Self:
        if self.requires_paths and not (self.table and (self.files or self.inputs)):
            raise ValueError(
                "data.table (the participants table) and data.files (a scan file glob) each need a value; "
                f"{'data.files' if self.table else 'data.table'} is empty."
            )
        return self

    def inherit_training_keys(self, training_keys: Mapping[str, Any], region_count: int | None = None) -> Self:
        items = iter(training_keys.get("inputs") or ())
        sources: list[Self | TabularKeys] = []
        for source in self.list_input_sources():
            item = {key: value for key, value in next(items, {}).items() if key in self.scan_keys}
            if not isinstance(source, TabularKeys):
                old = {**training_keys, **item, "inputs": None, "files": source.files}
                source = (
                    source._inherit_training_keys(old)
                    if training_keys.get("name") == self.name
                    else source.model_copy()
                )
                source._region_count = None if sources else region_count
                if not self.inputs:
                    return source
            sources.append(source)
        result = self.model_copy()
        result._input_sources = sources
        return result

    def _inherit_training_keys(self, trained: Mapping[str, Any]) -> Self:
        # A model whose keys lack keep_columns was trained on every column.
        keys = {"keep_columns": "*"} | {key: value for key, value in trained.items() if key != "name"}
        training = self.parse(keys, "data")
        tables = [*self._read_phenotype_tables(self.sheet or training.sheet), *read_join_tables(self.join or ())]
        table = Table.stack(list(map(apply_value_labels, tables)))
        columns = {key: value for key in COLUMN_KEYS if (value := getattr(training, key))}
        inherited = {key: name for key, name in columns.items() if table.has_column(name) or is_none(name)}
        inherited |= {key: name for key, name in columns.items() if name == ID_PREFIX}
        inherited |= {key: getattr(training, key) for key in TABLE_READING_KEYS + SCAN_READING_KEYS}
        has_directories = all(Path(pattern).expanduser().is_dir() for pattern in ensure_tuple(self.files))
        if has_directories:
            inherited |= {key: getattr(training, key) for key in LABEL_KEYS}
        region_file = training.get_region_file()
        if region_file.is_file() if region_file else has_directories:
            inherited["atlas"] = training.atlas
        has_same_target = (self.target or inherited.get("target", "")).casefold() == (training.target or "").casefold()
        if not (self.target or self.tasks or self.targets):
            inherited |= {"targets": training.targets, "auxiliary": training.auxiliary}
        if self.tasks:
            inherited |= {"target": None, "split_by": None}
        elif training.tasks and not self.target:
            inherited["tasks"] = tuple(task.adapt_to_table(table) for task in training.tasks)
        elif training.target and has_same_target and not (self.positive or self.kind):
            inherited |= {"positive": training.positive, "kind": training.kind}
        fields = type(self).model_fields
        update = {key: value for key, value in inherited.items() if getattr(self, key) == fields[key].default}
        result = self.model_copy(update=update)
        result._training_settings = training.get_format_settings()
        return result

    def load_input(self, locations: Locations, predicting: bool) -> Cohort:
        participants, id_maps = self.load_participants(self._read_phenotype_tables(self.sheet), predicting)
        keys, cohort_by_id = self._split_keys(participants, id_maps)
        check_stack_order(participants, [scan_keys.stack_ids for scan_keys in keys.values()])
        tables = [*self._get_table_paths(), *find_join_paths(self.join or ())]
        file_column = None if is_none(self.file_column) else self.file_column
        scans = find_scans(keys, cohort_by_id, id_maps, tables, participants, file_column)
        check_sessions(participants, scans.files, scans.notes)
        return self.create_cohort(participants, scans, locations.cache_dir)

    def load_participants(
        self, tables: Sequence[Path | Table], predicting: bool = False
    ) -> tuple[Participants, IdMaps]:
        if not (self.target or self.targets or self.tasks or predicting):
            raise InputError(
                "No target is set: set data.target to the column to predict, or list data.targets or data.tasks."
            )
        target_columns = [task.column or "" for task in self.tasks or ()] or [self.target or ""]
        target_columns += self.targets or ()
        participants, id_maps = self.read_participants(tables, target_columns)
        return self.create_tasks(participants, predicting, False, self.tasks or ()), id_maps

    def create_cohort(self, participants: Participants, scans: ScanSelection, cache_dir: Path | None) -> Cohort:
        subjects = participants.exclude_subjects(scans.exclusion_reasons).get_required_ids()
        describe = partial(self._create_regions, scans=scans, required_ids=subjects)
        cohort = read_cohort(self.name, self, participants, scans, describe, cache_dir)
        for task in () if self.split_by else participants.targets:
            if not (task in cohort.tasks or task.auxiliary or task.name in participants.optional_tasks):
                raise InputError(
                    f"No subject of task {task.name} has a usable scan. Remove it from data.tasks or data.targets."
                )
        return replace(cohort, origin=self.describe())

    def _create_regions(self, labels: Sequence[str], scans: ScanSelection, required_ids: Collection[str]) -> Regions:
        regions = create_regions(labels, self.get_region_file(), scans.atlas)
        first = next((file for file in scans.files if file.subject in required_ids and not file.exclusion_reason), None)
        if first is None or isinstance(first.source, MemorySource):
            return regions
        if regions.centres is None and not labels[0].isdecimal():
            return replace(regions, centres=conn.read_coordinates(first.path, labels))
        return regions

    def _split_keys(self, participants: Participants, id_maps: IdMaps) -> tuple[dict[str, ScanKeys], dict[str, str]]:
        """Return the file settings by cohort name, with list-valued keys split, and the cohort name by subject ID."""
        names = create_cohort_names(self._get_table_paths())
        cohort_by_id = {subject: name for name, ids in zip(names, id_maps, strict=True) for subject in ids.values()}
        if len(names) == 1 and self.cohort and (self.by_cohort or len(ensure_tuple(self.files)) > 1):
            cohort_by_id = dict(zip(participants.ids, map(str, participants.metadata["cohort"]), strict=True))
            names = sorted(set(cohort_by_id.values()), key=get_natural_key)
        cohorts = ", ".join(names)
        for key, values in self.by_cohort.items():
            if len(values) != len(names):
                raise InputError(
                    f"data.{key} has {len(values)} items; expected one value, or one for each of: {cohorts}."
                )
        base_keys = self.model_dump(include=set(ScanKeys.model_fields))
        keys = {
            name: ScanKeys.parse(base_keys | {key: values[index] for key, values in self.by_cohort.items()}, "data")
            for index, name in enumerate(names)
        }
        for scan_keys in keys.values():
            scan_keys._training_settings = self._training_settings
            scan_keys._region_count = self._region_count
        return keys, cohort_by_id

    def _read_phenotype_tables(self, sheet: str | tuple[str, ...] | None) -> list[Table]:
        """Return the participants tables, without the edge columns of one that is also in ``files``."""
        scan_paths = {Path(pattern).expanduser().absolute() for pattern in ensure_tuple(self.files)}
        tables = [(path, Table.read(path, sheet=sheet)) for path in self._get_table_paths()]
        return [remove_edge_columns(table) if path.absolute() in scan_paths else table for path, table in tables]

    def _get_table_paths(self) -> list[Path]:
        return [Path(table).expanduser() for table in ensure_tuple(self.table)]
