"""The problem of ``dual_ridge`` by one Cholesky factorisation, for a kernel that serves a single training set."""

from functools import cache

import torch
import torch.nn.functional as F
from threadpoolctl import ThreadpoolController
from torch import Tensor

#: Up to this many rows, SciPy factorises on one thread. That is twice as fast as PyTorch on AMD CPUs.
MAX_SCIPY_ROWS = 1500
#: The largest ratio of the kernel's trace to the penalty, which bounds the condition number, for a float32 factor.
MAX_FLOAT32_CONDITION = 1e5

_get_threadpool_controller = cache(ThreadpoolController)


class FactoredRidge:
    """Kernel ridge on the rows in ``train_mask``, without forming the inverse that held-out errors require.

    ``kernel`` is float64 ``[row, train]``, with the training rows first and the others after them, each in order.
    ``dtype`` is the lowest precision of the factorisation. If the kernel was computed in float32, a float32 factor
    adds a rounding error of the same order, and takes half the time.
    """

    def __init__(
        self, kernel: Tensor, penalty: float, intercept_index: Tensor, train_mask: Tensor, dtype: torch.dtype
    ) -> None:
        self.rows = train_mask.nonzero()[:, 0]
        self.excluded_kernel = kernel[len(self.rows) :]
        indicators = F.one_hot(intercept_index).to(kernel)
        self.indicators = indicators[train_mask]
        self.excluded_indicators = indicators[~train_mask]
        if not kernel.is_cpu or kernel.trace() > MAX_FLOAT32_CONDITION * penalty:
            dtype = torch.float64
        regularized = kernel[: len(self.rows)].to(dtype, copy=True)
        regularized.diagonal().add_(penalty)
        self.factor = _factorize_matrix(regularized).double()

    def solve(self, y: Tensor) -> tuple[Tensor, Tensor]:
        """Return ``[row, target]`` dual coefficients (0 if excluded) and ``[excluded row, target]`` predictions."""
        whitened = torch.linalg.solve_triangular(
            self.factor, torch.cat([self.indicators, y[self.rows]], 1), upper=False
        )
        indicators, targets = whitened.tensor_split([self.indicators.shape[1]], 1)
        intercepts = torch.linalg.solve(indicators.T @ indicators, indicators.T @ targets)
        dual = torch.linalg.solve_triangular(self.factor.T, targets - indicators @ intercepts, upper=True)
        predictions = self.excluded_kernel @ dual + self.excluded_indicators @ intercepts
        return torch.zeros_like(y).index_copy_(0, self.rows, dual), predictions


def _factorize_matrix(matrix: Tensor) -> Tensor:
    """Return a matrix whose lower triangle is the Cholesky factor of ``matrix``, which may be overwritten."""
    if not matrix.is_cpu or len(matrix) > MAX_SCIPY_ROWS:
        return torch.linalg.cholesky(matrix)
    from scipy.linalg import cho_factor

    # A second thread pool would compete with PyTorch's.
    with _get_threadpool_controller().limit(limits=1, user_api="blas"):
        return torch.from_numpy(cho_factor(matrix.numpy().T, lower=True, overwrite_a=True, check_finite=False)[0])
