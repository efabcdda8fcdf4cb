"""The Brain Network Transformer (Kan et al., 2022): each region's row of the connectome is a token."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from neuromtl.models.networks.architectures.layers import UniformDropout, create_tower

NEGATIVE_SLOPE = 0.01


class EncoderLayer(nn.Module):
    """A post-norm transformer layer with residual dropout (Vaswani et al., 2017, sections 3.1 and 5.4).

    The head size is ``size / heads`` rounded up, so ``heads`` need not divide ``size``.
    """

    def __init__(self, size: int, heads: int, feedforward: int, dropout: float) -> None:
        super().__init__()
        self.heads = heads
        self.head_size = math.ceil(size / heads)
        self.input_projection = nn.Linear(size, 3 * heads * self.head_size)
        self.output_projection = nn.Linear(heads * self.head_size, size)
        self.attention_norm = nn.LayerNorm(size)
        self.feedforward = nn.Sequential(
            nn.Linear(size, feedforward), nn.ReLU(inplace=True), nn.Linear(feedforward, size)
        )
        self.feedforward_norm = nn.LayerNorm(size)
        self.dropout = UniformDropout(dropout)
        nn.init.xavier_uniform_(self.input_projection.weight)
        nn.init.zeros_(self.input_projection.bias)
        nn.init.zeros_(self.output_projection.bias)

    def compute_attention(self, tokens: Tensor) -> Tensor:
        # The CPU kernel of scaled_dot_product_attention has no batching rule for vmap.
        projected = self.input_projection(tokens).unflatten(-1, (3, self.heads, self.head_size))
        query, key, value = projected.permute(2, 0, 3, 1, 4).contiguous().unbind()
        attention = (query * self.head_size**-0.5 @ key.mT).softmax(-1)
        return self.output_projection((attention @ value).transpose(1, 2).flatten(2))

    def forward(self, tokens: Tensor) -> Tensor:
        tokens = self.attention_norm(tokens + self.dropout(self.compute_attention(tokens)))
        # On a matrix, nn.Linear returns no view, for which the in-place ReLU would copy its gradient.
        update = self.feedforward(tokens.flatten(0, 1)).view_as(tokens)
        return self.feedforward_norm(tokens + self.dropout(update))


class ClusterReadout(nn.Module):
    """The orthonormal clustering readout (OCRead), followed by a projection of each cluster to ``hidden`` features."""

    centers: Tensor

    def __init__(self, size: int, clusters: int, hidden: int) -> None:
        super().__init__()
        self.register_buffer("centers", nn.init.orthogonal_(torch.empty(clusters, size)))
        self.projection = nn.Linear(size, hidden)

    def forward(self, tokens: Tensor) -> Tensor:
        """Map ``[subject, region, size]`` ``tokens`` to ``[subject, cluster, hidden]``."""
        assignment = F.linear(tokens, self.centers).softmax(-1)
        # Pooling is linear, and costs less after the projection.
        return assignment.mT @ F.linear(tokens, self.projection.weight) + self.projection.bias


class BrainNetworkTransformer(nn.Module):
    """Map ``[subject, region, region]`` matrices to ``[subject, output_count]``.

    Args:
        input_size: The number of regions.
        output_count: The number of outputs.
        layers: The number of transformer layers.
        heads: The number of attention heads.
        feedforward: The hidden size of each layer's feed-forward network.
        clusters: The number of fixed cluster centres. They are orthonormal, so at most ``input_size`` are used.
        hidden: The number of features of each cluster in the embedding.
        tower: The sizes of the fully connected hidden layers.
        dropout: The dropout probability on each residual branch.
    """

    def __init__(
        self,
        input_size: int,
        output_count: int,
        layers: int = 2,
        heads: int = 4,
        feedforward: int = 1024,
        clusters: int = 100,
        hidden: int = 8,
        tower: tuple[int, ...] = (256, 32),
        dropout: float = 0.1,
    ) -> None:
        super().__init__()
        cluster_count = min(clusters, input_size)
        self.encoder = nn.Sequential(*(EncoderLayer(input_size, heads, feedforward, dropout) for _ in range(layers)))
        self.readout = ClusterReadout(input_size, cluster_count, hidden)
        self.head = create_tower(cluster_count * hidden, tower, output_count, NEGATIVE_SLOPE, dropout=0.0)

    def forward(self, x: Tensor) -> Tensor:
        clusters = F.leaky_relu(self.readout(self.encoder(x)), NEGATIVE_SLOPE)
        return self.head(clusters.flatten(1))
