"""Measure the duration and peak memory of complete commands."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from benchmarks.measure import Row, time_call
from neuromtl import load_model
from neuromtl.data.simulated import Simulated

ROOT = Path(__file__).parents[1]
MODELS = {
    "the defaults of data=table": "features=log_views model=centralized_ridge",
    "ridge": "features=pearson model=ridge",
    "centralized": "features=pearson model=centralized",
    "MMoE with GBFS": "",
}
OPTIONS = {
    "without the report": "report=false",
    "without the halves' edge maps": "stability=false",
    "with 1,000 permutations": "permutations=1000",
    "with ComBat": "features.combat=true",
    "with ten times the fits": "cv.repeats=10",
}


def run_python(arguments: list[str], directory: Path | str) -> tuple[int, int]:
    """Return the exit status and peak resident memory of a new process."""
    process = subprocess.Popen([sys.executable, *arguments], cwd=directory, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    return process.returncode, usage.ru_maxrss


def time_command(work: str, overrides: str, script: str = "train.py", directory: Path | None = None) -> Row:
    arguments = [str(ROOT / script), *overrides.split()]
    with tempfile.TemporaryDirectory() as empty_directory:
        seconds, (status, peak_rss) = time_call(lambda: run_python(arguments, directory or empty_directory))
    peak_gb = peak_rss / (1e9 if sys.platform == "darwin" else 1e9 / 1024)
    return Row(work, "", seconds, quality="FAILED" if status else "", notes=overrides, peak_gb=peak_gb)


def everyday(quick: bool) -> Iterator[Row]:
    yield time_command("Help", "--help")
    yield time_command("The default study", "trainer.max_epochs=1 cv.folds=2" if quick else "")
    for subject_count, region_count in [(100, 20)] if quick else [(150, 64), (1035, 200)]:
        size = f"{subject_count:,} x {region_count} regions"
        ridge = f"data.subjects={subject_count} data.regions={region_count} {MODELS['ridge']}"
        with tempfile.TemporaryDirectory() as directory:
            yield time_command(f"Ridge, {size}", f"{ridge} out=run", directory=Path(directory))
            yield from time_single_prediction(Path(directory), region_count)
        for work, overrides in ({} if quick else OPTIONS).items():
            yield time_command(f"Ridge, {size}, {work}", f"{ridge} {overrides}")


def time_single_prediction(directory: Path, region_count: int) -> Iterator[Row]:
    """Time the prediction of a new scan by the model in ``directory``."""
    np.savetxt(directory / "new.1D", Simulated(subjects=10, regions=region_count, seed=1).series()[0])
    (directory / "new.csv").write_text("subject\nnew\n")
    overrides = "run=run data=table data.table=new.csv data.files=*.1D data.orientation=time_by_region cache_dir=cache"
    row = time_command(f"One subject, {region_count} regions, evaluate.py", overrides, "evaluate.py", directory)
    import_seconds, _ = time_call(lambda: run_python(["-c", "import torch, pandas"], directory))
    yield replace(row, peer="importing torch and pandas", peer_seconds=import_seconds)
    scan_path = directory / "new.1D"
    seconds, _ = time_call(lambda: load_model(directory / "run").predict(scan_path, orientation="time_by_region"))
    yield replace(row, work=f"One subject, {region_count} regions, load_model and predict", seconds=seconds, notes="")


def many_fits(quick: bool) -> Iterator[Row]:
    """Compare 1 and 10 repeats, with a memory budget that a single repeat already fills."""
    for name, overrides in {
        "MMoE": "features=pearson trainer.max_epochs=2",
        "centralized": f"{MODELS['centralized']} model.gamma=[0.7,0.5,0.35]",
    }.items():
        size = "data.subjects=100 data.regions=10 cv.folds=2" if quick else "data.subjects=600 data.regions=100"
        for repeat_count in (1,) if quick else (1, 10):
            repeats = f"cv.repeats={repeat_count}"
            yield time_command(f"{name}, {repeats}", f"{size} {overrides} {repeats} report=false")


def large(quick: bool) -> Iterator[Row]:
    """Time large cohorts with 2 folds, since folds of this size run sequentially."""
    for subject_count, region_count in [(200, 30)] if quick else [(10_000, 200), (1000, 1000)]:
        for name, overrides in MODELS.items():
            size = f"data.subjects={subject_count} data.regions={region_count} cv.folds=2 cv.inner_folds=2"
            work = f"{subject_count:,} subjects x {region_count:,} regions, {name}"
            yield time_command(work, f"{size} stability=false {overrides}")
