"""Convert estimators that an earlier scikit-learn saved, so that they predict as they did.

scikit-learn does not read its earlier versions' state. Version 1.10 added categorical splits to
``Tree``, which changed its constructor and node layout, and removed the passive-aggressive estimators.
"""

import inspect
import io
import json
import re
from functools import cache
from typing import Any
from zipfile import ZipFile

import numpy as np
import sklearn
from sklearn.base import BaseEstimator
from sklearn.ensemble._forest import BaseForest
from sklearn.tree import BaseDecisionTree
from sklearn.tree._tree import NODE_DTYPE, TREE_LEAF

from neuromtl.errors import InputError

SCHEMA = "schema.json"
#: ``Tree`` allocates 8 bytes per feature, so a damaged count must not reach its constructor.
MAX_FEATURE_COUNT = 1 << 27
SPLIT_LEAF = -1
SPLIT_NUMERIC = 0
#: Each removed class predicted from ``coef_`` and ``intercept_`` with the same code as its replacement.
REPLACEMENT_CLASSES = {"PassiveAggressiveClassifier": "SGDClassifier", "PassiveAggressiveRegressor": "SGDRegressor"}


def migrate_archive(data: bytes) -> bytes:
    """Return skops archive ``data`` converted for the installed scikit-learn; raise InputError if a newer saved it."""
    with ZipFile(io.BytesIO(data)) as archive:
        schema_text = archive.read(SCHEMA)
        saved_version = _find_saved_version(schema_text) or sklearn.__version__
        if _parse_version(saved_version) > _parse_version(sklearn.__version__):
            raise InputError(
                f"it was saved with scikit-learn {saved_version}, and {sklearn.__version__} is installed. "
                "Upgrade scikit-learn"
            )
        if not _parse_version(saved_version) < (1, 10) <= _parse_version(sklearn.__version__):
            return data
        members = {name: archive.read(name) for name in archive.namelist()}
    schema = json.loads(schema_text, object_hook=lambda node: _migrate_node(node, members))
    members[SCHEMA] = json.dumps(schema).encode()
    buffer = io.BytesIO()
    with ZipFile(buffer, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def fill_missing_attributes(value: Any) -> None:
    """If ``value`` is an estimator, set each attribute that was added after it was saved to its default."""
    if not isinstance(value, BaseEstimator):
        return
    defaults = _get_default_parameters(value.__class__)
    if isinstance(value, BaseDecisionTree | BaseForest) and hasattr(value, "n_features_in_"):
        defaults = defaults | {"is_categorical_": None, "_preprocessor": None}
    for name, default in defaults.items():
        if name not in vars(value) and not hasattr(type(value), name):
            setattr(value, name, default)


@cache
def _get_default_parameters(estimator_class: Any) -> dict[str, Any]:
    parameters = inspect.signature(estimator_class).parameters.values()
    return {parameter.name: parameter.default for parameter in parameters if parameter.default is not parameter.empty}


def _find_saved_version(schema_text: bytes) -> str | None:
    # A search avoids parsing the schema, which takes megabytes for a forest.
    match = re.search(rb'"_sklearn_version": \{[^{}]*"content": "\\"([^\\]*)', schema_text)
    return match[1].decode() if match else None


def _parse_version(version: str) -> tuple[int, ...]:
    """Return the major and minor version. A patch release does not change an estimator's state."""
    return tuple(int(number) for number in re.findall(r"\d+", version)[:2])


def _migrate_node(node: dict[str, Any], members: dict[str, bytes]) -> dict[str, Any]:
    if node.get("__loader__") == "TreeNode":
        _migrate_tree(node, members)
    elif node.get("__module__") == "sklearn.linear_model._passive_aggressive":
        node["__module__"] = "sklearn.linear_model._stochastic_gradient"
        node["__class__"] = REPLACEMENT_CLASSES[node["__class__"]]
    return node


def _migrate_tree(node: dict[str, Any], members: dict[str, bytes]) -> None:
    """Add scikit-learn 1.10's categorical fields, all numeric, to a Tree's schema ``node`` and archive ``members``."""
    arguments = node["__reduce__"]["args"]["content"]
    feature_count = json.loads(arguments[0]["content"])
    if not 0 < feature_count <= MAX_FEATURE_COUNT:
        raise ValueError(f"Tree.n_features is {feature_count}; expected 1 to {MAX_FEATURE_COUNT}")
    categories_file = f"n_categories_{feature_count}.npy"
    if categories_file not in members:
        members[categories_file] = _encode_array(np.full(feature_count, -1, np.intp))
    array_node = {"__class__": "ndarray", "__module__": "numpy", "__loader__": "NdArrayNode", "type": "numpy"}
    arguments.append(array_node | {"file": categories_file})

    nodes_file = node["content"]["content"]["nodes"]["file"]
    saved_nodes = np.load(io.BytesIO(members[nodes_file]), allow_pickle=False)
    nodes = np.zeros(saved_nodes.shape, NODE_DTYPE)
    for field in saved_nodes.dtype.names:
        nodes[field] = saved_nodes[field]
    nodes["split_kind"] = np.where(nodes["left_child"] == TREE_LEAF, SPLIT_LEAF, SPLIT_NUMERIC)
    members[nodes_file] = _encode_array(nodes)


def _encode_array(array: np.ndarray) -> bytes:
    buffer = io.BytesIO()
    np.save(buffer, array, allow_pickle=False)
    return buffer.getvalue()
