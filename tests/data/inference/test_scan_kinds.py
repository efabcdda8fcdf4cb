"""Ambiguous scans, limits, sessions, pipelines' directories, images, and scans without a table."""

import json
import pickle
from pathlib import Path

import nibabel
import numpy as np
import pandas as pd
import pytest
from scipy.io import savemat

from neuromtl.data.assembly.alignment import match_regions
from neuromtl.data.readers import limits
from neuromtl.data.sources.arrays import from_scans
from neuromtl.errors import InputError
from tests.cohorts import SMALL_SOURCE, compute_edges, edit_table, write_pnc, write_pnc_run
from tests.paths import SHARED_DATA

ORIGINALS_DIRECTORY = SHARED_DATA / "originals"
NOISE = np.random.default_rng(0).standard_normal((60, 16))
REST = "task-rest_acq-singleband"


class Touch:
    """Creates a file if it is ever unpickled."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@pytest.mark.parametrize(
    ("scan", "message"),
    [
        (NOISE[:16], r"data\.layout=series"),
        (NOISE.T, r"data\.orientation=time_by_region for 60 regions.*region_by_time for 16"),
        (np.corrcoef(NOISE.T) - np.eye(16), r"could be Pearson r or Fisher z.*data\.fisher_z"),
        (np.cov(NOISE.T), "as covariances do"),
        (NOISE[:, 0], "two-dimensional"),
    ],
)
def test_an_ambiguous_scan_names_the_key_that_resolves_it(scan, message):
    with pytest.raises(InputError, match=message):
        from_scans(scan)


def test_ambiguous_arrays_require_a_key(dataset, source, locations, tmp_path):
    savemat(tmp_path / "sub-001.mat", {"raw": NOISE, "clean": dataset.series[0]})
    keys = {"target": "Age", "files": str(tmp_path / "sub-001.mat")}
    with pytest.raises(InputError, match=r"data\.variable to one of: raw, clean"):
        source(**keys).load(locations)
    np.testing.assert_allclose(source(**keys, variable="raw").load(locations).edges, [compute_edges(NOISE)], atol=1e-6)
    np.save(tmp_path / "all.npy", np.random.default_rng(0).random((24, 30, 24)))
    for overrides, key in (({}, "stack_ids"), ({"stack_ids": "table"}, "stack_axis")):
        with pytest.raises(InputError, match=rf"data\.{key}"):
            source(target="Age", files=str(tmp_path / "all.npy"), **overrides).load(locations)


def test_a_spreadsheet_of_several_sheets_needs_one_named(dataset, source, locations, tmp_path):
    with pd.ExcelWriter(tmp_path / "book.xlsx") as workbook:
        for rows in (3, 5):
            pd.read_csv(dataset.table, sep="\t")[:rows].to_excel(workbook, sheet_name=f"wave{rows}", index=False)
    keys = {"target": "Age", "table": str(tmp_path / "book.xlsx")}
    with pytest.raises(InputError, match=r"data\.sheet to one of: wave3, wave5"):
        source(**keys).load(locations)
    assert len(source(**keys, sheet="wave5").load(locations)) == 5


@pytest.mark.parametrize("suffix", [".npy", ".npz", ".pkl"])
def test_pickles_are_never_loaded(tmp_path, suffix):
    objects, path = np.array([Touch(tmp_path / "touched")]), tmp_path / f"scan{suffix}"
    write = {".npy": np.save, ".npz": np.savez, ".pkl": lambda path, data: path.write_bytes(pickle.dumps(data))}
    write[suffix](path, objects)
    with pytest.raises(InputError, match="never loaded"):
        from_scans(path)
    assert not (tmp_path / "touched").exists()


@pytest.mark.parametrize("suffix", [".npy", ".mat", ".txt"])
def test_a_truncated_file_is_named(tmp_path, suffix):
    path = tmp_path / f"scan{suffix}"
    {".npy": np.save, ".mat": lambda path, scan: savemat(path, {"x": scan}), ".txt": np.savetxt}[suffix](path, NOISE)
    path.write_bytes(path.read_bytes()[:-7])
    with pytest.raises(InputError, match=f"scan{suffix}.*(replace it|export the file again)"):
        from_scans(path)


def test_limits(dataset, source, locations, monkeypatch):
    with pytest.raises(InputError, match="2,001 regions, above the limit of 2,000"):
        from_scans(np.random.default_rng(0).random((5, 2001)), orientation="time_by_region")
    with dataset.files[0].open("ab") as file:
        file.truncate(limits.MAX_TEXT_BYTES + 2**20)
    with pytest.raises(InputError, match="513 MiB, above the limit of 512"):
        source(target="Age").load(locations)
    monkeypatch.setattr(limits, "MAX_SUBJECTS", 23)
    with pytest.raises(InputError, match="24 subjects, above the limit of 23"):
        source(target="Age").load(locations)


def test_short_scans_are_used_unless_a_threshold_excludes_them(dataset, source, locations):
    np.savetxt(dataset.files[0], dataset.series[0, :10])
    edit_table(dataset.table, 1, {"Mean FD": "2"})
    edit_table(dataset.table, 2, {"Mean FD": ""})
    assert source(target="Age").load(locations).subjects["volumes"].tolist() == [10] + [60] * 23
    cohort = source(target="Age", max_motion=1, min_minutes=1, repetition_time=2).load(locations)
    assert cohort.inclusion_table["reason"][:4].tolist() == [
        "minutes below data.min_minutes",
        "motion above data.max_motion",
        "motion unknown, which data.max_motion needs",
        "used",
    ]
    np.testing.assert_allclose(cohort.edges, [compute_edges(scan) for scan in dataset.series[3:]], atol=1e-6)
    with pytest.raises(InputError, match=r"set data\.repetition_time"):
        source(target="Age", min_minutes=1).load(locations)


def test_runs_are_combined_and_visits_only_on_request(dataset, source, locations):
    names, scans = ("ses-1_run-1", "ses-1_run-2", "visit2"), dataset.series[:3]
    for name, scan in zip(names, scans, strict=True):
        np.savetxt(dataset.files[0].with_name(f"sub-001_{name}.tsv"), scan)
    for keys, expected_scans in (({}, scans[:2]), ({"session": 2}, scans[2:]), ({"combine_sessions": True}, scans)):
        cohort = source(target="Age", **keys).load(locations)
        np.testing.assert_allclose(
            cohort.edges[0], np.mean([compute_edges(scan) for scan in expected_scans], 0), atol=1e-6
        )


@pytest.mark.parametrize("layout", ["series", "matrices"])
def test_an_xcpd_directory_gives_censoring_motion_and_minutes(source, locations, layout):
    root, outliers = locations.data_root, np.arange(60) % 4 == 0
    dataset = write_pnc(root, "xcpd")
    path = write_pnc_run(root, "xcpd", dataset.ids[0], dataset.series[0], outliers=outliers)
    stem = path.with_name(path.name.partition("_space-")[0])
    Path(f"{stem}_motion.tsv").write_text("rot_x\tframewise_displacement\n0\t0\n" + "0\t0.25\n" * 59)
    Path(f"{stem}_space-fsLR_den-91k_desc-denoised_bold.json").write_text(json.dumps({"RepetitionTime": 3}))
    keys = {"table": str(dataset.table), "files": str(root / "PNC" / "xcpd"), "target": "age", "layout": layout}
    with pytest.raises(InputError, match=r"data\.task to one of frac2back, rest"):
        source(**keys).load(locations)
    cohort = source(**keys, task="rest", atlas="4S156Parcels").load(locations)
    np.testing.assert_allclose(cohort.edges[0], compute_edges(dataset.series[0][~outliers]), atol=1e-6)
    np.testing.assert_array_equal(cohort.subjects[["motion", "minutes"]][:2], [[0.25, 2.25], [np.nan] * 2])


def test_a_cpac_directory_gives_motion(source, locations):
    dataset = write_pnc(locations.data_root, "cpac")
    stem = dataset.files[0].name.partition("_atlas-")[0]
    dataset.files[0].with_name(f"{stem}_desc-FDPower_motion.1D").write_text("0\n" + "0.5\n" * 59)
    keys = {"table": str(dataset.table), "files": str(locations.data_root), "target": "age", "task": "rest"}
    cohort = source(**keys).load(locations)
    np.testing.assert_allclose(cohort.edges, [compute_edges(scan) for scan in dataset.series], atol=1e-6)
    assert cohort.subjects["motion"][0] == 0.5


@pytest.mark.filterwarnings("ignore:After resampling", "ignore:All volumes were marked")
def test_images_are_averaged_and_confounds_are_regressed_out(dataset, source, locations, tmp_path):
    rng, affine = np.random.default_rng(0), np.diag([3.0, 3, 3, 1])
    # The last region lies outside the images.
    labels = np.arange(1, 18, dtype=np.int16)[:, None, None] * np.full((1, 2, 2), 2, np.int16)
    nibabel.Nifti1Image(labels, affine).to_filename(tmp_path / "atlas.nii.gz")
    bases = [f"{kind}_{axis}" for kind in ("trans", "rot") for axis in "xyz"] + ["csf", "white_matter"]
    names = [base + suffix for base in bases for suffix in ("", "_derivative1", "_power2", "_derivative1_power2")]
    confounds = pd.DataFrame(rng.standard_normal((60, 33)), columns=[*names, "cosine00"])
    series = 100 + dataset.series[0] + 5 * confounds[["csf"]].to_numpy()
    image = nibabel.Nifti1Image(series.T[:, None, None, :] * np.ones((1, 2, 2, 1)), affine)
    image.header.set_zooms((3, 3, 3, 2))
    image.header.set_xyzt_units("mm", "sec")
    image.to_filename(tmp_path / "sub-001_task-rest_space-MNI152NLin2009cAsym_desc-preproc_bold.nii.gz")
    table = tmp_path / "sub-001_task-rest_desc-confounds_timeseries.tsv"
    confounds.assign(framewise_displacement=0.125).to_csv(table, sep="\t", index=False)
    table.with_suffix(".json").write_text("{}")

    keys = {"target": "Age", "files": str(tmp_path / "*_bold.nii.gz")}
    with pytest.raises(InputError, match=r"need data\.atlas"):
        source(**keys).load(locations)
    design = np.c_[np.ones(60), confounds[[*names[:24], "csf", "white_matter", "cosine00"]]]
    residuals = series - design @ np.linalg.lstsq(design, series)[0]
    for overrides, expected in (({"confounds": "none"}, series), ({}, residuals)):
        cohort = source(**keys, atlas=str(tmp_path / "atlas.nii.gz"), **overrides).load(locations)
        np.testing.assert_allclose(cohort.edges[0], compute_edges(np.c_[expected, np.zeros(60)]), atol=1e-4)
    assert cohort.subjects.loc[0, ["motion", "minutes", "dead_regions"]].tolist() == [0.125, 2, 1]
    assert cohort.regions.labels[:2] == ("2", "4")

    # 27 confounds and the mean leave 28 volumes with no degrees of freedom.
    stem = tmp_path / "sub-002_task-rest"
    image.slicer[..., :28].to_filename(f"{stem}_space-MNI152NLin2009cAsym_desc-preproc_bold.nii.gz")
    confounds[:28].assign(framewise_displacement=0.1).to_csv(
        f"{stem}_desc-confounds_timeseries.tsv", sep="\t", index=False
    )
    Path(f"{stem}_desc-confounds_timeseries.json").write_text("{}")
    keys["atlas"] = str(tmp_path / "atlas.nii.gz")
    reasons = source(**keys).load(locations).inclusion_table["reason"]
    assert reasons[:2].tolist() == ["used", "no degrees of freedom are left after its confounds"]
    high_motion = confounds[:28].assign(framewise_displacement=3.0, std_dvars=1.0)
    high_motion.to_csv(f"{stem}_desc-confounds_timeseries.tsv", sep="\t", index=False)
    confounds.assign(framewise_displacement=0.1, std_dvars=1.0).to_csv(table, sep="\t", index=False)
    reasons = source(**keys, confounds="scrubbing").load(locations).inclusion_table["reason"]
    assert reasons[:2].tolist() == ["used", "too few volumes are left after censoring"]
    image.to_filename(tmp_path / "sub-001_task-movie_run-1_space-MNI152NLin2009cAsym_desc-preproc_bold.nii.gz")
    with pytest.raises(InputError, match=r"data\.task to one of movie, rest"):
        source(**keys).load(locations)


def test_scans_without_a_table(dataset):
    expected = [compute_edges(scan) for scan in dataset.series[:2]]
    for scans in (dataset.files[:2], dataset.series[:2], [pd.DataFrame(scan).corr() for scan in dataset.series[:2]]):
        np.testing.assert_allclose(from_scans(scans).edges, expected, atol=1e-6)
    single_scan = from_scans(dataset.series[0].T, expected_regions=SMALL_SOURCE.atlas())
    np.testing.assert_allclose(single_scan.edges, expected[:1], atol=1e-6)
    assert single_scan.targets.shape == (1, 0)


def test_regions_match_by_name_or_else_by_their_number(dataset):
    atlas, scan = SMALL_SOURCE.atlas(), dataset.series[0]
    reversed_cohort = match_regions(from_scans(scan[:, ::-1], atlas.names[::-1]), atlas)
    unnamed = match_regions(from_scans(scan), atlas)
    for cohort in (reversed_cohort, unnamed):
        np.testing.assert_allclose(cohort.edges, [compute_edges(scan)], atol=1e-6)
    assert "do not name the 16 regions" in unnamed.notes[-1]
    with pytest.raises(InputError, match="align=position"):
        match_regions(from_scans(scan[:, 1:]), atlas)


@pytest.mark.skipif(not ORIGINALS_DIRECTORY.exists(), reason="the published files are not on this machine")
def test_published_files_load_with_the_generic_reader():
    series = from_scans(sorted(ORIGINALS_DIRECTORY.glob("*.1D")))
    assert (len(series.regions), series.subjects["dead_regions"].max()) == (200, 118)
    (path,) = ORIGINALS_DIRECTORY.glob("*.txt")
    np.testing.assert_allclose(from_scans(path).edges[0], np.loadtxt(path)[np.triu_indices(190, 1)], atol=1e-6)
