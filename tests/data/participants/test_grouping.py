"""Site, family and person columns, and visit IDs, inferred without a config key."""

import numpy as np
import pandas as pd
import pytest

from neuromtl.data.cohort import Cohort
from neuromtl.errors import InputError

ROW_COUNT = 60
INDEX = np.arange(ROW_COUNT)


def create_cohort(columns, **keys):
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"participant_id": INDEX + 5000, "y": rng.normal(size=ROW_COUNT), **columns})
    return Cohort.from_arrays(rng.normal(size=(ROW_COUNT, 4)), table, **{"target": "y", **keys})


def count_groups(columns, **keys):
    return create_cohort(columns, **keys).subjects["group"].nunique()


def create_ids(suffixes):
    return [f"S{index // len(suffixes):03d}{suffixes[index % len(suffixes)]}" for index in INDEX]


@pytest.mark.parametrize(
    "name", ["site", "SITE_ID", "site_id_l", "study_site", "54-2.0", "Centre", "scanner", "clinical_site"]
)
def test_site_column_is_inferred_and_reported(name):
    cohort = create_cohort({name: INDEX % 3})
    assert cohort.subjects["site"].tolist() == list("012" * 20)
    assert cohort.metadata_columns["site"] == name
    pd.testing.assert_frame_equal(cohort.subjects, create_cohort({name: INDEX % 3}, site=name).subjects)
    assert any(f"data.site is inferred from the column name {name}" in note for note in cohort.notes)
    assert create_cohort({name: INDEX % 3}, site="none").subjects["site"].nunique() == 1


def test_equivalent_site_columns_are_merged():
    names = np.array(list("ABC"))[INDEX % 3]
    assert create_cohort({"site_id": INDEX % 3, "site_name": names}).subjects["site"].nunique() == 3
    partial_columns = {"site": np.where(INDEX < 30, names, ""), "centre": np.where(INDEX < 30, "", "D")}
    assert create_cohort(partial_columns).subjects["site"].nunique() == 4


def test_predicted_site_is_not_inferred_as_site():
    assert create_cohort({"site": list("ABC" * 20)}, target="site").subjects["site"].nunique() == 1


@pytest.mark.parametrize(
    ("columns", "keys", "group_count"),
    [
        ({"family_id": INDEX // 3}, {}, 20),
        ({"rel_family_id": INDEX // 3}, {"group": "none"}, 60),
        ({"Family_ID": INDEX // 4, "Mother_ID": 1 + INDEX // 2}, {}, 15),
        ({"Mother_ID": 1 + INDEX // 2, "Father_ID": np.where(INDEX < 4, 7, 0)}, {}, 29),
        ({"participant_id": INDEX // 3, "scan_id": INDEX + 100}, {"id": "scan_id"}, 20),
        ({"RID": INDEX // 2, "PTID": [f"002_S_{index // 2}" for index in INDEX]}, {}, 30),
        ({"RID": INDEX // 2}, {"person": "none"}, 60),
        ({"code": INDEX // 2}, {"person": "code"}, 30),
        ({"src_subject_id": INDEX // 2, "clan": np.where(INDEX % 2, "", INDEX // 4)}, {"group": "clan"}, 15),
        ({"code": INDEX // 2, "family_id": INDEX // 4}, {"group": "code"}, 15),
        ({"group": INDEX % 2, "family_history": INDEX % 2, "patient": INDEX % 2}, {}, 60),
    ],
)
def test_relatives_and_visits_share_a_group(columns, keys, group_count):
    assert count_groups(columns, **keys) == group_count


@pytest.mark.parametrize(
    "suffixes",
    ["_m06 _m12 _m18", "_bl _m06 _m120", "_V01 _V02 _V10", "_MR_d0000 _MR_d0129 _MR_d0757", "_6mo _12mo _year2"],
)
def test_time_point_suffixes_are_visits(suffixes):
    assert count_groups({"participant_id": create_ids(suffixes.split())}) == 20


@pytest.mark.parametrize("suffixes", ["_m00 _m06", "_V1 _V2"])
def test_visits_of_guids_that_end_in_letters_share_a_group(suffixes):
    rng = np.random.default_rng(0)
    guids = ["NDAR_INV" + "".join(rng.choice(list("ABCDEFGHJKLMN12"), 8)) for _ in range(30)]
    assert count_groups({"participant_id": [guid + suffix for guid in guids for suffix in suffixes.split()]}) == 30


def test_ids_whose_prefix_is_the_site_are_not_merged_by_default():
    columns = {"participant_id": [f"C{index // 6}_M0{index % 6}" for index in INDEX], "site": INDEX // 6}
    with pytest.raises(InputError, match="coincide with the sites"):
        create_cohort(columns)
    assert count_groups(columns, person="none") == ROW_COUNT


def test_a_declared_group_that_is_the_person_column_counts_people():
    cohort = create_cohort({"scan": INDEX, "participant_id": INDEX // 2}, id="scan", group="participant_id")
    assert cohort.subjects["person"].nunique() == 30


@pytest.mark.parametrize(
    "ids",
    [
        [f"{('NYU', 'UM_1', 'UM_2')[index % 3]}_{50 + index:04d}" for index in INDEX],
        [f"{('ctrl', 'pat')[index % 2]}_{index // 2:02d}" for index in INDEX],
        [f"site{index % 3}_{index // 3:02d}" for index in INDEX],
        [f"site{index % 20}_{index:04d}" for index in INDEX],
        [f"{index % 20:03d}_S_{index:04d}" for index in INDEX],
        [f"NDAR_INV{index}V{index % 7}X" for index in INDEX],
    ],
)
def test_ordinary_ids_are_different_persons(ids):
    assert count_groups({"participant_id": ids}) == ROW_COUNT


@pytest.mark.parametrize(
    "ids",
    [
        create_ids(["_01", "_02", "_03"]),
        create_ids(["_drug", "_placebo", "_washout"]),
        create_ids([f"_m{index:02d}" for index in range(20)]),
    ],
)
def test_ambiguous_ids_need_the_person_key(ids):
    with pytest.raises(InputError, match=r"data\.person=id_prefix"):
        create_cohort({"participant_id": ids})
    prefixes = [text[:4] for text in ids]
    assert count_groups({"participant_id": ids}, person="id_prefix") == len(set(prefixes))
    assert count_groups({"participant_id": ids, "code": prefixes}, group="code") == len(set(prefixes))
    assert count_groups({"participant_id": ids}, person="none") == ROW_COUNT


@pytest.mark.parametrize(
    ("columns", "key"),
    [
        ({"site": INDEX % 3, "centre": INDEX % 4}, "site"),
        ({"center": INDEX / 7}, "site"),
        ({"family": INDEX % 2}, "group"),
        ({"family_id": INDEX // 2, "household": INDEX // 3}, "group"),
        ({"subject": INDEX // 3, "site": INDEX % 3}, "person"),
        ({"subject": INDEX // 3, "RID": INDEX // 2}, "person"),
    ],
)
def test_ambiguous_columns_name_the_key(columns, key):
    with pytest.raises(InputError, match=rf"Set data\.{key} .* data\.{key}=none"):
        create_cohort(columns)
    for value in ("none", next(iter(columns))):
        assert len(create_cohort(columns, **{key: value})) == ROW_COUNT


def test_new_table_inherits_the_training_keys(source, locations):
    trained = source(target="Age", site="none", person="id_prefix", kind="continuous").describe()
    new = source().inherit_training_keys(trained)
    assert (new.site, new.person, new.kind) == ("none", "id_prefix", "continuous")
    older_config = {
        key: value for key, value in source(target="Age").describe().items() if key not in ("person", "kind")
    }
    assert (
        source().inherit_training_keys(older_config).load(locations, predicting=True).metadata_columns["site"]
        == "Scan site"
    )
