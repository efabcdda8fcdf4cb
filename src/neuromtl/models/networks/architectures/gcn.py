"""BrainGB's graph convolutional network (Cui et al., 2022): rows as node features, weighted sums, concatenation."""

import itertools

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from neuromtl.models.networks.architectures.layers import create_tower

NEGATIVE_SLOPE = 0.2
BOTTLENECK_SIZE = 64


def normalize_adjacency(matrices: Tensor) -> Tensor:
    """Return D^-1/2 (A + I) D^-1/2 for each signed matrix A, where D holds the row sums of ``|A + I|``.

    Absolute degrees are at least 1, and bound the spectral norm by 1 for any signs and any number of regions.
    """
    adjacency = matrices + torch.eye(matrices.shape[-1], dtype=matrices.dtype, device=matrices.device)
    scale = adjacency.abs().sum(-1, keepdim=True).rsqrt()
    return scale * adjacency * scale.mT


class GraphConvolution(nn.Module):
    """A weighted sum of neighbours with ``hidden`` features, then a linear layer and LeakyReLU."""

    def __init__(self, input_size: int, hidden: int, output_size: int) -> None:
        super().__init__()
        self.message = nn.Linear(input_size, hidden)
        self.update = nn.Linear(hidden, output_size)
        nn.init.xavier_uniform_(self.message.weight)
        nn.init.zeros_(self.message.bias)

    def forward(self, adjacency: Tensor, nodes: Tensor) -> Tensor:
        """Map ``[subject, region, input_size]`` ``nodes`` to ``[subject, region, output_size]``."""
        # No activation separates the two layers, so one product with the nodes applies both.
        messages = F.linear(nodes, self.update.weight @ self.message.weight)
        return F.leaky_relu(adjacency @ messages + self.update(self.message.bias), NEGATIVE_SLOPE)


class GCN(nn.Module):
    """Map ``[subject, region, region]`` matrices to ``[subject, output_count]``.

    Edge weights keep their signs, where BrainGB uses absolute values. Batch normalisation pools subjects and regions.

    Args:
        input_size: The number of regions.
        output_count: The number of outputs.
        hidden: The number of features of each graph convolution.
        layers: The number of graph convolutions.
        node_features: The number of features of each region in the embedding.
        tower: The sizes of the fully connected hidden layers.
        dropout: The dropout probability after each layer of ``tower``.
    """

    def __init__(
        self,
        input_size: int,
        output_count: int,
        hidden: int = 360,
        layers: int = 2,
        node_features: int = 8,
        tower: tuple[int, ...] = (256, 32),
        dropout: float = 0.0,
    ) -> None:
        super().__init__()
        sizes = (input_size, *[hidden] * (layers - 1), BOTTLENECK_SIZE)
        self.convolutions = nn.ModuleList(
            GraphConvolution(fan_in, hidden, fan_out) for fan_in, fan_out in itertools.pairwise(sizes)
        )
        self.node_layers = nn.ModuleList(nn.BatchNorm1d(hidden) for _ in range(layers - 1))
        self.node_layers.append(
            nn.Sequential(
                nn.Linear(BOTTLENECK_SIZE, node_features), nn.LeakyReLU(NEGATIVE_SLOPE), nn.BatchNorm1d(node_features)
            )
        )
        self.head = create_tower(input_size * node_features, tower, output_count, NEGATIVE_SLOPE, dropout)

    def forward(self, x: Tensor) -> Tensor:
        adjacency = normalize_adjacency(x)
        nodes = x
        for convolution, node_layer in zip(self.convolutions, self.node_layers, strict=True):
            nodes = node_layer(convolution(adjacency, nodes).flatten(0, 1)).unflatten(0, x.shape[:2])
        return self.head(nodes.flatten(1))
