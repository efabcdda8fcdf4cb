"""The partial confounding test, against simulated nulls, least squares and mlconfound."""

import numpy as np
import pytest
from scipy import stats

from neuromtl.statistics.confounding import compute_confounding_tests


def simulate(rng, subject_count, kind, has_families=False, effect=0.0):
    """Return the test's arguments. Scores and covariates depend on the target, and on each other by ``effect``."""
    families = np.arange(subject_count) // (2 if has_families else 1)

    def draw_noise(column_count=1):
        shared, individual = rng.normal(size=(2, subject_count, column_count))
        return 0.9 * shared[families] + 0.44 * individual

    target = draw_noise()[:, 0]
    if kind != "continuous":
        target = np.digitize(target, [0.3] if kind == "binary" else [-0.5, 0.5]).astype(float)
    trend = (2 * np.sin(2 * target) + target**2)[:, None]
    scale = np.exp(np.tanh(target))[:, None]
    noise = draw_noise(3 if kind == "multiclass" else 1) * scale
    covariates = {
        "numeric": trend + draw_noise() * scale + effect * noise[:, :1],
        "categorical": np.eye(3)[np.digitize((trend + 2 * draw_noise() + effect * noise)[:, 0], [0, 1.5])],
    }
    return trend + noise, target, kind != "continuous", covariates, families, np.zeros(subject_count, int)


@pytest.mark.parametrize("kind", ["binary", "multiclass", "continuous"])
@pytest.mark.parametrize(("subject_count", "has_families"), [(30, False), (40, True), (150, True)])
def test_true_nulls_are_rejected_at_most_at_the_nominal_rate(kind, subject_count, has_families):
    rng = np.random.default_rng(0)
    draws = [compute_confounding_tests(*simulate(rng, subject_count, kind, has_families)) for _ in range(80)]
    limit = stats.binom.ppf(0.999, len(draws), 0.05)
    for name in ("numeric", "categorical"):
        assert sum(tests[name].p <= 0.05 for tests in draws if name in tests) <= limit
    assert sum(any(test.p_holm <= 0.05 for test in tests.values()) for tests in draws) <= limit


@pytest.mark.parametrize("kind", ["binary", "multiclass", "continuous"])
def test_planted_dependence_is_found(kind):
    tests = compute_confounding_tests(*simulate(np.random.default_rng(0), 150, kind, effect=1.5))
    assert [test.p_holm <= 0.01 for test in tests.values()] == [True, True]


def test_binary_target_agrees_with_least_squares_on_the_observed_subjects():
    rng = np.random.default_rng(0)
    target = np.arange(80) % 2.0
    covariate = target + rng.normal(size=80)
    scores = target + 0.15 * covariate + rng.normal(size=80)
    covariate[:10] = np.nan
    scores[10:20] = np.nan
    covariates = {"iq": covariate[:, None], "target": target[:, None], "absent": np.full((80, 1), np.nan)}
    tests = compute_confounding_tests(scores[:, None], target, True, covariates, np.arange(80), np.zeros(80, int))
    design = np.eye(2)[target[20:].astype(int)]
    values = np.column_stack([scores, covariate])[20:]
    r2 = np.corrcoef((values - design @ np.linalg.lstsq(design, values)[0]).T)[0, 1] ** 2
    assert list(tests) == ["iq"]
    assert tests["iq"].subjects == 60
    assert tests["iq"].partial_r2 == pytest.approx(r2)
    assert tests["iq"].p == pytest.approx(stats.f.sf(57 * r2 / (1 - r2), 1, 57), abs=0.05)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("is_categorical", [True, False])
@pytest.mark.parametrize("effect", [0.0, 0.6])
def test_decisions_agree_with_mlconfound(is_categorical, effect):
    oracle = pytest.importorskip("mlconfound.stats")
    rng = np.random.default_rng(0)
    target = np.arange(150) % 2.0 if is_categorical else rng.normal(size=150)
    covariate = target + rng.normal(size=150)
    scores = target + effect * covariate + rng.normal(size=150)
    keys = {"cat_y": is_categorical, "cond_dist_method": "linear", "num_perms": 200, "progress": False, "n_jobs": 1}
    expected = oracle.partial_confound_test(target, scores, covariate, random_state=0, **keys)
    arguments = is_categorical, {"iq": covariate[:, None]}, np.arange(150), np.zeros(150, int)
    test = compute_confounding_tests(scores[:, None], target, *arguments)["iq"]
    assert (test.p <= 0.01) == (expected.p <= 0.01) == bool(effect)
