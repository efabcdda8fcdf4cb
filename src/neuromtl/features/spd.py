"""Functions of symmetric positive definite matrices, batched."""

from collections.abc import Callable
from functools import cache

import numpy as np
import torch
from torch import Tensor

from neuromtl.kernels.gpu import use_kernels

#: Rounded matrices are slightly indefinite. Their eigenvalues are raised to this before a logarithm or root.
MIN_EIGENVALUE = 1e-4
#: A series of degree ``order ** 2 - 1`` takes about ``2 * order`` products. Each matrix uses the lowest valid one.
ORDERS = (8, 16, 24)
#: A series is truncated where its terms have decayed by this factor.
TRUNCATION = 1e-4


def map_eigenvalues(matrices: Tensor, function: Callable[[Tensor], Tensor]) -> Tensor:
    values, vectors = torch.linalg.eigh(matrices)
    return (vectors * function(values)[..., None, :]) @ vectors.mT


def compute_power(matrices: Tensor, exponent: float) -> Tensor:
    return map_eigenvalues(matrices, lambda values: values.clamp(min=MIN_EIGENVALUE) ** exponent)


def compute_logarithm(matrices: Tensor) -> Tensor:
    # On a GPU, matrix products are much faster than eigendecompositions.
    if matrices.dtype == torch.float32 and use_kernels(matrices, "logarithm"):
        return _compute_series_logarithm(matrices)
    return _compute_exact_logarithm(matrices)


def _compute_exact_logarithm(matrices: Tensor) -> Tensor:
    return map_eigenvalues(matrices, lambda values: values.clamp(min=MIN_EIGENVALUE).log())


def _compute_series_logarithm(matrices: Tensor) -> Tensor:
    """Return matrix logarithms by Chebyshev series, or by eigendecomposition if too ill-conditioned for ``ORDERS``."""
    result = torch.empty_like(matrices)
    pending = torch.arange(len(matrices), device=matrices.device)
    identity = torch.eye(matrices.shape[-1], dtype=matrices.dtype, device=matrices.device)
    upper_bound = torch.linalg.matrix_norm(matrices @ matrices, keepdim=True).sqrt()
    for order in ORDERS:
        # log(1 + r^2 - 2 r x) = -2 sum_k r^k T_k(x) / k, for x in [-1, 1].
        rate = TRUNCATION ** (1 / order**2)
        scale = upper_bound[pending] / (1 + rate) ** 2
        lower_bound = (scale * (1 - rate) ** 2).clamp(min=MIN_EIGENVALUE)
        is_in_range = torch.linalg.cholesky_ex(matrices[pending] - lower_bound * identity).info == 0
        batch = pending[is_in_range]
        pending = pending[~is_in_range]
        scale = scale[is_in_range]
        x = ((1 + rate**2) * identity - matrices[batch] / scale) / (2 * rate)
        result[batch] = _evaluate_chebyshev(x, _get_log_coefficients(order, rate).to(x)) + scale.log() * identity
        if not len(pending):
            return result
    result[pending] = _compute_exact_logarithm(matrices[pending])
    return result


@cache
def _get_log_coefficients(order: int, rate: float) -> Tensor:
    """Return the Chebyshev coefficients of ``log(1 + rate^2 - 2 rate x)``, as a table for ``_evaluate_chebyshev``."""
    degree = np.arange(1, order**2)
    table = np.append(0, -2 * rate**degree / degree).reshape(order, order)
    for row in range(order - 1, 0, -1):
        table[row - 1, 1:] -= table[row, :0:-1]  # 2 T_a T_b = T_(a+b) + T_(a-b)
        table[row, 1:] *= 2
    return torch.from_numpy(table)


def _evaluate_chebyshev(x: Tensor, table: Tensor) -> Tensor:
    """Return ``sum_ij table[i, j] T_i(T_n(x)) T_j(x)`` for matrices ``x``, ``n = len(table)`` (Paterson-Stockmeyer)."""
    order = len(table)
    terms = x.new_empty(order + 1, *x.shape)
    terms[0] = torch.eye(x.shape[-1], device=x.device)
    terms[1] = x
    for j in range(2, order + 1):
        torch.baddbmm(terms[j - 2], terms[j - 1], x, beta=-1, alpha=2, out=terms[j])
    parts = torch.tensordot(table, terms[:order], 1)
    for i in range(order - 2, -1, -1):
        if i + 2 < order:
            parts[i] -= parts[i + 2]
        parts[i].baddbmm_(parts[i + 1], terms[order], alpha=2 if i else 1)
    return parts[0]
