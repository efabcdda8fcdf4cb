import json
from dataclasses import replace
from itertools import product
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from rich.console import Console
from sklearn.linear_model import Ridge
from sklearn.metrics import roc_auc_score

from neuromtl.data.cohort import Cohort, Input
from neuromtl.data.regions.atlas import Regions
from neuromtl.features.pearson import Pearson
from neuromtl.fits import Split
from neuromtl.models.linear.ridge import Ridge as RidgeModel
from neuromtl.report.reading import Run
from neuromtl.report.sections.scores import build_scores_section
from neuromtl.report.sentences import describe_edge_map, describe_score
from neuromtl.report.summary import print_summary
from neuromtl.statistics.baselines import IMAGING, PENALTY, predict_baselines
from neuromtl.statistics.estimates import Sample, estimate_pooled, estimate_within_strata
from neuromtl.statistics.intervals import Uncertainty
from neuromtl.statistics.metrics import compute_metrics
from neuromtl.statistics.run_metrics import RunMetrics
from neuromtl.statistics.serialization import from_json, to_json
from neuromtl.study.assessment.predictions import assess_predictions
from neuromtl.study.design import Design
from neuromtl.study.folds import Column, KFold
from neuromtl.study.outputs.tables import create_predictions_table
from neuromtl.study.run_folder import RunFolder
from neuromtl.tasks import Task
from tests.studies import run_study

CASE, SCORE = Task("case", "binary", "DX"), Task("score", "continuous", "ADOS")


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def create_subjects(rng, subject_count=400):
    ids = [f"person{row}" for row in range(subject_count)]
    return pd.DataFrame(
        {
            "subject": ids,
            "cohort": "made",
            "group": ids,
            "site": np.array(list("ABCD"))[np.arange(subject_count) % 4],
            "age": rng.uniform(7, 30, subject_count),
            "sex": rng.integers(2, size=subject_count).astype(float),
            "motion": rng.lognormal(-2, 0.5, subject_count),
            "volumes": np.nan,
            "minutes": np.nan,
            "dead_regions": 0.0,
        }
    )


def create_cohort(rng, subjects, targets, edge_signal=0.0, **columns):
    """Return a cohort with ``edge_signal`` added to 5 of its 15 edges."""
    edges = rng.standard_normal((len(subjects), 15))
    edges[:, :5] += np.reshape(edge_signal, (-1, 1))
    return Cohort(
        subjects,
        subjects[["subject", "site"]].assign(**columns).astype(str),
        {"scans": Input((0.1 * edges).astype(np.float32), Regions(tuple("abcdef")))},
        tuple(targets),
        np.stack(list(targets.values()), 1).astype(float),
        subjects[["subject", "cohort"]].assign(used=True, reason=""),
    )


def assess_scores(cohort, scores, by_site=False, folds=2):
    """Assess a model that predicts the ``[subject]`` array ``scores`` for any training set."""
    cv = Column(column="site") if by_site else KFold(folds=folds)
    subject = np.nonzero(~np.isnan(cohort.targets))[0]
    pairs = torch.tensor(scores[subject])
    results = [
        (
            SimpleNamespace(
                split=fold,
                predictions=pairs[fold.test[subject]],
                decision_scores=pairs[None, fold.test[subject]],
                imaging=pairs,
                views={},
                alone=None,
                single_task=None,
                threshold=torch.full((len(cohort.tasks),), 0.5),
            )
        )
        for fold in cv.split(cohort, 0)[1:]
    ]
    metrics, sites = assess_predictions(cohort, results, create_predictions_table(cohort, results), by_site)
    metrics = to_json(metrics)
    json.dumps(metrics, allow_nan=False)
    return SimpleNamespace(metrics=metrics, tables={"sites.tsv": sites})


def summarize_study(cohort, path):
    """Run a study and return the kinds of its findings and its printed summary."""
    run = run_study(cohort, Design(Pearson(), RidgeModel(), KFold(folds=5, inner_folds=3)), path)
    console = Console(width=80, record=True)
    print_summary(run, console)
    text = console.export_text()
    assert "person" not in text and "…" not in text
    kinds = {finding["kind"] for finding in run.metrics()["assessment"]["case"]["findings"]}
    return kinds, " ".join(text.split())


def test_summary_reports_when_a_result_is_only_site(rng, tmp_path):
    subjects = create_subjects(rng)
    high_risk_mask = subjects["site"].isin(["A", "B"]).to_numpy()
    label = rng.random(400) < np.where(high_risk_mask, 0.8, 0.2)
    kinds, text = summarize_study(create_cohort(rng, subjects, {CASE: label}, 2.0 * high_risk_mask), tmp_path)
    assert kinds == {"only_site", "covariates", "confounded"}
    assert "may be only site" in text and "beat the covariates baseline" in text
    (note,) = [block for block in build_scores_section(Run(RunFolder(tmp_path))) if block.kind == "note"]
    assert "Unavailable: scan length" in note.text


def test_summary_reports_when_a_result_is_only_motion(rng, tmp_path):
    subjects = create_subjects(rng)
    motion = 2 * (np.log(subjects["motion"].to_numpy()) + 2)
    label = motion + rng.standard_normal(400) > 0
    kinds, text = summarize_study(create_cohort(rng, subjects, {CASE: label}, motion), tmp_path)
    assert kinds == {"only_motion", "covariates", "confounded"}
    assert "may be only motion" in text


def test_summary_reports_when_imaging_adds_and_when_it_is_chance(rng, tmp_path):
    subjects = create_subjects(rng)
    label = rng.random(400) < np.where(subjects["site"] < "C", 0.7, 0.3)
    kinds, text = summarize_study(create_cohort(rng, subjects, {CASE: label}, 1.0 * label), tmp_path / "signal")
    assert kinds == {"imaging_adds"}
    sentence = next(describe_score(Run(RunFolder(tmp_path / "signal")).metrics, "case"))
    assert "Imaging adds to the covariates" in sentence.text
    kinds, text = summarize_study(create_cohort(rng, subjects, {CASE: label}), tmp_path / "noise")
    assert kinds == {"chance", "covariates"} and "not shown to predict this better than chance" in text


@pytest.mark.parametrize("from_column", [False, True])
def test_a_score_that_is_only_diagnosis_is_scored_within_groups(rng, from_column):
    label = np.arange(400) // 4 % 2
    targets = {SCORE: 3 * label + rng.standard_normal(400), **({} if from_column else {CASE: label})}
    scores = label + 0.5 * rng.standard_normal(400)
    assessment = assess_scores(create_cohort(rng, create_subjects(rng), targets, DX=label), scores).metrics[
        "assessment"
    ]["score"]
    (division,) = assessment["within_groups"]
    cases = division["groups"]["DX=1" if from_column else "case cases"]
    assert cases["value"] == pytest.approx(np.corrcoef(scores[label == 1], targets[SCORE][label == 1])[0, 1])
    assert assessment["above_chance"] and "only_diagnosis" in [finding["kind"] for finding in assessment["findings"]]


def test_the_target_is_never_a_covariate(rng):
    subjects = create_subjects(rng)
    age = subjects["age"].to_numpy()
    targets = {
        Task("months", "continuous", "maturity"): (12 * age).round(),
        Task("adult", "binary", "years"): age > 18,
        Task("woman", "binary", "woman"): 1 - subjects["sex"].to_numpy(),
        Task("named", "continuous", "func_mean_fd"): rng.random(400),
        Task("restless", "binary", "DX"): subjects["motion"].to_numpy() > 0.13,
    }
    assessment = assess_scores(create_cohort(rng, subjects, targets, years=age), rng.random(400)).metrics["assessment"]
    excluded = {task: task_assessment["covariates"]["is_target"] for task, task_assessment in assessment.items()}
    assert excluded == {"months": ["age"], "adult": ["age"], "woman": ["sex"], "named": ["motion"], "restless": []}
    assert assessment["months"]["covariates"]["used"] == ["site", "sex", "motion"]


def test_held_out_sites_are_averaged_and_a_site_may_have_one_class(rng):
    subjects = create_subjects(rng)
    site = subjects["site"].to_numpy()
    label = (rng.random(400) < 0.5) & (site != "D")
    scores = 0.3 * label + 0.5 * rng.random(400) + 0.2 * (site == "D")
    result = assess_scores(create_cohort(rng, subjects, {CASE: label}), scores, by_site=True)
    site_aurocs = [roc_auc_score(label[site == name], scores[site == name]) for name in "ABC"]
    np.testing.assert_allclose(result.tables["sites.tsv"]["auroc"], [*site_aurocs, np.nan])
    assert result.tables["sites.tsv"]["specificity"].notna().all()
    for metric, interval in result.metrics["assessment"]["case"]["intervals"].items():
        assert interval["value"] == pytest.approx(result.metrics["tasks"]["case"][metric]["mean"])
    assert result.metrics["tasks"]["case"]["auroc"]["mean"] == pytest.approx(np.mean(site_aurocs))


@pytest.mark.parametrize(("subject_count", "score"), list(product((4, 9, 40), (0.3, np.nan, np.inf, None))))
@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_degenerate_studies_are_not_above_chance(rng, subject_count, score):
    subjects = create_subjects(rng, subject_count).assign(age=[10.0, *[np.nan] * (subject_count - 1)])
    targets = {CASE: np.arange(subject_count) % 2, SCORE: rng.random(subject_count)}
    scores = rng.random(subject_count) if score is None else np.full(subject_count, score)
    assessment = assess_scores(create_cohort(rng, subjects, targets), scores).metrics["assessment"]
    assert [task_assessment["above_chance"] for task_assessment in assessment.values()] == [False, False]


def test_a_test_subject_changes_no_other_baseline_prediction_in_its_fold(rng):
    covariates = {"site": np.eye(3)[np.arange(60) % 3], "age": rng.random((60, 1))}
    covariates["age"][::7] = np.nan
    target, imaging, test = rng.random(60), rng.random(60), np.arange(60) < 15
    models = [(), ("site", "age"), ("site", "age", IMAGING)]
    folds = [Split(~test, test)]
    before = predict_baselines(covariates, target, folds, [imaging], models)
    target[1], imaging[1], covariates["age"][1], covariates["site"][1] = 99, -99, 99, (1, 0, 0)
    after = predict_baselines(covariates, target, folds, [imaging], models)
    others = np.delete(np.arange(15), 1)
    for model in models:
        assert (before[model][:, 0, others] == after[model][:, 0, others]).all()
    assert (before[models[1]][:, 0, 1] != after[models[1]][:, 0, 1]).all()
    ridge = Ridge(PENALTY).fit(covariates["site"][~test], target[~test])
    baseline = predict_baselines(covariates, target, folds, [imaging], [("site",)])["site",]
    expected, fitted = (ridge.predict(covariates["site"][rows]) for rows in (test, ~test))
    np.testing.assert_allclose(baseline[0, 0, test], expected)
    np.testing.assert_allclose(baseline[1, 0, test], (expected - fitted.mean()) / fitted.std())


def test_subjects_of_one_sex_tie_in_folds_with_equal_proportions(rng):
    sex = (np.arange(60) % 3 == 0)[:, None].astype(float)
    folds = [Split(np.arange(60) // 6 != index, np.arange(60) // 6 == index) for index in range(10)]
    outputs = predict_baselines({"sex": sex}, sex + rng.random((60, 1)), folds, [None] * 10, [("sex",)])
    np.testing.assert_allclose(np.unique(outputs["sex",][1]), [-(0.5**0.5), 2**0.5])


@pytest.mark.parametrize("metric", [*CASE.kind.metrics, *SCORE.kind.metrics])
def test_estimates_match_torchmetrics_and_the_jackknife(rng, metric):
    task = CASE if metric in CASE.kind.metrics else SCORE
    target = (rng.random(300) < 0.4).astype(float) if task.kind.is_classification else rng.standard_normal(300)
    prediction = (0.3 * target + 0.7 * rng.random(300)).round(1)
    sample = Sample(target, prediction[None], prediction[None] > 0.35)
    estimate = estimate_pooled(metric, sample)
    rows = pd.DataFrame({"target": target, "prediction": prediction, "threshold": 0.35})
    assert estimate.value == pytest.approx(compute_metrics(task, rows)[metric])
    leave_one_out = np.array([estimate_pooled(metric, sample.take(np.arange(300) != row)).value for row in range(300)])
    np.testing.assert_allclose(
        estimate.influence[0], estimate.value - leave_one_out, atol=0.1 * np.abs(estimate.influence).max()
    )


def test_within_site_scores_follow_their_definitions(rng):
    site, target, scores = rng.integers(3, size=90), rng.integers(2, size=90), rng.random(90)
    sample = Sample(target.astype(float), scores[None], scores[None] > 0.5)
    strata = [np.flatnonzero(site == number) for number in range(3)]
    pairs = (site[:, None] == site) & (target[:, None] > target)
    assert estimate_within_strata("auroc", sample, strata).value == pytest.approx(
        (scores[:, None] > scores)[pairs].mean()
    )
    frame = pd.DataFrame({"x": scores, "y": target})
    centred = frame - frame.groupby(site).transform("mean")
    assert estimate_within_strata("pearson_r", sample, strata).value == pytest.approx(centred["x"].corr(centred["y"]))


def test_copies_within_a_family_do_not_narrow_intervals_and_a_perfect_score_has_an_interval(rng):
    target, scores = np.arange(100.0) % 2, rng.random((1, 100))
    sample, copies = Sample(target, scores, scores > 0.5), np.arange(100).repeat(3)
    single = Uncertainty(np.arange(100), 10)
    tripled = Uncertainty(copies, 10).compute_interval(estimate_pooled("accuracy", sample.take(copies)), "accuracy")
    assert to_json(tripled) == pytest.approx(
        to_json(single.compute_interval(estimate_pooled("accuracy", sample), "accuracy"))
    )
    perfect = single.compute_interval(estimate_pooled("auroc", replace(sample, prediction=target[None])), "auroc")
    assert 0.8 < perfect.low < 0.95 and perfect.high == 1


def test_summary_is_short_for_many_tasks_and_shows_permutations_and_edges(rng, tmp_path):
    targets = {Task(f"[b]t{number}", "continuous"): rng.random(40) for number in range(9)}
    metrics = assess_scores(create_cohort(rng, create_subjects(rng, 40), targets), np.full(40, np.nan)).metrics
    test = {"metric": "pearson_r", "observed": 0.31, "null_mean": -0.02, "p": 0.004, "count": 1000}
    extras = {"permutations": {"[b]t0": test}, "edges": {"[b]t0": {"stability": None, "caveats": ["Beware."]}}}
    run, console = RunFolder(tmp_path), Console(width=80, record=True)
    with run.claim({}, "inputs"):
        run.write_json("metrics.json", {**metrics, **extras, "warnings": []})
    print_summary(run, console)
    text = console.export_text()
    assert ["[b]t8", "undefined"] in [line.split()[:3:2] for line in text.splitlines()]
    assert "predicts 0 of 9 tasks" in text
    results = from_json(RunMetrics, run.metrics())
    permutation_text = list(describe_score(results, "[b]t0"))[-1].text
    assert permutation_text == "1,000 permutations: r 0.31 against a null mean of -0.02, p = 0.004."
    assert describe_edge_map(results.edges["[b]t0"], []) == "Beware."
