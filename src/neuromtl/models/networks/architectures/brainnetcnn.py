"""BrainNetCNN (Kawahara et al., 2017), with its convolutions computed as matrix products."""

import itertools

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from neuromtl.models.networks.architectures.layers import create_tower

NEGATIVE_SLOPE = 0.33
# On a CPU, subjects are processed in chunks of about this many edges, so that their activations stay in cache.
CHUNK_EDGE_COUNT = 100_000


class EdgeToEdge(nn.Module):
    """Cross-shaped filters: the output at edge (i, j) is a filter of row i plus a filter of column j."""

    def __init__(self, region_count: int, input_channels: int, output_channels: int) -> None:
        super().__init__()
        self.row_filter = nn.Linear(input_channels * region_count, output_channels)
        self.column_filter = nn.Linear(region_count * input_channels, output_channels, bias=False)

    def forward(self, edges: Tensor) -> tuple[Tensor, Tensor]:
        """Map ``[subject, row, channel, column]`` ``edges`` to row and column terms, ``[subject, channel, region]``.

        In this layout both filters read ``edges`` without a copy.
        """
        rows = self.row_filter(edges.flatten(2)).mT
        columns = self.column_filter.weight.expand(len(edges), -1, -1) @ edges.flatten(1, 2)
        return rows, columns


def activate_edges(rows: Tensor, columns: Tensor) -> Tensor:
    """Return LeakyReLU(``rows[i] + columns[j]``) as ``[subject, row, channel, column]``."""
    return F.leaky_relu_(rows.mT.contiguous().unsqueeze(-1) + columns.unsqueeze(1), NEGATIVE_SLOPE)


class EdgeToNode(nn.Module):
    """One row filter of ``activate_edges(rows, columns)``, computed without that tensor.

    In row i the positive edges are those with ``-columns[j] < rows[i]``: a prefix of the sorted columns. Prefix sums
    therefore give the filter in O(R log R) time for R regions, instead of O(R^2).
    """

    def __init__(self, region_count: int, channels: int) -> None:
        super().__init__()
        self.row_filter = nn.Linear(channels * region_count, 1)

    def forward(self, rows: Tensor, columns: Tensor) -> Tensor:
        """Map ``[subject, channel, region]`` ``rows`` and ``columns`` to ``[subject, region]``."""
        weight = self.row_filter.weight.view(columns.shape[1:]).expand_as(columns)
        # Prefix sums need the parameters' precision under autocast.
        rows = rows.to(weight.dtype).contiguous()
        thresholds, order = columns.to(weight.dtype).neg().sort()
        positive_counts = torch.searchsorted(thresholds, rows.detach())
        sorted_weight = weight.gather(-1, order)

        def sum_with_slopes(terms: Tensor) -> Tensor:
            prefix_sums = F.pad(terms.cumsum(-1), (1, 0))
            positive_sums = prefix_sums.gather(-1, positive_counts)
            return NEGATIVE_SLOPE * prefix_sums[..., -1:] + (1 - NEGATIVE_SLOPE) * positive_sums

        nodes = rows * sum_with_slopes(sorted_weight) - sum_with_slopes(sorted_weight * thresholds)
        return nodes.sum(1) + self.row_filter.bias


class BrainNetCNN(nn.Module):
    """Map ``[subject, region, region]`` matrices to ``[subject, output_count]``.

    Args:
        input_size: The number of regions.
        output_count: The number of outputs.
        channels: The number of filters in each edge-to-edge layer.
        hidden: The number of node-to-graph filters, which is the size of the embedding.
        tower: The sizes of the fully connected hidden layers.
        dropout: The dropout probability after the node-to-graph layer and each layer of ``tower``.
    """

    def __init__(
        self,
        input_size: int,
        output_count: int,
        channels: tuple[int, ...] = (32, 64),
        hidden: int = 256,
        tower: tuple[int, ...] = (128, 30),
        dropout: float = 0.5,
    ) -> None:
        super().__init__()
        self.edge_to_edge = nn.ModuleList(EdgeToEdge(input_size, *pair) for pair in itertools.pairwise((1, *channels)))
        self.edge_to_node = EdgeToNode(input_size, channels[-1])
        self.node_to_graph = nn.Linear(input_size, hidden)
        self.dropout = nn.Dropout(dropout)
        self.head = create_tower(hidden, tower, output_count, NEGATIVE_SLOPE, dropout)

    def compute_nodes(self, x: Tensor) -> Tensor:
        first_layer, *other_layers = self.edge_to_edge
        terms = first_layer(x.unsqueeze(2))
        for layer in other_layers:
            terms = layer(activate_edges(*terms))
        return F.leaky_relu(self.edge_to_node(*terms), NEGATIVE_SLOPE)

    def forward(self, x: Tensor) -> Tensor:
        chunk_size = max(1, CHUNK_EDGE_COUNT // x.shape[-1] ** 2) if x.is_cpu else len(x)
        nodes = torch.cat([self.compute_nodes(chunk) for chunk in x.split(chunk_size)])
        embedding = F.leaky_relu(self.node_to_graph(nodes), NEGATIVE_SLOPE)
        return self.head(self.dropout(embedding))
