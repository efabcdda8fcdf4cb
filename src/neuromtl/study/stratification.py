"""Folds that are balanced on several targets at once, each of which may have missing values."""

import numpy as np
import pandas as pd

from neuromtl.tasks import Task


def assign_balanced_folds(
    targets: np.ndarray, tasks: tuple[Task, ...], group: np.ndarray, order: np.ndarray, fold_count: int
) -> np.ndarray:
    """Return ``[subject]`` fold indices that balance the strata of ``[subject, task]`` ``targets`` (NaN if missing).

    ``group`` holds the ``[subject]`` group indices, and ``order`` lists the groups in assignment order. Each
    ``fold_count`` consecutive groups go to different folds, by the assignment that adds least to the chi-squared
    imbalance of all tasks and their strata. That weighs a subject by how rare its strata are.
    """
    # This import takes 0.3 s, and a study with one target per subject does not need it.
    from scipy.optimize import linear_sum_assignment

    indicators = []
    for task, target in zip(tasks, targets.T, strict=True):
        observed = ~np.isnan(target)
        strata = np.full(len(target), np.nan)
        strata[observed] = task.kind.compute_strata(target[observed])
        indicators += [observed[:, None], pd.get_dummies(strata).to_numpy(float)]
    subject_counts = np.hstack(indicators)
    group_counts = np.zeros((len(order), subject_counts.shape[1]))
    np.add.at(group_counts, group, subject_counts / np.sqrt(np.count_nonzero(subject_counts, 0).clip(1)))
    fold_counts = np.zeros((fold_count, group_counts.shape[1]))
    fold = np.empty(len(order), int)
    for start in range(0, len(order), fold_count):
        groups = order[start : start + fold_count]
        fold[groups] = linear_sum_assignment(group_counts[groups] @ fold_counts.T)[1]
        fold_counts[fold[groups]] += group_counts[groups]
    return fold[group]
