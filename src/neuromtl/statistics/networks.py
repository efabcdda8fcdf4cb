"""The pairs of networks into which a connectome's edges fall."""

from typing import NamedTuple

import numpy as np

from neuromtl.data.regions.atlas import Regions


class NetworkPairs(NamedTuple):
    """Pairs of brain networks: their ``[pair]`` names, which may be equal, and each edge's pair index, ``[edge]``."""

    first: np.ndarray
    second: np.ndarray
    pair_indices: np.ndarray


def find_network_pairs(regions: Regions | None) -> NetworkPairs | None:
    """Return the pairs of brain networks that an edge joins, alphabetically. None if ``regions`` has no networks."""
    if regions is None or not regions.display_networks:
        return None
    names, network = np.unique(regions.display_networks, return_inverse=True)
    first, second = np.sort(network[np.array(regions.get_edge_endpoints())], axis=0)
    pairs, of_edge = np.unique(first * len(names) + second, return_inverse=True)
    return NetworkPairs(names[pairs // len(names)], names[pairs % len(names)], of_edge)
