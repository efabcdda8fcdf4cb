"""Triton kernels for Adam. Import this module only after ``gpu.use_kernels`` returns True: Triton may be absent."""
# Triton interprets a kernel's annotations, and has no annotation for pointers.
# mypy: disable-error-code="no-untyped-def"

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from neuromtl.models.networks.fused import adam

#: Each input-layer program processes ``SEGMENT`` features of ``OUTPUTS`` columns, ``FEATURES`` at a time.
SEGMENT, FEATURES, OUTPUTS, WARPS, STAGES = 1024, 16, 64, 4, 3
VALUES = 1024
BETA1, BETA2, EPSILON = (tl.constexpr(value) for value in (adam.BETA1, adam.BETA2, adam.EPSILON))
LOG_BETA1, LOG_BETA2 = (tl.constexpr(math.log(value)) for value in (adam.BETA1, adam.BETA2))


@triton.jit
def _compute_step_size(counts, rates, fit):
    count = tl.maximum(tl.load(counts + fit), 1).to(tl.float64)
    root = tl.sqrt(1 - tl.exp(count * LOG_BETA2))
    size = tl.load(rates + fit) * root / (1 - tl.exp(count * LOG_BETA1))
    return size.to(tl.float32), (root * EPSILON).to(tl.float32)


@triton.jit
def _apply_adam(weights, means, squares, offsets, mask, active, gradient, size, epsilon):
    update_mask = tl.where(mask, active, 0) != 0
    weight = tl.load(weights + offsets, mask, 0.0)
    mean = tl.load(means + offsets, update_mask, 0.0) * BETA1 + gradient * (1 - BETA1)
    square = tl.load(squares + offsets, update_mask, 0.0) * BETA2 + gradient * gradient * (1 - BETA2)
    weight = tl.where(update_mask, weight - size * mean / (tl.sqrt(square) + epsilon), weight)
    tl.store(weights + offsets, weight, update_mask)
    tl.store(means + offsets, mean, update_mask)
    tl.store(squares + offsets, square, update_mask)
    return weight


@triton.jit
def _update_head(gradients, weights, means, squares, active, counts, rates, weight_count, VALUES: tl.constexpr):
    fit = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * VALUES + tl.arange(0, VALUES)
    offsets, mask = fit * weight_count + columns, columns < weight_count
    size, epsilon = _compute_step_size(counts, rates, fit)
    gradient = tl.load(gradients + offsets, mask, 0.0)
    _apply_adam(weights, means, squares, offsets, mask, tl.load(active + fit).to(tl.int32), gradient, size, epsilon)


def update_head(gradient: Tensor, state: tuple[Tensor, ...], step: adam.AdamStep) -> None:
    """Apply Adam in place after the first layer. ``state`` is (weights, moment 1, moment 2), each ``[fit, weight]``."""
    fit_count, weight_count = gradient.shape
    _update_head[fit_count, triton.cdiv(weight_count, VALUES)](
        gradient, *state, step.active, step.count, step.learning_rate, weight_count, VALUES
    )


@triton.jit(do_not_specialize=["fit_count"])
def _update_and_project(
    x, next_x, errors, partial_sums, weights, means, squares, active, counts, rates, fit_count, feature_count,
    batch: tl.constexpr, outputs: tl.constexpr,
    ROWS: tl.constexpr, SEGMENT: tl.constexpr, FEATURES: tl.constexpr, OUTPUTS: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    segment, fit = tl.program_id(1), tl.program_id(2).to(tl.int64)
    rows, features = tl.arange(0, ROWS)[:, None], tl.arange(0, FEATURES)
    columns = tl.program_id(0) * OUTPUTS + tl.arange(0, OUTPUTS)[None, :]
    offsets, valid_mask = (fit * batch + rows) * outputs + columns, (rows < batch) & (columns < outputs)
    error, is_active = tl.load(errors + offsets, valid_mask, 0.0), tl.load(active + fit).to(tl.int32)
    size, epsilon = _compute_step_size(counts, rates, fit)
    total = tl.zeros((ROWS, OUTPUTS), tl.float32)
    inputs, tile = rows * feature_count + features[None, :], features[:, None] * outputs + columns
    last = tl.minimum(feature_count, (segment + 1) * SEGMENT)
    for first in tl.range(segment * SEGMENT, last, FEATURES, num_stages=STAGES):
        start, base = fit * batch * feature_count + first, (fit * feature_count + first) * outputs
        # Three TF32 products are as accurate as one in float32. The setting does not affect bfloat16.
        gradient = tl.dot(tl.trans(tl.load(x + start + inputs, rows < batch, 0.0)), error, input_precision="tf32x3")
        weight = _apply_adam(
            weights + base, means + base, squares + base, tile, columns < outputs, is_active,
            gradient, size, epsilon,
        )  # fmt: skip
        next_tile = tl.load(next_x + start + inputs, rows < batch, 0.0)
        total = tl.dot(next_tile, weight.to(next_tile.dtype), total, input_precision="tf32x3")
    tl.store(partial_sums + segment * fit_count.to(tl.int64) * batch * outputs + offsets, total, valid_mask)


def update_and_project(
    x: Tensor, next_x: Tensor, error: Tensor, state: tuple[Tensor, ...], step: adam.AdamStep
) -> Tensor:
    """Take an Adam step with the gradient ``x.mT @ error``, and return ``next_x @ weights`` for the updated weights.

    ``state`` holds the weights and both moments, each read and written once; the gradient is never stored. ``x`` is
    ``[fit, row, feature]`` with a multiple of ``FEATURES`` features, and ``error`` is ``[fit, row, output]``.
    """
    (fit_count, batch, feature_count), outputs = x.shape, error.shape[2]
    partial_sums = torch.empty(triton.cdiv(feature_count, SEGMENT), fit_count, batch, outputs, device=x.device)
    rows = max(16, triton.next_power_of_2(batch))
    _update_and_project[triton.cdiv(outputs, OUTPUTS), len(partial_sums), fit_count](
        x, next_x, error, partial_sums, *state, step.active, step.count, step.learning_rate, fit_count, feature_count,
        batch, outputs, rows, SEGMENT, FEATURES, OUTPUTS, STAGES, num_warps=WARPS,
    )  # fmt: skip
    return partial_sums.sum(0)
