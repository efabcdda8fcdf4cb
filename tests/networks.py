"""Small networks, and a cohort whose series differ in length."""

import numpy as np
from torch import nn

from neuromtl import Cohort
from neuromtl.data.simulated import Simulated

INPUT_KINDS = ("vector", "matrix", "series")
SMALL_ARCHITECTURES = {
    "brainnetcnn": {"channels": (4, 4), "hidden": 8, "tower": (8,), "dropout": 0.1},
    "brain_transformer": {"layers": 1, "heads": 2, "feedforward": 8, "clusters": 4, "hidden": 4, "tower": (8,)},
    "gcn": {"hidden": 8, "node_features": 4, "tower": (8,), "dropout": 0.1},
    "mean_mlp": {"hidden": 24, "dropout": 0.1},
    "ple": {"hidden": 8, "tower": (8,), "dropout": 0.1},
}


class SmallNetwork(nn.Module):
    """Takes any input kind, and has batch normalisation."""

    def __init__(self, input_size, output_count, hidden=6, dropout=0.0):
        super().__init__()
        self.encoder = nn.Linear(input_size, hidden)
        self.head = nn.Sequential(nn.BatchNorm1d(hidden), nn.Dropout(dropout), nn.Linear(hidden, output_count))

    def forward(self, x):
        features = self.encoder(x)
        return self.head(features.tanh() if x.dim() == 2 else features.square().mean(1))


def create_scans_and_table(**settings):
    source = Simulated(**{"subjects": 60, "regions": 14, "volumes": 50, "sites": 2, "dead_fraction": 0, **settings})
    scans = [scan[: source.volumes - 5 * (index % 7)] for index, scan in enumerate(source.series())]
    table = source.table()
    table["dx"] = table["study"].where(table["case"] == 1, "control")
    table["score"] = table["age"].where(np.arange(len(table)) % 5 > 0)
    return scans, table


def create_mixed_cohort(**keys):
    """Return the scans, and a cohort with a multiclass task and a continuous one that has missing targets."""
    scans, table = create_scans_and_table()
    return scans, Cohort.from_arrays(scans, table, site="site", tasks=[{"column": "dx"}, {"column": "score"}], **keys)
