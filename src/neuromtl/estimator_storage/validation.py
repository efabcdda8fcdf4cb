"""Check the indices and shapes that scikit-learn's native code reads without bounds checks.

skops checks the types in an archive and not their state, so a damaged index would crash ``predict``.
Each check raises ``ValueError``. State that only NumPy reads needs no check, because NumPy raises.
"""

import io
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import singledispatch
from numbers import Integral
from typing import Any
from zipfile import ZipFile

import numpy as np
from scipy.sparse import issparse
from sklearn.base import is_classifier
from sklearn.cluster._kmeans import _BaseKMeans
from sklearn.ensemble._forest import BaseForest
from sklearn.ensemble._gb import BaseGradientBoosting
from sklearn.ensemble._hist_gradient_boosting.gradient_boosting import BaseHistGradientBoosting
from sklearn.ensemble._hist_gradient_boosting.predictor import TreePredictor
from sklearn.metrics._dist_metrics import DistanceMetric32, DistanceMetric64
from sklearn.neighbors import BallTree, KDTree, KNeighborsClassifier
from sklearn.neighbors._base import NeighborsBase
from sklearn.svm._base import BaseLibSVM
from sklearn.tree import BaseDecisionTree
from sklearn.tree._tree import TREE_LEAF, Tree

#: NumPy's default is 4 words.
MAX_SEED_POOL_SIZE = 1024


def validate_archive(data: bytes) -> None:
    """Raise ValueError if the skops archive ``data`` has a ``SeedSequence.pool_size`` that would stall loading."""
    with ZipFile(io.BytesIO(data)) as archive:
        pool_sizes = re.findall(rb'"pool_size": \{[^{}]*"content": "(\d+)"', archive.read("schema.json"))
    _require_range("SeedSequence.pool_size", [int(size) for size in pool_sizes], 1, MAX_SEED_POOL_SIZE + 1)


def iterate_objects(value: Any, visited_ids: set[int]) -> Iterator[Any]:
    """Yield each object reachable from ``value``, children first, except numbers, strings, None and ``visited_ids``."""
    if isinstance(value, str | int | float | None) or id(value) in visited_ids:
        return
    visited_ids.add(id(value))
    children: Any = ()
    if isinstance(value, dict):
        children = value.values()
    elif isinstance(value, list | tuple | set):
        children = value
    elif isinstance(value, np.ndarray) and value.dtype == object:
        children = np.asarray(value).flat
    elif hasattr(value, "__dict__") and not isinstance(value, type):
        children = vars(value).values()
    for child in children:
        yield from iterate_objects(child, visited_ids)
    yield value


@singledispatch
def validate_object(value: Any) -> None:
    """Raise ValueError if loaded ``value`` could crash native code. Not recursive: validate its contents first."""
    # No sparse class is trusted, but skops reads one whose archive entry names the base class.
    _require(not issparse(value), "it contains a sparse matrix; expected dense arrays")


def _require(condition: Any, message: str) -> None:
    if not condition:
        raise ValueError(message)


def _require_equal(name: str, value: Any, expected: Any) -> None:
    _require(value == expected, f"{name} is {value}; expected {expected}")


def _require_type(name: str, value: Any, expected: type) -> None:
    _require(isinstance(value, expected), f"{name} is a {type(value).__name__}; expected {expected.__name__}")


def _require_range(name: str, values: Any, start: int, stop: float = np.inf) -> None:
    values = np.asarray(values)
    invalid_values = values[~((values >= start) & (values < stop))]
    if invalid_values.size:
        raise ValueError(f"{name} has the value {invalid_values[0]}; expected a value in [{start}, {stop})")


def _get_feature_count(estimator: Any) -> int:
    """Return ``n_features_in_``, which must be an integer: without it scikit-learn accepts inputs of any shape."""
    _require_type("n_features_in_", estimator.n_features_in_, Integral)
    return estimator.n_features_in_


def _validate_splits(name: str, split_mask: np.ndarray, left: np.ndarray, right: np.ndarray) -> None:
    """Raise ValueError unless child indices ``left`` and ``right`` form a binary tree with children after parents."""
    node_count = len(split_mask)
    _require_range(f"{name} node count", node_count, 1)
    children = np.stack([left[split_mask], right[split_mask]])
    _require_range(f"{name} child index", children, 1, node_count)
    _require((children > np.flatnonzero(split_mask)).all(), f"{name} has a child that precedes its parent")
    _require(
        np.array_equal(np.sort(children, axis=None), np.arange(1, node_count)),
        f"{name} has a non-root node without exactly one parent among its {node_count} nodes",
    )


@validate_object.register(Tree)
def _validate_tree(tree: Any) -> None:
    # Tree.__setstate__ checks the shape of the values, and limits node_count to the stored nodes.
    _require_range("Tree.node_count", tree.node_count, 1)
    _require_range("Tree.n_outputs", tree.n_outputs, 1)
    _require_range("Tree.n_classes", tree.n_classes, 1, tree.max_n_classes + 1)
    split_mask = tree.children_left != TREE_LEAF
    _validate_splits("Tree", split_mask, tree.children_left, tree.children_right)
    _require_range("Tree.feature", tree.feature[split_mask], 0, tree.n_features)
    # decision_path sizes its output buffer by max_depth.
    _require_range("Tree.max_depth", tree.max_depth, tree.compute_node_depths().max() - 1, tree.node_count)


@validate_object.register(BaseDecisionTree)
def _validate_decision_tree(estimator: Any) -> None:
    if not hasattr(estimator, "tree_"):
        return
    tree = estimator.tree_
    _require_type("tree_", tree, Tree)
    _require_equal("Tree.n_features", tree.n_features, _get_feature_count(estimator))
    _require_equal("Tree.n_outputs", tree.n_outputs, estimator.n_outputs_)
    # An encoder could change the feature count after it is checked. Categorical models cannot be saved.
    _require_equal("_preprocessor", estimator._preprocessor, None)
    if is_classifier(estimator):
        _require_equal("Tree.n_classes", tree.n_classes.tolist(), np.ravel(estimator.n_classes_).tolist())


@validate_object.register(BaseForest)
def _validate_tree_ensemble(ensemble: Any) -> None:
    for estimator in np.ravel(getattr(ensemble, "estimators_", [])):
        _require_type("an element of estimators_", estimator, BaseDecisionTree)
        _require_equal("Tree.n_features", estimator.tree_.n_features, _get_feature_count(ensemble))


@validate_object.register(BaseGradientBoosting)
def _validate_gradient_boosting(ensemble: Any) -> None:
    if not hasattr(ensemble, "estimators_"):
        return
    _validate_tree_ensemble(ensemble)
    stage_count, output_count = ensemble.estimators_.shape
    _require_range("the stage count", stage_count, 1)
    _require_equal("n_trees_per_iteration_", ensemble.n_trees_per_iteration_, output_count)
    # predict_stages adds column k of estimators_ to column k of the initial predictions, in place.
    inputs = np.ones((2, ensemble.n_features_in_), np.float32)
    shape = (2, output_count)
    # A user's init estimator may reject these inputs, as an encoder of categories does.
    with suppress(ValueError), np.errstate(all="ignore"):
        shape = ensemble._raw_predict_init(inputs).shape
    _require_equal("the shape of init_'s predictions for 2 rows", shape, (2, output_count))


@validate_object.register(BaseHistGradientBoosting)
def _validate_hist_gradient_boosting(ensemble: Any) -> None:
    if not hasattr(ensemble, "_predictors"):
        return
    feature_count = _get_feature_count(ensemble)
    # Either attribute would skip the check of the input's feature count.
    _require_equal("_in_fit", getattr(ensemble, "_in_fit", False), False)
    _require_equal("_preprocessor", ensemble._preprocessor, None)
    # Categorical models cannot be saved, so no category or node may index a bitset.
    _require(not np.any(ensemble._bin_mapper.is_categorical_), "_bin_mapper has a categorical feature")
    for predictors in ensemble._predictors:
        _require_equal("the tree count of an iteration", len(predictors), ensemble.n_trees_per_iteration_)
        for predictor in predictors:
            _require_type("an element of _predictors", predictor, TreePredictor)
            nodes = predictor.nodes
            _require_equal("TreePredictor.nodes.ndim", nodes.ndim, 1)
            split_mask = nodes["is_leaf"] == 0
            _validate_splits("TreePredictor", split_mask, nodes["left"], nodes["right"])
            _require_range("TreePredictor feature_idx", nodes["feature_idx"][split_mask], 0, feature_count)
            _require(not nodes["is_categorical"].any(), "TreePredictor has a categorical split")


@validate_object.register(DistanceMetric32)
@validate_object.register(DistanceMetric64)
def _validate_distance_metric(metric: Any) -> None:
    matrix = metric.__getstate__()[2]
    _require_equal("the shape of the distance metric's matrix", matrix.shape, (len(matrix), len(matrix)))


@validate_object.register(KDTree)
@validate_object.register(BallTree)
def _validate_neighbor_tree(tree: Any) -> None:
    name = type(tree).__name__
    data, indices, nodes, bounds, _, _, node_count, *_, metric, weights = tree.__getstate__()
    row_count, feature_count = data.shape
    _require_range(f"{name}.data.size", data.size, 1)
    _require(
        np.array_equal(np.sort(indices), np.arange(row_count)),
        f"{name}.idx_array is not a permutation of the {row_count} training rows, 0 to {row_count - 1}",
    )
    _require_equal(f"{name}.n_nodes", node_count, len(nodes))
    bound_count = 2 if isinstance(tree, KDTree) else 1
    _require_equal(f"{name}.node_bounds.shape", bounds.shape, (bound_count, node_count, feature_count))
    if weights is not None:
        _require_equal(f"{name}.sample_weight.shape", weights.shape, (row_count,))

    # The children of node i are nodes 2i + 1 and 2i + 2, and they partition its range of idx_array.
    split_mask = nodes["is_leaf"] == 0
    left = 2 * np.arange(node_count) + 1
    _validate_splits(name, split_mask, left, left + 1)
    left = left[split_mask]
    start = nodes["idx_start"]
    end = nodes["idx_end"]
    _require(
        (start[0], end[0]) == (0, row_count)
        and (start <= end).all()
        and np.array_equal(start[left], start[split_mask])
        and np.array_equal(end[left], start[left + 1])
        and np.array_equal(end[left + 1], end[split_mask]),
        f"{name}.node_data does not partition the {row_count} training rows: each node's children must split its rows",
    )
    _require_type(f"{name}.dist_metric", metric, DistanceMetric64)
    _validate_distance_metric(metric)
    metric._validate_data(data)


@validate_object.register(NeighborsBase)
def _validate_neighbors(estimator: Any) -> None:
    if not hasattr(estimator, "_fit_X"):
        return
    row_count = estimator.n_samples_fit_
    _require_equal("_fit_X.shape", estimator._fit_X.shape, (row_count, _get_feature_count(estimator)))
    if estimator._tree is not None:
        _require_equal("_tree.data.shape", estimator._tree.data.shape, estimator._fit_X.shape)
    if estimator.metric == "precomputed":
        _require_equal("effective_metric_", estimator.effective_metric_, "precomputed")
    for name in ("n_neighbors", "n_neighbors_"):
        if getattr(estimator, name, None) is not None:
            _require_range(name, getattr(estimator, name), 1)
    if isinstance(estimator, KNeighborsClassifier):
        _require_range("n_neighbors", estimator.n_neighbors, 1, row_count + 1)
    if is_classifier(estimator) and not estimator.outputs_2d_:
        _require_equal("_y.shape", estimator._y.shape, (row_count,))
        _require_range("_y", estimator._y, 0, len(estimator.classes_))


@validate_object.register(BaseLibSVM)
def _validate_libsvm(estimator: Any) -> None:
    if not hasattr(estimator, "support_"):
        return
    _require_equal("_sparse", estimator._sparse, False)
    support_count = len(estimator.support_)
    class_count = len(estimator._n_support)
    if estimator._impl in ("c_svc", "nu_svc"):
        _require_range("len(_n_support)", class_count, 2, len(estimator.classes_) + 1)
        _require_range("_n_support", estimator._n_support, 0)
        _require_equal("_n_support.sum()", estimator._n_support.sum(), support_count)
    else:
        _require_equal("len(_n_support)", class_count, 2)
    pair_count = class_count * (class_count - 1) // 2
    _require_equal("_dual_coef_.shape", estimator._dual_coef_.shape, (class_count - 1, support_count))
    _require_equal("_intercept_.shape", estimator._intercept_.shape, (pair_count,))
    if estimator._probA.size or estimator._probB.size or hasattr(estimator, "predict_proba"):
        _require_equal("_probA.shape", estimator._probA.shape, (pair_count,))
        _require_equal("_probB.shape", estimator._probB.shape, (pair_count,))
    if callable(estimator.kernel):
        _require_equal("the training row count", len(estimator._BaseLibSVM__Xfit), estimator.shape_fit_[0])
    if callable(estimator.kernel) or estimator.kernel == "precomputed":
        _require_range("support_", estimator.support_, 0, estimator.shape_fit_[0])
    else:
        expected_shape = (support_count, _get_feature_count(estimator))
        _require_equal("support_vectors_.shape", estimator.support_vectors_.shape, expected_shape)


@validate_object.register(_BaseKMeans)
def _validate_kmeans(estimator: Any) -> None:
    if not hasattr(estimator, "cluster_centers_"):
        return
    cluster_count, feature_count = estimator.cluster_centers_.shape
    _require_range("the cluster count", cluster_count, 1)
    _require_equal("cluster_centers_.shape[1]", feature_count, _get_feature_count(estimator))
    _require_range("_n_threads", estimator._n_threads, 1)


@validate_object.register(np.random.RandomState)
@validate_object.register(np.random.Generator)
def _validate_random_generator(generator: Any) -> None:
    if isinstance(generator, np.random.Generator):
        state = generator.bit_generator.state
    else:
        state = generator.get_state(legacy=False)
    if state["bit_generator"] == "MT19937":
        _require_range("MT19937 pos", state["state"]["pos"], 0, len(state["state"]["key"]) + 1)
