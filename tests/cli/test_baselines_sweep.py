"""``sweep=baselines``, the folds that a run exports, and another tool's predictions."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import RidgeClassifier
from sklearn.metrics import roc_auc_score

from neuromtl import Cohort
from neuromtl.errors import InputError
from neuromtl.study.assessment.comparison import compare_runs
from neuromtl.study.run_folder import RunFolder
from tests.studies import create_small_cohort, create_small_design, run_study

pytestmark = pytest.mark.usefixtures("no_figure_rendering")

SMALL_OVERRIDES = ("cv.folds=3", "cv.inner_folds=2", "stability=false", "report=false", "out=sweep")
MODELS = ["centralized_ridge", "cpm", "logistic", "svm", "kernel_ridge", "centralized_ridge"]


@pytest.mark.parametrize("target", ["Group", "Age"])
def test_the_sweep_ends_with_paired_tests_against_the_default(command, target):
    random = np.random.default_rng(0)
    ids = [f"sub-{number:02}" for number in range(36)]
    for name in ids:
        np.savetxt(f"{name}.txt", random.standard_normal((80, 20)))
    columns = {"participant_id": ids, "Age": random.uniform(8, 30, 36), "Group": np.arange(36) % 2}
    pd.DataFrame(columns).to_csv("people.tsv", sep="\t", index=False)
    data = ("data=table", "data.table=people.tsv", "data.files=sub-*.txt", f"data.target={target}")
    output = command("train", "sweep=baselines", *data, *SMALL_OVERRIDES)
    comparison, job_numbers = RunFolder(Path("sweep/comparison")), [n for n in range(6) if target == "Group" or n != 2]
    runs, tests = comparison.table("runs.tsv"), comparison.table("comparison.tsv")
    assert runs["model"].tolist() == [MODELS[n] for n in job_numbers]
    assert runs["features"].tolist() == ["log_views", *["pearson"] * (len(job_numbers) - 2), "partial"]
    assert set(tests["run_a"]) == {"sweep/0"}
    assert tests["run_b"].tolist() == [f"sweep/{n}" for n in job_numbers[1:]]
    assert ("Job 2 is skipped" in output) == (target == "Age")
    assert "(cpm, pearson)" in output


@pytest.fixture(scope="module")
def run_and_tool(tmp_path_factory):
    """A run, and an external tool's predictions for its first task, computed only from ``folds.tsv``."""
    cohort = create_small_cohort(dead_fraction=0)
    design = create_small_design(model="ridge", cv={"name": "kfold", "folds": 3, "repeats": 2, "inner_folds": 2})
    run = run_study(cohort, design, tmp_path_factory.mktemp("run"))
    y, parts = cohort.targets[:, 0], []
    for _, rows in run.table("folds.tsv").groupby("repeat"):
        for fold in rows["fold"].unique():
            train = (rows[f"train_{fold}"] == 1).to_numpy() & ~np.isnan(y)
            test = (rows["fold"] == fold).to_numpy() & ~np.isnan(y)
            scores = RidgeClassifier().fit(cohort.edges[train], y[train]).decision_function(cohort.edges[test])
            test_rows = rows.loc[test, ["subject", "repeat", "fold"]]
            parts.append(test_rows.assign(task=cohort.tasks[0].name, target=y[test], prediction=scores))
    return run, pd.concat(parts, ignore_index=True)


def test_another_tools_predictions_are_compared(run_and_tool, command):
    run, tool = run_and_tool
    tool.assign(fold="f" + tool["fold"])[::-1].to_csv("tool.tsv", sep="\t", index=False)
    printed = command("evaluate", f"compare=[tool.tsv,{run.path}]", "out=out")
    (row,) = RunFolder(Path("out")).metrics()["comparisons"]
    scores = [roc_auc_score(rows["target"], rows["prediction"]) for _, rows in tool.groupby(["repeat", "fold"])]
    assert (row["folds"], row["mean_a"]) == (6, pytest.approx(np.mean(scores)))
    assert "tool.tsv (another tool)" in printed
    assert "cannot be checked" in Path("out/report.html").read_text()
    with pytest.raises(InputError, match="needs probabilities"):
        compare_runs([run.path, Path("tool.tsv")], Path("other"), metric="accuracy")


def edit_first_row(**cells):
    return lambda table: pd.concat([table[:1].assign(**cells), table[1:]])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda table: table[1:], "lacks subjects .*: subject {}"),
        (edit_first_row(subject="007"), "did not test: subject 007"),
        (edit_first_row(target=lambda row: 1 - row["target"]), "other targets .*: subject {}"),
        (edit_first_row(fold="new"), "other folds .*: subject {}"),
        (edit_first_row(prediction="NA"), "prediction that is not a finite number: subject {}"),
        (edit_first_row(task="iq"), "the task 'iq'"),
        (lambda table: pd.concat([table, table[:1]]), "two rows .*: subject {}"),
        (lambda table: table.drop(columns="repeat"), "needs a column repeat"),
        (lambda table: table.drop(columns="fold"), "no column fold"),
        (lambda table: table[:0], "no rows"),
    ],
)
def test_a_table_that_disagrees_with_the_run_is_refused_by_name(run_and_tool, tmp_path, change, message):
    run, tool = run_and_tool
    change(tool).to_csv(tmp_path / "tool.tsv", sep="\t", index=False)
    with pytest.raises(InputError, match="tool.tsv .*" + message.format(tool["subject"][0])):
        compare_runs([run.path, tmp_path / "tool.tsv"], tmp_path / "out")


def test_the_exported_folds_leave_relatives_out_of_training(tmp_path):
    cohort = create_small_cohort()
    folds, subjects = np.asarray(cohort.columns["fold"]), cohort.subjects.copy()
    first, relative = (np.flatnonzero(folds == name)[0] for name in "01")
    subjects.loc[relative, "group"] = subjects.loc[first, "group"]
    table = run_study(replace(cohort, subjects=subjects), create_small_design(model="ridge"), tmp_path).table(
        "folds.tsv"
    )
    assert table["fold"].tolist() == folds.tolist()
    assert np.flatnonzero((table["train_0"] == 0) & (folds != "0")).tolist() == [relative]


@pytest.mark.parametrize("model", ["cpm", {"name": "logistic", "C": 10}])
def test_exported_multiclass_predictions_in_any_order_equal_their_run(tmp_path, model):
    random = np.random.default_rng(0)
    table = pd.DataFrame({"dx": ["z", "b", "m"] * 15, "age": np.arange(45) % 2, "fold": np.arange(45) // 15})
    tasks = [{"name": "dx", "column": "dx", "kind": "multiclass"}, {"name": "old", "column": "age"}]
    cohort = Cohort.from_arrays(random.standard_normal((45, 50, 20)), table, tasks=tasks)
    run = run_study(cohort, create_small_design(model=model), tmp_path / "run")
    run.predictions[::-1].to_csv(tmp_path / "tool.tsv", sep="\t", index=False)
    comparison = compare_runs([run.path, tmp_path / "tool.tsv"], tmp_path / "out").table("comparison.tsv")
    assert comparison[["task", "folds", "difference"]].to_numpy().tolist() == [["dx", 3, 0], ["old", 3, 0]]
