"""``data.query`` and the thresholds, on the cohorts that are not one table."""

import pytest

from neuromtl.data.sources.abide_adhd200 import AbideAdhd200
from neuromtl.data.sources.adhd200 import Adhd200
from neuromtl.errors import InputError
from tests.cohorts import write_abide, write_athena
from tests.studies import create_small_cohort


def test_the_simulated_cohort_takes_a_query_and_thresholds():
    all_subjects = create_small_cohort().subjects
    cohort = create_small_cohort(query="site != site2 and sex == Male and age < 25", max_motion=0.12)
    expected = all_subjects.query("site != 'site2' and sex == 1 and age < 25 and motion <= 0.12")
    assert cohort.subjects["subject"].tolist() == expected["subject"].tolist()
    assert set(cohort.inclusion_table["reason"]) == {
        "used",
        "not selected by data.query",
        "motion above data.max_motion",
    }
    assert [task.name for task in create_small_cohort(query="study == adhd").tasks] == ["adhd"]
    assert len(create_small_cohort(min_minutes=2, repetition_time=2)) == 120
    with pytest.raises(InputError, match=r"data\.min_minutes needs"):
        create_small_cohort(min_minutes=2)
    with pytest.raises(InputError, match=r"No subject is left: volumes below data\.min_volumes"):
        create_small_cohort(min_volumes=61)


def test_joined_cohorts_take_one_query_and_refuse_a_threshold_that_one_cannot_apply(locations):
    write_abide(locations.data_root)
    write_athena(locations.data_root)
    all_subjects = AbideAdhd200().load(locations).subjects
    cohort = AbideAdhd200(query="site != Peking and age < 25", min_volumes=60).load(locations)
    assert (
        cohort.subjects["subject"].tolist() == all_subjects.query("site != 'Peking' and age < 25")["subject"].tolist()
    )
    with pytest.raises(InputError, match=r"data\.max_motion needs .* in adhd200\. Remove"):
        AbideAdhd200(max_motion=0.2).load(locations)
    with pytest.raises(InputError, match=r"volumes below data\.min_volumes"):
        Adhd200(min_volumes=61).load(locations)
