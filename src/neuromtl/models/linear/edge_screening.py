"""Finds the edges that correlate with permuted targets, in several overlapping training sets at once.

The subjects are partitioned into cells that belong to the same training sets, such as the folds of a k-fold split. The
products of edges and targets are computed once per cell, and each training set adds up those of its cells. Nothing is
subtracted from a total, so not even the rounding of a set's correlations depends on the values of other subjects.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from neuromtl.kernels.algebra import multiply_matrices
from neuromtl.models.scaling import CONSTANT_TOLERANCE

#: The number of edges in a block, which shrinks towards the minimum so that its correlations fit in the CPU cache.
EDGE_BLOCK_SIZE = 512
MIN_EDGE_BLOCK_SIZE = 128
CACHED_CORRELATION_COUNT = 1 << 20
#: A target is constant if its SD is below this fraction of its mean, which is the rounding error of float64 means.
CONSTANT_TARGET_TOLERANCE = 1e-13


class Candidates(NamedTuple):
    """One training set's ``[edge]`` means, ``[2, candidate]`` permutation and edge indices, and their Pearson r."""

    edge_means: Tensor
    indices: Tensor
    r: Tensor


def assign_cells(train_masks: Tensor) -> Tensor:
    """Return a ``[subject]`` code whose bit ``i`` is row ``i`` of ``[set, subject]`` ``train_masks``; up to 63 sets."""
    return (train_masks.long() << torch.arange(len(train_masks))[:, None]).sum(0)


def screen_edges(x: Tensor, y: Tensor, train_masks: Tensor, limits: Tensor) -> list[Candidates]:
    """Return each training set's candidates, which include every permutation and edge with ``|r|`` above its limit.

    Args:
        x: ``[subject, edge]``.
        y: ``[permutation, subject]`` float64 targets, read only for training subjects.
        train_masks: ``[set, subject]``, each with at least one subject.
        limits: ``[set]`` critical correlations.
    """
    codes = assign_cells(train_masks)
    cell_rows = [(codes == code).nonzero()[:, 0] for code in codes[codes > 0].unique()]
    membership = train_masks[:, [int(rows[0]) for rows in cell_rows]].double().to(x.device)
    counts = membership * membership.new_tensor([len(rows) for rows in cell_rows])
    root_counts = counts.sum(1, keepdim=True).sqrt()

    cell_targets = [y[:, rows].to(x.device) for rows in cell_rows]
    target_means, target_shifts, target_norms, cell_norms = _centre_cells([part.T for part in cell_targets], counts)
    target_norms[target_norms <= CONSTANT_TARGET_TOLERANCE * root_counts * target_means.abs()] = torch.inf
    # Dividing by each set's smallest norm over permutations leaves one threshold per edge, and keeps float32 in range.
    set_scales = target_norms.amin(1, keepdim=True).nan_to_num(posinf=1.0)
    cell_scales = cell_norms.amax(1).clamp(min=torch.finfo(torch.float64).tiny)
    unit_targets = [(part / scale).to(x) for part, scale in zip(cell_targets, cell_scales, strict=True)]
    within_weights = (membership * cell_scales / set_scales).to(x)
    between_weights = (target_shifts * (counts / set_scales)[..., None]).mT.contiguous().to(x)
    target_factors = (set_scales / target_norms).to(x)

    cell_rows = [rows.to(x.device) for rows in cell_rows]
    limits = limits.to(x)[:, None]
    edge_means = x.new_empty(len(counts), x.shape[1])
    block_size = min(EDGE_BLOCK_SIZE, max(MIN_EDGE_BLOCK_SIZE, CACHED_CORRELATION_COUNT // target_norms.numel()))
    index_blocks = []
    r_blocks = []
    for start in range(0, x.shape[1], block_size):
        columns = slice(start, start + block_size)
        cells = [x[:, columns].index_select(0, rows) for rows in cell_rows]
        means, shifts, norms, _ = _centre_cells(cells, counts)
        edge_means[:, columns] = means
        norms = norms.where(norms > CONSTANT_TOLERANCE * root_counts * means.abs(), torch.inf).to(x)
        within = [multiply_matrices(part, cell) for part, cell in zip(unit_targets, cells, strict=True)]
        if len(cells) == len(counts) == 1:
            products = within[0][None].mul_(within_weights)
        else:
            products = (within_weights @ torch.stack(within).flatten(1)).view(len(counts), len(y), -1)
            products.baddbmm_(between_weights, shifts.to(x))
        indices = _find_exceeding(products, limits * norms)
        row = indices // products.shape[2]
        edge = indices - row * products.shape[2]
        r = products.take(indices) * target_factors.take(row) / norms[row // len(y), edge]
        bounds = torch.searchsorted(row, len(y) * torch.arange(1, len(counts), device=x.device)).tolist()
        index_blocks.append(torch.stack([row % len(y), edge + start]).int().tensor_split(bounds, 1))
        r_blocks.append(r.tensor_split(bounds))
    return [
        Candidates(
            means, torch.cat([block[index] for block in index_blocks], 1), torch.cat([r[index] for r in r_blocks])
        )
        for index, means in enumerate(edge_means)
    ]


def _centre_cells(cells: list[Tensor], counts: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Centre each ``[subject, column]`` cell in place. ``counts`` is each cell's size in each set, ``[set, cell]``.

    Return, in float64, the ``[set, column]`` means, the ``[set, cell, column]`` differences of the cells' means from
    them, the ``[set, column]`` norms about them, and the ``[cell, column]`` norms of the centred cells.
    """
    cell_means = torch.stack([cell.mean(0) for cell in cells])
    squares = torch.stack([cell.sub_(mean).square().sum(0) for cell, mean in zip(cells, cell_means, strict=True)])
    means = counts @ cell_means.double() / counts.sum(1, keepdim=True)
    shifts = cell_means - means[:, None]
    norms = (counts.sign() @ squares.double() + (counts[..., None] * shifts.square()).sum(1)).sqrt()
    return means, shifts, norms, squares.double().sqrt()


def _find_exceeding(products: Tensor, limits: Tensor) -> Tensor:
    """Return the flat indices where ``[set, permutation, edge]`` ``|products|`` exceed ``[set, edge]`` ``limits``."""
    if not products.is_cpu:
        return (products.abs() > limits[:, None]).flatten().nonzero()[:, 0]
    # NumPy compares several times faster than PyTorch, and one set's temporary array stays in the cache.
    mask = np.empty(products.shape, bool)
    for set_products, set_limits, set_mask in zip(products.numpy(), limits.numpy(), mask, strict=True):
        np.greater(np.abs(set_products), set_limits, out=set_mask)
    return torch.from_numpy(np.flatnonzero(mask))
