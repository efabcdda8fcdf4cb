"""What all network models share: their keys, grids over any of them, and running a batch of fits under Lightning."""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Self

import torch
from pydantic import Field, PositiveInt
from torch import Tensor, nn

from neuromtl.components import Choices
from neuromtl.configs import read_default
from neuromtl.data.cohort import Cohort
from neuromtl.fits import State
from neuromtl.models.base import NeuralModel, Problem, Trained, encode_grid
from neuromtl.models.engine import Engine
from neuromtl.models.networks.batched_training import FitBatch, FitGroup, TrainingTargets
from neuromtl.models.networks.controls import DEFAULTS, TrainingControls

if TYPE_CHECKING:
    from neuromtl.models.networks.lightning_module import NetworkModule

Dropout = Choices[Annotated[float, Field(ge=0, lt=1)]]
LayerSizes = Choices[Annotated[tuple[PositiveInt, ...], Field(min_length=1)]]


class NetworkModel(NeuralModel, TrainingControls):
    """A network and how it is trained. A variant is a copy that has one value for each key of a grid.

    A subclass implements ``train_variant``, ``estimate_variant_bytes`` and ``predict``.
    """

    tunable: ClassVar[tuple[str, ...]] = ("learning_rate",)
    #: The keys whose single value is itself a list of sizes, so that only a list of lists is a grid.
    layer_keys: ClassVar[tuple[str, ...]] = ("tower",)

    batch_size: Choices[PositiveInt] = read_default(DEFAULTS, "batch_size")
    patience: PositiveInt | None = None
    validation: Annotated[float, Field(gt=0, le=0.5)] = read_default(DEFAULTS, "validation")
    batch_fits: bool | Literal["auto"] = read_default(DEFAULTS, "batch_fits")

    def validation_share(self) -> float:
        return 0.0 if self.patience is None else self.validation

    def get_batch_size(self) -> int:
        """Return a variant's minibatch size, or the smallest of a grid."""
        return min(self.batch_size) if isinstance(self.batch_size, tuple) else self.batch_size

    def check(self, cohort: Cohort) -> None:
        self.get_task_weights(cohort.tasks)

    def get_axes(self) -> dict[str, Sequence[Any]]:
        """Return the values of each ``tunable`` key, and of each other key that is a grid."""
        axes: dict[str, Sequence[Any]] = {name: (getattr(self, name),) for name in self.tunable}
        for name, value in self:
            if isinstance(value, tuple) and (name not in self.layer_keys or isinstance(value[0], tuple)):
                axes[name] = value
        return axes

    def create_variant(self, point: dict[str, Any]) -> Self:
        """Return a copy with the one value that ``point`` gives each name in ``get_axes``."""
        return self.model_copy(update=point)

    def _list_points(self) -> list[dict[str, Any]]:
        axes = self.get_axes()
        return [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]

    def list_variants(self) -> list[Self]:
        """Return the variant of each point of ``grid``."""
        return [self.create_variant(point) for point in self._list_points()]

    def grid(self) -> list[dict[str, Any]]:
        """Return the candidates, with each value that is not a number as text."""
        return [
            {name: value if type(value) in (int, float) else str(value) for name, value in point.items()}
            for point in self._list_points()
        ]

    def get_per_fit_keys(self) -> tuple[str, ...]:
        """Return the keys that ``train_variant`` reads from ``Fits.settings``, so that they need no variants."""
        return ()

    def train_variant(self, problem: Problem, engine: Engine) -> Trained:
        raise NotImplementedError

    def estimate_variant_bytes(self, problem: Problem, feature_count: int, itemsize: int) -> float:
        raise NotImplementedError

    def _group_fits(self, problem: Problem) -> list[tuple[Self, Tensor]]:
        """Return each variant that ``problem`` uses, with the indices of its fits."""
        grid = encode_grid(self.grid())
        names = [name for name in grid if name not in self.get_per_fit_keys()]
        remaining_mask = torch.ones(len(problem.fits), dtype=torch.bool)
        groups = []
        for index, variant in enumerate(self.list_variants()):
            mask = remaining_mask.clone()
            for name in names:
                mask &= problem.fits.settings[name] == grid[name][index]
            remaining_mask &= ~mask
            if mask.any():
                groups.append((variant, mask.nonzero()[:, 0]))
        assert not remaining_mask.any(), "Every fit's settings are a point of the grid."
        return groups

    def bytes_per_fit(self, problem: Problem, width: int, itemsize: int) -> float:
        return max(variant.estimate_variant_bytes(problem, width, itemsize) for variant, _ in self._group_fits(problem))

    def train(self, problem: Problem, engine: Engine) -> Trained:
        parts = []
        completed_count = 0
        for variant, indices in self._group_fits(problem):
            start = completed_count / len(problem.fits)
            completed_count += len(indices)
            variant_engine = engine.rescale_progress(start, completed_count / len(problem.fits))
            trained = variant.train_variant(replace(problem, fits=problem.fits.take(indices)), variant_engine)
            parts.append((indices, trained))
        return parts[0][1] if len(parts) == 1 else merge_results(parts)

    def create_module(self) -> "NetworkModule":
        """Return a new LightningModule, whose loss and hooks a study uses."""
        from neuromtl.models.networks.lightning_module import NetworkModule

        return NetworkModule(nn.Identity)

    def train_groups(
        self,
        module: "NetworkModule",
        groups: Sequence[FitGroup],
        targets: TrainingTargets,
        problem: Problem,
        engine: Engine,
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """Train ``groups`` under one Trainer. Return ``Trained.scores`` and ``Trained.curves``."""
        from neuromtl.models.trainer import run_trainer

        fit_batch = FitBatch(groups, problem.fits, targets, self.patience)
        module.fit_batch = fit_batch
        try:
            run_trainer(engine, module, range(1), engine.settings.max_epochs)
        finally:
            # The Trainer's reference cycle would keep the weights alive.
            module.fit_batch = None
        return fit_batch.finish(problem), fit_batch.get_curves()


def merge_results(parts: list[tuple[Tensor, Trained]]) -> Trained:
    """Return one result from the results of disjoint fit indices."""
    order = torch.cat([indices for indices, _ in parts]).argsort()
    results = [trained for _, trained in parts]
    positions = [(trained, position) for indices, trained in parts for position in range(len(indices))]

    def get_state(fit: int) -> State:
        trained, position = positions[int(order[fit])]
        return trained.state(position)

    def merge_curves(name: str) -> Tensor:
        rows = [row for trained in results for row in trained.curves[name]]
        return nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=torch.nan)[order]

    def merge_masks(text: str) -> Tensor:
        masks = (trained.warning_masks.get(text, torch.zeros(len(indices)) > 0) for indices, trained in parts)
        return torch.cat(list(masks))[order]

    probe_scores = [trained.probe_scores for trained in results if trained.probe_scores is not None]
    return Trained(
        torch.cat([trained.scores for trained in results])[order],
        get_state,
        {text: merge_masks(text) for trained in results for text in trained.warning_masks},
        {name: merge_curves(name) for name in results[0].curves},
        probe_scores=torch.cat(probe_scores)[order] if probe_scores else None,
    )
