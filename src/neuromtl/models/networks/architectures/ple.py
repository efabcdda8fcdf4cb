"""Progressive layered extraction (Tang et al., 2020), in which each output is a task."""

import itertools
import math

import torch
from torch import Tensor, nn


class TaskLinear(nn.Module):
    """One linear layer for each task, on ``[subject, task, feature]``, initialised like ``nn.Linear``."""

    def __init__(self, task_count: int, input_size: int, output_size: int) -> None:
        super().__init__()
        bound = 1 / math.sqrt(input_size)
        self.weight = nn.Parameter(torch.empty(task_count, input_size, output_size).uniform_(-bound, bound))
        self.bias = nn.Parameter(torch.empty(task_count, output_size).uniform_(-bound, bound))

    def forward(self, x: Tensor) -> Tensor:
        return (x.transpose(0, 1) @ self.weight).transpose(0, 1) + self.bias


def _mix_experts(logits: Tensor, experts: Tensor) -> Tensor:
    """Return the sum of ``[..., expert, hidden]`` ``experts``, weighted by the softmax of ``[..., expert]`` logits."""
    return (logits.softmax(-1).unsqueeze(-1) * experts).sum(-2)


class PLE(nn.Module):
    """Map ``[subject, feature]`` vectors to ``[subject, output_count]``.

    Each task has a path through the levels, and one more path is shared. At each level a path's input feeds its
    experts and its gate, so they are one linear layer: first the experts' units, then the gate's logits. A task's gate
    mixes its experts and the shared experts. The shared gate mixes all experts, and the last level has none.

    Args:
        input_size: The number of features.
        output_count: The number of tasks.
        hidden: The size of each expert, a linear layer with ReLU. The embedding is ``[subject, task, hidden]``.
        layers: The number of extraction levels. One level is the paper's customized gate control (CGC).
        experts: The number of experts of each task in each level.
        shared_experts: The number of shared experts in each level.
        tower: The sizes of each task's hidden layers.
        dropout: The dropout probability after each layer of ``tower``.
    """

    def __init__(
        self,
        input_size: int,
        output_count: int,
        hidden: int = 128,
        layers: int = 2,
        experts: int = 1,
        shared_experts: int = 2,
        tower: tuple[int, ...] = (64,),
        dropout: float = 0.5,
    ) -> None:
        super().__init__()
        self.hidden = hidden
        self.task_count = output_count
        self.task_unit_count = experts * hidden
        self.shared_unit_count = shared_experts * hidden
        task_size = self.task_unit_count + experts + shared_experts
        gated_size = self.shared_unit_count + output_count * experts + shared_experts
        shared_sizes = [gated_size] * (layers - 1) + [self.shared_unit_count]
        # Every path of the first level reads the same input, so that level is one matrix product.
        self.input_split = (output_count * task_size, shared_sizes[0])
        self.input_layer = nn.Linear(input_size, sum(self.input_split))
        self.task_layers = nn.ModuleList(TaskLinear(output_count, hidden, task_size) for _ in shared_sizes[1:])
        self.shared_layers = nn.ModuleList(nn.Linear(hidden, size) for size in shared_sizes[1:])
        tower_sizes = (hidden, *tower)
        self.head = nn.Sequential()
        for fan_in, fan_out in itertools.pairwise(tower_sizes):
            self.head.extend([TaskLinear(output_count, fan_in, fan_out), nn.ReLU(), nn.Dropout(dropout)])
        self.head.extend([TaskLinear(output_count, tower_sizes[-1], 1), nn.Flatten()])

    def _split_projection(self, projected: Tensor, unit_count: int) -> tuple[Tensor, Tensor]:
        """Return a path's ``[..., expert, hidden]`` activations and its gate's logits."""
        return projected[..., :unit_count].relu().unflatten(-1, (-1, self.hidden)), projected[..., unit_count:]

    def _mix_task_paths(self, tasks: Tensor, shared: Tensor) -> Tensor:
        task_experts, logits = self._split_projection(tasks, self.task_unit_count)
        shared_experts, _ = self._split_projection(shared, self.shared_unit_count)
        shared_experts = shared_experts.unsqueeze(1).expand(-1, self.task_count, -1, -1)
        return _mix_experts(logits, torch.cat([task_experts, shared_experts], 2))

    def _mix_shared_path(self, tasks: Tensor, shared: Tensor) -> Tensor:
        task_experts, _ = self._split_projection(tasks, self.task_unit_count)
        shared_experts, logits = self._split_projection(shared, self.shared_unit_count)
        return _mix_experts(logits, torch.cat([task_experts.flatten(1, 2), shared_experts], 1))

    def forward(self, x: Tensor) -> Tensor:
        tasks, shared = self.input_layer(x).split(self.input_split, -1)
        tasks = tasks.unflatten(-1, (self.task_count, -1))
        for task_layer, shared_layer in zip(self.task_layers, self.shared_layers, strict=True):
            task_inputs = self._mix_task_paths(tasks, shared)
            shared_input = self._mix_shared_path(tasks, shared)
            tasks = task_layer(task_inputs)
            shared = shared_layer(shared_input)
        return self.head(self._mix_task_paths(tasks, shared))
