"""Pairwise AUROCs against scikit-learn, and their intervals on a true null."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import softmax
from sklearn.metrics import roc_auc_score

from neuromtl.statistics.class_pairs import score_class_pairs
from neuromtl.statistics.prediction_tables import create_task_scorer
from neuromtl.tasks import Task

TASK = Task("dx", "multiclass")


def score_pairs(classes, probabilities, families=None):
    class_count = probabilities.shape[-1]
    sample = TASK.kind.create_sample(np.eye(class_count)[classes], probabilities)
    subjects = pd.DataFrame({"group": range(len(classes)) if families is None else families, "site": ""})
    return score_class_pairs(create_task_scorer(TASK, sample, subjects, 1, False), list("abcd"[:class_count]))


def test_pairwise_aurocs_equal_scikit_learns_one_versus_one():
    generator = np.random.default_rng(0)
    classes = generator.choice(4, 90, p=[0.4, 0.3, 0.2, 0.1])
    probabilities = softmax(np.eye(4)[classes] + generator.standard_normal((2, 90, 4)), -1)
    pairs = score_pairs(classes, probabilities)
    expected = np.mean([roc_auc_score(classes, repeat, multi_class="ovo") for repeat in probabilities])
    assert len(pairs) == 6
    assert np.mean([pair.auroc.value for pair in pairs]) == pytest.approx(expected)
    mask = np.isin(classes, (1, 3))
    directed = [roc_auc_score(classes[mask] == k, repeat[mask, k]) for k in (1, 3) for repeat in probabilities]
    assert (pairs[4].first, pairs[4].second, pairs[4].subjects) == ("b", "d", mask.sum())
    assert pairs[4].auroc.value == pytest.approx(np.mean(directed))


def test_a_pair_with_an_absent_class_is_undefined():
    probabilities = softmax(np.random.default_rng(0).standard_normal((1, 20, 4)), -1)
    pairs = score_pairs(np.arange(20) % 2, probabilities)
    assert [pair.auroc.value is None for pair in pairs] == [False, *[True] * 5]


@pytest.mark.parametrize("family_size", [1, 2])
def test_intervals_cover_a_true_null_at_36_subjects(family_size):
    generator = np.random.default_rng(0)
    families = np.arange(36) // family_size
    is_covered = []
    for _ in range(150):
        logits = generator.standard_normal((36, 3))[families] + 0.3 * generator.standard_normal((1, 36, 3))
        pairs = score_pairs(families % 3, softmax(logits, -1), families)
        is_covered += [pair.auroc.low <= 0.5 <= pair.auroc.high for pair in pairs]
    assert 0.92 <= np.mean(is_covered) <= 0.99
