"""``metrics.json`` converts to typed results and back without any change."""

import json
from dataclasses import replace
from pathlib import Path

import pytest

from neuromtl.features.log_views import CONNECTIVITY
from neuromtl.statistics.findings import CONNECTIVITY_SUFFIX, list_findings
from neuromtl.statistics.results import Interval, TargetSummary
from neuromtl.statistics.run_metrics import ComparisonMetrics, RunMetrics
from neuromtl.statistics.serialization import from_json, to_json
from neuromtl.study.assessment.comparison import compare_runs
from neuromtl.study.design import Design
from neuromtl.study.outputs.model_files import load_model
from neuromtl.study.predict import evaluate_model
from tests.studies import create_small_cohort, run_study

STORED_FILES = sorted((Path(__file__).parents[1] / "formats").glob("*/*/metrics.json"))


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    cv = {"name": "kfold", "folds": 3, "train_sizes": [60]}
    design = Design("pearson", "ridge", cv, permutations=19, subgroups=["sex"])
    return run_study(create_small_cohort(), design, tmp_path_factory.mktemp("run"))


@pytest.mark.parametrize("path", STORED_FILES, ids=lambda path: "/".join(path.parts[-3:-1]))
def test_stored_formats_round_trip(path):
    content = json.loads(path.read_bytes())
    metrics = from_json(RunMetrics, content)
    assert all(isinstance(assessment.primary_interval, Interval) for assessment in metrics.assessment.values())
    assert to_json(metrics) == content


def test_study_round_trips(run):
    metrics = from_json(RunMetrics, run.metrics())
    assert metrics.subgroups and metrics.learning_curve and metrics.permutations
    assert json.dumps(to_json(metrics)) == json.dumps(run.metrics())


def test_evaluation_round_trips(run, tmp_path):
    content = evaluate_model(load_model(run.path), create_small_cohort(seed=1), tmp_path, permutations=19).metrics()
    metrics = from_json(RunMetrics, content)
    assert all(assessment.calibration for assessment in metrics.assessment.values())
    assert to_json(metrics) == content


def test_comparison_round_trips(run, tmp_path):
    other_tool = tmp_path / "tool.tsv"
    run.predictions.drop(columns="decision_score").to_csv(other_tool, sep="\t", index=False)
    content = compare_runs([run.path, other_tool], tmp_path / "comparison").metrics()
    assert to_json(from_json(ComparisonMetrics, content)) == content


def test_default_value_is_omitted_unless_its_key_is_explicit():
    summary = TargetSummary("continuous", 5)
    assert to_json(summary) == {"kind": "continuous", "subjects": 5}
    assert to_json(replace(summary, explicit_keys=("mae_of_mean",)))["mae_of_mean"] is None


def test_findings_use_the_view_name_of_the_features():
    assert CONNECTIVITY_SUFFIX == CONNECTIVITY


def test_site_finding_needs_no_within_site_score(run):
    """Two cohorts with the same site name have a site covariate, and no within-site score."""
    assessment = next(iter(from_json(RunMetrics, run.metrics()).assessment.values()))
    site = replace(assessment.covariates.alone["site"], score=Interval(0.8, 0.7, 0.9))
    covariates = replace(assessment.covariates, alone={"site": site})
    assessment = replace(assessment, above_chance=True, within_site=None, covariates=covariates)
    assert "only_site" in [finding.kind for finding in list_findings(assessment)]
