"""Accelerated proximal gradient steps as two matrix products and two Triton kernels. Import this module lazily.

A Triton program handles one fit, with its tasks as the rows of a tile. ``shift`` is the change of the residual since
the start of the round. ``valid`` masks the tile's rows that are tasks.
"""
# Triton reads a kernel's annotations itself, and has none for pointers.
# mypy: disable-error-code="no-untyped-def"

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from neuromtl.kernels.gpu import enable_tf32, wrap_in_cuda_graph
from neuromtl.models.solvers.proximal.batch import Batch
from neuromtl.models.solvers.proximal.iterate import CURVATURE_DECAY, CURVATURE_MARGIN, ROUNDING_ULPS, Iterate

TILE = 2048
ALIGNMENT = 16  # For vectorised loads.
DECAY = tl.constexpr(CURVATURE_DECAY)
MARGIN = tl.constexpr(CURVATURE_MARGIN)
#: The ``[task, fit]`` planes of ``state_buffer``. The first ten are initialised; the others are scratch space.
GAMMA, COUPLING, ROW_COUNT, FLOOR, DISTANCE_FLOOR, CURVATURE, MOMENTUM_STEPS, OBJECTIVE, ALPHA, COUPLING_CURVATURE = (
    tl.constexpr(plane) for plane in range(10)
)
UPDATE_SQUARE, L1_NORM, INNER_PRODUCT, DEVIATION_SQUARE = (tl.constexpr(plane) for plane in range(10, 14))


@triton.jit
def _subtract_mean(values, valid, task_count):
    return tl.where(valid, values - tl.sum(values, 0, keep_dims=True) / task_count, 0.0)


@triton.jit
def _sum_rows(values):
    return tl.sum(values, 1, keep_dims=True)


@triton.jit
def _smooth_root(square, floor):
    root = tl.sqrt(tl.maximum(square, floor * floor))
    return (square / root + root) / 2, 0.5 / root


@triton.jit
def _compute_terms(square, deviation_square, entry, stride, valid, root, paper):
    """Return each task's loss, its derivative in the squared loss (alpha), and the coupling term's curvature."""
    coupling = tl.load(entry + COUPLING * stride, valid, 0.0)
    distance, beta = _smooth_root(deviation_square, tl.load(entry + DISTANCE_FLOOR * stride, valid, 1.0))
    square += coupling * tl.where(paper != 0, distance, deviation_square)
    value, alpha = _smooth_root(square, tl.load(entry + FLOOR * stride, valid, 1.0))
    value, alpha = tl.where(root != 0, value, square / 2), tl.where(root != 0, alpha, 0.5)
    return tl.where(valid, value, 0.0), alpha, 2 * alpha * tl.where(paper != 0, beta, 1.0) * coupling


@triton.jit(do_not_specialize=["task_count", "fit_count"])
def _propose_step(
    state_buffer, weights, lookahead, gradient, gradient_change, inverse_scale, proposal, scaled_update,
    task_count, fit_count, feature_count, TASKS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    fit, task = tl.program_id(0).to(tl.int64), tl.arange(0, TASKS)[:, None]
    valid, offset, stride = task < task_count, task * fit_count + fit, task_count * fit_count
    entry = state_buffer + offset
    loss_weight, coupling_curvature = (
        2 * tl.load(entry + ALPHA * stride, valid, 1.0),
        tl.load(entry + COUPLING_CURVATURE * stride, valid, 0.0),
    )
    step_size = 1 / (loss_weight * tl.load(entry + CURVATURE * stride, valid, 1.0) + tl.max(coupling_curvature))
    threshold = step_size * tl.load(entry + GAMMA * stride, valid, 0.0)
    update_square = tl.zeros((TASKS, BLOCK), loss_weight.dtype)
    l1_norm, inner_product, deviation_square = update_square, update_square, update_square
    for start in range(0, feature_count, BLOCK):
        columns = start + tl.arange(0, BLOCK)[None, :]
        index, in_bounds = offset * feature_count + columns, valid & (columns < feature_count)
        point, scale = (
            tl.load(lookahead + index, in_bounds, 0.0),
            tl.load(inverse_scale + fit * feature_count + columns, columns < feature_count, 0.0),
        )
        descent = (
            loss_weight
            * scale
            * (tl.load(gradient + index, in_bounds, 0.0) + tl.load(gradient_change + index, in_bounds, 0.0))
        )
        descent -= _subtract_mean(coupling_curvature * _subtract_mean(point, valid, task_count), valid, task_count)
        target = point + step_size * descent
        new = target - tl.maximum(tl.minimum(target, threshold), -threshold)
        update, deviation = new - point, _subtract_mean(new, valid, task_count)
        update_square += update * update
        l1_norm += tl.abs(new)
        inner_product += update * (new - tl.load(weights + index, in_bounds, 0.0))
        deviation_square += deviation * deviation
        tl.store(proposal + index, new, in_bounds)
        tl.store(scaled_update + index, update * scale, in_bounds)
    tl.store(entry + UPDATE_SQUARE * stride, _sum_rows(update_square), valid)
    tl.store(entry + L1_NORM * stride, _sum_rows(l1_norm), valid)
    tl.store(entry + INNER_PRODUCT * stride, _sum_rows(inner_product), valid)
    tl.store(entry + DEVIATION_SQUARE * stride, _sum_rows(deviation_square), valid)


@triton.jit(do_not_specialize=["task_count", "fit_count", "root", "paper"])
def _accept_step(
    state_buffer, weights, lookahead, proposal, residual, shift, lookahead_shift, fitted, mask,
    task_count, fit_count, feature_count, row_count, root, paper,
    SLACK: tl.constexpr, TASKS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    fit, task, block = (tl.program_id(0).to(tl.int64), tl.arange(0, TASKS)[:, None], tl.arange(0, BLOCK)[None, :])
    valid, offset, stride = task < task_count, task * fit_count + fit, task_count * fit_count
    entry = state_buffer + offset
    curvature, momentum_steps = (
        tl.load(entry + CURVATURE * stride, valid, 1.0),
        tl.load(state_buffer + MOMENTUM_STEPS * stride + fit),
    )
    objective, zero = tl.load(state_buffer + OBJECTIVE * stride + fit), tl.zeros((TASKS, BLOCK), curvature.dtype)
    total, change_square, square = zero, zero, zero
    for start in range(0, row_count, BLOCK):
        index, in_bounds = offset * row_count + start + block, valid & (start + block < row_count)
        total += tl.load(fitted + index, in_bounds, 0.0) * tl.load(mask + index, in_bounds, 0.0)
    mean = _sum_rows(total) / tl.load(entry + ROW_COUNT * stride, valid, 1.0)
    for start in range(0, row_count, BLOCK):
        index, in_bounds = offset * row_count + start + block, valid & (start + block < row_count)
        change = (tl.load(fitted + index, in_bounds, 0.0) - mean) * tl.load(mask + index, in_bounds, 0.0)
        error = tl.load(residual + index, in_bounds, 0.0) + (tl.load(lookahead_shift + index, in_bounds, 0.0) - change)
        change_square += change * change
        square += error * error
    update_square = tl.load(entry + UPDATE_SQUARE * stride, valid, 0.0)
    observed = _sum_rows(change_square) / tl.where(update_square > 0, update_square, 1.0)
    estimate = tl.where(observed > curvature, MARGIN * observed, DECAY * curvature)
    curvature = tl.where((update_square > 0) & (observed < float("inf")), estimate, curvature)
    value, _, _ = _compute_terms(
        _sum_rows(square), tl.load(entry + DEVIATION_SQUARE * stride, valid, 0.0), entry, stride, valid, root, paper
    )
    new_objective = tl.sum(
        value + tl.load(entry + GAMMA * stride, valid, 0.0) * tl.load(entry + L1_NORM * stride, valid, 0.0)
    )
    accepted = new_objective <= objective + SLACK * objective
    momentum_steps = tl.where(
        accepted & (tl.sum(tl.load(entry + INNER_PRODUCT * stride, valid, 0.0)) > 0), momentum_steps + 1, 0.0
    )
    momentum_factor, square, deviation_square = momentum_steps / (momentum_steps + 3), zero, zero
    # All threads must have read the values that the rest of the kernel overwrites.
    tl.debug_barrier()
    for start in range(0, row_count, BLOCK):
        index, in_bounds = offset * row_count + start + block, valid & (start + block < row_count)
        change = (tl.load(fitted + index, in_bounds, 0.0) - mean) * tl.load(mask + index, in_bounds, 0.0)
        old = tl.load(shift + index, in_bounds, 0.0)
        new = tl.where(accepted, tl.load(lookahead_shift + index, in_bounds, 0.0) - change, old)
        extrapolated = new + momentum_factor * (new - old)
        error = tl.load(residual + index, in_bounds, 0.0) + extrapolated
        square += error * error
        tl.store(shift + index, new, in_bounds)
        tl.store(lookahead_shift + index, extrapolated, in_bounds)
    for start in range(0, feature_count, BLOCK):
        index, in_bounds = offset * feature_count + start + block, valid & (start + block < feature_count)
        old = tl.load(weights + index, in_bounds, 0.0)
        new = tl.where(accepted, tl.load(proposal + index, in_bounds, 0.0), old)
        extrapolated = new + momentum_factor * (new - old)
        deviation = _subtract_mean(extrapolated, valid, task_count)
        deviation_square += deviation * deviation
        tl.store(weights + index, new, in_bounds)
        tl.store(lookahead + index, extrapolated, in_bounds)
    _, alpha, coupling_curvature = _compute_terms(
        _sum_rows(square), _sum_rows(deviation_square), entry, stride, valid, root, paper
    )
    tl.store(entry + ALPHA * stride, alpha, valid)
    tl.store(entry + COUPLING_CURVATURE * stride, coupling_curvature, valid)
    tl.store(entry + CURVATURE * stride, curvature, valid)
    tl.store(state_buffer + MOMENTUM_STEPS * stride + fit, momentum_steps)
    tl.store(state_buffer + OBJECTIVE * stride + fit, tl.where(accepted, new_objective, objective))


def descend(
    batch: Batch, iterate: Iterate, residual: Tensor, lookahead_residual: Tensor, objective: Tensor, steps: int
) -> Iterate:
    """Return the iterate after ``steps`` proximal steps. Multiplying only changes of values limits TF32 error."""
    task_count, fit_count, unpadded_count = iterate.weights.shape
    point = iterate.weights + iterate.momentum
    terms = batch.compute_terms(point, lookahead_residual)
    initial = (
        batch.gamma, batch.coupling, batch.row_count, batch.floor, batch.distance_floor,
        iterate.curvature, iterate.momentum_steps, objective, terms.alpha, batch.compute_coupling_curvature(terms),
    )  # fmt: skip
    scratch = [objective] * (DEVIATION_SQUARE.value - COUPLING_CURVATURE.value)
    state_buffer = torch.stack(torch.broadcast_tensors(*initial, *scratch))
    weights, lookahead, inverse_scale = map(_pad_rows, (iterate.weights, point, batch.inverse_scale))
    lookahead_shift, residual, mask = map(_pad_rows, (lookahead_residual - residual, residual, batch.mask))
    feature_count, row_count = weights.shape[2], residual.shape[2]
    x = weights.new_zeros(task_count, row_count, feature_count)
    for task, task_x in enumerate(batch.x):
        x[task, : len(task_x), :unpadded_count] = task_x
    gradient, shift, fitted = residual @ x, torch.zeros_like(residual), torch.empty_like(residual)
    gradient_change, proposal, scaled_update = (torch.empty_like(weights) for _ in range(3))
    form = int(batch.form.root), int(batch.is_coupled and batch.form.penalty == "paper")
    slack, tile_rows = ROUNDING_ULPS * torch.finfo(x.dtype).eps, triton.next_power_of_2(task_count)
    # With more threads than values, one would read what another had already overwritten.
    tile = {"TASKS": tile_rows, "BLOCK": max(32, TILE // tile_rows), "num_warps": max(1, TILE // 256)}

    def step() -> None:
        torch.bmm(lookahead_shift, x, out=gradient_change)
        _propose_step[(fit_count,)](
            state_buffer, weights, lookahead, gradient, gradient_change, inverse_scale, proposal, scaled_update,
            task_count, fit_count, feature_count, **tile,
        )  # fmt: skip
        torch.bmm(scaled_update, x.mT, out=fitted)
        _accept_step[(fit_count,)](
            state_buffer, weights, lookahead, proposal, residual, shift, lookahead_shift, fitted, mask,
            task_count, fit_count, feature_count, row_count, *form, slack, **tile,
        )  # fmt: skip

    run_step = wrap_in_cuda_graph(step, x, "proximal_graph")
    with torch.cuda.device_of(x), enable_tf32():
        for _ in range(steps):
            run_step()
    momentum = lookahead.sub_(weights)[..., :unpadded_count]
    curvature = state_buffer[CURVATURE.value]
    momentum_steps = state_buffer[MOMENTUM_STEPS.value, :1]
    return Iterate(weights[..., :unpadded_count], momentum, curvature, momentum_steps)


def _pad_rows(values: Tensor) -> Tensor:
    return F.pad(values, (0, -values.shape[-1] % ALIGNMENT)).contiguous()
