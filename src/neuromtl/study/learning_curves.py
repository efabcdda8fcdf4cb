"""Learning curves: every fold is retrained on subsets of its training subjects, and tested on the same test set."""

from collections import defaultdict
from dataclasses import replace
from itertools import groupby

import numpy as np
import pandas as pd

from neuromtl.data.cohort import Cohort
from neuromtl.errors import InputError
from neuromtl.fits import Split, derive_seed
from neuromtl.statistics.metrics import WITHOUT_BORROWING_COLUMN, compute_metrics, remove_borrowing, summarise_metrics
from neuromtl.statistics.run_metrics import LearningCurvePoint
from neuromtl.study.fitting.results import FoldResult, filter_scored_folds
from neuromtl.study.folds import check_trainable, sort_groups_by_stratum
from neuromtl.study.outputs.tables import create_predictions_table
from neuromtl.tasks import group_by_name


def create_learning_curve_splits(cohort: Cohort, folds: list[Split], sizes: tuple[int, ...] | None) -> list[Split]:
    """Return a split per size and outer fold, training on a stratified sample; ``InputError`` if a size is unusable."""
    scored_folds = [fold for fold in folds if fold.role == "score"]
    groups = cohort.subjects["group"].to_numpy()
    max_size = min(int(fold.train.sum()) for fold in scored_folds)
    if max(sizes or [0]) > max_size:
        raise InputError(f"cv.train_sizes={sizes}: a size may be at most {max_size:,}, the smallest training set.")
    splits = []
    for size in sorted(set(sizes or ())):
        for fold in scored_folds:
            rows = np.flatnonzero(fold.train)
            seed = derive_seed(fold.seed, 4, size)
            rng = np.random.default_rng(seed)
            group = pd.factorize(groups[rows])[0]
            order = sort_groups_by_stratum(cohort.targets[rows], cohort.tasks, group, rng)
            count = max(1, round(size * len(order) / len(rows)))
            selected = order[((np.arange(count) + rng.random()) * len(order) / count).astype(int)]
            train = np.isin(np.arange(len(cohort)), rows[np.isin(group, selected)])
            check_trainable(cohort, train, f"A training set of {size:,} in cv.train_sizes")
            splits.append(replace(fold, train=train, seed=seed, role="curve", size=size))
    return splits


def score_learning_curves(
    cohort: Cohort, results: list[FoldResult], by_site: bool
) -> tuple[pd.DataFrame | None, dict[str, list[LearningCurvePoint]]]:
    """Return ``(scores by task, training size and fold, {task name: a point per size})``, or ``(None, {})``."""
    curve_results = [result for result in results if result.split.role == "curve"]
    if not curve_results:
        return None, {}
    by_size = {size: list(group) for size, group in groupby(curve_results, lambda result: result.split.size)}
    full_size = round(np.mean([result.split.train.sum() for result in filter_scored_folds(results)]))
    fold_rows = []
    curves = defaultdict(list)
    for size, size_results in [*by_size.items(), (None, filter_scored_folds(results))]:
        by_task = create_predictions_table(cohort, size_results).groupby("task")
        for task, _ in group_by_name(cohort.tasks):
            table = by_task.get_group(task.name)
            metric = task.kind.primary_metric
            versions = {"score": table} | (
                {WITHOUT_BORROWING_COLUMN: remove_borrowing(table)} if WITHOUT_BORROWING_COLUMN in table else {}
            )
            means = {name: summarise_metrics(task, rows, by_site)[metric].mean for name, rows in versions.items()}
            point = LearningCurvePoint(
                size or full_size, means["score"], means.get(WITHOUT_BORROWING_COLUMN), explicit_keys=tuple(means)
            )
            curves[task.name].append(point)
            for (repeat, fold), indices in table.groupby(["repeat", "fold"]).indices.items() if size else ():
                scores = {name: compute_metrics(task, rows.iloc[indices])[metric] for name, rows in versions.items()}
                fold_rows.append({"task": task.name, "train_size": size, "repeat": repeat, "fold": fold} | scores)
    return pd.DataFrame(fold_rows).sort_values("task", kind="stable"), dict(curves)
