"""Scores, intervals and tests at the sizes where pooling folds, tiny sites and missing targets distort them."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.linear_model import LinearRegression, Ridge
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import LeaveOneOut
from sklearn.neighbors import KNeighborsClassifier
from sklearn.tree import DecisionTreeClassifier

from neuromtl import Cohort, Design
from neuromtl.statistics.estimates import estimate_site_mean, estimate_within_strata
from neuromtl.statistics.findings import determine_verdict
from neuromtl.statistics.intervals import Uncertainty
from neuromtl.statistics.permutations import create_permuted_targets
from neuromtl.statistics.prediction_tables import create_scorer_from_table
from neuromtl.statistics.run_metrics import RunMetrics
from neuromtl.statistics.serialization import from_json, to_json
from neuromtl.study.folds import KFold
from neuromtl.tasks import Task
from neuromtl.tasks.metrics import Sample
from tests.studies import run_study

FIVE_FOLDS = {"name": "kfold", "folds": 5}


def create_cohort(x, y, **columns):
    """Return a cohort of tabular features."""
    return Cohort.from_arrays(x, pd.DataFrame({"y": y, **columns}), target="y")


def create_design(model, cv=FIVE_FOLDS, **keys):
    return Design("pearson", model, cv, {"precision": 64}, stability=False, **keys)


def test_a_decision_score_is_the_prediction_standardised_by_the_training_predictions(tmp_path):
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(40, 4)).astype(np.float32), rng.normal(size=40)
    rows = run_study(create_cohort(x, y), create_design("regression"), tmp_path).predictions
    for fold in rows["fold"].unique():
        test = (rows["fold"] == fold).to_numpy()
        predicted = LinearRegression().fit(x[~test].astype(float), y[~test]).predict(x)
        expected = (predicted[test] - predicted[~test].mean()) / predicted[~test].std()
        np.testing.assert_allclose(rows["decision_score"][test], expected, atol=1e-6)


def test_the_default_model_scales_by_its_leave_one_out_scores_without_their_intercepts(tmp_path):
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(20, 64)).astype(np.float32).astype(float), rng.normal(size=20)
    design = create_design({"name": "centralized_ridge", "alpha": 1}, inner_score=True)
    rows = run_study(create_cohort(x, y), design, tmp_path).predictions
    test = (rows["fold"] == "0").to_numpy()

    def predict_deviations(train_x, train_y, new_x):
        return Ridge(64).fit(train_x, train_y).predict(new_x) - train_y.mean()

    train_x, train_y = x[~test], y[~test]
    held_out = [
        predict_deviations(train_x[train], train_y[train], train_x[left_out])
        for train, left_out in LeaveOneOut().split(train_x)
    ]
    expected = predict_deviations(train_x, train_y, x[test]) / np.std(held_out, ddof=1)
    np.testing.assert_allclose(rows["decision_score"][test], expected, atol=1e-6)


def test_scores_of_noise_are_at_chance_where_pooled_predictions_are_far_below_it(tmp_path):
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.normal(size=(30, 40))).add_prefix("y").assign(row=range(30))
    tasks = [{"column": name} for name in table.columns[:-1]]
    cohort = Cohort.from_arrays(rng.normal(size=(30, 500)), table, tasks=tasks)
    run = run_study(cohort, create_design("centralized_ridge", {"name": "column", "column": "row"}), tmp_path)
    by_task = run.predictions.groupby("task")
    reported = run.scores.query("metric == 'pearson_r'").set_index("task")["mean"]
    expected = by_task.apply(lambda rows: rows["target"].corr(rows["decision_score"]))
    pd.testing.assert_series_equal(reported.sort_index(), expected, check_names=False)
    assert abs(reported.mean()) < 0.1
    assert by_task.apply(lambda rows: rows["target"].corr(rows["prediction"])).mean() < -0.25


def test_a_model_that_predicts_its_training_mean_has_no_r(tmp_path):
    rng = np.random.default_rng(0)
    design = create_design({"name": "sklearn", "estimator": "DummyRegressor"})
    run = run_study(create_cohort(rng.normal(size=(30, 4)), rng.normal(size=30)), design, tmp_path)
    assert (run.predictions["decision_score"] == 0).all()
    assert run.metrics()["assessment"]["y"]["verdict"] == "undefined"


@pytest.mark.parametrize(
    ("model", "is_binary"),
    [(DecisionTreeClassifier(), True), (KNeighborsClassifier(1), True), (GaussianProcessRegressor(), False)],
    ids=repr,
)
def test_a_model_that_memorises_its_training_labels_is_not_above_chance_on_noise(model, is_binary, tmp_path):
    rng = np.random.default_rng(0)
    targets = rng.random((20, 10)).argsort(0) % 2 if is_binary else rng.normal(size=(20, 10))
    table = pd.DataFrame(targets).add_prefix("y").assign(row=range(20))
    tasks = [{"column": name} for name in table.columns[:-1]]
    cohort = Cohort.from_arrays(rng.normal(size=(20, 20)), table, tasks=tasks)
    design = create_design(model, {"name": "column", "column": "row", "inner_folds": 2})
    scores = run_study(cohort, design, tmp_path).scores.query("metric in ('auroc', 'pearson_r')")["mean"]
    assert scores.mean() < (0.58 if is_binary else 0.15)


def test_groups_that_are_whole_sites_do_not_change_the_interval_over_sites():
    rng = np.random.default_rng(0)
    site = np.repeat(range(7), [30] * 5 + [6, 8])
    table = pd.DataFrame({"subject": range(164), "site": site, "fold": site, "repeat": 0})
    table = table.assign(target=np.arange(164) % 2, prediction=rng.random(164))
    by_subject, by_site = (
        create_scorer_from_table(Task("y", "binary"), table.assign(group=group), by_site=True).compute_intervals()
        for group in (table["subject"], site)
    )
    assert to_json(by_site["auroc"]) == pytest.approx(to_json(by_subject["auroc"]))


def create_sparse_targets(rng, subject_count, observed_fractions):
    values = rng.normal(size=(subject_count, len(observed_fractions)))
    table = pd.DataFrame(np.where(rng.random(values.shape) < observed_fractions, values, np.nan))
    table = table.add_prefix("y")
    tasks = [{"column": name} for name in table]
    return Cohort.from_arrays(rng.normal(size=(subject_count, 4)), table, tasks=tasks)


def test_folds_are_balanced_on_a_rare_target_that_comes_last():
    cohort = create_sparse_targets(np.random.default_rng(0), 500, [1, 0.9, 0.9, 0.8, 0.5, 0.3, 0.12])
    rare = cohort.targets[:, -1]
    for fold in KFold(repeats=3).assign(cohort, 0):
        assert np.ptp(np.bincount(fold)) == 0
        assert np.ptp(np.bincount(fold, ~np.isnan(rare))) <= 2
        assert np.ptp(np.bincount(fold, rare > np.nanmedian(rare))) <= 2


@pytest.mark.parametrize("fold_count", [10, 100])
def test_each_target_is_shuffled_with_any_missingness_and_fold_size(fold_count):
    cohort = create_sparse_targets(np.random.default_rng(0), 100, [1, *[0.75] * 15])
    cohort = replace(cohort, columns=cohort.columns.assign(fold=[str(row % fold_count) for row in range(100)]))
    folds = Design(cv={"name": "column", "column": "fold"}).cv.split(cohort, 0)
    targets = create_permuted_targets(cohort, folds, 50, 0).numpy()
    np.testing.assert_array_equal(np.sort(targets, 1), np.broadcast_to(np.sort(targets[0], 0), targets.shape))
    assert (np.isnan(targets) == np.isnan(cohort.targets)).all()
    assert (targets[1:] == targets[0]).mean((0, 1)).max() < 0.15


def test_a_test_in_which_few_subjects_can_exchange_labels_does_not_change_the_verdict(tmp_path):
    rng = np.random.default_rng(0)
    y = rng.normal(size=60)
    sites = [f"site{max(row, 5)}" for row in range(60)]
    table = pd.DataFrame({"y": y, "site": sites})
    cohort = Cohort.from_arrays(y[:, None] + rng.normal(size=(60, 4)), table, target="y", site="site")
    metrics = run_study(cohort, create_design("ridge", permutations=39), tmp_path).metrics()
    metrics = from_json(RunMetrics, metrics)
    test, assessment = metrics.permutations["y"], metrics.assessment["y"]
    assert not test.informative
    assert determine_verdict(assessment, replace(test, p=0.5)) == "beats"
    assert determine_verdict(assessment, replace(test, p=0.5, informative=True)) == "mixed"


@pytest.mark.parametrize("metric", ["auroc", "pearson_r"])
@pytest.mark.parametrize("estimator", [estimate_site_mean, estimate_within_strata])
@pytest.mark.parametrize("sizes", [[30, 20, *[3] * 8], [2] * 30, [12] * 4])
def test_intervals_over_tiny_sites_cover_chance(metric, estimator, sizes):
    rng, count = np.random.default_rng(0), sum(sizes)
    sites = np.split(np.arange(count), np.cumsum(sizes)[:-1])
    uncertainty, chance = Uncertainty(np.arange(count), 1), 0.5 * (metric == "auroc")
    covered = []
    for _ in range(300):
        target = rng.integers(2, size=count) * 1.0 if metric == "auroc" else rng.normal(size=count)
        scores = rng.normal(size=(1, count))
        interval = uncertainty.compute_interval(estimator(metric, Sample(target, scores, scores > 0), sites), metric)
        covered.append(interval.low <= chance <= interval.high)
    assert 0.92 <= np.mean(covered) <= 0.995


def test_small_sites_count_by_their_subjects_in_the_mean_over_sites():
    rng = np.random.default_rng(0)
    target, scores = np.arange(50.0) % 2, rng.normal(size=50)
    sites = np.split(np.arange(50), [20, 40, 42, 44, 46, 48])
    large = [roc_auc_score(target[rows], scores[rows]) for rows in sites[:2]]
    small = np.mean(scores[41::2] > scores[40::2])
    estimate = estimate_site_mean("auroc", Sample(target, scores[None], scores[None] > 0), sites)
    assert estimate.value == pytest.approx(np.average([*large, small], weights=[1, 1, 0.5]))
