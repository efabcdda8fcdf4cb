"""Fine-tuning of the towers on a frozen bottom, the experts and gates (Huang, Liu and Tan, section IV-C)."""

from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor, nn

from neuromtl.fits import State
from neuromtl.kernels.algebra import multiply_matrices
from neuromtl.models.base import FeatureMatrix, Problem, Trained
from neuromtl.models.engine import Engine
from neuromtl.models.networks.architectures.mmoe import Architecture, Weights
from neuromtl.models.networks.base import merge_results
from neuromtl.models.networks.fused.input_layer import InputLayer
from neuromtl.models.networks.fused.network import Networks
from neuromtl.models.networks.mmoe import ExpertModel, infer_architecture
from neuromtl.models.networks.module_training import train_modules
from neuromtl.models.networks.specification import NetworkSpecification

BLOCK_ROWS = 512


@dataclass(frozen=True)
class FrozenBottom:
    """A trained network's fixed experts and gates (``state``), and each task's index in it, or None for a new task."""

    state: State
    source_indices: tuple[int | None, ...]

    @property
    def new_tasks(self) -> list[int]:
        return [task for task, index in enumerate(self.source_indices) if index is None]

    @property
    def gated_tasks(self) -> list[int]:
        """The tasks that need a new gate."""
        return self.new_tasks if infer_architecture(self.state).expert_count > 1 else []

    def standardize(self, x: Tensor) -> Tensor:
        return (x - self.state["mean"].to(x)) / self.state["scale"].to(x)

    def compute_outputs(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return ``[subject, task, hidden]`` expert mixtures, and (for new tasks only) the unmixed expert outputs."""
        architecture = infer_architecture(self.state)
        weight, bias = (self.state[name].to(x) for name in ("input", "expert_bias"))
        mixed = []
        experts = []
        for rows in x.split(BLOCK_ROWS):
            values, logits = architecture.split_projection(multiply_matrices(self.standardize(rows), weight), bias)
            # A new task starts from the mean of the experts, which for a shared bottom is its only expert.
            mixtures = torch.cat([architecture.mix_experts(values, logits), values.mean(1, keepdim=True)], 1)
            mixed.append(mixtures[:, [-1 if index is None else index for index in self.source_indices]])
            experts.append(values if self.new_tasks else values[:, :0].clone())
        return torch.cat(mixed), torch.cat(experts)

    def compute_tower_inputs(self, x: Tensor) -> Tensor:
        """Return each subject's mixtures, followed for ``gated_tasks`` by the experts' outputs and the features."""
        mixed, experts = self.compute_outputs(x)
        parts = (mixed, experts, self.standardize(x)) if self.gated_tasks else (mixed,)
        return torch.cat([part.flatten(1) for part in parts], 1)

    def initialize_towers(self, architecture: Architecture, seed: int, like: Tensor) -> Weights:
        """Return the weights of the per-task MLPs: trained for an existing task, and random for a new task."""
        towers = architecture.initialize_towers(torch.Generator(like.device).manual_seed(seed), like.dtype)
        for name, weights in towers.items():
            for task, index in enumerate(self.source_indices):
                if index is not None:
                    weights[task] = self.state[name][index]
        return towers

    def assemble_state(self, tuned: State) -> State:
        """Return a complete state from the frozen experts and gates, and the towers and new gates in ``tuned``."""
        architecture = infer_architecture(self.state)
        weight = self.state["input"]
        columns = [weight[:, : architecture.expert_unit_count]]
        if architecture.expert_count > 1:
            old_gates = weight[:, architecture.expert_unit_count :].split(architecture.expert_count, 1)
            new_gates = iter(tuned["input"].to(weight).split(architecture.expert_count, 1) if self.new_tasks else ())
            columns += [next(new_gates) if index is None else old_gates[index] for index in self.source_indices]
        return {**self.state, **tuned, "input": torch.cat(columns, 1)}


class FrozenNetworks(Networks):
    """Per-task MLPs and new tasks' ``gates`` on ``outputs[output_indices[fit]]``, (mixed, unmixed) frozen experts."""

    def __init__(
        self,
        architecture: Architecture,
        heads: list[Weights],
        gates: InputLayer | None,
        outputs: list[tuple[Tensor, Tensor]],
        output_indices: Tensor,
        new_tasks: list[int],
    ) -> None:
        super().__init__(architecture, heads, gates)
        self.mixed, self.experts = (torch.cat(tensors) for tensors in zip(*outputs, strict=True))
        self.new_tasks = torch.tensor(new_tasks, device=self.mixed.device)
        self.row_offsets = (output_indices * len(outputs[0][0])).to(self.mixed.device)[:, None]

    def forward(self, rows: Tensor, dropout: Tensor | None = None) -> Tensor:
        indices = (self.row_offsets + rows).flatten()
        mixed = self.mixed.index_select(0, indices).unflatten(0, rows.shape)
        if self.layer is not None:
            gates = self.project(rows).unflatten(-1, (len(self.new_tasks), -1)).softmax(-1)
            experts = self.experts.index_select(0, indices).unflatten(0, rows.shape)
            mixed[:, :, self.new_tasks] = (gates @ experts).to(mixed)
        return self.architecture.apply_towers(mixed, self.get_head_weights(), dropout)


def train_towers(model: ExpertModel, bottoms: list[FrozenBottom], problem: Problem, engine: Engine) -> Trained:
    """Return the results of training per-task MLPs and new tasks' gates on ``bottoms``: one in all, or one per fit."""
    fits = problem.fits
    if not model.can_fuse:
        parts = []
        for index, bottom in enumerate(bottoms):
            indices = torch.arange(index, len(fits), len(bottoms))
            part_engine = engine.rescale_progress(index / len(bottoms), (index + 1) / len(bottoms))
            part = replace(problem, fits=fits.take(indices))
            parts.append((indices, _train_tower_modules(model, bottom, part, part_engine)))
        return merge_results(parts)
    new_tasks = bottoms[0].new_tasks
    architecture = replace(infer_architecture(bottoms[0].state), task_count=len(problem.tasks))
    bottom_indices = torch.arange(len(fits)) % len(bottoms)
    pairs, output_indices = torch.stack([bottom_indices, fits.matrix], 1).unique(dim=0, return_inverse=True)
    outputs = [bottoms[bottom].compute_outputs(problem.matrices[matrix].values()) for bottom, matrix in pairs.tolist()]
    fit_bottoms = [bottoms[index] for index in bottom_indices.tolist()]
    seeds = fits.seed.tolist()
    heads = [fit_bottoms[fit].initialize_towers(architecture, seed, outputs[0][0]) for fit, seed in enumerate(seeds)]
    gates = None
    if bottoms[0].gated_tasks:
        matrices = [problem.matrices[matrix] for matrix in fits.matrix.tolist()]
        inputs = (bottom.standardize(matrix.values()) for bottom, matrix in zip(fit_bottoms, matrices, strict=True))
        initial = ((x, x.new_zeros(x.shape[1], len(new_tasks) * architecture.expert_count)) for x in inputs)
        gates = InputLayer(initial, [matrix.feature_count for matrix in matrices])
    networks = FrozenNetworks(architecture, heads, gates, outputs, output_indices, new_tasks)
    trained = model.train_networks(networks, [{}] * len(fits), problem, engine)
    return replace(trained, state=lambda fit: fit_bottoms[fit].assemble_state(trained.state(fit)))


class TowerNetwork(nn.Module):
    """The towers and new tasks' gates of ``bottom`` as an ordinary module, on ``bottom.compute_tower_inputs``."""

    def __init__(self, input_size: int, output_count: int, bottom: FrozenBottom, dropout: float) -> None:
        super().__init__()
        self.architecture = replace(infer_architecture(bottom.state), task_count=output_count)
        self.gated_tasks = bottom.gated_tasks
        like = torch.empty(0, dtype=bottom.state["input"].dtype)
        weights = bottom.initialize_towers(self.architecture, int(torch.randint(2**62, ())), like)
        mixed_size = output_count * self.architecture.hidden_size
        expert_size = self.architecture.expert_unit_count if self.gated_tasks else 0
        self.sizes = [mixed_size, expert_size, input_size - mixed_size - expert_size]
        if self.gated_tasks:
            weights["input"] = like.new_zeros(self.sizes[2], len(self.gated_tasks) * self.architecture.expert_count)
        self.weights = nn.ParameterDict(weights)
        self.dropout = nn.Dropout(dropout)

    def forward(self, x: Tensor) -> Tensor:
        architecture = self.architecture
        mixed, experts, features = x.split(self.sizes, 1)
        mixtures = list(mixed.split(architecture.hidden_size, 1))
        if self.gated_tasks:
            gates = (features @ self.weights["input"]).unflatten(1, (len(self.gated_tasks), -1)).softmax(-1)
            new_mixtures = gates @ experts.unflatten(1, (architecture.expert_count, -1))
            for task, mixture in zip(self.gated_tasks, new_mixtures.unbind(1), strict=True):
                mixtures[task] = mixture.to(x.dtype)
        ones = x.new_ones(len(x), architecture.task_count, architecture.tower_sizes[0])
        return architecture.apply_towers(torch.stack(mixtures, 1), dict(self.weights), self.dropout(ones))


def _train_tower_modules(model: ExpertModel, bottom: FrozenBottom, problem: Problem, engine: Engine) -> Trained:
    """Return ``train_towers`` for one ``bottom``, with any training controls."""
    matrix_indices, input_indices = problem.fits.matrix.unique(return_inverse=True)
    inputs = (bottom.compute_tower_inputs(problem.matrices[index].values()) for index in matrix_indices.tolist())
    problem = replace(
        problem, matrices=list(map(FeatureMatrix, inputs)), fits=replace(problem.fits, matrix=input_indices)
    )
    specification = NetworkSpecification(model.name, partial(TowerNetwork, bottom=bottom, dropout=model.dropout))  # type: ignore[arg-type]

    def assemble_state(state: State) -> State:
        weights = {name.removeprefix("weights."): weight for name, weight in state["network"].items()}
        return bottom.assemble_state(weights | {name: state[name] for name in ("target_mean", "target_scale")})

    return train_modules(model, specification, problem, engine).convert_states(assemble_state)
