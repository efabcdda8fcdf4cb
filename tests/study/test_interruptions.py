"""Shards, kills, full disks and running out of memory."""

import errno
import random
import signal
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

from neuromtl import load_model
from neuromtl.errors import InputError
from neuromtl.models.base import train_in_chunks
from neuromtl.models.networks.mmoe import MMoE
from neuromtl.study import run_folder
from neuromtl.study.folds import KFold
from tests.cohorts import write_abide
from tests.processes import start_training
from tests.series import create_series_cohort
from tests.studies import (
    TINY_NETWORK,
    compute_predictions,
    create_engine,
    create_random_problem,
    create_small_cohort,
    create_small_design,
    run_study,
)

COHORT, DESIGN = (
    create_small_cohort(),
    create_small_design(cv=KFold(folds=3, repeats=2), stability=True, permutations=2),
)


def test_shards_in_any_order_merge_to_the_single_run(tmp_path):
    single = run_study(COHORT, DESIGN, tmp_path / "single")
    completed = [
        run_study(COHORT, DESIGN, tmp_path / "sharded", shard=shard, shards=3).complete for shard in (2, 0, 0, 1)
    ]
    assert completed == [False, False, False, True]
    merged = run_folder.RunFolder(tmp_path / "sharded")
    for name in ("predictions.tsv", "edges.tsv"):
        pd.testing.assert_frame_equal(merged.table(name), single.table(name), rtol=1e-6, atol=1e-12)
    assert merged.metrics()["permutations"] == single.metrics()["permutations"]
    assert not merged.progress.exists()


def test_a_chunk_with_a_truncated_file_is_recomputed(tmp_path):
    (chunk, *_) = run_study(COHORT, DESIGN, tmp_path, shard=0, shards=2).progress.iterdir()
    chunk.write_bytes(chunk.read_bytes()[:-9])
    pd.testing.assert_frame_equal(
        run_study(COHORT, DESIGN, tmp_path).table("predictions.tsv"), compute_predictions(COHORT, DESIGN)
    )


def test_the_fallback_model_has_its_own_checkpoint(tmp_path):
    cohort = create_series_cohort()
    design = create_small_design(features="log_views", model="ridge", cv=KFold(folds=3))
    single = run_study(cohort, design, tmp_path / "single")
    run = run_study(cohort, design, tmp_path / "sharded", shard=0, shards=2)
    run.get_checkpoint_path(len(run.config()["provenance"]["plan"]["chunks"])).unlink()
    assert not run_study(cohort, design, run.path, shard=1, shards=2).complete
    assert run_study(cohort, design, run.path, shard=0, shards=2).complete
    expected, actual = (load_model(path).predict_cohort(cohort.keep_edges_only()) for path in (single.path, run.path))
    np.testing.assert_allclose(actual, expected, rtol=1e-9)


def test_a_full_disk_loses_no_finished_chunk(tmp_path, monkeypatch):
    def raise_disk_full(self, path=None, **options):
        if path is None:
            return to_csv(self)
        Path(path).write_text("half a ")
        raise OSError(errno.ENOSPC, "No space left on device")

    to_csv = pd.DataFrame.to_csv
    with monkeypatch.context() as patch:
        patch.setattr(pd.DataFrame, "to_csv", raise_disk_full)
        with pytest.raises(OSError, match="No space left"):
            run_study(COHORT, DESIGN, tmp_path)
    assert not list(tmp_path.glob("*.tsv"))
    expected = compute_predictions(COHORT, DESIGN)
    monkeypatch.setattr(MMoE, "train", None)
    assert run_study(COHORT, DESIGN, tmp_path).table("predictions.tsv").equals(expected)


def test_running_out_of_gpu_memory_shrinks_the_chunk(monkeypatch):
    model, train, limit = MMoE(experts=2, **TINY_NETWORK), MMoE.train, [2]
    problem = create_random_problem(model)
    problem = replace(problem, fits=problem.fits.take(torch.arange(3).repeat_interleave(3)))
    expected = model.train(problem, create_engine()).scores

    def train_with_memory_limit(self, problem, runner):
        if len(problem.fits) > limit[0]:
            raise torch.OutOfMemoryError
        return train(self, problem, runner)

    monkeypatch.setattr(MMoE, "train", train_with_memory_limit)
    scores = torch.cat([trained.scores for _, trained in train_in_chunks(model, problem, create_engine())])
    torch.testing.assert_close(scores, expected, equal_nan=True)
    limit[0] = 0
    with pytest.raises(InputError, match="out of memory on a single fit"):
        list(train_in_chunks(model, problem, create_engine()))


def test_a_study_killed_at_random_times_equals_an_uninterrupted_study(command, tmp_path):
    study = [
        "data.subjects=120",
        "data.regions=14",
        "features=pearson",
        "model.hidden=16",
        "cv.folds=6",
        "cv.repeats=3",
        "chunk_folds=1",
    ]
    command("train", *study, "report=false", "out=whole")
    rng = random.Random(0)
    for chunk_count in sorted(rng.sample(range(1, 15), 3)):
        job = start_training(tmp_path, *study, "report=false", "out=killed")
        while job.is_alive() and len(list(tmp_path.glob("killed/progress/chunk-*"))) < chunk_count:
            time.sleep(0.005)
        time.sleep(rng.uniform(0, 0.1))
        job.kill()
        job.join()
        assert job.exitcode == -signal.SIGKILL
    command("train", *study, "report=false", "out=killed")
    assert Path("killed/predictions.tsv").read_text() == Path("whole/predictions.tsv").read_text()
    assert not list(Path("killed").rglob(".partial*"))


def test_four_jobs_start_on_one_cold_cache(tmp_path):
    write_abide(tmp_path / "data")
    study = ["report=false", "data=abide", "cache_dir=cache", "features=pearson", "model=ridge", "cv.folds=3"]
    # Two of them are the same command, as a requeued job and its original can be.
    jobs = [start_training(tmp_path, *study, f"out={out}") for out in "abcc"]
    for job in jobs:
        job.join()
    assert [job.exitcode for job in jobs] == [0] * 4
    assert len({(tmp_path / out / "predictions.tsv").read_text() for out in "abc"}) == 1
