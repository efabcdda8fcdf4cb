"""``features=tangent_views``: the concatenation of several tangent representations of a connectome."""

from dataclasses import dataclass
from typing import Annotated, ClassVar, Self

import pandas as pd
import torch
from pydantic import Field, NonNegativeFloat
from torch import Tensor

from neuromtl.configs import read_default
from neuromtl.data.views.connectivity import get_region_count
from neuromtl.features.base import Step
from neuromtl.features.tangent import CohortCentring, Shrinkage, Tangent, TangentMap
from neuromtl.fits import State


@dataclass(frozen=True)
class TangentMaps:
    """Maps connectomes to a tangent space for each of ``maps``; concatenates all the edges, then all diagonals."""

    name: ClassVar[str] = "views"
    shared: ClassVar[bool] = True
    maps: tuple[TangentMap, ...]

    def learn(self, x: Tensor, subjects: pd.DataFrame) -> State:
        return {"maps": [step.learn(x, subjects) for step in self.maps]}

    def apply(self, state: State, x: Tensor, subjects: pd.DataFrame) -> Tensor:
        mapped = [step.apply(learned, x, subjects) for step, learned in zip(self.maps, state["maps"], strict=True)]
        return torch.cat([part[:, : x.shape[1]] for part in mapped] + [part[:, x.shape[1] :] for part in mapped], 1)


@dataclass(frozen=True)
class ViewScaling:
    """Rescales centred edges and diagonals of ``view_count`` tangent spaces; appends ``magnitudes`` if nonzero.

    A magnitude is the edge's absolute z-score divided by the subject's mean one, so a linear model can detect that
    cases vary more than controls. ``diagonal`` and ``magnitudes`` are total variances relative to that of the edges.
    """

    name: ClassVar[str] = "balance"
    shared: ClassVar[bool] = True
    view_count: int
    diagonal: float
    magnitudes: float

    def learn(self, x: Tensor, subjects: pd.DataFrame) -> State:
        # Each view has a column for every pair of regions and for every region: the edges of one more region.
        region_total = get_region_count(x.shape[1] // self.view_count) - 1
        edge_count = x.shape[1] // self.view_count - region_total
        sizes = [edge_count] * self.view_count + [region_total] * self.view_count
        squares = torch.stack([part.norm() ** 2 for part in x.split(sizes, 1)]).clamp(min=1e-30)
        total = squares[: self.view_count].mean()
        fractions = squares.new_tensor([1.0] * self.view_count + [self.diagonal] * self.view_count) / self.view_count
        gain = (fractions * total / squares).sqrt().repeat_interleave(torch.tensor(sizes, device=x.device))
        state: State = {"edges": edge_count, "gain": gain}
        if self.magnitudes:
            edge_sums = self._sum_edge_views(state, x * gain)
            norms = edge_sums.norm(dim=0)
            state["inverse_spread"] = (1 / norms).where(norms > 1e-6 * norms.mean(), 0.0)
            magnitudes = self._compute_magnitudes(state, edge_sums)
            state["mean"] = magnitudes.mean(0)
            state["scale"] = (self.magnitudes * total).sqrt() / magnitudes.sub_(state["mean"]).norm().clamp(min=1e-15)
        return state

    def apply(self, state: State, x: Tensor, subjects: pd.DataFrame) -> Tensor:
        x = x * state["gain"].to(x)
        if not self.magnitudes:
            return x
        magnitudes = self._compute_magnitudes(state, self._sum_edge_views(state, x))
        return torch.cat([x, magnitudes.sub_(state["mean"].to(x)).mul_(state["scale"].to(x))], 1)

    def _sum_edge_views(self, state: State, x: Tensor) -> Tensor:
        return x[:, : self.view_count * state["edges"]].unflatten(1, (self.view_count, -1)).sum(1)

    def _compute_magnitudes(self, state: State, edge_sums: Tensor) -> Tensor:
        magnitudes = edge_sums.abs_().mul_(state["inverse_spread"].to(edge_sums))
        return magnitudes.div_(magnitudes.mean(1, keepdim=True).clamp(min=1e-15))


class TangentViews(Tangent):
    """Concatenates tangent-space edges and diagonals for every ``shrinkage``, and the edges' absolute z-scores.

    ``diagonal`` and ``magnitudes`` set the total variance of the last two parts, as a fraction of that of the edges.
    """

    name: ClassVar[str] = "tangent_views"

    shrinkage: Annotated[tuple[Shrinkage, ...], Field(min_length=1)] = read_default(
        "features/tangent_views", "shrinkage"
    )
    diagonal: NonNegativeFloat = read_default("features/tangent_views", "diagonal")
    magnitudes: NonNegativeFloat = read_default("features/tangent_views", "magnitudes")

    def get_variants(self) -> list[Self]:
        return [self]

    def estimate_feature_count(self, edge_count: int) -> int:
        return edge_count * (len(self.shrinkage) + bool(self.magnitudes))

    def first_steps(self) -> list[Step]:
        maps = tuple(TangentMap(value, self.reference == "geometric", diagonal=True) for value in self.shrinkage)
        return [TangentMaps(maps), CohortCentring(), ViewScaling(len(maps), self.diagonal, self.magnitudes)]

    def to_edges(self, state: State, values: Tensor, edges: int) -> Tensor:
        """Map ``[n, feature]`` ``values`` to ``[n, edges]``: sum each edge over shrinkages, and drop other columns."""
        values = super().to_edges(state, values, edges)
        return values[:, : len(self.shrinkage) * edges].unflatten(1, (-1, edges)).sum(1)
