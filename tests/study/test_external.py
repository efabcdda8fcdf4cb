"""A saved model on a new cohort, and scores by subgroup, against scikit-learn and SciPy."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.special import logit
from scipy.stats import linregress
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score

from neuromtl.errors import InputError
from neuromtl.report.page import write_report
from neuromtl.study.outputs.model_files import load_model
from neuromtl.study.predict import evaluate_model
from neuromtl.tracking.privacy import MIN_GROUP_COUNT, Disclosure
from neuromtl.tracking.scores import get_final_scores
from tests.studies import create_small_cohort, create_small_design, run_study


def get_finding_kinds(assessment):
    return {finding["kind"] for finding in assessment["findings"]}


@pytest.fixture(scope="module")
def training_run(tmp_path_factory):
    design = create_small_design(model="ridge", subgroups=["sex", "subject"], permutations=2)
    return run_study(create_small_cohort(effect=3), design, tmp_path_factory.mktemp("run"))


def test_an_evaluation_has_the_statistics_of_a_training_run(training_run, tmp_path):
    cohort = create_small_cohort(effect=3, seed=1, subjects=240)
    run = evaluate_model(load_model(training_run.path), cohort, tmp_path, subgroups=["sex", {"age": [15]}])
    metrics, rows = run.metrics(), run.predictions.query("task == 'asd'").dropna(subset="target")
    assessment, training_assessment = metrics["assessment"]["asd"], training_run.metrics()["assessment"]["asd"]
    assert assessment.keys() == training_assessment.keys()
    assert assessment["covariates"].keys() == training_assessment["covariates"].keys()
    assert assessment["covariates"]["imaging_adds"]
    assert assessment["intervals"]["auroc"]["value"] == pytest.approx(roc_auc_score(rows.target, rows.prediction))
    assert metrics["permutations"]["asd"]["p"] == pytest.approx(1 / 1001)
    regression = LogisticRegression(alpha=0, tol=1e-10).fit(logit(rows[["prediction"]]), rows.target)
    assert assessment["calibration"]["slope"]["value"] == pytest.approx(regression.coef_.item(), rel=1e-4)
    assert run.table("sites.tsv")["subjects"].tolist() == [30] * 8

    young_mask = rows["subject"].isin(cohort.subjects.query("age < 15")["subject"])
    young_auroc, older_auroc = (
        roc_auc_score(group_rows.target, group_rows.prediction) for group_rows in (rows[young_mask], rows[~young_mask])
    )
    table = run.table("subgroups.tsv").query("task == 'asd' and by == 'age' and metric == 'auroc'")
    assert table["subgroup"].tolist() == ["under 15", "15 and over"]
    assert table["value"].tolist() == pytest.approx([young_auroc, older_auroc])
    assert table["difference"].tolist() == pytest.approx([young_auroc - older_auroc, np.nan], nan_ok=True)


def test_a_model_that_predicts_only_cases_is_flagged(training_run, tmp_path):
    model, cohort = load_model(training_run.path), create_small_cohort(effect=0, seed=1, subjects=240)
    cohort = cohort.take(((cohort.columns["case"] == "0") | (cohort.columns["fold"] < "2")).to_numpy())
    shifted = replace(model, calibration=model.calibration + model.calibration.new_tensor([0, 20]))
    assessment = evaluate_model(shifted, cohort, tmp_path).metrics()["assessment"]["asd"]
    assert assessment["constant"]["score"] == pytest.approx(60 / 84)
    assert {"constant", "calibration"} <= get_finding_kinds(assessment)
    assert "level" in assessment["calibration"]["off"]


def test_a_shifted_target_is_a_bias_and_site_alone_is_not_significant(tmp_path):
    run = run_study(create_small_cohort(target="age"), create_small_design(model="ridge"), tmp_path / "run")
    cohort = create_small_cohort(target="age", seed=1)
    new = evaluate_model(load_model(run.path), replace(cohort, targets=cohort.targets + 9), tmp_path / "new")
    rows, calibration = new.predictions, new.metrics()["assessment"]["age"]["calibration"]
    assert calibration["bias"]["value"] == pytest.approx((rows.prediction - rows.target).mean())
    assert calibration["slope"]["value"] == pytest.approx(linregress(rows.prediction, rows.target).slope)
    assert "bias" in calibration["off"]
    # Sites that are the quartiles of the predictions, and a target that depends only on the site.
    site = rows["prediction"].rank().to_numpy() // 31
    confounded = replace(cohort, subjects=cohort.subjects.assign(site=site.astype(str)), targets=site[:, None])
    metrics = evaluate_model(load_model(run.path), confounded, tmp_path / "sites", check_ranges=False).metrics()
    assert metrics["tasks"]["age"]["pearson_r"]["mean"] > 0.8
    assert metrics["permutations"]["age"]["p"] == 1


def test_three_classes_are_validated_by_subgroup(tmp_path):
    def create_cohort(seed):
        return create_small_cohort(target="site", sites=3, site_effect=0.3, seed=seed)

    run = run_study(create_cohort(0), create_small_design(model="ridge"), tmp_path / "run")
    new = evaluate_model(load_model(run.path), create_cohort(1), tmp_path / "new", subgroups="study")
    rows = new.predictions[new.predictions["subject"].isin(create_cohort(1).columns.query("study == 'asd'")["subject"])]
    wide = (rows.pivot(index="subject", columns="class", values=name) for name in ("target", "prediction"))
    scored = new.metrics()["subgroups"]["site"]["study"]["groups"]["asd"]
    assert scored["intervals"]["auroc"]["value"] == pytest.approx(roc_auc_score(*wide))
    assert all(
        class_assessment["calibration"]["level"]["low"]
        for class_assessment in new.metrics()["assessment"]["site"]["classes"].values()
    )


def test_tiny_groups_are_not_scored_and_no_group_is_logged(training_run):
    metrics = training_run.metrics()
    assert not metrics["subgroups"]["asd"]["subject"]["groups"]
    assert metrics["subgroups"]["asd"]["sex"]["reference"] == "Male"
    disclosure = Disclosure.from_run(training_run, MIN_GROUP_COUNT)
    results = training_run.read_results()
    assert get_final_scores(results, disclosure) == get_final_scores(replace(results, subgroups={}), disclosure)
    write_report(training_run)
    assert "sex: Male" in (training_run.path / "report.html").read_text()


@pytest.mark.parametrize(("subgroups", "message"), [(["hand"], "names no column"), ([{"study": [1]}], "not numeric")])
def test_invalid_subgroups_are_refused_before_training(subgroups, message, tmp_path):
    with pytest.raises(InputError, match=message):
        run_study(create_small_cohort(subjects=40), create_small_design(subgroups=subgroups), tmp_path / "run")
    assert not (tmp_path / "run").exists()
