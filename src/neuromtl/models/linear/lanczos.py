"""Solves ``(A + penalty I) x = b`` for several penalties from products with ``A = X X'``.

A penalty leaves the Krylov space of ``A`` and ``b`` unchanged, so one Lanczos basis serves all of them (Frommer and
Maass, 1999). In exact arithmetic, ``A`` is tridiagonal in that basis, and each solution is that of conjugate gradients.

With more rows than features, ``x`` is as large as ``b / penalty`` in the null space of ``X'``, which amplifies the
rounding of float32 products. Two measures let the iteration correct for it: every orthogonalisation coefficient is
kept, in a Hessenberg matrix as in Arnoldi's method, and ``X' x`` is combined from the products of the basis vectors.
"""

from collections.abc import Callable
from math import log

import torch
from torch import Tensor

MAX_ITERATIONS = 1000
#: The number of vectors by which the storage of a basis grows.
BASIS_INCREMENT = 32


class LanczosProcess:
    """The Krylov basis of one float64 ``rhs``. Pass the products of ``vector`` to ``advance`` until ``is_finished``.

    ``project`` maps a vector onto a subspace that contains ``rhs``, and ``A`` is restricted to that subspace. The
    process stops once ``|b - (A + penalty I) x| <= tolerance |b|`` for every penalty, with ``0 < tolerance < 1``.
    """

    def __init__(
        self, rhs: Tensor, penalties: list[float], project: Callable[[Tensor], Tensor], tolerance: float
    ) -> None:
        self._target_reduction = 1 / tolerance
        self._penalties = penalties
        self._project = project
        self._rhs_norm = float(rhs.norm())
        self._basis = rhs.new_empty(0, len(rhs))
        self._weights: list[Tensor] = []
        self._hessenberg_columns: list[Tensor] = []
        #: ``|b|`` divided by the signed residual norm of each iteration, at the smallest penalty, where it is largest.
        self._reductions = rhs.new_ones(1)
        self.vector = rhs / (self._rhs_norm or 1.0)

    @property
    def is_finished(self) -> bool:
        return abs(float(self._reductions[-1])) >= self._target_reduction or len(self._weights) >= MAX_ITERATIONS

    @property
    def progress(self) -> float:
        """The fraction of the required orders of magnitude by which the residual has fallen."""
        return 1.0 if self.is_finished else log(float(self._reductions.abs().max()), self._target_reduction)

    def advance(self, weights: Tensor, product: Tensor) -> None:
        """Extend the basis, given ``weights = X' vector`` and ``product = X weights``, and compute the next vector."""
        index = len(self._weights)
        self._weights.append(weights.clone())
        if index == len(self._basis):
            self._basis.resize_(index + BASIS_INCREMENT, len(product))
        self._basis[index] = self.vector
        column = product.new_zeros(index + 1)
        product = self._project(product)
        # The last two vectors hold the large components, and a pass over the whole basis removes the rest.
        for rows in (slice(max(0, index - 1), index + 1), slice(index + 1)):
            coefficients = self._basis[rows] @ product
            product = self._project(product - coefficients @ self._basis[rows])
            column[rows] += coefficients
        norm = product.norm()[None]
        self._hessenberg_columns.append(torch.cat([column, norm]))
        # Hyman's recurrence gives the residual without solving the Hessenberg system.
        reduction = -(column @ self._reductions + min(self._penalties) * self._reductions[-1]) / norm
        self._reductions = torch.cat([self._reductions, reduction])
        self.vector = product / norm

    def compute_solutions(self) -> tuple[Tensor, Tensor]:
        """Return the ``[penalty, row]`` solutions ``x``, and ``X' x`` with a leading penalty axis."""
        size = len(self._weights)
        hessenberg = torch.nn.utils.rnn.pad_sequence(self._hessenberg_columns)[:size]
        identity = torch.eye(size).to(hessenberg)
        rhs = self._rhs_norm * identity[0]
        solutions = [torch.linalg.solve(hessenberg + penalty * identity, rhs) for penalty in self._penalties]
        coefficients = torch.stack(solutions)
        weights = torch.tensordot(coefficients, torch.stack(self._weights).double(), 1)
        return coefficients @ self._basis[:size], weights
