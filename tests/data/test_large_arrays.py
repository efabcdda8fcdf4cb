"""The memory-mapped and blockwise routes of large cohorts, compared with the in-memory ones on a small cohort."""

import mmap
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
import torch

from neuromtl.data import cache, large_arrays
from neuromtl.data.cache import load_or_compute
from neuromtl.data.cache_parts import SharedParts
from neuromtl.data.checks import fingerprints
from neuromtl.data.checks.overlap import TrainingScans
from neuromtl.data.cohort import Locations
from neuromtl.data.sources.table import TableCohort
from neuromtl.errors import InputError
from neuromtl.features.log_views import LogViews
from neuromtl.study.design import Design
from neuromtl.study.folds import KFold
from tests.cohorts import write_table_cohort
from tests.studies import run_study


def map_small_arrays(monkeypatch):
    monkeypatch.setattr(large_arrays, "MIN_MAPPED_BYTES", 2000)
    monkeypatch.setattr(large_arrays, "BLOCK_VALUES", 2000)


def is_mapped(values):
    while isinstance(values, np.ndarray):
        values = values.base
    return isinstance(values, mmap.mmap)


@pytest.fixture
def load_cohort(tmp_path):
    dataset = write_table_cohort(tmp_path)
    dataset.files[10].write_bytes(dataset.files[3].read_bytes())

    def load(cache_name="cache", **keys):
        source = TableCohort(table=str(dataset.table), files=f"{tmp_path}/series/*.tsv", target="Age", **keys)
        return source.load(Locations(tmp_path, tmp_path / cache_name))

    return load


def test_a_mapped_study_equals_one_in_memory(load_cohort, tmp_path, monkeypatch):
    design = Design(cv=KFold(folds=3))
    keys = {"motion": "Mean FD", "max_motion": float(load_cohort(motion="Mean FD").subjects["motion"].quantile(0.95))}
    expected = run_study(load_cohort("memory", **keys), design, tmp_path / "expected")
    map_small_arrays(monkeypatch)
    cohort = load_cohort("mapped", **keys)
    assert is_mapped(cohort.edges)
    assert len(cohort) < len(cohort.inclusion_table)
    assert cohort.subjects["group"].nunique() == len(cohort) - 1
    actual = run_study(cohort, design, tmp_path / "actual")
    for name in ("predictions.tsv", "edges.tsv", "subjects.tsv"):
        pd.testing.assert_frame_equal(actual.table(name), expected.table(name), rtol=1e-3, atol=1e-5)


def test_cached_features_depend_on_every_array_and_setting(load_cohort, monkeypatch):
    cohort = load_cohort()
    views = cohort.primary_input.views
    cohorts = [cohort.replace_input(views={**views, name: view[::-1].copy()}) for name, view in views.items()]
    cohorts += [cohort, cohort.keep_edges_only(), cohort.replace_input(edges=cohort.edges / 2)]
    cases = [(LogViews(), item) for item in cohorts]
    cases += [(LogViews(shrinkage=0.5), cohort), (LogViews(magnitudes=0.1), cohort)]
    cases = [(features.adapt_to_cohort(item)[0], item) for features, item in cases]
    expected = [features.read(item) for features, item in cases]
    map_small_arrays(monkeypatch)
    for (features, item), values in zip(cases, expected, strict=True):
        actual = features.read(item)
        assert is_mapped(actual)
        np.testing.assert_allclose(actual, values, atol=1e-5)


def test_a_saved_model_reuses_the_search_for_duplicates(load_cohort, monkeypatch):
    expected = TrainingScans.from_cohort(load_cohort("memory"))
    map_small_arrays(monkeypatch)
    cohort = load_cohort()
    monkeypatch.delattr(fingerprints.Candidates, "search")
    actual = TrainingScans.from_cohort(cohort)
    torch.testing.assert_close(vars(actual.fingerprints), vars(expected.fingerprints))
    torch.testing.assert_close(actual.background, expected.background)


def test_concurrent_jobs_divide_the_reading_and_the_features(load_cohort, tmp_path, monkeypatch):
    def read_features(cache_name):
        cohort = load_cohort(cache_name)
        return cohort.edges, LogViews().adapt_to_cohort(cohort)[0].read(cohort)

    expected = read_features("memory")
    map_small_arrays(monkeypatch)
    monkeypatch.setattr(cache, "LOCK_POLL_SECONDS", 0.01)
    load_part = SharedParts._load_part
    loaded_directories = set()

    def load_after_last_part(parts, rows):
        for _ in range(3000 if rows.start == 0 else 0):
            if parts._get_path(parts.row_slices[-1], "npz").exists():
                break
            time.sleep(0.01)
        if arrays := load_part(parts, rows):
            loaded_directories.add(parts.directory)
        return arrays

    monkeypatch.setattr(SharedParts, "_load_part", load_after_last_part)
    with ThreadPoolExecutor(2) as pool:
        for actual in pool.map(read_features, ["shared"] * 2):
            np.testing.assert_array_equal(actual[0], expected[0])
            np.testing.assert_allclose(actual[1], expected[1], atol=1e-5)
    assert len(loaded_directories) == 2
    assert all(path.is_file() for path in (tmp_path / "shared").iterdir())


def test_parts_of_matrices_get_missing_views(load_cohort, tmp_path, monkeypatch):
    files = sorted((tmp_path / "series").iterdir())
    for path in (*files[:9], *files[15:]):
        np.savetxt(path, np.corrcoef(np.random.default_rng(int(path.name[4:7])).normal(size=(16, 60))), delimiter="\t")
    expected = load_cohort("memory")
    map_small_arrays(monkeypatch)
    actual = load_cohort()
    assert actual.notes == expected.notes
    assert actual.primary_input.has_view("autocorrelation").sum() == 6
    np.testing.assert_equal(actual.primary_input.views, expected.primary_input.views)


@pytest.mark.parametrize("corrupt", [lambda old: old[:-4], lambda old: old[:-1] + b"\xff", lambda _: b""])
def test_a_corrupt_mapped_array_is_recomputed(tmp_path, monkeypatch, corrupt):
    map_small_arrays(monkeypatch)
    expected = np.arange(1000)

    def load_values():
        return load_or_compute(tmp_path, "key", (), lambda: {"values": expected.copy()})[0]["values"]

    load_values()[:] = 0
    assert is_mapped(load_values())
    np.testing.assert_array_equal(load_values(), expected)
    (path,) = tmp_path.glob("*.npy")
    path.write_bytes(corrupt(path.read_bytes()))
    np.testing.assert_array_equal(load_values(), expected)


def test_releasing_pages_keeps_modified_values(tmp_path, monkeypatch):
    map_small_arrays(monkeypatch)
    cached = load_or_compute(tmp_path, "key", (), lambda: {"values": np.zeros(5000)})[0]["values"]
    for values in (cached, large_arrays.allocate_array((5000,), float, tmp_path)):
        values[-1] = 7
        large_arrays.release_mapped_pages()
        assert values[-1] == 7


def test_an_unwritable_cache_falls_back_to_memory_if_the_array_fits(tmp_path, monkeypatch):
    map_small_arrays(monkeypatch)
    (tmp_path / "file").touch()
    assert not is_mapped(large_arrays.allocate_array((100, 100), np.float32, tmp_path / "file"))
    monkeypatch.setattr(large_arrays, "get_physical_memory", lambda: 1000)
    with pytest.raises(InputError, match="cache_dir"):
        large_arrays.allocate_array((100, 100), np.float32, tmp_path / "file")
