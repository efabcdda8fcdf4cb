"""The neural network models ``mmoe``, ``shared_bottom`` and ``single_task``."""

import math
from collections.abc import Iterator
from contextlib import nullcontext
from functools import partial
from typing import ClassVar

import torch
from pydantic import PositiveInt
from torch import Tensor

from neuromtl.components import Choices
from neuromtl.configs import read_default
from neuromtl.fits import State
from neuromtl.kernels.algebra import HAS_AVX512
from neuromtl.kernels.gpu import use_kernels
from neuromtl.models.base import Problem, Trained
from neuromtl.models.engine import Engine
from neuromtl.models.networks.architectures.mmoe import Architecture, MMoENetwork, Weights
from neuromtl.models.networks.base import Dropout, LayerSizes, NetworkModel
from neuromtl.models.networks.batched_training import TrainingTargets
from neuromtl.models.networks.fused.input_layer import (
    MAX_FUSED_ROWS,
    MIN_PANEL_WEIGHTS,
    FusedInputLayer,
    InputLayer,
    TiledInputLayer,
)
from neuromtl.models.networks.fused.network import EVALUATION_ROWS, Networks
from neuromtl.models.networks.fused.training import FusedFits
from neuromtl.models.networks.module_training import estimate_module_bytes, train_modules
from neuromtl.models.networks.specification import NetworkSpecification
from neuromtl.models.scaling import compute_column_scales


class ExpertModel(NetworkModel):
    """The models whose state is the weights of an MMoE."""

    tunable: ClassVar[tuple[str, ...]] = ("learning_rate", "dropout")

    dropout: Dropout = read_default("model/shared_bottom", "dropout")

    @property
    def can_fuse(self) -> bool:
        """Whether the settings are the paper's kind, which ``fused`` trains faster than ``train_modules``."""
        is_plain_adam = self.optimizer != "sgd" and self.scheduler == "none" and self.weight_decay == 0
        return is_plain_adam and self.mixup == 0 and self.task_weighting in ("equal", "fixed")

    def get_per_fit_keys(self) -> tuple[str, ...]:
        return self.tunable if self.can_fuse else ()

    def train_networks(self, networks: Networks, states: list[State], problem: Problem, engine: Engine) -> Trained:
        """Train ``networks``; return their test scores and states, each merged with the fit's entry in ``states``."""
        module = self.create_module()
        module.prepare_for_study(problem.tasks)
        targets = TrainingTargets.from_problem(problem, self.get_task_weights(problem.tasks), engine)
        group = FusedFits(networks, problem.fits, problem.tasks, targets, self.get_batch_size(), engine)
        with nullcontext() if networks.layer is None else networks.layer.manage_threads():
            scores, curves = self.train_groups(module, [group], targets, problem, engine)
        mean = targets.mean
        scale = targets.scale

        def get_state(fit: int) -> State:
            return {**states[fit], **networks.copy_weights(fit), "target_mean": mean[fit], "target_scale": scale[fit]}

        failed_mask = group.adam.failed_mask.cpu()
        return Trained(scores, get_state, {"skipped steps whose gradient was not finite": failed_mask}, curves)

    def predict(self, state: State, x: Tensor) -> Tensor:
        weights = {name: value.to(x) for name, value in state.items()}
        outputs = infer_architecture(weights).apply_head(project(weights, x), weights)
        return outputs.double() * state["target_scale"].to(x.device) + state["target_mean"].to(x.device)

    def gate_use(self, state: State, x: Tensor, membership: Tensor) -> Tensor | None:
        if "input" not in state or (architecture := infer_architecture(state)).expert_count == 1:
            return None
        gate_weight = state["input"][:, architecture.expert_unit_count :]
        gates = architecture.compute_gates(project({**state, "input": gate_weight}, x))
        return ((gates * membership[..., None]).sum(0) / membership.sum(0)[:, None]).cpu()


def project(state: State, x: Tensor) -> Tensor:
    """Return the first layer's output, without bias, for ``x`` ``[subject, feature]`` standardised as in ``state``."""
    return ((x - state["mean"].to(x)) / state["scale"].to(x)) @ state["input"].to(x)


def infer_architecture(weights: Weights) -> Architecture:
    layers = [weights[name] for name in sorted(weights, key=lambda name: (len(name), name)) if name.endswith("_weight")]
    task_count, hidden_size, _ = layers[0].shape
    expert_count = weights["expert_bias"].shape[-1] // hidden_size
    return Architecture(task_count, expert_count, hidden_size, tuple(layer.shape[-1] for layer in layers[:-1]))


class SharedBottom(ExpertModel):
    """A network with one hidden layer shared by all tasks, followed by a separate MLP (tower) for each task."""

    name: ClassVar[str] = "shared_bottom"

    hidden: Choices[PositiveInt] = read_default("model/shared_bottom", "hidden")
    tower: LayerSizes = read_default("model/shared_bottom", "tower")
    standardize: bool = read_default("model/shared_bottom", "standardize")

    def create_architecture(self, task_count: int) -> Architecture:
        """Return the layer sizes of a variant."""
        sizes = {"experts": 1, **dict(self)}
        return Architecture(task_count, sizes["experts"], sizes["hidden"], sizes["tower"])

    def _create_specification(self) -> NetworkSpecification:
        keys = {"experts": 1, **self.model_dump(include={"experts", "hidden", "tower", "dropout"})}
        return NetworkSpecification(self.name, partial(MMoENetwork, **keys), standardize=self.standardize)

    def estimate_variant_bytes(self, problem: Problem, feature_count: int, itemsize: int) -> float:
        if not self.can_fuse:
            return estimate_module_bytes(self, self._create_specification(), problem, itemsize)
        subject_count, task_count = problem.membership.shape
        architecture = self.create_architecture(task_count)
        # Weights, two moments and a gradient; and the best epoch's weights when stopping early.
        copy_count = 4 + (self.patience is not None)
        towers = sum(map(math.prod, architecture.get_tower_shapes().values()))
        weights = copy_count * (feature_count * architecture.projection_size + towers)
        row_count = max(self.get_batch_size(), EVALUATION_ROWS)
        activations = 6 * row_count * (architecture.projection_size + task_count * architecture.hidden_size)
        return itemsize * (
            weights + activations + subject_count * (feature_count + task_count * architecture.tower_sizes[0])
        )

    def train_variant(self, problem: Problem, engine: Engine) -> Trained:
        if not self.can_fuse:
            return train_modules(self, self._create_specification(), problem, engine).convert_states(_flatten_state)
        architecture = self.create_architecture(len(problem.tasks))
        fits = problem.fits
        states: list[State] = []
        heads: list[Weights] = []

        def initialize_fits() -> Iterator[tuple[Tensor, Tensor]]:
            for matrix, split, seed in zip(fits.matrix.tolist(), fits.split.tolist(), fits.seed.tolist(), strict=True):
                x = problem.matrices[matrix].values()
                state = {"mean": x.new_zeros(()), "scale": x.new_ones(())}
                if self.standardize:
                    state["mean"], state["scale"] = compute_column_scales(x[fits.splits.train[split].to(x.device)])
                weights = architecture.initialize_weights(
                    x.shape[1], torch.Generator(x.device).manual_seed(seed), x.dtype
                )
                states.append(state)
                heads.append(weights)
                yield (x - state["mean"]).div_(state["scale"]), weights.pop("input")

        feature_counts = [problem.matrices[matrix].feature_count for matrix in fits.matrix.tolist()]
        weight_count = max(feature_counts) * architecture.projection_size
        layer_class = select_input_layer(problem.matrices[0].base, self.get_batch_size(), weight_count)
        layer = layer_class(initialize_fits(), feature_counts)
        return self.train_networks(Networks(architecture, heads, layer), states, problem, engine)


def _flatten_state(state: State) -> State:
    """Return the state that ``train_modules`` gives an ``MMoENetwork`` in the format of ``train_networks``."""
    weights = {name.removeprefix("weights."): weight for name, weight in state["network"].items()}
    scales = {name: state[name] for name in ("mean", "scale", "target_mean", "target_scale") if name in state}
    return {"mean": weights["input"].new_zeros(()), "scale": weights["input"].new_ones(()), **weights, **scales}


def select_input_layer(x: Tensor, batch_size: int, weight_count: int) -> type[InputLayer]:
    can_fuse = x.dtype == torch.float32 and batch_size <= MAX_FUSED_ROWS
    if x.is_cpu and can_fuse and HAS_AVX512 and weight_count >= MIN_PANEL_WEIGHTS:
        from neuromtl.models.networks.fused.compiled import PanelInputLayer

        return PanelInputLayer
    if x.is_cpu:
        return TiledInputLayer
    return FusedInputLayer if can_fuse and use_kernels(x, "input_layer") else InputLayer


class MMoE(SharedBottom):
    """Multi-gate mixture of experts: each task mixes the same experts through its own softmax gate."""

    name: ClassVar[str] = "mmoe"

    experts: Choices[PositiveInt] = read_default("model/mmoe", "experts")


class SingleTask(SharedBottom):
    """A separate network for each task, trained only on that task's subjects."""

    name: ClassVar[str] = "single_task"
    separable: ClassVar[bool] = True

    def train_variant(self, problem: Problem, engine: Engine) -> Trained:
        task_count = len(problem.tasks)
        # Each network has one task, so there is nothing to weight.
        model = self.model_copy(update={"task_weights": None})
        results = [
            SharedBottom.train_variant(
                model, problem.select_task(task), engine.rescale_progress(task / task_count, (task + 1) / task_count)
            )
            for task in range(task_count)
        ]
        scores = problem.create_empty_scores()
        for fit, split in enumerate(problem.fits.split.tolist()):
            task_indices = problem.get_prediction_indices(split)[1]
            for task, result in enumerate(results):
                prediction_indices = (task_indices == task).nonzero()[:, 0]
                scores[fit, prediction_indices] = result.scores[fit, : len(prediction_indices)]
        masks = {
            text: torch.stack([result.warning_masks[text] for result in results]).any(0)
            for text in results[0].warning_masks
        }
        curves = {
            f"{name}/{task.title}": curve
            for task, result in zip(problem.tasks, results, strict=True)
            for name, curve in result.curves.items()
        }
        return Trained(scores, lambda fit: {"tasks": [result.state(fit) for result in results]}, masks, curves)

    def estimate_variant_bytes(self, problem: Problem, feature_count: int, itemsize: int) -> float:
        hidden_size = self.create_architecture(1).hidden_size
        earlier_task_bytes = (len(problem.tasks) - 1) * feature_count * hidden_size * itemsize
        return super().estimate_variant_bytes(problem, feature_count, itemsize) + earlier_task_bytes

    def predict(self, state: State, x: Tensor) -> Tensor:
        return torch.cat([SharedBottom.predict(self, task_state, x) for task_state in state["tasks"]], 1)
