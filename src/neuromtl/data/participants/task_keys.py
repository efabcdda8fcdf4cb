"""One task, as an entry of ``data.tasks`` describes it: a column, its classes and a filter."""

import operator
import re
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal, Self

import numpy as np
import pandas as pd
from pydantic import BeforeValidator, Field, model_validator

from neuromtl.components import Settings
from neuromtl.data.participants.query import evaluate_query, list_query_columns
from neuromtl.data.participants.tables import Table, get_natural_key, map_canonical_spellings, parse_cell, parse_label
from neuromtl.errors import InputError
from neuromtl.tasks import Task

MAX_LISTED_VALUES = 12
MAX_CLASSES = 20
#: A formatted number, such as 1,234.5, (1.2) or 12%, which is not a class name.
FORMATTED_NUMBER = re.compile(r"[-+\u2212(]?\d[\d.,' \u2019]*[-)%]?")
#: A column of up to this many different integers may hold class codes, whatever its name.
MAX_CLASS_CODES = 7
# Patterns for the words of a column name, in order of precedence.
CATEGORY_SUFFIX = re.compile(r"(group|grp|class|category|type|code|status|label|cluster)$")
MEASUREMENT_WORD = re.compile(
    r"\b(age|years?|months?|days?|n|num|number|count|sum|summary|total|composite|raw|scaled?|rating|severity"
    r"|\w*scores?|\w?iq)\b"
)
CATEGORY_WORD = re.compile(r"diagnos|\b(dx|diag|dsm|icd|disorder|condition|group|site|race|ethnicity|arm)\b")

TaskKind = Literal["binary", "continuous", "multiclass"]


def _convert_to_cells(value: Any) -> tuple[str, ...] | None:
    if value is None:
        return None
    return tuple(map(str, value if isinstance(value, list | tuple) else [value])) or None


# One value of a table or several, which a config may spell as numbers or booleans.
Cells = Annotated[tuple[str, ...] | None, BeforeValidator(_convert_to_cells)]
Numbers = Annotated[tuple[float, ...] | None, BeforeValidator(_convert_to_cells)]


@dataclass(frozen=True)
class TaskRows:
    """A task's target in each table row, and the mask of the rows that belong to the task (None for all).

    ``is_optional``: a pattern matched the column, so the task is dropped if too few of its subjects have a scan.
    """

    task: Task
    values: np.ndarray
    eligible: np.ndarray | None = None
    notes: tuple[str, ...] = ()
    is_optional: bool = False

    def restrict_rows(self, row_mask: np.ndarray, name: str) -> "TaskRows":
        eligible = row_mask if self.eligible is None else row_mask & self.eligible
        values = np.where(row_mask, self.values, np.nan)
        return replace(self, task=replace(self.task, name=name), values=values, eligible=eligible)


class TaskKeys(Settings):
    """The config keys of one task.

    Attributes:
        name: by default the column's, with ``_change`` appended if ``change`` is set.
        column: the target. It is optional only for a task that is predicted and not scored.
        kind: by default binary if ``cases`` are given or the values are 0 and 1, and multiclass if
            ``classes`` are given or the values are three or more words. Numbers that may be class codes need it.
        classes: the values that are each a class, or each class's name with its values. Others are outside the task.
        cases, controls: the values of each class. Given one, every other known value is in the other class;
            given both, other values are outside the task.
        filter: a condition on the rows that belong to the task, written as ``data.query`` is.
        auxiliary: whether the task is trained on and not scored.
        change: whether a person's first scan predicts the change in ``column`` from that visit to their last.
        visit_column: with ``change``, the column that orders a person's visits; by default the session column.
        visits: with ``change``, the values of that column to use, in temporal order.
    """

    name: str | None = None
    column: str | None = None
    kind: TaskKind | None = None
    cases: Cells = None
    controls: Cells = None
    classes: dict[str, Cells] | Cells = None
    filter: str | None = None
    auxiliary: bool = Field(default=False, exclude_if=operator.not_)
    change: bool = Field(default=False, exclude_if=operator.not_)
    visit_column: str | None = Field(default=None, exclude_if=operator.not_)
    visits: Cells = Field(default=None, exclude_if=operator.not_)

    @model_validator(mode="after")
    def _check_keys(self) -> Self:
        if not self.title:
            raise ValueError("each task needs a column to predict, set as column: NAME.")
        if (self.visit_column or self.visits) and not self.change:
            raise ValueError(f"{self.title} sets visit_column or visits, which need change: true. Add it.")
        if self.change and (self.cases or self.controls or self.classes or self.kind not in (None, "continuous")):
            raise ValueError(
                f"{self.title} has change: true, so it is continuous. Remove its cases, controls, classes and kind."
            )
        if self.kind == "continuous" and (self.cases or self.controls):
            raise ValueError(f"{self.title} is continuous, so it cannot set cases or controls. Use filter instead.")
        is_multiclass = self.classes or self.kind == "multiclass"
        if is_multiclass and (self.cases or self.controls or self.kind not in (None, "multiclass")):
            raise ValueError(
                f"{self.title} is multiclass, so it cannot set cases, controls or another kind; got "
                f"cases={self.cases}, controls={self.controls}, kind={self.kind}. Use classes alone."
            )
        if overlap := [cell for cell in self.cases or () if parse_label(cell) in map(parse_label, self.controls or ())]:
            raise ValueError(f"{self.title} lists {overlap[0]} under both cases and controls. Remove it from one.")
        return self

    @property
    def title(self) -> str:
        if self.change and self.column and not self.name:
            return f"{self.column}_change"
        return self.name or self.column or ""

    def adapt_to_table(self, table: Table) -> Self:
        """Return a copy with ``column`` unset if ``table`` lacks it; if it lacks a ``filter`` column, unset both."""
        filterable = all(map(table.has_column, list_query_columns(self.filter or "", table)))
        # Scores on rows that the filter might have excluded would not be this task's.
        column = self.column if filterable and table.has_column(self.column or "") else None
        query = self.filter if filterable else None
        return self.model_copy(update={"name": self.title, "column": column, "filter": query})

    def read(self, table: Table, predicting: bool, shorthand: bool = False) -> list[TaskRows]:
        """Return the task's target in every row of ``table``: one item per class if multiclass, else one item.

        Invalid or ambiguous values raise InputError, which cites ``data.target`` if ``shorthand``. ``predicting``
        allows absent targets and classes.
        """
        eligible = evaluate_query(table, self.filter, f"{self.title}'s filter") if self.filter else None
        table = table if eligible is None else table.mask_rows(eligible)
        column = table.resolve_column(self.column) if self.column else ""
        name = self.name or column
        cells = {cell for cell in set(table.get_cells(column)) if parse_cell(cell) is not None} if column else set()
        codes = set(map(parse_cell, cells))
        # New subjects need not be of every class.
        has_text_classes = _is_text(codes) and (1 if predicting else 3) <= len(codes) <= MAX_CLASSES
        is_multiclass = self.classes or self.kind == "multiclass" or (has_text_classes and not self.kind)
        if cells and is_multiclass and not (self.cases or self.controls):
            task = Task(name, "multiclass", column, auxiliary=self.auxiliary)
            return self._read_multiclass(table, task, cells, eligible, predicting)
        rows = self._read_single_target(table, name, column, cells, predicting, shorthand)
        return [replace(rows, task=replace(rows.task, auxiliary=self.auxiliary), eligible=eligible)]

    def _read_multiclass(
        self, table: Table, task: Task, cells: set[str], eligible: np.ndarray | None, predicting: bool
    ) -> list[TaskRows]:
        requested = self.classes or sorted(set(map_canonical_spellings(cells).values()), key=get_natural_key)
        class_values = requested if isinstance(requested, dict) else {value: (value,) for value in requested}
        classes = {label: _match_cells(values, cells) for label, values in class_values.items()}
        if not self.classes:
            _reject_spelling_variants(table, task.quantity, cells, cells)
        if not predicting and (empty_classes := [label for label, members in classes.items() if not members]):
            raise InputError(
                f"No row of {table.title} is in the class {empty_classes[0]} of task {task.name}. Choose its classes "
                f"from {format_values(cells)}."
            )
        class_cells = set().union(*classes.values())
        if len(class_cells) < sum(map(len, classes.values())):
            repeated = [cell for cell in class_cells if sum(cell in members for members in classes.values()) > 1]
            raise InputError(f"Task {task.name} has a value in two of its classes: {min(repeated)}. List it once.")
        if not predicting and not 2 <= len(classes) <= MAX_CLASSES:
            raise InputError(
                f"Task {task.name} has {len(classes):,} classes; expected 2 to {MAX_CLASSES}. Set its classes."
            )
        text = pd.Series(table.get_cells(task.quantity))
        outside = f"; outside the task are {format_values(cells - class_cells)}" if cells - class_cells else ""
        note = f"{task.name}: the classes are {', '.join(classes)}{outside}."
        task_rows: list[TaskRows] = []
        for label, values in classes.items():
            class_task = replace(task, label=label, cases=tuple(sorted(values)))
            targets = np.where(text.isin(class_cells), text.isin(values), np.nan)
            task_rows.append(TaskRows(class_task, targets, eligible, () if task_rows else (note,)))
        return task_rows

    def _read_single_target(
        self, table: Table, name: str, column: str, cells: set[str], predicting: bool, shorthand: bool
    ) -> TaskRows:
        codes = set(map(parse_cell, cells))
        has_class_keys = bool(self.cases or self.controls)
        if not cells:
            if not predicting:
                remedy = "Set another data.target" if shorthand else f"Check the column and filter of {name}"
                raise InputError(f"{table.title}: no row in use has a value of {column or name}. {remedy}.")
            task = Task(name, "binary" if has_class_keys or self.kind == "binary" else "continuous", column or name)
            return TaskRows(task, np.full(len(table.frame), np.nan))
        if has_class_keys:
            if not predicting:
                self._check_classes(table, column, cells, shorthand)
            return self._read_binary(table, name, column, cells)
        if self.kind != "continuous" and codes <= {0.0, 1.0}:
            note = f"{name}: cases are 1; controls are 0."
            return TaskRows(Task(name, "binary", column, ("1",), ("0",)), table.parse_numbers(column), notes=(note,))
        # When predicting, two distinct numbers may be the measurements of two subjects.
        if self.kind == "binary" or (not self.kind and (_is_text(codes) or (len(codes) == 2 and not predicting))):
            key = "data.positive=VALUE or 'data.positive=[VALUE,VALUE]'" if shorthand else f"cases in {name}"
            raise InputError(
                f"{table.title}: {column} holds the classes {format_values(cells)}. Name the case values with {key}."
            )
        values, warning = table.parse_measurements(column)
        if warning:
            raise InputError(warning)
        notes = []
        if not (self.kind or predicting) and len(codes) <= MAX_CLASSES:
            if _is_possibly_nominal(column, values[~np.isnan(values)]):
                kind_key, cases_key = ("data.kind=", "data.positive") if shorthand else ("kind: ", "cases")
                raise InputError(
                    f"{table.title}: {column} holds only {format_values(cells)}, which may be class codes or a "
                    f"quantity. {'Set' if shorthand else f'In task {name}, set'} {kind_key}multiclass or "
                    f"{kind_key}continuous, or name the values that mean a case with {cases_key}."
                )
            notes.append(f"{name}: its {len(codes)} different values are read as a continuous quantity.")
        return TaskRows(Task(name, "continuous", column), values, notes=tuple(notes))

    def _check_classes(self, table: Table, column: str, cells: set[str], shorthand: bool) -> None:
        for key, values in (("cases", self.cases), ("controls", self.controls)):
            if absent := [value for value in values or () if not _match_cells([value], cells)]:
                setting = "data.positive" if shorthand else f"In task {self.title}, {key}"
                setting += f"={absent[0]}"
                raise InputError(
                    f"{setting} is not a value of {column} in {table.title}. Choose from {format_values(cells)}."
                )

    def _read_binary(self, table: Table, name: str, column: str, cells: set[str]) -> TaskRows:
        cases = _match_cells(self.cases, cells)
        controls = _match_cells(self.controls, cells)
        _reject_spelling_variants(table, column, cells - cases - controls, cases | controls)
        cases = cases if self.cases else cells - controls
        controls = controls if self.controls else cells - cases
        targets = dict.fromkeys(cases, 1.0) | dict.fromkeys(controls, 0.0)
        note = f"cases are {format_values(cases) or 'absent'}; controls are {format_values(controls) or 'absent'}"
        if outside := cells - cases - controls:
            note += f"; outside the task are {format_values(outside)}"
        task = Task(name, "binary", column, sorted(cases), sorted(controls), sorted(outside))
        values = np.array([targets.get(cell, np.nan) for cell in table.get_cells(column)])
        return TaskRows(task, values, notes=(f"{name}: {note}.",))


def _is_possibly_nominal(column: str, values: np.ndarray) -> bool:
    """Return whether ``column``, with few distinct ``values``, may be nominal, by its name or else its values."""
    words = " ".join(re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", column)).casefold()
    if CATEGORY_SUFFIX.search(words):
        return True
    if MEASUREMENT_WORD.search(words):
        return False
    if CATEGORY_WORD.search(words):
        return True
    code_count = len(np.unique(values))
    return code_count <= min(MAX_CLASS_CODES, len(values) // 2) and bool((values % 1 == 0).all())


def _is_text(codes: set[str | float | None]) -> bool:
    texts = [code for code in codes if isinstance(code, str)]
    return len(texts) == len(codes) and not all(map(FORMATTED_NUMBER.fullmatch, texts))


def _reject_spelling_variants(table: Table, column: str, unlisted: set[str], classes: set[str]) -> None:

    def normalise(cell: str) -> str:
        return unicodedata.normalize("NFKC", parse_label(cell) or "").rstrip(".,;:")

    canonical = {normalise(cell): cell for cell in sorted(classes, key=len, reverse=True)}
    for cell in sorted(unlisted):
        other = canonical.get(normalise(cell), cell)
        if parse_label(other) != parse_label(cell):
            row = table.get_cells(column).index(cell)
            raise InputError(
                f"{table.locations[row]}: {column} is {cell!r}, and {other!r} elsewhere. Use one spelling, or list "
                "both in data.positive or the task's classes."
            )


def _match_cells(values: Iterable[str] | None, cells: set[str]) -> set[str]:
    """Return the ``cells`` equal to one of ``values`` as text, or else as a number: a config parses 1.50 as 1.5."""
    matches: set[str] = set()
    for value in values or ():
        same_label = {cell for cell in cells if parse_label(cell) == parse_label(value)}
        matches |= same_label or {cell for cell in cells if parse_cell(cell) == parse_cell(value)}
    return matches


def format_values(cells: Iterable[str]) -> str:
    """Return up to 12 ``cells``, comma-separated in natural order (2 before 10), and the count of the rest."""
    ordered = sorted(cells, key=get_natural_key)
    more = f" and {len(ordered) - MAX_LISTED_VALUES:,} more" if len(ordered) > MAX_LISTED_VALUES else ""
    return ", ".join(ordered[:MAX_LISTED_VALUES]) + more
