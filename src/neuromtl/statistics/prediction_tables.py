"""Conversion of a table of predictions to the arrays that are scored."""

from dataclasses import replace

import numpy as np
import pandas as pd

from neuromtl.statistics.intervals import Uncertainty
from neuromtl.statistics.metrics import DECISION_COLUMN
from neuromtl.statistics.scoring import TaskScorer
from neuromtl.tasks import Task
from neuromtl.tasks.metrics import Sample


def build_sample(
    task: Task, predictions: pd.DataFrame, rows: np.ndarray, targets: np.ndarray, repeat_count: int
) -> Sample:
    """Convert the table ``predictions`` of ``task`` to a ``Sample`` of ``[repeat, subject]`` arrays, NaN if untested.

    ``rows`` are the sorted cohort indices of the task's subjects, which also index ``predictions``. ``targets`` is
    their ``[subject, column]`` targets, with a column for each class of a multiclass task.
    """
    first_column = predictions.iloc[:: targets.shape[1]]
    index = first_column["repeat"].to_numpy(), np.searchsorted(rows, first_column.index)

    def scatter_column(name: str) -> np.ndarray:
        values = np.full((repeat_count, *targets.shape), np.nan)
        values[index] = predictions[name].to_numpy(float).reshape(len(first_column), -1)
        return values

    tested_mask = np.zeros((repeat_count, len(rows)), bool)
    tested_mask[index] = True
    thresholds = scatter_column("threshold") if "threshold" in predictions else 0.5
    decisions = scatter_column(DECISION_COLUMN) if DECISION_COLUMN in predictions else None
    sample = task.kind.create_sample(targets, scatter_column("prediction"), thresholds, decisions)
    return replace(sample, tested_mask=None if tested_mask.all() else tested_mask)


def create_task_scorer(
    task: Task, sample: Sample, subjects: pd.DataFrame, fold_count: int, by_site: bool
) -> TaskScorer:
    """Return a scorer of the predictions in ``sample``. ``subjects`` has each one's ``group`` (family) and ``site``."""
    tested_mask = None if sample.tested_mask is None else sample.tested_mask.max(0)
    uncertainty = Uncertainty(pd.factorize(subjects["group"])[0], fold_count, tested_mask)
    sites = {str(site): rows for site, rows in subjects.groupby("site").indices.items()}
    scores = TaskScorer(task, sample, sites, uncertainty, by_site)
    return scores.split_whole_sites() if by_site else scores


def index_by_subject(predictions: pd.DataFrame) -> pd.DataFrame:
    """Return a task's ``predictions`` sorted by repeat, subject and class, and indexed by the subject ID's rank."""
    table = predictions.set_axis(pd.factorize(predictions["subject"], sort=True)[0]).rename_axis("row")
    return table.sort_values([name for name in ("repeat", "row", "class") if name in table], kind="stable")


def create_scorer_from_table(task: Task, predictions: pd.DataFrame, by_site: bool) -> TaskScorer:
    """Return a scorer of a task's rows of ``predictions.tsv``, which need an added ``group`` (family) column."""
    table = index_by_subject(predictions)
    distinct = table[~table.duplicated(["subject", *task.kind.identity_columns])]
    distinct = distinct.sort_index(kind="stable")
    subjects = distinct.drop_duplicates("subject")
    targets = distinct["target"].to_numpy(float).reshape(len(subjects), -1)
    sample = build_sample(task, table, np.arange(len(subjects)), targets, 1 + table["repeat"].max())
    fold_count = table.loc[table["repeat"] == 0, "fold"].nunique()
    return create_task_scorer(task, sample, subjects, fold_count, by_site)
