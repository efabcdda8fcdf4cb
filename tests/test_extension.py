"""The package in ``examples/plugin``, installed and used from the command line."""

import os
import shutil
import subprocess
import sys
import tomllib

import numpy as np
import pandas as pd
import pytest

from neuromtl import Design, InputError, RunFolder
from neuromtl.data.simulated import Simulated
from neuromtl.models.linear.ridge import Ridge
from tests.paths import REPOSITORY

PLUG_IN = REPOSITORY / "examples" / "plugin"
SIZES = {"subjects": 80, "regions": 10, "effect": 3, "dead_fraction": 0}
RUNS = {
    "step": ["features=strength", "model=ridge"],
    "selector": ["features=strongest", "features.count=3", "model=ridge"],
    "model": ["features=pearson", "model=mean_difference"],
}
DUPLICATE_NAME_SOURCE = """
from typing import ClassVar
from neuromtl.models.per_task import PerTaskModel

class DuplicateRidge(PerTaskModel):
    name: ClassVar[str] = "ridge"
"""
# One process for all commands, since each would spend its time on imports.
COMMANDS = """
import sys
from neuromtl import cli

for name, *arguments in {commands!r}:
    sys.argv = [name, *arguments]
    getattr(cli, name)()
"""


@pytest.fixture(scope="module")
def training_result(tmp_path_factory):
    """The directory of the runs, and the standard error of their training."""
    directory = tmp_path_factory.mktemp("plug-in")
    project = tomllib.loads((PLUG_IN / "pyproject.toml").read_text())["project"]
    ((group, entry_points),) = project["entry-points"].items()
    (metadata_directory := directory / "site" / "my_lab-0.1.0.dist-info").mkdir(parents=True)
    (metadata_directory / "METADATA").write_text(f"Name: {project['name']}\nVersion: {project['version']}\n")
    lines = [f"{name} = {module}" for name, module in {**entry_points, "duplicate": "duplicate"}.items()]
    (metadata_directory / "entry_points.txt").write_text("\n".join([f"[{group}]", *lines]))
    shutil.copy(PLUG_IN / "my_lab.py", directory / "site")
    (directory / "site" / "duplicate.py").write_text(DUPLICATE_NAME_SOURCE)

    def run_commands(commands):
        paths = os.pathsep.join(filter(None, [str(directory / "site"), os.environ.get("PYTHONPATH")]))
        process = subprocess.run(
            [sys.executable, "-c", COMMANDS.format(commands=commands)],
            cwd=directory,
            env={**os.environ, "PYTHONPATH": paths, "XDG_CACHE_HOME": str(directory / "cache")},
            capture_output=True,
            text=True,
        )
        assert process.returncode == 0, process.stderr
        return process.stderr

    data = ["data=simulated", *(f"data.{key}={value}" for key, value in SIZES.items())]
    stderr = run_commands(
        [
            ["train", *data, *keys, "cv.folds=3", f"out={name}", f"report={name == 'step'}"]
            for name, keys in RUNS.items()
        ]
    )
    run_commands([["evaluate", f"run={name}", *data, "data.seed=1", f"out=new-{name}"] for name in RUNS])
    return directory, stderr


@pytest.mark.parametrize("name", RUNS)
def test_a_new_process_predicts_from_the_saved_run(training_result, name):
    table = pd.read_csv(training_result[0] / f"new-{name}" / "predictions.tsv", sep="\t")
    assert table["subject"].nunique() == SIZES["subjects"]
    assert table["prediction"].between(0, 1).all() and table["prediction"].nunique() > 40


def test_a_step_that_changes_the_feature_count_leaves_patterns_and_no_weights(training_result):
    run = RunFolder(training_result[0] / "step")
    assert run.edges["weight"].isna().all() and run.edges["pattern"].notna().all()
    assert (run.path / "report.html").is_file()


def test_the_selector_is_called(training_result):
    assert (
        3 <= RunFolder(training_result[0] / "selector").edges.query("task == 'asd'")["weight"].astype(bool).sum() <= 6
    )


def test_the_saved_model_is_the_plug_in_model(training_result):
    cohort, new = (Simulated(**SIZES, seed=seed).load() for seed in (0, 1))
    target = cohort.targets[:, 0]
    direction = cohort.edges[target == 1].mean(0) - cohort.edges[target == 0].mean(0)
    table = pd.read_csv(training_result[0] / "new-model" / "predictions.tsv", sep="\t").query("task == 'asd'")
    scores = pd.Series(new.edges @ direction, new.subjects["subject"])[table["subject"]]
    logits = np.log(table["prediction"] / (1 - table["prediction"]))
    assert np.corrcoef(scores, logits)[0, 1] == pytest.approx(1)


def test_an_external_class_cannot_replace_a_built_in(training_result):
    directory, stderr = training_result
    assert "duplicate.DuplicateRidge is ignored" in stderr
    assert "alpha" in RunFolder(directory / "step").config()["model"]


def test_a_class_is_refused_under_a_name_that_it_only_inherits():
    class UnnamedRidge(Ridge):
        pass

    with pytest.raises(InputError, match="needs a unique name"):
        Design(model=UnnamedRidge())


def test_a_saved_run_names_the_plug_in_that_is_missing(training_result, refusal):
    assert "install the plug-in" in refusal("evaluate", f"run={training_result[0] / 'model'}", "data=simulated")
