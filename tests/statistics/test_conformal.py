"""Conformal margins, intervals and sets, against order statistics, simulation and MAPIE."""

import numpy as np
import pytest
from sklearn.linear_model import LinearRegression, LogisticRegression

from neuromtl.statistics.conformal import compute_conformal_quantile, compute_margin, create_intervals
from neuromtl.tasks import Task


@pytest.mark.parametrize(
    ("count", "coverage", "expected"), [(0, 0.9, np.nan), (8, 0.9, np.nan), (9, 0.9, 9), (40, 0.9, 37), (99, 0.8, 80)]
)
def test_the_quantile_has_the_finite_sample_rank_and_ignores_repeated_visits(count, coverage, expected):
    scores = np.random.default_rng(0).permutation(count) + 1.0
    groups = np.arange(count)
    np.testing.assert_equal(compute_conformal_quantile(scores, groups, coverage), expected)
    visits = groups.repeat(groups % 7 + 1)
    np.testing.assert_equal(compute_conformal_quantile(scores[visits], visits, coverage), expected)


def test_intervals_cover_new_families():
    generator = np.random.default_rng(0)
    groups = np.arange(12).repeat(np.arange(12) % 4 + 2)
    margins = []
    for _ in range(1000):
        errors = 0.8**0.5 * generator.normal(size=12)[groups] + 0.2**0.5 * generator.normal(size=len(groups))
        margins.append(compute_conformal_quantile(np.abs(errors), groups, 0.9))
    assert 0.9 <= (np.abs(generator.normal(size=(200, 1000))) <= margins).mean() <= 0.97


def test_intervals_agree_with_mapie():
    mapie = pytest.importorskip("mapie.regression")
    generator = np.random.default_rng(0)
    x = generator.normal(size=(120, 3))
    y = x[:, 0] + generator.normal(size=120)
    model = LinearRegression().fit(x[:40], y[:40])
    oracle = mapie.SplitConformalRegressor(model, confidence_level=0.9).conformalize(x[40:80], y[40:80])
    task = Task("age", "continuous")
    predictions = model.predict(x)[:, None]
    margin = compute_margin(task, y[40:80, None], predictions[40:80], np.arange(40), 0.9)
    intervals = create_intervals([task], predictions[80:], np.full(40, margin))
    np.testing.assert_allclose(np.stack([*intervals.values()], 1), oracle.predict_interval(x[80:])[1][..., 0])


def test_sets_agree_with_mapie_and_include_the_most_probable_class():
    mapie = pytest.importorskip("mapie.classification")
    generator = np.random.default_rng(0)
    x = generator.normal(size=(400, 3))
    y = (x + generator.normal(size=x.shape)).argmax(1)
    model = LogisticRegression().fit(x[:100], y[:100])
    oracle = mapie.SplitConformalClassifier(model, confidence_level=0.9).conformalize(x[100:140], y[100:140])
    classes = [Task("dx", "multiclass", label=label) for label in "abc"]
    probabilities = model.predict_proba(x)
    margin = compute_margin(classes[0], np.eye(3)[y[100:140]], probabilities[100:140], np.arange(40), 0.9)
    sets = create_intervals(classes, probabilities[140:], np.full(260, margin))["prediction_set"]
    expected = oracle.predict_set(x[140:])[1][..., 0] | np.eye(3, dtype=bool)[probabilities[140:].argmax(1)]
    np.testing.assert_array_equal([[label in text for label in "abc"] for text in sets], expected)
