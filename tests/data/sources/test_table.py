from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from neuromtl.data.discovery.filenames import match_subjects
from neuromtl.data.sources.table import TableCohort
from neuromtl.errors import InputError
from neuromtl.tasks import Task
from tests.cohorts import compute_edges, edit_table, write_table_cohort

NAMES = [f"r{number}" for number in range(16)]


@pytest.fixture
def dataset(tmp_path):
    return write_table_cohort(tmp_path)


@pytest.fixture
def load(dataset, locations):
    keys = {"table": str(dataset.table), "files": str(dataset.files[0].with_name("*")), "target": "Age"}
    return lambda **overrides: TableCohort.parse({**keys, **overrides}).load(locations)


def test_files_and_columns_are_read(dataset, load):
    cohort, table = load(split_by="gender", site="Scan site"), pd.read_csv(dataset.table, sep="\t")
    np.testing.assert_allclose(cohort.edges, [compute_edges(scan) for scan in dataset.series], atol=1e-6)
    assert cohort.tasks == (Task("F", "continuous"), Task("M", "continuous"))
    np.testing.assert_allclose(cohort.targets[:, 1], table["Age"].where(table["Gender"] == "M"))
    expected_metadata = np.c_[table["Age"], table["Gender"] == "M", table["Mean FD"]]
    np.testing.assert_allclose(cohort.subjects[["age", "sex", "motion"]], expected_metadata)
    assert cohort.subjects["site"].tolist() == table["Scan site"].tolist()


def test_the_order_of_the_rows_changes_nothing(dataset, load):
    expected = load(split_by="Gender")
    header, *rows = dataset.table.read_text().splitlines()
    dataset.table.write_text("\n".join([header, *reversed(rows)]))
    shuffled = load(split_by="Gender")
    pd.testing.assert_frame_equal(shuffled.inclusion_table, expected.inclusion_table)
    np.testing.assert_array_equal(shuffled.edges, expected.edges)
    np.testing.assert_array_equal(shuffled.targets, expected.targets)


@pytest.mark.parametrize("keys", [{"target": "Group", "positive": "Patient"}, {"target": "case"}])
def test_binary_targets(dataset, load, keys):
    cohort = load(**keys)
    assert cohort.tasks == (Task(keys["target"], "binary"),)
    np.testing.assert_array_equal(cohort.targets[:, 0], dataset.cases)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"target": "Group"}, r"classes control, patient.*data\.positive"),
        ({"target": "Group", "positive": "ill"}, "Choose from control, patient"),
        ({"target": "IQ"}, "no column 'IQ'"),
        ({"files": "nowhere/*.tsv"}, "matches no file"),
        ({"query": "Age > 500"}, "selects no row"),
        ({"query": "Age >"}, "Cannot apply"),
        ({"query": "Age"}, "not true or false"),
        ({"query": "Group > 3"}, "Cannot apply"),
        ({"query": "Age.isna()"}, "only comparisons"),
    ],
)
def test_invalid_keys_are_explained(load, keys, message):
    with pytest.raises(InputError, match=message):
        load(**keys)


def test_a_query_excludes_rows_with_invalid_values(dataset, load):
    edit_table(dataset.table, 0, {"Age": "unknown", "Mean FD": "9"})
    table = pd.read_csv(dataset.table, sep="\t")
    inclusion_table = load(query="`Mean FD` < 0.2 and group in ['control']").inclusion_table
    assert inclusion_table["used"].tolist() == ((table["Mean FD"] < 0.2) & (table["Group"] == "control")).tolist()
    assert inclusion_table["reason"][0] == "not selected by data.query"


def test_an_unusual_id_column_must_be_named(dataset, load):
    dataset.table.write_text(dataset.table.read_text().replace("participant_id", "code"))
    with pytest.raises(InputError, match=r"Set data\.id to one of: code, Age"):
        load()
    assert len(load(id="code")) == len(dataset.ids)


def test_numeric_sex_codes_are_not_inferred(dataset, load):
    for row in range(len(dataset.ids)):
        edit_table(dataset.table, row, {"Gender": str(1 + row % 2)})
    cohort = load()
    assert cohort.subjects["sex"].isna().all()
    assert any("is male is unknown" in note for note in cohort.notes)


@pytest.mark.parametrize(
    ("paths", "owners"),
    [
        (["s007_cc200.txt", "s200_cc200.txt", "s9_cc200.txt"], ["7", "200", "s9_cc200"]),
        (["7/run-1.txt", "200/run-2.txt"], ["7", "200"]),
        (["UM_1_05.txt", "UM_2_06.txt"], ["um_1_05", "2"]),
        (["sub-9_echo2_7.txt", "sub-7_200.txt"], ["sub-9", "7"]),
    ],
)
def test_other_digits_in_a_path_are_not_read_as_ids(paths, owners):
    assert match_subjects([Path(path) for path in paths], ["1", "2", "sub-007", "200", "UM_1_05"]) == owners


def test_a_path_with_two_ids_is_refused():
    with pytest.raises(InputError, match="IDs of several rows: 1, 2"):
        match_subjects([Path("site1/2.txt"), Path("site3/4.txt")], ["1", "2"])


@pytest.mark.parametrize(
    "write",
    [
        lambda path, scan: np.savetxt(path, scan),
        lambda path, scan: pd.DataFrame(scan).to_csv(path, index=False),
        lambda path, scan: pd.DataFrame(scan, columns=NAMES).to_csv(path),
        lambda path, scan: pd.DataFrame(scan, columns=NAMES).corr().to_csv(path, sep="\t", na_rep="n/a"),
    ],
    ids=["spaces", "numbered header", "names and index", "matrix"],
)
def test_other_forms_give_the_same_edges(dataset, load, write):
    expected = load().edges
    for path, scan in zip(dataset.files, dataset.series, strict=True):
        write(path, scan)
    np.testing.assert_allclose(load().edges, expected, atol=1e-6)


def test_a_cohort_of_square_series_needs_its_layout_named(dataset, load):
    for path, series in zip(dataset.files, dataset.series, strict=True):
        np.savetxt(path, series[:16])
    with pytest.raises(InputError, match=r"data\.layout=series"):
        load()
    assert load(layout="series").subjects["volumes"][0] == 16


def test_a_truncated_matrix_is_not_read_as_a_series(dataset, load):
    np.savetxt(dataset.files[0], np.corrcoef(dataset.series[0].T)[:10])
    with pytest.raises(InputError, match="10 rows of 16 values"):
        load()


def test_a_region_table_joins_by_order_or_by_name(dataset, load, tmp_path):
    atlas = tmp_path / "regions.csv"
    pd.DataFrame({"name": NAMES[::-1], "x": range(16), "y": 0, "z": 0}).to_csv(atlas, index=False)
    assert load(atlas=str(atlas)).regions.names == tuple(NAMES[::-1])
    for path, scan in zip(dataset.files, dataset.series, strict=True):
        pd.DataFrame(scan, columns=NAMES).to_csv(path, index=False)
    regions = load(atlas=str(atlas)).regions
    assert (regions.names, regions.centres[0, 0]) == (tuple(NAMES), 15)
