"""The gain from other targets, and the correction of claims for the number of tasks."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from rich.console import Console
from scipy.stats import norm

from neuromtl import Cohort
from neuromtl.errors import InputError
from neuromtl.fits import Split
from neuromtl.report.reading import Run
from neuromtl.report.sections.methods import build_study_methods
from neuromtl.report.sections.transfer import build_transfer_section
from neuromtl.report.summary import print_summary
from neuromtl.report.tables import create_sortable_table
from neuromtl.statistics.estimates import estimate_pooled
from neuromtl.statistics.findings import is_significant
from neuromtl.statistics.intervals import Uncertainty
from neuromtl.statistics.multiplicity import correct_assessments, correct_permutation_tests
from neuromtl.statistics.results import Interval, PermutationTest
from neuromtl.study.assessment.predictions import EvaluationFold, assess_predictions
from neuromtl.tasks import KINDS
from neuromtl.tracking.privacy import Disclosure
from neuromtl.tracking.scores import get_final_scores
from tests.studies import compute_predictions, create_small_design, run_study
from tests.study.fitting.test_transfer import create_design, create_related_cohort


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    cohort = create_related_cohort()
    tasks = tuple(replace(task, auxiliary=task.name == "common") for task in cohort.tasks)
    return run_study(replace(cohort, tasks=tasks), create_design(), tmp_path_factory.mktemp("study"))


@pytest.mark.parametrize("kind", [KINDS["binary"], KINDS["continuous"]])
def test_p_value_is_five_percent_at_the_lower_limit_of_the_interval(kind):
    generator = np.random.default_rng(0)
    target = np.arange(40.0)[:, None] % 2
    sample = kind.create_sample(target, target + generator.standard_normal((1, 40, 1)))
    estimate = estimate_pooled(kind.primary_metric, sample)
    uncertainty = Uncertainty(np.arange(40) // 2, 10)
    for metric in (kind.primary_metric, None):
        low = uncertainty.compute_interval(estimate, metric).low
        assert uncertainty.compute_p_value(estimate, low, metric) == pytest.approx(0.05)


@pytest.mark.parametrize(
    ("noise", "single_task_noise", "effect"),
    [(1, 3, "helps"), (3, 1, "harms"), (1, 1, "unclear"), (1, 1 + 1e-9, "unclear")],
)
def test_gain_is_the_paired_difference_in_r(noise, single_task_noise, effect):
    target, error = np.random.default_rng(0).standard_normal((2, 100))
    table = pd.DataFrame({"subject": range(100), "y": target, "dx": ["a", "b"] * 50})
    cohort = Cohort.from_arrays(np.random.default_rng(1).standard_normal((100, 40)), table, target="y")
    shared, alone = target + noise * error, target + single_task_noise * error
    predictions = cohort.subjects[["subject", "site"]].assign(
        task="y",
        repeat=0,
        target=target,
        prediction=shared,
        decision_score=shared,
        single_task=alone,
        decision_score_single_task=alone,
    )
    fold = EvaluationFold(Split(np.zeros(100, bool), np.ones(100, bool)), None)
    assessment = assess_predictions(cohort, [fold], predictions)[0].assessment["y"]

    def compute_gain(rows):
        return np.corrcoef(target[rows], shared[rows])[0, 1] - np.corrcoef(target[rows], alone[rows])[0, 1]

    multi_task = assessment.multi_task
    assert multi_task.gain.value == pytest.approx(compute_gain(slice(None)), abs=1e-8)
    assert multi_task.within_groups[0].groups["dx=a"].value == pytest.approx(compute_gain(slice(0, 100, 2)), abs=1e-8)
    assert multi_task.effect == effect
    warnings = [finding.warning for finding in assessment.findings if finding.kind == "multi_task"]
    assert warnings == {"helps": [False], "harms": [True], "unclear": []}[effect]
    assert (multi_task.gain.value == 0 and multi_task.p == 1) == (effect == "unclear")


def test_claims_follow_holms_step_down_rule(study):
    template = study.read_results().assessment["rare"]
    assessments = {}
    for name, p in {"a": 0.012, "b": 0.016, "c": 0.026, "d": 0.04}.items():
        margin = 0.1 * 1.96 / norm.isf(p / 2)
        multi_task = replace(template.multi_task, gain=Interval(0.1, 0.1 - margin, 0.1 + margin), p=p, effect="unclear")
        assessments[name] = replace(template, above_chance=True, p=p, multi_task=multi_task)
    corrected = correct_assessments(assessments).values()
    assert [item.p_holm for item in corrected] == pytest.approx([0.048, 0.048, 0.052, 0.052])
    assert [item.above_chance for item in corrected] == [True, True, False, False]
    assert [item.multi_task.effect for item in corrected] == ["helps", "helps", "unclear", "unclear"]


@pytest.mark.parametrize(
    ("p", "count", "expected"), [(0.004, 999, True), (0.01, 999, False), (0.01, 99, None), (0.2, 99, False)]
)
def test_permutation_test_is_corrected_for_ten_tasks(p, count, expected):
    test = PermutationTest(metric="auroc", observed=0.7, null_mean=0.5, p=p, count=count)
    assert is_significant(correct_permutation_tests({"a": test}, list("abcdefghij"))["a"]) is expected


def test_transfer_table_names_the_sources_of_scored_tasks(study):
    table = study.table("transfer.tsv")
    assert set(table["task"]) == {"rare", "case", "stage: x", "stage: y", "stage: z"}
    assert set(table.query("task == 'stage: x'")["source"]) == {"common", "rare", "case"}
    # The rare score falls with the common factor, and the diagnosis rises with it.
    rows = table.query("source == 'common'").set_index("task")
    assert (rows.loc["rare", ["contribution", "final_contribution"]] < -0.05).all()
    assert rows.loc["case", "contribution"] > 0.05
    assert (rows["frequency"] == 1).all()
    (figure,) = [block.figure for block in build_transfer_section(Run(study)) if hasattr(block, "figure")]
    axes = figure.axes[0]
    column = [label.get_text() for label in axes.get_xticklabels()].index("common")
    tasks = [label.get_text() for label in axes.get_yticklabels()]
    assert axes.images[0].get_array()[:, column].tolist() == rows.loc[tasks, "contribution"].tolist()
    assert "for the 3 tasks by Holm's method" in next(build_study_methods(Run(study))).text


def test_loggers_receive_only_the_gains_of_enough_people(study):
    results = study.read_results()
    scores = get_final_scores(results, Disclosure.from_run(study, 2))
    assert scores["multi_task/rare/gain_low"] == results.assessment["rare"].multi_task.gain.low
    assert "multi_task/rare/gain_within_groups_1" in scores
    assert "multi_task/rare/gain_within_groups_1" not in get_final_scores(results, Disclosure.from_run(study, 10))
    keys = get_final_scores(results, Disclosure.from_run(study, 41))
    assert {key.split("/")[1] for key in keys if key.startswith("multi_task/")} == {"case", "stage"}


@pytest.mark.parametrize("task_count", [3, 50])
def test_summary_table_fits_80_columns(study, task_count, monkeypatch):
    metrics = study.metrics()
    for key in ("tasks", "targets", "assessment"):
        items = list(metrics[key].values())
        metrics[key] = {f"a_long_name_of_a_clinical_score_{index}": items[index % 3] for index in range(task_count)}
    monkeypatch.setattr(type(study), "metrics", lambda _: metrics)
    console = Console(width=80, record=True)
    print_summary(study, console)
    lines = console.export_text().splitlines()
    start = next(index for index, line in enumerate(lines) if line.startswith("─"))
    assert lines[start - 1].startswith("Task") and not lines[start - 2]
    assert all(line.startswith("a_long") and "]" in line for line in lines[start + 1 :][: min(task_count, 15)])
    assert len(lines) < 35
    assert f"Verdicts are corrected for {task_count} tasks (Holm); intervals are not." in lines
    assert len(create_sortable_table(study.read_results()).rows) == task_count


def test_compare_single_task_equals_a_study_of_each_task():
    cohort = create_related_cohort(subject_count=120)
    table = compute_predictions(cohort, create_design(compare_single_task=True)).set_index(["task", "subject"])
    for name in ("rare", "stage"):
        single = cohort.select_tasks([task.name == name for task in cohort.tasks])
        expected = compute_predictions(single.leave_out(np.isnan(single.targets[:, 0]), "no target"), create_design())
        np.testing.assert_allclose(table.loc[name, "single_task"], expected["prediction"], atol=1e-5)
        np.testing.assert_allclose(table.loc[name, "decision_score_single_task"], expected["decision_score"], atol=1e-5)
    with pytest.raises(InputError, match="compare_single_task=true expects at least two tasks"):
        compute_predictions(single, create_design(compare_single_task=True))


def test_a_networks_single_task_predictions_ignore_the_other_targets():
    cohort = create_related_cohort(subject_count=80)
    cohort = cohort.select_tasks([task.name in ("common", "case") for task in cohort.tasks])
    design = create_small_design(compare_single_task=True)
    design = replace(design, model=design.model.model_copy(update={"task_weights": {"common": 2.0}}))
    targets = cohort.targets.copy()
    targets[:, 0] = targets[::-1, 0]
    before, after = (
        compute_predictions(replace(cohort, targets=values), design).query("task != 'common'")
        for values in (cohort.targets, targets)
    )
    assert np.isfinite(before["single_task"]).all()
    assert before["single_task"].tolist() == after["single_task"].tolist()
    assert before["prediction"].tolist() != after["prediction"].tolist()
