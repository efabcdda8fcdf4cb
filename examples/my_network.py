"""A network for ``model=torch model.network=examples/my_network.py:MyNetwork model.input=matrix``."""

from torch import nn


class MyNetwork(nn.Module):
    """Embed each region's row of the matrix, then read out all regions together."""

    def __init__(self, input_size, output_count, hidden=16, dropout=0.3):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(input_size, hidden), nn.GELU())
        self.head = nn.Sequential(
            nn.Flatten(),
            nn.BatchNorm1d(input_size * hidden),
            nn.Dropout(dropout),
            nn.Linear(input_size * hidden, output_count),
        )

    def forward(self, x):
        """Map ``[subject, region, region]`` matrices to ``[subject, output_count]``."""
        return self.head(self.encoder(x))
