"""Irregular covariate cells, joined tables, session rows, file columns and the table of each row."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from neuromtl.data.cohort import Locations
from neuromtl.data.participants.table_keys import TableKeys
from neuromtl.data.participants.tables import Table
from neuromtl.data.sources.pnc import Pnc
from neuromtl.data.sources.table import TableCohort
from neuromtl.errors import InputError
from neuromtl.study.folds import Holdout
from neuromtl.study.outputs.path_removal import remove_data_paths
from tests.cohorts import compute_edges

IDS = [f"sub-{number:02d}" for number in range(1, 7)]
SCORES = [0.5, 1.25, 2.5, 3.75, 4.5, 5.25]
SERIES = np.random.default_rng(0).standard_normal((80, 40, 12)).round(5)
EDGES = np.array([compute_edges(series) for series in SERIES])


@pytest.fixture(autouse=True)
def change_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_table(path="participants.tsv", **columns):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    pd.DataFrame(columns).to_csv(path, sep="\t", index=False)


def write_scans(paths):
    for path, series in zip(paths, SERIES, strict=False):
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        pd.DataFrame(series).add_prefix("LH_Vis_").to_csv(path, sep="\t", index=False)


def create_source(**keys):
    return TableCohort.parse({"table": "participants.tsv", "files": "scans/**/*.tsv", "target": "score"} | keys)


def load_cohort(**keys):
    return create_source(**keys).load(Locations("data", "cache"))


def read_participants(column, cells, **keys):
    frame = pd.DataFrame({"id": range(len(cells)), column: cells})
    return TableKeys(**keys).read_participants([Table.from_frame(frame)])[0]


def assert_scans(cohort, indices):
    np.testing.assert_allclose(cohort.edges, EDGES[list(indices)], atol=1e-5)


@pytest.mark.parametrize("keys", [{}, {"age": "age"}])
def test_age_text_is_converted(keys):
    expected = {"89+": 89, ">89": 89, "26-30": 28, "36+": 36, "25Y": 25, "025Y": 25, "8 months": 8 / 12}
    expected |= {"10y 6m": 10.5, "90 or older": 90, "31": 31}
    participants = read_participants("age", list(expected), **keys)
    np.testing.assert_allclose(participants.metadata["age"], list(expected.values()))
    assert any("26-30" in note and "midpoint" in note for note in participants.notes)


@pytest.mark.parametrize(("column", "metadata_key"), [("age", "age"), ("mean_fd", "motion")])
@pytest.mark.parametrize("cell", ["see notes", "inf", "2020-01"])
def test_unreadable_cell_affects_one_row(column, metadata_key, cell):
    participants = read_participants(column, ["1", cell, "2", "3"])
    np.testing.assert_array_equal(participants.metadata[metadata_key], [1, np.nan, 2, 3])
    assert any(repr(cell) in note and "row 2" in note for note in participants.notes)
    assert metadata_key not in read_participants(column, ["1", cell, cell]).metadata
    with pytest.raises(InputError, match="not a number"):
        read_participants(column, ["1", cell, "2", "3"], **{metadata_key: column})


@pytest.mark.parametrize(
    ("column", "keys"), [("interview_age", {}), ("Age (months)", {}), ("scan_age_mo", {"age": "scan_age_mo"})]
)
def test_months_are_converted_to_years(column, keys):
    participants = read_participants(column, ["108", "126", "132", "12 years"], **keys)
    np.testing.assert_allclose(participants.metadata["age"], [9, 10.5, 11, 12])


@pytest.mark.parametrize("cell", ["U", "prefer not to say", "declined", "3"])
@pytest.mark.parametrize(("codes", "keys"), [("MF", {}), ("MF", {"male": "M"}), ("12", {"male": "1"})])
def test_sex_outlier_affects_one_row(cell, codes, keys):
    participants = read_participants("sex", [cell, *codes * 10], **keys)
    np.testing.assert_array_equal(participants.metadata["sex"], [np.nan, *[1, 0] * 10])
    assert any(repr(cell) in note for note in participants.notes)


def test_second_sex_code_is_not_an_outlier():
    assert all(read_participants("sex", [*"M" * 20, "W"]).metadata["sex_code"])


def test_age_target_is_never_approximated():
    participants = read_participants("age", ["89+", "61", "72", "83"])
    for source in (create_source(target="age"), Pnc(split_by=None)):
        with pytest.raises(InputError, match=r"'89\+', which is not a number"):
            source.create_tasks(participants)


def test_join_adds_columns_by_id():
    write_scans(f"scans/{subject}.tsv" for subject in IDS)
    write_table(participant_id=IDS, age=["", 11, 12, 13, 14, 15])
    write_table("scans/wisc.tsv", subject=[9, 5, 4, 3, 2, 1], score=SCORES[::-1], Age=[1, 14.0, 13, 12, "", 10])
    cohort = load_cohort(join="scans/wisc.tsv")
    assert cohort.targets[:, 0].tolist() == SCORES[:5]
    assert cohort.subjects["age"].tolist() == [10, 11, 12, 13, 14]
    assert cohort.inclusion_table["subject"].tolist() == IDS
    assert any("1 match no row" in note for note in cohort.notes)
    assert "wisc" not in str(remove_data_paths(cohort.origin))
    assert create_source().inherit_training_keys(cohort.origin).join is None
    assert create_source(target=None, join="scans/wisc.tsv").inherit_training_keys(cohort.origin).target == "score"
    for one_cohort in (False, True):
        with pytest.raises(InputError, match=r"data\.join=\[scans/wisc.tsv\]"):
            load_cohort(table=["participants.tsv", "scans/wisc.tsv"], one_cohort=one_cohort)


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"participant_id": IDS[:1], "score": [7]}, r"score is '0.5' at participants.tsv, line 2, but '7'"),
        ({"participant_id": ["sub-01", "1"], "iq": [90, 95]}, "same participant_id"),
        ({"participant_id": ["x"], "iq": [90]}, "No row of other.tsv"),
        ({"code": IDS[:1], "iq": [90]}, "no ID column"),
    ],
)
def test_invalid_join_is_refused(columns, message):
    write_table(participant_id=IDS, score=SCORES)
    write_table("other.tsv", **columns)
    with pytest.raises(InputError, match=message):
        load_cohort(join=["other.tsv"])


def test_join_matches_sessions():
    write_scans(f"scans/{subject}_ses-{session}.tsv" for subject in IDS[:3] for session in (1, 2))
    write_table(participant_id=IDS[:3], sex=list("MFM"))
    for index, subject in enumerate(IDS[:3]):
        write_table(f"{subject}/{subject}_sessions.tsv", session_id=["ses-2", "ses-1"], age=[21 + index, 20])
    write_table("phenotype/a.tsv", participant_id=IDS[:3] * 2, session=[1, 1, 1, 2, 2, 2], score=SCORES)
    cohort = load_cohort(join=["phenotype/*.tsv", "sub-*/*_sessions.tsv"])
    assert_scans(cohort, range(6))
    assert cohort.targets[:, 0].tolist() == [SCORES[index] for index in (0, 3, 1, 4, 2, 5)]
    assert cohort.subjects["age"].tolist() == [20, 21, 20, 22, 20, 23]
    assert cohort.subjects["sex"].tolist() == [1, 1, 0, 0, 1, 1]


XCPD = "scans/{0}/ses-{1}/func/{0}_ses-{1}_task-rest_space-fsLR_seg-Toy_stat-mean_timeseries.tsv"


@pytest.mark.parametrize(
    ("template", "labels", "cells", "keys"),
    [
        ("scans/{}_ses-{}.tsv", ("1", "2"), ("ses-1", "ses-2"), {}),
        ("scans/{}_visit{}.tsv", ("1", "2"), ("01", "2.0"), {}),
        ("scans/{0}/ses-{1}/func/{0}_ses-{1}_task-rest.tsv", ("01", "02"), ("1", "2"), {"person": "none"}),
        ("scans/{1}/{0}.tsv", ("post", "pre"), ("Post", "Pre"), {}),
        (XCPD, ("post", "pre"), ("post", "pre"), {"files": "scans"}),
    ],
)
def test_each_row_takes_its_session(template, labels, cells, keys):
    paths = [template.format(subject, label) for subject in IDS[:3] for label in labels]
    write_scans(paths)
    Path(paths[2]).unlink()
    write_table(participant_id=np.repeat(IDS[:3], 2), session_id=cells * 3, score=SCORES)
    cohort = load_cohort(**keys)
    assert_scans(cohort, [0, 1, 3, 4, 5])
    assert cohort.targets[:, 0].tolist() == SCORES[:2] + SCORES[3:]
    assert cohort.subjects["group"].factorize()[0].tolist() == [0, 0, 1, 2, 2]
    assert cohort.inclusion_table["reason"][2] == "no scan file"
    assert_scans(load_cohort(query="score > 1", **keys), [1, 3, 4, 5])
    assert_scans(load_cohort(query="score in [0.5, 2.5, 5.25]", **keys), [0, 5])


def test_many_sessions_of_one_person_share_a_group():
    rows = [(subject, session) for subject in IDS[:2] for session in range(1, 41)]
    frame = pd.DataFrame(rows, columns=["participant_id", "session"])
    participants, _ = TableKeys().read_participants([Table.from_frame(frame)])
    assert pd.factorize(np.array(participants.metadata["group"]))[0].tolist() == [0] * 40 + [1] * 40


def test_session_column_applies_to_unique_ids():
    write_scans(f"scans/{subject}_ses-{session}.tsv" for subject in IDS[:4] for session in (1, 2))
    write_table(participant_id=IDS[:4], session=[2, 1, 3, ""], score=SCORES[:4])
    assert_scans(load_cohort(), [1, 2, 6])
    assert_scans(load_cohort(session=1), [0, 2, 4, 6])
    write_table(participant_id=IDS[:4], session=["am", "pm"] * 2, score=SCORES[:4])
    assert_scans(load_cohort(), [0, 2, 4, 6])


@pytest.mark.parametrize(
    ("cells", "message"),
    [([0, 1], "sessions 0, 1, and"), (["a", "b"], r"data\.file_column"), (["1", "ses-01"], "also the ID")],
)
def test_unmatched_sessions_are_refused(cells, message):
    write_scans(f"scans/{subject}_ses-{session}.tsv" for subject in IDS[:3] for session in (1, 2))
    write_table(participant_id=np.repeat(IDS[:3], 2), visit=cells * 3, score=SCORES)
    with pytest.raises(InputError, match=message):
        load_cohort()


@pytest.mark.parametrize("prefix", ["", "scans/", "./study/scans/", "{}/study/scans/", "scans\\"])
def test_file_column_assigns_files(prefix, tmp_path):
    names = [f"north{number}_{7 - number}.tsv" for number in range(1, 7)]
    write_scans(f"study/scans/{name}" for name in names)
    cells = [prefix.format(tmp_path) + name for name in [*names[:0:-1], "absent.tsv"]]
    write_table("study/table.tsv", id=range(1, 7), score=SCORES, scan=cells)
    keys = {"table": "study/table.tsv", "files": "study/scans/*"}
    with pytest.raises(InputError, match=r"several rows.*data\.file_column=scan"):
        load_cohort(**keys)
    cohort = load_cohort(file_column="scan", **keys)
    assert_scans(cohort, [5, 4, 3, 2, 1])
    assert cohort.inclusion_table["reason"][5:].tolist() == ["no scan file", "file without a row in the table"]
    assert any("absent.tsv" in note for note in cohort.notes)


def test_file_column_lists_runs_and_refuses_ambiguity():
    write_scans(["scans/a/1.tsv", "scans/a/2.tsv", "scans/a/3.tsv", "scans/a/4.tsv", "scans/b/1.tsv"])
    write_table(id=list("xyz"), score=SCORES[:3], scan=["a/1.tsv; 2.tsv", "3.tsv", "4.tsv"])
    assert load_cohort(file_column="scan").subjects["volumes"].tolist() == [80, 40, 40]
    for cell, message in [("1.tsv", "names both"), ("3.tsv", "both name")]:
        write_table(id=list("xyz"), score=SCORES[:3], scan=[cell, "3.tsv", "4.tsv"])
        with pytest.raises(InputError, match=message):
            load_cohort(file_column="scan")
    with pytest.raises(InputError, match="No value of"):
        load_cohort(file_column="score")


def test_one_table_is_the_locked_test_set():
    write_scans([*(f"a/{subject}.tsv" for subject in IDS[:4]), *(f"b/{subject}.tsv" for subject in IDS[3:])])
    write_table("wave1.tsv", participant_id=IDS[:4], score=SCORES[:4])
    write_table("wave2.tsv", participant_id=IDS[3:], score=SCORES[3:])
    cohort = load_cohort(table=["wave1.tsv", "wave2.tsv"], files=["a/*", "b/*"], one_cohort=True)
    (split,) = Holdout(column="table", test="wave2").create_scored_splits(cohort, 0)
    assert np.flatnonzero(split.train).tolist() == [0, 1, 2]
    assert np.flatnonzero(split.test).tolist() == [4, 5, 6]


def test_tables_with_session_columns_may_share_a_pattern():
    write_scans(f"scans/{subject}_ses-{session}.tsv" for session in (1, 2) for subject in IDS)
    keys = {"table": ["wave1.tsv", "wave2.tsv"], "files": ["scans/*", "scans/*"], "one_cohort": True}
    for session in (1, 2):
        write_table(f"wave{session}.tsv", participant_id=IDS, score=SCORES, session=session)
    np.testing.assert_allclose(load_cohort(**keys).edges, EDGES[:12], atol=1e-5)
    for session in (1, 2):
        write_table(f"wave{session}.tsv", participant_id=IDS, score=SCORES)
    with pytest.raises(InputError, match="matches both wave1:sub-01 and wave2:sub-01"):
        load_cohort(**keys)


def test_a_label_that_holds_the_id_may_differ_between_session_rows():
    write_scans(f"scans/subject-{subject[4:]}_ses-{session}.tsv" for subject in IDS for session in (1, 2))
    write_table(participant_id=np.repeat(IDS, 2), session=[1, 2] * 6, score=SCORES * 2)
    np.testing.assert_allclose(load_cohort().edges, EDGES[:12], atol=1e-5)
