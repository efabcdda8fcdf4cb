"""Imports and shutdown work that a command skips, measured in subprocesses."""

import os
import subprocess
import sys

import numpy as np
import pytest

from neuromtl.data.simulated import Simulated

REGION_COUNT = 12
#: Each of these would take longer to import than a small study takes to train.
SLOW_IMPORTS = {"lightning", "nilearn", "numba", "scipy.stats", "sklearn", "torchmetrics", "triton", "wandb"}
SCRIPT = """
import atexit, gc, sys
from neuromtl import cli
{before}
# The first to be registered is the last to run.
atexit.register(lambda: print(gc.get_freeze_count() > 100_000, *sys.modules))
cli.{command}()
"""
EVALUATION_KEYS = (
    "run=run data=table data.table=new.csv data.files=*.1D data.orientation=time_by_region cache_dir=cache"
)


def launch_command(directory, command, keys, before=""):
    """Return whether ``command`` exited without a final garbage collection, and the modules that it imported."""
    process = subprocess.run(
        [sys.executable, "-c", SCRIPT.format(command=command, before=before), *keys.split()],
        cwd=directory,
        env=os.environ | {"XDG_CACHE_HOME": str(directory / "cache")},
        capture_output=True,
        text=True,
        check=True,
    )
    assert "leaked" not in process.stderr
    is_frozen, *modules = process.stdout.splitlines()[-1].split()
    return is_frozen == "True", set(modules)


@pytest.fixture(scope="module")
def training_result(tmp_path_factory):
    directory = tmp_path_factory.mktemp("start")
    np.savetxt(directory / "new.1D", Simulated(subjects=10, regions=REGION_COUNT, seed=1).series()[0])
    (directory / "new.csv").write_text("subject\nnew\n")
    keys = f"data.subjects=80 data.regions={REGION_COUNT} features=log_views model=centralized_ridge cv.folds=2"
    return directory, launch_command(directory, "train", f"{keys} out=run")[1]


def test_a_classification_study_and_its_report_import_no_slow_library(training_result):
    directory, modules = training_result
    assert {"roc_calibration", "connectome"} <= {path.stem for path in directory.glob("run/figures/*.pdf")}
    assert not modules & SLOW_IMPORTS


def test_a_new_subject_needs_no_figures_statistics_or_final_garbage_collection(training_result):
    directory, _ = training_result
    is_frozen, modules = launch_command(directory, "evaluate", f"{EVALUATION_KEYS} out=new")
    assert "Median" in (directory / "new/report.html").read_text("utf-8")
    assert is_frozen
    assert not modules & {*SLOW_IMPORTS, "matplotlib", "scipy"}


def test_a_file_that_a_plug_in_leaves_open_is_still_written(training_result):
    directory, _ = training_result
    plug_in = """
from neuromtl.models.callbacks import Callback
log = open("left_open.txt", "w")
log.write("kept")
class CustomCallback(Callback):
    def note(self): ...
"""
    is_frozen, _ = launch_command(directory, "evaluate", f"{EVALUATION_KEYS} out=plugged", plug_in)
    assert not is_frozen
    assert (directory / "left_open.txt").read_text() == "kept"


def test_triton_prints_no_leak_warning(training_result):
    pytest.importorskip("triton")
    assert not launch_command(training_result[0], "evaluate", f"{EVALUATION_KEYS} out=triton", "import triton")[0]
