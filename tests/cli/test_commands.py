import json
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

from tests.cohorts import write_abide, write_adhd200_matrices
from tests.paths import REPOSITORY
from tests.studies import QUICK_OVERRIDES

pytestmark = pytest.mark.usefixtures("no_figure_rendering")

SMALL_MMOE = (
    "experiment=mmoe",
    "cv.repeats=1",
    "cv.folds=3",
    "model.hidden=6",
    "trainer.max_epochs=2",
    "features.alpha=1",
)


def read_table(path):
    return pd.read_csv(path, sep="\t")


def test_the_default_study_recovers_the_planted_signal(tmp_path):
    process = subprocess.run(
        [sys.executable, REPOSITORY / "train.py"], cwd=tmp_path, capture_output=True, text=True, check=True
    )
    assert "Majority" in process.stdout
    # A slow machine prints progress lines.
    assert all(line.startswith("Training: ") for line in process.stderr.splitlines())
    (run,) = (tmp_path / "runs").iterdir()
    metrics, predictions = json.loads((run / "metrics.json").read_text()), read_table(run / "predictions.tsv")
    assert list(predictions)[:7] == ["subject", "site", "task", "repeat", "fold", "target", "prediction"]
    assert metrics["seconds"].keys() == {"load", "features", "train", "total"}
    for task in ("asd", "adhd"):
        rows = predictions[predictions["task"] == task]
        assert metrics["tasks"][task]["auroc"]["mean"] == pytest.approx(
            roc_auc_score(rows["target"], rows["decision_score"])
        )
        assert metrics["tasks"][task]["auroc"]["mean"] > 0.75
    assert read_table(run / "subjects.tsv")["used"].sum() == len(predictions) == 400
    assert 0 < (read_table(run / "edges.tsv")["frequency"] == 1).mean() < 1


def test_both_cohorts_train_and_the_model_identifies_its_training_subjects(command, tmp_path):
    abide, adhd = write_abide(tmp_path / "d"), write_adhd200_matrices(tmp_path / "d")
    command("train", *SMALL_MMOE, "data_root=d", "out=run")
    assert len(read_table("run/predictions.tsv")) == len(abide.ids) + len(adhd.ids)
    assert "48 of 48 subjects were in the model's training set" in command("evaluate", "run=run", "out=both")
    assert "24 of 24" in command("evaluate", "run=run", "data=abide", "data_root=d", "out=one")
    merged = read_table("one/predictions.tsv").merge(read_table("both/predictions.tsv"), on=["subject", "task"])
    assert len(merged) == 2 * 24
    assert merged["prediction_x"].tolist() == pytest.approx(merged["prediction_y"], rel=1e-12)
    assert json.loads(Path("one/metrics.json").read_text())["tasks"] == {}


def test_new_subjects_are_scored(command, refusal):
    command("train", *QUICK_OVERRIDES, "out=run")
    new = ("evaluate", "run=run", "data=simulated", "data.regions=14", "data.seed=1")
    assert "training set" not in command(*new, "out=new")
    assert json.loads(Path("new/metrics.json").read_text())["targets"]["asd"]["subjects"] == 200
    assert "holds a different run" in refusal(*new, "out=run")


def test_the_ablation_sweep_gives_each_job_its_directory(command):
    overrides = [key for key in QUICK_OVERRIDES if not key.startswith(("features", "data.regions"))]
    command("train", "sweep=mmoe_ablations", *overrides, "report=false", "out=sweep")
    assert len({read_table(f"sweep/{job}/predictions.tsv")["prediction"].sum() for job in range(6)}) == 6


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["data=adhd200", "data_root=nowhere"], "nitrc.org"),
        (["model.expertz=3"], "model.expertz"),
        (["+model.expertz=3"], "Unknown key model.expertz"),
        (["+sed=3"], "Unknown key sed"),
        (["model.dropout=2"], "model.dropout=2"),
        (["trainer.precision=8"], "trainer.precision=8"),
        (["trainer.devices=2"], "trainer.devices"),
        (["memory_gb=inf"], "memory_gb=inf"),
        (["trainer=null"], "trainer"),
        (["model.name=[a]"], "Unknown model ['a']"),
        (["model.hidden=1000000000", "features=pearson"], "Use a smaller model"),
        (["cv=column"], "cv.column"),
        (["cv=column", "cv.column=nope"], "cv.column=nope names no column"),
        (["data.subjects=24"], "6 cases, too few for cv.folds=10"),
        (["features.alpha=40"], "The largest value that gives some is features.alpha="),
    ],
)
def test_bad_settings_give_one_error_and_write_nothing(refusal, arguments, message):
    assert message in refusal("train", "out=run", *arguments)
    assert not Path("run").exists()


@pytest.mark.parametrize("damage", ["truncated", "regions"])
def test_a_damaged_file_is_named(refusal, tmp_path, damage):
    path = write_abide(tmp_path / "d").files[3]
    text = path.read_text()
    without_last_column = "".join(line.rsplit("\t", 1)[0] + "\n" for line in text.splitlines())
    path.write_text(text[: len(text) // 2] if damage == "truncated" else without_last_column)
    message = refusal("train", "data=abide", "data_root=d")
    assert path.name in message
    assert damage in message


def test_a_missing_or_damaged_model_is_named(command, refusal):
    assert "run=DIRECTORY" in refusal("evaluate")
    assert "holds no saved model" in refusal("evaluate", "run=nowhere")
    command("train", *QUICK_OVERRIDES, "out=run")
    Path("run/model/weights.safetensors").write_bytes(b"cut")
    assert "weights.safetensors is missing or damaged" in refusal("evaluate", "run=run")


def test_the_centralized_experiment_lists_common_and_specific_edges(command):
    sizes = ("data.subjects=60", "data.features=30", "data.relatedness=0.5", "cv.repeats=1", "cv.folds=3")
    assert "all together" in command("train", "experiment=centralized_synthetic", *sizes, "out=run")
    edges, top = read_table("run/edges.tsv"), read_table("run/top_edges.tsv")
    frequency = edges.pivot(index="feature", columns="task", values="frequency")
    common = top[top["pattern"] == "common"]
    assert common["frequency"].tolist() == pytest.approx(sorted(frequency.min(axis=1).loc[lambda f: f > 0])[::-1])
    assert set(top[top["task"] == "task1"]["feature"]) == set(frequency.query("task1 > task2").index)
    assert (edges["common_weight"] + edges["specific_weight"]).tolist() == pytest.approx(edges["weight"], abs=1e-5)
    assert read_table("run/selection.tsv").groupby(["fold", "task"])["chosen"].sum().eq(1).all()
    assert set(read_table("run/curves.tsv")["curve"]) == {"objective"}


# centralized_tables includes centralized_baselines, and runs its 7 jobs on each of 4 data sets.
@pytest.mark.parametrize(("sweep", "job_count"), [("tables", 28), ("gamma", 9)])
def test_the_centralized_sweeps_run(command, sweep, job_count):
    sizes = (
        "data.tasks=2",
        "data.subjects=30",
        "data.features=5",
        "cv.repeats=1",
        "cv.folds=2",
        "cv.inner_folds=2",
        "stability=false",
    )
    command(
        "train", "experiment=centralized_synthetic", f"sweep=centralized_{sweep}", *sizes, "report=false", "out=sweep"
    )
    assert len(list(Path("sweep").glob("*/metrics.json"))) == job_count
