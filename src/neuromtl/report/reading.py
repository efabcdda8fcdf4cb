"""Read access to a run directory, one batch of tasks at a time."""

from collections.abc import Iterator, Sequence
from copy import copy
from functools import cached_property
from typing import Any

import pandas as pd

from neuromtl.statistics.findings import add_verdicts
from neuromtl.statistics.metrics import DECISION_COLUMN
from neuromtl.statistics.run_metrics import Comparison, ComparisonMetrics, RunMetrics
from neuromtl.statistics.serialization import from_json
from neuromtl.study.run_folder import TEXT_COLUMNS, RunFolder
from neuromtl.tasks import Task

MAX_TASKS_PER_FIGURE = 4
#: The columns of ``selection.tsv`` that are not hyperparameters.
SELECTION_RESULT_COLUMNS = ("repeat", "fold", "task", "inner_score", "nonzero", "chosen")


class Run:
    """Reads a finished study, evaluation or comparison. A comparison has ``comparisons`` and no ``tasks``.

    A report section draws ``batch_tasks``: up to four of ``tasks``, beginning at the index ``batch_start``.
    """

    def __init__(self, directory: RunFolder) -> None:
        directory.verify()
        self.directory = directory
        self.config = directory.config()
        content = directory.metrics()
        self.comparisons: list[Comparison] = []
        if "comparisons" in content:
            self.comparisons = from_json(ComparisonMetrics, content).comparisons
            self.metrics = RunMetrics(tasks={}, targets={})
        else:
            self.metrics = add_verdicts(from_json(RunMetrics, content))
        self.tasks = [Task(name, target.kind) for name, target in self.metrics.targets.items()]
        self.batch_start = 0
        self.batch_tasks = self.tasks[:MAX_TASKS_PER_FIGURE]
        self._readers: dict[tuple[str, ...], _TaskTableReader] = {}

    @property
    def has_scores(self) -> bool:
        """Whether anything was scored. False for an evaluation of subjects without targets."""
        return bool(self.tasks or self.comparisons)

    def split_into_batches(self) -> list["Run"]:
        """Return a shallow copy of this run for each batch of ``MAX_TASKS_PER_FIGURE`` tasks."""
        batches = []
        for start in range(0, len(self.tasks), MAX_TASKS_PER_FIGURE):
            batch = copy(self)
            vars(batch).pop("predictions", None)
            batch.batch_start = start
            batch.batch_tasks = self.tasks[start : start + MAX_TASKS_PER_FIGURE]
            batches.append(batch)
        return batches

    def expand_classes(self, task: Task) -> list[Task]:
        """Return a binary task ``TASK: CLASS`` for each scored class of a multiclass ``task``, or else ``[task]``."""
        labels = self.metrics.assessment[task.name].classes if self.metrics.assessment else {}
        return [Task(Task(task.name, task.kind, label=label).title, "binary") for label in labels] or [task]

    def read_table(self, name: str, columns: Sequence[str] | None = None) -> pd.DataFrame:
        """Return the table in the file ``name``, or an empty table if the run has no such file."""
        return _concatenate_chunks(list(self._read_chunks(name, columns)))

    def read_task_tables(
        self, name: str, columns: Sequence[str] | None = None, is_sorted_by_task: bool = False
    ) -> dict[Task, pd.DataFrame]:
        """Return the rows of the TSV file ``name`` by task, for the current batch of tasks and their classes.

        Tasks without rows are omitted. ``is_sorted_by_task`` declares the file to be in task order, which saves memory.
        """
        key = (name, *(columns or ()))
        if key not in self._readers or (is_sorted_by_task and self._readers[key].batch_start > self.batch_start):
            self._readers[key] = _TaskTableReader(self._read_chunks(name, columns and ["task", *columns]))
        reader = self._readers[key]
        next_tasks = []
        if is_sorted_by_task:
            reader.batch_start = self.batch_start
            for task in self._include_classes(self.tasks[: self.batch_start]):
                reader.buffers.pop(task.name, None)
            next_tasks = self._include_classes(self.tasks[self.batch_start + len(self.batch_tasks) :])
        reader.read_until({task.name for task in next_tasks})
        tasks = [task for task in self._include_classes(self.batch_tasks) if task.name in reader.buffers]
        return {task: _concatenate_chunks(reader.buffers[task.name]) for task in tasks}

    def _include_classes(self, tasks: list[Task]) -> list[Task]:
        return list(dict.fromkeys(item for task in tasks for item in (task, *self.expand_classes(task))))

    @cached_property
    def predictions(self) -> dict[Task, pd.DataFrame]:
        """By task of the current batch, the rows of ``predictions.tsv`` with a target, except training subjects."""
        columns = ["site", "class", "repeat", "target", "prediction", "threshold", DECISION_COLUMN, "in_training_set"]
        tables = {}
        for task, rows in self.read_task_tables("predictions.tsv", columns).items():
            if "in_training_set" in rows:
                rows = rows[rows["in_training_set"].ne(True)].assign(repeat=0)
            tables[task] = rows.dropna(subset="target")
        return tables

    def _read_chunks(self, name: str, columns: Sequence[str] | None) -> Iterator[pd.DataFrame]:
        if (self.directory.path / name).is_file():
            for chunk in self.directory.read_table_chunks(name, columns):
                yield chunk.fillna(dict.fromkeys(TEXT_COLUMNS, ""))


class _TaskTableReader:
    """Buffers a table's rows by task name, so that all batches share one pass over the file."""

    def __init__(self, chunks: Iterator[pd.DataFrame]) -> None:
        self.chunks = chunks
        self.batch_start = 0
        self.buffers: dict[Any, list[pd.DataFrame]] = {}

    def read_until(self, task_names: set[str]) -> None:
        """Read until the file ends or a row of one of ``task_names`` is buffered."""
        while task_names.isdisjoint(self.buffers) and (chunk := next(self.chunks, None)) is not None:
            for name, rows in chunk.groupby("task"):
                self.buffers.setdefault(name, []).append(rows)


def _concatenate_chunks(chunks: list[pd.DataFrame]) -> pd.DataFrame:
    return pd.concat(chunks, ignore_index=True) if chunks else pd.DataFrame()
