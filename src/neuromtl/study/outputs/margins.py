"""The conformal margins of a study's test predictions, and of its saved model."""

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from neuromtl.data.cohort import Cohort
from neuromtl.statistics.conformal import add_interval_columns, compute_margin
from neuromtl.study.fitting.results import FoldResult
from neuromtl.tasks import group_by_name


def add_fold_intervals(cohort: Cohort, results: list[FoldResult], predictions: pd.DataFrame) -> pd.DataFrame:
    """Return ``predictions`` with intervals and sets, from the margins of the outer folds ``results``."""
    margins = {
        (result.split.repeat, result.split.name, task.name): margin
        for result in results
        if result.margins is not None
        for task, margin in zip(cohort.tasks, result.margins.tolist(), strict=True)
    }
    keys = zip(*(predictions[name].tolist() for name in ("repeat", "fold", "task")), strict=True)
    return add_interval_columns(predictions, cohort.tasks, np.array([margins.get(key, np.nan) for key in keys]))


def compute_model_margins(cohort: Cohort, final: FoldResult, predictions: pd.DataFrame, coverage: float) -> Tensor:
    """Return the saved model's ``[task]`` margins from out-of-fold ``predictions``, or else from its inner folds.

    The predictions of a locked test set are never used.
    """
    margins = np.full(len(cohort.tasks), np.nan)
    if final.split.train.all():
        families = cohort.subjects["group"].factorize()[0][predictions.index]
        values = predictions[["target", "prediction"]].to_numpy(float).T
        rows_by_name = predictions.groupby("task").indices
        for task, columns in group_by_name(cohort.tasks):
            rows = np.array(rows_by_name.get(task.name, ()), int).reshape(-1, len(columns))
            margins[columns] = compute_margin(task, values[0, rows], values[1, rows], families[rows[:, 0]], coverage)
    if final.margins is not None:
        margins = np.where(np.isnan(margins), final.margins.numpy(), margins)
    return torch.from_numpy(margins)
