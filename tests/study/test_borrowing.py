import shutil
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch

from neuromtl import Cohort, Design, InputError, load_model
from neuromtl.data.participants.classes import match_classes
from neuromtl.statistics.skill import estimate_skill
from neuromtl.study.borrowing import compute_source_predictions
from neuromtl.study.predict import evaluate_model
from neuromtl.study.pretraining import exclude_pretraining_subjects
from neuromtl.tasks import Task
from tests.paths import FORMATS
from tests.series import TASKS, compute_correlations, create_series_cohort, simulate_scans
from tests.studies import EXACT_TRAINER, compute_predictions, run_study

DESIGN = Design(cv={"name": "kfold", "folds": 4}, stability=False)
WEAK = {"effect": 2.0, "regions": 26}
LARGE, SMALL = create_series_cohort(600, 1, simulated=WEAK), create_series_cohort(40, 2, simulated=WEAK)


@pytest.fixture(scope="module")
def source_run(tmp_path_factory):
    return run_study(LARGE, DESIGN, tmp_path_factory.mktemp("lender")).path


def test_borrowing_helps_a_small_cohort_and_the_run_reports_the_gain(source_run, tmp_path):
    run, baseline = (
        run_study(SMALL, replace(DESIGN, pretrained=source_run), tmp_path / "a", report=True),
        run_study(SMALL, DESIGN, tmp_path / "b"),
    )
    np.testing.assert_allclose(run.predictions["without_borrowing"], baseline.predictions["prediction"], rtol=1e-6)
    np.testing.assert_allclose(
        run.predictions["decision_score_without_borrowing"], baseline.predictions["decision_score"], atol=1e-5
    )
    assessment, baseline_assessment = (result.metrics()["assessment"]["case"] for result in (run, baseline))
    gain = assessment["borrowing"]["gain"]
    assert gain["value"] == pytest.approx(
        assessment["intervals"]["auroc"]["value"] - baseline_assessment["intervals"]["auroc"]["value"]
    )
    assert gain["low"] < gain["value"] < gain["high"] and gain["value"] > 0
    page = (run.path / "report.html").read_text()
    assert "Borrowing adds (95%)" in page and "Without the earlier run, the same folds give" in page


def test_a_borrowing_model_is_self_contained_and_identifies_both_training_cohorts(source_run, tmp_path):
    source_copy = shutil.copytree(source_run, tmp_path / "earlier")
    design = replace(DESIGN, pretrained=source_copy, cv={"name": "column", "column": "fold"})
    expected = run_study(SMALL, design, tmp_path / "all").predictions.query("fold == '0' and task == 'case'")
    test_mask = (SMALL.columns["fold"] == "0").to_numpy()
    run_study(SMALL.leave_out(test_mask, "new"), design, tmp_path / "run")
    shutil.rmtree(source_copy)
    model = load_model(tmp_path / "run")
    np.testing.assert_allclose(model.predict_cohort(SMALL.take(test_mask))[:, 0], expected["prediction"], atol=1e-4)
    assert model.find_training_subjects(SMALL).tolist() == (~test_mask).tolist()
    assert evaluate_model(model, LARGE.take(np.arange(30)), tmp_path / "seen").predictions["in_training_set"].all()
    new = simulate_scans(20, 5, **WEAK)[0]
    with pytest.warns(UserWarning, match="edges alone"):
        outputs = [
            model.predict(inputs, check_resemblance=False)["case"]
            for inputs in (new, list(map(compute_correlations, new)))
        ]
    assert np.corrcoef(outputs)[0, 1] > 0.9


def test_training_subjects_of_the_source_run_are_not_scored(source_run, tmp_path):
    series, table = simulate_scans(40, 2, **WEAK)
    series[:5] = simulate_scans(600, 1, **WEAK)[0][:5]
    run = run_study(Cohort.from_arrays(series, table, tasks=TASKS), replace(DESIGN, pretrained=source_run), tmp_path)
    assert set(run.predictions["subject"]) == set(table["subject"][5:])
    assert run.subjects["reason"].str.contains("pretraining set").sum() == 5


def test_nothing_is_borrowed_from_a_run_on_shuffled_labels(tmp_path):
    shuffled = replace(LARGE, targets=np.random.default_rng(0).permutation(LARGE.targets))
    design = replace(DESIGN, pretrained=run_study(shuffled, DESIGN, tmp_path / "noise").path)
    run = run_study(SMALL, design, tmp_path / "run")
    np.testing.assert_allclose(run.predictions["prediction"], run.predictions["without_borrowing"], rtol=1e-6)
    assert any("nothing is borrowed" in note for note in run.metrics()["notes"])


def test_tasks_are_matched_by_name_or_column_and_swapped_classes_are_refused(source_run, tmp_path):
    design = replace(DESIGN, pretrained=source_run)
    notes = run_study(
        create_series_cohort(40, 2, simulated=WEAK, target="age", split_by="study"), design, tmp_path / "a"
    ).metrics()["notes"]
    assert "asd starts from the earlier run's score for age." in notes
    with pytest.raises(InputError, match="swaps case and control"):
        run_study(create_series_cohort(40, 2, simulated=WEAK, target="case", positive=0), design, tmp_path / "b")


def test_test_subjects_do_not_change_their_folds_other_borrowed_predictions(source_run):
    design = replace(DESIGN, pretrained=source_run, cv={"name": "column", "column": "fold"}, trainer=EXACT_TRAINER)
    tasks, (series, table) = [*TASKS, {"column": "motion"}], simulate_scans(60, 2, **WEAK)
    before = compute_predictions(Cohort.from_arrays(series, table, tasks=tasks), design)
    rows = table.index[table["fold"] == 0][::2]
    series[rows] = simulate_scans(60, 3, **WEAK)[0][rows]
    table.loc[rows, ["case", "age", "motion"]] = [1, 29, 0.3]
    after = compute_predictions(Cohort.from_arrays(series, table, tasks=tasks), design)
    changed_mask = ~np.isclose(before["prediction"], after["prediction"], rtol=0, atol=1e-9)
    assert not changed_mask[(before["fold"] == "0") & ~before["subject"].isin(table["subject"][rows])].any()
    assert changed_mask[before["fold"] != "0"].any()


def test_a_model_of_format_1_reads_its_skill_from_its_run_directory(tmp_path):
    run = FORMATS / "1/ridge"
    assert load_model(run).skill.shape == (len(load_model(run).tasks), 2)
    with pytest.raises(InputError, match="Set pretrained to the whole directory"):
        run_study(
            SMALL, replace(DESIGN, pretrained=shutil.copytree(run / "model", tmp_path / "copy")), tmp_path / "run"
        )


def test_families_that_the_source_run_declared_must_be_declared_again(tmp_path):
    def create_family_cohort(seed, **keys):
        series, table = simulate_scans(40, seed, **WEAK)
        return Cohort.from_arrays(series, table.assign(kin=table.index + 30 * seed), target="age", **keys)

    design = replace(DESIGN, pretrained=run_study(create_family_cohort(1, group="kin"), DESIGN, tmp_path / "a").path)
    with pytest.raises(InputError, match=r"data\.group=kin"):
        run_study(create_family_cohort(2), design, tmp_path / "b")
    assert len(run_study(create_family_cohort(2, group="kin"), design, tmp_path / "c").predictions) == 30


def test_tasks_named_after_the_same_groups_are_matched_only_for_the_same_target(tmp_path):
    def create_split_cohort(subjects, seed, target):
        return create_series_cohort(subjects, seed, simulated=WEAK, target=target, split_by="study")

    design = replace(DESIGN, pretrained=run_study(create_split_cohort(400, 1, "age"), DESIGN, tmp_path).path)
    for target in ("age", "motion"):
        notes = run_study(create_split_cohort(40, 2, target), design, tmp_path / target).metrics()["notes"]
        assert any("starts from" in note for note in notes) == (target == "age")


@pytest.fixture(scope="module")
def second_source_run(tmp_path_factory):
    cohort = create_series_cohort(200, 3, simulated=WEAK, target="age")
    return run_study(cohort, DESIGN, tmp_path_factory.mktemp("second_source")).path


def test_a_model_of_several_source_runs_excludes_their_subjects_and_predicts_like_its_run(
    source_run, second_source_run, tmp_path
):
    series, table = simulate_scans(48, 2, **WEAK)
    series[:3] = simulate_scans(600, 1, **WEAK)[0][:3]
    series[3:6] = simulate_scans(200, 3, **WEAK)[0][:3]
    table["kin"] = [*range(6), 0, 3, *range(8, 48)]
    table.loc[[6, 7], "fold"] = table.loc[[0, 3], "fold"].to_numpy()
    cohort = Cohort.from_arrays(series, table, tasks=TASKS, group="kin")
    design = replace(DESIGN, pretrained=[source_run, second_source_run], cv={"name": "column", "column": "fold"})
    run = run_study(cohort, design, tmp_path / "all")
    assert set(run.predictions["subject"]) == set(table["subject"][8:])
    assert run.subjects["reason"].str.contains("pretraining set").sum() == 8
    assert "age starts from the earlier runs' score for age (run 1) and age (run 2)." in run.metrics()["notes"]
    test_mask = ((table["fold"] == 0) & (table.index >= 8)).to_numpy()
    model = load_model(run_study(cohort.leave_out(test_mask, "new"), design, tmp_path / "run").path)
    expected = run.predictions.query("fold == '0'").pivot(index="subject", columns="task", values="prediction")
    np.testing.assert_allclose(model.predict_cohort(cohort.take(test_mask)), expected[["case", "age"]], atol=1e-3)
    assert model.find_training_subjects(cohort).tolist() == (~test_mask).tolist()


def test_scores_for_one_target_are_weighted_by_their_explained_variance(source_run, second_source_run):
    first = replace(load_model(source_run), skill=torch.tensor([[0.0, 0.0], [1.0, 3.0]], dtype=torch.float64))
    second = replace(load_model(second_source_run), skill=torch.tensor([[0.5, 2.0]], dtype=torch.float64))
    predictions, _ = compute_source_predictions([first, second], SMALL)
    np.testing.assert_allclose(predictions.prior, [[0, 0, 0], [0, 0.9 * 1.0, 0.1 * 0.5]])


def test_errors_with_several_source_runs_name_the_cause(source_run, second_source_run):
    runs = [source_run, replace(load_model(second_source_run), fingerprints=None)]
    with pytest.raises(InputError, match=r"Pretrained run 2 of 2: .* no record"):
        exclude_pretraining_subjects(SMALL, Design(pretrained=runs))
    with pytest.raises(InputError, match="lists 2 runs; expected 1 for fine-tuning"):
        exclude_pretraining_subjects(SMALL, Design("pretrained", "finetune", pretrained=runs))


@pytest.mark.parametrize(
    ("column", "classes", "expected"),
    [
        ("dx", {"a": "0", "b": "1", "c": "2", "d": "7"}, [-1, 1, 1, 0]),
        ("other", {"a": "0", "b": "1", "c": "2"}, [0, 0, 0]),
        ("other", {"ADHD": "5", "autism": "6", "typical": "7"}, [1, 0, -1]),
        ("other", {"a": "Combined", "b": "anxious", "c": "none"}, [1, 0, 0]),
        ("other", {"autism": "6", "anxious": "5", "typical": "7"}, [0, 0, 0]),
    ],
)
def test_classes_match_a_binary_task_by_labels_or_name(column, classes, expected):
    binary = Task("adhd", "binary", "DX", cases=["1", "2", "combined"], controls=["0", "typical"])
    tasks = [Task("group", "multiclass", column, [cell], label=label) for label, cell in classes.items()]
    assert match_classes(binary, tasks) == expected


def test_classes_start_from_a_binary_task_of_the_same_name(source_run, tmp_path):
    series, table = simulate_scans(60, 2, **WEAK)
    table["case"] = table["case"].where(table["case"] == 0, table["case"] + table.index % 2)
    source = load_model(source_run)
    source = replace(source, tasks=(replace(source.tasks[0], cases=("1", "2")), source.tasks[1]))
    cohort = Cohort.from_arrays(series, table, tasks=[{"column": "case", "kind": "multiclass"}])
    predictions, _ = compute_source_predictions([source], cohort)
    np.testing.assert_allclose(predictions.prior[:, 0] / source.skill[0, 0], [-1, 0.5, 0.5])
    run = run_study(cohort, replace(DESIGN, pretrained=source), tmp_path)
    assert run.metrics()["assessment"]["case"]["borrowing"]["gain"]["value"] > 0


def test_skill_ignores_the_intercepts_of_folds():
    rng = np.random.default_rng(0)
    signal = rng.normal(size=4000)
    target = 0.5 * signal + rng.normal(size=4000)
    table = pd.DataFrame({"subject": range(4000), "task": "age", "repeat": 0, "site": "a", "target": target})
    # The folds' intercepts are uncorrelated with the signal, and opposed to their test subjects' targets.
    prediction = signal - 0.3 * np.sign(target - 0.5 * signal)
    skill = estimate_skill(table.assign(prediction=prediction, decision_score=signal), ["age"])
    assert skill[0, 0] == pytest.approx(0.5, abs=0.05)
    assert estimate_skill(table.assign(prediction=prediction), ["age"])[0, 0] < 0.3
