"""The tasks of ``data.targets`` and ``data.auxiliary``: one for each column that a name or a glob pattern selects."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase

import numpy as np

from neuromtl.data.participants.records import Participants
from neuromtl.data.participants.table_keys import ID_NAMES, NDA_NAMES, find_columns
from neuromtl.data.participants.tables import Table, normalise_id, normalise_name, parse_cell
from neuromtl.data.participants.task_keys import TaskKeys, TaskRows, format_values
from neuromtl.errors import InputError
from neuromtl.tasks import Task, group_by_name

#: A column that a pattern matches needs this many values, and a classification task this many in each class.
MIN_VALUE_COUNT = 10
TOO_FEW_REASON = f"under {MIN_VALUE_COUNT} subjects, in all or in a class"
ID_SUFFIX = re.compile(r"(^|[\W_])(id|ID|Id)$|[a-z]I[Dd]$")
GROUPING_FIELDS = ("site", "group", "person")


def match_columns(entry: str, columns: Iterable[str]) -> list[str]:
    """Return the ``columns`` that the name or glob pattern ``entry`` selects, ignoring case."""
    return [
        column
        for column in columns
        if normalise_name(column) == normalise_name(entry) or fnmatchcase(column.casefold(), entry.casefold())
    ]


def has_too_few_subjects(task: Task, target: np.ndarray) -> bool:
    return min(map(np.count_nonzero, task.kind.get_required_groups(target).values())) < MIN_VALUE_COUNT


def create_no_match_error(key: str, entry: str, title: str, columns: Iterable[str]) -> InputError:
    return InputError(
        f"{entry!r} in data.{key} matches no column of {title}. Correct or remove it; the columns are: "
        f"{', '.join(columns)}."
    )


@dataclass(frozen=True)
class ColumnTaskReader:
    """Reads columns of ``table`` as tasks.

    Attributes:
        participants: gives the IDs, the grouping columns, and the original columns, which are those a pattern matches.
        table: the table with its standard columns, such as ``age``, and with excluded rows blank.
        allows_absent_columns: whether an entry may match no column.
    """

    participants: Participants
    table: Table
    allows_absent_columns: bool

    def read_tasks(
        self, entries_by_key: Mapping[str, Sequence[str]], existing: Sequence[Task]
    ) -> tuple[list[TaskRows], list[str]]:
        """Return the tasks of the keys ``targets`` and ``auxiliary``, except those in ``existing``, and notes.

        A column that cannot be a task raises InputError if an entry names it, and is skipped if a pattern matches it.
        """
        task_rows: list[TaskRows] = []
        skipped = defaultdict(list)
        for column, (key, is_named) in self._select_columns(entries_by_key, existing).items():
            if key == "auxiliary" and self.participants.predicting:
                continue
            reason = self._get_rejection_reason(column)
            if reason and is_named:
                raise InputError(
                    f"{column} in data.{key} cannot be a task ({reason}); expected a phenotype that varies between "
                    "subjects. Remove it."
                )
            if not reason:
                rows, reason = self._read_column(column, key, is_named)
                task_rows += rows
            if reason:
                skipped[reason].append(column)
        notes = _describe_tasks([rows.task for rows in task_rows])
        if skipped:
            reasons = "; ".join(f"{format_values(columns)} ({reason})" for reason, columns in skipped.items())
            notes.append(f"These columns match a pattern and are skipped: {reasons}. Name one to see the details.")
        return task_rows, notes

    def _select_columns(
        self, entries_by_key: Mapping[str, Sequence[str]], existing: Sequence[Task]
    ) -> dict[str, tuple[str, bool]]:
        """Return ``{column: (key, is_named)}``. A name takes precedence over a pattern, then the first key."""
        is_auxiliary = {
            self._get_identity(name): task.auxiliary for task in existing for name in (task.quantity, task.name)
        }
        selected: dict[str, tuple[str, str, bool]] = {}
        for key, entries in entries_by_key.items():
            for entry in entries:
                is_named = self.table.has_column(entry)
                available = self.participants.table.frame.columns
                columns = [self.table.resolve_column(entry)] if is_named else match_columns(entry, available)
                if not (columns or self.allows_absent_columns or self._get_identity(entry) in is_auxiliary):
                    raise create_no_match_error(key, entry, self.table.title, available)
                for column in columns:
                    identity = self._get_identity(column)
                    if identity in is_auxiliary:
                        if is_named and is_auxiliary[identity] != (key == "auxiliary"):
                            raise InputError(
                                f"{entry} in data.{key} is named as both a scored and an auxiliary task; expected "
                                "one of them. Remove one."
                            )
                    elif is_named:
                        is_auxiliary[identity] = key == "auxiliary"
                        selected[identity] = column, key, True
                    else:
                        selected.setdefault(identity, (column, key, False))
        return {column: (key, is_named) for column, key, is_named in selected.values()}

    def _get_identity(self, name: str) -> str:
        """Return a key that is equal for a standard name, such as ``age``, and the table's column for it."""
        return self.participants.columns.get(name, name).casefold()

    def _get_rejection_reason(self, column: str) -> str:
        """Return why ``column`` cannot be a task of any kind, or ``''``."""
        if self._get_identity(column) in map(self._get_identity, GROUPING_FIELDS):
            return "a site or group column"
        if self._is_id_column(column):
            return "IDs"
        codes = set(map(parse_cell, self.table.get_cells(column))) - {None}
        if len(codes) < 2 and not self.participants.predicting:
            return "constant" if codes else "no values"
        return ""

    def _is_id_column(self, column: str) -> bool:
        if ID_SUFFIX.search(column) or column in find_columns(self.table, (*ID_NAMES, *NDA_NAMES)):
            return True
        if column not in self.participants.table.frame:
            return False
        cells = list(map(normalise_id, self.participants.table.get_cells(column)))
        if cells == list(map(normalise_id, self.participants.ids)):
            return True
        # R and pandas write row numbers.
        row_numbers = (set(map(str, range(start, start + len(cells)))) for start in (0, 1))
        return len(cells) >= MIN_VALUE_COUNT and set(cells) in row_numbers

    def _read_column(self, column: str, key: str, is_named: bool) -> tuple[list[TaskRows], str]:
        """Return the task of ``column`` with its kind inferred and ``''``, or no task and the reason."""
        predicting = self.participants.predicting
        try:
            task_rows = TaskKeys(column=column, auxiliary=key == "auxiliary").read(self.table, predicting)
        except InputError as error:
            if is_named:
                remedy = "A task's kind and cases are set in data.tasks, or by data.target."
                raise InputError(f"{column} in data.{key} cannot be a task. {error} {remedy}") from None
            codes = [code for code in map(parse_cell, self.table.get_cells(column)) if code is not None]
            if len(codes) < MIN_VALUE_COUNT:
                return [], TOO_FEW_REASON
            if len(set(codes)) == 2:
                return [], "two values other than 0 and 1"
            if any(isinstance(code, str) for code in codes):
                return [], "text"
            return [], "outliers, or numbers that may be class codes"
        if not (is_named or predicting) and any(has_too_few_subjects(rows.task, rows.values) for rows in task_rows):
            return [], TOO_FEW_REASON
        return [replace(rows, notes=(), is_optional=not is_named) for rows in task_rows], ""


def _describe_tasks(tasks: Sequence[Task]) -> list[str]:
    """Return a note on the inferred kinds of the scored ``tasks``, and one on those of the auxiliary ``tasks``."""
    notes = []
    for auxiliary, title in ((False, "data.targets adds"), (True, "data.auxiliary adds, to train on and not score,")):
        names_by_kind = defaultdict(list)
        for task, columns in group_by_name(tasks):
            if task.auxiliary == auxiliary:
                kind = "binary, 1 is a case" if task.kind == "binary" else task.kind
                suffix = f" with {len(columns)} classes" if task.kind.is_multiclass else ""
                names_by_kind[kind].append(task.name + suffix)
        if names_by_kind:
            parts = (f"{format_values(names)} ({kind})" for kind, names in names_by_kind.items())
            notes.append(f"{title} {'; '.join(parts)}.")
    return notes
