"""How each edge covaries with a model's output (its Haufe pattern; Haufe et al., 2014), and with the target.

Unlike a weight, which can be large only to cancel noise, a pattern is large only with signal, and any model has one.
"""

from collections.abc import Iterable

import torch
import torch.nn.functional as F
from torch import Tensor

from neuromtl.kernels.algebra import multiply_matrices

#: The number of permutations, and of columns, in a block of correlations that fits in the CPU cache.
CPU_BLOCK_SIZE = 1024
GPU_BLOCK_SIZE = 4096


def compute_haufe_patterns(x: Tensor | Iterable[Tensor], scores: Tensor, member_mask: Tensor) -> Tensor:
    """Return ``[task, edge]`` Haufe patterns: each edge's change per SD of ``scores``, the ``[task, subject]`` outputs.

    ``x`` is ``[subject, edge]`` or its consecutive blocks of rows, and is overwritten. Each task uses its subjects in
    ``member_mask``, which is shaped like ``scores``.
    """
    sizes = member_mask.sum(-1, keepdim=True).to(scores)
    centred = scores - scores.where(member_mask, 0.0).sum(-1, keepdim=True) / sizes
    units = F.normalize(centred.where(member_mask, 0.0), dim=-1) / sizes.clamp(min=1).sqrt()
    offset = None
    patterns = torch.zeros(())
    for block in [x] if isinstance(x, Tensor) else x:
        # The units sum to zero, so an offset common to all blocks changes only the rounding error.
        offset = block.mean(0) if offset is None else offset
        patterns = patterns + multiply_matrices(units[:, : len(block)].to(block), block.sub_(offset)).cpu()
        units = units[:, len(block) :]
    return patterns


def compute_edge_p_values(x: Tensor, targets: Tensor, site: Tensor, pair: Tensor | None = None) -> dict[str, Tensor]:
    """Test each edge's correlation with the target within sites, against each permutation's largest absolute one.

    Args:
        x: ``[subject, edge]``, overwritten.
        targets: ``[task, permutation, subject]``: the true targets, and then permutations within sites.
        site: ``[subject]`` site indices.
        pair: ``[edge]`` index of the pair of brain networks that each edge joins, to test each pair's mean edge too.

    Returns:
        The ``[task, edge]`` correlations ``target_r`` and family-wise corrected p-values ``p_corrected``. With
        ``pair``, also their ``[task, pair]`` counterparts ``r_networks`` and ``p_networks``.
    """
    centre_within_sites(x, site.to(x.device))
    targets = centre_within_sites(targets.movedim(-1, 0).clone(), site).movedim(0, -1)
    units = F.normalize(targets, dim=-1).to(x)
    tested_columns = {("target_r", "p_corrected"): x}
    if pair is not None:
        pair_sums = x.new_zeros(len(x), int(pair.max()) + 1)
        tested_columns["r_networks", "p_networks"] = pair_sums.index_add_(1, pair.to(x.device), x)
    maps = {}
    for (r_name, p_name), columns in tested_columns.items():
        columns /= columns.norm(dim=0).clamp(min=1e-12)
        maps[r_name] = (units[:, 0] @ columns).cpu()
        maps[p_name] = torch.stack([_compute_corrected_p_values(columns, unit) for unit in units])
    return maps


def centre_within_sites(values: Tensor, site: Tensor) -> Tensor:
    """Subtract each site's mean from the ``[subject, ...]`` ``values`` in place, and return them."""
    site_indices = site.unique()
    for index in site_indices:
        shifted = values if len(site_indices) == 1 else values[site == index]
        # Shifting first makes a constant exactly zero, where its mean would leave rounding errors to correlate.
        shifted -= shifted[0].clone()
        shifted -= shifted.mean(0)
        if shifted is not values:
            values[site == index] = shifted
    return values


def _compute_corrected_p_values(x: Tensor, unit: Tensor) -> Tensor:
    block_size = CPU_BLOCK_SIZE if x.is_cpu else GPU_BLOCK_SIZE
    null = x.new_zeros(len(unit) - 1)
    for columns in map(Tensor.contiguous, x.split(block_size, 1)):
        for maxima, part in zip(null.split(block_size), unit[1:].split(block_size), strict=True):
            maxima.clamp_(min=multiply_matrices(part, columns).abs_().amax(1))
    below_count = torch.searchsorted(null.sort().values, (unit[0] @ x).abs() * (1 - 1e-5))
    return (1 - below_count.double() / len(unit)).cpu()
