"""Auxiliary tasks are trained on and not scored, and do not constrain the folds."""

import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from neuromtl.data.cohort import Cohort
from neuromtl.errors import InputError
from neuromtl.features.pearson import Pearson
from neuromtl.models.linear.centralized_ridge import CentralizedRidge
from neuromtl.study.design import Design
from neuromtl.study.folds import KFold
from neuromtl.study.outputs.model_files import load_model
from neuromtl.study.predict import evaluate_model
from neuromtl.study.preparation import prepare_study
from neuromtl.tasks import Task
from tests.studies import run_study

SUBJECT_COUNT = 90
DESIGN = Design(Pearson(), CentralizedRidge(), KFold(folds=3, repeats=1), permutations=3)


def create_cohort(seed=0, **keys):
    """Return a cohort whose columns all measure one edge. The first 30 subjects, in pairs of siblings, lack ``iq``."""
    rng = np.random.default_rng(seed)
    edges = rng.normal(0, 0.1, (SUBJECT_COUNT, 28))
    index = np.arange(SUBJECT_COUNT)
    signal = 10 * edges[:, 0]
    table = pd.DataFrame(
        {
            "subject": [f"s{seed}x{number}" for number in index],
            "family": np.where(index < 40, index % 20, index),
            "iq": np.where(index < 30, np.nan, signal + rng.normal(0, 0.5, SUBJECT_COUNT)),
            "extra_score": np.where(index < 85, signal + rng.normal(0, 0.1, SUBJECT_COUNT), np.nan),
            "extra_class": np.array(["low", "mid", "high"])[signal.argsort().argsort() % 3],
            "rare": np.where(index < 2, signal, np.nan) + np.where(index == 1, 1, 0),
        }
    )
    table.loc[2, "rare"] = 0.25
    return Cohort.from_arrays(edges, table, group="family", **keys)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    cohort = create_cohort(target="iq", auxiliary=["extra_*", "rare"])
    return run_study(cohort, DESIGN, tmp_path_factory.mktemp("auxiliary"))


def test_tables_and_metrics_have_only_scored_tasks(run):
    for name in ("predictions.tsv", "edges.tsv", "selection.tsv"):
        assert set(run.table(name)["task"]) == {"iq"}
    metrics = run.metrics()
    assert metrics["methods"].pop("auxiliary") == ["extra_score", "extra_class"]
    notes = " ".join(metrics.pop("notes"))
    assert "extra_score, rare (continuous)" in notes
    assert "too few of their values: rare." in notes
    assert "extra_" not in json.dumps(metrics)


def test_scored_results_equal_those_of_a_study_that_scores_every_task(tmp_path):
    cohort = create_cohort(targets=["extra_class", "iq", "extra_score"])
    cohort = replace(
        cohort, columns=cohort.columns.assign(fold=(cohort.subjects["group"].factorize()[0] % 3).astype(str))
    )
    design = replace(DESIGN, cv={"name": "column", "column": "fold"}, permutations=0, stability=False)
    tasks = tuple(replace(task, auxiliary=task.name != "iq") for task in cohort.tasks)
    expected = run_study(cohort, design, tmp_path / "scored")
    actual = run_study(replace(cohort, tasks=tasks), design, tmp_path / "auxiliary")
    for name in ("predictions.tsv", "edges.tsv", "selection.tsv"):
        table = actual.table(name)
        pd.testing.assert_frame_equal(
            table, expected.table(name).query("task == 'iq'")[table.columns].reset_index(drop=True)
        )


def test_saved_model_keeps_auxiliary_skill_and_predicts_scored_tasks(run, tmp_path):
    model = load_model(run.path)
    assert [task.auxiliary for task in model.tasks] == [False, True, True, True, True]
    assert model.skill[1, 0] > 0.5
    cohort = create_cohort(1, targets=["iq"], auxiliary="extra_*")
    assert list(model.predict(list(cohort.edges[:3]), check_resemblance=False, fisher_z=False)) == ["iq"]
    evaluation = evaluate_model(model, cohort, tmp_path, check_resemblance=False, permutations=0)
    assert set(evaluation.table("predictions.tsv")["task"]) == {"iq"}


def test_auxiliary_tasks_do_not_change_the_folds_of_scored_subjects():
    cohort, _, splits = prepare_study(create_cohort(target="iq", auxiliary="extra_*"), DESIGN)
    reference, _, expected_splits = prepare_study(create_cohort(target="iq"), DESIGN)
    is_scored = cohort.subjects["subject"].isin(reference.subjects["subject"]).to_numpy()
    groups = cohort.subjects["group"]
    assert is_scored.sum() == 60
    for split, expected in zip(splits[1:4], expected_splits[1:4], strict=True):
        np.testing.assert_array_equal(split.test[is_scored], expected.test)
        assert (split.train == ~split.test).all()
        assert split.test[~is_scored].any()
        assert not set(groups[split.train]) & set(groups[split.test])


def test_subjects_of_a_dropped_task_are_left_out():
    cohort, _, _ = prepare_study(create_cohort(target="iq", auxiliary="rare"), DESIGN)
    assert (len(cohort), [task.name for task in cohort.tasks]) == (60, ["iq"])


def test_one_task_must_be_scored():
    with pytest.raises(InputError, match="No task is scored"):
        create_cohort(tasks=[{"column": "iq", "auxiliary": True}])


def test_description_without_the_key_is_a_scored_task():
    assert not Task(**{"name": "iq", "kind": "continuous"}).auxiliary
    assert Task(**Task("iq", "continuous", auxiliary=True).describe()).auxiliary
