"""Runs proximal steps until each fit of a batch has converged: working sets, convergence checks, and precision."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from neuromtl.models.solvers.options import (
    FLOAT32_TOLERANCE,
    FLOOR_TOLERANCE_FACTOR,
    WORKING_SET_KKT_RATIO,
    SolverOptions,
)
from neuromtl.models.solvers.path_driver import BatchedPathDriver
from neuromtl.models.solvers.proximal.batch import Batch
from neuromtl.models.solvers.proximal.iterate import Iterate
from neuromtl.models.solvers.proximal.proximal_steps import descend

MAX_FLOAT32_STEPS = 4000


@dataclass(frozen=True)
class ConvergenceCheckSchedule:
    """The steps between convergence checks, and how many features a check may add beyond doubling those in use.

    The first intervals are short, because a warm start may need few steps and the working set is still growing.
    """

    first_interval: int
    interval_growth: int
    max_interval: int
    working_set_growth: int


SEQUENTIAL_CHECKS = ConvergenceCheckSchedule(10, 5, 60, 50)
#: Concurrent gammas have no warm start, and with the Triton kernels a check takes as long as dozens of steps.
CONCURRENT_CHECKS = ConvergenceCheckSchedule(60, 30, 240, 600)


class Solution:
    """The starting point of a batch, which ``solve`` overwrites as each fit finishes.

    Attributes:
        weights: ``[task, fit, feature]``, for the scaled features.
        curvature, alpha, beta: ``[task, fit]``, as in ``Iterate`` and ``compute_smoothed_root``.
        gap, floored: ``[fit]``, the relative duality gap, and whether a task's residual is below ``RESIDUAL_FLOOR``.
        objectives: the ``[fit]`` objectives at each convergence check, NaN for the fits that had finished.
    """

    def __init__(self, weights: Tensor, curvature: Tensor) -> None:
        self.weights = weights
        self.curvature = curvature
        self.alpha = torch.zeros_like(curvature)
        self.beta = torch.zeros_like(curvature)
        self.gap = torch.zeros_like(curvature[0])
        self.converged = torch.zeros_like(self.gap, dtype=torch.bool)
        self.floored = torch.zeros_like(self.converged)
        self.step_count = torch.zeros_like(self.gap, dtype=torch.long)
        self.objectives: list[Tensor] = []

    def stack_objectives(self) -> Tensor:
        """Return ``[fit, check]``: each fit's objective at its convergence checks, followed by NaN."""
        curves = torch.stack(self.objectives, 1).cpu()
        return curves.gather(1, curves.isnan().argsort(dim=1, stable=True))[:, : int((~curves.isnan()).sum(1).max())]


def solve(
    batch: Batch,
    solution: Solution,
    options: SolverOptions,
    x_float32: list[Tensor] | None,
    checks: ConvergenceCheckSchedule,
    driver: BatchedPathDriver,
    driver_index: Tensor,
) -> Iterator[float]:
    """Update ``solution`` in place, yielding the fraction of its fits that has finished after each round of steps.

    ``batch``, except its ``x``, and the final check are float64. With ``x_float32``, a copy of ``batch.x``, most steps
    are first taken in float32. ``driver`` identifies the fits by ``driver_index``, and cancels unneeded ones.
    """

    def run_rounds(batch: Batch, tolerance: float, max_steps: int) -> Iterator[float]:
        fits = torch.arange(len(batch.coupling), device=batch.coupling.device)
        iterate = Iterate.create(solution.weights.to(batch.y.dtype), solution.curvature.to(batch.y.dtype))
        # A check reads every feature and a step only the working set, so very wide problems are checked less often.
        interval_factor = min(max(1, iterate.weights.shape[2] // (50 * batch.y.shape[2])), 4)
        has_zero_gamma = bool((batch.gamma == 0).any())
        for number in itertools.count():
            residual = batch.y - batch.predict_centred(iterate.weights)
            terms = batch.compute_terms(iterate.weights, residual)
            descent = batch.compute_descent(terms, residual)
            kkt_ratio = batch.compute_kkt_ratio(descent)
            objective = terms.value.sum(0) + batch.compute_penalty(iterate.weights)
            gap = batch.compute_gap(iterate.weights, terms, descent, kkt_ratio) / objective.clamp(min=1e-30)
            if has_zero_gamma:
                # Without a penalty no scaled residual is dual feasible, so the relative gradient replaces the gap.
                gradient = descent.abs().amax((0, 2)) / batch.compute_max_gamma().amax(0).clamp(min=1e-30)
                gap = gradient.where((batch.gamma == 0).all(0), gap)
            objectives = torch.full_like(solution.gap, torch.nan)
            solution.objectives.append(objectives.index_copy_(0, fits, objective.double()))
            floored = (terms.squared_loss < batch.residual_floor.square()).any(0) & batch.form.root
            converged = gap <= tolerance * torch.where(floored, FLOOR_TOLERANCE_FACTOR, 1.0).to(gap)
            running_mask = ~converged & gap.isfinite() & (solution.step_count[fits] < max_steps)
            nonzero_count = iterate.weights.count_nonzero(2)
            running_mask &= driver.update(driver_index[fits], ~running_mask, terms.squared_loss.T, nonzero_count.T)
            stopped = (~running_mask).nonzero()[:, 0]
            if len(stopped):
                finished = fits[stopped]
                solution.weights[:, finished] = iterate.weights[:, stopped].double()
                solution.curvature[:, finished] = iterate.curvature[:, stopped].double()
                solution.alpha[:, finished] = terms.alpha[:, stopped].double()
                solution.beta[:, finished] = terms.beta[:, stopped].double()
                solution.gap[finished] = gap[stopped].double()
                solution.converged[finished] = converged[stopped]
                solution.floored[finished] = floored[stopped]
                if len(stopped) == len(fits):
                    return
                running = running_mask.nonzero()[:, 0]
                batch = batch.take(running)
                iterate = iterate.take(running)
                fits = fits[running]
                residual = residual[:, running]
                kkt_ratio = kkt_ratio[running]
            interval = min(checks.first_interval + checks.interval_growth * number, checks.max_interval)
            step_count = min(interval_factor * interval, max_steps)
            working_mask = _select_working_sets(iterate, kkt_ratio, checks.working_set_growth)
            iterate = _descend_on_working_sets(working_mask, batch, iterate, residual, step_count)
            solution.step_count[fits] += step_count
            yield 1 - len(fits) / len(solution.gap)

    if x_float32 is not None:
        # Slightly below the tolerance, so that rounding does not fail the float64 check.
        float32_tolerance = max(0.95 * options.tolerance, FLOAT32_TOLERANCE)
        yield from run_rounds(batch.cast(x_float32), float32_tolerance, min(options.max_steps, MAX_FLOAT32_STEPS))
    yield from run_rounds(batch, options.tolerance, options.max_steps)


def _select_working_sets(iterate: Iterate, kkt_ratio: Tensor, growth: int) -> Tensor:
    """Return the ``[fit, feature]`` mask of features with a weight or momentum, or with a large ``kkt_ratio``."""
    active_mask = (iterate.weights.abs() + iterate.momentum.abs()).amax(0) > 0
    inactive_ratio = kkt_ratio.masked_fill(active_mask, 0.0)
    added_mask = inactive_ratio >= WORKING_SET_KKT_RATIO
    capacity = active_mask.sum(1, keepdim=True) + growth
    overfull = (added_mask.sum(1) > capacity[:, 0]).nonzero()[:, 0]
    if len(overfull):
        ratio = inactive_ratio[overfull]
        capacity = capacity[overfull]
        added_mask[overfull] = ratio >= ratio.topk(int(capacity.max())).values.gather(1, capacity - 1)
    return active_mask | added_mask


def _descend_on_working_sets(mask: Tensor, batch: Batch, iterate: Iterate, residual: Tensor, steps: int) -> Iterate:
    subset, columns = replace(batch, inverse_scale=batch.inverse_scale * mask).select_features(mask.any(0))
    start = replace(iterate, weights=iterate.weights[..., columns], momentum=iterate.momentum[..., columns])
    end = descend(replace(subset, x=[x.to(residual) for x in subset.x]), start, residual, steps)
    result = replace(end, weights=torch.zeros_like(iterate.weights), momentum=torch.zeros_like(iterate.momentum))
    result.weights[..., columns] = end.weights
    result.momentum[..., columns] = end.momentum
    return result
