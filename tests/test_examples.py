"""The scripts in ``examples``, and the manual's components. ``test_extension.py`` runs the plug-in."""

import re
import runpy

import pytest

from neuromtl import Design, load_model
from neuromtl.data.simulated import Simulated
from tests.paths import REPOSITORY
from tests.studies import run_study

EXAMPLES = REPOSITORY / "examples"


@pytest.fixture(autouse=True)
def working_directory(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("name", ["arrays_to_report", "own_estimator"])
def test_a_study_recovers_the_planted_effect(name):
    run = runpy.run_path(str(EXAMPLES / f"{name}.py"))["run"]
    assert (run.scores.query("metric == 'auroc'")["mean"] > 0.65).all()
    assert (run.path / "report.html").is_file()


def test_the_custom_trainer_recovers_the_planted_effect():
    assert runpy.run_path(str(EXAMPLES / "own_trainer.py"))["scores"]["test/asd/auroc"] > 0.7


def test_the_components_of_the_manual_train_and_predict(tmp_path):
    namespace = {"__name__": "manual"}
    for block in re.findall(r"```python\n(.*?)```", (EXAMPLES.parent / "docs" / "extending.md").read_text(), re.S):
        exec(block, namespace)
    source = Simulated(subjects=80, regions=10, effect=3)
    for features in (namespace["Fisher"](), namespace["Correlated"](count=5)):
        design = Design(features, namespace["Neighbours"](k=(1, 9)), {"name": "kfold", "folds": 3})
        run = run_study(source.load(), design, tmp_path / features.name)
        assert run.scores.query("task == 'asd' and metric == 'auroc'")["mean"].item() > 0.65
        assert 2 < load_model(run.path).predict(source.series())["asd"].nunique() <= 10
