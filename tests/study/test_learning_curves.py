from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

from neuromtl import Design, InputError
from neuromtl.study.preparation import prepare_study
from tests.series import create_series_cohort
from tests.studies import run_study

COHORT = create_series_cohort(160, target="case")
DESIGN = Design(cv={"name": "column", "column": "fold", "train_sizes": [12, 60]}, stability=False)


def test_a_reduced_training_set_is_a_balanced_subset_of_its_fold_in_whole_families():
    cohort = replace(COHORT, subjects=COHORT.subjects.assign(group=(np.arange(160) // 2).astype(str)))
    folds = prepare_study(cohort, DESIGN)[2]
    full_folds = {fold.name: fold for fold in folds if fold.role == "score"}
    curve = [fold for fold in folds if fold.role == "curve"]
    assert len(curve) == 10
    for fold in curve:
        assert (fold.test == full_folds[fold.name].test).all() and not (fold.train & ~full_folds[fold.name].train).any()
        assert fold.train.sum() == fold.size and cohort.targets[fold.train].mean() == 0.5
        assert (fold.train[::2] == fold.train[1::2]).all()
    with pytest.raises(InputError, match="at most 128"):
        prepare_study(COHORT, replace(DESIGN, cv={"name": "column", "column": "fold", "train_sizes": [129]}))


def test_each_point_equals_a_study_on_that_training_subset(tmp_path):
    source_run = run_study(
        create_series_cohort(300, 1, target="case"), Design(stability=False), tmp_path / "earlier"
    ).path
    design = replace(DESIGN, pretrained=source_run, check_resemblance=False)
    run = run_study(COHORT, design, tmp_path / "run", report=True)
    table = pd.read_csv(run.path / "learning_curve.tsv", sep="\t").set_index(["train_size", "fold"])
    assert list(table.columns) == ["task", "repeat", "score", "without_borrowing"] and len(table) == 10
    fold = next(fold for fold in prepare_study(COHORT, DESIGN)[2] if fold.role == "curve")
    subset = replace(COHORT, columns=COHORT.columns.assign(fold=fold.test.astype(str))).leave_out(
        ~(fold.train | fold.test), "x"
    )
    rows = run_study(
        subset, replace(design, cv={"name": "column", "column": "fold"}), tmp_path / "few"
    ).predictions.query("fold == 'True'")
    for column, prediction_column in (("score", "prediction"), ("without_borrowing", "without_borrowing")):
        assert table.loc[(12, 0), column] == pytest.approx(roc_auc_score(rows["target"], rows[prediction_column]))
    points = run.metrics()["learning_curve"]["case"]
    assert [point["train_size"] for point in points] == [12, 60, 128]
    assert points[-1]["score"] == run.metrics()["tasks"]["case"]["auroc"]["mean"]
    assert points[0]["without_borrowing"] < min(points[0]["score"], points[2]["without_borrowing"])
    assert (run.path / "figures/learning_curve.png").exists()
