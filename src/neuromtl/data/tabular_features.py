"""Tabular inputs, such as cortical thickness, from a separate table or from columns of the participants table."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Self

import numpy as np
import torch
from pydantic import model_validator
from torch import Tensor

from neuromtl.components import Settings
from neuromtl.data.assembly.targets import TargetedSource
from neuromtl.data.checks.feature_outliers import check_limits, clean_features, compute_limits
from neuromtl.data.checks.target_leakage import has_target_leakage
from neuromtl.data.cohort import Cohort, Input
from neuromtl.data.participants.table_keys import ID_NAMES, find_columns, infer_id_column
from neuromtl.data.participants.tables import Table, normalise_id, normalise_name, parse_cell
from neuromtl.data.participants.task_keys import Cells, format_values
from neuromtl.errors import InputError


class TabularKeys(Settings):
    """The config keys of a tabular item of ``data.inputs``.

    Attributes:
        features: a table with a row for each subject. By default the participants table.
        columns: the columns to use. By default, every numeric column of ``features``.
        id, sheet: as for the participants table.
    """

    features: str | None = None
    columns: Cells = None
    id: str | None = None
    sheet: str | tuple[str, ...] | None = None

    @model_validator(mode="after")
    def _check_keys(self) -> Self:
        if not self.features and (not self.columns or self.id or self.sheet):
            raise ValueError(
                f"an item of data.inputs has columns={self.columns}, id={self.id}, sheet={self.sheet} and no features; "
                "set features to a table's path, or set only columns to use the participants table."
            )
        return self

    def read(self, cohort: Cohort, source: TargetedSource, table: Table | None = None) -> tuple[Input, list[str]]:
        """Return the ``[subject, feature]`` input, NaN where missing, and notes. ``table`` overrides ``features``."""
        subjects = cohort.subjects["subject"].tolist()
        if table is None and self.features:
            table = Table.read(Path(self.features).expanduser(), sheet=self.sheet)
        if table is None:
            locations = tuple(f"The participants table, subject {subject}" for subject in subjects)
            table = Table(cohort.columns, locations, "The participants table")
            ids = subjects
        else:
            source_id = getattr(source, "id", None)
            default_id = source_id if source_id and table.has_column(source_id) else None
            ids = table.parse_ids(self.id or default_id or infer_id_column(table, "id in its item of data.inputs"))
        ids = list(map(normalise_id, ids))
        row_by_id = {subject: row for row, subject in enumerate(ids)}
        rows = np.array([row_by_id.get(normalise_id(subject), -1) for subject in subjects])
        if (rows < 0).all():
            raise InputError(f"{table.title} has no row for any subject, such as {subjects[0]}. Check its ID column.")
        names, notes = self._select_columns(table, ids)
        table = replace(table, frame=table.frame[names], extremes=source.extremes or ())
        table = table.take(rows[rows >= 0].tolist()).mask_values(source.missing or ())
        values = np.full((len(rows), len(names)), np.nan, np.float32)
        numbers = np.column_stack([table.parse_numbers(name) for name in names])
        values[rows >= 0] = clean_features(numbers, names, table.locations, source.missing, source.extremes)
        if warning := next(filter(None, (table.parse_measurements(name)[1] for name in names)), ""):
            notes.append(f"An extreme value is used unchanged. {warning}")
        return Input(values, columns=tuple(names)), [f"{len(names):,} tabular features.", *notes]

    def _select_columns(self, table: Table, ids: list[str]) -> tuple[list[str], list[str]]:
        def is_id_column(name: str) -> bool:
            return name in id_columns or all(
                normalise_id(cell) == subject for cell, subject in zip(table.get_cells(name), ids, strict=True)
            )

        def is_text(name: str) -> bool:
            return {type(parse_cell(cell)) for cell in table.get_cells(name)} - {type(None)} == {str}

        id_columns = find_columns(table, ID_NAMES)
        if self.columns:
            names = [table.resolve_column(column) for column in self.columns]
            for name, count in Counter(names).items():
                if count > 1 or is_id_column(name):
                    reason = "is listed twice" if count > 1 else "holds IDs and cannot be a feature"
                    raise InputError(f"In data.inputs, the column {name} {reason}. Remove it from columns.")
            return names, []
        # R and pandas write the rows' numbers as a first column without a name.
        ignored = [name for name in table.frame if name == "column 1" or is_id_column(name) or is_text(name)]
        names = [name for name in table.frame if name not in ignored]
        if not names:
            raise InputError(f"{table.title} has no numeric column other than its IDs; expected at least one feature.")
        return names, [f"These columns hold IDs or text, and are not used as features: {format_values(ignored)}."]


def check_tabular_leakage(cohort: Cohort) -> None:
    """Raise InputError if a tabular feature in any input but the first has a target's name or is monotonic in it."""
    for title, item in list(cohort.inputs.items())[1:]:
        if item.regions is not None:
            continue
        names = item.columns or [f"number {number}" for number in range(1, item.edges.shape[1] + 1)]
        for task, target in zip(cohort.tasks, cohort.targets.T, strict=True):
            for name, values in zip(names, item.edges.T.astype(float), strict=True):
                if normalise_name(name) == normalise_name(task.quantity) or has_target_leakage(values, target):
                    raise InputError(
                        f"The column {name} of {title} determines the target of task {task.name} (target leakage). "
                        "Remove it, or list the other features under columns in data.inputs."
                    )


def compute_feature_limits(cohort: Cohort) -> list[Tensor | None]:
    """Return per input ``[4, feature]`` (low, high) bounds for codes like 999, then any value; None if not tabular."""
    return [
        torch.from_numpy(compute_limits(item.edges)) if item.regions is None else None
        for item in cohort.inputs.values()
    ]


def check_feature_limits(cohort: Cohort, limits: Sequence[Tensor | None]) -> None:
    """Raise InputError for a tabular value outside ``limits``, the training cohort's outlier bounds for each input.

    One new subject has no other rows to be compared with, so the checks at reading do not cover this.
    """
    for (title, item), bounds in zip(cohort.inputs.items(), limits, strict=False):
        if bounds is not None:
            locations = [f"Subject {subject}, {title}" for subject in cohort.subjects["subject"]]
            extremes = cohort.origin.get("extremes")
            reference = "the model's training values (check_ranges=false skips this check)"
            check_limits(item.edges, bounds.numpy(), item.columns, locations, extremes, reference)


def select_feature_columns(item: Input, expected: tuple[str, ...]) -> Input:
    """Return tabular ``item`` with the ``expected`` columns in order (unchanged if unnamed), or raise InputError."""
    if not expected or not item.columns:
        return item
    # The exact name takes precedence over one in another case or punctuation.
    indices = {key(name): index for key in (normalise_name, str) for index, name in enumerate(item.columns)}
    order = [indices.get(name, indices.get(normalise_name(name), -1)) for name in expected]
    if absent := [name for name, index in zip(expected, order, strict=True) if index < 0]:
        raise InputError(
            f"The model expects tabular features that the data lacks: {format_values(absent)}. Add these columns."
        )
    return replace(item, edges=item.edges[:, order], columns=expected)
