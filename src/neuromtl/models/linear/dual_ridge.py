"""The ridge solver: minimise ``|y - K a - Z b|^2 + penalty a' K a`` over dual coefficients ``a`` and intercepts ``b``.

``K`` is a float64 kernel and ``Z`` assigns each row to an intercept. With ``A = (K + penalty I)^-1`` and the precision
matrix ``P = A - A Z (Z' A Z)^-1 Z' A``, the solution is ``a = P y``. A fit without the rows ``V`` has the errors
``P_VV^-1 (P y)_V`` on them, and its precision matrix is the Schur complement of ``P_VV``. Both identities are exact,
so excluded rows do not affect a fit. Three classes apply ``P``, at different costs:

- ``CholeskyRidge`` never forms it. It is the cheapest for one intercept and no held-out errors.
- ``InverseRidge`` forms it for the training rows, which also gives their held-out errors.
- ``DowndatedRidge`` derives any training set's fit from the ``P`` of all rows, so equal penalties share one inverse.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

#: The fraction of rows in the training set above which ``DowndatedRidge`` is cheaper than ``InverseRidge``.
MIN_DOWNDATE_FRACTION = 0.55
#: The fraction of rows above which ``restrict_precision`` is cheaper than ``compute_precision``.
MIN_RESTRICT_FRACTION = 0.65


def solve_regularized(matrix: Tensor, penalty: Tensor | float, rhs: Tensor, rtol: float | None = None) -> Tensor:
    """Return ``(matrix + diag(penalty))^-1 rhs``.

    If ``rtol`` is given, and ``penalty`` is 0 or too small to make the sum positive definite, return the minimum-norm
    solution instead, ignoring the eigenvalues of ``matrix`` below ``rtol`` times the largest.
    """
    if rtol is None or penalty:
        regularized = matrix.clone()
        regularized.diagonal().add_(penalty)
        factor, has_failed = torch.linalg.cholesky_ex(regularized)
        if not has_failed:
            return torch.cholesky_solve(rhs, factor)
        if rtol is None:
            return torch.linalg.solve(regularized, rhs)
    return torch.linalg.pinv(matrix, hermitian=True, rtol=rtol) @ rhs


def compute_total_variance(kernel: Tensor) -> float:
    """Return the mean diagonal of the centred ``kernel`` (if linear, the summed feature variance); 1 if that is 0."""
    return max(float(kernel.diagonal().mean() - kernel.mean()), 0.0) or 1.0


class CenteredKernel:
    """A ``[train, train]`` kernel, centred to eliminate one intercept. ``matrix`` has a mean diagonal of 1."""

    def __init__(self, kernel: Tensor) -> None:
        self.variance = compute_total_variance(kernel)
        self.means = kernel.mean(0)
        self.matrix = (kernel - self.means).sub_((self.means - self.means.mean())[:, None]).div_(self.variance)

    def transform(self, test_kernel: Tensor) -> Tensor:
        """Centre and scale a ``[test, train]`` kernel with the training rows' statistics."""
        shifted = test_kernel - self.means
        return shifted.sub_(shifted.mean(1, keepdim=True)).div_(self.variance)

    def restore_solution(self, dual: Tensor, intercept: Tensor) -> tuple[Tensor, Tensor]:
        """Return ``dual`` (``[target, train]``) and ``intercept`` (``[target]``) converted to the uncentred kernel."""
        dual = (dual - dual.mean(1, keepdim=True)) / self.variance
        return dual, intercept - dual @ self.means


@dataclass(frozen=True)
class CholeskyRidge:
    """Ridge regression with one intercept for ``[target, train]`` values ``y``, with one factorisation per penalty.

    Attributes:
        matrix: a centred kernel or, for the primal problem, ``features.T @ features``.
        features: centred ``[train, feature]`` values, to solve the primal problem where that is smaller.
        rtol: if given, a singular system gets its minimum-norm solution, with this relative eigenvalue cutoff.
    """

    matrix: Tensor
    features: Tensor | None = None
    rtol: float | None = None

    def solve(self, penalty: float, y: Tensor) -> tuple[Tensor, Tensor]:
        """Return ``[target, train]`` dual coefficients (primal: ``[target, feature]``) and ``[target]`` intercepts."""
        return solve_regularized(self.matrix, penalty, self._compute_rhs(y), self.rtol).T, y.mean(1)

    def predict(self, penalties: list[float], y: Tensor, test_inputs: Tensor) -> Iterator[Tensor]:
        """Yield ``[target, test]`` predictions for each penalty, from centred test rows of the kernel or features."""
        rhs = self._compute_rhs(y)
        intercept = y.mean(1, keepdim=True)
        for penalty in penalties:
            # The inverse is symmetric, so it is applied to the side with fewer columns.
            if len(test_inputs) < len(y):
                yield rhs.T @ solve_regularized(self.matrix, penalty, test_inputs.T, self.rtol) + intercept
            else:
                yield solve_regularized(self.matrix, penalty, rhs, self.rtol).T @ test_inputs.T + intercept

    def _compute_rhs(self, y: Tensor) -> Tensor:
        centered = (y - y.mean(1, keepdim=True)).T
        return centered if self.features is None else (self.features.T @ centered.to(self.features)).double()


def compute_precision(kernel: Tensor, penalty: float, intercept_index: Tensor) -> Tensor:
    """Return the matrix mapping targets to ridge duals, with an intercept per distinct index. Overwrites ``kernel``."""
    kernel.diagonal().add_(penalty)
    inverse = torch.cholesky_inverse(torch.linalg.cholesky(kernel)).mT
    indicators = F.one_hot(intercept_index).to(inverse)
    projected = inverse @ indicators
    return inverse.addmm_(projected, torch.linalg.solve(indicators.T @ projected, projected.T), alpha=-1)


def restrict_precision(precision: Tensor, keep_mask: Tensor) -> Tensor:
    """Return the precision matrix of the rows in ``keep_mask``, as a Schur complement of that of all rows."""
    rows = keep_mask.nonzero()[:, 0]
    solver = DowndatedRidge(precision, keep_mask)
    downdate = torch.linalg.solve_triangular(solver.factor, solver.excluded_precision[:, rows], upper=False)
    return precision.index_select(0, rows).index_select(1, rows).addmm_(downdate.T, downdate, alpha=-1)


def batch_groups_by_size(groups: Tensor) -> list[Tensor]:
    """Given each row's group ID, return one ``[group, member]`` tensor of row indices per distinct group size."""
    _, group_index, sizes = groups.unique(return_inverse=True, return_counts=True)
    order = group_index.argsort(stable=True)
    return [order[sizes[group_index[order]] == size].view(-1, size) for size in sizes.unique().tolist()]


def should_downdate(train_mask: Tensor) -> bool:
    return int(train_mask.count_nonzero()) >= MIN_DOWNDATE_FRACTION * len(train_mask)


class DowndatedRidge:
    """Kernel ridge on the rows in ``train_mask``, by downdating ``precision``, the inverse computed for all rows."""

    def __init__(self, precision: Tensor, train_mask: Tensor) -> None:
        self.precision = precision
        self.train_mask = train_mask
        self.excluded_rows = (~train_mask).nonzero()[:, 0]
        self.excluded_precision = precision.index_select(0, self.excluded_rows)
        self.factor = torch.linalg.cholesky(self.excluded_precision.index_select(1, self.excluded_rows))

    def solve(self, y: Tensor) -> tuple[Tensor, Tensor]:
        """Return ``[row, target]`` dual coefficients (0 if excluded) and ``[excluded row, target]`` predictions."""
        dual = self.precision @ y.where(self.train_mask[:, None], 0.0)
        predictions = torch.cholesky_solve(dual.index_select(0, self.excluded_rows), self.factor).neg_()
        return dual.addmm_(self.excluded_precision.T, predictions).index_fill_(0, self.excluded_rows, 0.0), predictions

    def compute_held_out_errors(self, dual: Tensor, group_batches: list[Tensor]) -> Tensor:
        """Return ``[row, target]`` leave-one-group-out residuals; each batch is ``[group, member]`` row indices."""
        downdate = torch.linalg.solve_triangular(self.factor, self.excluded_precision, upper=False)
        errors = torch.zeros_like(dual)
        for rows in group_batches:
            if rows.shape[1] == 1:
                diagonal = self.precision.diagonal() - downdate.square().sum(0)
                errors.index_copy_(0, rows[:, 0], (dual / diagonal[:, None]).index_select(0, rows[:, 0]))
            else:
                group_downdate = downdate.T[rows]
                group_precision = self.precision[rows[..., None], rows[:, None]] - group_downdate @ group_downdate.mT
                errors[rows] = torch.linalg.solve(group_precision, dual[rows])
        return errors


class InverseRidge:
    """Kernel ridge on the rows in ``train_mask``, by inverting their part of the ``[row, train]`` ``kernel``."""

    def __init__(self, kernel: Tensor, penalty: float, intercept_index: Tensor, train_mask: Tensor) -> None:
        self.kernel = kernel
        self.train_mask = train_mask
        self.rows = train_mask.nonzero()[:, 0]
        self.indicators = F.one_hot(intercept_index).to(kernel)
        precision = compute_precision(kernel[self.rows], penalty, intercept_index[self.rows])
        self.solver = DowndatedRidge(precision, train_mask[self.rows])

    def solve(self, y: Tensor) -> tuple[Tensor, Tensor]:
        dual = self.solver.solve(y[self.rows])[0]
        fitted = self.kernel @ dual
        indicators = self.indicators[self.rows]
        intercepts = (indicators / indicators.sum(0)).T @ (y[self.rows] - fitted[self.rows])
        predictions = (fitted + self.indicators @ intercepts)[~self.train_mask]
        return torch.zeros_like(y).index_copy_(0, self.rows, dual), predictions

    def compute_held_out_errors(self, dual: Tensor, group_batches: list[Tensor]) -> Tensor:
        train_index = self.train_mask.cumsum(0) - 1
        errors = self.solver.compute_held_out_errors(dual[self.rows], [train_index[rows] for rows in group_batches])
        return torch.zeros_like(dual).index_copy_(0, self.rows, errors)
