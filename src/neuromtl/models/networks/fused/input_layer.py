"""The input layer, which accounts for nearly all of a network's weights and run time.

Its weight gradient is ``x.T @ error``, for the minibatch ``x`` and the loss gradient ``error`` at the layer's output.
The layer computes it outside autograd, so that Adam can consume it without the whole gradient being stored.
"""

from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext

import torch
import torch.nn.functional as F
from torch import Tensor

from neuromtl.kernels.algebra import multiply_matrices
from neuromtl.models.networks.fused.adam import AdamStep, run_fused_adam

ALIGNMENT = 64
TILE_WEIGHTS = 1 << 21
#: The fused kernels hold a minibatch in one tile, which must fit in GPU shared memory or in the L1 cache.
MAX_FUSED_ROWS = 64
#: Below this weight count, ``PanelInputLayer`` is not faster by a useful margin.
MIN_PANEL_WEIGHTS = 1 << 22


class InputLayer:
    """The first linear layer of all fits, as one tensor for fast GPU operations. Its zero padding has no gradient."""

    def __init__(self, fits: Iterable[tuple[Tensor, Tensor]], feature_counts: list[int]) -> None:
        """``fits`` yields each fit's ``[subject, feature]`` inputs and ``[feature, output]`` initial weights."""
        self.feature_counts = feature_counts
        for fit, (x, weight) in enumerate(fits):
            if fit == 0:
                self.output_count = weight.shape[1]
                self.x = x.new_zeros(len(feature_counts), len(x), _round_up(max(feature_counts)))
                self.weights = x.new_zeros(len(feature_counts), self.x.shape[2], _round_up(self.output_count))
            self.x[fit, :, : feature_counts[fit]] = x
            self.set_weight(fit, weight)
        self.moments = torch.zeros_like(self.weights), torch.zeros_like(self.weights)
        self.fit_index = torch.arange(len(feature_counts), device=self.x.device)[:, None]

    def get_weight(self, fit: int) -> Tensor:
        return self.weights[fit, : self.feature_counts[fit], : self.output_count]

    def set_weight(self, fit: int, weight: Tensor) -> None:
        self.get_weight(fit).copy_(weight)

    def manage_threads(self) -> AbstractContextManager[None]:
        """Return a context manager to enter for the duration of training."""
        return nullcontext()

    def start_epoch(self, rows: Tensor) -> None:
        """Prepare for an epoch whose first minibatch is the ``[fit, row]`` subject indices ``rows``."""

    def project(self, rows: Tensor) -> Tensor:
        """Return the ``[fit, row, output]`` layer outputs for the subject indices ``rows``, and keep their inputs."""
        self.batch = self.x[self.fit_index, rows]
        return (self.batch @ self.weights)[..., : self.output_count]

    def compute_batch_gram(self) -> Tensor:
        batch = self.batch.to(self.weights.dtype)
        return batch @ batch.mT

    def update(self, error: Tensor, step: AdamStep, next_rows: Tensor) -> None:
        """Take Adam ``step`` for the ``[fit, row, output]`` gradient ``error``. ``next_rows`` is the next minibatch."""
        batch = self.batch.where(step.active[:, None, None], 0.0)
        with _disable_float16(error.device):
            gradient = (batch.mT @ self._pad_outputs(error)).to(self.weights.dtype)
        step.apply(self.weights, gradient, *self.moments)

    def _pad_outputs(self, error: Tensor) -> Tensor:
        return F.pad(error, (0, self.weights.shape[2] - self.output_count))

    def release_buffers(self) -> None:
        del self.moments, self.x, self.batch


class FusedInputLayer(InputLayer):
    """The first linear layer on a GPU. One Triton kernel updates the weights and computes the next batch's outputs."""

    def start_epoch(self, rows: Tensor) -> None:
        with _disable_float16(rows.device):
            projected = super().project(rows)
        if not hasattr(self, "precomputed"):
            self.precomputed = torch.empty_like(self.batch, dtype=projected.dtype), projected.contiguous()
        self._store_precomputed(self.batch, projected)

    def _store_precomputed(self, batch: Tensor, projected: Tensor) -> None:
        # Copy in place, because a CUDA graph reads fixed addresses.
        self.precomputed[0].copy_(batch)
        self.precomputed[1].copy_(projected)

    def project(self, rows: Tensor) -> Tensor:
        if not torch.is_grad_enabled():
            return super().project(rows)
        self.batch = self.precomputed[0]
        return self.precomputed[1].detach()

    def update(self, error: Tensor, step: AdamStep, next_rows: Tensor) -> None:
        from neuromtl.models.networks.fused import kernels

        batch = self.x[self.fit_index, next_rows].to(self.batch)
        error = self._pad_outputs(error.to(self.batch))
        projected = kernels.update_and_project(self.batch, batch, error, (self.weights, *self.moments), step)
        self._store_precomputed(batch, projected[..., : self.output_count])


class TiledInputLayer(InputLayer):
    """The first linear layer on a CPU. It updates each fit in slices of features whose gradient stays in the cache."""

    def __init__(self, fits: Iterable[tuple[Tensor, Tensor]], feature_counts: list[int]) -> None:
        self.inputs, self.fit_weights = (list(part) for part in zip(*fits, strict=True))
        self.tile_rows = max(1, TILE_WEIGHTS // self.fit_weights[0].shape[1])
        self.tiles = [
            [(tile, torch.zeros_like(tile), torch.zeros_like(tile)) for tile in weight.split(self.tile_rows)]
            for weight in self.fit_weights
        ]

    def get_weight(self, fit: int) -> Tensor:
        return self.fit_weights[fit]

    def project(self, rows: Tensor) -> Tensor:
        self.batches = [x[indices] for x, indices in zip(self.inputs, rows, strict=True)]
        with _disable_float16(rows.device):
            return torch.stack(
                [multiply_matrices(x, weight) for x, weight in zip(self.batches, self.fit_weights, strict=True)]
            )

    def compute_batch_gram(self) -> Tensor:
        return torch.stack([x @ x.T for x in self.batches])

    def update(self, error: Tensor, step: AdamStep, next_rows: Tensor) -> None:
        with _disable_float16(error.device):
            for fit, count, rate in step.list_active_fits():
                parts = self.batches[fit].T.split(self.tile_rows)
                for x, (weight, mean, square) in zip(parts, self.tiles[fit], strict=True):
                    run_fused_adam(weight, multiply_matrices(x, error[fit]).to(weight.dtype), mean, square, count, rate)

    def release_buffers(self) -> None:
        del self.tiles, self.inputs, self.batches


def _round_up(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def _disable_float16(device: torch.device) -> torch.autocast:
    """Return a context without float16 autocast, in which gradients underflow and CPUs are slow. bfloat16 stays on."""
    is_bfloat16 = torch.is_autocast_enabled(device.type) and torch.get_autocast_dtype(device.type) == torch.bfloat16
    return torch.autocast(device.type, torch.bfloat16, enabled=is_bfloat16)
