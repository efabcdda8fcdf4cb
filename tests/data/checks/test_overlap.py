from dataclasses import replace

import numpy as np

from neuromtl.data.checks.overlap import TrainingScans
from neuromtl.study.outputs.storage import load_state, save_state
from tests.people import People
from tests.studies import create_small_cohort

TRAINING, UNRELATED = (create_small_cohort(regions=20, dead_fraction=0, seed=seed) for seed in (0, 1))


def assign_columns(cohort, **columns):
    return replace(cohort, subjects=cohort.subjects.assign(**columns))


def find_overlap(cohort, training_scans):
    return training_scans.find_overlap(cohort.edges, cohort)


def test_a_second_visit_is_recognised_by_its_id_and_another_person_with_that_id_is_not():
    ids = TRAINING.subjects["subject"]
    training_scans = TrainingScans.from_cohort(assign_columns(TRAINING, person=ids))
    second_visit = TRAINING.replace_input(edges=0.2 * TRAINING.edges + 0.8 * UNRELATED.edges[::-1])
    assert not find_overlap(assign_columns(second_visit, subject="x" + ids), training_scans).any()
    assert find_overlap(assign_columns(second_visit, subject=ids + "_ses-2", person=ids), training_scans).all()
    # Shuffled, because the simulator gives the same site and diagnosis to the same row.
    unrelated = UNRELATED.take(np.random.default_rng(0).permutation(120))
    assert find_overlap(assign_columns(unrelated, subject=ids), training_scans).sum() <= 2


def test_a_relative_is_recognised_by_the_declared_group_alone():
    training_scans = TrainingScans.from_cohort(assign_columns(TRAINING, family=[str(n) for n in range(120)]))
    new = assign_columns(UNRELATED, family=[str(n) for n in range(110, 230)])
    assert np.flatnonzero(find_overlap(new, training_scans)).tolist() == list(range(10))
    assert not find_overlap(UNRELATED, training_scans).any()


def test_people_are_recognised_through_another_pipeline_alone_or_in_a_batch(tmp_path):
    people = People(90)
    save_state(tmp_path / "scans", TrainingScans.from_cohort(people.create_cohort(range(60))).describe())
    training_scans = TrainingScans.restore(load_state(tmp_path / "scans"))
    new = people.create_cohort(range(40, 90), visit=1, regress_global=True, prefix="new")
    assert find_overlap(new, training_scans).tolist() == [True] * 20 + [False] * 30
    assert [find_overlap(new.take([row]), training_scans)[0] for row in (3, 44)] == [True, False]


def test_a_training_set_of_one_is_recognised_through_rounding():
    new = TRAINING.take([0, 1, 2]).replace_input(edges=np.nextafter(TRAINING.edges[:3], 1))
    assert find_overlap(new, TrainingScans.from_cohort(TRAINING.take([0]))).tolist() == [True, False, False]
