"""``model=sklearn``: any scikit-learn estimator, cloned for each task."""

from typing import Any, ClassVar, Self

import numpy as np
from pydantic import PrivateAttr

from neuromtl import sklearn_objects
from neuromtl.data.cohort import Cohort
from neuromtl.errors import InputError
from neuromtl.fits import State
from neuromtl.models.per_task import PerTaskModel
from neuromtl.tasks import Task

#: Probabilities are clipped to this distance from 0 and 1, so that their logits are finite.
MIN_PROBABILITY = 1e-3


class SklearnModel(PerTaskModel):
    """A scikit-learn model, cloned for each task. ``estimator`` is a class name, or a list of them for a pipeline."""

    name: ClassVar[str] = "sklearn"

    estimator: str | tuple[str, ...]
    parameters: dict[str, Any] | None = None

    _template: Any = PrivateAttr(None)

    @classmethod
    def from_sklearn(cls, estimator: Any) -> Self:
        if not all(hasattr(estimator, method) for method in ("fit", "predict", "get_params")):
            raise InputError(f"Invalid model={estimator!r}; expected a name, a Model or an estimator that predicts.")
        parameters = sklearn_objects.describe_parameters(estimator, estimator.get_params(deep=False))
        model = cls(estimator=type(estimator).__name__, parameters=parameters)
        model._template = estimator
        return model

    def check(self, cohort: Cohort) -> None:
        if self._template is None:
            self._template = sklearn_objects.make_estimator(self.estimator, self.parameters, "model")
        if not hasattr(self._template, "predict"):
            raise InputError(f"model.estimator={self.estimator} has no predict method. Use it as features.estimator.")
        if (tag := sklearn_objects.get_estimator_type(self._template)) not in ("classifier", "regressor", None):
            raise InputError(
                f"model.estimator={self.estimator} has the type {tag!r}, which is neither a classifier nor a "
                "regressor. Use a supervised estimator, such as SVC or SVR."
            )
        for task in cohort.tasks:
            if not task.kind.is_classification:
                sklearn_objects.check_continuous(self._template, task.name)

    def fit(self, x: np.ndarray, y: np.ndarray, task: Task, seed: int) -> State:
        with sklearn_objects.translate_errors("model"):
            return {"estimator": sklearn_objects.clone_with_seed(self._template, seed).fit(x, y)}

    def score(self, state: State, x: np.ndarray) -> np.ndarray:
        estimator = state["estimator"]
        with sklearn_objects.translate_errors("model"):
            if hasattr(estimator, "decision_function"):
                return estimator.decision_function(x)
            if hasattr(estimator, "predict_proba"):
                probability = estimator.predict_proba(x)[:, 1].clip(MIN_PROBABILITY, 1 - MIN_PROBABILITY)
                return np.log(probability / (1 - probability))
            return estimator.predict(x)

    def slopes(self, state: State) -> np.ndarray | None:
        return sklearn_objects.extract_linear_weights(state["estimator"])
