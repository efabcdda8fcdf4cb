"""meanMLP (Popov et al., 2024): one MLP applied to each volume, with its outputs averaged over time."""

from torch import Tensor, nn

from neuromtl.models.networks.architectures.layers import UniformDropout


class MeanMLP(nn.Module):
    """Map ``[subject, volume, region]`` time series to ``[subject, output_count]``.

    Args:
        input_size: The number of regions.
        output_count: The number of outputs.
        hidden: The size of the hidden layer, and of the embedding.
        dropout: The dropout probability of each hidden unit in each volume.
    """

    def __init__(self, input_size: int, output_count: int, hidden: int = 160, dropout: float = 0.49) -> None:
        super().__init__()
        self.encoder = nn.Sequential(
            nn.Linear(input_size, hidden), nn.LayerNorm(hidden), nn.ReLU(), UniformDropout(dropout)
        )
        self.head = nn.Linear(hidden, output_count)

    def forward(self, x: Tensor) -> Tensor:
        # The head is linear, so it commutes with the mean over volumes.
        return self.head(self.encoder(x).mean(1))
