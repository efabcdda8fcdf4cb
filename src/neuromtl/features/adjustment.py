"""Feature steps that are linear in the subjects, which can be applied to a Gram matrix without reading the edges."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from neuromtl.kernels.algebra import multiply_matrices


@dataclass(frozen=True)
class RowAdjustment:
    """The low-rank map ``x -> R x`` of ``[subject, column]`` values, with ``R = I - design @ estimator``.

    Attributes:
        design: ``[subject, term]``, float64.
        estimator: ``[term, subject]``, float64. It maps ``x`` to the coefficients of the terms. Each row sums to 0, so
            ``R`` commutes with centring. The columns of an outer fold's test subjects are 0.
    """

    design: Tensor
    estimator: Tensor

    def estimate_coefficients(self, x: Tensor) -> Tensor:
        """Return the ``[term, column]`` coefficients."""
        return self.estimator.to(x) @ x

    def apply(self, x: Tensor) -> Tensor:
        return torch.addmm(x, self.design.to(x), self.estimate_coefficients(x), alpha=-1)

    def multiply_left(self, weights: Tensor) -> Tensor:
        """Return ``weights @ R`` in float64. The last axis of ``weights`` is ``subject``."""
        weights = weights.double()
        return weights - weights @ self.design.to(weights) @ self.estimator.to(weights)

    def apply_to_gram(self, gram: Tensor) -> Tensor:
        """Return ``R gram R^T`` for a symmetric ``[subject, subject]`` matrix."""
        design = self.design.to(gram.device)
        estimator = self.estimator.to(gram.device)
        products = multiply_matrices(estimator, gram)
        # With this factor, the three terms of the expansion are ``design @ factor`` and its transpose.
        factor = products - products @ estimator.T @ design.T / 2
        left = torch.cat([design, factor.T], 1)
        right = torch.cat([factor, design.T])
        return torch.addmm(gram, left.to(gram), right.to(gram), alpha=-1)

    def compose_after(self, first: Self) -> Self:
        """Return the adjustment that applies ``first`` and then this one."""
        estimator = self.estimator - self.estimator @ first.design @ first.estimator
        return type(self)(torch.cat([first.design, self.design], 1), torch.cat([first.estimator, estimator]))
