"""Rows of edges, triangles, AFNI's matrices, selected columns and absent regions, against NumPy's correlations."""

from contextlib import suppress

import numpy as np
import pandas as pd
import pytest
from nilearn.connectome import sym_matrix_to_vec

from neuromtl import Cohort, Design, load_model
from neuromtl.data.cohort import Locations
from neuromtl.data.sources.arrays import from_scans
from neuromtl.data.sources.table import TableCohort
from neuromtl.errors import InputError
from tests.studies import run_study

SUBJECT_COUNT, REGION_COUNT, TRIAL_COUNT = 14, 12, 120
RNG = np.random.default_rng(0)
SERIES = RNG.normal(size=(SUBJECT_COUNT, 40, REGION_COUNT)) @ RNG.normal(size=(REGION_COUNT, REGION_COUNT))
R = np.array([np.corrcoef(scan.T) for scan in SERIES])
UPPER, LOWER = np.triu_indices(REGION_COUNT, 1), np.tril_indices(REGION_COUNT, -1)
EDGES = R[:, *UPPER]
COUNTS = np.rint(200 * np.abs(R))
IDS = [str(101 + row) for row in range(SUBJECT_COUNT)]
NAMES = [f"{side}_{lobe}" for side in "RL" for lobe in ("vis", "mot", "aud", "ins", "acc", "pcc")]


@pytest.fixture
def source(tmp_path):
    table = pd.DataFrame({"participant_id": IDS, "score": EDGES[:, 0]})
    table.to_csv(tmp_path / "people.tsv", sep="\t", index=False)
    keys = {"table": str(tmp_path / "people.tsv"), "target": "score"}
    return lambda files="sub-*", **overrides: TableCohort.parse(keys | overrides | {"files": str(tmp_path / files)})


@pytest.fixture
def load(source, tmp_path):
    return lambda *files, **keys: source(*files, **keys).load(Locations(tmp_path, tmp_path / "cache"))


@pytest.fixture
def write(tmp_path):
    def write_scans(scans, save=np.savetxt, suffix=".txt"):
        paths = [tmp_path / f"sub-{subject}{suffix}" for subject in IDS]
        for path, scan in zip(paths, scans, strict=True):
            save(path, scan)
        return paths

    return write_scans


def assert_edges(cohort, expected=EDGES):
    np.testing.assert_allclose(cohort.edges, expected, atol=1e-4)


def format_netcc(matrix, names=NAMES):
    lines = [f"# {REGION_COUNT}  # Number of network ROIs", "# 2  # Number of netcc matrices"]
    lines += ["# WITH_ROI_LABELS", "\t".join(f" {name:>10} " for name in names)] if names else []
    lines.append("\t".join(f" {3 * label:10d} " for label in range(1, REGION_COUNT + 1)))
    for name, values in (("CC", matrix), ("PC", matrix**3)):
        lines += [f"# {name}", *("\t".join(f"{value:12.4f}" for value in row) for row in values)]
    return "\n".join(lines) + "\n"


def write_with_header(path, scan):
    scan.to_csv(path, sep="\t", index=False)


@pytest.mark.parametrize(
    "edge_indices", [UPPER, LOWER, np.triu_indices(REGION_COUNT), np.indices(R[0].shape).reshape(2, -1)]
)
@pytest.mark.parametrize("name", ["{0}throw_{1}thcolumn", "{2}--{3}", "{2}_{3}", "('{2}', '{3}')"])
def test_a_header_gives_the_order(load, tmp_path, edge_indices, name):
    header = [name.format(i, j, NAMES[i], NAMES[j]) for i, j in zip(*edge_indices, strict=True)]
    pd.DataFrame(R[:, *edge_indices], IDS, header)[::-1].to_csv(tmp_path / "edges_101.csv", index_label="id")
    assert_edges(cohort := load("edges_101.csv", fisher_z=False))
    assert (list(cohort.regions.names) == NAMES) == ("{2}" in name)


@pytest.mark.parametrize(("triangle", "edge_indices"), [("upper", UPPER), ("lower", LOWER)])
@pytest.mark.parametrize(
    ("save", "suffix"), [(np.savetxt, ".txt"), (lambda path, row: np.savetxt(path, [row]), ".txt"), (np.save, ".npy")]
)
def test_an_ambiguous_edge_order_requires_the_triangle_key(load, write, triangle, edge_indices, save, suffix):
    write(R[:, *edge_indices], save, suffix)
    with pytest.raises(InputError, match=rf"data\.triangle=upper.*data\.triangle=lower.*Only {triangle}"):
        load()
    assert_edges(load(triangle=triangle, fisher_z=False))
    misordered = load(triangle="lower" if triangle == "upper" else "upper", fisher_z=False)
    assert "Check data.triangle" in " ".join(misordered.notes)
    with pytest.raises(InputError, match="expects a time series"):
        load(triangle=triangle, layout="series")


def test_many_rows_within_one_are_correlations(load, write):
    rows = np.random.default_rng(0).uniform(-0.5, 0.5, (SUBJECT_COUNT, 435))
    paths = write(rows)
    assert_edges(load(triangle="upper"), rows)
    with pytest.raises(InputError, match=r"data\.fisher_z"):
        from_scans(paths[0], triangle="upper")


def test_nilearns_diagonal_determines_the_order(load, write):
    write(sym_matrix_to_vec(R))
    assert_edges(load())


@pytest.mark.parametrize(("start", "ids"), [(0, range(1, 15)), (1, [1, 2, *range(4, 16)])])
def test_row_numbers_are_not_read_as_small_ids(load, tmp_path, start, ids):
    pd.DataFrame({"id": ids, "score": EDGES[:, 0]}).to_csv(tmp_path / "people.tsv", sep="\t", index=False)
    pd.DataFrame(EDGES, range(start, start + SUBJECT_COUNT)).to_csv(tmp_path / "edges.csv")
    with pytest.raises(InputError, match=r"data\.stack_ids"):
        load("edges.csv", triangle="upper", fisher_z=False)
    assert_edges(load("edges.csv", triangle="upper", fisher_z=False, stack_ids="table"))


def test_ids_after_row_numbers(load, tmp_path):
    pd.DataFrame(EDGES, pd.Index(IDS, name="subject")).reset_index().to_csv(tmp_path / "edges.csv")
    assert_edges(load("edges.csv", triangle="upper", fisher_z=False))


@pytest.mark.parametrize(("save", "name"), [(np.savetxt, "netmats.txt"), (np.save, "netmats.npy")])
def test_fslnets_rows_are_z_statistics(load, tmp_path, save, name):
    z = 10 * np.arctanh(R * (1 - np.eye(REGION_COUNT)))
    save(tmp_path / name, z.reshape(SUBJECT_COUNT, -1)[::-1])
    (tmp_path / "ids.txt").write_text("\n".join(IDS[::-1]))
    with pytest.raises(InputError, match=r"data\.stack_ids"):
        load(name)
    assert_edges(cohort := load(name, stack_ids=str(tmp_path / "ids.txt")), z[:, *UPPER])
    assert cohort.weights


def test_the_triangle_key_applies_to_arrays():
    cohort = Cohort.from_arrays(COUNTS[:, *LOWER], {"y": EDGES[:, 0]}, target="y", triangle="lower", weights=True)
    assert_edges(cohort, COUNTS[:, *UPPER])


def write_ragged(path, matrix):
    path.write_text("".join(" ".join(map(str, row[: n + 1])) + "\n" for n, row in enumerate(matrix)))


@pytest.mark.parametrize(
    "save",
    [
        lambda path, matrix: np.savetxt(path, np.triu(matrix), "%d", ",", header="command_history: tck2connectome"),
        lambda path, matrix: np.savetxt(path, np.tril(matrix, -1), "%d"),
        lambda path, matrix: pd.DataFrame(matrix, NAMES, NAMES).where(np.tri(REGION_COUNT, dtype=bool)).to_csv(path),
        write_ragged,
    ],
)
def test_one_triangle_of_counts_is_mirrored_and_never_a_series(load, write, save):
    write(COUNTS, save)
    assert_edges(cohort := load(), COUNTS[:, *UPPER])
    assert cohort.weights
    with pytest.raises(InputError, match="expects a time series"):
        load(layout="series")


def test_a_truncated_triangle_is_not_a_series():
    with pytest.raises(InputError, match="starts as one triangle"):
        from_scans(np.triu(COUNTS[0])[:8])


@pytest.mark.parametrize("names", [NAMES, None])
def test_netcc(load, write, names):
    paths = write(R, lambda path, matrix: path.write_text(format_netcc(matrix, names)), "_000.netcc")
    assert_edges(cohort := load())
    assert list(cohort.regions.keys) == (names or [str(3 * n) for n in range(1, REGION_COUNT + 1)])
    assert_edges(load(variable="PC"), EDGES**3)
    with pytest.raises(InputError, match=r"data\.variable to one of: CC, PC"):
        load(variable="FZ")
    paths[3].write_text("\n".join(format_netcc(R[3]).splitlines()[:10]))
    with pytest.raises(InputError, match="4 rows for 12 regions"):
        load()


def test_selected_region_columns(load, write):
    write([np.c_[scan[:, :5], np.full((40, 30), np.inf), scan[:, 5:]] for scan in SERIES])
    assert_edges(load(region_columns="1-5,36-42"))
    for region_columns, message in (("1-43", "has 42 regions"), ("0-11", "ranges from 1"), ("1-5,5", "twice")):
        with pytest.raises(InputError, match=message):
            load(region_columns=region_columns)


@pytest.mark.parametrize("matrices", [False, True])
def test_a_named_region_that_a_file_lacks_is_dead(load, write, matrices):
    frames, expected = [pd.DataFrame(scan, columns=NAMES) for scan in SERIES], EDGES.copy()
    for row, region in ((0, 7), (1, 11), (4, 2)):
        frames[row] = frames[row].drop(columns=NAMES[region])
        expected[row, (np.array(UPPER) == region).any(axis=0)] = np.nan
    write([frame.corr() for frame in frames] if matrices else frames, write_with_header)
    assert_edges(cohort := load(), expected)
    assert cohort.subjects["dead_regions"].sum() == 3


def test_sequential_labels_do_not_identify_an_absent_region(load, write):
    frames = [pd.DataFrame(scan).add_prefix("ROI_") for scan in SERIES]
    write([frames[0].iloc[:, :-1], *frames[1:]], write_with_header)
    with pytest.raises(InputError, match="same atlas"):
        load()


def test_a_model_reads_each_form(source, load, write, tmp_path):
    wide = write([np.c_[scan, -scan] for scan in SERIES], suffix="_wide.txt")
    trained = source("*_wide.txt", region_columns="1-12", triangle="lower", fisher_z=False)
    cohort = trained.load(Locations(tmp_path, tmp_path / "cache"))
    run_study(cohort, Design("pearson", "ridge", {"name": "kfold", "folds": 2}), tmp_path / "run")
    model = load_model(tmp_path / "run")
    expected = model.predict(R).to_numpy()
    pd.DataFrame(R[:, *LOWER], IDS).to_csv(tmp_path / "edges.csv")
    for scans in (
        wide,
        tmp_path / "edges.csv",
        write(R[:, *LOWER], suffix="_line.txt"),
        write(np.triu(R), suffix="_half.txt"),
        write(R, lambda path, matrix: path.write_text(format_netcc(matrix)), ".netcc"),
    ):
        np.testing.assert_allclose(model.predict(scans), expected, atol=1e-3)
    assert list(model.predict(tmp_path / "edges.csv").index) == IDS
    for files in ("*_wide.txt", "*_line.txt", "edges.csv"):
        assert_edges(
            source(files)
            .inherit_training_keys(cohort.origin, REGION_COUNT)
            .load(Locations(tmp_path, tmp_path / "cache"))
        )


def test_a_model_takes_an_absent_named_region_as_dead(load, write, tmp_path):
    frames = [pd.DataFrame(scan, columns=NAMES) for scan in SERIES]
    write(frames, write_with_header)
    run_study(load(), Design("pearson", "ridge", {"name": "kfold", "folds": 2}), tmp_path / "run")
    model = load_model(tmp_path / "run")
    write_with_header(tmp_path / "new.tsv", frames[0].drop(columns="L_mot"))
    np.testing.assert_allclose(model.predict(tmp_path / "new.tsv"), model.predict(frames[0].assign(L_mot=0.0)), 1e-5)


@pytest.mark.parametrize(
    ("name", "message"),
    [("a.tsv.gz", "compressed"), ("a.rds", "R data file"), ("a.xlsx", r"data\.table"), ("a.txt", "list of edges")],
)
def test_an_unsupported_file_is_refused_with_its_type(tmp_path, name, message):
    np.savetxt(tmp_path / name, np.c_[*UPPER, EDGES[0]])
    with pytest.raises(InputError, match=message):
        from_scans(tmp_path / name)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_any_bytes_give_a_result_or_an_input_error(tmp_path):
    rng, success_count = np.random.default_rng(0), 0
    header = [f"{i}_{j}" for i, j in zip(*np.triu_indices(4, 1), strict=True)]
    originals = {
        "a.netcc": format_netcc(R[0]),
        "table.csv": pd.DataFrame(EDGES[:3, :6].round(2), IDS[:3], header).to_csv(),
        "line.txt": " ".join(map(str, EDGES[0, :6].round(2))) + "\n",
        "ragged.txt": "1\n.2 1\n.3 .1 1\n.1 .2 .3 1\n",
    }
    for name, text in originals.items():
        for _ in range(TRIAL_COUNT):
            corrupted = bytearray(text.encode())
            for _ in range(rng.integers(1, 4)):
                start = rng.integers(len(corrupted) + 1)
                noise = rng.choice(list(b'\n\t ,;#"_-.e01a\xff'), rng.integers(3))
                corrupted[start : start + rng.choice([0, 1, 5, 60, 9999])] = bytes(noise.tolist())
            (tmp_path / name).write_bytes(corrupted)
            with suppress(InputError):
                edges = from_scans(tmp_path / name, triangle="upper", fisher_z=False).edges
                assert np.nanmax(np.abs(edges)) < 1.01
                success_count += 1
    assert success_count
