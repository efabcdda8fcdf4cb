"""The steps of many MMoE fits at once, each with its own minibatches, dropout masks and learning rate."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from neuromtl.fits import Fits, draw_epoch, get_padded_indices
from neuromtl.kernels.gpu import wrap_in_cuda_graph
from neuromtl.models.engine import Engine
from neuromtl.models.networks.batched_training import TrainingTargets
from neuromtl.models.networks.fused.network import EVALUATION_ROWS, Networks, PerFitAdam
from neuromtl.models.networks.loss import ElementwiseLoss
from neuromtl.tasks import Task


class FusedFits:
    """The ``FitGroup`` of all ``fits``. Each epoch overwrites its tensors, so a step can replay as a CUDA graph."""

    def __init__(
        self,
        networks: Networks,
        fits: Fits,
        tasks: Sequence[Task],
        targets: TrainingTargets,
        batch_size: int,
        engine: Engine,
    ) -> None:
        device = engine.device
        self.networks = networks
        self.fits = fits
        self.targets = targets
        self.fit_indices = torch.arange(len(fits))
        self.copy_weights = networks.copy_weights
        self.set_weights = networks.set_weights
        self.loss = ElementwiseLoss(tasks, device)
        self.fit_index = self.fit_indices.to(device)[:, None]
        self.train_rows, train_mask = get_padded_indices(fits.splits.train[fits.split].to(device))
        self.sizes: list[int] = train_mask.sum(1).tolist()
        self.rows = self.train_rows[:, :1].repeat(1, -(-max(self.sizes) // batch_size) * batch_size)
        self.valid_mask = torch.arange(self.rows.shape[1], device=device) < train_mask.sum(1, keepdim=True)
        self.keep_mask = self.valid_mask.new_zeros(*self.rows.shape, len(tasks), networks.architecture.tower_sizes[0])
        self.batch_indices = torch.arange(batch_size, device=device)
        self.dropout_scale = (1 / (1 - fits.settings["dropout"])).to(networks.head)[:, None, None, None]
        self.active_mask = torch.ones(len(fits), dtype=torch.bool, device=device)
        self.epoch_loss = torch.zeros(len(fits), dtype=torch.float64, device=device)
        self.adam = PerFitAdam(
            networks,
            fits.settings["learning_rate"].to(device),
            engine.settings.gradient_clip_val,
            scales_loss=engine.settings.precision == "16-mixed",
        )
        # A CUDA graph captures into a private memory pool, and cannot reuse memory that PyTorch has cached.
        torch.cuda.empty_cache()
        self.run_step: Callable[[], None] = wrap_in_cuda_graph(self._step, networks.head, "network_graph")

    def train_epoch(self, epoch: int, active_mask: Tensor) -> Tensor:
        dropouts = self.fits.settings["dropout"].tolist()
        for fit, (seed, size) in enumerate(zip(self.fits.seed.tolist(), self.sizes, strict=True)):
            order, draws = draw_epoch(seed, epoch, size, self.keep_mask.shape[2:], self.rows.device)
            self.rows[fit, :size] = self.train_rows[fit, order]
            self.keep_mask[fit, :size] = draws >= dropouts[fit]
        self.active_mask.copy_(active_mask)
        self.epoch_loss.zero_()
        if self.networks.layer is not None:
            self.networks.layer.start_epoch(self.rows[:, self.batch_indices])
        for _ in range(self.rows.shape[1] // len(self.batch_indices)):
            self.run_step()
        return self.epoch_loss / self.valid_mask.sum(1)

    def _step(self) -> None:
        epoch = (self.rows, self.valid_mask, self.keep_mask)
        rows, valid_mask, keep_mask = (tensor.index_select(1, self.batch_indices) for tensor in epoch)
        expected = self.targets.values[self.fit_index, rows]
        losses = self.loss(self.networks(rows, keep_mask * self.dropout_scale).to(expected.dtype), expected)
        total = (losses * self.targets.loss_weights[self.fit_index, rows] * valid_mask[..., None]).sum((1, 2))
        count = valid_mask.sum(1)
        self.networks.head.grad = None
        # Fits share no weights, so the gradient of the sum is each fit's gradient.
        (total / count.clamp(min=1) * self.adam.loss_scale).sum().backward()
        self.batch_indices.add_(len(self.batch_indices)).remainder_(self.rows.shape[1])
        self.adam.step(self.active_mask & (count > 0), self.rows.index_select(1, self.batch_indices))
        self.epoch_loss += total.detach()

    def predict(self, rows: Tensor) -> Tensor:
        return torch.cat([self.networks(part) for part in rows.split(EVALUATION_ROWS, 1)], 1)

    def release_buffers(self) -> None:
        if self.networks.layer is not None:
            self.networks.layer.release_buffers()
        del self.run_step, self.keep_mask, self.adam.moments
