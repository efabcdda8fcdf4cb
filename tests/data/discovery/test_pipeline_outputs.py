"""Labels in file names, sidecars, censoring by motion, and RBC's layout of PNC."""

import json
from types import SimpleNamespace

import nibabel
import numpy as np
import pandas as pd
import pytest

from neuromtl.data.discovery.sidecar_format import SidecarFormat
from neuromtl.data.readers.formats import Scan
from neuromtl.data.readers.scan_sources import FileSource
from neuromtl.data.sources.pnc import Pnc
from neuromtl.data.sources.table import TableCohort
from neuromtl.errors import InputError
from tests.cohorts import compute_edges, write_pnc_run, write_rbc_pnc

SERIES = np.random.default_rng(0).standard_normal((6, 40, 5)).round(6)
EDGES = np.array([compute_edges(scan) for scan in SERIES])
DISPLACEMENT = np.where(np.arange(40) % 4 == 1, 0.9, 0.1)
LOW_MOTION_MASK = DISPLACEMENT < 0.5
NUMBERS = [str(number) for number in range(1, 7)]
XCPD_NAME = "sub-{}_task-rest_space-fsLR_seg-Toy_stat-mean_timeseries.tsv"
ACQ_COUNTS = {"singleband": 36, "singlebandVARIANTNoFmap": 4, "100": 3, "100VARIANTObliquity": 1, None: 2}


@pytest.fixture
def write_scans(tmp_path):
    def write(names, scans=SERIES):
        names = [names.format(number) for number in NUMBERS] if isinstance(names, str) else names
        for name, scan in zip(names, scans, strict=True):
            (tmp_path / "scans" / name).parent.mkdir(parents=True, exist_ok=True)
            np.savetxt(tmp_path / "scans" / name, scan, "%.6f", "\t")

    return write


@pytest.fixture
def write_sidecars(tmp_path):
    def write(name, content):
        text = (
            json.dumps(content)
            if name.endswith(".json")
            else pd.DataFrame(content).to_csv(sep="\t", index=False, na_rep="n/a")
        )
        for number in NUMBERS:
            (tmp_path / "scans" / name.format(number)).write_text(text)

    return write


@pytest.fixture
def load_cohort(tmp_path, locations):
    def load(pattern="**/*", ids=NUMBERS, **keys):
        pd.DataFrame({"participant_id": ids, "score": np.arange(6) * 1.5}).to_csv(tmp_path / "table.csv", index=False)
        keys |= {"table": str(tmp_path / "table.csv"), "files": f"{tmp_path}/scans/{pattern}"}
        return TableCohort.parse({"target": "score", **keys}).load(locations)

    return load


@pytest.mark.parametrize(
    ("first_name", "second_name", "key", "value", "listing"),
    [
        (
            "sub-{}_feature-Basic.tsv",
            "sub-{}_feature-Gsr.tsv",
            "feature",
            "Basic",
            r"feature-Basic \(4 files\), feature-Gsr \(2",
        ),
        ("sub-{}.tsv", "sub-{}_desc-gsr.tsv", "desc", "none", r"desc-gsr \(2 files\), no desc- \(4"),
        ("sub-{}_acq-a.tsv", "sub-{}_acq-b.tsv", "acq", "a", r"acq-a \(4 files\), acq-b \(2"),
        ("sub-{}_fwhm-0.5.tsv", "sub-{}_fwhm-0.6.tsv", "fwhm", "0.5", r"fwhm-0.5 \(4 files\), fwhm-0.6 \(2"),
        ("Strategy-36P/s{}.tsv", "Strategy-36P-gsr/s{}.tsv", "strategy", "36P", r"strategy-36P-gsr \(2"),
        ("desc-a/sub-{}_desc-x.tsv", "desc-b/sub-{}_desc-x.tsv", "desc", "a", r"desc-b/x \(2"),
        ("feature-a-00{}.tsv", "feature-b-00{}.tsv", "feature", "a", r"feature-b \(2"),
    ],
)
def test_files_with_different_labels_are_pooled_only_on_request(
    write_scans, load_cohort, first_name, second_name, key, value, listing
):
    write_scans([*map(first_name.format, NUMBERS[:4]), *map(second_name.format, NUMBERS[4:])])
    with pytest.raises(InputError, match=rf"{listing}.*data\.ignore_entities=\[{key}\]"):
        load_cohort()
    np.testing.assert_allclose(load_cohort(entities={key: value}).edges, EDGES[:4], atol=1e-6)
    cohort = load_cohort(ignore_entities=key)
    np.testing.assert_allclose(cohort.edges, EDGES, atol=1e-6)
    assert any("data.ignore_entities pools" in note for note in cohort.notes)


@pytest.mark.parametrize(
    ("name", "subject"),
    [
        ("{site}-00{n}_job-{job}.tsv", "{site}-00{n}"),
        ("{site}-005{n}.tsv", "5{n}"),
        ("{site}-005{n}-rest.tsv", "5{n}"),
        ("{site}-a_00{n}.tsv", "{site}-a_00{n}"),
        ("sub-{n}_smoothing-6_ses-{job}_dir-AP.tsv", "{n}"),
    ],
)
def test_identifiers_are_not_processing_labels(write_scans, load_cohort, name, subject):
    fields = [{"site": "north" if n < 6 else "south", "n": n, "job": 16 + n} for n in range(1, 7)]
    write_scans([name.format(**values) for values in fields])
    cohort = load_cohort(ids=[subject.format(**values) for values in fields])
    np.testing.assert_allclose(cohort.edges, EDGES, atol=1e-6)


def test_ignored_label_does_not_merge_versions_of_one_run(write_scans, load_cohort):
    write_scans("sub-{}_feature-a.tsv")
    write_scans("sub-{}_run-1_feature-b.tsv", SERIES[::-1])
    with pytest.raises(InputError, match="differ in the label feature-, but not in session or run"):
        load_cohort(ignore_entities="feature")
    with pytest.raises(InputError, match=r"entities=\{feature:c\}.*feature-a \(6 files\)"):
        load_cohort(entities={"feature": "c"})


HALFPIPE = {"FDMean": 0.25, "SamplingFrequency": 3.0, "NumberOfVolumes": 40}
GIGA = {"MeanFramewiseDisplacement": 0.25, "SamplingFrequency": 1 / 3}


@pytest.mark.parametrize(
    ("name", "sidecar_name", "content", "expected_minutes"),
    [
        ("timeseries.tsv", "timeseries.json", HALFPIPE, 2),
        ("bold.1D", "bold.json", {"FDMean": 0.25, "RepetitionTime": 1.5, "SamplingFrequency": "TR"}, 1),
        ("feature-a_desc-correlation_matrix.tsv", "feature-a_timeseries.json", HALFPIPE, 2),
        ("seg-A_desc-denoiseScrubbing.5_timeseries.tsv", "desc-denoiseScrubbing.5_timeseries.json", GIGA, 2),
        ("atlas-A_desc-100Simple_timeseries.tsv", "atlas-A_timeseries.json", GIGA, 2),
        ("seg-A_meas-PearsonCorrelation_desc-a_relmat.tsv", "desc-a_timeseries.json", GIGA, np.nan),
    ],
)
def test_json_sidecars_give_motion_and_minutes(
    write_scans, write_sidecars, load_cohort, name, sidecar_name, content, expected_minutes
):
    write_scans("sub-{}_task-rest_" + name, [np.corrcoef(scan.T) for scan in SERIES] if "mat" in name else SERIES)
    write_sidecars("sub-{}_task-rest_" + sidecar_name, content)
    cohort = load_cohort()
    np.testing.assert_allclose(cohort.edges, EDGES, atol=1e-5)
    np.testing.assert_allclose(cohort.subjects["motion"], 0.25)
    np.testing.assert_allclose(cohort.subjects["minutes"], expected_minutes)


def test_changed_json_sidecar_invalidates_the_cache(write_scans, write_sidecars, load_cohort):
    write_scans("sub-{}.tsv")
    assert load_cohort().subjects["motion"].isna().all()
    for motion in (0.25, 0.125):
        write_sidecars("sub-{}.json", {"FDMean": motion})
        assert set(load_cohort().subjects["motion"]) == {motion}
    write_sidecars("sub-{}.json", {"FDMean": "high"})
    with pytest.raises(InputError, match=r"FDMean from .*sub-1\.json"):
        load_cohort()


@pytest.mark.parametrize(
    ("name", "table_name", "column"),
    [
        (XCPD_NAME, "motion.tsv", "framewise_displacement"),
        ("sub-{}_task-rest_atlas-Toy_desc-Mean_timeseries.1D", "motion.tsv", "Framewise displacement power"),
        ("sub-{}_task-rest_cc200_series.txt", "desc-confounds_timeseries.tsv", "framewise_displacement"),
    ],
)
def test_volumes_above_the_threshold_are_dropped(write_scans, write_sidecars, load_cohort, name, table_name, column):
    write_scans(name)
    pattern = name.format("*")
    with pytest.raises(InputError, match=r"has no motion table\. Put sub-1_task-rest_motion\.tsv"):
        load_cohort(pattern, censor_motion=0.5)
    columns = {"Framewise displacement Jenkinson": np.zeros(40), column: np.r_[np.nan, DISPLACEMENT[1:]]}
    write_sidecars("sub-{}_task-rest_" + table_name, columns)
    cohort = load_cohort(pattern, censor_motion=0.5)
    np.testing.assert_allclose(cohort.edges, [compute_edges(scan[LOW_MOTION_MASK]) for scan in SERIES], atol=1e-6)
    np.testing.assert_allclose(cohort.subjects["motion"], DISPLACEMENT[1:].mean())
    for threshold in (0.9, "none"):
        np.testing.assert_allclose(load_cohort(pattern, censor_motion=threshold).edges, EDGES, atol=1e-6)
    write_sidecars("sub-{}_task-rest_" + table_name, {column: DISPLACEMENT[2:]})
    with pytest.raises(InputError, match=r"has 38 rows.*has 40 volumes"):
        load_cohort(pattern, censor_motion=0.5)


@pytest.mark.parametrize("outliers_removed", [False, True])
def test_censoring_is_combined_with_outliers_and_zeroed_volumes(
    write_scans, write_sidecars, load_cohort, tmp_path, outliers_removed
):
    inlier_mask = np.arange(40) % 7 != 2
    file_mask = inlier_mask if outliers_removed else np.ones(40, bool)
    write_scans(XCPD_NAME, SERIES[:, file_mask])
    write_sidecars("sub-{}_task-rest_outliers.tsv", {"framewise_displacement": 1 - inlier_mask})
    write_sidecars("sub-{}_task-rest_motion.tsv", {"framewise_displacement": DISPLACEMENT})
    expected = [compute_edges(scan[inlier_mask & LOW_MOTION_MASK]) for scan in SERIES]
    np.testing.assert_allclose(load_cohort("", censor_motion=0.5).edges, expected, atol=1e-6)

    nonzero_mask = np.arange(40) % 9 != 3
    scan = Scan(SERIES[0, file_mask & nonzero_mask], True, volume_mask=nonzero_mask[file_mask])
    file_format = SidecarFormat(SimpleNamespace(read=lambda source: scan), True, 0.5)
    values = file_format.read(FileSource(tmp_path / "scans" / XCPD_NAME.format(1))).values
    np.testing.assert_array_equal(values, SERIES[0, inlier_mask & LOW_MOTION_MASK & nonzero_mask])


def test_censoring_is_refused_for_matrices_and_stacks(write_scans, load_cohort, tmp_path):
    write_scans("sub-{}.tsv", [np.corrcoef(scan.T) for scan in SERIES])
    with pytest.raises(InputError, match=r"sub-1\.tsv is a connectivity matrix"):
        load_cohort(censor_motion=0.5)
    np.save(tmp_path / "scans/all.npy", SERIES)
    with pytest.raises(InputError, match=r"data\.censor_motion=0\.5 needs a time series file"):
        load_cohort("all.npy", stack_ids="table", censor_motion=0.5)


def test_images_are_censored(write_sidecars, load_cohort, tmp_path):
    (tmp_path / "scans").mkdir()
    atlas = np.arange(1, 6, dtype=np.int16).reshape(5, 1, 1)
    nibabel.Nifti1Image(atlas, np.eye(4)).to_filename(tmp_path / "atlas.nii")
    for number, scan in zip(NUMBERS, SERIES, strict=True):
        image = nibabel.Nifti1Image(scan.T.reshape(5, 1, 1, 40), np.eye(4))
        image.to_filename(tmp_path / f"scans/sub-{number}_task-rest_desc-preproc_bold.nii.gz")
    columns = {f"{kind}_{axis}": np.zeros(40) for kind in ("trans", "rot") for axis in "xyz"}
    columns |= {"csf": np.zeros(40), "white_matter": np.zeros(40)}
    suffixes = ("_derivative1", "_power2", "_derivative1_power2")
    columns |= {name + suffix: np.zeros(40) for name in columns for suffix in suffixes}
    columns |= {"cosine00": np.cos(np.arange(40) / 6), "framewise_displacement": DISPLACEMENT}
    write_sidecars("sub-{}_task-rest_desc-confounds_timeseries.tsv", columns)
    write_sidecars("sub-{}_task-rest_desc-confounds_timeseries.json", {})
    series = SERIES[:, LOW_MOTION_MASK]
    design = np.c_[np.ones(40), columns["cosine00"]][LOW_MOTION_MASK]
    for confounds, expected in (("none", series), ("simple", series - design @ np.linalg.pinv(design) @ series)):
        cohort = load_cohort("*.gz", atlas=str(tmp_path / "atlas.nii"), confounds=confounds, censor_motion=0.5)
        np.testing.assert_allclose(cohort.edges, [compute_edges(scan) for scan in expected], atol=1e-5)


def get_expected_reasons(table):
    reasons = pd.Series("used", table.index)
    reasons[table["fmriExclude"] == 1] = "fmriExclude=1 in the functional QC table"
    reasons[table["acq"].str.startswith("100", na=False)] = "no scan file matches data.acq=singleband"
    reasons[table["acq"].isna()] = "no scan file"
    return reasons


def test_pnc_variants_and_qc_table(locations):
    table, series = write_rbc_pnc(locations.data_root, ACQ_COUNTS)
    used_mask = get_expected_reasons(table) == "used"
    cohort = Pnc(acq="singleband").load(locations)
    np.testing.assert_allclose(cohort.edges, [compute_edges(scan) for scan in series[used_mask]], atol=1e-6)
    np.testing.assert_allclose(cohort.subjects["motion"], table["meanFD"][used_mask])
    assert set(cohort.subjects["site"]) == {"PNC1"}
    notes = " ".join(cohort.notes)
    assert "acq-singleband (36 files), acq-singlebandVARIANTNoFmap (4 files)" in notes
    assert "no volume is censored" in notes
    for keys, expected_count in (
        ({"acq": "singleband", "qc_exclude": False}, 40),
        ({"acq": "singlebandVARIANTNoFmap", "qc_table": "none"}, 4),
        ({"entities": {"acq": "singleband"}, "qc_exclude": False}, 36),
        ({"ignore_entities": ["acq"], "qc_exclude": False}, 44),
    ):
        assert len(Pnc(**keys).load(locations)) == expected_count


def test_pnc_qc_applies_to_each_run_and_motion_files_take_precedence(locations):
    table, series = write_rbc_pnc(locations.data_root, {"singleband": 6})
    subject = table["participant_id"][0]
    for run in (1, 2):
        path = write_pnc_run(locations.data_root, "xcpd", subject, series[run], f"task-rest_acq-singleband_run-0{run}")
    qc_path = locations.data_root / "PNC/study-PNC_desc-functional_qc.tsv"
    rows = {"participant_id": subject, "task": "rest", "acq": "singleband", "run": [1.0, 2.0]}
    pd.DataFrame(rows | {"meanFD": [0.7, 0.2], "fmriExclude": [1, 0]}).to_csv(qc_path, sep="\t", index=False)
    cohort = Pnc().load(locations)
    np.testing.assert_allclose(cohort.edges[0], compute_edges(series[2]), atol=1e-6)
    assert (cohort.subjects["motion"][0], len(cohort)) == (0.2, 6)
    assert any(note.startswith("5 runs have no row") for note in cohort.notes)
    motion_path = path.with_name(path.name.partition("space-")[0] + "motion.tsv")
    motion_path.write_text("framewise_displacement\n" + "0.125\n" * 30)
    assert Pnc().load(locations).subjects["motion"][0] == 0.125


def test_centralized_pnc_accounts_for_every_row(command, tmp_path):
    table, _ = write_rbc_pnc(tmp_path / "data", ACQ_COUNTS)
    arguments = "experiment=centralized_pnc data_root=data data.atlas=4S156Parcels data.acq=singleband"
    overrides = "cv.repeats=1 cv.folds=3 model.gamma=0.3 model.coupling=1 report=false out=run"
    command("train", *arguments.split(), *overrides.split(), "data.entities={space:fsLR}")
    subjects = pd.read_csv(tmp_path / "run/subjects.tsv", sep="\t", dtype=str)
    expected_reasons = get_expected_reasons(table)
    assert subjects["subject"].tolist() == table["participant_id"].tolist()
    assert subjects["reason"].tolist() == expected_reasons.tolist()
    predictions = pd.read_csv(tmp_path / "run/predictions.tsv", sep="\t", dtype=str)
    assert sorted(predictions["subject"]) == table["participant_id"][expected_reasons == "used"].tolist()


@pytest.mark.parametrize(("content", "expected_motion"), [(["left", "right"], np.nan), ({"FDMean": [0.25]}, 0.25)])
def test_json_arrays_are_accepted_in_sidecars(write_scans, write_sidecars, load_cohort, content, expected_motion):
    write_scans("sub-{}.tsv")
    write_sidecars("sub-{}.json", content)
    np.testing.assert_allclose(load_cohort().subjects["motion"], expected_motion)
