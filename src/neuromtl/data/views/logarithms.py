"""Each connectome's matrix logarithm and inverse. They need no reference, so are computed once and cached."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from neuromtl.data.cache import Arrays, load_or_compute
from neuromtl.data.views.connectivity import get_region_count, to_edges, to_matrices
from neuromtl.hashing import compute_digest
from neuromtl.kernels.algebra import map_blocks

#: Smaller arrays are faster to compute than to load from the cache.
MIN_CACHED_SIZE = 1 << 20


def compute_logarithms(edges: np.ndarray, shrinkages: tuple[float, ...], cache: Path | None = None) -> Tensor:
    """Return ``[subject, shrinkage, edge + region]``: the upper triangle and diagonal of ``logm((1 - s) C + s I)``.

    C is a subject's correlation matrix, from ``[subject, edge]`` ``edges``, and s is each of ``shrinkages``.
    Missing correlations are set to zero, as are the negative eigenvalues of rounded or thresholded matrices.
    """

    def compute_block(values: Tensor, vectors: Tensor) -> Tensor:
        parts = []
        for shrinkage in shrinkages:
            matrices = (vectors * (values * (1 - shrinkage) + shrinkage).log()[:, None]) @ vectors.mT
            parts.append(torch.cat([to_edges(matrices), matrices.diagonal(dim1=1, dim2=2)], 1))
        return torch.stack(parts, 1)

    shape = (len(shrinkages), edges.shape[1] + get_region_count(edges.shape[1]))
    return _apply_spectral_function(edges, compute_block, shape, "logarithms", shrinkages, cache)


def compute_partial_correlations(edges: np.ndarray, shrinkage: float, cache: Path | None = None) -> Tensor:
    """Return ``[subject, edge]``: ``-P_ij / sqrt(P_ii P_jj)``, for P the inverse of ``(1 - s) C + s I``.

    s is ``shrinkage`` and C the correlation matrix, with NaN and negative eigenvalues zeroed. NaN ``edges`` stay NaN.
    """

    def compute_block(values: Tensor, vectors: Tensor) -> Tensor:
        roots = F.normalize(vectors * (values * (1 - shrinkage) + shrinkage).rsqrt()[:, None], dim=2)
        return -to_edges(roots @ roots.mT)

    result = _apply_spectral_function(edges, compute_block, edges.shape[1:], "partial", shrinkage, cache)
    return result.masked_fill(torch.from_numpy(edges).isnan(), torch.nan)


def _apply_spectral_function(
    edges: np.ndarray,
    function: Callable[[Tensor, Tensor], Tensor],
    shape: tuple[int, ...],
    name: str,
    settings: object,
    cache: Path | None,
) -> Tensor:
    """Return ``function(eigenvalues, eigenvectors)`` as ``[subject, *shape]``, cached by ``name`` and ``settings``."""
    source = torch.from_numpy(edges)

    def compute_arrays() -> Arrays:
        result = torch.empty(len(edges), *shape)

        def fill_block(rows: Tensor) -> None:
            values, vectors = torch.linalg.eigh(to_matrices(source[rows].float().nan_to_num_(0.0)))
            result[rows] = function(values.clamp(min=0), vectors)

        list(map_blocks(fill_block, torch.arange(len(edges)), get_region_count(edges.shape[1])))
        return {name: result.numpy()}

    if cache is None or edges.size < MIN_CACHED_SIZE:
        return torch.from_numpy(compute_arrays()[name])
    cache_key = f"{name} {settings} {edges.shape} {compute_digest(np.ascontiguousarray(edges).data)}"
    return torch.from_numpy(load_or_compute(cache, cache_key, (), compute_arrays)[0][name])
