"""``features=log_views``: several representations of each subject's scans, independent of all other subjects."""

from collections import defaultdict
from dataclasses import dataclass, replace
from functools import partial
from typing import Annotated, Any, ClassVar, NamedTuple, Self

import numpy as np
import pandas as pd
import torch
from pydantic import BeforeValidator, Field, NonNegativeFloat
from torch import Tensor

from neuromtl.configs import read_default
from neuromtl.data.cache import Arrays, CacheKey, map_or_write
from neuromtl.data.cache_parts import SharedParts
from neuromtl.data.cohort import Cohort, Input
from neuromtl.data.large_arrays import is_large, register_map, release_mapped_pages, split_rows
from neuromtl.data.views.logarithms import compute_logarithms
from neuromtl.data.views.series import AMPLITUDE, AUTOCORRELATION, SCALED_VOLUMES
from neuromtl.features.base import EdgeProperties, Features, Step
from neuromtl.features.imputation import Imputation
from neuromtl.features.tangent import CohortCentring, Span
from neuromtl.fits import State
from neuromtl.hashing import compute_digest
from neuromtl.kernels.algebra import BLOCK_VALUES, multiply_matrices

Shrinkages = Annotated[
    tuple[Annotated[float, Field(gt=0, lt=1)], ...],
    BeforeValidator(lambda value: value if isinstance(value, list | tuple) else (value,)),
    Field(min_length=1),
]
EDGES = "edges"
MAGNITUDES = "magnitudes"
DIAGONAL = "diagonal"
WEIGHTS = "weights"
TABULAR = "plain"
#: The name under which the views of a connectome are scored together.
CONNECTIVITY = "connectivity"
SERIES_VIEWS = (SCALED_VOLUMES, AUTOCORRELATION, AMPLITUDE)
#: The norm of a view whose ``weight`` is 1. It is about that of the logarithm's edges, a good scale for a network.
VIEW_NORM = 8.0


class View(NamedTuple):
    """``size`` adjacent feature columns of one kind, ``name``, computed from the cohort input at index ``input``.

    ``weight`` is their relative squared norm. The kind ``scaled_volumes`` is edges of series with equal-norm volumes.
    """

    input: int
    name: str
    size: int
    weight: float


@dataclass(frozen=True)
class VarianceScaling:
    """Standardises the columns that are not derived from correlations, with their training means and variances.

    Tabular features are scaled individually, and all edge weights of a connectome (such as counts) by one factor.
    """

    name: ClassVar[str] = "scales"
    shared: ClassVar[bool] = True
    layout: tuple[View, ...]

    def learn(self, x: Tensor, subjects: pd.DataFrame) -> State:
        parts = []
        for view, columns in zip(self.layout, _split_columns(self.layout), strict=True):
            if view.name in (TABULAR, WEIGHTS):
                values = x[:, columns]
                mean = Imputation().learn(values, subjects)["mean"]
                variance = (values - mean).square().nanmean(0)
                std = (variance if view.name == TABULAR else variance.nanmean()).sqrt()
                gain = VIEW_NORM * (view.weight / view.size) ** 0.5 / std
                parts.append((columns, mean, gain.where(std > 1e-6 * mean.abs(), 0.0)))
        return dict(zip(("columns", "mean", "gain"), map(torch.cat, zip(*parts, strict=True)), strict=True))

    def apply(self, state: State, x: Tensor, subjects: pd.DataFrame) -> Tensor:
        columns = state["columns"].to(x.device)
        scaled = (x[:, columns] - state["mean"].to(x)) * state["gain"].to(x)
        return x.index_copy(1, columns, scaled.nan_to_num_(0.0))


class LogViews(Features):
    """The edges of the connectome's matrix logarithm, concatenated with other kinds of columns ("views").

    Each view of correlations or series is centred and scaled to a fixed norm within its subject, so it is the same in
    every fold. The numeric keys below, except ``shrinkage``, are squared norms relative to the edges'; 0 omits a view.

    Attributes:
        shrinkage: the weight of the identity matrix, mixed in before the logarithm. Several values are concatenated.
        scaled_volumes: for time series, correlate them after scaling every volume to the same norm.
        magnitudes, diagonal: for the edges' absolute values, and for the diagonal of the logarithm.
        autocorrelation, amplitude: for each region's lag-1 autocorrelation, and for its log SD.
        other_inputs: for each input after the first; it multiplies the squared norms of that input's views.
        span: project on the span of the training subjects' features, which makes a neural network far smaller.
        layout: the views that the cohort supports, set by ``adapt_to_cohort``.
    """

    name: ClassVar[str] = "log_views"

    shrinkage: Shrinkages = read_default("features/log_views", "shrinkage")
    scaled_volumes: bool = read_default("features/log_views", "scaled_volumes")
    magnitudes: NonNegativeFloat = read_default("features/log_views", "magnitudes")
    diagonal: NonNegativeFloat = read_default("features/log_views", "diagonal")
    autocorrelation: NonNegativeFloat = read_default("features/log_views", "autocorrelation")
    amplitude: NonNegativeFloat = read_default("features/log_views", "amplitude")
    other_inputs: NonNegativeFloat = read_default("features/log_views", "other_inputs")
    span: bool = read_default("features/log_views", "span")
    layout: tuple[View, ...] = Field((), exclude=True)

    def adapt_to_cohort(self, cohort: Cohort) -> tuple[Self, list[str]]:
        layout: list[View] = []
        notes = []
        for index, (title, data) in enumerate(cohort.inputs.items()):
            scale = self.other_inputs if index else 1.0
            views = (View(index, name, size, scale * weight) for name, size, weight in self._list_views(data))
            layout += [view for view in views if view.weight]
            missing = [name for name in SERIES_VIEWS if getattr(self, name) and not data.has_view(name).all()]
            if scale and missing and data.basis == "partial":
                cause = "standardised series" if missing == [AMPLITUDE] else "matrices"
                suffix = f" of {title}" if len(cohort.inputs) > 1 else ""
                names = ", ".join(missing).replace("_", " ")
                notes.append(f"Left out of the features{suffix}, since {cause} cannot give them: {names}.")
        return self.model_copy(update={"layout": tuple(layout)}), notes

    def _list_views(self, data: Input) -> list[tuple[str, int, float]]:
        edge_count = data.edges.shape[1]
        if data.regions is None or data.weights:
            return [(WEIGHTS if data.weights else TABULAR, edge_count, 1.0)]
        edge_view = SCALED_VOLUMES if self.scaled_volumes and data.has_view(SCALED_VOLUMES).all() else EDGES
        return [
            *[(edge_view, edge_count, 1 / len(self.shrinkage))] * len(self.shrinkage),
            (MAGNITUDES, edge_count, self.magnitudes),
            (DIAGONAL, len(data.regions), self.diagonal),
            *((name, len(data.regions), getattr(self, name)) for name in SERIES_VIEWS[1:] if data.has_view(name).all()),
        ]

    def get_extra_inputs(self, cohort: Cohort) -> list[np.ndarray]:
        inputs = list(cohort.inputs.values())
        others = [inputs[index].edges for index in self.list_secondary_inputs()]
        return others + [inputs[view.input].views[view.name] for view in self.layout if view.name in SERIES_VIEWS]

    def get_supported_mask(self, cohort: Cohort) -> np.ndarray:
        inputs = list(cohort.inputs.values())
        supported = super().get_supported_mask(cohort)
        for index in self.list_secondary_inputs():
            supported &= index < len(inputs) and inputs[index].present_mask
        for view in self.layout:
            supported &= view.input < len(inputs) and (
                view.name not in SERIES_VIEWS or inputs[view.input].has_view(view.name)
            )
        return supported

    def read(self, cohort: Cohort) -> np.ndarray:
        shape = (len(cohort), self.estimate_feature_count(0))
        cache = cohort.primary_input.cache
        if cache is None or not is_large(4 * shape[0] * shape[1]):
            return self._compute_features(list(cohort.inputs.values()))
        release_mapped_pages()
        digest = compute_digest(np.ascontiguousarray(values).data for values in self._list_source_arrays(cohort))
        key = CacheKey(cache, f"{self.name} {self.layout} {self.shrinkage} {digest}", ())
        parts = SharedParts(key.get_parts_directory(), list(split_rows(*shape)), partial(self._compute_part, cohort))
        label = f"Computing the features of {len(cohort):,} subjects"
        values = map_or_write(
            key, shape, lambda: (part["x"] for part in parts.iter_parts(label)), parts.contribute_parts
        )
        release_mapped_pages()
        return register_map(values)

    def _list_source_arrays(self, cohort: Cohort) -> list[np.ndarray]:
        """Return the ``[subject, ...]`` arrays that the features are computed from."""
        primary = [] if self.layout[0].name == SCALED_VOLUMES else [cohort.edges]
        return primary + self.get_extra_inputs(cohort)

    def _compute_part(self, cohort: Cohort, rows: slice) -> Arrays:
        """Return the features of ``rows`` under the key ``x``, without caching their logarithms."""
        inputs = []
        for data in cohort.inputs.values():
            views = {name: view[rows] for name, view in data.views.items()}
            inputs.append(replace(data, edges=data.edges[rows], views=views, cache=None))
        return {"x": self._compute_features(inputs)}

    def _compute_features(self, inputs: list[Input]) -> np.ndarray:
        x = torch.empty(len(inputs[0].edges), self.estimate_feature_count(0))
        blocks = list(zip(self.layout, x.split([view.size for view in self.layout], 1), strict=True))
        for index, data in enumerate(inputs):
            if input_blocks := [(view, block) for view, block in blocks if view.input == index]:
                self._fill_blocks(data, input_blocks)
        return x.numpy()

    def _fill_blocks(self, data: Input, blocks: list[tuple[View, Tensor]]) -> None:
        edge_view, edge_block = blocks[0]
        edge_count = data.edges.shape[1]
        if edge_view.name in (TABULAR, WEIGHTS):
            # Counts span orders of magnitude. arcsinh is logarithmic for those, and nearly linear for small weights.
            edge_block.copy_(torch.from_numpy(data.edges if edge_view.name == TABULAR else np.arcsinh(data.edges)))
            return
        edges = data.edges if edge_view.name == EDGES else data.views[edge_view.name]
        source = compute_logarithms(edges, self.shrinkage, data.cache)
        step = max(1, BLOCK_VALUES // 8 // edge_count)
        for rows in (slice(start, start + step) for start in range(0, len(source), step)):
            for index, (view, block) in enumerate(blocks):
                if view.name == edge_view.name:
                    values = source[rows, index, :edge_count]
                elif view.name == MAGNITUDES:
                    values = edge_block[rows].abs()
                elif view.name == DIAGONAL:
                    values = source[rows, 0, edge_count:]
                else:
                    values = torch.from_numpy(data.views[view.name][rows])
                block[rows] = _normalize_rows(values, VIEW_NORM * view.weight**0.5)

    def estimate_feature_count(self, edge_count: int) -> int:
        return sum(view.size for view in self.layout)

    def serialize(self) -> dict[str, Any]:
        return {**self.describe(), "layout": [list(view) for view in self.layout]}

    def describe_edges(self) -> EdgeProperties:
        warning = None
        if self.layout[0].name not in (WEIGHTS, TABULAR):
            warning = "An edge of the matrix logarithm is close to a partial correlation, not that pair's Pearson r."
        return EdgeProperties(is_one_to_one=len(self.layout) == 1 and not self.span, warning=warning)

    def get_view_columns(self) -> dict[str, Tensor]:
        names = {AUTOCORRELATION: AUTOCORRELATION, AMPLITUDE: AMPLITUDE, TABULAR: "plain features"}
        columns = defaultdict(list)
        for view, indices in zip(self.layout, _split_columns(self.layout), strict=True):
            prefix = f"input {view.input + 1} " if view.input else ""
            columns[prefix + names.get(view.name, CONNECTIVITY)].append(indices)
        return {name: torch.cat(parts) for name, parts in columns.items()}

    def first_steps(self) -> list[Step]:
        return [VarianceScaling(self.layout)] if any(view.name in (TABULAR, WEIGHTS) for view in self.layout) else []

    def last_steps(self) -> list[Step]:
        return [CohortCentring(), Span()] if self.span else []

    def to_edges(self, state: State, values: Tensor, edges: int) -> Tensor:
        """Map ``[n, feature]`` ``values`` to the first input's ``[n, edges]``, summing each edge over shrinkages."""
        return self.project_to_input(state, values, 0)

    def project_to_input(self, state: State, values: Tensor, input_index: int) -> Tensor:
        """Map ``[n, feature]`` ``values`` to the edges or tabular features of the input at ``input_index``."""
        values = super().to_edges(state, values, self.estimate_feature_count(0))
        view = next(view for view in self.layout if view.input == input_index)
        count = self.layout.count(view)
        start = sum(other.size for other in self.layout[: self.layout.index(view)])
        columns = slice(start, start + count * view.size)
        if self.span:
            values = multiply_matrices(values, state[Span.name]["basis"][:, columns].to(values))
        else:
            values = values[:, columns]
        return values if count == 1 else values.unflatten(1, (count, -1)).sum(1)

    def list_secondary_inputs(self) -> list[int]:
        """Return the indices of the inputs after the first that have a view."""
        return sorted({view.input for view in self.layout} - {0})


def _split_columns(layout: tuple[View, ...]) -> tuple[Tensor, ...]:
    sizes = [view.size for view in layout]
    return torch.arange(sum(sizes)).split(sizes)


def _normalize_rows(values: Tensor, target_norm: float) -> Tensor:
    """Centre each row and scale it to ``target_norm``. Missing values and constant rows become 0."""
    centred = (values - values.nanmean(1, keepdim=True)).nan_to_num_(0.0)
    norm = centred.norm(dim=1, keepdim=True)
    return centred.mul_((target_norm / norm).where(norm > 1e-6, 0.0))
