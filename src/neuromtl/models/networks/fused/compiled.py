"""A CPU input layer for AVX-512 that fuses the gradient, the Adam update and the next product into one pass.

Run separately, the products are compute-bound and Adam is memory-bound. Fusing them overlaps the two.
"""

from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from numpy import ndarray as Array
from torch import Tensor

from neuromtl.kernels.avx512 import LANES, broadcast, divide, load, multiply, multiply_add, prefetch, sqrt, store
from neuromtl.kernels.numba_compilation import allocate_aligned, compiled, inlined
from neuromtl.models.networks.fused.adam import BETA1, BETA2, AdamStep
from neuromtl.models.networks.fused.input_layer import InputLayer

#: The loop unrolling factor. The feature and row counts are padded to a multiple of it.
UNROLL = 4
#: The number of features whose updated weights stay in the L1 cache for the next product.
BLOCK_FEATURES = 32
#: The prefetch distance, in features.
PREFETCH_DISTANCE = 8
#: The number of values in a cache line, and of cache lines in the weights and moments of ``UNROLL`` features.
LINE_SIZE = 16
LINE_COUNT = UNROLL * 3 * LANES // LINE_SIZE
#: The approximate number of weights in one job of the thread pool.
JOB_WEIGHTS = 1 << 20


@inlined
def _apply_adam(panel: Array, offset: int, gradient: Any, size: float, epsilon: float) -> None:
    """Take an Adam step for the ``LANES`` weights at ``offset`` in ``panel``, whose two moments follow them."""
    mean = multiply_add(broadcast(BETA1), load(panel, offset + LANES), multiply(broadcast(1 - BETA1), gradient))
    square = multiply(multiply(broadcast(1 - BETA2), gradient), gradient)
    square = multiply_add(broadcast(BETA2), load(panel, offset + 2 * LANES), square)
    store(panel, offset + LANES, mean)
    store(panel, offset + 2 * LANES, square)
    direction = divide(mean, multiply_add(broadcast(1), sqrt(square), broadcast(epsilon)))
    store(panel, offset, multiply_add(broadcast(-size), direction, load(panel, offset)))


@compiled
def update_and_project(
    panels: Array, x: Array, error: Array, size: float, epsilon: float, next_x: Array, out: Array
) -> None:
    """Take an Adam step with the gradient ``x @ error`` unless ``x`` is empty; add ``next_x.T @ weights`` to ``out``.

    ``panels`` is ``[panel, feature, 3, LANES]``: the weights of ``LANES`` outputs and their two moments. ``x`` and
    ``next_x`` are ``[feature, row]``. ``error`` and ``out`` are ``[panel, row, LANES]``.
    """
    feature_count, row_count = x.shape
    for index in range(len(panels)):
        panel, errors, sums = panels[index], error[index], out[index]
        for first in range(0, feature_count, BLOCK_FEATURES):
            last = min(first + BLOCK_FEATURES, feature_count)
            for i in range(first, last if row_count else first, UNROLL):
                a = b = c = d = broadcast(0)
                # Prefetch one cache line per row, to interleave memory reads with arithmetic.
                for line in range(row_count, LINE_COUNT):
                    prefetch(panel, (i + PREFETCH_DISTANCE) * 3 * LANES + line * LINE_SIZE)
                for row in range(row_count):
                    prefetch(panel, (i + PREFETCH_DISTANCE) * 3 * LANES + min(row, LINE_COUNT) * LINE_SIZE)
                    delta = load(errors, row * LANES)
                    a = multiply_add(broadcast(x[i, row]), delta, a)
                    b = multiply_add(broadcast(x[i + 1, row]), delta, b)
                    c = multiply_add(broadcast(x[i + 2, row]), delta, c)
                    d = multiply_add(broadcast(x[i + 3, row]), delta, d)
                _apply_adam(panel, i * 3 * LANES, a, size, epsilon)
                _apply_adam(panel, (i + 1) * 3 * LANES, b, size, epsilon)
                _apply_adam(panel, (i + 2) * 3 * LANES, c, size, epsilon)
                _apply_adam(panel, (i + 3) * 3 * LANES, d, size, epsilon)
            for row in range(0, next_x.shape[1], UNROLL):
                a, b = load(sums, row * LANES), load(sums, (row + 1) * LANES)
                c, d = load(sums, (row + 2) * LANES), load(sums, (row + 3) * LANES)
                for i in range(first, last):
                    weight = load(panel, i * 3 * LANES)
                    a = multiply_add(broadcast(next_x[i, row]), weight, a)
                    b = multiply_add(broadcast(next_x[i, row + 1]), weight, b)
                    c = multiply_add(broadcast(next_x[i, row + 2]), weight, c)
                    d = multiply_add(broadcast(next_x[i, row + 3]), weight, d)
                store(sums, row * LANES, a)
                store(sums, (row + 1) * LANES, b)
                store(sums, (row + 2) * LANES, c)
                store(sums, (row + 3) * LANES, d)


class PanelInputLayer(InputLayer):
    """The first layer in float32 on AVX-512, fusing Adam with the next forward pass. Equal for any thread count."""

    def __init__(self, fits: Iterable[tuple[Tensor, Tensor]], feature_counts: list[int]) -> None:
        self.feature_counts = feature_counts
        self.inputs: list[Tensor] = []
        self.panels: list[Tensor] = []
        for fit, (x, weight) in enumerate(fits):
            self.output_count = weight.shape[1]
            self.inputs.append(F.pad(x, (0, -len(weight) % UNROLL)))
            self.panels.append(_allocate(-(-self.output_count // LANES), self.inputs[-1].shape[1], 3, LANES).zero_())
            self.set_weight(fit, weight)

    @contextmanager
    def manage_threads(self) -> Iterator[None]:
        """Replace PyTorch's threads with a pool, because they would spin between operations and occupy the cores."""
        self.worker_count = torch.get_num_threads() - 1
        torch.set_num_threads(1)
        try:
            with ThreadPoolExecutor(max(1, self.worker_count)) as self.pool:
                yield
        finally:
            torch.set_num_threads(self.worker_count + 1)

    def get_weight(self, fit: int) -> Tensor:
        return _join_panels(self.panels[fit][:, : self.feature_counts[fit], 0])[:, : self.output_count]

    def set_weight(self, fit: int, weight: Tensor) -> None:
        for panel, part in zip(self.panels[fit], weight.split(LANES, 1), strict=True):
            panel[: len(part), 0, : part.shape[1]] = part

    def start_epoch(self, rows: Tensor) -> None:
        self.precomputed: dict[int, tuple[Tensor, Tensor]] = {}

    def project(self, rows: Tensor) -> Tensor:
        results = self.precomputed if torch.is_grad_enabled() else {}
        results |= self._run_kernel({fit: None for fit in range(len(rows)) if fit not in results}, rows)
        self.batches, products = zip(*(results.pop(fit) for fit in range(len(rows))), strict=True)
        self.row_count = rows.shape[1]
        return _join_panels(torch.stack(products))[:, : self.row_count, : self.output_count]

    def compute_batch_gram(self) -> Tensor:
        return torch.stack([x.T @ x for x in self.batches])[:, : self.row_count, : self.row_count]

    def update(self, error: Tensor, step: AdamStep, next_rows: Tensor) -> None:
        padded = F.pad(error, (0, -error.shape[2] % LANES, 0, -error.shape[1] % UNROLL))
        errors = padded.unflatten(-1, (-1, LANES)).transpose(-3, -2).contiguous()  # [fit, panel, row, LANES]
        sizes, epsilons = (values.tolist() for values in step.compute_step_sizes())
        fits = step.active.nonzero()[:, 0].tolist()
        self.precomputed = self._run_kernel({fit: (errors[fit], sizes[fit], epsilons[fit]) for fit in fits}, next_rows)

    def _run_kernel(
        self, steps: dict[int, tuple[Tensor, float, float] | None], rows: Tensor
    ) -> dict[int, tuple[Tensor, Tensor]]:
        """Apply each fit's Adam step (output gradient, step size, epsilon; None skips it), then run the layer.

        Returns ``{fit: (transposed input batch, layer outputs)}`` for the subject indices ``rows[fit]``.
        """
        results = {}
        jobs = []
        for fit, step in steps.items():
            batch = F.pad(self.inputs[fit][rows[fit]].T, (0, -rows.shape[1] % UNROLL)).contiguous()
            out = batch.new_zeros(len(self.panels[fit]), batch.shape[1], LANES)
            results[fit] = (batch, out)
            previous = batch.new_empty(len(batch), 0) if step is None else self.batches[fit]
            error, size, epsilon = step or (out, 0.0, 0.0)
            panels, x, errors, next_x, sums = map(Tensor.numpy, (self.panels[fit], previous, error, batch, out))
            panels_per_job = max(1, JOB_WEIGHTS // (LANES * len(batch)))
            for part in (slice(first, first + panels_per_job) for first in range(0, len(out), panels_per_job)):
                jobs.append((panels[part], x, errors[part], size, epsilon, next_x, sums[part]))
        queue = iter(jobs)

        def run_jobs() -> None:
            for job in queue:
                update_and_project(*job)

        futures = [self.pool.submit(run_jobs) for _ in range(min(self.worker_count, len(jobs) - 1))]
        run_jobs()
        for future in futures:
            future.result()
        return results

    def release_buffers(self) -> None:
        for fit in range(len(self.panels)):
            weights = self.panels[fit][:, :, :1].transpose(0, 1)
            self.panels[fit] = _allocate(*weights.shape).copy_(weights).transpose(0, 1)
        del self.inputs, self.batches, self.precomputed


def _allocate(*shape: int) -> Tensor:
    # NumPy requests huge pages, which are several times faster to fill than PyTorch's allocations.
    return torch.from_numpy(allocate_aligned(shape, "float32"))


def _join_panels(panels: Tensor) -> Tensor:
    return panels.transpose(-3, -2).flatten(-2)
