"""Accelerated proximal steps on the variational form: Algorithm 1 of Zhu, Li and Fan, for a batch of fits.

Each step sets alpha and beta in closed form, which leaves a quadratic plus a norm, and takes one proximal step on that.
Every quantity is per fit, so a fit's iterates do not depend on the other fits of its batch.
"""

import torch
from torch import Tensor

from neuromtl.kernels.gpu import use_kernels
from neuromtl.models.solvers.proximal.batch import Batch, sum_squares
from neuromtl.models.solvers.proximal.iterate import CURVATURE_DECAY, CURVATURE_MARGIN, ROUNDING_ULPS, Iterate

#: Above this ratio of the coupling's curvature to the data's, a step solves for the tasks' common update exactly.
STIFF_CURVATURE_RATIO = 30.0


def descend(batch: Batch, iterate: Iterate, residual: Tensor, steps: int) -> Iterate:
    """Return the iterate after ``steps`` proximal steps, none of which raises an objective beyond rounding error."""
    weights = iterate.weights
    lookahead_residual = residual - batch.predict_centred(iterate.momentum)
    terms = batch.compute_terms(weights, residual)
    objective = terms.value.sum(0) + batch.compute_penalty(weights)
    # Computed once per round, so that the steps never synchronise with the device.
    threshold = STIFF_CURVATURE_RATIO * (2 * terms.alpha * iterate.curvature).amax(0)
    stiff_fits = (batch.compute_coupling_curvature(terms).amax(0) > threshold).nonzero()[:, 0]
    if not batch.form.grouped and not len(stiff_fits) and use_kernels(weights, "proximal"):
        from neuromtl.models.solvers.proximal import kernels

        return kernels.descend(batch, iterate, residual, lookahead_residual, objective, steps)
    return _descend_reference(batch, iterate, residual, lookahead_residual, objective, steps, stiff_fits)


# Autograd's overhead is a large part of a small step, and inference mode reduces it.
@torch.inference_mode()
def _descend_reference(
    batch: Batch,
    iterate: Iterate,
    residual: Tensor,
    lookahead_residual: Tensor,
    objective: Tensor,
    steps: int,
    stiff_fits: Tensor,
) -> Iterate:
    weights = iterate.weights
    curvature = iterate.curvature
    momentum_steps = iterate.momentum_steps
    lookahead = weights + iterate.momentum
    rounding = 1 + ROUNDING_ULPS * torch.finfo(weights.dtype).eps
    for _ in range(steps):
        terms = batch.compute_terms(lookahead, lookahead_residual)
        descent = batch.compute_descent(terms, lookahead_residual)
        coupling_curvature = batch.compute_coupling_curvature(terms).amax(0)
        new, update = _take_step(batch, lookahead, descent, 2 * terms.alpha * curvature, coupling_curvature, stiff_fits)
        change = batch.predict_centred(update)
        observed = sum_squares(change) / sum_squares(update)
        estimate = torch.where(observed > curvature, CURVATURE_MARGIN * observed, CURVATURE_DECAY * curvature)
        curvature = estimate.where(observed < torch.inf, curvature)
        new_residual = lookahead_residual.sub_(change)
        new_objective = batch.compute_terms(new, new_residual).value.sum(0) + batch.compute_penalty(new)
        accepted_mask = new_objective <= objective * rounding
        new = new.where(accepted_mask[:, None], weights)
        new_residual = new_residual.where(accepted_mask[:, None], residual)
        objective = new_objective.where(accepted_mask, objective)
        difference = new - weights
        # Restart when the update opposes the momentum (O'Donoghue and Candes, 2015).
        momentum_steps = (momentum_steps + 1) * (torch.linalg.vecdot(update, difference).sum(0) > 0)
        momentum_factor = (momentum_steps / (momentum_steps + 3))[..., None]
        lookahead = torch.addcmul(new, difference, momentum_factor, out=difference)
        lookahead_residual = torch.lerp(new_residual, residual, -momentum_factor)
        weights = new
        residual = new_residual
    return Iterate(weights, lookahead.sub_(weights), curvature, momentum_steps)


def _take_step(
    batch: Batch, point: Tensor, descent: Tensor, curvature: Tensor, coupling_curvature: Tensor, stiff_fits: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the weights one proximal step from ``point``, and their change. Overwrites ``point`` and ``descent``."""
    if batch.form.grouped:
        step_size = (1 / curvature.amax(0))[:, None]
        target = torch.addcmul(point, descent, step_size, out=descent)
        norm = target.square().sum(0).sqrt_()
        new = target.mul_((1 - step_size * batch.gamma[0, :, None] / norm).nan_to_num_(0.0).clamp_(min=0))
        return new, torch.sub(new, point, out=point)
    step_size = (1 / (curvature + coupling_curvature))[..., None]
    threshold = step_size * batch.gamma[..., None]
    if len(stiff_fits):
        stiff_curvature = coupling_curvature[stiff_fits, None]
        target = point[:, stiff_fits] + step_size[:, stiff_fits] * descent[:, stiff_fits]
        ratio = stiff_curvature * step_size[:, stiff_fits]
        common_update = _solve_common_update(point[:, stiff_fits], target, threshold[:, stiff_fits], ratio)
        descent[:, stiff_fits] += stiff_curvature * common_update
    target = torch.addcmul(point, descent, step_size, out=descent)
    new = target.sub_(torch.minimum(target, threshold).clamp_min_(-threshold))
    return new, torch.sub(new, point, out=point)


def _solve_common_update(point: Tensor, target: Tensor, threshold: Tensor, ratio: Tensor) -> Tensor:
    """Return the ``m`` for which ``soft_threshold(target + ratio * m) - point`` has the mean ``m`` over tasks.

    The coupling does not penalise an update common to all tasks, but an ordinary step is as short in that direction as
    in others, and would stall. ``m`` minus that mean is increasing and piecewise linear, so the root is exact.
    """
    ratio = ratio.expand_as(target)
    knots, order = torch.cat([(-threshold - target) / ratio, (threshold - target) / ratio]).sort(0)
    outer_slope = 1 - ratio.mean(0, keepdim=True)
    slopes = outer_slope + torch.cat([ratio, -ratio]).gather(0, order).cumsum(0) / len(point)
    slopes = torch.maximum(slopes, outer_slope)
    first_value = outer_slope * knots[:1] - (target + threshold - point).mean(0, keepdim=True)
    values = torch.cat([first_value, first_value + (slopes[:-1] * knots.diff(dim=0)).cumsum(0)])
    below_count = (values <= 0).sum(0, keepdim=True)
    piece = (below_count - 1).clamp(min=0)
    slope = slopes.gather(0, piece).where(below_count > 0, outer_slope)
    return knots.gather(0, piece) - values.gather(0, piece) / slope
