"""Newton steps in the dual, for fits with about as many nonzero weights as subjects, where sweeps converge slowly.

With alpha and beta fixed, and a proximal term of strength ``damping`` around the current weights, the dual is a smooth
function of one value per subject (the augmented Lagrangian of Li, Sun and Toh, 2018). The weights at its minimum have a
lower objective. The arrays are as in ``sweeps``, and all are float64.
"""

from collections.abc import Callable

import numpy as np
from numpy import ndarray as Array

from neuromtl.models.solvers.coordinate_descent import sweeps

#: In units of gamma over the largest weight. Above the maximum, rounding errors prevent further progress.
INITIAL_DAMPING = 3.0
MIN_DAMPING = 1e-4
MAX_DAMPING = 1e9
#: The damping decays after a minimisation that took fewer than ``DECAY_STEP_LIMIT`` of ``MAX_INNER_STEPS`` steps.
DAMPING_DECAY = 0.3
DECAY_STEP_LIMIT = 8
MAX_INNER_STEPS = 30
#: A Newton step counts as this many sweeps towards ``max_steps``.
SWEEPS_PER_STEP = 4


def descend(
    columns: Array,
    lengths: sweeps.Lengths,
    norms: Array,
    y: Array,
    weights: Array,
    residual: Array,
    terms: sweeps.ObjectiveTerms,
    tolerance: float,
    max_steps: int,
    is_cancelled: Callable[[], bool],
) -> sweeps.DescentResult:
    """Update ``weights`` and ``residual`` in place by damped Newton steps on the dual of the sparse regression.

    Stop at a relative duality gap of ``tolerance``, after ``max_steps``, or once ``is_cancelled()``. Return the step
    count (``max_steps`` if stalled), objective, its L1 penalty, ``-gradient . weights``, the largest gradient,
    and the gap.
    """
    columns = columns[: len(weights)]

    def evaluate() -> tuple[float, float, float, float, float]:
        residual[:] = y - np.einsum("mt,mtr->tr", weights, columns)
        return sweeps.descend(columns, lengths, norms, y, weights, residual, terms, 0.0, 0)[1:]

    gap_terms = evaluate()
    step_count = 0
    damping = INITIAL_DAMPING
    dual = terms.loss_weight[:, None] * residual
    while step_count < max_steps and gap_terms[-1] > tolerance and not is_cancelled():
        if damping > MAX_DAMPING:
            return max_steps, *gap_terms
        previous = weights.copy()
        unit = terms.gamma / np.abs(weights).max(initial=1e-100)
        weights[:], dual, steps = _minimize_dual(columns, lengths, y, previous, dual, terms, damping * unit, tolerance)
        step_count += SWEEPS_PER_STEP * steps
        objective = gap_terms[0]
        gap_terms = evaluate()
        if gap_terms[0] <= objective * (1 + 1e-14):
            if steps < DECAY_STEP_LIMIT:
                damping = max(MIN_DAMPING, damping * DAMPING_DECAY)
        else:
            weights[:] = previous
            damping = damping / DAMPING_DECAY**2
            gap_terms = evaluate()
    return step_count, *gap_terms


def _minimize_dual(
    columns: Array,
    lengths: sweeps.Lengths,
    y: Array,
    weights: Array,
    dual: Array,
    terms: sweeps.ObjectiveTerms,
    damping: float,
    tolerance: float,
) -> tuple[Array, Array, int]:
    """Return the ``[column, task]`` weights and ``[task, row]`` dual near the dual's minimum, and the step count."""
    gamma = terms.gamma
    loss_weight = terms.loss_weight[:, None]
    coupling_curvature = sweeps.bound_coupling_curvature(terms.coupling_weight)
    valid_mask = np.arange(y.shape[1]) < np.array(lengths)[:, None]

    def evaluate(dual: Array, targets: Array) -> tuple[Array, float]:
        new_weights = sweeps.apply_proximal_operator(lengths, targets, damping, coupling_curvature, gamma)
        total = np.vdot(dual, dual / loss_weight) + np.vdot(new_weights, targets) - gamma * np.abs(new_weights).sum()
        return new_weights, total / 2 - np.vdot(dual, y)

    # Linearise, at the current weights, the excess of the common curvature over each task's.
    correction = (coupling_curvature - terms.coupling_weight) * (weights - weights.mean(1, keepdims=True))
    targets = np.vecdot(columns, dual) + damping * weights + correction - correction.mean(1, keepdims=True)
    new_weights, value = evaluate(dual, targets)
    for step in range(MAX_INNER_STEPS):
        gradient = dual / loss_weight - y + np.einsum("mt,mtr->tr", new_weights, columns)
        # Stop when the error of the primal gradient is below what the damping and the tolerance allow.
        gradient_error = np.abs(np.vecdot(columns, loss_weight * gradient)).max()
        if not gradient_error > damping * np.abs(new_weights - weights).max() + 0.1 * tolerance * gamma:
            return new_weights, dual, step + 1
        direction = np.zeros(y.shape)
        hessian = _compute_hessian(columns, lengths, new_weights != 0, terms.loss_weight, damping, coupling_curvature)
        direction[valid_mask] = -np.linalg.solve(hessian, gradient[valid_mask])
        shift = np.vecdot(columns, direction)
        min_decrease = 1e-4 * np.vdot(gradient, direction)
        for step_size in 0.5 ** np.arange(30):
            new_weights, new_value = evaluate(dual + step_size * direction, targets + step_size * shift)
            if new_value <= value + step_size * min_decrease + 1e-14 * abs(value):
                break
        dual = dual + step_size * direction
        targets = targets + step_size * shift
        value = new_value
    return new_weights, dual, MAX_INNER_STEPS


def _compute_hessian(
    columns: Array,
    lengths: sweeps.Lengths,
    active: Array,
    loss_weight: Array,
    damping: float,
    coupling_curvature: float,
) -> Array:
    active_count = active.sum(1)
    step_size = 1 / (damping + coupling_curvature)
    # The rank-one term of a column's joint change. With one active task it lies in that task's diagonal block.
    denominator = damping + coupling_curvature * (1 - active_count / len(loss_weight))
    joint_weight = step_size * coupling_curvature / len(loss_weight) / denominator
    joint = (active_count > 1).nonzero()[0]
    factors = active[joint] * np.sqrt(joint_weight[joint, None])
    stacked = np.hstack(
        [columns[joint, task, :row_count] * factors[:, [task]] for task, row_count in enumerate(lengths)]
    )
    hessian = stacked.T @ stacked
    start = 0
    for task, row_count in enumerate(lengths):
        task_columns = active[:, task].nonzero()[0]
        factor = np.sqrt(step_size + joint_weight[task_columns] * (active_count[task_columns] == 1))
        scaled = columns[task_columns, task, :row_count] * factor[:, None]
        rows = slice(start, start + row_count)
        hessian[rows, rows] += scaled.T @ scaled + np.eye(row_count) / loss_weight[task]
        start += row_count
    return hessian
