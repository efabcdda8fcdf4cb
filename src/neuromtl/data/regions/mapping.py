"""Mapping of connectomes from one atlas to another by weighted means of regions."""

import numpy as np
import torch
from torch import Tensor

from neuromtl.data.regions.atlas import Regions
from neuromtl.data.views.connectivity import to_edges, to_matrices
from neuromtl.kernels.algebra import map_blocks, multiply_matrices

#: In millimetres: the SD of the Gaussian that weighs a region by the distance between centres.
KERNEL_STD = 6.0


def compute_mapping_weights(source: Regions, target: Regions) -> tuple[Tensor, str]:
    """Return the ``[target region, source region]`` mapping weights, and a note on the method. Both need centres.

    If both have images, a weight is a fraction of the overlapping voxels. Otherwise, and for a region without
    overlap, it decreases with distance.
    """
    assert source.centres is not None
    assert target.centres is not None
    distances = torch.cdist(torch.tensor(target.centres).double(), torch.tensor(source.centres).double())
    weights = (-(distances**2) / (2 * KERNEL_STD**2)).softmax(1).float()
    atlases = f"{source.title} to {target.title}"
    if source.parcellation is None or target.parcellation is None:
        nearest = np.linalg.norm(target.centres[:, None] - source.centres, axis=-1).min(axis=1)
        return weights, (
            f"Mapped by distance: {atlases}. The nearest centre is a median {np.median(nearest):.1f} mm away and "
            f"at most {nearest.max():.1f} mm."
        )
    overlaps = torch.from_numpy(target.parcellation.count_overlaps(source.parcellation)).float()
    totals = overlaps.sum(1, keepdim=True)
    note = f"Mapped by voxel overlap: {atlases}."
    if (totals == 0).any():
        note += f" {int((totals == 0).sum())} regions overlap none, and are mapped by distance."
    return (overlaps / totals).where(totals > 0, weights), note


def map_connectomes(edges: np.ndarray, weights: Tensor) -> np.ndarray:
    """Return the edges of ``M C M^T`` with unit diagonal, for ``[target, source]`` ``weights`` M and connectomes C."""
    # Weights this small would only slow the products down, as subnormal numbers.
    weights = weights.where(weights > 1e-6, 0.0)

    def map_block(block: Tensor) -> Tensor:
        matrices = to_matrices(block)
        valid_mask = torch.ones(len(block), weights.shape[1])
        for row in block.sum(1).isnan().nonzero()[:, 0]:
            valid_mask[row] = matrices[row].isnan().sum(1) < len(matrices[row]) - 1
            matrices[row].nan_to_num_(0.0).diagonal().copy_(valid_mask[row])
        matrices = weights @ multiply_matrices(matrices.flatten(0, 1), weights.T).unflatten(0, matrices.shape[:2])
        # A mapped region is dead if at least half of its weight is on dead regions.
        scale = matrices.diagonal(dim1=1, dim2=2).rsqrt().where(valid_mask @ weights.T > 0.5, torch.nan)
        return to_edges(matrices.mul_(scale[:, None]).mul_(scale[..., None])).clamp_(-1, 1)

    return torch.cat(list(map_blocks(map_block, torch.from_numpy(edges), max(weights.shape)))).numpy()
