"""``Cohort.from_arrays``, ``Design``, a run's tables, and scikit-learn's objects in a study."""

import numpy as np
import pandas as pd
import pytest
from rich.console import Console
from sklearn.base import BaseEstimator, RegressorMixin, clone
from sklearn.cluster import KMeans
from sklearn.decomposition import PCA
from sklearn.ensemble import RandomForestClassifier, RandomForestRegressor
from sklearn.feature_selection import SelectKBest, f_regression
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import GridSearchCV, GroupKFold, KFold, PredefinedSplit, ShuffleSplit
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVR

import neuromtl
from neuromtl import Cohort, Design, InputError, load_model
from neuromtl.data.cohort import Locations
from neuromtl.data.simulated import Simulated
from neuromtl.data.sources.table import TableCohort
from neuromtl.report.summary import print_summary
from tests.cohorts import write_table_cohort
from tests.studies import run_study

pytestmark = pytest.mark.usefixtures("no_figure_rendering")

SOURCE = Simulated(subjects=96, regions=10, volumes=60, dead_fraction=0, effect=3)
EXACT_DESIGN = {"trainer": {"precision": "64-true"}, "stability": False}
UPPER = np.triu_indices(10, 1)
FOLDS = KFold(3, shuffle=True, random_state=0)


@pytest.fixture(scope="module")
def cohort_files(tmp_path_factory):
    return write_table_cohort(tmp_path_factory.mktemp("own"), SOURCE)


@pytest.fixture(scope="module")
def rows(cohort_files):
    """The table, whose rows are not in the order of their IDs, and the series in the order of those rows."""
    table = pd.read_csv(cohort_files.table, sep="\t")
    table = table.assign(y=table["Age"] / 5 + 4 * table["case"], relatives=table.index // 2)
    table = table.sample(frac=1, random_state=0)
    return table, cohort_files.series[table.index]


@pytest.fixture(scope="module")
def cohort_arrays(rows):
    """The cohort, and its edges and targets in the order of the table's rows."""
    table, series = rows
    cohort = Cohort.from_arrays(series, table, target="y")
    return cohort, cohort.edges[table.index].astype(float), table["y"].to_numpy()


def get_ordered_predictions(run, table):
    return run.predictions.set_index("subject")["prediction"][table["participant_id"]].to_numpy()


def sort_folds_by_id(folds, table):
    """Sort each training set by subject ID, as a study does. A forest's bootstrap samples depend on the order."""
    return [(train[np.argsort(table.index[train])], test) for train, test in folds]


def cross_predict(estimator, x, y, folds):
    predicted = np.full(len(y), np.nan)
    for train, test in folds:
        predicted[test] = clone(estimator).fit(x[train], y[train]).predict(x[test])
    return predicted


def create_input_forms(table, series):
    ids, matrices = table["participant_id"], np.array([np.corrcoef(scan.T) for scan in series])
    edges = matrices[:, *UPPER]
    return {
        "series": series,
        "matrices": list(matrices),
        "edges": edges,
        "dictionary": dict(sorted(zip(ids, series, strict=True), key=lambda pair: pair[0], reverse=True)),
        "frame by ID": pd.DataFrame(edges, ids.to_numpy()).iloc[::-1],
        "frame by row": pd.DataFrame(edges, table.index),
    }


def test_arrays_give_the_predictions_of_files(cohort_files, rows, tmp_path):
    table, series = rows
    keys = {"target": "Age", "split_by": "Group"}
    source = TableCohort.parse(
        {"table": str(cohort_files.table), "files": str(cohort_files.files[0].with_name("*")), **keys}
    )
    files = source.load(Locations(tmp_path, tmp_path / "cache"))
    design = Design("tangent", "ridge", {"name": "kfold", "folds": 3}, **EXACT_DESIGN)
    expected = run_study(files, design, tmp_path / "files").predictions
    for name, scans in create_input_forms(table, series).items():
        actual = run_study(Cohort.from_arrays(scans, table, **keys), design, tmp_path / name).predictions
        pd.testing.assert_frame_equal(actual, expected, atol=1e-4, obj=name)


@pytest.mark.parametrize(("side", "indices"), [("upper", np.triu_indices(30, 1)), ("lower", np.tril_indices(30, -1))])
def test_either_triangle_is_recognised(side, indices):
    source = Simulated(subjects=12, regions=30, volumes=60, dead_fraction=0)
    edges = np.array([np.corrcoef(scan.T)[indices] for scan in source.series()])
    cohort = Cohort.from_arrays(edges, source.table(), target="age")
    np.testing.assert_allclose(cohort.edges, source.load().edges, atol=1e-5)
    assert f"the {side} triangle" in repr(cohort)


def test_rows_without_ids_and_tabular_features_keep_their_order():
    x = np.random.default_rng(0).normal(size=(30, 7))
    cohort = Cohort.from_arrays(pd.DataFrame(x), {"y": x[:, 0]}, target="y")
    assert cohort.regions is None
    np.testing.assert_allclose(cohort.edges[:, 0], cohort.targets[:, 0], rtol=1e-6)


def test_scans_that_cannot_be_matched_are_refused(rows):
    table, series = rows
    inputs = create_input_forms(table, series)
    for scans, message in [
        (series[1:], "one scan for each"),
        ({}, "is empty"),
        (pd.DataFrame(inputs["edges"]), "index of scans"),
        (inputs["frame by ID"].rename("x{}y".format), "index of scans"),
        (inputs["frame by ID"].reset_index().to_numpy(), "numbers only"),
    ]:
        with pytest.raises(InputError, match=message):
            Cohort.from_arrays(scans, table, target="Age")
    with pytest.raises(InputError, match=r"Unknown key data\.targt"):
        Cohort.from_arrays(series, table, targt="Age")


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"threshold": 7}, "threshold=7"),
        ({"permutation": 10}, "Unknown key permutation"),
        ({"trainer": {"epochs": 1}}, r"Unknown key trainer\.epochs"),
        ({"model": "svr"}, "Unknown model"),
        ({"model": SVR}, "an instance"),
        ({"model": PCA()}, "estimator that predicts"),
        ({"features": SVR()}, "transformer"),
        ({"cv": 5}, "splitter"),
    ],
)
def test_design_refuses_invalid_keys(keys, message):
    with pytest.raises(InputError, match=message):
        Design(**keys)


def test_a_run_shows_its_tables_and_escapes_html(rows, tmp_path):
    table, series = rows
    cohort = Cohort.from_arrays(series, table.rename(columns={"y": "<b>y"}), target="<b>y")
    run = run_study(cohort, Design("pearson", "ridge", FOLDS, **EXACT_DESIGN), tmp_path / "<i>")
    r = run.scores.set_index("metric").loc["pearson_r"]
    assert r["low"] < r["mean"] < r["high"]
    assert r["mean"] == pytest.approx(run.predictions["target"].corr(run.predictions["decision_score"]))
    assert len(run.edges) == 45
    html = run._repr_html_()
    assert "&lt;b&gt;y" in html and "<b>" not in html and "<i>" not in html


def test_every_public_name_is_listed_and_loads():
    assert {"Cohort", "Design", "run_study", "PncDataModule"} <= set(dir(neuromtl))
    assert all(getattr(neuromtl, name).__name__ == name for name in dir(neuromtl))


@pytest.mark.parametrize(
    ("features", "model", "is_linear"),
    [
        (None, SVR(kernel="linear"), True),
        (None, RandomForestRegressor(5, random_state=0), False),
        (
            None,
            GridSearchCV(make_pipeline(StandardScaler(), Ridge()), {"ridge__alpha": [1, 99]}, cv=2, scoring="r2"),
            True,
        ),
        (PCA(5), Ridge(), False),
        (PCA(45, svd_solver="covariance_eigh"), SVR(), False),
        (SelectKBest(f_regression, k=5), Ridge(), True),
    ],
)
def test_a_study_equals_a_scikit_learn_loop(cohort_arrays, rows, tmp_path, features, model, is_linear):
    cohort, x, y = cohort_arrays
    cv = PredefinedSplit(np.where(np.arange(48) < 2, 0, -1)) if getattr(features, "n_components", 0) > 9 else FOLDS
    run = run_study(cohort, Design(features or "pearson", model, cv, **EXACT_DESIGN), tmp_path)
    pipeline = make_pipeline(features or "passthrough", model)
    expected = cross_predict(pipeline, x, y, sort_folds_by_id(cv.split(x), rows[0]))
    tested = rows[0][~np.isnan(expected)]
    np.testing.assert_allclose(get_ordered_predictions(run, tested), expected[~np.isnan(expected)], atol=1e-8)
    pipeline = clone(pipeline).fit(cohort.edges.astype(float), cohort.targets[:, 0])
    np.testing.assert_allclose(load_model(tmp_path).predict(rows[1])["y"], pipeline.predict(x), atol=1e-5)
    assert "skops" in run.metrics()["storage"] and run.edges["pattern"].notna().all()
    if is_linear:
        slopes = pipeline.predict(np.eye(45)) - pipeline.predict(np.zeros((1, 45)))
        np.testing.assert_allclose(run.edges["weight"], slopes, atol=1e-5)
    else:
        assert run.edges["weight"].isna().all()


@pytest.mark.parametrize("model", [LogisticRegression(), RandomForestClassifier(5, random_state=0)])
def test_a_classifier_is_calibrated_without_changing_its_ranking(cohort_arrays, rows, tmp_path, model):
    table, series = rows
    x, y = cohort_arrays[1], table["case"].to_numpy()
    cohort = Cohort.from_arrays(series, table, target="case")
    actual = get_ordered_predictions(
        run_study(cohort, Design("pearson", model, FOLDS, **EXACT_DESIGN), tmp_path), table
    )
    assert ((actual > 0) & (actual < 1)).all()
    for train, test in sort_folds_by_id(FOLDS.split(x), table):
        expected = clone(model).fit(x[train], y[train]).predict_proba(x[test])[:, 1]
        assert roc_auc_score(y[test], actual[test]) == pytest.approx(roc_auc_score(y[test], expected))


@pytest.mark.parametrize(
    "cv", [GroupKFold(3), ShuffleSplit(3, test_size=0.3, random_state=0), PredefinedSplit(np.arange(48) % 3 - 1)]
)
def test_a_splitter_defines_the_folds_and_relatives_of_test_subjects_are_not_trained_on(
    cohort_arrays, rows, tmp_path, cv
):
    (table, series), (_, x, y) = rows, cohort_arrays
    cohort, family = (Cohort.from_arrays(series, table, target="y", group="relatives"), table["relatives"].to_numpy())
    run = run_study(cohort, Design("pearson", Ridge(), cv, permutations=3, **EXACT_DESIGN), tmp_path)
    folds = [fold.set_index("subject") for _, fold in run.predictions.groupby(["repeat", "fold"])]
    splits = cv.split(x, groups=family) if isinstance(cv, GroupKFold) else cv.split(x)
    for fold, (train, test) in zip(folds, splits, strict=True):
        train, ids = train[~np.isin(family[train], family[test])], table["participant_id"].iloc[test]
        assert set(fold.index) == set(ids)
        np.testing.assert_allclose(fold["prediction"][ids], Ridge().fit(x[train], y[train]).predict(x[test]))
    by_repeat = [
        repeat_rows["target"].corr(repeat_rows["decision_score"])
        for _, repeat_rows in run.predictions.groupby("repeat")
    ]
    assert run.scores["mean"][0] == pytest.approx(np.mean(by_repeat))
    assert run.metrics()["permutations"]["y"]["observed"] == pytest.approx(by_repeat[0])


class FirstEdge(RegressorMixin, BaseEstimator):
    def fit(self, x, y):
        self.mean_ = y.mean()
        return self

    def predict(self, x):
        return self.mean_ + x[:, 0]


def test_an_untrusted_estimator_is_scored_and_not_saved(cohort_arrays, rows, tmp_path, capsys):
    cohort, x, y = cohort_arrays
    run = neuromtl.run_study(cohort, Design("pearson", FirstEdge(), FOLDS, **EXACT_DESIGN), tmp_path)
    np.testing.assert_allclose(get_ordered_predictions(run, rows[0]), cross_predict(FirstEdge(), x, y, FOLDS.split(x)))
    print_summary(run, Console())
    assert capsys.readouterr().out.count("was not saved") == run._repr_html_().count("was not saved") == 1
    assert "was not saved" in (tmp_path / "report.html").read_text()
    with pytest.raises(InputError, match=r"not saved.*FirstEdge"):
        load_model(tmp_path)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"model": LogisticRegression()}, "is a classifier"),
        ({"model": KMeans()}, "neither a classifier"),
        ({"model": SVR(C=-1)}, "'C' parameter"),
        ({"model": {"name": "sklearn", "estimator": "os.system"}}, "not a scikit-learn"),
        ({"features": SelectKBest()}, "f_regression"),
        ({"features": make_pipeline(SelectKBest(f_regression))}, "without labels"),
        ({"cv": PredefinedSplit([0, 1])}, "has 2 rows"),
        ({"cv": PredefinedSplit([-1] * 48)}, "no folds"),
    ],
)
def test_unusable_scikit_learn_objects_are_refused(cohort_arrays, tmp_path, keys, message):
    with pytest.raises(InputError, match=message):
        run_study(cohort_arrays[0], Design(**{"features": "pearson", "model": "ridge", **keys}), tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_the_command_line_accepts_scikit_learn_objects_by_name(command, cohort_files, tmp_path):
    printed = command(
        "train",
        *(
            "data=table",
            f"data.table={cohort_files.table}",
            f"data.files={cohort_files.files[0].with_name('*')}",
            "data.target=Age",
        ),
        *("features=sklearn", "features.estimator=SelectKBest", "features.parameters={k:9}"),
        *("model=sklearn", "model.estimator=SVR", "model.parameters={C:3}"),
        *("cv=sklearn", "cv.splitter=ShuffleSplit", "cv.parameters={n_splits:2,test_size:0.3,random_state:0}"),
        *("trainer.precision=64-true", "out=run"),
    )
    assert "saved with skops" in printed
    assert "ShuffleSplit" in (tmp_path / "run" / "report.html").read_text()
    x, y = (
        np.array([np.corrcoef(scan.T)[UPPER] for scan in cohort_files.series]),
        pd.read_csv(cohort_files.table, sep="\t")["Age"],
    )
    folds = [next(ShuffleSplit(2, test_size=0.3, random_state=0).split(x))]
    expected = cross_predict(make_pipeline(SelectKBest(f_regression, k=9), SVR(C=3)), x, y.to_numpy(), folds)
    actual = neuromtl.RunFolder("run").predictions.query("repeat == 0")["prediction"]
    np.testing.assert_allclose(actual, expected[~np.isnan(expected)], atol=1e-4)


def test_a_preset_accepts_keys_as_any_option_does():
    design = Design({"name": "log_edges", "shrinkage": 0.5}, {"name": "centralized_paper", "gamma": 1})
    assert design.features == Design("log_edges").features.model_copy(update={"shrinkage": (0.5,)})
    assert (design.model.penalty, design.model.relative, design.model.gamma) == ("paper", False, 1)
