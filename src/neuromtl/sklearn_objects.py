"""Creation of scikit-learn objects from config values, and their description in JSON types."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pickle import PicklingError
from types import CodeType, FunctionType, MethodType
from typing import Any

import numpy as np

from neuromtl.errors import InputError
from neuromtl.object_hashing import ObjectHasher, compute_class_digest, is_library_function

#: The values of a selector's ``score_func`` that a config accepts.
SCORE_FUNCTIONS = ("f_regression", "f_classif", "r_regression", "mutual_info_regression", "mutual_info_classif")
#: The key, among an estimator's described parameters, of the digest of its code and other state.
DIGEST_KEY = "$digest"


def make_estimator(names: str | tuple[str, ...], parameters: Mapping[str, Any] | None, key: str) -> Any:
    """Return an unfitted estimator of class ``names`` (a pipeline for a tuple), or raise InputError citing ``key``."""
    from sklearn.pipeline import make_pipeline
    from sklearn.utils import all_estimators

    classes = dict(all_estimators())
    for name in [names] if isinstance(names, str) else names:
        if name not in classes:
            raise InputError(f"{key}.estimator={name} is not a scikit-learn estimator. Use a class name, such as SVR.")
    with translate_errors(key):
        estimator = classes[names]() if isinstance(names, str) else make_pipeline(*(classes[name]() for name in names))
        # f_regression equals the default f_classif for two classes, and also supports a continuous target.
        values = dict.fromkeys(_find_class_score_parameters(estimator), "f_regression") | dict(parameters or {})
        functions = {name: _get_score_function(value) for name, value in values.items() if name.endswith("score_func")}
        return estimator.set_params(**values | functions)


def _get_score_function(name: Any) -> Any:
    from sklearn import feature_selection

    if name not in SCORE_FUNCTIONS:
        raise InputError(f"Unknown score_func={name}; expected one of {', '.join(SCORE_FUNCTIONS)}.")
    return getattr(feature_selection, name)


def _find_class_score_parameters(estimator: Any) -> list[str]:
    return [
        name
        for name, value in estimator.get_params().items()
        if name.endswith("score_func") and getattr(value, "__name__", None) in ("f_classif", "chi2")
    ]


def get_estimator_type(estimator: Any) -> str | None:
    """Return the tag ``estimator_type``, such as ``classifier``, or None if ``estimator`` has no tags."""
    return estimator.__sklearn_tags__().estimator_type if hasattr(estimator, "__sklearn_tags__") else None


def check_continuous(estimator: Any, task: str) -> None:
    """Raise ``InputError`` if ``estimator`` would treat the values of the continuous ``task`` as class labels."""
    if get_estimator_type(estimator) == "classifier":
        raise InputError(f"{type(estimator).__name__} is a classifier, but task {task} is continuous. Use a regressor.")
    if names := _find_class_score_parameters(estimator):
        raise InputError(f"{names[0]} compares classes, but task {task} is continuous. Use score_func=f_regression.")


def extract_linear_weights(estimator: Any) -> np.ndarray | None:
    """Return ``[feature]`` ``coef_``, mapped back through StandardScalers and selectors; None for any other model."""
    from sklearn.preprocessing import StandardScaler

    estimator = getattr(estimator, "best_estimator_", estimator)
    if not hasattr(estimator, "steps"):
        return np.ravel(estimator.coef_) if hasattr(estimator, "coef_") else None
    *transformers, predictor = (step for _, step in estimator.steps if step not in (None, "passthrough"))
    weights = extract_linear_weights(predictor)
    for step in reversed(transformers):
        if weights is not None and type(step) is StandardScaler:
            weights = weights / step.scale_ if step.with_std else weights
        elif weights is not None and hasattr(step, "get_support"):
            weights = step.inverse_transform(weights[None])[0]
        else:
            return None
    return weights


def clone_with_seed(estimator: Any, seed: int) -> Any:
    """Return an unfitted clone of ``estimator`` in which every unset ``random_state`` is ``seed``."""
    from sklearn.base import clone

    copy = clone(estimator)
    unset = [name for name, value in copy.get_params().items() if name.endswith("random_state") and value is None]
    return copy.set_params(**dict.fromkeys(unset, seed % 2**32))


def convert_to_json(value: Any) -> Any:
    """Return ``value`` in JSON types. Arrays, functions and lists of over 16 items become the string "NAME DIGEST"."""
    value = value.item() if isinstance(value, np.generic) else value
    if value is None or isinstance(value, bool | int | str):
        return value
    if isinstance(value, float):
        return float(value) if abs(value) < float("inf") else str(value)
    if isinstance(value, Mapping):
        return {str(name): convert_to_json(part) for name, part in value.items()}
    if isinstance(value, list | tuple) and len(value) <= 16:
        return [convert_to_json(part) for part in value]
    if hasattr(value, "get_params") and not isinstance(value, type):
        return {type(value).__name__: describe_parameters(value, value.get_params(deep=False))}
    name = value.__qualname__ if isinstance(value, FunctionType | MethodType) else type(value).__name__
    return f"{name} {_hash_object(value)[:8]}"


def describe_parameters(instance: Any, parameters: Mapping[str, Any]) -> dict[str, Any]:
    """Return ``parameters`` as JSON types, plus ``$digest`` if ``instance`` has a custom class or clone method."""
    from sklearn.base import BaseEstimator

    default_clone = BaseEstimator.__sklearn_clone__
    if getattr(type(instance), "__sklearn_clone__", default_clone) is default_clone:
        digest = compute_class_digest(instance)
    else:
        # Such a clone can keep fitted state, as that of a FrozenEstimator does.
        digest = ObjectHasher().compute_digest(instance)
    return convert_to_json(parameters) | ({DIGEST_KEY: digest[:8]} if digest else {})


def _hash_object(value: Any) -> str:
    """Return joblib's hash of ``value``, which saved runs record, if complete and reproducible; else ObjectHasher's."""
    import joblib

    hasher = ObjectHasher()
    digest = hasher.compute_digest(value)
    if code := getattr(value, "__code__", None):
        # The repr of a nested code object holds an address, and that of a set depends on the hash seed.
        is_reproducible = not any(isinstance(constant, CodeType | frozenset) for constant in code.co_consts)
        if isinstance(value, FunctionType) and is_library_function(value) and is_reproducible:
            return joblib.hash((code.co_code, repr(code.co_consts), code.co_names))
    elif hasher.matches_pickle:
        with suppress(PicklingError, TypeError):
            return joblib.hash(value)
    return digest


@contextmanager
def translate_errors(key: str) -> Iterator[None]:
    """Re-raise a TypeError or ValueError as an ``InputError`` naming the config group ``key``, such as ``model``."""
    try:
        yield
    except InputError:
        raise
    except (TypeError, ValueError) as error:
        raise InputError(f"{key}=sklearn: {error}") from error
