"""The ``Cohort`` that every reader returns, and the base class of data sources."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import compress
from pathlib import Path
from typing import Any, ClassVar, Literal, Self

import numpy as np
import pandas as pd

from neuromtl.components import Component
from neuromtl.data.large_arrays import take_rows
from neuromtl.data.lazy_series import LazySeries
from neuromtl.data.participants.sex import format_metadata
from neuromtl.data.participants.tables import map_canonical_spellings
from neuromtl.data.regions.atlas import Regions
from neuromtl.data.series import Series
from neuromtl.errors import InapplicableMethodError, InputError
from neuromtl.tasks import Task

#: The name of the input of a single-input cohort.
SCANS = "scans"
#: Values of the inclusion table's ``reason`` column.
USED = "used"
NO_FILE = "no scan file"
NO_TARGET = "no known target"
NO_ROW = "file without a row in the table"
#: Values of ``Input.no_series_reason``.
NOT_SERIES = "its scans are connectivity matrices or edge vectors. Pass [volume, region] time series instead"
DISCARDED_SERIES = "this copy holds only its edges. Use the cohort as it was read"
STANDARD_METADATA = ("cohort", "site", "age", "sex", "motion")
#: The values that a fingerprint is computed from: partial correlations, log weights, or tabular features.
Basis = Literal["partial", "logarithm", "plain"]


def _find_observed_rows(values: np.ndarray) -> np.ndarray:
    """Return the mask of the rows of ``values`` that are not all NaN. A row is read only if it starts with NaN."""
    observed_mask = ~np.isnan(values[:, 0])
    for row in np.flatnonzero(~observed_mask):
        observed_mask[row] = not np.isnan(values[row]).all()
    return observed_mask


@dataclass(frozen=True)
class Input:
    """One kind of measurement of every subject, such as an atlas's scans or a structural connectome.

    Attributes:
        edges: ``[subject, edge]`` float32 Pearson correlations, NaN at a dead region.
        regions: None if the columns of ``edges`` are tabular features.
        weights: whether ``edges`` are connection weights, such as streamline counts, and not correlations.
        views: other per-subject arrays by name, ``[subject, edge]`` or ``[subject, region]`` each. A row is NaN
            if the view cannot be computed from that subject's files.
        cache: the cache directory for arrays that are derived from ``edges``.
        columns: the names of tabular features, if any.
        series: the time series that ``edges`` were computed from, usually unread. See ``Cohort.load_series``.
        no_series_reason: why ``series`` is None, and the remedy.
    """

    edges: np.ndarray
    regions: Regions | None = None
    weights: bool = False
    views: Mapping[str, np.ndarray] = field(default_factory=dict)
    cache: Path | None = None
    columns: tuple[str, ...] = ()
    series: Series | LazySeries | None = None
    no_series_reason: str = NOT_SERIES

    @property
    def present_mask(self) -> np.ndarray:
        """``[subject]`` mask of those who have this input. When predicting, secondary inputs may be missing."""
        return _find_observed_rows(self.edges)

    @property
    def series_mask(self) -> np.ndarray:
        """``[subject]`` mask of those who have a time series. No scan is read."""
        return np.zeros(len(self.edges), bool) if self.series is None else self.series.lengths > 0

    def has_view(self, view: str) -> np.ndarray:
        """Return the ``[subject]`` mask of those whose row of the array ``views[view]`` exists and is not all NaN."""
        if view not in self.views:
            return np.zeros(len(self.edges), bool)
        return _find_observed_rows(self.views[view])

    @property
    def basis(self) -> Basis:
        if self.regions is None:
            return "plain"
        return "logarithm" if self.weights else "partial"

    def take(self, rows: np.ndarray) -> Self:
        views = {name: take_rows(view, rows, self.cache) for name, view in self.views.items()}
        series = None if self.series is None else self.series.take(rows)
        return replace(self, edges=take_rows(self.edges, rows, self.cache), views=views, series=series)

    def drop_series(self, reason: str = DISCARDED_SERIES) -> Self:
        """Return a copy without ``series``, for which ``Cohort.load_series`` reports ``reason``."""
        return self if self.series is None else replace(self, series=None, no_series_reason=reason)


@dataclass(frozen=True, repr=False)
class Cohort:
    """The subjects of a study. ``subjects``, ``columns``, ``inputs`` and ``targets`` have the same row order.

    Attributes:
        subjects: subject metadata under standard names. Text columns: ``subject`` (unique), ``cohort`` (the
            source), ``site``, ``group`` (never split between folds) and, if the table provides them, ``person``
            (the ID without its visit), ``family`` (the declared or inferred group) and ``sex_code`` (see
            ``read_sex``). Numeric columns, NaN if missing: ``row`` (the index in the user's table), ``age``,
            ``sex`` (1 is male), ``motion`` (mean framewise displacement), ``volumes``, ``minutes`` (retained scan
            duration) and ``dead_regions``. Each of ``data.covariates`` is a column such as ``covariate:iq``.
        columns: the user's table, as text.
        inputs: the measurements by name. ``edges``, ``regions`` and ``weights`` refer to the first input.
        targets: ``[subject, task]`` float64, NaN outside a task.
        inclusion_table: every row of the user's table and every file without a row, with the columns ``subject``,
            ``cohort``, ``used``, ``reason`` and optional others.
        notes: messages for the user on how the cohort was read. They may contain subject IDs.
        eligible: ``[subject, task]`` mask of those whom a task's split value or filter selects, with or without
            an observed target. None means all subjects.
        metadata_columns: for each metadata name, the column of the user's table that it was read from.
        origin: the ``data`` keys that the cohort was read with, if available.
        missing_codes, extremes: ``data.missing`` and ``data.extremes``, for covariates that are read from ``columns``.
    """

    subjects: pd.DataFrame
    columns: pd.DataFrame
    inputs: Mapping[str, Input]
    tasks: tuple[Task, ...]
    targets: np.ndarray
    inclusion_table: pd.DataFrame
    notes: tuple[str, ...] = ()
    eligible: np.ndarray | None = None
    metadata_columns: dict[str, str] = field(default_factory=dict)
    origin: dict[str, Any] = field(default_factory=dict)
    missing_codes: tuple[str, ...] = ()
    extremes: tuple[float, ...] = ()

    @staticmethod
    def from_arrays(
        scans: Any, table: Any, *, region_names: Sequence[str] | None = None, inputs: Sequence[Any] = (), **keys: Any
    ) -> "Cohort":
        """Create a cohort from in-memory data, with the same validation as for files.

        Args:
            scans: for each subject a time series ``[volume, region]``, a matrix ``[region, region]`` or a row of
                edges: as a list or an array in the order of the table's rows, or as a dictionary by ID. Rows
                that are not an upper triangle are tabular features.
            table: a DataFrame with a row for each subject, or the path of one.
            region_names: the name of each region, in the scans' order.
            inputs: additional inputs, each in the form of ``scans`` or a dictionary of keys, as in
                ``{"scans": counts, "weights": True}`` and ``{"features": thickness}``. See ``data.inputs``.
            keys: the keys of ``data=table``, such as ``target``, ``split_by``, ``site`` and ``group``.

        Example:
            ``Cohort.from_arrays(series, participants, target="Age", split_by="Gender")``
        """
        return CohortFactory.build({"name": "arrays"}).create_cohort(scans, table, region_names, keys, inputs)

    def __len__(self) -> int:
        return len(self.edges)

    def __repr__(self) -> str:
        size = f"{len(self.regions):,} regions" if self.regions else f"{self.edges.shape[1]:,} features"
        tasks = ", ".join(f"{task.title} ({task.kind})" for task in self.tasks) or "none"
        return "\n".join([f"Cohort of {len(self):,} subjects and {size}. Tasks: {tasks}.", *self.notes])

    @property
    def primary_input(self) -> Input:
        return next(iter(self.inputs.values()))

    @property
    def edges(self) -> np.ndarray:
        return self.primary_input.edges

    @property
    def regions(self) -> Regions | None:
        return self.primary_input.regions

    @property
    def weights(self) -> bool:
        return self.primary_input.weights

    @property
    def scored_mask(self) -> np.ndarray:
        """``[task]`` mask of the tasks that are not auxiliary."""
        return np.array([not task.auxiliary for task in self.tasks], bool)

    def select_tasks(self, task_mask: np.ndarray | Sequence[bool]) -> Self:
        """Return a copy with only the tasks in ``task_mask``, and all subjects."""
        eligible = None if self.eligible is None else self.eligible.compress(task_mask, axis=1)
        targets = self.targets.compress(task_mask, axis=1)
        return replace(self, tasks=tuple(compress(self.tasks, task_mask)), targets=targets, eligible=eligible)

    def load_series(self) -> Series:
        """Return the first input's standardised time series, in this cohort's order of subjects and regions.

        The first call reads the scans into a memory-mapped file, which all copies of the cohort then share. A
        subject's runs are standardised separately and concatenated. Raise InputError if a subject has no series.
        """
        series = self.primary_input.series
        if self.regions is None:
            raise InapplicableMethodError(
                "The cohort has no time series: it holds tabular features. Use a cohort of scans."
            )
        if series is None:
            raise InapplicableMethodError(f"The cohort has no time series: {self.primary_input.no_series_reason}.")
        if (len(series.lengths), series.region_count) != (len(self), len(self.regions)):
            raise InputError(
                f"The input's series has {len(series.lengths):,} subjects and {series.region_count:,} regions; "
                f"expected the cohort's {len(self):,} and {len(self.regions):,}. Pass a series for each subject."
            )
        if (missing_mask := ~self.primary_input.series_mask).any():
            raise InapplicableMethodError(
                f"{missing_mask.sum():,} of {len(self):,} subjects lack a time series, such as "
                f"{self.subjects['subject'][missing_mask].iloc[0]}; expected one for each. Pass their time series "
                "instead of connectivity matrices, or exclude them."
            )
        return series if isinstance(series, Series) else series.load()

    def replace_input(self, **changes: Any) -> Self:
        """Return a copy with ``changes`` to the first ``Input``. New ``edges`` discard its ``views`` and ``series``."""
        scans = replace(self.primary_input.drop_series(), views={}) if "edges" in changes else self.primary_input
        return replace(self, inputs={**self.inputs, next(iter(self.inputs)): replace(scans, **changes)})

    def select_input(self, name: str) -> Self:
        return replace(self, inputs={name: self.inputs[name]})

    def keep_edges_only(self) -> Self:
        """Return a copy with only the first input, without its ``views`` and ``series``."""
        return replace(self, inputs={next(iter(self.inputs)): replace(self.primary_input.drop_series(), views={})})

    def add_notes(self, *notes: str) -> Self:
        return replace(self, notes=(*self.notes, *notes))

    def get_metadata_text(self, name: str) -> pd.Series:
        """Return the text column ``name`` of ``subjects``, with empty strings for missing values."""
        return self.subjects.reindex(columns=[name])[name].astype(object).fillna("")

    def get_feature_metadata(self) -> pd.DataFrame:
        """Return ``subjects`` with the column ``apart``: true in each cohort that has no target in common with another.

        Only such a cohort may be centred separately. Otherwise a difference between the cohorts' targets, such as
        their case fractions, would be removed from the connectomes but remain in the labels.
        """
        quantities = [task.quantity or task.name for task in self.tasks]
        has_task = pd.DataFrame(~np.isnan(self.targets)).groupby(self.subjects["cohort"].to_numpy()).any()
        has_quantity = has_task.T.groupby(np.array(quantities, object)).any()
        is_disjoint = ~has_quantity[has_quantity.sum(axis=1) > 1].any() & (has_quantity.shape[1] > 1)
        return self.subjects.assign(apart=self.subjects["cohort"].map(is_disjoint).to_numpy(bool))

    def leave_out(self, rows: np.ndarray, reason: str) -> Self:
        """Return a copy without the subjects in the mask ``rows``, and record ``reason`` in its inclusion table."""
        table = self.inclusion_table.copy()
        excluded_mask = table["used"] & table["subject"].isin(self.subjects["subject"][rows])
        table.loc[excluded_mask, ["used", "reason"]] = False, reason
        return replace(self.take(~rows), inclusion_table=table)

    def column(self, name: str, key: str) -> pd.Series:
        """Return the table's column ``name`` as text, NaN where missing. If absent, raise InputError citing ``key``."""
        names = {column.casefold(): column for column in self.columns} | {column: column for column in self.columns}
        column_name = names.get(name, names.get(name.strip().casefold()))
        if column_name is None:
            raise InputError(f"{key}={name} names no column. The columns are: {', '.join(self.columns)}.")
        cells = self.columns[column_name].fillna("").str.strip()
        return cells.map(map_canonical_spellings(cells))

    def format_metadata(self) -> pd.DataFrame:
        """Return those of ``cohort``, ``site``, ``age``, ``sex`` and ``motion`` that have values, as text columns."""
        names = [name for name in STANDARD_METADATA if name in self.subjects and self.subjects[name].notna().any()]
        text = format_metadata({name: self.subjects[name] for name in names})
        sex_codes = self.get_metadata_text("sex_code")
        if sex_codes.any():
            parts = sex_codes.str.partition(":")
            # A code is comparable only within its cohort.
            has_single_coding = parts[0][sex_codes != ""].nunique() == 1
            labels = parts[2] if has_single_coding else self.get_metadata_text("cohort") + ": " + parts[2]
            text["sex"] = labels.where(sex_codes != "", text.get("sex", ""))
        return pd.DataFrame(text)

    def get_column_or_metadata(self, name: str, key: str) -> pd.Series:
        """Return the table's column or else metadata (``site``, ``age``) ``name`` as text. Errors cite ``key``."""
        metadata = self.format_metadata()
        extra_names = metadata.columns.difference(self.columns.columns, sort=False)
        return replace(self, columns=self.columns.join(metadata[extra_names])).column(name, key)

    def take(self, rows: np.ndarray) -> Self:
        """Return a copy with only the subjects at ``rows``, a mask or indices."""
        return replace(
            self,
            subjects=self.subjects.iloc[rows].reset_index(drop=True),
            columns=self.columns.iloc[rows].reset_index(drop=True),
            inputs={name: values.take(rows) for name, values in self.inputs.items()},
            targets=self.targets[rows],
            eligible=None if self.eligible is None else self.eligible[rows],
        )


@dataclass(frozen=True)
class Locations:
    """The directory of the public cohorts, and the cache directory for connectomes."""

    data_root: Path
    cache_dir: Path

    def __post_init__(self) -> None:
        vars(self).update({name: Path(path).expanduser() for name, path in vars(self).items()})


class Source(Component):
    """An option of the config group ``data``: the location and format of a cohort's files."""

    config_group: ClassVar[str] = "data"
    reads_files: ClassVar[bool] = True

    def inherit_training_keys(self, training_keys: Mapping[str, Any], region_count: int | None = None) -> Self:
        """Return this source; subclasses fill unset keys from a training run's ``data`` keys and ``region_count``."""
        return self

    def prepare(self, locations: Locations) -> None:
        """Download missing files, if the source supports it."""

    def load(self, locations: Locations, predicting: bool = False) -> Cohort:
        """Read the cohort. When ``predicting``, subjects need no target and the cohort needs no task."""
        raise NotImplementedError


class CohortFactory(Component):
    """The implementation of ``Cohort.from_arrays``. It depends on ``Cohort``, which therefore looks it up by name."""

    config_group: ClassVar[str] = "data"

    def create_cohort(self, scans: Any, table: Any, region_names: Any, keys: Mapping[str, Any], inputs: Any) -> Cohort:
        raise NotImplementedError
