"""Withholds from loggers every score of too few people. Relatives, and one person's visits, count as one person."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import pandas as pd

from neuromtl.study.run_folder import RunFolder
from neuromtl.tasks import Task

#: A score over fewer people reveals too much about each of them.
MIN_GROUP_COUNT = 10
#: The prefixes of the loss names that are logged during training or stored in ``curves.tsv``.
TRAINING_PREFIXES = ("train/", "train_loss", "objective")
VALIDATION_PREFIXES = ("val/", "validation_loss")


@dataclass(frozen=True)
class Disclosure:
    """Which results of a finished run may be logged: those computed over enough unrelated people to be anonymous.

    ``metrics`` has each task's allowed metrics, and ``withheld`` the tasks with none. ``small_class`` and
    ``small_site`` are whether any class or site has too few people. ``losses`` has the prefixes of withheld losses.
    ``min_subjects`` is, by task, the size at which any subset of its subjects has enough unrelated people.
    """

    metrics: Mapping[str, tuple[str, ...]]
    withheld: tuple[str, ...]
    small_class: bool
    small_site: bool
    losses: tuple[str, ...]
    min_subjects: Mapping[str, int]

    @classmethod
    def from_run(cls, run: RunFolder, min_count: int, losses: tuple[str, ...] = ()) -> Self:
        subjects = run.table("subjects.tsv").query("used")
        # A run of an earlier release has no group column.
        groups = dict(zip(subjects["subject"], subjects.get("group", subjects["subject"]), strict=True))
        rows = run.table("predictions.tsv")
        rows = rows.assign(group=rows["subject"].map(groups), site=rows["site"].fillna(""))
        task_rows = dict(iter(rows.groupby("task")))
        tasks = run.read_results().list_tasks()
        metrics = {task.name: _list_metrics(task, task_rows.get(task.name, rows[:0]), min_count) for task in tasks}
        return cls(
            {name: allowed for name, allowed in metrics.items() if allowed},
            tuple(name for name, allowed in metrics.items() if not allowed),
            any(len(metrics[task.name]) < len(task.kind.metrics) for task in tasks),
            _count_min_groups(rows, "task", "site") < min_count,
            losses,
            {name: min_count + part["subject"].nunique() - part["group"].nunique() for name, part in task_rows.items()},
        )

    def list_scores(self) -> list[tuple[str, str]]:
        """Return a ``(task name, metric name)`` pair for each score that may be logged."""
        return [(task, metric) for task, allowed in self.metrics.items() for metric in allowed]

    def allows_figure(self, name: str) -> bool:
        """Return False if any task is withheld, or if figure ``name`` shows values computed from too few people."""
        return not (
            self.withheld
            or (self.small_site and name.startswith("sites"))
            or (self.small_class and name.startswith(("roc_calibration", "confusion")))
            or (self.losses and name.startswith("curves"))
        )

    def filter_rows(self, table: pd.DataFrame) -> pd.DataFrame:
        """Return ``table`` without the rows of the withheld tasks and their classes."""
        titles = table["task"].astype(str)
        class_prefixes = tuple(f"{name}: " for name in self.withheld)
        return table[~(titles.isin(self.withheld) | titles.str.startswith(class_prefixes))]


def _list_metrics(task: Task, rows: pd.DataFrame, min_count: int) -> tuple[str, ...]:
    if _count_min_groups(rows) < min_count:
        return ()
    # Sensitivity depends on the cases alone, and can be derived from the accuracies.
    if task.kind.is_classification and _count_min_groups(rows, *task.kind.identity_columns, "target") < min_count:
        return (task.kind.primary_metric,)
    return tuple(task.kind.metrics)


def _count_min_groups(rows: pd.DataFrame, *columns: str) -> int:
    return int(rows.groupby(["repeat", *columns])["group"].nunique().min()) if len(rows) else 0


def list_withheld_losses(group_count: float, validation_fraction: float, min_count: int) -> tuple[str, ...]:
    """Return the name prefixes of the training or validation losses computed over fewer than ``min_count`` people.

    The fit has ``group_count`` unrelated people, of whom it holds out ``validation_fraction`` for validation.
    """
    prefixes: tuple[str, ...] = ()
    if group_count * (1 - validation_fraction) < min_count:
        prefixes += TRAINING_PREFIXES
    if 0 < group_count * validation_fraction < min_count:
        prefixes += VALIDATION_PREFIXES
    return prefixes
