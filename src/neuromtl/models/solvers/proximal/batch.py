"""A batch of sparse regressions that share their features, with the terms of their objectives.

Weights are ``[task, fit, feature]`` and residuals ``[task, fit, row]``, so that each task's fits are one contiguous
matrix. Centring the residuals eliminates the intercepts, and each fit's feature scales are applied to its weights.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import torch
from torch import Tensor

from neuromtl.kernels.algebra import multiply_matrices
from neuromtl.models.solvers.objective import ObjectiveForm, compute_smoothed_root
from neuromtl.models.solvers.path_driver import TINY, compute_distance_floor, compute_residual_floor


@dataclass(frozen=True)
class SmoothTerms:
    """The ``[task, fit]`` loss (``value``) and its terms. ``deviation`` is the weights minus their mean over tasks."""

    squared_loss: Tensor
    value: Tensor
    alpha: Tensor
    beta: Tensor
    deviation: Tensor | None


def sum_squares(values: Tensor) -> Tensor:
    return torch.linalg.vector_norm(values, dim=-1).square()


@dataclass(frozen=True)
class Batch:
    """The data and the hyperparameters of a batch of fits.

    Attributes:
        x: for each task, ``[row, feature]``.
        mask, y: ``[task, fit, row]``: 1 in training rows, and the centred targets, which are zero in other rows.
        inverse_scale: ``[fit, feature]`` multipliers of the features. Zero excludes a feature.
        gamma, floor: ``[task, fit]``. The square-root loss is quadratic below the residual norm ``floor``.
        coupling: ``[fit]``.
    """

    form: ObjectiveForm
    x: list[Tensor]
    mask: Tensor
    y: Tensor
    inverse_scale: Tensor
    gamma: Tensor
    coupling: Tensor
    floor: Tensor

    def take(self, fits: Tensor) -> Self:
        by_task = {name: getattr(self, name)[:, fits] for name in ("mask", "y", "gamma", "floor")}
        return replace(self, inverse_scale=self.inverse_scale[fits], coupling=self.coupling[fits], **by_task)

    def cast(self, x: list[Tensor]) -> Self:
        """Return this batch with ``x``, a copy of ``self.x`` in another dtype, and its other tensors cast to match."""
        names = ("mask", "y", "inverse_scale", "gamma", "coupling", "floor")
        return replace(self, x=x, **{name: getattr(self, name).to(x[0].dtype) for name in names})

    def select_features(self, feature_mask: Tensor) -> tuple[Self, Tensor | slice]:
        """Return this batch on a superset of ``feature_mask``, and that superset's indices (``slice(None)`` if all)."""
        # A multiple of 64 fills the GPU's tiles.
        feature_count = -(-max(1, int(feature_mask.sum())) // 64) * 64
        if feature_count > 0.8 * len(feature_mask):
            return self, slice(None)
        padded_mask = feature_mask | ((~feature_mask).cumsum(0) <= feature_count - feature_mask.sum())
        columns = padded_mask.nonzero()[:, 0]
        x = [x.index_select(1, columns) for x in self.x]
        return replace(self, x=x, inverse_scale=self.inverse_scale[:, columns]), columns

    @cached_property
    def row_count(self) -> Tensor:
        return self.mask.sum(-1)

    @cached_property
    def residual_floor(self) -> Tensor:
        return compute_residual_floor(self.y.norm(dim=-1))

    @cached_property
    def distance_floor(self) -> Tensor:
        return compute_distance_floor(self.y.norm(dim=-1), self.row_count)

    @cached_property
    def is_coupled(self) -> bool:
        return self.form.penalty is not None and len(self.x) > 1 and bool(self.coupling.any())

    def predict(self, weights: Tensor) -> Tensor:
        """Return the ``[task, fit, row]`` predictions for all rows, without intercepts."""
        values = torch.zeros_like(self.y)
        for task, (x, scaled_weights) in enumerate(zip(self.x, weights * self.inverse_scale, strict=True)):
            values[task, :, : len(x)] = multiply_matrices(scaled_weights, x.T)
        return values

    def predict_centred(self, weights: Tensor) -> Tensor:
        """Return ``[task, fit, row]`` predictions, centred over the training rows and zero in the other rows."""
        values = self.predict(weights).mul_(self.mask)
        return values.addcmul_(self.mask, (values.sum(-1) / self.row_count)[..., None], value=-1)

    def compute_terms(self, weights: Tensor, residual: Tensor) -> SmoothTerms:
        squared_loss = sum_squares(residual)
        beta = torch.ones_like(squared_loss)
        deviation = None
        if self.is_coupled:
            deviation = weights - weights.mean(0)
            distance = sum_squares(deviation)
            if self.form.penalty == "paper":
                distance, beta = compute_smoothed_root(distance, self.distance_floor)
            squared_loss = squared_loss + self.coupling * distance
        if self.form.root:
            return SmoothTerms(squared_loss, *compute_smoothed_root(squared_loss, self.floor), beta, deviation)
        return SmoothTerms(squared_loss, squared_loss / 2, torch.full_like(squared_loss, 0.5), beta, deviation)

    def compute_coupling_curvature(self, terms: SmoothTerms) -> Tensor:
        """Return ``[task, fit]``: the coupling term's second derivative in a task's deviation from the mean weights."""
        return 2 * terms.alpha * terms.beta * self.coupling

    def _correlate(self, residual: Tensor) -> Tensor:
        correlations = residual.new_empty(len(self.x), *self.inverse_scale.shape)
        for task, x in enumerate(self.x):
            torch.mul(multiply_matrices(residual[task, :, : len(x)], x), self.inverse_scale, out=correlations[task])
        return correlations

    def compute_descent(self, terms: SmoothTerms, residual: Tensor) -> Tensor:
        """Return the ``[task, fit, feature]`` negative gradient of the objective without its sparsity penalty."""
        descent = self._correlate(residual * (2 * terms.alpha[..., None]))
        if terms.deviation is not None:
            coupling_gradient = terms.deviation * self.compute_coupling_curvature(terms)[..., None]
            descent.sub_(coupling_gradient).add_(coupling_gradient.mean(0))
        return descent

    def compute_penalty(self, weights: Tensor) -> Tensor:
        """Return ``[fit]``: gamma times the L1 or L2,1 norm."""
        if self.form.grouped:
            return self.gamma[0] * weights.square().sum(0).sqrt().sum(-1)
        return (self.gamma * weights.abs().sum(-1)).sum(0)

    def compute_kkt_ratio(self, descent: Tensor) -> Tensor:
        """Return ``[fit, feature]``: ``|gradient| / gamma``, the largest (or L2 norm) over tasks; KKT requires <= 1."""
        gamma = self.gamma.clamp(min=TINY)[..., None]
        if self.form.grouped:
            return descent.square().sum(0).sqrt() / gamma[0]
        return (descent.abs() / gamma).amax(0)

    def compute_max_gamma(self) -> Tensor:
        """Return ``[task, fit]``: the smallest gamma that zeroes a task's weights (all tasks' if ``form.grouped``)."""
        loss_weight = 1 / self.y.norm(dim=-1, keepdim=True).clamp(min=TINY) if self.form.root else 1.0
        descent = self._correlate(self.y * loss_weight)
        if self.form.grouped:
            return descent.square().sum(0).sqrt().amax(-1).expand_as(self.gamma)
        return descent.abs().amax(-1)

    def compute_gap(self, weights: Tensor, terms: SmoothTerms, descent: Tensor, kkt_ratio: Tensor) -> Tensor:
        """Return ``[fit]``: the duality gap of the smoothed problem, at the residuals scaled to be dual feasible.

        For ``paper``, it is the gap of the convex problem with beta fixed. That problem is an upper bound of the
        objective and equals it at ``weights``, so its gap is zero exactly at stationary points.
        """
        dual_scale = 1 / kkt_ratio.amax(-1).clamp(min=1)
        dual = 2 * terms.alpha * dual_scale
        smoothing = self.floor if self.form.root else 1.0
        conjugate = smoothing * (dual.square() * terms.squared_loss - float(self.form.root)) / 2
        loss_gap = (terms.value + conjugate - dual * terms.squared_loss).sum(0)
        return loss_gap + self.compute_penalty(weights) - dual_scale * torch.linalg.vecdot(descent, weights).sum(0)
