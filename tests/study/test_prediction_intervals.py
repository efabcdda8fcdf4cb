"""Prediction intervals of a study and of its saved model, and recalibration to a new site."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.model_selection import cross_val_predict

from neuromtl import Cohort, Design, InputError, evaluate_model, load_model
from neuromtl.report.reading import Run
from neuromtl.report.sections.coverage import build_coverage_section, build_recalibration_section
from neuromtl.study.fitting.recalibration import LocalSample
from neuromtl.tasks import Task
from tests.studies import run_study

TASKS = [{"column": "score"}, {"column": "case", "cases": ["yes"]}, {"column": "dx"}]
FOLDS = {"name": "column", "column": "fold", "inner_folds": 3}
DESIGN = Design("pearson", "ridge", FOLDS, stability=False, subgroups=["half"])


def create_cohort(count=120, seed=0, shift=0.0, tasks=TASKS):
    """Return pairs of siblings with tabular features. ``shift`` is a scanner's offset in the predictive features."""
    generator = np.random.default_rng(seed)
    indices = np.arange(count)
    x = generator.normal(size=(count, 7))
    table = pd.DataFrame(
        {
            "subject": [f"s{seed}-{index}" for index in indices],
            "family": [f"f{seed}-{index // 2}" for index in indices],
            "site": indices // 2 % 2,
            "half": indices % 2,
            "fold": indices // 2 % 3,
            "score": 50 + 3 * x[:, 0] + generator.normal(size=count),
            "case": np.where(x[:, 1] + generator.normal(size=count) > 0, "yes", "no"),
            "dx": np.array(["a", "b", "c"])[(x[:, 2:5] + generator.normal(size=(count, 3))).argmax(1)],
        }
    )
    x[:, :3] += shift
    return Cohort.from_arrays(x, table, tasks=tasks, site="site", group="family")


@pytest.fixture(scope="module")
def training_run(tmp_path_factory):
    return run_study(create_cohort(), DESIGN, tmp_path_factory.mktemp("run"))


def test_reported_coverage_is_that_of_the_predictions_table(training_run):
    rows = training_run.predictions.query("task != 'dx' or target == 1")
    label = rows["class"].fillna(rows["target"].map({0: "control", 1: "case"}))
    sets = rows["prediction_set"].fillna("").str.split("|")
    in_set = [name in members for name, members in zip(label, sets, strict=True)]
    rows = rows.assign(
        coverage=rows["target"].between(rows["lower"], rows["upper"]) | np.array(in_set),
        width=(rows["upper"] - rows["lower"]).fillna(sets.map(len)),
    )
    for task, task_rows in rows.groupby("task"):
        overall = training_run.metrics()["coverage"][task]["overall"]
        assert overall["coverage"]["value"] == pytest.approx(task_rows["coverage"].mean())
        assert overall["width"] == pytest.approx(task_rows["width"].mean())
        assert 0.84 < overall["coverage"]["value"] < 0.98
    sites = training_run.table("sites.tsv").set_index(["task", "site"]).sort_index()[["coverage", "width"]]
    np.testing.assert_allclose(sites, rows.groupby(["task", "site"])[["coverage", "width"]].mean())
    subgroups = training_run.table("subgroups.tsv").query("task == 'score' and metric == 'coverage'")
    expected = rows.query("task == 'score'")["coverage"].to_numpy().reshape(-1, 2).mean(0)
    np.testing.assert_allclose(subgroups["value"], expected)
    assert len(list(build_coverage_section(Run(training_run)))) == 4


def test_a_folds_intervals_do_not_depend_on_its_test_targets(training_run, tmp_path):
    cohort = create_cohort()
    test_mask = (cohort.columns["fold"] == "0").to_numpy()
    cohort.targets[test_mask] = cohort.targets[test_mask][::-1]
    before = training_run.predictions
    after = run_study(cohort, DESIGN, tmp_path).predictions
    columns = ["lower", "upper", "prediction_set"]
    pd.testing.assert_frame_equal(before.query("fold == '0'")[columns], after.query("fold == '0'")[columns])
    assert not before["lower"].equals(after["lower"])


def test_a_locked_test_set_does_not_set_the_saved_margin(tmp_path):
    cohort = create_cohort(tasks=TASKS[:1])
    test_mask = (cohort.columns["fold"] == "0").to_numpy()
    cohort.targets[test_mask] += 20
    run = run_study(cohort, replace(DESIGN, cv={"name": "holdout", "column": "fold", "test": [0]}), tmp_path)
    margin = load_model(run.path).margins.item()
    assert margin < 3
    np.testing.assert_allclose(run.predictions.eval("upper - prediction"), margin)
    assert any("cover too few" in warning for warning in run.list_warnings())


def test_without_inner_folds_only_the_saved_model_has_intervals(tmp_path):
    cohort = create_cohort(tasks=TASKS[:1])
    run = run_study(cohort, replace(DESIGN, model=LinearRegression(), coverage=0.8), tmp_path)
    assert "lower" not in run.predictions
    assert "inner_score=true" in next(build_coverage_section(Run(run))).text
    y = cohort.targets[:, 0]
    folds = cohort.columns["fold"].to_numpy()
    splits = [(np.flatnonzero(folds != name), np.flatnonzero(folds == name)) for name in "012"]
    residuals = np.sort(np.abs(y - cross_val_predict(LinearRegression(), cohort.edges, y, cv=splits)))
    model = load_model(run.path)
    assert model.predict(cohort.edges).columns.tolist() == ["score"]
    # Each of 60 families has two members, so the rank is ceil(2 * 0.8 * 61).
    margins = model.predict(cohort.edges, intervals=True).eval("score_upper - score")
    np.testing.assert_allclose(margins, residuals[97], rtol=1e-4)
    with pytest.raises(InputError, match="inner_score=true"):
        replace(model, margins=None).predict(cohort.edges, intervals=True)


def test_recalibration_removes_a_scanners_offset_and_keeps_the_ranking(training_run, tmp_path):
    model = load_model(training_run.path)
    local = create_cohort(60, seed=1, shift=1.5)
    before = evaluate_model(model, local, tmp_path / "before", permutations=0)
    run = evaluate_model(model, local, tmp_path / "new", recalibrate=True, permutations=9)
    assert any("recalibrate=true" in warning for warning in before.list_warnings())
    for task, metric in (("score", "pearson_r"), ("case", "auroc"), ("dx", "auroc")):
        assert run.metrics()["tasks"][task][metric] == pytest.approx(before.metrics()["tasks"][task][metric])
        assert run.metrics()["coverage"][task]["overall"]["coverage"]["value"] > 0.84
    assert len(list(build_recalibration_section(Run(run)))[1].rows) == 5

    recalibrated = load_model(run.path)
    others = create_cohort(2000, seed=2, shift=1.5)
    table = recalibrated.predict(others.edges, intervals=True)
    errors = table.iloc[:, :5].mean() - others.targets.mean(0)
    assert abs(errors["score"]) < 0.4 and errors.iloc[1:].abs().max() < 0.15
    residuals = np.sort(run.predictions.query("task == 'score'").eval("abs(target - prediction)"))
    # Each of 30 families has two members, so the rank is ceil(2 * 0.9 * 31).
    np.testing.assert_allclose(table.eval("score_upper - score"), residuals[55])
    assert set(table["case_set"]) == {"control", "case", "control|case"}
    assert recalibrated.prepare_cohort(local)[1].all() and recalibrated.prepare_cohort(create_cohort())[1].all()
    assert not recalibrated.prepare_cohort(others)[1].any()
    with pytest.raises(InputError, match="score has 0 unrelated subjects"):
        evaluate_model(recalibrated, local, tmp_path / "again", recalibrate=True)


@pytest.mark.parametrize("has_series", [True, False])
def test_recalibration_applies_to_scans_with_and_without_series(has_series, tmp_path):
    series = np.random.default_rng(0).normal(size=(40, 60, 8))
    table = pd.DataFrame({"subject": range(40), "score": np.linspace(20, 30, 40)})
    training, local = (Cohort.from_arrays(series[rows], table[rows], target="score") for rows in np.s_[:24, 24:])
    design = Design(cv={"name": "kfold", "folds": 2, "repeats": 1}, stability=False)
    model = load_model(run_study(training, design, tmp_path / "run").path)
    assert model.fallback is not None
    labelled = local if has_series else local.keep_edges_only()
    model = load_model(evaluate_model(model, labelled, tmp_path / "new", recalibrate=True, permutations=0).path)
    for cohort in (local, local.keep_edges_only()):
        assert model.predict_cohort(cohort).mean() == pytest.approx(local.targets.mean(), abs=0.01)
        assert np.isfinite(model.get_margins(cohort)).all()


def create_local_sample(kind, count, slope):
    generator = np.random.default_rng(0)
    x = generator.normal(size=(count, 1))
    y = 1 + slope * x + generator.normal(size=x.shape)
    if kind == "binary":
        y = (generator.random(x.shape) < expit(1 + slope * x)).astype(float)
    return LocalSample((Task("y", kind),), x, y, np.arange(count))


@pytest.mark.parametrize(("kind", "oracle"), [("continuous", LinearRegression()), ("binary", LogisticRegression())])
def test_the_slope_is_shrunk_towards_one_until_there_are_many_subjects(kind, oracle):
    large = create_local_sample(kind, 5000, 0.4)
    oracle.fit(large.scores, large.targets[:, 0])
    expected = [oracle.coef_.item(), oracle.intercept_.item()]
    np.testing.assert_allclose(large.fit_coefficients()[0], expected, atol=0.01)
    similar = replace(large, scores=large.scores / 100).take(np.arange(30))
    assert similar.fit_coefficients()[0, 0] == pytest.approx(1, abs=0.1)


def test_recalibrated_intervals_cover_new_subjects_on_average():
    population = create_local_sample("continuous", 2000, 0.7)
    coverage = []
    for rows in np.arange(2000).reshape(-1, 25):
        local = population.take(rows)
        errors = np.delete(population.predict_targets(local.fit_coefficients()) - population.targets, rows)
        coverage.append((np.abs(errors) <= local.fit_margin(0.9, 0)).mean())
    assert np.mean(coverage) == pytest.approx(24 / 26, abs=0.025)


def test_cross_validated_recalibration_ignores_a_familys_own_targets():
    sample = replace(create_local_sample("continuous", 20, 1.0), groups=np.arange(20) // 2)
    changed = replace(sample, targets=sample.targets + 50 * (sample.groups == 0)[:, None])
    for before, after in zip(sample.cross_validate(0.9, 0), changed.cross_validate(0.9, 0), strict=True):
        np.testing.assert_allclose(before[:2], after[:2])
        assert np.isfinite(before).all() and not np.allclose(before[2:], after[2:])
