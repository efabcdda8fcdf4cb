"""Solves the fits of one path by coordinate descent, each starting from the previous solution."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from math import sqrt
from typing import NamedTuple

import numpy as np
from numpy import ndarray as Array

from neuromtl.models.solvers import path_driver
from neuromtl.models.solvers.coordinate_descent import passes, sweeps
from neuromtl.models.solvers.coordinate_descent.descent import WorkingSetSolver
from neuromtl.models.solvers.coordinate_descent.training_set import CentredTargets
from neuromtl.models.solvers.options import FLOAT32_TOLERANCE, SolverOptions

#: The rounding error of a float32 gradient, as a fraction of the largest gamma.
FLOAT32_GRADIENT_ERROR = 2e-6
#: float32 is used only if the target norms and the feature scale are within this factor of 1, as they are squared.
FLOAT32_RANGE = 1e10


class FitStatus(NamedTuple):
    """A fit's objective at each convergence check, its relative duality gap, and how its descent ended."""

    objectives: list[float]
    gap: float
    step_count: int
    converged: bool
    floored: bool


@dataclass
class FitSolution:
    """One fit. Arrays are ``[regression]``; ``sparse_weights[regression]`` is (feature indices, nonzero weights)."""

    sparse_weights: list[tuple[Array, Array]]
    feature_count: int
    intercept: Array
    alpha: Array
    beta: Array
    gamma: Array
    coupling: float
    objectives: list[float]
    gap: float
    step_count: int
    converged: bool
    floored: bool

    def get_dense_weights(self) -> Array:
        dense = np.zeros((len(self.sparse_weights), self.feature_count))
        for row, (features, values) in zip(dense, self.sparse_weights, strict=True):
            row[features] = values
        return dense

    def predict(self, block: int, x: Array, rows: Array) -> Array:
        out = np.empty(len(rows))
        passes.predict(x, rows, *self.sparse_weights[block], out)
        return out + self.intercept[block]


def solve_path(
    targets: CentredTargets,
    options: SolverOptions,
    gammas: Sequence[float],
    coupling: float,
    initial_weights: Array | None = None,
    is_cancelled: Callable[[], bool] = bool,
) -> Iterator[FitSolution]:
    """Return an iterator over the solutions at the descending ``gammas``, each warm-started from the previous one.

    ``initial_weights`` is ``[regression, feature]``, for unscaled features. ``is_cancelled()`` stops fits unconverged.
    Once a square-root loss fits almost exactly, that solution may be repeated for the remaining gammas.
    """
    data = targets.data
    statistics = targets.compute_statistics(options.form)
    schedule = path_driver.plan_paths(
        statistics, options, np.array(gammas, float)[:, None], np.array([coupling], float)
    )
    coupling = schedule.coupling.item()
    if initial_weights is not None:
        zeros = np.zeros(initial_weights.shape)
        initial_weights = np.divide(initial_weights, data.inverse_scale, zeros, where=data.inverse_scale > 0)
    gamma_range = (schedule.gamma[-1].tolist(), statistics.max_gamma.tolist())
    solvers, term_arrays = create_solvers(targets, options, *gamma_range, coupling, initial_weights)
    floor, _, squared_loss, loss_weight, beta, _ = term_arrays

    def solve(gamma: Array, scheduled_floor: Array) -> tuple[FitSolution, Array, list[int]]:
        if options.form.root:
            floor[:] = scheduled_floor
        for solver in solvers:
            solver.solve(float(gamma[solver.blocks.start]), options.tolerance, options.max_steps, is_cancelled)
        fit = _merge_solutions(targets, solvers, loss_weight / 2, beta.copy(), gamma, coupling)
        return fit, squared_loss, [len(features) for features, _ in fit.sparse_weights]

    return path_driver.follow_path(schedule, solve)


def create_solvers(
    targets: CentredTargets,
    options: SolverOptions,
    min_gammas: list[float],
    max_gammas: list[float],
    coupling: float,
    initial_weights: Array | None = None,
) -> tuple[list[WorkingSetSolver], Array]:
    """Return a solver for each set of regressions that share a penalty, and the ``[6, regression]`` term arrays.

    Their rows are the arrays of ``ObjectiveTerms``, and each solver writes to its columns. ``min_gammas`` is each
    regression's smallest gamma to solve, and ``max_gammas`` the gamma that zeroes its weights.
    """
    form = options.form
    block_count = len(max_gammas)
    dtype = np.float32 if _can_use_float32(targets, options, min_gammas, max_gammas) else np.float64
    is_coupled = block_count > 1 and coupling > 0 and form.penalty is not None
    group_size = block_count if is_coupled or form.grouped else 1
    term_arrays = np.zeros((6, block_count))
    if form.root:
        term_arrays[0] = targets.residual_floors
    if is_coupled and form.penalty == "paper":
        term_arrays[1] = path_driver.compute_distance_floor(targets.norm, np.array(targets.data.row_counts))
    constants = (0.0, max(max_gammas), float(coupling * is_coupled), form.grouped)
    solvers = []
    for start in range(0, block_count, group_size):
        blocks = slice(start, start + group_size)
        terms = sweeps.ObjectiveTerms(*constants, *[term_arrays[row, blocks] for row in range(6)])
        solvers.append(WorkingSetSolver(targets, blocks, terms, dtype, initial_weights))
    return solvers, term_arrays


def _can_use_float32(
    targets: CentredTargets, options: SolverOptions, min_gammas: list[float], max_gammas: list[float]
) -> bool:
    if not options.allow_float32 or options.tolerance < FLOAT32_TOLERANCE:
        return False
    scales = [*targets.norm.tolist(), sqrt(targets.data.variance)]
    return 1 / FLOAT32_RANGE < min(scales) <= max(scales) < FLOAT32_RANGE and all(
        options.tolerance * min_gamma >= FLOAT32_GRADIENT_ERROR * max_gamma
        for min_gamma, max_gamma in zip(min_gammas, max_gammas, strict=True)
    )


def merge_status(solvers: list[WorkingSetSolver]) -> FitStatus:
    """Return the status of a fit whose objective is the sum of those of ``solvers``."""
    objectives = [0.0] * max(len(solver.objectives) for solver in solvers)
    absolute_gap = 0.0
    step_count = 0
    converged = all(solvers[0].data.row_counts)
    floored = False
    for solver in solvers:
        for check in range(len(objectives)):
            objectives[check] += solver.objectives[min(check, len(solver.objectives) - 1)]
        absolute_gap += solver.gap * solver.objectives[-1]
        step_count = max(step_count, solver.step_count)
        converged &= solver.converged
        floored |= solver.floored
    return FitStatus(objectives, absolute_gap / max(objectives[-1], 1e-30), step_count, converged, floored)


def _merge_solutions(
    targets: CentredTargets, solvers: list[WorkingSetSolver], alpha: Array, beta: Array, gamma: Array, coupling: float
) -> FitSolution:
    block_weights = [weights for solver in solvers for weights in solver.extract_weights()]
    return FitSolution(
        [(features, values) for features, values, _ in block_weights],
        targets.data.x.shape[1],
        targets.mean - [offset for _, _, offset in block_weights],
        alpha,
        beta,
        gamma,
        coupling,
        *merge_status(solvers),
    )
