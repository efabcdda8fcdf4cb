"""A plug-in with a step, a selector and a model.

After ``pip install examples/plugin``:

    neuromtl-train features=strength model=ridge
    neuromtl-train features=strongest features.count=20 model=mean_difference
"""

from typing import ClassVar

import torch
from pydantic import PositiveInt

from neuromtl.data.views.connectivity import to_matrices
from neuromtl.features.base import Features
from neuromtl.models.per_task import PerTaskModel


class StrengthStep:
    """From edges to each region's mean connection, less its mean in the training subjects."""

    name = "strength"

    def learn(self, x, subjects):
        return {"mean": to_matrices(x, 0.0).mean(-1).mean(0)}

    def apply(self, state, x, subjects):
        return to_matrices(x, 0.0).mean(-1) - state["mean"].to(x)


class Strength(Features):
    name: ClassVar[str] = "strength"

    def last_steps(self):
        return [StrengthStep()]


class Strongest(Features):
    """For each task, the ``count`` edges that correlate most with its target."""

    name: ClassVar[str] = "strongest"

    count: PositiveInt = 10

    def select(self, x, targets, regions):
        kept = torch.zeros(x.shape[1], dtype=torch.bool)
        # A target is NaN for everyone but the task's training subjects.
        for target in targets.T:
            known = ~target.isnan()
            edges, y = x.cpu()[known].double(), target[known]
            correlation = torch.cosine_similarity(edges - edges.mean(0), (y - y.mean())[:, None], dim=0)
            kept[correlation.abs().argsort(descending=True)[: self.count]] = True
        return kept


class MeanDifference(PerTaskModel):
    """A line along each feature's covariance with the target. For two classes, that joins their means."""

    name: ClassVar[str] = "mean_difference"

    def fit(self, x, y, task, seed):
        direction = (y - y.mean()) @ x
        along = (x - x.mean(0)) @ direction
        weights = direction * (along @ y) / (along @ along)
        return {"weights": weights, "intercept": y.mean() - x.mean(0) @ weights}

    def score(self, state, x):
        return x @ state["weights"] + state["intercept"]

    def slopes(self, state):
        return state["weights"]
