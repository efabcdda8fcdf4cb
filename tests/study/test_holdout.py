"""``cv=holdout``: one locked test set."""

import numpy as np
import pytest

from neuromtl import Cohort, Design
from neuromtl.errors import InputError
from neuromtl.study.folds import Holdout
from neuromtl.study.outputs.model_files import load_model
from neuromtl.study.predict import evaluate_model
from neuromtl.tracking.public import filter_public_config
from tests.series import simulate_scans
from tests.studies import create_small_cohort, create_small_design, run_study


def test_the_saved_model_is_the_tested_model(tmp_path):
    cohort, cv = create_small_cohort(), Holdout(column="SITE", test=["site1", "site4"], inner_folds=2)
    run = run_study(cohort, create_small_design(model="ridge", cv=cv), tmp_path / "run")
    assert set(run.predictions["site"]) == {"site1", "site4"}
    evaluated = evaluate_model(load_model(run.path), cohort, tmp_path / "again").predictions
    new = evaluated[~evaluated["in_training_set"]].merge(run.predictions, on=["subject", "task"])
    assert len(new) == len(run.predictions) == 60
    np.testing.assert_allclose(new["prediction_x"], new["prediction_y"], atol=1e-6)
    with pytest.raises(InputError, match="cv=holdout"):
        run_study(
            create_small_cohort(seed=1), create_small_design(model="centralized_ridge", pretrained=run.path), tmp_path
        )
    assert "site4" not in str(filter_public_config({"cv": cv.describe()}))


@pytest.mark.parametrize(
    ("column", "test", "message"),
    [
        ("fold", 7, "cv.test=7 is not a value of fold"),
        ("fold", [], "cv.test needs a value"),
        ("case", [0, 1], "the training set is empty"),
        ("case", 1, "lacks cases or controls"),
        ("wave", 1, "cv.column=wave names no column"),
    ],
)
def test_an_invalid_test_set_is_refused(column, test, message):
    with pytest.raises(InputError, match=message):
        Holdout(column=column, test=test).split(create_small_cohort(subjects=40), 0)


def test_a_test_set_of_one_class_has_a_report_with_its_learning_curve(tmp_path):
    series, table = simulate_scans(40)
    table["locked"] = (table["case"] * (table.index < 10)).astype(int)
    cv = Holdout(column="locked", test=1, train_sizes=[20])
    cohort = Cohort.from_arrays(series, table, target="case")
    run = run_study(cohort, Design(cv=cv, stability=False), tmp_path, report=True)
    assert [point["score"] for point in run.metrics()["learning_curve"]["case"]] == [None, None]
    assert "Learning curve" in (run.path / "report.html").read_text()


def test_the_scores_of_a_single_test_subject_are_not_logged(tmp_path):
    series, table = simulate_scans(40)
    cohort, cv = (Cohort.from_arrays(series, table, target="age"), Holdout(column="subject", test=table["subject"][0]))
    run = run_study(cohort, Design(cv=cv, stability=False), tmp_path, logger="csv")
    logged = "".join(path.read_text() for path in run.path.rglob("*.csv"))
    assert "exit_code" in logged and "mae" not in logged
