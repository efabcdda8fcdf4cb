import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import balanced_accuracy_score, confusion_matrix, roc_auc_score

from neuromtl import Cohort, Design, InputError, MMoEClassifier, load_model
from neuromtl.data.simulated import Simulated
from neuromtl.study.predict import evaluate_model
from tests.studies import TINY_NETWORK, run_study

CLASSES = ["adhd", "asd", "control"]
FOLDS = {"name": "kfold", "folds": 3, "inner_folds": 2}


def create_cohort(subjects=150, seed=0, rows=slice(None), **keys):
    source = Simulated(subjects=subjects, regions=14, volumes=60, effect=4, seed=seed)
    table = source.table().assign(dx=lambda frame: frame["study"].where(frame["case"] == 1, "control"))
    return Cohort.from_arrays(source.series()[rows], table[rows], site="site", **keys or {"target": "dx"})


def pivot_classes(predictions, column):
    return predictions.pivot(index="subject", columns="class", values=column)[CLASSES].to_numpy()


@pytest.mark.parametrize(
    "pipeline",
    [
        {"permutations": 19, "threshold": "balanced"},
        {"features": "pearson", "model": {"name": "lasso", "gamma": 0.3}},
        {
            "features": "pearson",
            "model": {"name": "mmoe", "experts": 2, "learning_rate": 0.02, **TINY_NETWORK, "hidden": 16, "tower": [16]},
        },
    ],
)
def test_three_classes_are_scored_as_scikit_learn_scores_them(pipeline, tmp_path):
    cohort = create_cohort(tasks=[{"column": "age"}, {"column": "dx"}])
    run = run_study(cohort, Design(**pipeline, cv=FOLDS, stability=False), tmp_path, report="permutations" in pipeline)
    rows, metrics = run.predictions.query("task == 'dx'"), run.metrics()
    assert len(rows) == 450 and run.predictions.query("task == 'age'")["class"].isna().all()
    probabilities, truth = pivot_classes(rows, "prediction"), pivot_classes(rows, "target").argmax(1)
    np.testing.assert_allclose(probabilities.sum(1), 1)
    predicted, assessment = (probabilities / pivot_classes(rows, "threshold")).argmax(1), metrics["assessment"]["dx"]
    decision_scores = pivot_classes(rows, "decision_score")
    for _, fold in rows.groupby(["fold", "class"]):
        assert fold.sort_values("decision_score")["prediction"].round(12).is_monotonic_increasing
    expected = {
        "auroc": roc_auc_score(pivot_classes(rows, "target"), decision_scores),
        "balanced_accuracy": balanced_accuracy_score(truth, predicted),
        "accuracy": np.mean(truth == predicted),
    }
    for name, value in expected.items():
        assert metrics["tasks"]["dx"][name]["mean"] == assessment["intervals"][name]["value"] == pytest.approx(value)
    assert (
        expected["auroc"] > 0.85 and assessment["within_site"]["low"] > 0.7 and assessment["covariates"]["imaging_adds"]
    )
    assert assessment["confusion"] == confusion_matrix(truth, predicted).tolist()
    assert assessment["classes"]["asd"]["auroc"]["value"] == pytest.approx(
        roc_auc_score(truth == 1, decision_scores[:, 1])
    )
    assert set(run.edges["task"]) == {"age", *(f"dx: {label}" for label in CLASSES)}
    if "permutations" in pipeline:
        assert metrics["permutations"]["dx"]["p"] == 0.05
        assert (
            "Predicted asd" in (tmp_path / "report.html").read_text() and (tmp_path / "figures/confusion.png").exists()
        )


def test_a_saved_model_scores_a_cohort_that_lacks_a_class(tmp_path):
    model = load_model(run_study(create_cohort(), Design(cv=FOLDS, stability=False), tmp_path / "run").path)
    new = create_cohort(60, 1, slice(None, None, 2), tasks=[{"column": "dx", "kind": "multiclass"}])
    run = evaluate_model(model, new, tmp_path / "new", check_resemblance=False)
    truth = pivot_classes(run.predictions, "target")
    assert truth.sum(0).tolist() == [0, 15, 15]
    predicted = pivot_classes(run.predictions, "prediction").argmax(1)
    assert run.metrics()["tasks"]["dx"]["accuracy"]["mean"] == np.mean(predicted == truth.argmax(1)) > 0.7


def test_classes_are_named_or_refused(tmp_path):
    cohort = create_cohort(tasks=[{"column": "fold", "classes": {"low": [0, 1], "mid": 2, "high": 3}}])
    assert [task.title for task in cohort.tasks] == ["fold: low", "fold: mid", "fold: high"]
    assert cohort.targets.sum(0).tolist() == [64, 30, 28]
    for keys, message in [
        ({"classes": [0, 9]}, "class 9"),
        ({"classes": {"a": [0, 1], "b": 1}}, "two of its"),
        ({"classes": [0, 1], "cases": 1}, "multiclass"),
    ]:
        with pytest.raises(InputError, match=message):
            create_cohort(tasks=[{"column": "fold", **keys}])
    with pytest.raises(InputError, match="pool the classes"):
        run_study(cohort, Design("pearson", "con_ridge"), tmp_path)


def test_test_subjects_do_not_change_their_folds_other_probabilities(tmp_path):
    cohort, design = (
        create_cohort(),
        Design(cv={"name": "column", "column": "fold"}, trainer={"precision": 64}, stability=False),
    )
    rows = np.flatnonzero(cohort.columns["fold"] == "0")[::2]
    before = run_study(cohort, design, tmp_path / "before").predictions
    cohort.targets[rows] = np.roll(cohort.targets[rows], 1, 1)
    after = run_study(cohort, design, tmp_path / "after").predictions
    changed_mask = ~np.isclose(before["prediction"], after["prediction"], rtol=0, atol=1e-10)
    assert not changed_mask[before["fold"] == "0"].any() and changed_mask.any()


def test_the_classifier_accepts_three_classes_in_two_tasks():
    x = np.random.default_rng(0).standard_normal((240, 3))
    task = np.arange(240) % 2
    y = pd.Series(np.where(task, x.argmax(1), x.argmin(1))).map(dict(enumerate("abc")))
    model = MMoEClassifier(2, 16, (16,), 0.0, 0.03, random_state=0).fit(x, y, task)
    np.testing.assert_allclose(model.predict_proba(x, task).sum(1), 1)
    assert model.score(x, y, task) > 0.85


def test_a_class_coded_1_is_scored_where_a_new_table_writes_it_as_a_float(tmp_path):
    def create_coded_cohort(seed, suffix):
        source = Simulated(subjects=30, regions=14, volumes=60, seed=seed)
        table = source.table().assign(dx=[f"{row % 3}{suffix}" for row in range(30)])
        return Cohort.from_arrays(source.series(), table, tasks=[{"column": "dx", "kind": "multiclass"}])

    model = load_model(run_study(create_coded_cohort(0, ""), Design(cv=FOLDS), tmp_path / "run").path)
    run = evaluate_model(model, create_coded_cohort(1, ".0"), tmp_path / "new", check_resemblance=False)
    assert run.predictions.groupby("class")["target"].sum().tolist() == [10, 10, 10]
