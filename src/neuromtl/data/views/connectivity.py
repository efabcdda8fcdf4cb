"""Pearson connectomes, and conversion between matrices and edge vectors."""

import math
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor


def get_region_count(edge_count: int) -> int:
    """Return n such that ``n (n - 1) / 2 == edge_count``. Raise ValueError if there is no such integer."""
    size = (1 + math.isqrt(1 + 8 * edge_count)) // 2
    if size * (size - 1) // 2 != edge_count:
        raise ValueError(f"{edge_count} edges are not the upper triangle of a square matrix; expected n(n-1)/2 edges.")
    return size


@lru_cache(maxsize=4)
def _get_triangle_indices(size: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Return each edge's index in a flattened matrix, and each matrix entry's edge index (0 on the diagonal)."""
    rows, columns = torch.triu_indices(size, size, 1, device=device)
    edge_indices = torch.zeros(size, size, dtype=torch.long, device=device)
    edge_indices[rows, columns] = torch.arange(len(rows), device=device)
    return rows * size + columns, (edge_indices + edge_indices.T).flatten()


def to_edges(matrices: Tensor) -> Tensor:
    """Convert ``[..., region, region]`` to ``[..., edge]``: the upper triangle, row by row."""
    return matrices.flatten(-2).index_select(-1, _get_triangle_indices(matrices.shape[-1], matrices.device)[0])


def to_matrices(edges: Tensor, diagonal: float = 1.0) -> Tensor:
    """Convert ``[..., edge]`` to symmetric ``[..., region, region]``, with ``diagonal`` on the diagonal."""
    size = get_region_count(edges.shape[-1])
    if size == 1:
        return edges.new_full((*edges.shape[:-1], 1, 1), diagonal)
    matrices = edges.index_select(-1, _get_triangle_indices(size, edges.device)[1]).unflatten(-1, (size, size))
    matrices.diagonal(dim1=-2, dim2=-1).fill_(diagonal)
    return matrices


def compute_pearson_edges(series: Tensor) -> Tensor:
    """Correlate ``[..., volume, region]`` into ``[..., edge]``. A constant region's edges are NaN."""
    # Equality, not a small variance: centring a constant leaves rounding noise, and units are arbitrary.
    dead_mask = series.amax(-2, keepdim=True) == series.amin(-2, keepdim=True)
    centred = series - series.mean(-2, keepdim=True)
    products = centred.mT @ centred
    scale = products.diagonal(dim1=-2, dim2=-1).rsqrt().unsqueeze(-2).masked_fill(dead_mask, torch.nan)
    return to_edges(products.mul_(scale).mul_(scale.mT)).clamp_(-1, 1)


def combine_runs(edges: Tensor, volume_counts: Tensor) -> Tensor:
    """Return the ``[edge]`` mean of ``[run, edge]`` ``edges``, weighted by ``volume_counts`` and skipping NaN."""
    weights = volume_counts[:, None] * ~edges.isnan()
    return (edges * weights).nansum(0) / weights.sum(0)


def count_dead_regions(edges: np.ndarray) -> np.ndarray:
    """Return each subject's number of regions whose ``[subject, edge]`` ``edges`` are all NaN."""
    size = get_region_count(edges.shape[1])
    # Not through ``to_matrices``: on a busy machine each small torch call waits for all of torch's threads.
    endpoints = np.array(np.triu_indices(size, 1))
    counts = np.zeros(len(edges))
    for row in np.flatnonzero(np.isnan(edges.max(axis=1))):
        counts[row] = (np.bincount(endpoints[:, np.isnan(edges[row])].ravel()) == size - 1).sum()
    return counts


def get_edge_indices(region_indices: np.ndarray, atlas_size: int) -> np.ndarray:
    """Return the indices of the edges between ``region_indices`` among all edges of ``atlas_size`` regions."""
    edge_indices = to_matrices(torch.arange(atlas_size * (atlas_size - 1) // 2), 0).numpy()
    return edge_indices[np.ix_(region_indices, region_indices)][np.triu_indices(len(region_indices), 1)]
