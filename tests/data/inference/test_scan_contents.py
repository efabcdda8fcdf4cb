"""Volumes, columns and diagonals that are not signal are excluded, and everything else is read."""

import numpy as np
import pandas as pd
import pytest

from neuromtl.data.cohort import Locations
from neuromtl.data.readers.text import decode_file, detect_separator
from neuromtl.data.sources.table import TableCohort
from neuromtl.errors import InputError

SUBJECT_COUNT, VOLUME_COUNT, REGION_COUNT = 30, 60, 20
NAMES = [f"area{index}" for index in range(REGION_COUNT)]
IDS = [f"sub-{index + 1:03d}" for index in range(SUBJECT_COUNT)]
UPPER = np.triu_indices(REGION_COUNT, 1)
SCORES = np.linspace(0.5, 9.5, SUBJECT_COUNT).round(2)


def simulate_series(seed, volume_count=VOLUME_COUNT):
    noise = np.random.default_rng(seed).normal(size=(volume_count + 2, REGION_COUNT + 1))
    signal = noise[:, 1:] + 0.5 * noise[:, :1]
    return signal[2:] + signal[1:-1] + signal[:-2]


SERIES = [simulate_series(seed) for seed in range(SUBJECT_COUNT)]
CORRELATIONS = np.array([np.corrcoef(series.T) for series in SERIES])


@pytest.fixture
def load_scans(tmp_path):
    """Return a function that writes a DataFrame, an array or a text for each subject and loads the cohort."""
    pd.DataFrame({"participant_id": IDS, "score": SCORES}).to_csv(tmp_path / "participants.csv", index=False)

    def load(scans, suffix=".tsv", **keys):
        for subject, scan in zip(IDS, scans, strict=False):
            path = tmp_path / f"{subject}{suffix}"
            if isinstance(scan, str):
                path.write_text(scan)
            else:
                header = isinstance(scan, pd.DataFrame)
                pd.DataFrame(scan).to_csv(path, sep="\t", index=False, header=header, na_rep="n/a")
        paths = {"table": str(tmp_path / "participants.csv"), "files": str(tmp_path / "sub-*")}
        source = TableCohort.parse({**paths, "target": "score", **keys})
        return source.load(Locations(tmp_path, tmp_path / "cache"))

    return load


def assert_edges(cohort, matrices=CORRELATIONS, atol=1e-5):
    np.testing.assert_allclose(cohort.edges, np.array(matrices)[:, *UPPER], atol=atol)


def get_notes(cohort):
    return " ".join(cohort.notes)


@pytest.mark.parametrize("fill_value", [0, np.nan])
@pytest.mark.parametrize("orientation", ["time_by_region", "region_by_time"])
def test_censored_volumes_are_dropped(load_scans, fill_value, orientation):
    masks = [np.arange(VOLUME_COUNT) % (2 + index % 5) > 0 for index in range(SUBJECT_COUNT)]
    scans = [np.where(mask[:, None], series, fill_value) for mask, series in zip(masks, SERIES, strict=True)]
    scans = [scan.T for scan in scans] if orientation == "region_by_time" else scans
    cohort = load_scans(scans, orientation=orientation)
    assert_edges(cohort, [np.corrcoef(series[mask].T) for mask, series in zip(masks, SERIES, strict=True)])
    assert cohort.subjects["volumes"].tolist() == [mask.sum() for mask in masks]
    assert "dropped as censored (30 scans)" in get_notes(cohort)


@pytest.mark.parametrize("name", ["GlobalSignal", "white_matter", "trans_x_derivative1", "Time"])
@pytest.mark.parametrize("position", [0, 7, REGION_COUNT])
def test_a_named_non_region_is_excluded_and_named(load_scans, name, position):
    frames = [pd.DataFrame(series, columns=NAMES) for series in SERIES]
    for frame in frames:
        frame.insert(position, name, frame.mean(axis=1))
    cohort = load_scans(frames)
    assert_edges(cohort)
    assert name in get_notes(cohort)


def test_a_matrix_loses_the_row_and_column_of_a_non_region_unless_it_is_kept(load_scans):
    frames = [pd.DataFrame(series, columns=NAMES).assign(CSF=series[::-1, 0]).corr() for series in SERIES]
    assert_edges(load_scans(frames))
    assert load_scans(frames, keep_columns="CSF").regions.names == (*NAMES, "CSF")


@pytest.mark.parametrize("forms", [("Mean_{}", "NZMean_{}"), ("roi{}_std", "roi{}_mean")])
def test_only_the_mean_of_interleaved_statistics_is_read(load_scans, forms):
    header = [form.format(label) for label in range(1, REGION_COUNT + 1) for form in forms]
    is_mean = np.array([name.startswith("Mean") or name.endswith("mean") for name in header])
    scans = [np.where(is_mean, series.repeat(2, axis=1), series.repeat(2, axis=1) ** 2) for series in SERIES]
    cohort = load_scans([pd.DataFrame(scan, columns=header) for scan in scans])
    assert_edges(cohort)
    assert all(name in get_notes(cohort) for name in np.array(header)[~is_mean])


def test_a_rising_region_is_not_time(load_scans):
    drift = np.random.default_rng(0).uniform(0.01, 0.05, VOLUME_COUNT).cumsum()
    scans = [np.column_stack([drift, series[:, 1:]]) for series in SERIES]
    assert_edges(load_scans(scans), [np.corrcoef(scan.T) for scan in scans])


@pytest.mark.parametrize(
    "times",
    [
        (0.72 * np.arange(VOLUME_COUNT)).round(1),
        2.5 * np.flatnonzero(np.arange(90) % 3),
        np.tile(0.8 * np.arange(VOLUME_COUNT // 2), 2),
    ],
    ids=["rounded", "censored", "two runs"],
)
def test_an_unnamed_time_column_is_excluded_and_named(load_scans, times):
    cohort = load_scans([np.column_stack([times, series]) for series in SERIES])
    assert_edges(cohort)
    assert "column 1, which counts volumes or time" in get_notes(cohort)


@pytest.mark.parametrize("name_column_count", [1, 2])
def test_a_column_of_named_edges_may_have_a_varying_diagonal(load_scans, name_column_count):
    rows, columns = np.triu_indices(REGION_COUNT)
    first, second = pd.Series(NAMES)[rows].to_numpy(), pd.Series(NAMES)[columns].to_numpy()
    labels = {"pair": first + "-" + second} if name_column_count == 1 else {"from": first, "to": second}
    diagonal = np.linspace(0.2, 0.5, len(rows))
    values = np.where(rows == columns, diagonal, CORRELATIONS[:, rows, columns])
    cohort = load_scans([pd.DataFrame({**labels, "r": row}) for row in values])
    assert cohort.regions.names == tuple(NAMES)
    assert_edges(cohort)


@pytest.mark.parametrize("is_binary", [True, False])
def test_an_isolated_node_of_a_thresholded_graph_is_not_missing(load_scans, is_binary):
    graphs = np.where(CORRELATIONS > 0.45, 1 if is_binary else CORRELATIONS, 0)
    assert ((graphs != 0).sum(axis=1) == 1).any()
    cohort = load_scans(graphs)
    assert cohort.weights == is_binary
    assert_edges(cohort, graphs)


@pytest.mark.parametrize("variable", ["FZ", "PC"])
def test_afni_diagonals_identify_the_scale(load_scans, variable):
    identity = np.eye(REGION_COUNT)
    precision = np.linalg.inv(CORRELATIONS)
    scale = np.sqrt(precision.diagonal(axis1=1, axis2=2))
    partial = -precision / scale[:, None] / scale[:, :, None]
    blocks = partial if variable == "PC" else np.arctanh(CORRELATIONS * (1 - identity)) + 4 * identity
    header = "# 20\n" + " ".join(map(str, range(1, REGION_COUNT + 1))) + f"\n# {variable}\n"
    texts = [header + pd.DataFrame(block).round(4).to_csv(sep=" ", header=False, index=False) for block in blocks]
    cohort = load_scans(texts, ".netcc", variable=variable)
    assert_edges(cohort, partial if variable == "PC" else CORRELATIONS, atol=1e-4)


def test_regions_with_one_name_are_distinguished_by_position(load_scans):
    frames = [pd.DataFrame(series, columns=[*NAMES[:-1], NAMES[3]]) for series in SERIES]
    cohort = load_scans(frames)
    assert cohort.regions.names[-1] == "area3 (2)"
    assert_edges(cohort)
    with pytest.raises(InputError, match="19 regions"):
        load_scans([frames[0], frames[1].iloc[:, :-1]])


def test_directed_counts_are_averaged_on_request(load_scans):
    counts = np.random.default_rng(0).poisson(500 * np.abs(CORRELATIONS))
    for keys in ({}, {"layout": "matrices", "weights": True}):
        with pytest.raises(InputError, match=r"data\.symmetrize=true"):
            load_scans(counts, **keys)
    cohort = load_scans(counts, symmetrize=True)
    assert cohort.weights
    assert_edges(cohort, (counts + counts.transpose(0, 2, 1)) / 2)


def test_a_square_series_among_series_is_a_series(load_scans):
    scans = [simulate_series(index, REGION_COUNT + 3 * index) for index in range(SUBJECT_COUNT)]
    assert_edges(load_scans(scans), [np.corrcoef(scan.T) for scan in scans])


def test_one_table_holds_ids_phenotypes_and_edges(load_scans, tmp_path):
    header = [f"{NAMES[first]}_{NAMES[second]}" for first, second in zip(*UPPER, strict=True)]
    phenotypes = pd.DataFrame({"study_group": "control", "participant_id": IDS})
    edges = pd.DataFrame(CORRELATIONS[:, *UPPER], columns=header)
    path = tmp_path / "all.csv"
    pd.concat([phenotypes, edges], axis=1).assign(score=SCORES)[::-1].to_csv(path, index=False)
    cohort = load_scans([], table=str(path), files=str(path))
    assert_edges(cohort)
    assert cohort.targets[:, 0].tolist() == SCORES.tolist()
    assert list(cohort.columns) == ["study_group", "participant_id", "score"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("text", ["id,site\n0,€5\n1,NYU\n2,€5\n", "µ\t±1\n", "1 2 3\n"])
def test_documented_encodings_decode_exactly(tmp_path, encoding, text):
    (tmp_path / "table.csv").write_bytes(text.encode(encoding))
    assert decode_file(tmp_path / "table.csv")[0] == text


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        (["1,5;2,5", "3,5;4,5"], ";"),
        (["1,5|2,5", "3,5|4,5"], "|"),
        (["1,5 2,5", "3,5  4,5"], " "),
        (["1, 2, 3"], ","),
        (['id,"a; b"', 'x,"c; d"'], ","),
        (["id", "sub 1"], None),
    ],
)
def test_the_separator_is_detected(lines, expected):
    assert detect_separator(lines) == expected


def test_cohorts_with_different_processing_labels_are_pooled_only_on_request(load_scans, tmp_path):
    tables = [str(tmp_path / f"{name}.csv") for name in ("Basic", "Gsr")]
    for offset, name in enumerate(("Basic", "Gsr")):
        pd.DataFrame({"id": IDS, "score": SCORES})[offset::2].to_csv(tables[offset], index=False)
        for subject, series in zip(IDS[offset::2], SERIES[offset::2], strict=True):
            np.savetxt(tmp_path / f"{subject}_feature-{name}.txt", series)
    with pytest.raises(InputError, match="feature-basic in Basic, feature-gsr in Gsr"):
        load_scans([], table=tables)
    assert len(load_scans([], table=tables, ignore_entities=["feature"])) == SUBJECT_COUNT


@pytest.mark.parametrize(("dead_index", "has_header"), [(0, True), (7, True), (19, True), (0, False), (7, False)])
def test_a_matrix_row_of_empty_cells_is_a_dead_region(load_scans, dead_index, has_header):
    matrices = CORRELATIONS.copy()
    matrices[3, dead_index] = matrices[3, :, dead_index] = np.nan
    texts = [pd.DataFrame(matrix, columns=NAMES).to_csv(index=False, header=has_header) for matrix in matrices]
    assert_edges(load_scans(texts, ".csv"), matrices)


def test_a_series_row_of_empty_cells_is_a_dead_region(load_scans):
    scans = [np.where(np.arange(REGION_COUNT) == 5, np.nan, series) for series in SERIES]
    texts = [pd.DataFrame(scan.T).to_csv(index=False, header=False) for scan in scans]
    assert_edges(load_scans(texts, ".csv", orientation="region_by_time"), [np.corrcoef(scan.T) for scan in scans])


def test_empty_cells_around_a_complete_matrix_are_padding(load_scans):
    padding = "," * (REGION_COUNT - 1) + "\n"
    bodies = [pd.DataFrame(matrix).to_csv(index=False, header=False) for matrix in CORRELATIONS]
    assert_edges(load_scans([",".join(NAMES) + "\n" + padding + body + padding for body in bodies], ".csv"))


@pytest.mark.parametrize("is_matrix", [False, True])
def test_region_columns_counts_the_non_regions_in_the_file(load_scans, is_matrix):
    names = ["GlobalSignal", "csf", *NAMES, "other1", "other2"]
    frames = [pd.DataFrame(np.c_[series[::-1, :2], series, series[::-1, 2:4]], columns=names) for series in SERIES]
    frames = [frame.corr() for frame in frames] if is_matrix else frames
    for region_columns in ("3-22", "1-22"):
        cohort = load_scans(frames, region_columns=region_columns)
        assert cohort.regions.names == tuple(NAMES)
        assert_edges(cohort)


@pytest.mark.parametrize("name", ["Unnamed: 0", "X", "t", "TR"])
def test_a_counter_after_the_index_column_is_excluded(load_scans, name):
    frames = [pd.DataFrame(np.c_[np.arange(VOLUME_COUNT), series], columns=[name, *NAMES]) for series in SERIES]
    cohort = load_scans([frame.to_csv() for frame in frames], ".csv")
    assert_edges(cohort)
    assert f"data.keep_columns: {name}" in get_notes(cohort)
    assert_edges(load_scans([pd.DataFrame(series, columns=[*NAMES[1:], name]).to_csv() for series in SERIES], ".csv"))


def test_a_missing_value_code_in_a_wide_table_is_a_missing_edge(load_scans, tmp_path):
    header = [f"{NAMES[first]}_{NAMES[second]}" for first, second in zip(*UPPER, strict=True)]
    edges = CORRELATIONS[:, *UPPER]
    edges[0, 5] = np.nan
    path = tmp_path / "all.csv"
    frame = pd.DataFrame(edges, pd.Index(IDS, name="participant_id"), header).assign(score=SCORES)
    frame.to_csv(path, na_rep="-999")
    cohort = load_scans([], table=str(path), files=str(path))
    assert not cohort.weights
    np.testing.assert_allclose(cohort.edges, edges, atol=1e-5)


def test_a_region_table_may_list_an_excluded_column(load_scans, tmp_path):
    names = [*NAMES[:5], "CSF", *NAMES[5:]]
    atlas_path = tmp_path / "atlas.csv"
    pd.DataFrame({"name": names, "network": names}).to_csv(atlas_path, index=False)
    frames = [pd.DataFrame(np.insert(series, 5, series[::-1, 0], axis=1), columns=names) for series in SERIES]
    cohort = load_scans(frames, atlas=str(atlas_path))
    assert_edges(cohort)
    assert cohort.regions.networks == tuple(NAMES)
    assert load_scans(frames, atlas=str(atlas_path), keep_columns="CSF").regions.names == tuple(names)


def test_keep_columns_applies_to_pipeline_outputs(load_scans):
    frames = [pd.DataFrame(series, columns=[*NAMES[:-1], "CSF"]) for series in SERIES]
    assert_edges(load_scans(frames, "_task-rest_seg-Toy_stat-mean_timeseries.tsv", keep_columns="CSF"))


def test_boolean_adjacency_matrices_are_weights(load_scans, tmp_path):
    graphs = CORRELATIONS > 0.3
    for subject, graph in zip(IDS, graphs, strict=True):
        np.save(tmp_path / f"{subject}.npy", graph)
    cohort = load_scans([])
    assert cohort.weights
    assert_edges(cohort, graphs.astype(float))
