"""The networks of a batch of fits as one ``nn.Module``, and their optimiser."""

import math

import torch
from torch import Tensor, nn

from neuromtl.kernels.gpu import use_kernels
from neuromtl.models.networks.architectures.mmoe import Architecture, Weights
from neuromtl.models.networks.fused.adam import AdamStep, run_fused_adam
from neuromtl.models.networks.fused.input_layer import InputLayer

EVALUATION_ROWS = 128
# The defaults of torch.amp.GradScaler.
INITIAL_LOSS_SCALE = 2.0**16
LOSS_SCALE_GROWTH_INTERVAL = 2000


class Networks(nn.Module):
    """Many fits' networks: the first ``layer``, and all later weights flattened into ``head`` ``[fit, weight]``."""

    def __init__(self, architecture: Architecture, heads: list[Weights], layer: InputLayer | None) -> None:
        super().__init__()
        self.architecture = architecture
        self.layer = layer
        self.shapes = {name: weight.shape for name, weight in heads[0].items()}
        self.head = nn.Parameter(torch.stack([torch.cat([w.flatten() for w in head.values()]) for head in heads]))

    def get_head_weights(self) -> Weights:
        parts = self.head.split([math.prod(shape) for shape in self.shapes.values()], 1)
        return {name: part.unflatten(1, shape) for (name, shape), part in zip(self.shapes.items(), parts, strict=True)}

    def project(self, rows: Tensor) -> Tensor:
        assert self.layer is not None
        self.projected = self.layer.project(rows).requires_grad_(torch.is_grad_enabled())
        return self.projected

    def forward(self, rows: Tensor, dropout: Tensor | None = None) -> Tensor:
        """Return the ``[fit, row, task]`` outputs for the ``[fit, row]`` subject indices ``rows``."""
        return self.architecture.apply_head(self.project(rows), self.get_head_weights(), dropout)

    def copy_weights(self, fit: int) -> Weights:
        weights = {name: weight[fit] for name, weight in self.get_head_weights().items()}
        if self.layer is not None:
            weights["input"] = self.layer.get_weight(fit)
        return {name: weight.detach().clone(memory_format=torch.contiguous_format) for name, weight in weights.items()}

    @torch.no_grad()
    def set_weights(self, fit: int, weights: Weights) -> None:
        self.head[fit] = torch.cat([weights[name].flatten() for name in self.shapes])
        if self.layer is not None:
            self.layer.set_weight(fit, weights["input"])


class PerFitAdam:
    """Adam with a separate loss scale, gradient clipping, step count and moments for each fit.

    A fit whose gradient is not finite skips the step and, with ``scales_loss`` (for float16), halves its loss scale.
    """

    def __init__(self, networks: Networks, learning_rate: Tensor, max_norm: float | None, scales_loss: bool) -> None:
        head = networks.head.detach()
        self.networks = networks
        self.learning_rate = learning_rate
        self.max_norm = max_norm
        self.scales_loss = scales_loss
        self.moments = torch.zeros_like(head), torch.zeros_like(head)
        self.count = torch.zeros(len(head), dtype=torch.long, device=head.device)
        self.loss_scale = head.new_full((len(head),), INITIAL_LOSS_SCALE if scales_loss else 1.0)
        self.finite_step_count = torch.zeros_like(self.count)
        self.failed_mask = torch.zeros_like(self.count, dtype=torch.bool)

    @torch.no_grad()
    def step(self, active: Tensor, next_rows: Tensor) -> None:
        """Take an Adam step for the ``[fit]`` mask ``active``. ``next_rows`` indexes the next minibatch's subjects."""
        head = self.networks.head
        layer = self.networks.layer
        assert head.grad is not None
        gradients = [head.grad]
        if layer is not None:
            assert self.networks.projected.grad is not None
            gradients.append(self.networks.projected.grad.to(head.dtype).contiguous())
        flat = [gradient.view(len(head), -1) for gradient in gradients]
        is_finite = torch.stack([gradient.sum(1) for gradient in flat]).isfinite().all(0)
        if self.scales_loss or self.max_norm is not None:
            factor = self._compute_gradient_factor(gradients)
            for gradient in flat:
                gradient *= factor[:, None]
        # On a GPU, testing ``is_finite`` would force a synchronisation.
        if head.is_cuda or not is_finite.all():
            for gradient in flat:
                gradient.masked_fill_(~is_finite[:, None], 0.0)
        step = AdamStep(active & is_finite, self.count, self.learning_rate)
        self.count += step.active
        if head.dtype == torch.float32 and use_kernels(head, "adam"):
            from neuromtl.models.networks.fused import kernels

            kernels.update_head(head.grad, (head, *self.moments), step)
        elif head.is_cpu:
            for fit, count, rate in step.list_active_fits():
                run_fused_adam(head[fit], head.grad[fit], self.moments[0][fit], self.moments[1][fit], count, rate)
        else:
            step.apply(head, head.grad, *self.moments)
        if layer is not None:
            layer.update(gradients[1], step, next_rows)
        self._update_loss_scale(active, is_finite)

    def _compute_gradient_factor(self, gradients: list[Tensor]) -> Tensor:
        """Return the ``[fit]`` factor that removes the loss scale and clips the gradient like ``clip_grad_norm_``."""
        factor = 1 / self.loss_scale
        if self.max_norm is None:
            return factor
        squared_norm = gradients[0].square().sum(1)
        if self.networks.layer is not None:
            with torch.autocast(factor.device.type, enabled=False):
                # |x.T e|^2 = <x x.T, e e.T>, without forming the gradient.
                products = self.networks.layer.compute_batch_gram() * (gradients[1] @ gradients[1].mT)
                squared_norm += products.sum((1, 2))
        return factor * (self.max_norm / (squared_norm.sqrt() * factor + 1e-6)).clamp(max=1).nan_to_num(0.0)

    def _update_loss_scale(self, active: Tensor, is_finite: Tensor) -> None:
        overflowed = active & ~is_finite
        # Overflow is expected while the loss scale adapts. At a scale of 1 it means that the fit has diverged.
        self.failed_mask |= overflowed & (self.loss_scale <= 1)
        if self.scales_loss:
            self.finite_step_count.add_(active).masked_fill_(overflowed, 0)
            should_grow = self.finite_step_count >= LOSS_SCALE_GROWTH_INTERVAL
            self.loss_scale.mul_((1.0 + should_grow).masked_fill_(overflowed, 0.5)).clamp_(min=1)
            self.finite_step_count.masked_fill_(should_grow, 0)
