"""Reading a user's participants tables, whose columns are named by config keys or found by conventional names."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path

import numpy as np

from neuromtl.components import Settings
from neuromtl.configs import read_default
from neuromtl.data.participants.grouping import GroupingReader, is_none
from neuromtl.data.participants.joins import describe_join, join_table, read_join_tables
from neuromtl.data.participants.measurements import read_measurement
from neuromtl.data.participants.person_ids import VISIT_LABEL
from neuromtl.data.participants.query import UNSELECTED_REASON, select_query_rows
from neuromtl.data.participants.records import Participants, ScanReference
from neuromtl.data.participants.sessions import create_session_ids, find_session_column, normalise_session
from neuromtl.data.participants.sex import format_metadata, read_sex
from neuromtl.data.participants.tables import Table, get_natural_key, normalise_id, normalise_name
from neuromtl.data.participants.task_keys import Cells, Numbers
from neuromtl.data.participants.value_labels import apply_value_labels
from neuromtl.data.participants.visits import DUPLICATE_ID_REMEDY, select_visit_rows
from neuromtl.data.readers.sheets import NDA_KEY
from neuromtl.errors import InputError

# Compared without case, spaces or punctuation.
ID_NAMES = ("participant_id", "subject_id", "sub_id", "subj_id", "participant", "subject", "subj", "sub", "id")
# NDA's, for a table with none of ID_NAMES.
NDA_NAMES = (NDA_KEY, "src_subject_id")
AGE_YEARS_NAMES = ("age", "age_years", "age (years)", "age_at_scan", "age_in_years", "age_yrs")
AGE_MONTHS_NAMES = ("interview_age", "age_months", "age (months)", "age_in_months", "age_mo", "age_mos")
COVARIATE_NAMES = {
    "age": AGE_YEARS_NAMES + AGE_MONTHS_NAMES,
    "sex": ("sex", "gender", "sex_at_birth", "biological_sex", "ptgender", "demo_sex_v2", "31-0.0", "p31"),
    "motion": ("mean_fd", "fd_mean", "func_mean_fd", "mean_framewise_displacement", "motion"),
}
#: With ``data.one_cohort``, each row's table is named in the first of these columns that no table has.
TABLE_COLUMNS = ("table", "source_table")


@dataclass
class Covariates:
    metadata: dict[str, np.ndarray] = field(default_factory=dict)
    columns: dict[str, str] = field(default_factory=dict)  # The table column of each metadata field.
    approximate_fields: set[str] = field(default_factory=set)  # The fields that were parsed from text.
    notes: list[str] = field(default_factory=list)


class TableKeys(Settings):
    """The config keys that name a table's columns. An unset column is inferred by name; ``none`` disables that.

    Attributes:
        sheet: the one to read, of a spreadsheet that has several, or a list to read as one table.
        join: paths or patterns of tables with more columns for the same subjects.
        file_column: the column that names each row's scan files.
        group: rows that share its value, as a family's or one person's do, stay in one fold.
        person: the column that names each row's person, or ``id_prefix`` for the ID without its suffix.
        male: the value of the sex column that means male, where it holds codes other than M and F.
        missing: missing-value codes, in addition to the built-in ones.
        one_cohort: several tables are parts of one cohort, so that an ID names the same person in each.
    """

    sheet: str | tuple[str, ...] | None = None
    join: Cells = None
    id: str | None = None
    file_column: str | None = None
    site: str | None = None
    cohort: str | None = None
    group: str | None = None
    person: str | None = None
    age: str | None = None
    sex: str | None = None
    male: str | None = None
    motion: str | None = None
    missing: Cells = None
    extremes: Numbers = None
    one_cohort: bool = read_default("data/table", "one_cohort")
    query: str | None = None

    def read_participants(
        self, paths: Sequence[Path | Table], target_columns: Sequence[str] = ()
    ) -> tuple[Participants, list[dict[str, str]]]:
        """Return the rows of all tables, without targets, and one ``{normalised ID: subject ID}`` map per table.

        Rows are sorted by table and ID; maps keep file order. Subject IDs get a cohort prefix if tables share an ID.
        If ``target_columns`` is only the site column, no site is inferred from it.
        """
        sources, id_columns = self._read_tables(paths)
        names = create_cohort_names([Path(table.title) for table in sources])
        tables: tuple[Table, ...]
        tables, ids, references = zip(*map(self._identify_rows, sources, id_columns), strict=True)
        keys = [[normalise_id(subject) for subject in part] for part in ids]
        # Two cohorts may use one ID for different people.
        subject_ids = [[reference.subject_id for reference in part] for part in references]
        has_id_collision = has_shared_ids(keys) or has_shared_ids(subject_ids)
        id_maps = [
            {key: f"{name}:{subject}" if has_id_collision else subject for key, subject in zip(*pair, strict=True)}
            for name, *pair in zip(names, keys, ids, strict=True)
        ]
        orders = [sorted(range(len(part)), key=list(map(get_natural_key, part)).__getitem__) for part in keys]
        subjects = [id_map[key] for id_map in id_maps for key in sorted(id_map, key=get_natural_key)]
        tables = tuple(table.take(order) for table, order in zip(tables, orders, strict=True))
        table = Table.stack(tables) if len(tables) > 1 else tables[0]
        table = replace(table, extremes=self.extremes or ())

        offsets = np.cumsum([0, *map(len, ids)])
        row_indices = np.concatenate([offset + np.array(order) for offset, order in zip(offsets, orders, strict=False)])
        metadata: dict[str, Sequence[str] | np.ndarray] = {"row": row_indices}
        table_names = np.repeat(names, list(map(len, ids))).tolist()
        columns = {}
        if self.cohort:
            metadata["site"] = metadata["cohort"] = table.parse_labels(self.cohort)
            columns["site"] = table.resolve_column(self.cohort)
        elif len(tables) > 1 and not self.one_cohort:
            metadata["site"] = metadata["cohort"] = table_names
            if not table.has_column("cohort"):
                table = replace(table, frame=table.frame.assign(cohort=metadata["cohort"]))
        selected_mask = select_query_rows(table, self.query)
        raw_ids = [cell for part, column in zip(tables, id_columns, strict=True) for cell in part.get_cells(column)]
        scopes = [""] * len(subjects) if self.one_cohort else table_names
        reader = GroupingReader(table, raw_ids, scopes, np.flatnonzero(selected_mask).tolist())
        covariates = self._read_covariates(table.mask_rows(selected_mask), reader.ids, reader.scopes)
        metadata |= covariates.metadata
        metadata |= self._read_grouping(reader, metadata, subjects, id_columns, target_columns)
        excluded = dict.fromkeys(np.flatnonzero(~selected_mask).tolist(), UNSELECTED_REASON)
        notes = (*table.notes, *reader.notes, *covariates.notes)
        columns |= reader.columns | covariates.columns
        participants = Participants(table, subjects, {}, metadata, excluded, notes, columns=columns)
        by_id = dict(zip(chain(*(id_map.values() for id_map in id_maps)), chain(*references), strict=True))
        approximate = frozenset(covariates.approximate_fields)
        return replace(participants, approximate_fields=approximate, references=by_id), id_maps

    def _read_tables(self, paths: Sequence[Path | Table]) -> tuple[list[Table], list[str]]:
        """Return the tables with the columns that ``join`` and ``one_cohort`` add, and each one's ID column."""
        tables = [path if isinstance(path, Table) else Table.read(path, sheet=self.sheet) for path in paths]
        id_columns = [table.resolve_column(self.id or infer_id_column(table)) for table in tables]
        tables = list(map(self._decode_cells, tables, id_columns))
        for other in read_join_tables(self.join or ()):
            tables = self._join_columns(tables, id_columns, other)
        if self.one_cohort and len(tables) > 1:
            tables = _add_table_column(tables)
        return tables, id_columns

    def _read_grouping(
        self,
        reader: GroupingReader,
        metadata: Mapping[str, Sequence[str] | np.ndarray],
        subjects: Sequence[str],
        id_columns: Sequence[str],
        target_columns: Sequence[str],
    ) -> dict[str, list[str]]:
        grouping = {}
        attributes = [text.tolist() for name, text in format_metadata(metadata).items() if name in ("sex", "sex_code")]
        if sites := reader.read_sites(self.site, target_columns):
            fallbacks = metadata.get("cohort", ["unknown"] * len(sites))
            grouping["site"] = [site or fallback for site, fallback in zip(sites, fallbacks, strict=True)]
            attributes.append(sites)
        persons = reader.read_persons(self.person, self.group, id_columns, attributes)
        families = reader.read_families(self.group, persons[0])
        grouping["person"] = persons[0]
        grouping["group"] = reader.create_groups(subjects, persons, families)
        if families:
            grouping["family"] = list(map(normalise_id, families[0]))
        if not self.person and "person" not in reader.columns:
            reader.check_ambiguous_ids(grouping["group"])
        return grouping

    def _decode_cells(self, table: Table, id_name: str) -> Table:
        missing = self.missing or ()
        return apply_value_labels(table.mask_values(missing, keep=[id_name]), missing, keep=[id_name])

    def _join_columns(self, tables: Sequence[Table], id_columns: Sequence[str], other: Table) -> list[Table]:
        if not (any(map(other.has_column, id_columns)) or find_columns(other, (*ID_NAMES, *NDA_NAMES))):
            raise InputError(f"{other.title} in data.join has no ID column. Name it {id_columns[0]}, as in data.table.")
        other_id = other.resolve_column(next(filter(other.has_column, id_columns), None) or infer_id_column(other))
        other = self._decode_cells(other, other_id)
        results = [
            join_table(table, other_id if table.has_column(other_id) else id_name, other, other_id)
            for table, id_name in zip(tables, id_columns, strict=True)
        ]
        matched_rows = [rows for _, rows in results]
        if not self.one_cohort and has_shared_ids(matched_rows):
            raise InputError(
                f"Rows of {other.title} in data.join match an ID in several tables of data.table. Set "
                "data.one_cohort=true if an ID names the same person in each, or give the cohorts different IDs."
            )
        note = describe_join(other, other_id, set().union(*matched_rows))
        first, *rest = (table for table, _ in results)
        return [replace(first, notes=(*first.notes, *other.notes, note)), *rest]

    def _identify_rows(self, table: Table, id_name: str) -> tuple[Table, list[str], list[ScanReference]]:
        """Return ``table`` with the visits that ``query`` selects, each row's unique ID, and its scan reference."""
        session_column = find_session_column(table)
        table_sessions = frozenset(table.get_cells(session_column) if session_column else ())
        visit_table = select_visit_rows(table, id_name, self.query)
        visit_ids = list(map(normalise_id, visit_table.get_cells(id_name)))
        if session_column and len(set(visit_ids)) < len(visit_ids):
            if len(set(zip(table.get_cells(id_name), table.get_cells(session_column), strict=True))) < len(table.frame):
                # The query must also choose among the rows of one session.
                table = visit_table
            ids = create_session_ids(table, id_name, session_column, DUPLICATE_ID_REMEDY)
        else:
            table = visit_table
            ids = table.parse_ids(id_name, DUPLICATE_ID_REMEDY)
            # An ID that states its visit already selects the files.
            if any(map(VISIT_LABEL.search, visit_ids)):
                session_column = None
                table_sessions = frozenset()
        blank = [""] * len(ids)
        sessions = map(normalise_session, table.get_cells(session_column)) if session_column else blank
        files = table.get_cells(self.file_column) if self.file_column and not is_none(self.file_column) else blank
        references = [
            ScanReference(normalise_id(subject), session, table_sessions, cell, Path(table.title).parent)
            for subject, session, cell in zip(table.get_cells(id_name), sessions, files, strict=True)
        ]
        return table, ids, references

    def _read_covariates(self, table: Table, ids: Sequence[str], scopes: Sequence[str]) -> Covariates:
        result = Covariates()
        for key, names in COVARIATE_NAMES.items():
            declared = getattr(self, key)
            column = declared or next(iter(find_columns(table, names)), None)
            if not column or is_none(declared):
                continue
            warning = ""
            # An invalid inferred column must not stop a study that does not need it.
            try:
                if key == "sex":
                    sex_metadata, sex_notes = read_sex(table, column, self.male, ids, scopes)
                    result.metadata |= sex_metadata
                    result.notes += sex_notes
                else:
                    measurement = read_measurement(table, key, column, strict=bool(declared))
                    result.metadata[key] = measurement.values
                    warning = measurement.warning
                    result.notes += measurement.notes
                    if measurement.has_text:
                        result.approximate_fields.add(key)
            except InputError as error:
                if declared:
                    raise
                result.notes.append(f"The subjects' {key} counts as unknown. {error}")
                continue
            result.columns[key] = table.resolve_column(column)
            if warning and declared:
                raise InputError(warning)
            if warning:
                result.notes.append(f"An implausible {key} counts as unknown. {warning}")
        if inferred := [f"data.{key}={name}" for key, name in result.columns.items() if not getattr(self, key)]:
            result.notes.insert(0, f"Inferred from the column names: {', '.join(inferred)}.")
        if "sex_code" in result.metadata:
            result.notes.append(
                f"Sex is a covariate, but which code of {result.columns['sex']} is male is unknown. Set data.male to "
                "count males, and for a saved model to use sex in another table."
            )
        elif "sex" in result.columns and self.male is not None:
            result.notes.append(f"Codes in {result.columns['sex']} are read with data.male={self.male}.")
        return result


def has_shared_ids(id_lists: Sequence[Collection[str | int]]) -> bool:
    return len(set(chain(*id_lists))) < sum(len(set(ids)) for ids in id_lists)


def _add_table_column(tables: Sequence[Table]) -> list[Table]:
    column = next((name for name in TABLE_COLUMNS if not any(table.has_column(name) for table in tables)), None)
    if column is None:
        return list(tables)
    names = create_cohort_names([Path(table.title) for table in tables])
    first, *rest = (
        replace(table, frame=table.frame.assign(**{column: name})) for table, name in zip(tables, names, strict=True)
    )
    note = f"The column {column} names each row's table: {', '.join(names)}."
    return [replace(first, notes=(*first.notes, note)), *rest]


def create_cohort_names(paths: Sequence[Path]) -> list[str]:
    """Return a distinct name for each path: its stem, else an ancestor directory's name, else a numbered stem."""
    # A saved model stores the names, so they are never full paths.
    directories = zip(*(reversed(path.absolute().parent.parts) for path in paths), strict=False)
    options = ([path.stem for path in paths], *map(list, directories))
    numbered = [f"{path.stem} {number}" for number, path in enumerate(paths, 1)]
    return next((names for names in options if len(set(names)) == len(names)), numbered)


def find_columns(table: Table, names: Sequence[str]) -> list[str]:
    """Return the columns of ``table`` that match one of ``names``, in the order of ``names``."""
    return [
        column for name in names for column in table.frame.columns if normalise_name(column) == normalise_name(name)
    ]


def infer_id_column(table: Table, key: str = "data.id") -> str:
    columns = find_columns(table, ID_NAMES) or find_columns(table, NDA_NAMES)[:1]
    # BIDS reserves the first name for the ID.
    if len(columns) == 1 or find_columns(table, ID_NAMES[:1]):
        return columns[0]
    raise InputError(
        f"Cannot infer which column of {table.title} holds the subjects' IDs. Set {key} to one of: "
        f"{', '.join(columns or table.frame.columns)}."
    )
