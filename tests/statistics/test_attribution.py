"""Each reported statistic is attributed to the correct model, view and target."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.decomposition import PCA

from neuromtl import Cohort, Design
from neuromtl.features.tangent import Span
from neuromtl.fits import Split
from neuromtl.models.base import FeatureMatrix
from neuromtl.models.linear.centralized_ridge import CentralizedRidge
from neuromtl.models.probes import create_probes
from neuromtl.statistics.findings import format_verdict
from neuromtl.statistics.permutations import create_permuted_targets
from neuromtl.statistics.run_metrics import RunMetrics
from neuromtl.statistics.serialization import from_json
from neuromtl.study.fitting.chunks import read_inputs, run_chunk
from neuromtl.study.fitting.stacking import add_stacking_scores
from neuromtl.study.preparation import prepare_study
from tests.series import create_series_cohort
from tests.studies import create_engine, create_small_cohort, create_small_design, run_study

NETWORK = {"name": "mmoe", "experts": 2, "hidden": 16}
FIVE_FOLDS = {"name": "kfold", "folds": 5}


def simulate_series(rng, coupling):
    """Return ``[subject, volume, region]`` series. 4 of 12 regions share a signal that grows with ``coupling``."""
    series = rng.normal(size=(len(coupling), 80, 12))
    series[..., :4] += rng.normal(size=(len(coupling), 80, 1)) * np.exp(0.4 * coupling)[:, None, None]
    return series


def create_cohort(series, y, **columns):
    return Cohort.from_arrays(list(series), pd.DataFrame({"y": y, **columns}), target="y")


def get_finding_kinds(run):
    return [finding["kind"] for finding in run.metrics()["assessment"]["y"]["findings"]]


def test_the_imaging_gain_is_that_of_the_trained_network(tmp_path):
    rng = np.random.default_rng(0)
    y = np.arange(200) % 2
    cohort = create_cohort(simulate_series(rng, 2.0 * y - 1), y, age=rng.uniform(8, 20, 200))
    gains = {}
    for learning_rate in (1e-9, 1e-2):
        design = Design("pearson", NETWORK | {"learning_rate": learning_rate}, FIVE_FOLDS, stability=False)
        run = run_study(cohort, design, tmp_path / str(learning_rate))
        gains[learning_rate] = run.metrics()["assessment"]["y"]["covariates"]["gain"]
    assert gains[1e-9]["high"] < 0.4 < gains[1e-2]["value"]


@pytest.mark.parametrize(("feature_count", "expected"), [(20, 1.0), (800, 0.5), (3200, 0.25)])
def test_probes_in_a_span_are_as_far_from_the_mean_as_new_subjects(feature_count, expected):
    x = torch.randn(400, feature_count, generator=torch.Generator().manual_seed(0))
    is_train = np.arange(400) < 200
    x -= x[is_train].mean(0)
    x = Span().apply(Span().learn(x[is_train], None), x, None)
    probes = create_probes(FeatureMatrix(x, is_span=True), Split(is_train, ~is_train, 0, "score"), x[is_train], 0)
    for subjects in (probes, x[~is_train]):
        assert float(subjects.norm() / x[is_train].norm()) == pytest.approx(expected, rel=0.1)


@pytest.mark.parametrize("cv", [{"name": "column", "column": "fold"}, {"name": "holdout", "column": "fold", "test": 0}])
def test_no_test_subject_changes_the_scores_that_are_combined_with_its_folds_covariates(cv):
    def compute_imaging(cohort):
        cohort, design, folds = prepare_study(cohort, create_small_design(cv=cv))
        inputs, targets = read_inputs(cohort, design, create_engine()), create_permuted_targets(cohort, folds, 0, 0)
        results = run_chunk(cohort, inputs, targets, design, folds[1:], create_engine()).folds
        add_stacking_scores(cohort, results)
        return results[0].imaging

    cohort = create_small_cohort()
    is_changed = (cohort.columns["fold"] == "0").to_numpy() & (np.arange(len(cohort)) % 4 < 2)
    edges = np.where(is_changed[:, None], np.roll(cohort.edges, 1, 1), cohort.edges)
    targets = np.where(is_changed[:, None], 1 - cohort.targets, cohort.targets)
    before = compute_imaging(cohort)
    after = compute_imaging(replace(cohort.replace_input(edges=edges), targets=targets))
    assert before[~is_changed].isfinite().sum() > 30
    torch.testing.assert_close(before[~is_changed], after[~is_changed], rtol=0, atol=1e-10, equal_nan=True)
    assert not torch.allclose(before[is_changed], after[is_changed])


def test_a_model_that_cannot_train_on_half_of_the_subjects_keeps_its_scores(tmp_path):
    rng = np.random.default_rng(0)
    y = rng.normal(size=30)
    cohort = create_cohort(simulate_series(rng, y), y, age=rng.uniform(8, 20, 30))
    run = run_study(cohort, Design(PCA(20), "regression", FIVE_FOLDS, stability=False), tmp_path)
    assessment = run.metrics()["assessment"]["y"]
    assert assessment["above_chance"]
    assert assessment["covariates"]["gain"]["value"] is None


@pytest.mark.parametrize("features", ["log_views", "log_span"])
@pytest.mark.parametrize("signal_view", ["amplitude", "connectivity"])
def test_the_view_that_predicts_a_score_is_named(signal_view, features, tmp_path):
    rng = np.random.default_rng(0)
    y = rng.normal(size=120)
    series = simulate_series(rng, y * (signal_view == "connectivity"))
    log_amplitudes = 0.1 * rng.normal(size=(120, 1, 12)) + np.linspace(0, 1, 12)
    log_amplitudes[..., :4] += 0.4 * y[:, None, None] * (signal_view == "amplitude")
    series *= np.exp(log_amplitudes) / series.std(1, keepdims=True)
    run = run_study(create_cohort(series, y), Design(features, cv=FIVE_FOLDS, stability=False), tmp_path)
    views = run.metrics()["assessment"]["y"]["views"]
    assert [name for name, score in views.items() if score["low"] > 0] == [signal_view]
    assert ("not_connectivity" in get_finding_kinds(run)) == (signal_view == "amplitude")
    assert format_verdict(from_json(RunMetrics, run.metrics()), "y").startswith("Connectivity is not") == (
        signal_view == "amplitude"
    )


def test_a_linear_models_view_scores_equal_those_of_isolating_each_view(tmp_path, monkeypatch):
    cohort = create_series_cohort(60)
    design = Design({"name": "log_views", "covariates": ["motion"]}, cv=FIVE_FOLDS, stability=False)
    from_weights = run_study(cohort, design, tmp_path / "weights").metrics()["assessment"]
    train = CentralizedRidge.train
    monkeypatch.setattr(CentralizedRidge, "train", lambda *arguments: replace(train(*arguments), column_weights=None))
    isolated = run_study(cohort, design, tmp_path / "isolated").metrics()["assessment"]
    assert list(isolated["age"]["views"]) == ["connectivity", "autocorrelation", "amplitude"]
    for name, interval in isolated["age"]["views"].items():
        assert from_weights["age"]["views"][name] == pytest.approx(interval, abs=1e-4)


def test_edges_and_their_stability_are_tested_against_the_target_and_not_against_the_models_output(tmp_path):
    """The scans vary strongly along one direction, which every model's output follows."""
    rng = np.random.default_rng(0)
    coupling = rng.normal(size=200)
    table = pd.DataFrame(rng.normal(size=(200, 40))).add_prefix("noise").assign(signal=coupling)
    tasks = [{"column": name} for name in table]
    cohort = Cohort.from_arrays(list(simulate_series(rng, 2 * coupling)), table, tasks=tasks)
    model = {"name": "centralized_ridge", "alpha": 16}
    run = run_study(cohort, Design("pearson", model, {"name": "kfold", "folds": 2}, permutations=39), tmp_path)
    maps = pd.DataFrame(run.metrics()["edges"]).T
    assert maps["stability"].drop("signal").max() > 0.7
    assert (maps["stability_p"].drop("signal") <= 0.05).sum() <= 2
    assert maps["stability_p"]["signal"] == 0.01
    by_task = run.edges.groupby("task")
    assert (by_task["p_corrected"].min().drop("signal") <= 0.05).sum() <= 5
    edges = by_task.get_group("signal")
    np.testing.assert_allclose(edges["target_r"], np.corrcoef(coupling, cohort.edges.T)[0, 1:], atol=1e-5)
    assert (edges["p_corrected"] <= 0.05).sum() == 6


@pytest.mark.parametrize(
    "cv", [{"name": "holdout", "column": "site", "test": ["s1", "s4", "s7"]}, {"name": "column", "column": "block"}]
)
def test_a_score_that_pools_held_out_sites_is_only_site(cv, tmp_path):
    rng, site = np.random.default_rng(0), np.arange(270) % 9
    columns = {"site": [f"s{index}" for index in site], "block": site % 3}
    cohort = create_cohort(simulate_series(rng, 0.5 * site - 2), site + rng.normal(size=270), **columns)
    kinds = get_finding_kinds(run_study(cohort, Design(cv=cv, stability=False), tmp_path))
    assert "only_site" in kinds
    assert "imaging_adds" not in kinds


def test_a_locked_test_set_is_compared_with_the_reported_constant_baseline(tmp_path):
    rng, is_test = np.random.default_rng(0), np.arange(200) >= 140
    y = (rng.random(200) < np.where(is_test, 0.8, 0.2)).astype(int)
    cohort = create_cohort(simulate_series(rng, 0.5 * y), y, part=np.where(is_test, "test", "train"))
    design = Design(cv={"name": "holdout", "column": "part", "test": "test"}, stability=False)
    metrics = run_study(cohort, design, tmp_path).metrics()
    constant = metrics["assessment"]["y"]["constant"]
    assert constant["score"] == metrics["targets"]["y"]["majority_rate"] == pytest.approx(y[is_test].mean())
    assert not constant["beaten"]


def test_visits_are_counted_as_scans_of_people(tmp_path):
    rng = np.random.default_rng(0)
    y = rng.normal(size=60)
    ids = [f"sub-{row // 2:02d}_ses-{row % 2 + 1}" for row in range(60)]
    run = run_study(create_cohort(simulate_series(rng, y), y, participant_id=ids), Design(), tmp_path)
    assert format_verdict(from_json(RunMetrics, run.metrics()), "y").endswith("in 60 held-out scans of 30 people.")
