import numpy as np
import pytest

from neuromtl.data.sources.abide import Abide
from neuromtl.data.sources.abide_adhd200 import AbideAdhd200
from neuromtl.data.sources.adhd200 import Adhd200
from neuromtl.errors import InputError
from neuromtl.tasks import Task
from tests.cohorts import SMALL_SOURCE, edit_table, write_abide, write_adhd200_matrices


@pytest.fixture
def datasets(locations):
    return write_abide(locations.data_root), write_adhd200_matrices(locations.data_root)


@pytest.mark.parametrize("source", [Abide(), Adhd200(), AbideAdhd200(), SMALL_SOURCE], ids=lambda source: source.name)
def test_age_by_sex(source, datasets, locations):
    cohort = source.model_copy(update={"target": "age", "split_by": "sex"}).load(locations)
    assert cohort.tasks == (Task("Female", "continuous"), Task("Male", "continuous"))
    age, sex = cohort.subjects["age"], cohort.subjects["sex"]
    np.testing.assert_array_equal(cohort.targets.T, [age.where(sex == 0), age.where(sex == 1)])


def test_inclusion_depends_on_the_selected_tasks(datasets, locations):
    edit_table(datasets[1].table, 0, {"DX": "pending"})
    edit_table(datasets[1].table, 1, {"Gender": ""})
    edit_table(datasets[1].table, 2, {"Age": "-999"})
    inclusion_table = Adhd200(target="age", split_by="sex").load(locations).inclusion_table
    assert inclusion_table["reason"][:3].tolist() == ["used", "no known sex", "no known target"]


def test_split_diagnoses_remain_separate_tasks(datasets, locations):
    names = [task.name for task in AbideAdhd200(split_by="sex").load(locations).tasks]
    assert names == ["asd_Female", "asd_Male", "adhd_Female", "adhd_Male"]


def test_several_values_can_mean_a_case(datasets, locations):
    cohort = Adhd200(target="DX", positive=[1, 2, 3]).load(locations)
    np.testing.assert_array_equal(cohort.targets[:, 0], datasets[1].cases)


def test_a_target_with_two_numeric_values_requires_positive(datasets, locations):
    with pytest.raises(InputError, match=r"DX_GROUP holds the classes 1, 2.*data\.positive"):
        Abide(target="DX_GROUP").load(locations)


def test_positive_needs_a_target():
    with pytest.raises(InputError, match=r"data\.positive needs data\.target"):
        Abide.parse({"positive": 1})
