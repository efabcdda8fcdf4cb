"""CONN's results, parcellated CIFTI, and MATLAB's structs and v7.3."""

from contextlib import suppress

import h5py
import nibabel
import numpy as np
import pandas as pd
import pytest
from nibabel import cifti2
from scipy import sparse
from scipy.io import savemat

from neuromtl.data.readers import conn, limits
from neuromtl.data.readers.scan_sources import FileSource
from neuromtl.data.sources.arrays import from_scans
from neuromtl.data.sources.table import TableCohort
from neuromtl.errors import InputError

SUBJECT_COUNT, REGION_COUNT = 6, 6
RNG = np.random.default_rng(0)
# As many volumes as regions, and as many subjects, so that the shape identifies no axis.
SERIES = RNG.normal(size=(SUBJECT_COUNT, REGION_COUNT, REGION_COUNT))
CORRELATIONS = np.array([np.corrcoef(scan.T) for scan in SERIES])
EDGES = CORRELATIONS[:, *np.triu_indices(REGION_COUNT, 1)]
IDS = [f"p{letter}" for letter in "abcdef"]
NAMES = [f"atlas.area{k} (L)" for k in range(REGION_COUNT)]
CENTRES = RNG.normal(size=(REGION_COUNT, 3))
CORTEX = cifti2.BrainModelAxis.from_surface(np.arange(REGION_COUNT), REGION_COUNT, "CortexLeft")
PARCELS = cifti2.ParcelsAxis.from_brain_models([(name, CORTEX[k : k + 1]) for k, name in enumerate(NAMES)])
TIME = cifti2.SeriesAxis(0, 0.8, REGION_COUNT)


@pytest.fixture
def load(tmp_path, locations):
    def load(files, ids=IDS, **keys):
        table = tmp_path / "people.tsv"
        pd.DataFrame({"participant_id": ids, "score": np.arange(len(ids)) / 7}).to_csv(table, sep="\t", index=False)
        keys = {"table": str(table), "files": str(tmp_path / files), "target": "score", **keys}
        return TableCohort.parse(keys).load(locations)

    return load


def create_cell_array(items):
    return np.fromiter(items, object, len(items))


def save_v73(path, variables):
    """Write MATLAB's layout: axes reversed, text as UTF-16, and cells and struct arrays as references."""

    def write_item(group, name, value):
        if isinstance(value, dict):
            item, kind = group.create_group(name), "struct"
            for key, inner in value.items():
                write_item(item, key, inner)
        elif isinstance(value, str):
            item, kind = group.create_dataset(name, data=np.array([[ord(c)] for c in value], "u2")), "char"
        elif value.dtype == object:
            store = group.file.require_group("#refs#")
            references = [[write_item(store, str(len(store)), cell).ref] for cell in value]
            item, kind = group.create_dataset(name, data=references, dtype=h5py.ref_dtype), "cell"
        else:
            item, kind = group.create_dataset(name, data=np.atleast_2d(value).T, compression="gzip"), "double"
        item.attrs["MATLAB_class"] = np.bytes_(kind)
        return item

    with h5py.File(path, "w", userblock_size=512) as file:
        for name, value in variables.items():
            write_item(file, name, value)
    with path.open("r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\x00\x02IM")


def save_v7(path, variables):
    savemat(path, variables, do_compression=True)


VERSIONS = pytest.mark.parametrize("save", [save_v7, save_v73])


def write_conn(directory, save=save_v7, condition=1):
    """Write CONN results whose targets are the sources in reverse order and one extra region."""
    z = np.arctanh(CORRELATIONS + np.diag([np.nan] * REGION_COUNT))
    z = np.concatenate([np.full((SUBJECT_COUNT, REGION_COUNT, 1), 0.3), z[:, :, ::-1]], 2)
    metadata = {
        "names": create_cell_array(NAMES),
        "names2": create_cell_array(["Grey Matter", *NAMES[::-1]]),
        "xyz": create_cell_array([np.full(3, np.nan), *CENTRES[::-1]]),
        "SE": np.ones((SUBJECT_COUNT, REGION_COUNT + 1)),
    }
    for number, subject_z in enumerate(z, 1):
        save(directory / f"resultsROI_Subject{number:03d}_Condition{condition:03d}.mat", {"Z": subject_z, **metadata})
    save(directory / f"resultsROI_Condition{condition:03d}.mat", {"Z": np.moveaxis(z, 0, 2), **metadata})


def write_cifti(path, values, axes):
    cifti2.Cifti2Image(values, axes).to_filename(path)
    return path


@VERSIONS
@pytest.mark.parametrize("files", ["resultsROI_Subject*", "resultsROI_Condition001.mat"])
def test_conn_gives_correlations_names_and_centres(tmp_path, load, save, files):
    write_conn(tmp_path, save)
    (tmp_path / "ids.txt").write_text("\n".join(IDS[::-1]))
    for stack_ids, expected in (("table", EDGES), (str(tmp_path / "ids.txt"), EDGES[::-1])):
        cohort = load(files, stack_ids=stack_ids)
        np.testing.assert_allclose(cohort.edges, expected, atol=1e-6)
        assert cohort.regions.names == tuple(NAMES)
        np.testing.assert_allclose(cohort.regions.centres, CENTRES)
    paths = sorted(tmp_path.glob(files))
    np.testing.assert_allclose(from_scans(paths if paths[1:] else paths[0]).edges, EDGES, atol=1e-6)


def test_a_conn_subject_index_is_not_an_id(tmp_path, load):
    write_conn(tmp_path)
    for ids in (range(6, 0, -1), [f"Subject{n:03d}" for n in range(1, 9)]):
        np.testing.assert_allclose(load("*Subject*", list(ids)).edges, EDGES, atol=1e-6)
    for ids in (IDS, [1, 2, 4, 5, 6, 7], list(range(1, 8))):
        with pytest.raises(InputError, match=r"not IDs.*data\.stack_ids"):
            load("*Subject*", ids)
    with pytest.raises(InputError, match="gives 7 IDs"):
        load("*Subject*", [*IDS, "pg"], stack_ids="table")
    with pytest.raises(InputError, match=r"data\.stack_ids"):
        load("resultsROI_Condition001.mat")
    (tmp_path / "resultsROI_Subject002_Condition001.mat").unlink()
    np.testing.assert_allclose(load("*Subject*", stack_ids="table").edges, np.delete(EDGES, 1, 0), atol=1e-6)


def test_conn_results_that_cannot_be_used(tmp_path, load):
    write_conn(tmp_path)
    with pytest.raises(InputError, match=r"and also .*resultsROI_Condition001"):
        load("*.mat", stack_ids="table")
    write_conn(tmp_path, condition=2)
    with pytest.raises(InputError, match="conditions: Condition001, Condition002"):
        load("*Subject*", stack_ids="table")
    inputs = [{"files": str(tmp_path / f"*Subject*_Condition00{n}.mat")} for n in (1, 2)]
    assert len(load("*Subject*", stack_ids="table", inputs=inputs).inputs) == 2
    for z, names, message in ((SERIES[0], NAMES, "gPPI"), (CORRELATIONS[0, :1], NAMES[:1], "at least 3 sources")):
        savemat(tmp_path / "one.mat", {"Z": z, "names": create_cell_array(names), "names2": create_cell_array(NAMES)})
        with pytest.raises(InputError, match=message):
            from_scans(tmp_path / "one.mat")


@pytest.mark.parametrize(
    ("suffix", "scans", "axes"),
    [
        (".ptseries.nii", SERIES, (TIME, PARCELS)),
        (".ptseries.nii", SERIES.mT, (PARCELS, TIME)),
        (".pconn.nii", CORRELATIONS, (PARCELS, PARCELS)),
        (".pconn.nii", np.arctanh(CORRELATIONS.clip(max=0.999999)), (PARCELS, PARCELS)),
    ],
)
def test_parcellated_cifti(tmp_path, load, suffix, scans, axes):
    paths = [write_cifti(tmp_path / f"{name}{suffix}", scan, axes) for name, scan in zip(IDS, scans, strict=True)]
    cohort = load("*.nii")
    assert cohort.regions.names == tuple(NAMES)
    for edges in (cohort.edges, from_scans(paths).edges):
        np.testing.assert_allclose(edges, EDGES, atol=1e-6)
    np.testing.assert_allclose(cohort.subjects["minutes"], 0.08 if "series" in suffix else np.nan)


def test_xcpd_cifti_is_censored(tmp_path, load):
    for name, scan in zip(IDS, SERIES, strict=True):
        run = f"sub-{name}_task-rest"
        write_cifti(tmp_path / f"{run}_space-fsLR_seg-Toy_stat-mean_timeseries.ptseries.nii", scan, (TIME, PARCELS))
        (tmp_path / f"{run}_outliers.tsv").write_text("framewise_displacement\n1\n" + "0\n" * 5)
    expected = [np.corrcoef(scan[1:].T)[np.triu_indices(REGION_COUNT, 1)] for scan in SERIES]
    np.testing.assert_allclose(load("*.nii").edges, expected, atol=1e-6)


def test_other_cifti_files_are_refused_with_their_type(tmp_path, load):
    write_cifti(tmp_path / "pa.dtseries.nii", SERIES[0], (TIME, CORTEX))
    with pytest.raises(InputError, match=r"dense CIFTI.*-cifti-parcellate"):
        load("*.dtseries.nii", atlas=str(tmp_path / "atlas.dlabel.nii"))
    with pytest.raises(InputError, match="scalars by parcels"):
        from_scans(write_cifti(tmp_path / "a.pscalar.nii", SERIES[0], (cifti2.ScalarAxis(IDS), PARCELS)))
    with pytest.raises(InputError, match="different parcels on its rows"):
        from_scans(write_cifti(tmp_path / "a.pconn.nii", CORRELATIONS[0], (PARCELS[::-1], PARCELS)))
    nibabel.Nifti1Image(SERIES, np.eye(4)).to_filename(tmp_path / "bold.nii")
    with pytest.raises(InputError, match="is a NIfTI image"):
        from_scans(tmp_path / "bold.nii")


@VERSIONS
def test_a_field_of_a_struct(tmp_path, load, save):
    for name, r, scan in zip(IDS, CORRELATIONS, SERIES, strict=True):
        save(tmp_path / f"{name}.mat", {"res": {"sub": name, "fc": {"r": r}, "tc": np.tile(scan, (3, 1))}})
    with pytest.raises(InputError, match=r"data\.variable to one of: .*res\.fc\.r"):
        load("*.mat")
    for keys in ({"variable": "res.fc.r"}, {"variable": "res.tc", "orientation": "time_by_region"}):
        np.testing.assert_allclose(load("*.mat", **keys).edges, EDGES, atol=1e-6)
        np.testing.assert_allclose(from_scans(tmp_path / "pa.mat", **keys).edges, EDGES[:1], atol=1e-6)


@pytest.mark.parametrize(
    ("save", "structs"),
    [
        (save_v7, np.array(list(zip(IDS, CORRELATIONS, strict=True))[::-1], [("id", object), ("r", object)])),
        (save_v73, {"id": create_cell_array(IDS[::-1]), "r": create_cell_array(CORRELATIONS[::-1])}),
        *(
            (save, create_cell_array([{"id": name, "r": r} for name, r in zip(IDS, CORRELATIONS, strict=True)][::-1]))
            for save in (save_v7, save_v73)
        ),
    ],
)
def test_a_struct_for_each_subject(tmp_path, load, save, structs):
    save(tmp_path / "all.mat", {"s": structs})
    np.testing.assert_allclose(load("all.mat", stack_ids="s.id").edges, EDGES, atol=1e-6)
    np.testing.assert_allclose(from_scans(tmp_path / "all.mat").edges, EDGES[::-1], atol=1e-6)
    with pytest.raises(InputError, match=r"nor a readable variable.*s\.id"):
        load("all.mat", stack_ids="id")


def test_a_sparse_matrix(tmp_path):
    savemat(tmp_path / "a.mat", {"w": sparse.csc_array(CORRELATIONS[0])})
    np.testing.assert_array_equal(FileSource(tmp_path / "a.mat").read_block().values, CORRELATIONS[0])


def test_the_limit_applies_to_the_decompressed_size(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MAX_ARRAY_BYTES", 2**16)
    zeros = np.zeros((2000, REGION_COUNT))
    save_v7(tmp_path / "a.mat", {"x": np.eye(3), "s": {"x": zeros}})
    save_v73(tmp_path / "b.mat", {"s": {"x": zeros}})
    savemat(tmp_path / "c.mat", {"x": sparse.eye_array(200).tocsc()})
    write_cifti(tmp_path / "d.ptseries.nii", zeros.astype("f4"), (cifti2.SeriesAxis(0, 1, 2000), PARCELS))
    for path in tmp_path.iterdir():
        assert path.stat().st_size < 2**16
        with pytest.raises(InputError, match="above the limit"):
            FileSource(path).read_block()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["resultsROI_Subject001_Condition001.mat", "a.ptseries.nii"])
def test_any_bytes_give_a_block_or_an_input_error(tmp_path, name):
    write_conn(tmp_path)
    write_cifti(tmp_path / "a.ptseries.nii", SERIES[0], (TIME, PARCELS))
    path, rng = tmp_path / name, np.random.default_rng(0)
    content = np.frombuffer(path.read_bytes(), np.uint8)
    for trial in range(100):
        corrupted = content[: None if trial % 4 else rng.integers(1, len(content))].copy()
        corrupted[rng.integers(len(corrupted), size=2)] = rng.integers(256, size=2)
        path.write_bytes(corrupted.tobytes())
        with suppress(InputError):
            assert FileSource(path).read_block().values.ndim == 2


def test_ids_named_like_conn_indices_must_not_partly_overlap_them():
    assert conn.match_subject_ids([1, 2, 3], None, ["subject1", "subject3"])[0] == ["subject1", "2", "subject3"]
    with pytest.raises(InputError, match="positions in its project"):
        conn.match_subject_ids([1, 2, 3], None, ["subject1", "subject3", "subject4"])
