"""``features=sklearn``: a scikit-learn transformer or selector, fitted in each training set."""

from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
import torch
from pydantic import PrivateAttr
from torch import Tensor

from neuromtl import sklearn_objects
from neuromtl.data.cohort import Cohort
from neuromtl.data.regions.atlas import Regions
from neuromtl.errors import InputError
from neuromtl.features.base import Features, Step
from neuromtl.fits import State


@dataclass(frozen=True)
class TransformerStep:
    name: ClassVar[str] = "sklearn"
    features: "SklearnFeatures"

    def learn(self, x: Tensor, subjects: pd.DataFrame) -> State:
        try:
            return {
                "transformer": sklearn_objects.clone_with_seed(self.features.get_template(), 0).fit(_copy_to_array(x))
            }
        except (TypeError, ValueError) as error:
            raise InputError(
                f"features=sklearn failed in {self.features.estimator}.fit(X): {error}. It is fitted without labels; "
                "if it needs them, put it in a scikit-learn Pipeline with a predictor, and pass that as the model."
            ) from error

    def apply(self, state: State, x: Tensor, subjects: pd.DataFrame) -> Tensor:
        with sklearn_objects.translate_errors("features"):
            output = state["transformer"].transform(_copy_to_array(x))
        return torch.from_numpy(np.array(output.toarray() if hasattr(output, "toarray") else output, order="C")).to(x)


class SklearnFeatures(Features):
    """Wraps a scikit-learn transformer (fitted without targets) or selector (fitted per task; the union is kept)."""

    name: ClassVar[str] = "sklearn"

    estimator: str | tuple[str, ...]
    parameters: dict[str, Any] | None = None
    #: Whether ``estimator`` is a selector. If None, that is inferred from its methods.
    selector: bool | None = None

    _template: Any = PrivateAttr(None)

    @classmethod
    def from_sklearn(cls, transformer: Any) -> Self:
        if not (hasattr(transformer, "transform") and hasattr(transformer, "get_params")):
            raise InputError(f"features={transformer!r} is invalid; expected a name, Features or sklearn transformer.")
        features = cls(
            estimator=type(transformer).__name__,
            parameters=sklearn_objects.describe_parameters(transformer, transformer.get_params(False)),
        )
        features._template = transformer
        return features

    def get_template(self) -> Any:
        if self._template is None:
            self._template = sklearn_objects.make_estimator(self.estimator, self.parameters, "features")
        return self._template

    @property
    def is_selector(self) -> bool:
        return hasattr(self.get_template(), "get_support") if self.selector is None else self.selector

    def serialize(self) -> dict[str, Any]:
        return {**self.describe(), "selector": self.is_selector}

    def check(self, cohort: Cohort) -> None:
        super().check(cohort)
        if not hasattr(self.get_template(), "transform"):
            raise InputError(f"features.estimator={self.estimator} has no transform method. Use it as the model.")
        for task in cohort.tasks:
            if self.is_selector and not task.kind.is_classification:
                sklearn_objects.check_continuous(self.get_template(), task.name)

    def last_steps(self) -> list[Step]:
        return [] if self.is_selector else [TransformerStep(self)]

    def select(self, x: Tensor, targets: Tensor, regions: Regions | None) -> Tensor:
        keep_mask = np.zeros(x.shape[1], bool)
        for target in targets.T:
            train_mask = ~target.isnan()
            with sklearn_objects.translate_errors("features"):
                selector = sklearn_objects.clone_with_seed(self.get_template(), 0)
                keep_mask |= selector.fit(_copy_to_array(x.cpu()[train_mask]), target[train_mask].numpy()).get_support()
        return torch.from_numpy(keep_mask)


def _copy_to_array(x: Tensor) -> np.ndarray:
    """Return a float64 copy of ``x``: a transformer may modify its input, and a saved model predicts in float64."""
    return x.cpu().numpy().astype(float)
