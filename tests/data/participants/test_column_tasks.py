"""``data.targets`` and ``data.auxiliary``: tasks from column names and patterns."""

import numpy as np
import pandas as pd
import pytest

from neuromtl.data.cohort import Cohort
from neuromtl.data.sources.abide import Abide
from neuromtl.data.sources.abide_adhd200 import AbideAdhd200
from neuromtl.errors import InputError
from tests.cohorts import write_abide, write_adhd200_matrices

INDEX = np.arange(36)
TABLE = pd.DataFrame(
    {
        "subject": [f"s{index:02}" for index in INDEX],
        "scan_id": 7 * INDEX,
        "site": np.array(["A", "B", "C"])[INDEX % 3],
        "sex": np.array(["F", "M"])[INDEX // 18],
        "SRS_total": np.select([INDEX == 0, INDEX == 1], [-9999, -999], 1.5 * INDEX),
        "srs_raw": np.sin(INDEX),
        "case": INDEX % 2,
        "hand": np.array(["left", "right", "both"])[INDEX // 12],
        "comment": [f"text {index}" for index in INDEX],
        "version": 1,
        "rare": np.where(INDEX < 5, INDEX / 7, np.nan),
    }
)


def create_cohort(**keys):
    edges = np.random.default_rng(0).normal(0, 0.1, (len(TABLE), 28))
    return Cohort.from_arrays(dict(zip(TABLE["subject"], edges, strict=True)), TABLE, **keys)


def list_tasks(cohort):
    return list(dict.fromkeys((task.name, task.kind, task.auxiliary) for task in cohort.tasks))


def test_pattern_infers_kinds_and_skips_other_columns_with_one_note():
    cohort = create_cohort(targets="*", auxiliary="srs_raw")
    assert list_tasks(cohort) == [
        ("SRS_total", "continuous", False),
        ("case", "binary", False),
        ("hand", "multiclass", False),
        ("srs_raw", "continuous", True),
    ]
    np.testing.assert_array_equal(cohort.targets[:, 0], np.where(INDEX < 2, np.nan, 1.5 * INDEX))
    (note,) = (note for note in cohort.notes if "skipped" in note)
    for part in ("scan_id, subject (IDs)", "site (a site", "sex (two", "comment (text)", "version (con", "rare (under"):
        assert part in note


def test_keys_add_to_target_and_only_scored_tasks_are_split():
    cohort = create_cohort(target="case", targets=["srs_raw"], auxiliary=["SRS_*", "ca*"], split_by="sex")
    assert [task.name for task in cohort.tasks] == ["F", "M", "srs_raw_F", "srs_raw_M", "SRS_total"]


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        *((column, "cannot be a task") for column in ("subject", "site", "sex", "comment", "version")),
        ("ADOS_*", "matches no column"),
        ("absent", "matches no column"),
        ("case", "both a scored and an auxiliary"),
    ],
)
def test_invalid_entry_is_an_error(entry, message):
    with pytest.raises(InputError, match=message):
        create_cohort(target="case", auxiliary=[entry])


def test_matched_task_with_too_few_scans_is_dropped():
    edges = np.random.default_rng(0).normal(0, 0.1, (15, 28))
    cohort = Cohort.from_arrays(dict(zip(TABLE["subject"], edges, strict=False)), TABLE, targets=["srs_r*", "cas*"])
    assert list_tasks(cohort) == [("srs_raw", "continuous", False)]
    assert "usable scan: case." in cohort.notes[-1]


def test_keys_add_to_a_default_task(locations):
    write_abide(locations.data_root)
    age = ("age", "continuous", False)
    assert list_tasks(Abide(targets=["age", "AGE_*"]).load(locations)) == [("asd", "binary", False), age]
    source = Abide(targets="age", auxiliary="asd")
    assert list_tasks(source.load(locations)) == [age, ("asd", "binary", True)]
    assert list_tasks(source.load(locations, predicting=True)) == [age]


def test_pattern_may_match_one_of_two_tables(locations):
    write_abide(locations.data_root)
    write_adhd200_matrices(locations.data_root)
    cohort = AbideAdhd200(auxiliary="func_*").load(locations)
    assert {task.name: task.auxiliary for task in cohort.tasks} == {"asd": False, "adhd": False, "func_mean_fd": True}
    with pytest.raises(InputError, match="matches no column of either table"):
        AbideAdhd200(auxiliary="SRS_*").load(locations)
