"""The rows of a participants table, with their IDs, targets and metadata."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

import numpy as np

from neuromtl.data.participants.tables import Table, normalise_id
from neuromtl.tasks import Task


@dataclass(frozen=True)
class ScanReference:
    """The values of a table row that identify its scan files."""

    subject_id: str  # Normalised; the rows of one participant's sessions have the same value.
    session: str = ""  # The normalised value of the session column; empty if unknown.
    table_sessions: frozenset[str] = frozenset()  # Every cell of that column, even in rows that data.query removes.
    files: str = ""  # The cell of data.file_column.
    directory: Path = Path()  # The table's directory.


@dataclass(frozen=True)
class Participants:
    """A participants table with its parsed columns. Every sequence has one entry per row."""

    table: Table
    ids: Sequence[str]
    targets: Mapping[Task, np.ndarray]
    metadata: Mapping[str, Sequence[str] | np.ndarray]  # Any of cohort, site, group, age, sex and motion.
    excluded: Mapping[int, str] = field(default_factory=dict)  # The source's exclusion reasons, by row index.
    notes: tuple[str, ...] = ()  # Messages for the user about how the table was read.
    eligible: Mapping[Task, np.ndarray] = field(default_factory=dict)  # A row mask for each restricted task.
    predicting: bool = False  # Whether rows without a target are used.
    columns: Mapping[str, str] = field(default_factory=dict)  # The table column of each metadata field.
    approximate_fields: frozenset[str] = frozenset()  # Metadata parsed from text such as 89+; invalid as targets.
    references: Mapping[str, ScanReference] = field(default_factory=dict)  # By ID.
    optional_tasks: frozenset[str] = frozenset()  # The names of the tasks that a pattern matched.

    def stack_targets(self) -> np.ndarray:
        """Return the targets as ``[row, task]``, NaN where a table row has no target for a task."""
        return np.array(list(self.targets.values()), float).reshape(-1, len(self.ids)).T.copy()

    def get_required_ids(self) -> set[str]:
        """Return the IDs whose scans must be read: those not excluded that have a target or are to be predicted."""
        used_mask = ~np.isnan(self.stack_targets()).all(axis=1) | self.predicting
        return {subject for row, subject in enumerate(self.ids) if used_mask[row] and row not in self.excluded}

    def exclude_subjects(self, reasons: Mapping[str, str]) -> Self:
        """Return a copy that marks the IDs in ``reasons`` (ID to reason) as excluded. Earlier reasons are kept."""
        by_id = {normalise_id(subject): reason for subject, reason in reasons.items()}
        excluded = {row: by_id[name] for row, name in enumerate(map(normalise_id, self.ids)) if name in by_id}
        return replace(self, excluded={**excluded, **self.excluded})

    def stack_eligible_masks(self) -> np.ndarray | None:
        """Return the ``[row, task]`` mask of the rows that each task's filter selects; None if no task has one."""
        if not self.eligible:
            return None
        full_mask = np.ones(len(self.ids), bool)
        return np.stack([self.eligible.get(task, full_mask) for task in self.targets], axis=1)
