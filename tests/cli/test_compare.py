from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from sklearn.metrics import roc_auc_score

from neuromtl.statistics.multiplicity import adjust_holm
from neuromtl.study.run_folder import RunFolder
from tests.studies import QUICK_OVERRIDES

pytestmark = pytest.mark.usefixtures("no_figure_rendering")

ROW_INDICES = np.arange(200)


def write_run(
    name,
    signal,
    seed,
    folds=(ROW_INDICES // 2 % 5, ROW_INDICES // 40),
    subjects="s",
    task="[b]case",
    column="decision_score",
):
    """Write a finished run with two repeats, and return each fold's AUROC."""
    random = np.random.default_rng(seed)
    table = pd.concat(
        pd.DataFrame(
            {
                "subject": [f"{subjects}{row}" for row in ROW_INDICES],
                "site": "A",
                "task": task,
                "repeat": repeat,
                "fold": fold,
                "target": ROW_INDICES % 2.0,
                "prediction": stats.norm.cdf(
                    signal * (ROW_INDICES % 2 - 0.5) + random.standard_normal(len(ROW_INDICES))
                ),
            }
        )
        for repeat, fold in enumerate(folds)
    )
    table[column] = table["prediction"]
    run = RunFolder(Path(name))
    with run.claim({"cv": {}}, name):
        run.write_table("predictions.tsv", table)
        run.write_table("subjects.tsv", table[:200][["subject"]].assign(used=True, group=ROW_INDICES))
        run.write_json("metrics.json", {"targets": {task: {"kind": "binary", "subjects": 200}}})
    return np.array(
        [roc_auc_score(rows.target, rows.prediction) for _, rows in table.groupby(["repeat", "fold"]) if len(rows) > 1]
    )


def read_concordance(name):
    """Return a ``[repeat, case, control]`` array that is 1 where the case scores higher."""
    scores = RunFolder(Path(name)).predictions["prediction"].to_numpy().reshape(2, 100, 2)
    return (scores[:, :, None, 1] > scores[:, None, :, 0]).astype(float)


def test_comparison_matches_scipy_and_the_closed_form(command):
    a, b, _ = write_run("a", 2.0, 0), write_run("b", 0.5, 1), write_run("c", 0.5, 2)
    printed = command("evaluate", "compare=[a,b,c]", "out=out")
    run = RunFolder(Path("out"))
    table = run.table("comparison.tsv")
    assert (table["run_a"] + table["run_b"]).tolist() == ["ab", "ac", "bc"]
    # DeLong's paired variance in each repeat, times Nadeau and Bengio's factor for five folds.
    differences = read_concordance("a") - read_concordance("b")
    variance = sum(differences.mean(axis).var(1, ddof=1) / 100 for axis in (1, 2)).mean() * (1 + 5 / 4)
    t = differences.mean() / np.sqrt(variance)
    first = table.iloc[0]
    assert first["t"] == pytest.approx(t, rel=1e-4)
    assert first["p"] == pytest.approx(2 * stats.t.sf(t, 99), rel=1e-3)
    assert first["low"] == pytest.approx(differences.mean() * (1 - stats.t.ppf(0.975, 99) / t), rel=1e-3)
    assert first["wilcoxon_p"] == pytest.approx(stats.wilcoxon(a, b).pvalue)
    np.testing.assert_allclose(table["p_holm"], adjust_holm(table["p"].to_numpy()))
    assert run.metrics()["comparisons"][0]["p"] == pytest.approx(first["p"])
    assert run.config()["compare"] == ["a", "b", "c"]
    assert (printed.count("run 1"), printed.count("unclear"), printed.count("[b]case")) == (2, 1, 3)

    command("evaluate", "compare=[a,b,c]", "against_first=true", "metric=accuracy", "out=first")
    assert RunFolder(Path("first")).table("comparison.tsv")["metric"].tolist() == ["accuracy"] * 2


def test_holm_steps_down_and_skips_undefined_tests():
    adjusted = adjust_holm(np.array([0.04, np.nan, 0.01, 0.03, 0.9]))
    np.testing.assert_allclose(adjusted, [0.09, np.nan, 0.04, 0.09, 0.9])


def test_runs_without_decision_scores_are_compared_within_folds(command):
    fold_scores = write_run("a", 2.0, 0), write_run("b", 0.5, 1, column="prediction")
    assert "within folds" in command("evaluate", "compare=[a,b]", "out=out")
    row = RunFolder(Path("out")).table("comparison.tsv").iloc[0]
    assert [row["mean_a"], row["mean_b"]] == pytest.approx([scores.mean() for scores in fold_scores])


def test_leave_one_out_runs_can_be_compared(command):
    write_run("a", 2.0, 0, folds=(ROW_INDICES,))
    write_run("b", 0.0, 1, folds=(ROW_INDICES,))
    command("evaluate", "compare=[a,b]", "out=out")
    assert RunFolder(Path("out")).table("comparison.tsv")["p"].item() < 0.001


def test_folds_may_differ_in_name_only(command, refusal):
    write_run("a", 1, 0)
    write_run("renamed", 1, 0, folds=(4 - ROW_INDICES // 2 % 5, ROW_INDICES // 40 + 7))
    command("evaluate", "compare=[a,renamed]", "out=out")
    assert RunFolder(Path("out")).table("comparison.tsv")[["difference", "p"]].to_numpy().tolist() == [[0, 1]]
    write_run("reshuffled", 1, 0, folds=(ROW_INDICES // 4 % 5, ROW_INDICES // 40))
    write_run("others", 1, 0, subjects="t")
    write_run("elsewhere", 1, 0, task="other")
    for arguments, message in {
        "compare=[a,reshuffled]": "different folds",
        "compare=[a,others]": "different subjects",
        "compare=[a,elsewhere]": "no task in common",
        "compare=[a,./a]": "two or more different runs",
        "compare=[a,nowhere]": "expected a run directory",
        "compare=[a,out]": "not a cross-validated run",
        "compare=a": "valid list",
        "compare=[a,renamed] metric=mae": "Use one of accuracy",
        "compare=[a,renamed] run=a": "Omit run",
    }.items():
        assert message in refusal("evaluate", *arguments.split(), "out=refused")
    assert not Path("refused").exists()
    assert "different run" in refusal("evaluate", "compare=[a,renamed]", "out=a")


def test_trained_runs_can_be_compared(command):
    for model in ("mmoe", "shared_bottom"):
        command("train", *QUICK_OVERRIDES, f"model={model}", f"out={model}")
    command("evaluate", "compare=[mmoe,shared_bottom]", "out=out")
    table = RunFolder(Path("out")).table("comparison.tsv")
    assert table[["task", "folds"]].to_numpy().tolist() == [["asd", 3], ["adhd", 3]]
    assert table["p"].between(0, 1).all()
