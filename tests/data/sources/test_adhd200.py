import numpy as np
import pandas as pd
import pytest
from scipy.stats import zscore

from neuromtl.data.sources.adhd200 import Adhd200
from neuromtl.errors import InputError
from tests.cohorts import (
    SMALL_SOURCE,
    compute_edges,
    edit_table,
    write_adhd200_matrices,
    write_athena,
    write_athena_run,
)


@pytest.mark.parametrize("write", [write_athena, write_adhd200_matrices])
def test_both_layouts_match_numpy(locations, write):
    dataset = write(locations.data_root)
    cohort = Adhd200().load(locations)
    np.testing.assert_allclose(cohort.edges, [compute_edges(scan) for scan in dataset.series], atol=1e-6)
    np.testing.assert_array_equal(cohort.targets[:, 0], dataset.cases)
    np.testing.assert_allclose(cohort.regions.centres, SMALL_SOURCE.atlas().centres[dataset.regions], atol=1.01)
    assert cohort.subjects["dead_regions"].sum() == (dataset.series.std(axis=1) == 0).sum() > 0
    assert cohort.subjects["site"][0] == "Peking"


def test_the_runs_of_the_first_session_are_combined(locations):
    dataset = write_athena(locations.data_root)
    extra, second_session = np.random.default_rng(1).normal(100, 7, (2, 25, 14)).round(6)
    write_athena_run(locations.data_root, dataset.ids[0], extra, run=2)
    write_athena_run(locations.data_root, dataset.ids[0], second_session, session=2)
    dataset.files[1].rename(str(dataset.files[1]).replace("session_1", "session_2"))
    dataset.files[2].rename(dataset.files[2].with_name("s_rest__cc200_TCs.1D"))
    cohort = Adhd200().load(locations)
    joined = np.concatenate([zscore(dataset.series[0]), zscore(extra)])
    np.testing.assert_allclose(cohort.edges[:2], [compute_edges(joined), compute_edges(dataset.series[1])], atol=1e-6)
    assert cohort.subjects["volumes"][:2].tolist() == [85, 60]
    assert "session_2" in cohort.inclusion_table["unused_files"][0]
    assert "s_rest__cc200_TCs.1D" in cohort.inclusion_table["unused_files"][2]
    assert not cohort.inclusion_table["used"][2]


def test_the_test_release_is_read_too(locations):
    dataset = write_athena(locations.data_root)
    (release := locations.data_root / "ADHD200/ADHD200_CC200_TCs_TestRelease/NYU").mkdir(parents=True)
    dataset.files[0].parent.rename(release / dataset.files[0].parent.name)
    assert len(Adhd200().load(locations)) == len(dataset.ids)


def test_the_unfiltered_runs_are_read_on_request(locations):
    write_athena(locations.data_root)
    inclusion_table = Adhd200(band_pass=False).load(locations).inclusion_table
    assert inclusion_table["files"][inclusion_table["used"]].str.startswith("snwmrda").tolist() == [True] * 24


def test_missing_codes_are_not_values(locations):
    dataset = write_adhd200_matrices(locations.data_root)
    edit_table(dataset.table, 0, {"DX": "pending"})
    edit_table(dataset.table, 1, {"Age": "-999", "Gender": "N/A"})
    cohort = Adhd200().load(locations)
    assert cohort.inclusion_table["reason"][0] == "no known target"
    assert cohort.subjects.loc[0, ["age", "sex"]].isna().all()


def test_per_site_tables_replace_the_combined_table(locations):
    dataset = write_athena(locations.data_root)
    for site, rows in pd.read_csv(dataset.table, sep="\t").groupby("Site"):
        rows.to_csv(dataset.files[0].parents[1] / f"{site}_phenotypic.csv", index=False, lineterminator="\r")
    dataset.table.unlink()
    assert Adhd200().load(locations).subjects["subject"].tolist() == dataset.ids


def test_two_layouts_require_the_layout_key(locations):
    write_athena(locations.data_root)
    write_adhd200_matrices(locations.data_root)
    with pytest.raises(InputError, match="layout=series"):
        Adhd200().load(locations)
    assert Adhd200(layout="matrices").load(locations).subjects["volumes"].isna().all()


def test_absent_data_error_names_the_url_and_directory(locations):
    with pytest.raises(InputError, match=r"nitrc.org.*data/ADHD200/ADHD200_CC200_TCs_filtfix"):
        Adhd200().prepare(locations)


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (np.triu, "row 1, column 2: .* not symmetric"),
        (lambda matrix: matrix[:-1], "13 rows of 14 values"),
        (lambda matrix: matrix[:-1, :-1], "13 regions, but .* has 14"),
        (lambda matrix: matrix * 50, "not a correlation"),
    ],
)
def test_a_corrupt_matrix_is_named(locations, corrupt, message):
    path = write_adhd200_matrices(locations.data_root).files[0]
    np.savetxt(path, corrupt(np.loadtxt(path)))
    with pytest.raises(InputError, match=f"{path.name}.*{message}"):
        Adhd200().load(locations)


def test_region_files_must_agree(locations):
    directory = write_adhd200_matrices(locations.data_root).files[0].parent
    path = sorted(directory.glob("*centers_file.txt"))[5]
    np.savetxt(path, np.loadtxt(path)[::-1])
    with pytest.raises(InputError, match=f"{path.name}.* different regions"):
        Adhd200().load(locations)


def test_a_truncated_atlas_image_is_named(locations):
    write_athena(locations.data_root)
    image = next(locations.data_root.rglob("*.nii.gz"))
    image.write_bytes(image.read_bytes()[:2000])
    with pytest.raises(InputError, match=f"Cannot read the atlas .*{image.name}"):
        Adhd200().load(locations)
