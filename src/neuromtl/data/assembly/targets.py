"""Creation of tasks from a table: the keys ``target``, ``targets``, ``auxiliary``, ``split_by`` and ``tasks``."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Self

import numpy as np
from pydantic import PrivateAttr, model_validator

from neuromtl.data.cohort import Cohort, Source
from neuromtl.data.covariates import add_covariates
from neuromtl.data.participants.change import read_change
from neuromtl.data.participants.column_tasks import ColumnTaskReader
from neuromtl.data.participants.query import UNSELECTED_REASON, select_query_rows
from neuromtl.data.participants.records import Participants
from neuromtl.data.participants.sex import format_metadata
from neuromtl.data.participants.tables import Table, get_natural_key, map_canonical_spellings, normalise_name
from neuromtl.data.participants.task_keys import Cells, Numbers, TaskKeys, TaskKind, TaskRows, format_values
from neuromtl.errors import InputError
from neuromtl.tasks import Task


class TargetedSource(Source):
    """A data source whose tasks can be chosen from the columns of its participants table.

    Attributes:
        target: the column to predict, instead of the source's default diagnoses.
        positive: the target's values that denote a case. Every other non-missing value is a control.
        kind: the kind of the task, if it cannot be inferred from the values of ``target``.
        targets: names or glob patterns of more columns to predict, each a task whose kind is inferred.
        auxiliary: likewise, for tasks that are trained on and not scored. It may name the source's default task.
        split_by: a column whose values each become a task. Auxiliary tasks are not split.
        covariates: more columns to use as covariates, as ``NAME``, ``NAME:numeric`` or ``NAME:categorical``.
        missing: missing-value codes in addition to the default ones.
        extremes: valid values that are exempt from the outlier check.
    """

    target: str | None = None
    positive: Cells = None
    kind: TaskKind | None = None
    targets: Cells = None
    auxiliary: Cells = None
    split_by: str | None = None
    covariates: Cells = None
    missing: Cells = None
    extremes: Numbers = None

    # Whether ``targets`` and ``auxiliary`` may name the columns of another table.
    _allows_absent_columns: bool = PrivateAttr(False)

    @model_validator(mode="after")
    def _validate_target_keys(self) -> Self:
        if self.positive and not self.target:
            raise ValueError("data.positive needs data.target, the column that holds those values.")
        if self.kind and not self.target:
            raise ValueError("data.kind needs data.target. In data.tasks, each task has its own kind.")
        if self.positive and self.kind not in (None, "binary"):
            raise ValueError(f"data.positive makes the task binary, but data.kind={self.kind}. Remove one.")
        return self

    def add_covariates(self, cohort: Cohort, predicting: bool = False) -> Cohort:
        """Return ``cohort`` with the columns ``covariates`` of its table parsed into its ``subjects``."""
        cohort = replace(cohort, missing_codes=self.missing or (), extremes=self.extremes or ())
        return add_covariates(cohort, self.covariates or (), "data.covariates", predicting)

    def create_tasks(
        self,
        participants: Participants,
        predicting: bool = False,
        standard_names: bool = True,
        tasks: Sequence[TaskKeys] = (),
    ) -> Participants:
        """Return ``participants`` with the tasks of ``target`` (or else ``tasks``) and the other keys, scored first.

        ``predicting`` accepts missing targets, a single class and rows that are in no task, and omits auxiliary tasks.
        ``standard_names`` lets keys refer to ``age``, ``sex``, ``motion`` and ``site``, regardless of the table's
        column names and coding.
        """
        participants = replace(participants, predicting=predicting)
        if not (self.target or self.targets or self.auxiliary or self.split_by or tasks):
            return participants
        table = replace(participants.table.mask_values(self.missing or ()), extremes=self.extremes or ())
        exact_metadata = {
            name: values
            for name, values in participants.metadata.items()
            if name not in participants.approximate_fields
        }
        frame = table.frame.assign(**format_metadata(exact_metadata)) if standard_names else table.frame
        # Excluded rows may hold invalid values, and must not affect a task's kind.
        included_mask = ~np.isin(np.arange(len(frame)), list(participants.excluded))
        table = replace(table, frame=frame).mask_rows(included_mask)

        if self.target:
            shorthand_keys = TaskKeys(column=self.target, kind=self.kind, cases=self.positive)
            task_rows = shorthand_keys.read(table, predicting, shorthand=True)
        elif tasks:
            required_keys = [keys for keys in tasks if not (predicting and keys.auxiliary)]
            task_rows = []
            for keys in required_keys:
                task_rows += [read_change(keys, table, participants)] if keys.change else keys.read(table, predicting)
        else:
            names = set(map(normalise_name, self.auxiliary or ()))
            task_rows = [
                TaskRows(
                    replace(task, auxiliary=bool(names & set(map(normalise_name, (task.name, task.quantity))))), values
                )
                for task, values in participants.targets.items()
            ]
        notes = (*participants.notes, *(note for rows in task_rows for note in rows.notes))
        if auxiliary_names := {rows.task.name for rows in task_rows if rows.task.auxiliary and not predicting}:
            notes += (f"These tasks are auxiliary, so trained on and not scored: {format_values(auxiliary_names)}.",)
        unprefixed_tasks = [rows.task for rows in task_rows if self.target]
        reader = ColumnTaskReader(participants, table, predicting or self._allows_absent_columns)
        entries = {"targets": self.targets or (), "auxiliary": self.auxiliary or ()}
        column_rows, column_notes = reader.read_tasks(entries, [rows.task for rows in task_rows])
        notes += tuple(column_notes)
        task_rows += column_rows
        auxiliary_rows = [rows for rows in task_rows if rows.task.auxiliary and not predicting]
        task_rows = [rows for rows in task_rows if not rows.task.auxiliary]
        if not (task_rows or predicting or self._allows_absent_columns):
            raise InputError(
                " ".join(
                    ["No task is scored; expected at least one in data.target, data.targets or data.tasks.", *notes]
                )
            )
        excluded = participants.excluded
        if self.split_by:
            groups = _get_group_masks(table, self.split_by)
            if not predicting and not groups:
                raise InputError(
                    f"{table.title}: data.split_by={self.split_by} is missing in every included row. Unset it."
                )
            if not predicting:
                ungrouped = np.flatnonzero(~np.any(list(groups.values()), axis=0)).tolist()
                excluded = {**dict.fromkeys(ungrouped, f"no known {self.split_by}"), **excluded}
            # A diagnosis keeps its name, or two cohorts' different diagnoses would join as one task.
            task_rows = [
                rows.restrict_rows(
                    eligible, f"{rows.task.name}_{name}" if task_rows and rows.task not in unprefixed_tasks else name
                )
                for rows in task_rows or [TaskRows(Task("", "continuous"), np.full(len(frame), np.nan))]
                for name, eligible in groups.items()
            ]
        task_rows += auxiliary_rows
        targets = {rows.task: rows.values for rows in task_rows}
        eligible_masks = {rows.task: rows.eligible for rows in task_rows if rows.eligible is not None}
        optional_tasks = frozenset(rows.task.name for rows in task_rows if rows.is_optional)
        return replace(
            participants,
            targets=targets,
            eligible=eligible_masks,
            excluded=excluded,
            notes=notes,
            optional_tasks=optional_tasks,
        )


class ListedSource(TargetedSource):
    """A source that also accepts an explicit list of ``tasks``, and a row ``query``."""

    tasks: tuple[TaskKeys, ...] | None = None
    query: str | None = None

    @model_validator(mode="after")
    def _validate_task_keys(self) -> Self:
        if self.tasks and self.target:
            raise ValueError("set either data.target or data.tasks, not both. In data.tasks, each task has a column.")
        for title, count in Counter(task.title for task in self.tasks or ()).items():
            if count > 1:
                raise ValueError(f"{count} of data.tasks are called {title}. Give each its own name.")
        return self

    def apply_query_and_tasks(self, participants: Participants, predicting: bool) -> Participants:
        """Return ``participants`` with its tasks, and with the rows that do not match ``query`` marked as excluded."""
        table = participants.table.mask_values(self.missing or ())
        table = replace(table, frame=table.frame.assign(**format_metadata(participants.metadata)))
        unselected = np.flatnonzero(~select_query_rows(table, self.query)).tolist()
        excluded = {**participants.excluded, **dict.fromkeys(unselected, UNSELECTED_REASON)}
        return self.create_tasks(replace(participants, excluded=excluded), predicting, tasks=self.tasks or ())


def _get_group_masks(table: Table, column: str) -> dict[str, np.ndarray]:
    """Return ``{value: row mask}`` for the non-missing values of ``column``, in natural sort order."""
    cells = table.get_cells(column)
    canonical_names = map_canonical_spellings(cells)
    names = np.array([canonical_names.get(cell) for cell in cells], object)
    return {name: names == name for name in sorted(set(canonical_names.values()), key=get_natural_key)}
