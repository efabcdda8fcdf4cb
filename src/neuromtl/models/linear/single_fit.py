"""One centralized fit from arrays. On a CPU it plans no table of fits or path, which would outlast a small fit."""

from typing import NamedTuple

import numpy as np
from numpy import ndarray as Array

from neuromtl.models.base import Problem
from neuromtl.models.solvers.options import SolverOptions
from neuromtl.models.solvers.sparse_solver import SparseSolver


class SingleFitResult(NamedTuple):
    """A fit's ``[task, feature]`` weights, ``[task]`` intercepts, derivatives of its roots (alpha, beta) and status."""

    weights: Array
    intercept: Array
    alpha: Array
    beta: Array
    objectives: Array
    gap: float
    step_count: int
    converged: bool
    floored: bool


def solve_on_cpu(
    x: Array, y: Array, rows: list[Array], options: SolverOptions, gamma: float, coupling: float
) -> SingleFitResult:
    """Return the fit of ``y`` on ``x``; task ``t`` uses the indices ``rows[t]``. NaN in ``x`` gives a NaN ``gap``.

    ``gamma`` and ``coupling`` are absolute, whatever ``options.relative`` is.
    """
    from neuromtl.models.solvers.coordinate_descent.backend import create_solvers, merge_status
    from neuromtl.models.solvers.coordinate_descent.training_set import CentredTargets, TrainingSet

    data = TrainingSet(x, rows, options.standardize, is_shared=False)
    targets = CentredTargets(data, [y[task_rows] for task_rows in rows])
    max_gammas = targets.compute_max_gammas(options.form)
    solvers, term_arrays = create_solvers(targets, options, [gamma] * len(rows), max_gammas, coupling)
    weights = np.zeros(data.mean.shape)
    intercept = targets.mean.copy()
    for solver in solvers:
        solver.solve(gamma, options.tolerance, options.max_steps, is_cancelled=bool)
        solver.write_weights(weights, intercept)
    status = merge_status(solvers)
    alpha = term_arrays[3] / 2
    beta = term_arrays[4]
    return SingleFitResult(weights, intercept, alpha, beta, np.array(status.objectives), *status[1:])


def solve_on_device(problem: Problem, options: SolverOptions) -> SingleFitResult:
    solver = SparseSolver(problem, options)
    solver.solve()
    state = solver.get_state(0)
    results = solver.results
    weights, intercept, alpha, beta = (state[name].numpy() for name in SingleFitResult._fields[:4])
    status = (float(results.gap[0]), int(results.step_count[0]), bool(results.converged[0]), bool(results.floored[0]))
    return SingleFitResult(weights, intercept, alpha, beta, np.array(results.objectives[0]), *status)
