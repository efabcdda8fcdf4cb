"""Scores between and within people, and the ICC. ``python tests/statistics/test_visits.py N`` prints error rates."""

import sys

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from sklearn.metrics import roc_auc_score

from neuromtl.statistics.intervals import Uncertainty
from neuromtl.statistics.prediction_tables import create_task_scorer
from neuromtl.statistics.visits import compute_icc, score_visits
from neuromtl.tasks import Task


def score_arrays(target, prediction, persons, families=None, kind="continuous", fold_count=1, tested_mask=None):
    task = Task("score", kind)
    groups = persons if families is None else families
    subjects = pd.DataFrame({"subject": "s", "cohort": "c", "site": "a", "person": persons, "group": groups})
    sample = task.kind.create_sample(target[:, None] * 1.0, prediction[None, :, None])
    sample = type(sample)(**vars(sample) | {"tested_mask": tested_mask})
    return score_visits(create_task_scorer(task, sample, subjects, fold_count, by_site=False), subjects)


def simulate_visits(generator, person_count, family_size=1, change=0.0, kind="continuous", fold_count=1):
    """Return the scores of 2 or 3 visits each, where predictions follow a person's level and have an ICC of 2/3."""
    persons = np.repeat(np.arange(person_count), generator.integers(2, 4, person_count))
    families = persons // family_size
    visits = np.arange(len(persons)) - np.searchsorted(persons, persons)
    level = 0.8 * generator.normal(size=person_count)[families] + 0.6 * generator.normal(size=person_count)[persons]
    # Relatives share half of the variance of each visit's deviation.
    shared = generator.normal(size=(2, person_count, 3))[:, families, visits]
    state, noise = (shared + generator.normal(size=shared.shape)) / 2
    target = level + 2 * state
    prediction = level + change * state + np.sqrt(1 - change**2) * noise
    return score_arrays(target > 0 if kind == "binary" else target, prediction, persons, families, kind, fold_count)


def test_icc_equals_the_published_example():
    # Shrout and Fleiss (1979), tables 2 to 4: mean squares of 11.24 and 6.26, and ICC(1,1) = 0.17.
    ratings = np.array([[9, 2, 5, 8], [6, 1, 3, 2], [8, 4, 6, 8], [7, 1, 2, 6], [10, 5, 6, 9], [6, 2, 4, 7]], float)
    persons = np.repeat(np.arange(6), 4)
    icc = compute_icc(ratings.reshape(1, -1), persons, Uncertainty(persons, 1))
    assert icc.value == pytest.approx((11.24 - 6.26) / (11.24 + 3 * 6.26), abs=1e-3)


def test_icc_interval_approaches_the_exact_f_interval():
    generator = np.random.default_rng(0)
    values = generator.normal(size=(400, 1)) + generator.normal(size=(400, 3))
    persons = np.repeat(np.arange(400), 3)
    ratios = stats.f_oneway(*values).statistic / np.array([1, *stats.f.ppf([0.975, 0.025], 399, 800)])
    icc = compute_icc(values.reshape(1, -1), persons, Uncertainty(persons, 1))
    assert [icc.value, icc.low, icc.high] == pytest.approx((ratios - 1) / (ratios + 2), abs=0.005)


def test_correlations_equal_those_of_person_means_and_deviations_in_tested_scans():
    generator = np.random.default_rng(0)
    table = pd.DataFrame(generator.normal(size=(90, 2)), generator.integers(0, 40, 90))
    tested_mask = table.index > 3
    visits = score_arrays(*table.to_numpy().T, table.index.to_numpy(), tested_mask=tested_mask[None])
    grouped = table[tested_mask].groupby(level=0)
    assert visits.between.value == pytest.approx(grouped.mean().corr().iloc[0, 1])
    deviations = table[tested_mask].to_numpy() - grouped.transform("mean").to_numpy()
    assert visits.within.value == pytest.approx(np.corrcoef(deviations.T)[0, 1])
    assert (visits.between.people, visits.within.people) == (len(grouped), (grouped.size() > 1).sum())


def test_aurocs_equal_those_of_scikit_learn():
    generator = np.random.default_rng(0)
    target = generator.integers(0, 2, (60, 3))
    prediction = generator.random((60, 3)).round(1)
    visits = score_arrays(target.ravel(), prediction.ravel(), np.repeat(np.arange(60), 3), kind="binary")
    changing = target.std(1) > 0
    assert visits.within.value == pytest.approx(np.mean([*map(roc_auc_score, target[changing], prediction[changing])]))
    expected = roc_auc_score(target[~changing, 0], prediction[~changing].mean(1))
    assert visits.between.value == pytest.approx(expected, abs=0.02)


def test_a_stable_target_has_no_score_within_people_and_few_people_have_none():
    generator = np.random.default_rng(0)
    persons = np.repeat(np.arange(10), 3)
    target = generator.normal(size=10)[persons]
    assert score_arrays(target, generator.normal(size=30), persons).within is None
    assert score_arrays(target[3:], generator.normal(size=27), persons[3:]) is None
    assert score_arrays(target, np.full(30, 0.1), persons).icc.value is None


def measure_rates(draw_count, *arguments, **keys):
    """Return the fractions of draws that claim change within people, and whose ICC interval contains the truth."""
    generator = np.random.default_rng(0)
    chance = 0.5 if keys.get("kind") == "binary" else 0
    draws = [simulate_visits(generator, *arguments, **keys) for _ in range(draw_count)]
    claims = [bool(item.within and item.within.exceeds(chance)) for item in draws]
    return np.mean(claims), np.mean([item.icc.low <= 2 / 3 <= item.icc.high for item in draws])


@pytest.mark.parametrize(("kind", "family_size"), [("continuous", 2), ("binary", 1)])
def test_no_change_is_claimed_where_only_people_differ(kind, family_size):
    claim_rate, coverage = measure_rates(60, 30, family_size, kind=kind)
    assert claim_rate <= 0.05
    assert coverage >= 0.92


def test_a_planted_change_is_found_in_30_people():
    assert measure_rates(20, 30, change=0.7, fold_count=10)[0] >= 0.9


if __name__ == "__main__":
    for kind, family_size in (("continuous", 1), ("continuous", 3), ("binary", 1), ("binary", 3)):
        print(kind, family_size, measure_rates(int(sys.argv[1]), 30, family_size, kind=kind))
