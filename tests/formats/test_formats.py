"""Run directories written by earlier releases, from simulated data. They never change."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from rich.console import Console

from neuromtl import load_model
from neuromtl.report.summary import print_summary
from neuromtl.study import run_folder
from neuromtl.study.run_folder import RunFolder
from tests.studies import QUICK_OVERRIDES

FORMATS_DIRECTORY = Path(__file__).parent
RUNS = sorted(path.parent.relative_to(FORMATS_DIRECTORY) for path in FORMATS_DIRECTORY.glob("*/*/config.yaml"))


def test_every_kind_of_saved_state_has_a_run():
    assert {
        "1/mmoe",
        "1/single_task",
        "1/centralized",
        "1/ridge",
        "2/borrowed",
        "2/cpm",
        "2/series",
        "3/default",
        "3/mmoe",
        "4/transfer",
        "4/gcn",
        "4/mean_mlp",
    } <= set(map(str, RUNS))


@pytest.mark.parametrize("run", RUNS, ids=str)
def test_a_saved_model_reproduces_its_stored_predictions(run):
    expected = json.loads((FORMATS_DIRECTORY / run.parent / "expected.json").read_text())
    predicted = load_model(FORMATS_DIRECTORY / run).predict(
        np.array(expected.get("matrices") or expected["series"]), facts=expected["facts"]
    )
    np.testing.assert_allclose(predicted, expected["predictions"][run.name], rtol=1e-5)


@pytest.mark.parametrize("run", [run for run in RUNS if run.name != "series"], ids=str)
def test_a_run_directory_opens_and_identifies_its_training_subjects(run, command):
    stored_run = RunFolder(shutil.copytree(FORMATS_DIRECTORY / run, Path("run")))
    assert set(stored_run.table("predictions.tsv")["task"]) == set(stored_run.metrics()["tasks"])
    assert "48 of 48 subjects were in the model's training set" in command("evaluate", "run=run", "out=again")


def test_a_fallback_model_reproduces_its_stored_predictions_from_matrices():
    expected = json.loads((FORMATS_DIRECTORY / "2/expected.json").read_text())
    with pytest.warns(UserWarning, match="edges alone"):
        predicted = load_model(FORMATS_DIRECTORY / "2/series").predict(
            [np.corrcoef(np.transpose(scan)) for scan in expected["series"]]
        )
    np.testing.assert_allclose(predicted, expected["predictions"]["twin"], rtol=1e-5)


@pytest.mark.parametrize("run", RUNS, ids=str)
def test_a_run_shows_its_stored_scores_and_reports_whether_they_come_from_pooled_predictions(run):
    stored_run, console = RunFolder(FORMATS_DIRECTORY / run), Console(width=1000, record=True)
    print_summary(stored_run, console)
    text = console.export_text()
    for scores in json.loads((stored_run.path / "metrics.json").read_text())["tasks"].values():
        assert f"{(scores.get('auroc') or scores['pearson_r'])['mean']:.3f}" in text
    assert ("stored by an earlier release" in text) == (run.parent.name in ("1", "2"))


def test_an_unfinished_run_of_an_earlier_format_is_trained_again(command, monkeypatch):
    study = ("train", *QUICK_OVERRIDES, "stability=false", "shards=2")
    with monkeypatch.context() as patch:
        patch.setattr(run_folder, "FORMAT", 2)
        command(*study, "shard=0", "out=run")
    command(*study, "shard=1", "out=run")
    assert not RunFolder("run").complete
    command(*study, "shard=0", "out=run")
    assert RunFolder("run").complete
    assert RunFolder("run").config()["provenance"]["format"] == run_folder.FORMAT
