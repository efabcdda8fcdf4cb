"""Permutations of the targets, and the p-values from the scores of the fits trained on them."""

from collections import defaultdict

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from neuromtl.data.cohort import Cohort
from neuromtl.fits import Split, derive_seed
from neuromtl.statistics.estimates import score_over_sites, score_repeats
from neuromtl.statistics.multiplicity import SIGNIFICANCE_LEVEL
from neuromtl.statistics.patterns import centre_within_sites
from neuromtl.statistics.results import PermutationTest
from neuromtl.tasks import group_by_name

#: Shuffles that correlate more than this with the true labels, within sites, leave the test too little power.
MAX_RETAINED_CORRELATION = 0.5


def is_permuted(fold: Split) -> bool:
    """Return whether a permutation test retrains on the split ``fold``: only the outer folds of the first repeat."""
    return fold.role == "score" and fold.repeat == 0


def find_exchangeable_groups(cohort: Cohort, fold: np.ndarray, side: np.ndarray) -> list[np.ndarray]:
    """Return one ``[family, member]`` array of subject indices per set of families that may swap targets.

    Equally sized families swap whole, within one site and one value of the ``[subject]`` codes ``side`` (such as
    train/test) and ``fold``. Folds are balanced on the true targets, so permuting across them would unbalance only the
    null and lower its scores. Families without a partner in their fold, as in leave-one-out, swap across folds.
    """
    strata = cohort.subjects[["cohort", "site"]].assign(side=side, fold=fold)
    missing_pattern = np.unique(np.isnan(cohort.targets), axis=0, return_inverse=True)[1].ravel()
    unmatched = list(cohort.subjects.groupby("group", sort=False).indices.values())
    exchangeable = []
    for columns in (["cohort", "site", "side", "fold"], ["cohort", "site", "side"]):
        stratum = strata.groupby(columns).ngroup().to_numpy()
        sets = defaultdict(list)
        for rows in unmatched:
            members = rows[np.lexsort([missing_pattern[rows], stratum[rows]])] if len(rows) > 1 else rows
            sets[tuple(stratum[members])].append(members)
        exchangeable += [np.array(groups) for groups in sets.values() if len(groups) > 1]
        unmatched = [groups[0] for groups in sets.values() if len(groups) == 1]
    return exchangeable


def shuffle_targets(cohort: Cohort, fold: np.ndarray, side: np.ndarray, count: int, seed: int) -> np.ndarray:
    """Return ``[1 + count, subject, task]``: the true targets, then permutations that keep the same missing values.

    All tasks share each permutation, which stays within sites and the ``[subject]`` codes ``side`` and, where it
    can, ``fold``. Families move whole.
    """
    targets = np.tile(cohort.targets, (count + 1, 1, 1))
    rng = np.random.default_rng(derive_seed(seed, 0, 0, 0))
    is_missing = np.isnan(cohort.targets)
    task_sets = defaultdict(list)
    for index, task_is_missing in enumerate(is_missing.T):
        task_sets[task_is_missing.tobytes()].append(index)
    for groups in find_exchangeable_groups(cohort, fold, side) if count else ():
        permutation = rng.permuted(np.tile(np.arange(len(groups)), (count, 1)), axis=1)
        for indices in task_sets.values():
            sources = groups[_restrict_permutation(permutation, is_missing[groups, indices[0]])]
            targets[1:, groups[..., None], indices] = cohort.targets[sources[..., None], indices]
    return targets


def _restrict_permutation(permutation: np.ndarray, is_missing: np.ndarray) -> np.ndarray:
    """Return ``[permutation, group]`` indices, redirected to groups with the same ``[group, member]`` missing values.

    Each cycle is followed to the next such group, so a uniform permutation stays uniform among those groups.
    """
    if not is_missing.any():
        return permutation
    pattern = np.unique(is_missing, axis=0, return_inverse=True)[1].ravel()
    restricted = permutation.copy()
    shuffle, group = np.nonzero(pattern[restricted] != pattern)
    while len(group):
        restricted[shuffle, group] = permutation[shuffle, restricted[shuffle, group]]
        mismatched = pattern[restricted[shuffle, group]] != pattern[group]
        shuffle = shuffle[mismatched]
        group = group[mismatched]
    return restricted


def create_permuted_targets(cohort: Cohort, folds: list[Split], count: int, seed: int) -> Tensor:
    """Return ``[1 + count, subject, task]``: the true targets, then permutations within sites and repeat 0's folds."""
    fold = np.zeros(len(cohort), int)
    for fold_number, split in enumerate(filter(is_permuted, folds), 1):
        fold += fold_number * split.test
    return torch.from_numpy(shuffle_targets(cohort, fold, fold > 0, count, seed))


def compute_permutation_tests(
    cohort: Cohort, targets: Tensor, folds: list[Split], scores: list[Tensor], by_site: bool
) -> dict[str, PermutationTest]:
    """Return, by task name, the permutation test of each task whose observed primary metric is defined.

    Args:
        targets: ``[permutation, subject, task]``, with the true targets first.
        folds: the folds of the first repeat.
        scores: each fold's ``[permutation, pair]`` model outputs, for its test (subject, task) pairs with a target.
        by_site: whether the metric is averaged over sites instead of pooled over subjects.
    """
    pairs = [np.nonzero(~np.isnan(cohort.targets) & fold.test[:, None]) for fold in folds]
    subject, column = np.concatenate(pairs, axis=1)
    all_scores = torch.cat(scores, 1).numpy()
    tests = {}
    for task, columns in group_by_name(cohort.tasks):
        indices = np.flatnonzero(np.isin(column, columns)).reshape(-1, len(columns))
        labels = targets.numpy()[:, subject[indices], column[indices]]
        sample = task.kind.create_sample(labels, all_scores[:, indices])
        subjects = cohort.subjects.iloc[subject[indices[:, 0]]]
        if by_site:
            values = score_over_sites(task.kind.primary_metric, sample, [*subjects.groupby("site").indices.values()])[0]
        else:
            values = score_repeats(task.kind.primary_metric, sample)[0]
        if np.isfinite(values[0]):
            tests[task.name] = PermutationTest(
                metric=task.kind.primary_metric,
                observed=float(values[0]),
                null_mean=float(np.nanmean(values[1:])) if np.isfinite(values[1:]).any() else None,
                # A permutation whose score is undefined counts against the model.
                p=float(np.mean(~(values < values[0] - 1e-12))),
                count=len(values) - 1,
                informative=_is_informative(labels, subjects),
            )
    return tests


def _is_informative(labels: np.ndarray, subjects: pd.DataFrame) -> bool:
    """Return whether permuted ``labels`` ``[permutation, subject, column]`` differ enough from row 0 to give power."""
    site = torch.tensor(subjects.groupby(["cohort", "site"]).ngroup().to_numpy())
    centred = centre_within_sites(torch.tensor(labels).movedim(1, 0), site).movedim(0, 1).flatten(1).numpy()
    products = centred @ centred[0]
    # A target that is constant within each site has no evidence beyond site, which is what the test then says.
    if not products[0]:
        return True
    correlations = products[1:] / products[0]
    return bool(
        correlations.mean() <= MAX_RETAINED_CORRELATION and np.mean(correlations > 1 - 1e-9) <= SIGNIFICANCE_LEVEL
    )
