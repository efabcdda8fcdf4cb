import shutil
from dataclasses import replace
from itertools import combinations

import numpy as np
import pytest

from neuromtl.data.assembly.alignment import join_cohorts
from neuromtl.data.checks import fingerprints
from neuromtl.data.checks.duplicates import find_duplicates
from neuromtl.data.participants.person_ids import infer_persons
from neuromtl.data.simulated import Simulated
from neuromtl.data.sources.abide import Abide
from neuromtl.data.sources.table import TableCohort
from tests.cohorts import write_abide
from tests.people import People


@pytest.fixture(scope="module")
def edges():
    return Simulated(subjects=200, dead_fraction=0.2).load().edges


def add_processing_noise(edges):
    return edges + np.random.default_rng(0).normal(0.05, 0.025, edges.shape).astype(np.float32)


def test_identical_and_near_identical_scans_are_found(edges):
    pairs = find_duplicates(np.vstack([edges, edges[4], add_processing_noise(edges[7])]))
    assert get_row_pairs(pairs) == [[4, 200], [7, 201]]


@pytest.mark.parametrize("subjects", [4, 20, 300])
@pytest.mark.parametrize("regions", [8, 15, 24])
@pytest.mark.parametrize("site_effect", [0.2, 2])
def test_different_people_are_never_paired(subjects, regions, site_effect):
    cohort = Simulated(subjects=subjects, regions=regions, site_effect=site_effect).load()
    assert cohort.subjects["group"].is_unique
    assert find_duplicates(np.vstack([cohort.edges, cohort.edges[1]]))[:, :2].tolist() == [[1, subjects]]


def test_copies_share_a_group_and_are_named(locations):
    dataset = write_abide(locations.data_root)
    for row in (1, 6):
        shutil.copy(dataset.files[0], dataset.files[row])
    cohort = Abide().load(locations)
    assert np.flatnonzero(cohort.subjects["group"] == "50001").tolist() == [0, 1, 6]
    assert cohort.inclusion_table["duplicate_of"][:3].tolist() == ["50002; 50007", "50001; 50007", ""]
    assert "50001 and 50002 have identical scans but different targets" in " ".join(cohort.notes)


def get_row_pairs(pairs):
    return pairs[:, :2].astype(int).tolist()


@pytest.mark.parametrize("screened", [False, True])
def test_four_visits_of_one_person_are_found_among_unrelated_subjects(monkeypatch, screened):
    if screened:
        monkeypatch.setattr(fingerprints, "SCREENING_THRESHOLD", 10)
        monkeypatch.setattr(fingerprints, "SCREENING_SKETCH_SIZE", 500)
    people = People(100, individuality=0.07)
    visits = [people.create_cohort([7], visit=visit).edges for visit in (1, 2, 3)]
    pairs = find_duplicates(np.vstack([people.create_cohort(range(100)).edges, *visits]))
    assert get_row_pairs(pairs) == list(map(list, combinations([7, 100, 101, 102], 2)))


def test_two_pipelines_in_one_table_give_no_missed_or_false_duplicates():
    people = People(120, individuality=0.07)
    parts = people.create_cohort(range(60)), people.create_cohort(range(57, 120), visit=1, regress_global=True)
    assert get_row_pairs(find_duplicates(np.vstack([part.edges for part in parts]))) == [[57, 60], [58, 61], [59, 62]]


def test_a_person_in_two_joined_cohorts_is_found_across_their_atlases():
    people = People(100)
    other = people.create_cohort(range(55, 100), "b", np.arange(49, 2, -1), visit=1, regress_global=True)
    other = other.replace_input(regions=replace(other.regions, centres=other.regions.centres + 3))
    joined = join_cohorts([people.create_cohort(range(60), "a"), other])
    duplicate_groups = joined.subjects[joined.subjects["group"].duplicated(keep=False)].groupby("group")["subject"]
    assert duplicate_groups.agg(list).tolist() == [[f"a{n:03d}", f"b{n:03d}"] for n in range(55, 60)]


@pytest.mark.parametrize(
    ("ids", "people"),
    [
        ("sub-01_ses-1 sub-01_ses-pre sub-02_ses-1 sub-10", "0023"),
        ("S01_visit1 S01_visit2 S02_visit1 S02run2", "0022"),
        ("7_baseline 007_followup 8_pre 8_post", "0022"),
        ("112 112-2 113a 113b", "0022"),
        ("1-01 1-02 2-01 2-02", "0123"),
        ("visit1 visit2 visit3 visit4", "0123"),
        ("nyu_test1 nyu_test2 nyu_test3 nyu_test4 nyu_test5", "01234"),
    ],
)
def test_persons_are_inferred_from_ids(ids, people):
    person_ids = infer_persons(ids.split())[0]
    assert "".join(str(person_ids.index(person)) for person in person_ids) == people


def test_visits_stay_in_one_fold_together_with_their_declared_family(tmp_path, locations):
    ids = [f"sub-{n:02d}_ses-{visit}" for n in range(12) for visit in (1, 2)]
    keys = People(24, 12).write_files(tmp_path, range(24), ids, family=["f", "", "", "f", *[""] * 20])
    groups = TableCohort.parse({**keys, "group": "family"}).load(locations).subjects["group"]
    assert groups.factorize()[0].tolist() == [0, 0, *np.arange(22) // 2]


@pytest.mark.parametrize("same_people", [True, False])
def test_equal_ids_in_two_tables_are_one_person_only_if_their_scans_are_similar(tmp_path, locations, same_people):
    people, ids = People(60, 20, 0.08), [str(n) for n in range(30)]
    people.write_files(tmp_path / "a", range(30), ids)
    people.write_files(tmp_path / "b", range(30, 60), ids)
    for n in range(30) if same_people else ():
        np.savetxt(tmp_path / f"b/scans/{n}.tsv", people.simulate_scan(n, visit=1))
    keys = {
        key: [f"{tmp_path}/{part}/{relative_path}" for part in "ab"]
        for key, relative_path in (("table", "table.csv"), ("files", "scans/*"))
    }
    cohort = TableCohort.parse({**keys, "target": "score"}).load(locations)
    assert cohort.subjects["group"].nunique() == (30 if same_people else 60)
    merged = TableCohort.parse({**keys, "target": "score", "one_cohort": True}).load(locations).subjects
    assert (merged["group"].nunique(), merged["cohort"].nunique(), merged["site"].nunique()) == (30, 1, 1)
