"""``features=pretrained``: a saved model's feature pipeline, with its learned state frozen."""

from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
from pydantic import PrivateAttr
from torch import Tensor

from neuromtl.data.cohort import Cohort
from neuromtl.errors import InputError
from neuromtl.features.base import EdgeProperties, Features
from neuromtl.features.covariates import check_pretrained_covariates
from neuromtl.features.pipeline import list_covariate_entries
from neuromtl.fits import State


class Pretrained(Features):
    name: ClassVar[str] = "pretrained"

    _source: Features = PrivateAttr()
    _state: State = PrivateAttr()
    _cached_pair: tuple[Tensor, Tensor] | None = PrivateAttr(None)

    def attach_source(self, source: Features, state: State) -> Self:
        """Return a copy that applies the pipeline ``source`` with its learned ``state``."""
        features = self.model_copy()
        features._source = source
        features._state = state
        features._cached_pair = None
        return features

    def read(self, cohort: Cohort) -> np.ndarray:
        return self._source.read(cohort)

    def get_extra_inputs(self, cohort: Cohort) -> list[np.ndarray]:
        return self._source.get_extra_inputs(cohort)

    def learn(
        self, edges: Tensor, subjects: pd.DataFrame, train: Tensor, steps: slice = slice(None)
    ) -> tuple[State, Tensor]:
        if steps.start:
            return {}, edges
        # Nothing is learned, so every fold shares one matrix and one pass through the frozen experts.
        if self._cached_pair is None or self._cached_pair[0] is not edges:
            self._cached_pair = edges, self._source.apply(self._state, edges, subjects)
        return self._state, self._cached_pair[1]

    def to_edges(self, state: State, values: Tensor, edges: int) -> Tensor:
        return self._source.to_edges(state, values, edges)

    def check(self, cohort: Cohort) -> None:
        if self.combat or self.confounds or self.covariates:
            received = {key: value for key in ("combat", "confounds", "covariates") if (value := getattr(self, key))}
            raise InputError(f"features=pretrained cannot add steps, but got {received}. Remove these features.* keys.")
        check_pretrained_covariates(cohort, list_covariate_entries(self._source))

    def describe_edges(self) -> EdgeProperties:
        return EdgeProperties(is_one_to_one=True, warning=self._source.describe_edges().warning)

    def serialize(self) -> dict[str, Any]:
        return self._source.serialize()
