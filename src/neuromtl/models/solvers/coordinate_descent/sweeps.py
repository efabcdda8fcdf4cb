"""The compiled loops of coordinate descent on a working set.

The working set is ``columns``, ``[column, task, row]``, centred, scaled and zero-padded. ``weights`` and ``norms``
(sums of squares) are ``[column, task]``; ``y`` and ``residual`` are ``[task, row]``. ``lengths`` has each task's padded
row count; a tuple lets numba unroll loops over tasks. Explicit loops compile many times faster than array expressions.
"""

from typing import NamedTuple

import numpy as np
from numpy import ndarray as Array

from neuromtl.kernels.numba_compilation import compiled, inlined

#: The number of sweep differences in one Anderson extrapolation.
ANDERSON_DEPTH = 5
#: A column whose weights are zero is swept only above this KKT ratio.
SWEEP_KKT_RATIO = 0.98

Lengths = Array | tuple[int, ...]
#: The number of steps taken, the arguments of ``compute_gap`` after ``terms``, and its result.
DescentResult = tuple[int, float, float, float, float, float]


class ObjectiveTerms(NamedTuple):
    """The constants of the objective, and ``[task]`` arrays; the last four hold the terms at the current weights.

    Attributes:
        max_gamma: the smallest gamma at which all weights are zero.
        floor: the residual norm below which the square-root loss is quadratic. Zero selects a squared loss.
        distance_floor: the same for a task's distance to the mean weights. Zero selects the ``squared`` penalty.
        squared_loss: the squared error plus the coupling term.
        loss_weight, coupling_weight: ``2 alpha`` and ``2 alpha beta coupling``; see ``compute_smoothed_root``.
    """

    gamma: float
    max_gamma: float
    coupling: float
    grouped: bool
    floor: Array
    distance_floor: Array
    squared_loss: Array
    loss_weight: Array
    beta: Array
    coupling_weight: Array


@inlined
def _dot(columns: Array, column: int, task: int, residual: Array, length: int) -> float:
    total = residual.dtype.type(0)
    for i in range(length):
        total += columns[column, task, i] * residual[task, i]
    return total


@inlined
def _subtract(columns: Array, column: int, task: int, residual: Array, length: int, weight: float) -> None:
    factor = residual.dtype.type(weight)
    for i in range(length):
        residual[task, i] -= factor * columns[column, task, i]


@inlined
def _recompute_residuals(columns: Array, lengths: Lengths, y: Array, weights: Array, residual: Array) -> None:
    for task in range(len(lengths)):
        for i in range(y.shape[1]):
            residual[task, i] = y[task, i]
        for column in range(len(weights)):
            if weights[column, task] != 0:
                _subtract(columns, column, task, residual, lengths[task], weights[column, task])


@inlined
def _evaluate_objective(
    lengths: Lengths, weights: Array, residual: Array, terms: ObjectiveTerms
) -> tuple[float, float]:
    """Return the objective and its sparsity penalty, and update the arrays of ``terms``."""
    task_count, norm, total, squared_loss = len(lengths), 0.0, 0.0, terms.squared_loss
    for task in range(task_count):
        squared_loss[task] = 0.0
    for column in range(len(weights)):
        centre, l1_norm, squared_norm = 0.0, 0.0, 0.0
        for task in range(task_count):
            centre += weights[column, task]
            l1_norm += abs(weights[column, task])
            squared_norm += weights[column, task] * weights[column, task]
        norm += np.sqrt(squared_norm) if terms.grouped else l1_norm
        if task_count > 1:
            for task in range(task_count):
                deviation = weights[column, task] - centre * (1 / task_count)
                squared_loss[task] += deviation * deviation
    for task in range(task_count):
        error = 0.0
        squared_distance = squared_loss[task]
        floor = terms.floor[task]
        distance_floor = terms.distance_floor[task]
        for i in range(lengths[task]):
            error += np.float64(residual[task, i]) * np.float64(residual[task, i])
        distance = max(np.sqrt(squared_distance), distance_floor)
        terms.beta[task] = 0.5 / distance if distance_floor > 0 else 1.0
        squared_loss[task] = error + terms.coupling * (
            squared_distance * terms.beta[task] + (distance_floor > 0) * distance / 2
        )
        root = max(np.sqrt(squared_loss[task]), floor) if floor > 0 else 1.0
        terms.loss_weight[task], terms.coupling_weight[task] = 1 / root, terms.coupling * terms.beta[task] / root
        total += (squared_loss[task] / root + (floor > 0) * root) / 2
    return total + terms.gamma * norm, terms.gamma * norm


@inlined
def _compute_descent(
    columns: Array,
    lengths: Lengths,
    column: int,
    weights: Array,
    residual: Array,
    loss_weight: Array,
    coupling_weight: Array,
    out: Array,
) -> float:
    """Write the loss's negative ``[task]`` gradient in ``weights[column]`` to ``out``; return those weights' mean."""
    task_count, centre, mean_gradient = len(lengths), 0.0, 0.0
    for task in range(task_count):
        centre += weights[column, task] * (1 / task_count)
    for task in range(task_count):
        mean_gradient += coupling_weight[task] * (weights[column, task] - centre) * (1 / task_count)
    for task in range(task_count):
        coupling_gradient = coupling_weight[task] * (weights[column, task] - centre) - mean_gradient
        out[task] = loss_weight[task] * _dot(columns, column, task, residual, lengths[task]) - coupling_gradient
    return centre


@inlined
def _solve_centre(
    lengths: Lengths, target: Array, step_size: Array, coupling_curvature: float, gamma: float, centre: float
) -> float:
    """Return the ``m`` that equals the task mean of ``step_size * soft_threshold(target + coupling_curvature * m)``.

    ``m`` minus that mean is increasing, and linear between the points at which a weight becomes nonzero. Bracketed
    Newton steps stop when two iterates are on the same linear piece.
    """
    low, high = -np.inf, np.inf
    for _ in range(100):
        excess, slope = 0.0, 0.0
        for task in range(len(lengths)):
            value = target[task] + coupling_curvature * centre
            excess += centre - step_size[task] * (value - min(max(value, -gamma), gamma))
            slope += 1 - coupling_curvature * step_size[task] * (abs(value) > gamma)
        if slope <= 0:
            break
        new, is_same_piece = centre - excess / slope, True
        for task in range(len(lengths)):
            before, after = target[task] + coupling_curvature * centre, target[task] + coupling_curvature * new
            is_same_piece &= ((before > gamma) == (after > gamma)) & ((before < -gamma) == (after < -gamma))
        if is_same_piece:
            return new
        low, high = (low, centre) if excess > 0 else (centre, high)
        centre = new if low < new < high else (low + high) / 2
    return centre


@inlined
def _shrink_group(lengths: Lengths, target: Array, norms: Array, column: int, gamma: float) -> None:
    """Overwrite ``target`` with the ``w`` that minimises ``sum(norms * w^2 / 2 - target * w) + gamma * |w|``.

    That is ``target / (norms + gamma / |w|)``. Newton steps on ``|w|`` increase monotonically from zero.
    """
    norm = 0.0
    for _ in range(50):
        total, slope = 0.0, 0.0
        for task in range(len(lengths)):
            factor = 1 / max(norms[column, task] * norm + gamma, 1e-50)
            total += (target[task] * factor) * (target[task] * factor)
            slope += (target[task] * factor) * (target[task] * factor) * norms[column, task] * factor
        if not total > 1 + 1e-13:
            break
        norm += total * (np.sqrt(total) - 1) / slope
    for task in range(len(lengths)):
        target[task] *= norm / max(norms[column, task] * norm + gamma, 1e-50)


@compiled
def bound_coupling_curvature(weights: Array) -> float:
    """Return the coupling term's curvature from its ``[task]`` coefficients: exact for two tasks, else a bound."""
    bound = 0.0
    for weight in weights:
        bound = max(bound, weight if len(weights) != 2 else (weights[0] + weights[1]) / 2)
    return bound


@inlined
def _sweep(
    columns: Array,
    lengths: Lengths,
    norms: Array,
    order: Array,
    weights: Array,
    residual: Array,
    terms: ObjectiveTerms,
    target: Array,
    step_size: Array,
) -> None:
    """Update ``weights`` and ``residual`` by one coordinate step for each column in ``order``, in all tasks jointly."""
    task_count = len(lengths)
    gamma = terms.gamma
    loss_weight = terms.loss_weight
    coupling_weight = terms.coupling_weight
    coupling_curvature = bound_coupling_curvature(coupling_weight)
    for column in order:
        centre = _compute_descent(columns, lengths, column, weights, residual, loss_weight, coupling_weight, target)
        for task in range(task_count):
            curvature = loss_weight[task] * norms[column, task]
            target[task] += curvature * weights[column, task] + coupling_curvature * (weights[column, task] - centre)
            step_size[task] = 1 / max(curvature + coupling_curvature, 1e-300)
        if task_count > 1 and terms.grouped:
            _shrink_group(lengths, target, norms, column, gamma)
        else:
            if task_count > 1:
                centre = _solve_centre(lengths, target, step_size, coupling_curvature, gamma, centre)
            for task in range(task_count):
                value = target[task] + coupling_curvature * centre
                target[task] = step_size[task] * (value - min(max(value, -gamma), gamma))
        for task in range(task_count):
            if target[task] != weights[column, task]:
                _subtract(columns, column, task, residual, lengths[task], target[task] - weights[column, task])
                weights[column, task] = target[task]


@compiled
def _extrapolate(history: Array, order: Array, weights: Array, grouped: bool, out: Array) -> None:
    """Write the Anderson extrapolation of the ``[sweep, column * task]`` ``history`` to ``out``, keeping signs."""
    system = np.empty((ANDERSON_DEPTH, ANDERSON_DEPTH))
    coefficients = np.empty(ANDERSON_DEPTH)
    task_count = weights.shape[1]
    for a in range(ANDERSON_DEPTH):
        for b in range(a + 1):
            total = 0.0
            for i in range(len(order) * task_count):
                total += (history[a + 1, i] - history[a, i]) * (history[b + 1, i] - history[b, i])
            system[a, b] = system[b, a] = total
        system[a, a] *= 1 + 1e-9
        coefficients[a] = 1.0
    for a in range(ANDERSON_DEPTH):
        for b in range(ANDERSON_DEPTH):
            if b != a:
                ratio = system[b, a] / system[a, a]
                coefficients[b] -= ratio * coefficients[a]
                for c in range(ANDERSON_DEPTH):
                    system[b, c] -= ratio * system[a, c]
    total = 0.0
    for a in range(ANDERSON_DEPTH):
        coefficients[a] /= system[a, a]
        total += coefficients[a]
    for column in range(len(weights)):
        for task in range(task_count):
            out[column, task] = 0.0
    for position, column in enumerate(order):
        for task in range(task_count):
            value = 0.0
            for a in range(ANDERSON_DEPTH):
                value += coefficients[a] * history[a + 1, position * task_count + task]
            value /= total
            is_allowed = weights[column, task] != 0 if grouped else value * weights[column, task] > 0
            out[column, task] = value if is_allowed else 0.0


@compiled
def apply_proximal_operator(
    lengths: Lengths, targets: Array, damping: float, coupling_curvature: float, gamma: float
) -> Array:
    """Return, for each row of ``targets``, the ``w`` that minimises
    ``(damping * |w|^2 + coupling_curvature * |w - mean(w)|^2) / 2 - target . w + gamma * |w|_1``.
    """
    out, step_size = np.empty(targets.shape), np.empty(len(lengths))
    for task in range(len(lengths)):
        step_size[task] = 1 / (damping + coupling_curvature)
    for column in range(len(out)):
        centre = _solve_centre(lengths, targets[column], step_size, coupling_curvature, gamma, 0.0)
        for task in range(len(lengths)):
            value = targets[column, task] + coupling_curvature * centre
            out[column, task] = step_size[task] * (value - min(max(value, -gamma), gamma))
    return out


@compiled
def compute_gap(
    terms: ObjectiveTerms, objective: float, penalty: float, inner_product: float, max_gradient: float
) -> float:
    """Return the relative duality gap (at gamma 0, relative gradient). ``inner_product`` is ``-gradient . weights``."""
    if terms.gamma == 0:
        return max_gradient / max(terms.max_gamma, 1e-30) if objective + abs(inner_product) < np.inf else np.nan
    dual_scale = terms.gamma / max(max_gradient, terms.gamma)
    total = penalty - dual_scale * inner_product
    for task in range(len(terms.loss_weight)):
        floor, squared_loss, loss_weight = terms.floor[task], terms.squared_loss[task], terms.loss_weight[task]
        if floor == 0 or squared_loss <= floor * floor:
            total += loss_weight * squared_loss * (1 - dual_scale) * (1 - dual_scale) / 2
        else:
            total += (1 - dual_scale) / loss_weight - floor * (1 - dual_scale * dual_scale) / 2
    return total / max(objective, 1e-30)


@compiled
def descend(
    columns: Array,
    lengths: Lengths,
    norms: Array,
    y: Array,
    weights: Array,
    residual: Array,
    terms: ObjectiveTerms,
    tolerance: float,
    max_steps: int,
) -> DescentResult:
    """Update ``weights`` and ``residual`` until the relative duality gap is ``tolerance``, or for ``max_steps`` sweeps.

    Return the sweep count, the objective, its sparsity penalty, ``-gradient . weights``, the largest gradient, and
    the gap.
    """
    column_count = len(weights)
    task_count = len(lengths)
    grouped = terms.grouped
    loss_weight = terms.loss_weight
    coupling_weight = terms.coupling_weight
    active, descent, step_size = np.empty(column_count, np.int64), np.empty(task_count), np.empty(task_count)
    history, candidate = np.empty((ANDERSON_DEPTH + 1, column_count * task_count)), np.empty((column_count, task_count))
    candidate_residual, sweep_count, random_state = np.empty(residual.shape, residual.dtype), 0, 1
    while True:
        objective, penalty = _evaluate_objective(lengths, weights, residual, terms)
        max_gradient, inner_product, active_count = 0.0, 0.0, 0
        for column in range(column_count):
            _compute_descent(columns, lengths, column, weights, residual, loss_weight, coupling_weight, descent)
            gradient, squared_norm, is_nonzero = 0.0, 0.0, False
            for task in range(task_count):
                gradient = max(gradient, abs(descent[task]))
                squared_norm += descent[task] * descent[task]
                inner_product += descent[task] * weights[column, task]
                is_nonzero |= weights[column, task] != 0
            gradient = np.sqrt(squared_norm) if grouped else gradient
            max_gradient = max(max_gradient, gradient)
            if is_nonzero | (gradient > SWEEP_KKT_RATIO * terms.gamma):
                # Fisher-Yates shuffle: a fixed order converges slowly on correlated features such as edges.
                random_state = random_state * 48271 % 2147483647
                active[active_count] = column
                position = random_state * (active_count + 1) >> 31
                active[active_count], active[position] = active[position], column
                active_count += 1
        gap = compute_gap(terms, objective, penalty, inner_product, max_gradient)
        if not gap > tolerance or sweep_count >= max_steps:
            return sweep_count, objective, penalty, inner_product, max_gradient, gap
        order, depth = active[:active_count], min(ANDERSON_DEPTH + 1, max_steps - sweep_count)
        for number in range(depth):
            _sweep(columns, lengths, norms, order, weights, residual, terms, descent, step_size)
            objective, _ = _evaluate_objective(lengths, weights, residual, terms)
            for position, column in enumerate(order):
                for task in range(task_count):
                    history[number, position * task_count + task] = weights[column, task]
        sweep_count += depth
        if depth > ANDERSON_DEPTH:
            _extrapolate(history, order, weights, grouped, candidate)
            _recompute_residuals(columns, lengths, y, candidate, candidate_residual)
            if _evaluate_objective(lengths, candidate, candidate_residual, terms)[0] < objective:
                for task in range(task_count):
                    for column in order:
                        weights[column, task] = candidate[column, task]
                    for i in range(lengths[task]):
                        residual[task, i] = candidate_residual[task, i]
                continue
        # Recomputed, so that rounding errors do not accumulate.
        _recompute_residuals(columns, lengths, y, weights, residual)
