"""Each route to a cohort's time series, checked by correlating them with NumPy and comparing with its edges."""

import copy
import pickle
import tracemalloc
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.stats import zscore

from neuromtl.data.assembly.alignment import join_cohorts, match_regions, select_regions
from neuromtl.data.cohort import Cohort, Locations
from neuromtl.data.readers.formats import TextSeries
from neuromtl.data.series import Series
from neuromtl.data.simulated import Simulated
from neuromtl.data.sources.abide import Abide
from neuromtl.data.sources.abide_adhd200 import AbideAdhd200
from neuromtl.data.sources.adhd200 import Adhd200
from neuromtl.data.sources.arrays import from_scans
from neuromtl.data.sources.pnc import Pnc
from neuromtl.data.sources.synthetic import Synthetic
from neuromtl.data.sources.table import TableCohort
from neuromtl.errors import InputError
from neuromtl.study.fitting.lesions import Lesion, apply_lesion
from tests import cohorts

SOURCE = Simulated(subjects=16, regions=16, volumes=40, dead_fraction=0.2)


def list_arrays(series: Series) -> list[np.ndarray]:
    """Return each subject's ``[volume, region]`` array, using only the documented fields."""
    padded = np.pad(series.values, ((0, 0), (0, 1)))
    columns = np.arange(series.values.shape[1]) if series.columns is None else series.columns
    return [
        padded[start : start + length, columns] for start, length in zip(series.starts, series.lengths, strict=True)
    ]


def assert_series_match_edges(cohort: Cohort) -> None:
    arrays = list_arrays(cohort.load_series())
    np.testing.assert_allclose([cohorts.compute_edges(array) for array in arrays], cohort.edges, atol=1e-5)
    np.testing.assert_array_equal([len(array) for array in arrays], cohort.subjects["volumes"])
    for array in arrays:
        np.testing.assert_allclose(array.mean(0), 0, atol=1e-5)
        np.testing.assert_allclose(array.std(0), array.any(0), atol=1e-5)


def create_arrays(count: int = 6, region_count: int = 5) -> list[np.ndarray]:
    rng = np.random.default_rng(0)
    return [100 + 7 * rng.normal(size=(30 + 3 * index, region_count)) for index in range(count)]


def create_table(count: int = 6) -> pd.DataFrame:
    return pd.DataFrame({"participant_id": [f"s{index}" for index in range(count)], "score": np.arange(count) * 1.5})


def forbid_reading(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr(TextSeries, "read", lambda _, source: pytest.fail(f"{source} was read."))


@pytest.fixture
def locations(tmp_path: Path) -> Locations:
    return Locations(tmp_path, tmp_path / "cache")


@pytest.fixture
def abide(locations: Locations) -> cohorts.Dataset:
    """ABIDE with a different length for each subject."""
    dataset = cohorts.write_abide(locations.data_root, SOURCE)
    for index, path in enumerate(dataset.files):
        path.write_text("".join(path.read_text().splitlines(keepends=True)[: 41 - index]))
    return dataset


def test_from_arrays_standardises_each_region_and_zeroes_dead_ones():
    arrays = create_arrays()
    expected = [zscore(array) for array in arrays]
    for index, value in enumerate((0.1, np.nan)):
        arrays[index][:, 2] = value
        expected[index][:, 2] = 0
    series = Series.from_arrays(arrays)
    assert series.values.dtype == np.float32
    for actual, array in zip(list_arrays(series), expected, strict=True):
        np.testing.assert_allclose(actual, array, atol=1e-6)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ([], "is empty"),
        ([np.ones(5)], r"arrays\[0\] has shape \(5,\)"),
        ([np.ones((5, 3)), np.ones((5, 4))], r"arrays\[1\] has shape \(5, 4\)"),
        ([[[1, 2], [np.nan, 3], [2, 5]]], "non-finite"),
    ],
)
def test_from_arrays_rejects_invalid_arrays(arrays, message):
    with pytest.raises(InputError, match=message):
        Series.from_arrays(arrays)


def test_digest_depends_only_on_the_selected_subjects_and_regions():
    arrays = create_arrays()
    series = Series.from_arrays(arrays)
    selected = series.take(np.array([4, 1])).select_regions(np.array([3, -1, 0])).select_regions(np.array([2, 1, 0]))
    rebuilt = Series.from_arrays([arrays[row][:, [0, 0, 3]] * [1, 0, 1] for row in (4, 1)])
    assert selected.compute_digest() == rebuilt.compute_digest()
    lengths = series.lengths[::-1]
    resplit = replace(series, starts=lengths.cumsum() - lengths, lengths=lengths)
    variants = [series, selected, resplit, series.take(np.arange(6)[::-1]), series.select_regions(np.arange(5)[::-1])]
    assert len({variant.compute_digest() for variant in variants}) == len(variants)


def test_series_are_read_once_and_only_on_request(abide, locations, monkeypatch):
    Abide().load(locations)
    assert {path.suffix for path in locations.cache_dir.iterdir()} <= {".npz", ".lock"}
    with monkeypatch.context() as patch:
        forbid_reading(patch)
        cohort = Abide().load(locations)
        subset = cohort.take(np.array([5, 0, 2]))
        assert subset.primary_input.series_mask.all()
    assert_series_match_edges(subset)
    forbid_reading(monkeypatch)
    assert cohort.load_series().values is subset.load_series().values
    for other in (Abide().load(locations), copy.deepcopy(subset), pickle.loads(pickle.dumps(subset))):
        assert_series_match_edges(other)


@pytest.mark.filterwarnings("error")
def test_writing_to_the_tensor_leaves_the_cache_unchanged(abide, locations):
    values = Abide().load(locations).load_series().values
    assert isinstance(values, np.memmap)
    torch.from_numpy(values).zero_()
    assert_series_match_edges(Abide().load(locations))


def test_changed_scan_invalidates_the_cache_and_is_rejected_by_an_earlier_cohort(abide, locations):
    Abide().load(locations).load_series()
    earlier = Abide().load(locations)
    header, *lines = abide.files[0].read_text().splitlines(keepends=True)
    abide.files[0].write_text(header + "".join("\t".join(line.split()[::-1]) + "\n" for line in lines))
    assert_series_match_edges(Abide().load(locations))
    with pytest.raises(InputError, match=f"{abide.files[0].name} changed after its connectome"):
        earlier.load_series()
    assert not list(locations.cache_dir.glob(".partial-*"))


def test_truncated_cache_entry_is_rewritten(abide, locations):
    Abide().load(locations).load_series()
    (entry,) = locations.cache_dir.glob("*.f32")
    entry.write_bytes(entry.read_bytes()[:100])
    assert_series_match_edges(Abide().load(locations))


def test_unwritable_cache_falls_back_to_a_temporary_file(abide, locations):
    locations.cache_dir.touch()
    cohort = Abide().load(locations)
    assert isinstance(cohort.load_series().values, np.memmap)
    assert_series_match_edges(cohort)


def test_series_follow_exclusions(abide, locations):
    cohort = Abide(min_volumes=35, query="SUB_ID != 50002").load(locations)
    assert len(cohort) == 5
    assert_series_match_edges(cohort.leave_out(np.arange(5) == 2, "excluded"))


def test_runs_are_standardised_separately_and_unusable_runs_are_skipped(locations):
    dataset = cohorts.write_athena(locations.data_root, SOURCE)
    second_run = create_arrays(1, len(dataset.regions))[0]
    second_run[:, 3] = 0
    cohorts.write_athena_run(locations.data_root, dataset.ids[0], second_run, run=2)
    cohorts.write_athena_run(locations.data_root, dataset.ids[1], second_run * (np.arange(30) < 2)[:, None], run=2)
    cohort = Adhd200().load(locations)
    assert_series_match_edges(cohort.take(np.arange(1, len(cohort))))
    with np.errstate(invalid="ignore"):
        expected = np.nan_to_num(np.concatenate([zscore(dataset.series[0]), zscore(second_run)]))
    np.testing.assert_allclose(list_arrays(cohort.load_series())[0], expected, atol=1e-5)


def test_censored_volumes_are_dropped(locations):
    dataset = cohorts.write_pnc(locations.data_root, "xcpd", SOURCE)
    outliers = np.arange(SOURCE.volumes) % 4 == 0
    cohorts.write_pnc_run(locations.data_root, "xcpd", dataset.ids[1], dataset.series[1], outliers=outliers)
    cohort = Pnc(target="age").load(locations)
    assert cohort.load_series().lengths[:3].tolist() == [40, 30, 40]
    assert_series_match_edges(cohort)


def test_regions_are_aligned_by_label_across_files(tmp_path, locations):
    names = np.array([f"region{index}" for index in range(40)])
    rng = np.random.default_rng(1)
    for index, array in enumerate(create_arrays(6, 40)):
        order = rng.permutation(40)[: 39 if index in (0, 3) else 40]
        pd.DataFrame(array[:, order], columns=names[order]).to_csv(tmp_path / f"s{index}.tsv", sep="\t", index=False)
    create_table().iloc[::-1].to_csv(tmp_path / "table.csv", index=False)
    source = TableCohort(table=str(tmp_path / "table.csv"), files=str(tmp_path / "*.tsv"), target="score")
    cohort = source.load(locations)
    assert set(cohort.subjects.query("dead_regions > 0")["subject"]) == {"s0", "s3"}
    assert_series_match_edges(cohort)


def test_stacks_are_not_kept_in_memory_and_series_are_streamed(tmp_path, locations):
    stacks = np.random.default_rng(0).normal(size=(2, 20, 2000, 10))
    for index, stack in enumerate(stacks):
        table = create_table(40).iloc[20 * index : 20 * index + 20]
        table.iloc[::-1].to_csv(tmp_path / f"table{index}.csv", index=False)
        np.savez(tmp_path / f"stack{index}.npz", series=stack, ids=table["participant_id"].to_numpy(str))
    tables, files = (tuple(map(str, sorted(tmp_path.glob(pattern)))) for pattern in ("*.csv", "*.npz"))
    source = TableCohort(table=tables, files=files, stack_ids="ids", target="score")
    source.load(locations)
    in_memory = from_scans(stacks.reshape(40, 2000, 10))
    tracemalloc.start()
    try:
        in_memory.load_series()
        peak_bytes = tracemalloc.get_traced_memory()[1]
        cohort = source.load(locations)
        cohort.load_series()
        retained_bytes = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert max(peak_bytes, retained_bytes) < stacks.nbytes / 4
    assert_series_match_edges(cohort)
    assert_series_match_edges(pickle.loads(pickle.dumps(cohort)))


def test_joined_cohort_has_series_in_the_common_atlas(abide, locations, monkeypatch):
    cohorts.write_athena(locations.data_root, SOURCE)
    for align in ("position", "label"):
        assert_series_match_edges(AbideAdhd200(align=align, query="age > 12").load(locations))
    parts = [Adhd200().load(locations).take(np.array([3, 1])), Abide().load(locations).take(np.array([6, 2, 4]))]
    assert_series_match_edges(join_cohorts(parts))
    forbid_reading(monkeypatch)
    assert_series_match_edges(AbideAdhd200(align="position").load(locations))


def test_subjects_with_matrices_lack_series(abide, locations):
    cohorts.write_adhd200_matrices(locations.data_root, SOURCE)
    matrices = Adhd200().load(locations)
    with pytest.raises(InputError, match="connectivity matrices"):
        matrices.load_series()
    joined = join_cohorts([matrices, Abide().load(locations)])
    with pytest.raises(InputError, match="8 of 16 subjects lack a time series"):
        joined.load_series()
    assert_series_match_edges(joined.take(joined.primary_input.series_mask))


def test_simulated_series_span_blocks():
    cohort = Simulated(subjects=110, regions=8, volumes=20, query="age > 15").load()
    assert_series_match_edges(cohort.take(np.arange(len(cohort))[::-1]))


def test_series_follow_region_changes():
    cohort = Simulated(subjects=8, regions=28, volumes=40).load()
    order = np.random.default_rng(0).permutation(28)
    for lesion in (Lesion("Visual", "without", 4), Lesion("Visual", "alone", 4)):
        lesioned = apply_lesion(select_regions(cohort, order), lesion)
        assert_series_match_edges(lesioned)
        assert lesioned.load_series().values is cohort.load_series().values
    matched = match_regions(select_regions(cohort, order[1:]), cohort.regions)
    assert np.flatnonzero(matched.load_series().columns < 0).tolist() == [order[0]]
    assert_series_match_edges(matched)
    assert_series_match_edges(select_regions(matched, order[:5]))
    with pytest.raises(InputError, match="resampled from another atlas"):
        match_regions(cohort, SOURCE.atlas(), by_position=True).load_series()
    with pytest.raises(InputError, match="resampled from another atlas"):
        join_cohorts([SOURCE.model_copy(update={"seed": 7}).load(), cohort], "map").load_series()


def test_series_of_arrays_follow_secondary_input_exclusions():
    scans = dict(zip(create_table()["participant_id"], create_arrays(), strict=True))
    secondary = {subject: array[:, :4] for subject, array in scans.items() if subject != "s2"}
    cohort = Cohort.from_arrays(scans, create_table().iloc[::-1], target="score", inputs=[secondary])
    assert len(cohort) == 5
    assert_series_match_edges(cohort)
    with pytest.raises(InputError, match="only those of the first input"):
        cohort.select_input("input 2").load_series()


def test_scans_for_prediction_are_oriented_and_checked_for_changes():
    arrays = create_arrays()
    assert_series_match_edges(from_scans([array.T for array in arrays], list("abcde")))
    cohort = from_scans(arrays)
    arrays[2][:] = arrays[2][:, ::-1]
    with pytest.raises(InputError, match="scan 3 changed"):
        cohort.load_series()


def test_replacing_edges_drops_series_unless_they_are_given():
    cohort = SOURCE.load()
    for dropped in (cohort.keep_edges_only(), cohort.replace_input(edges=cohort.edges)):
        with pytest.raises(InputError, match="holds only its edges"):
            dropped.load_series()
    series = Series.from_arrays(SOURCE.series())
    attached = cohort.replace_input(edges=cohort.edges, series=series)
    assert_series_match_edges(select_regions(attached.take(np.array([9, 4])), np.array([7, 2, 5])))
    other = SOURCE.model_copy(update={"seed": 7}).load()
    assert_series_match_edges(join_cohorts([other.take(np.array([3, 0])), attached.take(np.array([9, 4]))]))
    with pytest.raises(InputError, match="has 2 subjects and 16 regions; expected the cohort's 16"):
        cohort.replace_input(series=series.take(np.array([0, 1]))).load_series()


def test_edge_vectors_and_tabular_features_have_no_series():
    with pytest.raises(InputError, match="edge vectors"):
        from_scans([cohorts.compute_edges(array) for array in create_arrays()], fisher_z=False).load_series()
    with pytest.raises(InputError, match="tabular features"):
        Synthetic(tasks=1, subjects=4, features=5).load().load_series()
