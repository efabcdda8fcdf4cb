"""Saved estimators predict as they did, and damaged or untrusted ones raise ``InputError``."""

import io
import json
import pkgutil
import subprocess
import sys
from zipfile import ZipFile

import numpy as np
import pytest
import skops.io
from sklearn.base import clone
from sklearn.calibration import CalibratedClassifierCV
from sklearn.cluster import KMeans
from sklearn.ensemble import (
    BaggingRegressor,
    GradientBoostingClassifier,
    HistGradientBoostingRegressor,
    RandomForestClassifier,
)
from sklearn.feature_selection import SelectKBest, f_regression
from sklearn.gaussian_process import GaussianProcessClassifier
from sklearn.gaussian_process.kernels import RBF, WhiteKernel
from sklearn.linear_model import Ridge
from sklearn.model_selection import GridSearchCV, RepeatedKFold
from sklearn.neighbors import KNeighborsClassifier, KNeighborsRegressor
from sklearn.neural_network import MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.svm import SVC, SVR
from sklearn.tree import DecisionTreeRegressor

from neuromtl.errors import InputError
from neuromtl.estimator_storage.serialization import dump_estimator, load_estimator
from neuromtl.estimator_storage.trusted_types import TRUSTED_TYPES
from tests.paths import REPOSITORY

X = np.random.default_rng(0).normal(size=(40, 4))
Y = np.digitize(X[:, 0] + X[:, 1], [-0.5, 0.5])
#: Skops archives that scikit-learn 1.9.1 wrote, with its predictions for X in predictions.json.
ARCHIVES_1_9 = REPOSITORY / "tests/estimator_storage/estimators_sklearn_1_9.zip"
ESTIMATORS = {
    "tree": DecisionTreeRegressor(max_leaf_nodes=6, random_state=0),
    "pruned_tree": DecisionTreeRegressor(ccp_alpha=0.02, random_state=0),
    "single_leaf": DecisionTreeRegressor(min_samples_split=100),
    "forest": RandomForestClassifier(2, random_state=0),
    "bagging": BaggingRegressor(n_estimators=2, max_features=2, random_state=0),
    "boosting": GradientBoostingClassifier(n_estimators=2, random_state=0),
    "histogram": HistGradientBoostingRegressor(max_iter=2, min_samples_leaf=3),
    "kd_tree": KNeighborsRegressor(algorithm="kd_tree", leaf_size=1),
    "ball_tree": KNeighborsRegressor(leaf_size=4, metric="mahalanobis", metric_params={"VI": np.eye(4)}),
    "brute": KNeighborsClassifier(algorithm="brute"),
    "svc": SVC(),
    "callable_kernel": SVC(kernel=RBF()),
    "svr": SVR(),
    "no_support_vectors": SVR(epsilon=100),
    "kmeans": KMeans(2, random_state=0),
    "calibrated": CalibratedClassifierCV(SVC(), cv=2),
    "gaussian_process": GaussianProcessClassifier(2 * RBF() + WhiteKernel(), optimizer=None),
    "perceptron": MLPRegressor(hidden_layer_sizes=2, solver="sgd", tol=1e9, random_state=0),
    "search": GridSearchCV(
        make_pipeline(SelectKBest(f_regression, k=2), DecisionTreeRegressor(random_state=0)),
        {"selectkbest__k": [2]},
        scoring="r2",
        cv=RepeatedKFold(n_splits=2, n_repeats=1, random_state=0),
    ),
}


def fit_estimator(name):
    return clone(ESTIMATORS[name]).fit(X, Y)


def edit_archive(data, path, value):
    """Return ``data`` with one element replaced.

    ``path`` lists attribute names and tuple indices down to a scalar or an array, then the array's
    field and index. A callable ``value`` maps the whole array to its replacement.
    """
    with ZipFile(io.BytesIO(data)) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    node = schema = json.loads(members["schema.json"])
    keys = list(path)
    while keys and "file" not in node:
        key = keys.pop(0)
        if key == "__reduce__":
            node = node[key]["args"]
            continue
        if node["__loader__"] in ("ObjectNode", "TreeNode", "RandomStateNode"):
            node = node["content"]
        node = node["content"][key]
    if "file" in node:
        array = target = np.load(io.BytesIO(members[node["file"]]))
        if callable(value):
            array = np.ascontiguousarray(value(array))
        else:
            for key in keys[:-1]:
                target = target[key]
            target[keys[-1]] = value
        array_buffer = io.BytesIO()
        np.save(array_buffer, array)
        members["edited.npy"] = array_buffer.getvalue()
        node["file"] = "edited.npy"
    else:
        node.update(__loader__="JsonNode", content=json.dumps(value))
    # skops reads an object that occurs twice from its first entry, unless the entry has no ID.
    del node["__id__"]
    members["schema.json"] = json.dumps(schema)
    buffer = io.BytesIO()
    with ZipFile(buffer, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def test_every_trusted_name_is_defined_in_its_module():
    for name in TRUSTED_TYPES:
        value = pkgutil.resolve_name(name)
        assert f"{value.__module__}.{value.__name__}" == name


@pytest.mark.parametrize("name", ESTIMATORS)
def test_a_loaded_estimator_gives_equal_predictions(name):
    estimator = fit_estimator(name)
    np.testing.assert_array_equal(load_estimator(dump_estimator(estimator)).predict(X), estimator.predict(X))


@pytest.mark.filterwarnings("error")
def test_estimators_of_scikit_learn_1_9_give_equal_predictions_without_warnings():
    with ZipFile(ARCHIVES_1_9) as archives:
        for name, expected in json.loads(archives.read("predictions.json")).items():
            estimator = load_estimator(archives.read(name))
            np.testing.assert_allclose(estimator.predict(X), expected, atol=1e-12, err_msg=name)
            assert estimator.get_params()


NODES = ("tree_", "nodes")
PREDICTOR_NODES = ("_predictors", 0, 0, "nodes")


@pytest.mark.parametrize(
    ("name", "path", "value", "message"),
    [
        ("tree", (*NODES, "left_child", 0), 10**9, "child index has the value 1000000000"),
        ("tree", (*NODES, "right_child", 0), -1, "child index"),
        ("tree", (*NODES, "left_child", 1), 1, "precedes its parent"),
        ("tree", (*NODES, "left_child", 0), 2, "exactly one parent"),
        ("tree", (*NODES, "feature", 0), 4, "Tree.feature"),
        ("tree", (*NODES, "feature", 0), -2, "Tree.feature"),
        ("tree", ("tree_", "node_count"), 0, "node_count"),
        ("tree", ("tree_", "node_count"), -1, "node_count"),
        ("tree", ("tree_", "node_count"), 3, "child index"),
        ("tree", ("tree_", "max_depth"), 0, "max_depth"),
        ("tree", ("tree_", "values"), lambda values: values[:1], "shape for value array"),
        ("tree", ("tree_",), None, "expected Tree"),
        ("tree", ("n_features_in_",), 1, "n_features is 4; expected 1"),
        ("forest", ("estimators_", 1, *NODES, "left_child", 0), 10**9, "child index"),
        ("forest", ("n_features_in_",), 1, "n_features"),
        ("search", ("best_estimator_", "steps", 1, 1, *NODES, "feature", 0), 2, "Tree.feature"),
        ("boosting", ("estimators_", 1, 2, *NODES, "left_child", 0), 10**9, "child index"),
        ("boosting", ("estimators_", 1, 2, "tree_"), None, "expected Tree"),
        ("boosting", ("n_trees_per_iteration_",), 1, "n_trees_per_iteration_"),
        ("boosting", ("init_", "class_prior_"), lambda prior: prior[:2], "init_'s predictions"),
        ("histogram", (*PREDICTOR_NODES, "left", 0), 10**9, "child index"),
        ("histogram", (*PREDICTOR_NODES, "right", 0), 0, "child index"),
        ("histogram", (*PREDICTOR_NODES, "feature_idx", 0), 4, "feature_idx"),
        ("histogram", (*PREDICTOR_NODES, "is_categorical", 0), 1, "categorical split"),
        ("histogram", PREDICTOR_NODES, lambda nodes: nodes[:0], "node count"),
        ("histogram", ("_bin_mapper", "is_categorical_", 0), 1, "categorical feature"),
        ("histogram", ("_feature_subsample_rng", "seed_seq", "pool_size"), 2000, "pool_size"),
        ("kd_tree", ("_tree", 1, 0), 10**9, "permutation"),
        ("kd_tree", ("_tree", 2, "idx_end", -1), 10**9, "partition"),
        ("kd_tree", ("_tree", 2, "is_leaf", -1), 0, "child index"),
        ("kd_tree", ("_tree", 3), lambda bounds: bounds[:1], "node_bounds"),
        ("kd_tree", ("_tree", 11), None, "dist_metric"),
        ("kd_tree", ("n_neighbors",), 0, "n_neighbors"),
        ("ball_tree", ("_tree", 11, 2), lambda matrix: matrix[:, :1], "matrix"),
        ("ball_tree", ("_tree", 11, 2), lambda matrix: matrix[:1, :1], "size of V"),
        ("brute", ("_y", 0), 10**9, "_y has the value"),
        ("brute", ("_fit_X",), lambda rows: rows[:, :1], "_fit_X.shape"),
        ("svc", ("_n_support", 0), 10**9, "_n_support"),
        ("svc", ("_intercept_",), lambda intercept: intercept[:1], "_intercept_"),
        ("svc", ("probability",), True, "_probA"),
        ("callable_kernel", ("support_", 0), 40, "support_ has the value 40"),
        ("svr", ("_dual_coef_",), lambda weights: weights[:, :1], "_dual_coef_"),
        ("svr", ("support_vectors_",), lambda rows: rows[:1], "support_vectors_"),
        ("kmeans", ("cluster_centers_",), lambda centers: centers[:, :1], "cluster_centers_"),
        ("perceptron", ("_random_state", "state", "pos"), 10**9, "pos"),
    ],
)
def test_a_damaged_estimator_is_refused(name, path, value, message):
    data = edit_archive(skops.io.dumps(fit_estimator(name)), path, value)
    with pytest.raises(InputError, match=f"is damaged.*{message}"):
        load_estimator(data)


@pytest.mark.parametrize(("path", "value"), [((*NODES, "left_child", 0), 10**9), (("tree_", "__reduce__", 0), 1 << 40)])
def test_a_damaged_tree_of_scikit_learn_1_9_is_refused(path, value):
    with ZipFile(ARCHIVES_1_9) as archives:
        data = edit_archive(archives.read("forest"), ("estimators_", 0, *path), value)
    with pytest.raises(InputError, match=f"is damaged.*{value}"):
        load_estimator(data)


@pytest.mark.parametrize("byte_count", [0, 100, -30])
def test_a_truncated_archive_is_refused(byte_count):
    with pytest.raises(InputError, match="is damaged"):
        load_estimator(dump_estimator(Ridge())[:byte_count])


def test_an_estimator_of_a_newer_scikit_learn_is_refused():
    data = edit_archive(dump_estimator(Ridge()), ("_sklearn_version",), "99.0.1")
    with pytest.raises(InputError, match=r"saved with scikit-learn 99\.0\.1.*Upgrade scikit-learn"):
        load_estimator(data)


@pytest.mark.parametrize(
    "module", ["sklearn.feature_selection.tests.test_rfe", "sklearn.tree._tree", "neuromtl_missing"]
)
def test_an_unlisted_name_is_refused_without_an_import(module):
    data = skops.io.dumps(type("MockClassifier", (), {"__module__": module})())
    imported_before = module in sys.modules
    with pytest.raises(InputError, match=f"would import {module}.MockClassifier"):
        load_estimator(data)
    assert (module in sys.modules) == imported_before


def test_importing_the_module_does_not_import_scikit_learn():
    code = "import sys, neuromtl.estimator_storage.serialization; assert 'sklearn' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
