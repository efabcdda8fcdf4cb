"""Held-out scores of training subjects for a model that runs no inner folds, to combine it with the covariates.

The other outer folds' predictions would leak, since their models trained on this fold's test subjects. A model trained
without half of the folds has seen no test subject of any of them, so two more fits serve a whole repeat.
"""

from itertools import groupby

import numpy as np
import torch

from neuromtl.data.cohort import Cohort
from neuromtl.fits import Split, derive_seed, get_prediction_indices
from neuromtl.statistics.covariates import collect_covariates
from neuromtl.study.design import Design
from neuromtl.study.fitting.decision_scores import average_by_task, find_discrete_outputs
from neuromtl.study.fitting.results import FoldResult, filter_scored_folds
from neuromtl.study.fitting.selection import needs_inner_folds
from neuromtl.study.folds import count_classes, find_unrelated_subjects, partition_subjects

#: The smallest fraction of a fold's training subjects on either side of a split that also serves other folds.
MIN_FRACTION = 0.25
#: The minimum number of unrelated subjects of each class or task that a stacking split trains on.
MIN_GROUP_COUNT = 2


def create_stacking_splits(cohort: Cohort, design: Design, folds: list[Split]) -> list[Split]:
    """Return splits for held-out outputs of training subjects; [] with inner folds, no regions or no covariates."""
    if needs_inner_folds(design, cohort.tasks) or cohort.regions is None or not _has_covariates(cohort):
        return []
    splits = []
    for _, repeat in groupby((fold for fold in folds if fold.role == "score"), lambda fold: fold.repeat):
        repeat_folds = list(repeat)
        middle = len(repeat_folds) // 2
        for block in filter(None, (repeat_folds[:middle], repeat_folds[middle:])):
            shared = _create_split(cohort, block, np.all([fold.train for fold in block], 0))
            unserved = [fold for fold in block if not _is_suitable(cohort, shared, fold)]
            if len(unserved) < len(block):
                splits.append(shared)
            for fold in unserved:
                half = partition_subjects(cohort, fold.train, "group", 2, derive_seed(fold.seed, 5))[0]
                splits.append(_create_split(cohort, [fold], half))
    return [split for split in splits if _is_trainable(cohort, split)]


def add_stacking_scores(cohort: Cohort, results: list[FoldResult]) -> None:
    """Set each outer fold's ``imaging`` (held-out outputs), if a stacking split trained within its training set."""
    membership = ~torch.from_numpy(cohort.targets).isnan()
    stacking_results = [result for result in results if result.split.role == "stacking"]
    for result in filter_scored_folds(results):
        train = result.split.train
        candidates = [
            other
            for other in stacking_results
            if other.split.repeat == result.split.repeat and not (other.split.train & ~train).any()
        ]
        if candidates:
            source = max(candidates, key=lambda other: (other.split.test & train).sum())
            imaging = torch.full(membership.shape, torch.nan, dtype=torch.float64)
            subject, task = get_prediction_indices(membership, source.split.test)
            is_train = torch.from_numpy(train)[subject]
            subject = subject[is_train]
            task = task[is_train]
            scores = source.decision_scores[:1, is_train]
            # An error in this fit's origin would shift all test subjects of the folds that it serves.
            means = average_by_task(scores, task, len(cohort.tasks))
            means = means.masked_fill(find_discrete_outputs(scores, task, cohort.tasks), 0)
            imaging[subject, task] = scores[0] - means[0, task]
            imaging[get_prediction_indices(membership, result.split.test)] = result.decision_scores[0]
            result.imaging = imaging[membership]


def _has_covariates(cohort: Cohort) -> bool:
    for task, target in zip(cohort.tasks, cohort.targets.T, strict=True):
        rows = np.flatnonzero(~np.isnan(target))
        if collect_covariates(cohort, task, rows, target[rows]).values:
            return True
    return False


def _create_split(cohort: Cohort, folds: list[Split], train: np.ndarray) -> Split:
    test = np.any([fold.train for fold in folds], 0) & find_unrelated_subjects(cohort, train)
    return Split(train, test, derive_seed(folds[0].seed, 5, len(folds)), "stacking", folds[0].repeat)


def _is_suitable(cohort: Cohort, split: Split, fold: Split) -> bool:
    min_side_size = min(split.train.sum(), (split.test & fold.train).sum())
    return bool(min_side_size >= MIN_FRACTION * fold.train.sum()) and _is_trainable(cohort, split)


def _is_trainable(cohort: Cohort, split: Split) -> bool:
    group_counts = (group_count for _, _, group_count, _ in count_classes(cohort, split.train))
    return bool(split.test.any()) and min(group_counts) >= MIN_GROUP_COUNT
