"""``features=tangent``: connectomes in the tangent space at their cohort's mean."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Annotated, ClassVar, Literal, Self

import numpy as np
import pandas as pd
import torch
from pydantic import Field
from torch import Tensor

from neuromtl.components import Choices
from neuromtl.configs import read_default
from neuromtl.data.cohort import Cohort
from neuromtl.data.views.connectivity import get_region_count, to_edges, to_matrices
from neuromtl.errors import InputError
from neuromtl.features.base import EdgeProperties, Features, Step
from neuromtl.features.imputation import Imputation
from neuromtl.features.pearson import Pearson
from neuromtl.features.spd import compute_logarithm, compute_power, map_eigenvalues
from neuromtl.fits import State
from neuromtl.kernels.algebra import map_blocks, multiply_matrices

#: A cohort with fewer training subjects uses the reference of all training subjects.
MIN_SUBJECTS = 20
GEOMETRIC_ITERATIONS = 50

Shrinkage = Annotated[float, Field(ge=0, lt=1)]


def split_rows_by_cohort(names: list[str], subjects: pd.DataFrame) -> list[Tensor]:
    """Return ``len(names) + 1`` tensors of row indices: one per cohort in ``names``, then one for all other rows."""
    cohort_index = pd.Index(names).get_indexer(subjects["cohort"]) % (len(names) + 1)
    return [torch.from_numpy(np.flatnonzero(cohort_index == index)) for index in range(len(names) + 1)]


def list_separate_cohorts(subjects: pd.DataFrame) -> list[str]:
    """Return the names of the cohorts that have at least ``MIN_SUBJECTS`` and share no target with another cohort."""
    counts = subjects["cohort"].value_counts()
    apart = set(subjects["cohort"][subjects["apart"]]) if "apart" in subjects else set()
    return sorted(apart.intersection(counts.index[counts >= MIN_SUBJECTS]))


@dataclass(frozen=True)
class TangentMap:
    """Maps each subject's correlation matrix ``C`` to the upper triangle of ``logm(R^-1/2 S R^-1/2)``.

    ``S = (1 - shrinkage) C + shrinkage I``. ``R`` is the arithmetic or ``geometric`` training mean of ``S``, per cohort
    for ``list_separate_cohorts``. Missing edges count as 0 and stay missing: imputing them could make ``S`` indefinite.
    """

    name: ClassVar[str] = "tangent"
    shared: ClassVar[bool] = True
    shrinkage: float
    geometric: bool
    #: Whether to append the diagonal.
    diagonal: bool = False

    def learn(self, x: Tensor, subjects: pd.DataFrame) -> State:
        names = list_separate_cohorts(subjects)
        groups = [*split_rows_by_cohort(names, subjects)[:-1], torch.arange(len(x))]
        return {"cohorts": names, "whitening": [self._compute_whitening(x, rows.to(x.device)) for rows in groups]}

    def apply(self, state: State, x: Tensor, subjects: pd.DataFrame) -> Tensor:
        mapped = x.new_empty(len(x), x.shape[1] + self.diagonal * get_region_count(x.shape[1]))
        for whitening, rows in zip(state["whitening"], split_rows_by_cohort(state["cohorts"], subjects), strict=True):
            if len(rows):
                list(
                    map_blocks(partial(self._fill_rows, mapped, x, whitening.to(x)), rows.to(x.device), len(whitening))
                )
        return mapped

    def _fill_rows(self, mapped: Tensor, x: Tensor, whitening: Tensor, rows: Tensor) -> None:
        edges = x[rows]
        logarithms = self._compute_logarithms(edges, whitening)
        mapped[rows, : x.shape[1]] = to_edges(logarithms).masked_fill_(edges.isnan(), torch.nan)
        if self.diagonal:
            missing_mask = to_matrices(edges, torch.nan).isnan().all(2)
            mapped[rows, x.shape[1] :] = logarithms.diagonal(dim1=1, dim2=2).masked_fill(missing_mask, torch.nan)

    def _compute_logarithms(self, edges: Tensor, whitening: Tensor) -> Tensor:
        matrices = to_matrices(edges.nan_to_num(0.0).mul_(1 - self.shrinkage))
        # Both are symmetric, so each side is one product with the stacked matrices.
        for _ in range(2):
            matrices = multiply_matrices(matrices.flatten(0, 1), whitening).view_as(matrices).mT
        return compute_logarithm(matrices)

    def _compute_whitening(self, x: Tensor, rows: Tensor) -> Tensor:
        size = get_region_count(x.shape[1])
        total = sum(map_blocks(lambda block: x[block].nansum(0).double(), rows, size))
        reference = to_matrices((torch.as_tensor(total) * (1 - self.shrinkage) / len(rows))[None])[0]
        # The geometric mean is the reference at which the logarithms average to zero.
        step_size = 1.0
        previous_distance = math.inf
        for _ in range(GEOMETRIC_ITERATIONS if self.geometric else 0):
            whitening = compute_power(reference, -0.5).to(x)
            sums = map_blocks(lambda block, w=whitening: self._compute_logarithms(x[block], w).sum(0), rows, size)  # type: ignore[misc]
            mean = torch.as_tensor(sum(sums)).double() / len(rows)
            distance = float(mean.norm()) / size**0.5
            if distance > previous_distance:
                step_size /= 2
            previous_distance = distance
            root = compute_power(reference, 0.5)
            reference = root @ map_eigenvalues(step_size * mean, torch.exp) @ root
            if distance < torch.finfo(x.dtype).eps ** 0.5:
                break
        return compute_power(reference, -0.5)


class CohortCentring:
    """Subtracts the training mean (a large cohort's own if it shares no target with another), and sets NaN to 0."""

    name = "centring"
    shared = True

    def learn(self, x: Tensor, subjects: pd.DataFrame) -> State:
        names = list_separate_cohorts(subjects)
        parts = (*(x[rows] for rows in split_rows_by_cohort(names, subjects)[:-1]), x)
        return {"cohorts": names, "means": torch.stack([Imputation().learn(part, subjects)["mean"] for part in parts])}

    def apply(self, state: State, x: Tensor, subjects: pd.DataFrame) -> Tensor:
        cohort_index = pd.Index(state["cohorts"]).get_indexer(subjects["cohort"])
        return state["means"].to(x)[torch.tensor(cohort_index, device=x.device)].neg_().add_(x).nan_to_num_(0.0)


class Span:
    """Projects on an orthonormal basis of the training subjects' feature vectors: at most one column per subject."""

    name = "span"

    def learn(self, x: Tensor, subjects: pd.DataFrame) -> State:
        values, vectors = torch.linalg.eigh(multiply_matrices(x, x.T).double())
        nonzero_mask = values > values[-1] * 100 * torch.finfo(x.dtype).eps
        # An eigenvector's sign is arbitrary, and a network's initialisation is not invariant to it.
        vectors = vectors * vectors.gather(0, vectors.abs().argmax(0, keepdim=True)).sign()
        return {"basis": multiply_matrices((vectors[:, nonzero_mask] / values[nonzero_mask].sqrt()).T.flip(0).to(x), x)}

    def apply(self, state: State, x: Tensor, subjects: pd.DataFrame) -> Tensor:
        return multiply_matrices(x, state["basis"].to(x).T)


class Tangent(Features):
    name: ClassVar[str] = "tangent"

    shrinkage: Choices[Shrinkage] = read_default("features/tangent", "shrinkage")
    reference: Literal["arithmetic", "geometric"] = read_default("features/tangent", "reference")
    span: bool = read_default("features/tangent", "span")

    def get_variants(self) -> list[Self]:
        values = self.shrinkage if isinstance(self.shrinkage, tuple) else (self.shrinkage,)
        return [self.model_copy(update={"shrinkage": value}) for value in values]

    def adapt_to_cohort(self, cohort: Cohort) -> tuple[Features, list[str]]:
        if not cohort.weights:
            return self, []
        note = "Weights have no tangent space, so they are used untransformed (features=pearson)."
        return Pearson(**self.model_dump(include=set(Pearson.model_fields))), [note]

    def check(self, cohort: Cohort) -> None:
        super().check(cohort)
        if cohort.regions is None:
            raise InputError(f"features={self.name} needs connectomes, but the input is tabular. Use features=pearson.")

    def describe_edges(self) -> EdgeProperties:
        warning = "Tangent features mix a whole connectome into each edge, so an edge is not that pair's correlation."
        return EdgeProperties(is_one_to_one=not self.last_steps(), warning=warning)

    def first_steps(self) -> list[Step]:
        assert not isinstance(self.shrinkage, tuple), "shrinkage is a grid; expected one value"
        return [TangentMap(self.shrinkage, self.reference == "geometric"), CohortCentring()]

    def last_steps(self) -> list[Step]:
        return [Span()] if self.span else []

    def to_edges(self, state: State, values: Tensor, edges: int) -> Tensor:
        values = super().to_edges(state, values, edges)
        return multiply_matrices(values, state[Span.name]["basis"].to(values)) if self.span else values
