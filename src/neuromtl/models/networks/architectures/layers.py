"""Layers shared by several architectures."""

import itertools

import torch
from torch import Tensor, nn


class UniformDropout(nn.Dropout):
    """Dropout for large activations, with ``p`` below 1.

    On a CPU it thresholds uniform samples, which takes under half the time of PyTorch's Bernoulli sampler.
    """

    def forward(self, x: Tensor) -> Tensor:
        if not (self.training and self.p > 0 and x.is_cpu):
            return super().forward(x)
        # bfloat16 samples are too coarse to give the probability p.
        keep_mask = torch.rand_like(x, dtype=torch.float32) >= self.p
        return x * keep_mask.to(x.dtype).div_(1 - self.p)


def create_tower(
    input_size: int, sizes: tuple[int, ...], output_count: int, negative_slope: float, dropout: float
) -> nn.Sequential:
    """Return hidden layers of ``sizes``, each with LeakyReLU and dropout, followed by a linear output layer."""
    layer_sizes = (input_size, *sizes)
    tower = nn.Sequential()
    for fan_in, fan_out in itertools.pairwise(layer_sizes):
        tower.extend([nn.Linear(fan_in, fan_out), nn.LeakyReLU(negative_slope), nn.Dropout(dropout)])
    return tower.append(nn.Linear(layer_sizes[-1], output_count))
