import inspect
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from nilearn import datasets
from nilearn.datasets import _utils

from neuromtl.data.assembly.connectomes import read_connectomes
from neuromtl.data.modules import AbideDataModule
from neuromtl.data.readers.formats import TextMatrix, TextSeries
from neuromtl.data.readers.scan_sources import FileSource
from neuromtl.data.sources.abide import Abide
from neuromtl.data.views.connectivity import count_dead_regions
from neuromtl.errors import InputError
from tests.cohorts import compute_edges, edit_table, write_abide
from tests.paths import SHARED_DATA

ORIGINALS_DIRECTORY = SHARED_DATA / "originals"


@pytest.fixture
def dataset(locations):
    return write_abide(locations.data_root)


def test_subjects_join_by_id_in_any_order(locations, dataset):
    pd.read_csv(dataset.table).iloc[::-1].to_csv(dataset.table, index=False)
    cohort = Abide().load(locations)
    assert cohort.subjects["subject"].tolist() == dataset.ids[::-1]
    np.testing.assert_allclose(cohort.edges, [compute_edges(scan) for scan in dataset.series[::-1]], atol=1e-6)
    np.testing.assert_array_equal(cohort.targets[:, 0], dataset.cases[::-1])
    assert cohort.regions.names[0] == "Visual 1"


def test_the_inclusion_table_covers_every_row_and_file(locations, dataset):
    dataset.files[0].rename(dataset.files[0].with_name("Extra_0070000_rois_cc200.1D"))
    edit_table(dataset.table, 1, {"DX_GROUP": "-9999"})
    edit_table(dataset.table, 2, {"AGE_AT_SCAN": "-9999", "SEX": "", "func_mean_fd": ""})
    cohort = Abide().load(locations)
    assert dict(cohort.inclusion_table.loc[~cohort.inclusion_table["used"], ["subject", "reason"]].to_numpy()) == {
        "50001": "no scan file",
        "50002": "no known target",
        "59999": "no scan published",
        "0070000": "file without a row in the table",
    }
    assert cohort.subjects.loc[0, ["age", "sex", "motion"]].isna().all()
    assert "22 subjects used" in cohort.notes[0]


def test_white_space_bom_and_column_order_do_not_change_edges(locations, dataset):
    expected = Abide().load(locations).edges
    first, second, third = dataset.files[:3]
    first.write_bytes(b"\xef\xbb\xbf" + first.read_bytes().replace(b"\n", b"\t\r\n") + b"\r\n")
    second.write_text("".join("\t".join(line.split()[::-1]) + "\n" for line in second.read_text().splitlines()))
    third.write_text(third.read_text().replace("\t", " \t"))
    np.testing.assert_allclose(Abide().load(locations).edges, expected, atol=1e-7)


def replace_cell(text, value):
    lines = [line.split("\t") for line in text.splitlines()]
    lines[4][2] = value
    return "".join("\t".join(line) + "\n" for line in lines)


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda text: "", "is empty"),
        (lambda text: text[:-3], "line 61: .* truncated"),
        (lambda text: text[:-40] + "\n", "line 61: .* values where 16 are expected"),
        (lambda text: text.splitlines(True)[0], "no numbers"),
        (lambda text: "".join(text.splitlines(True)[:3]), "2 volumes"),
        (lambda text: text.partition("\n")[2], "line 1: expected a header"),
        (lambda text: replace_cell(text, "1\t2"), "line 5: 17 values"),
        (lambda text: replace_cell(text, "1.2x"), "line 5, column 3: '1.2x' is not a number"),
        (lambda text: replace_cell(text, ""), "line 5, column 3: '' is not a number"),
        (lambda text: replace_cell(text, "inf"), "volume 4, region 3: inf"),
        (lambda text: text.replace("#16", "#17"), "no region 16"),
        (lambda text: "".join(line.rpartition("\t")[0] + "\n" for line in text.splitlines()), "15 regions.* 16"),
    ],
)
def test_a_corrupt_series_is_named(locations, dataset, corrupt, message):
    path = dataset.files[3]
    path.write_text(corrupt(path.read_text()))
    with pytest.raises(InputError, match=f"{path.name}.*{message}"):
        Abide().load(locations)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"SUB_ID": "sub-050001"}, "also the ID at .* line 2"),
        ({"SUB_ID": ""}, "blank"),
        ({"DX_GROUP": "3"}, "not one of 1, 2"),
        ({"AGE_AT_SCAN": "ten"}, "not a number"),
    ],
)
def test_an_invalid_cell_is_located(locations, dataset, changes, message):
    edit_table(dataset.table, 3, changes)
    with pytest.raises(InputError, match=f"{dataset.table.name}, line 5: .*{message}"):
        Abide().load(locations)


def test_a_truncated_table_is_refused(locations, dataset):
    dataset.table.write_text(dataset.table.read_text()[:-20])
    with pytest.raises(InputError, match=r"line 26: .*truncated"):
        Abide().load(locations)


def test_two_files_for_one_subject_are_refused(locations, dataset):
    shutil.copy(dataset.files[0], dataset.files[0].with_name("Other_50001_rois_cc200.1D"))
    with pytest.raises(InputError, match="both the scan of subject 50001"):
        Abide().load(locations)


def test_a_dangling_link_is_named(locations, dataset):
    dataset.files[0].unlink()
    dataset.files[0].symlink_to("nowhere")
    with pytest.raises(InputError, match=f"{dataset.files[0].name} is a link"):
        Abide().load(locations)


def test_a_missing_directory_names_the_key(locations):
    source = Abide(download="never")
    source.prepare(locations)
    with pytest.raises(InputError, match="Set data_root"):
        source.load(locations)


@pytest.fixture
def server(tmp_path, monkeypatch):
    """Mock the only nilearn function that uses the network, so that nilearn's fetchers run unmodified."""
    write_abide(tmp_path / "server")
    (tmp_path / "server" / "cc200_roi_atlas.nii.gz").touch()
    files = {path.name: path for path in (tmp_path / "server").rglob("*")}
    urls = []

    def fetch(url, data_dir, **_):
        name = url.rpartition("/")[2]
        if name not in files:
            raise ConnectionError("no route")
        urls.append(url)
        return Path(shutil.copy(files[name], data_dir))

    assert list(inspect.signature(_utils.fetch_single_file).parameters)[:2] == ["url", "data_dir"]
    monkeypatch.setattr(_utils, "fetch_single_file", fetch)
    return files, urls


def test_absent_data_is_downloaded_once(locations, server, monkeypatch):
    _, urls = server
    module = AbideDataModule(locations)
    module.prepare_data()
    module.setup()
    assert len(module.cohort) == sum("/cpac/filt_noglobal/rois_cc200/" in url for url in urls) == 24
    monkeypatch.delattr(datasets, "fetch_abide_pcp")
    module.prepare_data()
    assert len(urls) == 27


def test_an_interrupted_download_is_reported_and_resumed(locations, server):
    files, _ = server
    name = "Site3_1_0050013_rois_cc200.1D"
    withheld_path = files.pop(name)
    with pytest.raises(InputError, match=r"Could not download ABIDE .*no route"):
        Abide().prepare(locations)
    files[name] = withheld_path
    Abide().prepare(locations)
    assert len(Abide().load(locations)) == 24


def test_a_study_runs_when_the_atlas_image_cannot_be_downloaded(locations, server):
    del server[0]["cc200_roi_atlas.nii.gz"]
    Abide().prepare(locations)
    assert len(Abide().load(locations)) == 24


def test_a_subset_is_completed_only_on_request(locations, dataset, server):
    _, urls = server
    dataset.files[0].unlink()
    Abide().prepare(locations)
    assert urls == []
    Abide(download="complete").prepare(locations)
    assert [url.rpartition("/")[2] for url in urls] == [dataset.files[0].name, "cc200_roi_atlas.nii.gz"]
    assert dataset.files[0].exists()


@pytest.mark.skipif(not ORIGINALS_DIRECTORY.exists(), reason="needs published files")
def test_published_files_match_numpy():
    paths = sorted(ORIGINALS_DIRECTORY.glob("*.1D"))
    connectomes = read_connectomes([[FileSource(path)] for path in paths], TextSeries(prefix="#"))
    edges, measures = connectomes.edges, connectomes.measures
    np.testing.assert_allclose(edges, [compute_edges(np.loadtxt(path)) for path in paths], atol=1e-6)
    assert (count_dead_regions(edges).max(), measures[:, 0].min()) == (118, 78)
    matrix = next(ORIGINALS_DIRECTORY.glob("*matrix_file.txt"))
    np.testing.assert_array_equal(TextMatrix().read(FileSource(matrix)).values, np.loadtxt(matrix))
