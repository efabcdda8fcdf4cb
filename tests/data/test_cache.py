import os
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from neuromtl.data.cache import load_or_compute


class Job:
    def __init__(self, directory):
        self.file, self.cache, self.computed = directory / "input.txt", directory / "cache", 0
        self.file.write_text("1")

    def compute(self):
        self.computed += 1
        time.sleep(0.02)
        return {"value": np.full(1000, int(self.file.read_text()))}

    def __call__(self, cache_key="recipe"):
        arrays, self.notes = load_or_compute(self.cache, cache_key, [self.file], self.compute)
        return arrays["value"].mean()


@pytest.fixture
def job(tmp_path):
    return Job(tmp_path)


def test_only_a_new_key_is_computed(job):
    assert [job(), job(), job("other")] == [1, 1, 1]
    assert job.computed == 2


def test_a_change_that_keeps_size_and_modification_time_is_detected(job):
    job()
    before = job.file.stat()
    job.file.write_text("2")
    os.utime(job.file, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert job() == 2
    assert len(list(job.cache.glob("*.npz"))) == 1


@pytest.mark.parametrize(
    "corrupt", [lambda _: b"", lambda _: b"junk", lambda old: old[:4000], lambda old: old[:4000] + b"\xff" + old[4001:]]
)
def test_a_corrupt_entry_is_replaced(job, corrupt):
    job()
    entry = next(job.cache.glob("*.npz"))
    entry.write_bytes(corrupt(entry.read_bytes()))
    assert [job(), job()] == [1, 1]
    assert job.computed == 2


def test_concurrent_jobs_compute_once(job):
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(job, ["recipe"] * 4)) == [1] * 4
    assert job.computed == 1


def test_an_unwritable_cache_only_adds_a_note(job):
    job.cache.touch()
    assert job() == 1
    assert "cache_dir" in job.notes[0]
