"""``hydra/launcher=slurm`` on a real SLURM, against the same commands without a launcher."""

import os
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest

from neuromtl import RunFolder
from tests.paths import REPOSITORY
from tests.slurm.polling import query_slurm, wait_until

TRAIN = REPOSITORY / "train.py"
STUDY = """
data: {subjects: 80, regions: 14}
features: pearson
model: {hidden: 6}
cv: {folds: 3, inner_folds: 2}
trainer: {precision: 64-true, max_epochs: 2, accelerator: cpu}
chunk_folds: 1
stability: false
report: false
"""
#: The final fit, three folds and two stacking splits.
CHUNK_COUNT = 6
SLURM = ("-m", "hydra/launcher=slurm")
#: A plug-in that records each chunk that starts training. A job's first attempt blocks in its third.
PLUG_IN = """
import os, time
from pathlib import Path

import lightning as L
from neuromtl.models.callbacks import Callback

class BlockThirdChunk(L.Callback):
    chunk_count = 0

    def on_train_epoch_end(self, trainer, module):
        if trainer.current_epoch:
            return
        BlockThirdChunk.chunk_count += 1
        attempt = os.environ.get("SLURM_RESTART_COUNT", "0")
        with open("attempts.txt", "a") as attempts:
            print(attempt, file=attempts)
        if attempt == "0" and self.chunk_count == 3 and not Path("blocked").exists():
            Path("blocked").touch()
            time.sleep(600)

class Block(Callback):
    name = "block"

    def create(self):
        return BlockThirdChunk()
"""
BLOCKING = (*SLURM, "callbacks=block", "inner_score=false", "out=sweep")


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("study.yaml").write_text(STUDY)
    metadata = Path("plug_in/blocking-1.dist-info")
    metadata.mkdir(parents=True)
    (metadata / "METADATA").write_text("Name: blocking\nVersion: 1")
    (metadata / "entry_points.txt").write_text("[neuromtl.components]\nblocking = blocking")
    Path("plug_in/blocking.py").write_text(PLUG_IN)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "plug_in"), prepend=os.pathsep)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


def start_command(*arguments):
    command = [sys.executable, TRAIN, "experiment=study.yaml", *arguments]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def wait_for_command(process, expected_status=0):
    try:
        output = process.communicate(timeout=300)[0]
    finally:
        process.kill()
    assert process.returncode == expected_status, output
    assert "Traceback" not in output
    assert "warning" not in output.lower()
    return output


def run_command(*arguments):
    return wait_for_command(start_command(*arguments))


def assert_equal_tables(actual, expected, name="predictions.tsv"):
    pd.testing.assert_frame_equal(RunFolder(Path(actual)).table(name), RunFolder(Path(expected)).table(name), rtol=1e-9)


def test_a_sweep_equals_the_local_sweep():
    run_command("-m", "model.dropout=0,0.5", "out=local")
    assert "Headline" in run_command(*SLURM, "model.dropout=0,0.5", "out=sweep")
    assert len(list(Path("sweep/.submitit").glob("*/*_result.pkl"))) == 2
    for name in ("sweep.tsv", "headline.tsv", "0/predictions.tsv", "1/predictions.tsv"):
        assert_equal_tables("sweep", "local", name)


def test_shards_merge_into_the_single_run():
    run_command("out=local")
    assert "The shards are merged" in run_command(*SLURM, "shards=2", "shard=range(2)", "out=merged")
    assert_equal_tables("merged", "local")


def test_a_job_at_its_time_limit_is_requeued_and_keeps_its_finished_chunks():
    run_command("out=local")
    # SLURM checks time limits every 30 s, so the signal comes 30 to 60 s after the start.
    run_command(*BLOCKING, "hydra.launcher.timeout_min=2", "hydra.launcher.signal_delay_s=60")
    assert Path("attempts.txt").read_text().split() == ["0"] * 3 + ["1"] * (CHUNK_COUNT - 2)
    assert_equal_tables("sweep/0", "local")


def test_a_cancelled_job_ends_the_command_and_the_same_command_resumes_it():
    run_command("out=local")
    process = start_command(*BLOCKING)
    wait_until(Path("blocked").exists, "the job blocks")
    query_slurm("scancel", "--name=neuromtl")
    assert "1 of 1 jobs failed" in wait_for_command(process, expected_status=1)
    assert not RunFolder(Path("sweep/0")).complete
    run_command(*BLOCKING)
    assert len(Path("attempts.txt").read_text().split()) == CHUNK_COUNT + 1
    assert_equal_tables("sweep/0", "local")
