"""Several tasks and tables, groups, and cohorts that are loaded only for prediction."""

import numpy as np
import pandas as pd
import pytest
import yaml
from rich.console import Console

from neuromtl.cli.loading import CommonKeys
from neuromtl.data.modules import CohortDataModule
from neuromtl.data.sources.abide_adhd200 import AbideAdhd200
from neuromtl.errors import InputError
from tests.cohorts import SMALL_SOURCE, edit_table, write_abide, write_adhd200_matrices, write_table_cohort

TASKS = [
    {"name": "asd", "column": "dx", "cases": ["asd", "both"], "controls": "td"},
    {"name": "adhd", "column": "dx", "cases": ["adhd", "both"], "controls": "td"},
    {"column": "score", "filter": "dx != 'td'"},
]


def rewrite_table(path, transform):
    transform(pd.read_csv(path, sep="\t")).to_csv(path, sep="\t", index=False)


@pytest.fixture
def clinical_table(dataset):
    rewrite_table(
        dataset.table, lambda table: table.assign(dx=["td", "asd", "adhd", "both"] * 6, score=np.arange(24) + 0.5)
    )
    edit_table(dataset.table, 1, {"score": "-999"})


def test_two_diagnoses_share_controls_with_a_patients_score(clinical_table, source, locations):
    cohort, nan = source(tasks=TASKS).load(locations), np.nan
    assert [(task.name, task.kind, task.quantity) for task in cohort.tasks] == [
        ("asd", "binary", "dx"),
        ("adhd", "binary", "dx"),
        ("score", "continuous", "score"),
    ]
    np.testing.assert_array_equal(cohort.targets[:4], [[0, 0, nan], [1, nan, nan], [nan, 1, 2.5], [1, 1, 3.5]])
    assert cohort.take(np.array([1, 0])).eligible.tolist() == [[True, True, True], [True, True, False]]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({}, r"set data\.target"),
        ({"tasks": TASKS, "target": "Age"}, "either data.target or data.tasks"),
        ({"tasks": TASKS[:1] * 2}, "2 of data.tasks are called asd"),
        ({"tasks": [{"column": "dx", "kind": "binary"}]}, "Name the case values with cases in dx"),
        ({"tasks": [{"column": "dx", "cases": "asd", "controls": "hc"}]}, "controls=hc is not a value of dx"),
        ({"tasks": [{"column": "dx", "cases": "td", "controls": "TD"}]}, "both cases and controls"),
        ({"tasks": [{"column": "Age", "filter": "Age > 99"}]}, "column and filter of Age"),
    ],
)
def test_invalid_tasks_are_explained(clinical_table, source, locations, keys, message):
    with pytest.raises(InputError, match=message):
        source(**keys).load(locations)


def test_two_tables_with_the_same_ids_are_two_cohorts(dataset, source, locations, tmp_path):
    other = write_table_cohort(tmp_path / "other", SMALL_SOURCE.model_copy(update={"seed": 1}))
    rewrite_table(other.table, lambda table: table.rename(columns={"case": "ill", "Age": "AGE"}))
    keys = {"table": [str(dataset.table), str(other.table)], "tasks": [{"column": "case"}, {"column": "ill"}]}
    keys["site"] = "none"
    cohort = source(**keys, files=[str(part.files[0].with_name("*")) for part in (dataset, other)]).load(locations)
    assert cohort.subjects["subject"][[0, 24]].tolist() == ["own:sub-001", "other:sub-001"]
    assert cohort.subjects["site"].tolist() == ["own"] * 24 + ["other"] * 24
    assert cohort.subjects["age"].notna().all()
    assert cohort.subjects["group"].is_unique
    np.testing.assert_array_equal(cohort.targets[:, 1], [np.nan] * 24 + list(other.cases))
    with pytest.raises(InputError, match="one pattern for each"):
        source(**keys).load(locations)


def test_a_table_of_visits_keeps_each_person_in_one_group(dataset, source, locations):
    visits = [f"sub-{row // 2:02d}_ses-{row % 2 + 1}" for row in range(24)]
    rewrite_table(dataset.table, lambda table: table.assign(participant_id=visits, person=np.arange(24) // 2))
    for path, visit in zip(dataset.files, visits, strict=True):
        path.rename(path.with_name(f"{visit}_run-1.tsv"))
    subjects = source(target="Age", group="person").load(locations).subjects
    assert subjects["subject"].tolist() == visits
    assert pd.factorize(subjects["group"])[0].tolist() == (np.arange(24) // 2).tolist()


def test_codes_for_sex_and_for_unknown_can_be_named(dataset, source, locations):
    rewrite_table(dataset.table, lambda table: table.assign(s=[1, 2] * 12))
    edit_table(dataset.table, 0, {"Age": "999", "s": "999"})
    with pytest.raises(InputError, match=r"line 2: Age is 999.*data\.missing=999"):
        source(target="Age").load(locations)
    subjects = source(target="case", sex="s", male=2, missing=999).load(locations).subjects
    np.testing.assert_array_equal(subjects["sex"][:3], [np.nan, 1, 0])
    assert subjects["age"].isna().tolist() == [True] + [False] * 23


def test_new_subjects_are_read_like_the_training_runs(dataset, source, locations):
    trained = source(target="Group", positive="patient", split_by="Gender", site="Scan site", query="Age > 9")
    rewrite_table(dataset.table, lambda table: table[table["Group"] == "control"][:1])
    scored = source().inherit_training_keys(trained.describe()).load(locations, predicting=True)
    assert (scored.targets.tolist(), scored.subjects["site"].tolist()) == ([[0.0]], ["site1"])

    rewrite_table(dataset.table, lambda table: table[["participant_id", "Gender"]])
    split = source().inherit_training_keys(trained.describe()).load(locations, predicting=True)
    assert [task.name for task in split.tasks] == split.columns["Gender"].tolist()
    assert np.isnan(split.targets).all()
    assert split.eligible.tolist() == [[True]]

    rewrite_table(dataset.table, lambda table: table[["participant_id"]])
    assert source().inherit_training_keys(trained.describe()).load(locations, predicting=True).targets.shape == (1, 0)


def test_tasks_keep_their_filter_without_their_target(clinical_table, dataset, source, locations):
    trained = source(tasks=TASKS).describe()
    rewrite_table(dataset.table, lambda table: table.drop(columns="score"))
    cohort = source().inherit_training_keys(trained).load(locations, predicting=True)
    assert np.isnan(cohort.targets).all(axis=0).tolist() == [False, False, True]
    assert cohort.eligible[:2, 2].tolist() == [False, True]


def test_a_published_cohort_keeps_undiagnosed_subjects_for_prediction(locations):
    write_abide(locations.data_root)
    edit_table(write_adhd200_matrices(locations.data_root).table, 0, {"DX": "pending"})
    module = CohortDataModule(AbideAdhd200(), locations)
    for stage, subject_count in (("fit", 47), ("predict", 48)):
        module.setup(stage)
        assert len(module.cohort) == subject_count


def test_the_detailed_checks_name_every_affected_subject(dataset, source, tmp_path):
    dataset.files[0].rename(dataset.files[0].with_name("sub-900.tsv"))
    dataset.files[2].write_bytes(dataset.files[1].read_bytes())
    edit_table(dataset.table, 1, {"Scan site": "[bold]x"})
    keys, console = CommonKeys(data_root="", cache_dir=str(tmp_path), out=None), Console(record=True)
    np.savetxt(dataset.files[3], dataset.series[3] * (np.arange(16) > 1))
    keys.load(source(target="case", site="Scan site"), console, detailed=True)
    output = console.export_text()
    for line in (
        "Task case: 23 subjects, 12 cases and 11 controls",
        "  [bold]x: 1 subjects, 1 cases and 0 controls",
        "no scan file (1): sub-001",
        "without a row in the table (1): sub-900.tsv",
        "Volumes: 60 to 60",
        "dead regions (1): sub-004 (2)",
        "Pairs of duplicate scans (1): sub-002 and sub-003",
    ):
        assert line in output


def test_a_scores_unit_changes_no_diagnosis(clinical_table, dataset, command, tmp_path):
    study = {
        "defaults": [{"override /data": "table"}],
        "data": {"table": str(dataset.table), "files": str(dataset.files[0].with_name("*")), "tasks": TASKS},
    }
    (tmp_path / "experiment").mkdir()
    (tmp_path / "experiment" / "clinic.yaml").write_text("# @package _global_\n" + yaml.safe_dump(study))
    keys = ["features=pearson", "model=mmoe", "cv.folds=2", "model.hidden=16", "trainer.max_epochs=2", "report=false"]
    runs = []
    for out in ("points", "hundredths"):
        command("train", "--config-dir", tmp_path, "experiment=clinic", *keys, f"out={out}")
        runs.append(pd.read_csv(tmp_path / out / "predictions.tsv", sep="\t"))
        rewrite_table(dataset.table, lambda table: table.assign(score=100 * table["score"].replace(-999, np.nan)))
    assert set(runs[0]["task"]) == {"asd", "adhd", "score"}
    unit = np.where(runs[0]["task"] == "score", 100, 1)
    np.testing.assert_allclose(runs[1]["prediction"] / unit, runs[0]["prediction"], rtol=1e-4)
