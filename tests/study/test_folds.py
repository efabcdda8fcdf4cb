from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from neuromtl.errors import InputError
from neuromtl.study.folds import Column, KFold, assign_folds
from neuromtl.tasks import Task
from tests.studies import create_small_cohort


def assign_families(cohort, seed):
    families = np.random.default_rng(seed).integers(len(cohort) * 2 // 3, size=len(cohort))
    return replace(cohort, subjects=cohort.subjects.assign(group=families.astype(str)))


@pytest.mark.parametrize("seed", range(5))
def test_folds_partition_subjects_and_balance_labels(seed):
    cohort = create_small_cohort(subjects=101 + 13 * seed, seed=seed)
    first, second = KFold(folds=3 + seed, repeats=2).assign(cohort, seed)
    label = np.nan_to_num(cohort.targets, nan=2) @ [1, 3]
    counts = pd.crosstab(label, first)
    assert counts.shape[1] == 3 + seed
    assert (counts.max(axis=1) - counts.min(axis=1)).max() <= 1
    assert (pd.crosstab(first, second) > 0).sum(axis=1).min() > 1


def test_repeats_differ_when_many_targets_make_every_subject_unique():
    targets = np.random.default_rng(0).standard_normal((100, 12))
    tasks = tuple(Task(f"score_{index}", "continuous") for index in range(12))
    first, second = (assign_folds(targets, tasks, np.arange(100), 10, seed) for seed in (0, 1))
    # Independent partitions share about 2 or 3 of a fold's 10 subjects with its closest match, and equal ones all 10.
    assert pd.crosstab(first, second).max(axis=1).mean() < 4


def test_a_sites_training_labels_do_not_predict_its_test_labels_on_noise():
    cohort, rng, products = create_small_cohort(subjects=100), np.random.default_rng(0), []
    sites = np.arange(100) % 10
    cohort = replace(cohort, tasks=cohort.tasks[:1], subjects=cohort.subjects.assign(site=sites.astype(str)))
    for seed in range(300):
        labels = rng.permutation(100) % 2
        (folds,) = KFold(folds=5, repeats=1).assign(replace(cohort, targets=labels[:, None] * 1.0), seed)
        is_training_peer = (sites == sites[:, None]) & (folds != folds[:, None])
        signs = 2 * labels - 1
        products.append(np.mean(signs * (is_training_peer @ signs)))
    # Folds that balance site within each label give about 0.6, and the standard error is 0.025.
    assert abs(np.mean(products)) < 0.1


@pytest.mark.parametrize("cv", [KFold(folds=4, repeats=2), Column(column="Fold")])
@pytest.mark.parametrize("seed", range(3))
def test_a_family_is_never_in_both_the_training_and_test_sets(cv, seed):
    cohort = assign_families(create_small_cohort(), seed)
    group = cohort.subjects["group"].to_numpy()
    final, *folds = cv.split(cohort, seed)
    assert final.train.all()
    assert (sum(fold.test for fold in folds if fold.repeat == 0) == 1).all()
    for fold in folds:
        assert not set(group[fold.train]) & set(group[fold.test])
        inner = cv.partition_training_set(cohort, fold.train, 3, fold.seed)
        assert (sum(inner) == fold.train).all()
        assert not any(set(group[test_mask]) & set(group[fold.train & ~test_mask]) for test_mask in inner)


def test_a_fold_column_with_a_missing_value_or_a_one_class_training_set_is_refused():
    cohort = create_small_cohort()
    with pytest.raises(InputError, match="lacks cases or controls"):
        Column(column="case").split(cohort, 0)
    cohort.columns.loc[3, "fold"] = "n/a"
    with pytest.raises(InputError, match="empty for subject sim0-0004"):
        Column(column="fold").split(cohort, 0)
