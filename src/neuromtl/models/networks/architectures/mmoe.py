"""The MMoE forward pass (Huang, Liu and Tan, Eqs. 3 to 6), with an optional leading ``fit`` axis.

Experts and gates are linear in the input, so they are the columns of a single ``input`` weight matrix: first the
experts' units, then each task's gate. This module computes the *head*: everything after the product with that matrix.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

Weights = dict[str, Tensor]


@dataclass(frozen=True)
class Architecture:
    """The layer sizes of an MMoE. With ``expert_count=1`` it has no gates, and is a shared-bottom network."""

    task_count: int
    expert_count: int
    hidden_size: int
    tower_sizes: tuple[int, ...]

    @property
    def expert_unit_count(self) -> int:
        return self.expert_count * self.hidden_size

    @property
    def projection_size(self) -> int:
        """The output size of the first layer: every expert's hidden units, then every task's gate logits."""
        return self.expert_unit_count + (self.task_count * self.expert_count if self.expert_count > 1 else 0)

    def get_tower_shapes(self) -> dict[str, tuple[int, ...]]:
        shapes: dict[str, tuple[int, ...]] = {}
        for layer, (fan_in, fan_out) in enumerate(itertools.pairwise((self.hidden_size, *self.tower_sizes, 1))):
            shapes[f"tower{layer}_weight"] = (self.task_count, fan_in, fan_out)
            shapes[f"tower{layer}_bias"] = (self.task_count, 1, fan_out)
        return shapes

    def initialize_towers(self, generator: torch.Generator, dtype: torch.dtype) -> Weights:
        shapes = self.get_tower_shapes()
        return {
            name: _draw_uniform(shape, shapes[name.replace("bias", "weight")][1], generator, dtype)
            for name, shape in shapes.items()
        }

    def initialize_weights(self, feature_count: int, generator: torch.Generator, dtype: torch.dtype) -> Weights:
        """Return one network's random weights by name: ``input``, ``expert_bias``, and each tower layer's."""
        return {
            "input": _draw_uniform((feature_count, self.projection_size), feature_count, generator, dtype),
            "expert_bias": _draw_uniform((1, self.expert_unit_count), feature_count, generator, dtype),
            **self.initialize_towers(generator, dtype),
        }

    def split_projection(self, projected: Tensor, expert_bias: Tensor) -> tuple[Tensor, Tensor]:
        """Split the first layer's output into ``[..., expert, hidden]`` activations and flattened gate logits."""
        units, logits = projected.split([self.expert_unit_count, self.projection_size - self.expert_unit_count], -1)
        experts = (units + expert_bias.to(units.dtype)).relu_()
        return experts.unflatten(-1, (self.expert_count, self.hidden_size)), logits

    def compute_gates(self, logits: Tensor) -> Tensor:
        """Return ``[..., task, expert]`` softmax weights from ``[..., task * expert]`` ``logits`` (Eq. 3)."""
        return logits.unflatten(-1, (self.task_count, self.expert_count)).softmax(-1)

    def mix_experts(self, experts: Tensor, logits: Tensor) -> Tensor:
        """Return each task's gate-weighted sum of the ``experts``' activations, as ``[..., task, hidden]`` (Eq. 5)."""
        if self.expert_count == 1:
            return experts.expand(*experts.shape[:-2], self.task_count, self.hidden_size)
        return self.compute_gates(logits) @ experts

    def apply_towers(self, mixed: Tensor, weights: Weights, dropout: Tensor | None = None) -> Tensor:
        """Map ``[..., subject, task, hidden]`` ``mixed`` to ``[..., subject, task]`` by each task's MLP (Eq. 6)."""
        values = mixed.transpose(-3, -2)
        for layer in range(len(self.tower_sizes) + 1):
            values = values @ weights[f"tower{layer}_weight"] + weights[f"tower{layer}_bias"]
            if layer < len(self.tower_sizes):
                values = values.relu()
            if layer == 0 and dropout is not None:
                values = values * dropout.transpose(-3, -2)
        return values[..., 0].mT

    def apply_head(self, projected: Tensor, weights: Weights, dropout: Tensor | None = None) -> Tensor:
        mixed = self.mix_experts(*self.split_projection(projected, weights["expert_bias"]))
        return self.apply_towers(mixed, weights, dropout)


class MMoENetwork(nn.Module):
    """Multi-gate mixture of experts (Ma et al., 2018), with ``dropout`` on the towers' first layer."""

    def __init__(
        self, input_size: int, output_count: int, experts: int, hidden: int, tower: Sequence[int], dropout: float
    ) -> None:
        super().__init__()
        self.architecture = Architecture(output_count, experts, hidden, tuple(tower))
        initial_weights = self.architecture.initialize_weights(input_size, torch.default_generator, torch.float32)
        self.weights = nn.ParameterDict(initial_weights)
        self.dropout = nn.Dropout(dropout)

    def forward(self, x: Tensor) -> Tensor:
        ones = x.new_ones(len(x), self.architecture.task_count, self.architecture.tower_sizes[0])
        return self.architecture.apply_head(x @ self.weights["input"], dict(self.weights), self.dropout(ones))


def _draw_uniform(shape: tuple[int, ...], fan_in: int, generator: torch.Generator, dtype: torch.dtype) -> Tensor:
    bound = 1 / math.sqrt(fan_in)
    values = torch.empty(shape, dtype=torch.float32, device=generator.device)
    return values.uniform_(-bound, bound, generator=generator).to(dtype)
