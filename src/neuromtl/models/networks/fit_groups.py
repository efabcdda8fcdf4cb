"""The steps of any ``nn.Module``: for one fit, or for a stack of fits through ``torch.func``."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.func import functional_call, stack_module_state, vmap

from neuromtl.fits import derive_seed, draw_epoch
from neuromtl.kernels.gpu import CudaGraphStep, detect_synchronization, use_kernels
from neuromtl.models.engine import Engine
from neuromtl.models.networks.batched_training import SubjectLoss, TrainingTargets
from neuromtl.models.networks.controls import TrainingControls
from neuromtl.models.networks.inputs import Inputs, compute_outputs
from neuromtl.models.networks.loss import compute_task_losses
from neuromtl.models.networks.specification import CPU, get_tensors, use_default_dtype, use_seed
from neuromtl.models.networks.task_weighting import TaskWeighting

AUTOCAST_DTYPES: dict[object, torch.dtype] = {"bf16-mixed": torch.bfloat16, "16-mixed": torch.float16}
#: For each run of consecutive fits, its start, its stop and its minibatch size.
StepLayout = tuple[tuple[int, int, int], ...]


@dataclass(frozen=True)
class TrainingContext:
    """What the groups of one batch of fits have in common."""

    controls: TrainingControls
    batch_size: int
    compute_losses: SubjectLoss
    targets: TrainingTargets
    engine: Engine


@dataclass(frozen=True)
class Member:
    """A fit's index in its batch, its seed, its training subjects' indices, and how many of them an epoch uses."""

    index: int
    seed: int
    rows: Tensor
    epoch_size: int


class ModuleFits:
    """A ``FitGroup`` of ``members``, which have equal step counts and are sorted by ``epoch_size``.

    The optimizers are elementwise, so one optimizer over stacked weights updates each fit as its own would.
    """

    weights: list[Tensor]

    def __init__(self, members: Sequence[Member], inputs: Inputs, context: TrainingContext) -> None:
        device = context.engine.device
        self.members = members
        self.inputs = inputs
        self.context = context
        self.fit_indices = torch.tensor([member.index for member in members])
        self.fit_index = self.fit_indices.to(device)[:, None]
        shape = (len(members), context.targets.values.shape[2])
        self.weighting = TaskWeighting(context.controls.task_weighting, shape).to(device, context.engine.dtype)
        self.autocast_dtype = AUTOCAST_DTYPES.get(context.engine.settings.precision)
        self.scaler = torch.amp.GradScaler(device.type, enabled=self.autocast_dtype == torch.float16)
        self.epoch_sizes = torch.tensor([member.epoch_size for member in members], device=device)
        self.epoch_loss = torch.zeros(len(members), dtype=torch.float64, device=device)
        self.batch_size = min(context.batch_size, members[-1].epoch_size)
        self.layouts = [self._get_layout(start) for start in range(0, members[-1].epoch_size, self.batch_size)]
        self.optimizer: torch.optim.Optimizer | None = None
        self.graphs: dict[StepLayout, tuple[CudaGraphStep, list[Tensor]]] | None = None
        self.has_stepped = False
        self.can_capture: bool | None = None

    def apply_networks(self, function: Callable[..., Tensor], fits: slice, *arguments: Tensor) -> Tensor:
        """Return ``function(network, *arguments)`` for each of ``fits``, along the first axis of ``arguments``."""
        raise NotImplementedError

    def set_training_mode(self, is_training: bool) -> None:
        raise NotImplementedError

    def get_network(self, fit: int) -> nn.Module:
        """Return a module with the weights of ``fit``."""
        raise NotImplementedError

    def get_fit_tensors(self, fit: int) -> dict[str, Tensor]:
        raise NotImplementedError

    def copy_weights(self, fit: int) -> dict[str, Tensor]:
        return {name: tensor.detach().clone() for name, tensor in self.get_fit_tensors(fit).items()}

    @torch.no_grad()
    def set_weights(self, fit: int, weights: dict[str, Tensor]) -> None:
        for name, tensor in self.get_fit_tensors(fit).items():
            tensor.copy_(weights[name])

    def _get_layout(self, start: int) -> StepLayout:
        sizes = [min(self.batch_size, member.epoch_size - start) for member in self.members]
        runs = ((size, list(fits)) for size, fits in groupby(range(len(sizes)), sizes.__getitem__))
        return tuple((fits[0], fits[-1] + 1, size) for size, fits in runs)

    def _use_precision(self, dtype: torch.dtype | None) -> AbstractContextManager[Any]:
        # Cached casts of the weights would outlive a step, since Lightning's autocast spans the epoch.
        return torch.autocast(self.context.engine.device.type, dtype, enabled=dtype is not None, cache_enabled=False)

    def _draw_epoch(self, epoch: int) -> list[Tensor]:
        """Return ``[step, fit, row]`` subject indices and window positions, and ``[step, fit]`` mixup fractions."""
        step_count = len(self.layouts)
        rows = torch.zeros(len(self.members), step_count * self.batch_size, dtype=torch.long)
        positions = torch.zeros(rows.shape, dtype=torch.float32)
        fractions = torch.ones(len(self.members), step_count, dtype=self.context.engine.dtype)
        mixup: Any = self.context.controls.mixup
        for fit, member in enumerate(self.members):
            order, draws = draw_epoch(member.seed, epoch, len(member.rows), (), CPU)
            rows[fit, : member.epoch_size] = member.rows[order[: member.epoch_size]]
            positions[fit, : member.epoch_size] = draws[: member.epoch_size]
            if mixup:
                generator = np.random.default_rng([member.seed, epoch])
                fractions[fit] = torch.from_numpy(generator.beta(mixup, mixup, step_count))
        draws_by_step = (rows.unflatten(1, (step_count, -1)), positions.unflatten(1, (step_count, -1)), fractions)
        return [tensor.transpose(0, 1).to(self.context.engine.device) for tensor in draws_by_step]

    def _set_learning_rate(self, epoch: int) -> None:
        controls = self.context.controls
        if self.optimizer is None:
            options: dict[str, Any] = {"fused": True}
            if self.graphs is not None:
                options |= {"capturable": True, "lr": self.epoch_loss.new_ones((), dtype=torch.float32)}
            self.optimizer = controls.create_optimizer(self.weights, self.weighting.parameters(), **options)
        initial_rate: Any = controls.learning_rate
        rate = initial_rate * controls.compute_rate_factor(epoch, self.context.engine.settings.max_epochs)
        for group in self.optimizer.param_groups:
            group["lr"] = rate if self.graphs is None else group["lr"].fill_(rate)

    def train_epoch(self, epoch: int, active_mask: Tensor) -> Tensor:
        """Train every fit, since the best weights of one that has stopped are already stored."""
        engine = self.context.engine
        self._set_learning_rate(epoch)
        self.set_training_mode(True)
        self.epoch_loss.zero_()
        seed = derive_seed(epoch, *(member.seed for member in self.members), 1)
        with use_seed(seed, engine.device), use_default_dtype(engine.dtype), self._use_precision(None):
            for layout, *draws in zip(self.layouts, *self._draw_epoch(epoch), strict=True):
                self._dispatch_step(layout, draws)
        # Otherwise the gradients of all groups would be in memory at once.
        self._clear_gradients()
        return self.epoch_loss / self.epoch_sizes

    def _dispatch_step(self, layout: StepLayout, draws: list[Tensor]) -> None:
        # The first step creates the optimizer's state and other caches, which may synchronise once.
        if self.graphs is None or self.can_capture is False or not self.has_stepped:
            self.has_stepped = True
            return self.run_step(layout, *draws)
        if self.can_capture is None:
            # A failed capture leaves CUDA's generator unusable, so the user's code is checked beforehand.
            self.can_capture = not detect_synchronization(partial(self.run_step, layout, *draws))
            return None
        if layout not in self.graphs:
            buffers = [tensor.clone() for tensor in draws]
            step = CudaGraphStep(partial(self.run_step, layout, *buffers), self.context.engine.device)
            self.graphs[layout] = step, buffers
        step, buffers = self.graphs[layout]
        for buffer, tensor in zip(buffers, draws, strict=True):
            buffer.copy_(tensor)
        return step()

    def _clear_gradients(self) -> None:
        for weight in (*self.weights, *self.weighting.parameters()):
            weight.grad = None

    def run_step(self, layout: StepLayout, rows: Tensor, positions: Tensor, fractions: Tensor) -> None:
        """Take one optimizer step on the minibatches ``rows``. Minibatches are never padded, for batch statistics."""
        assert self.optimizer is not None
        context = self.context
        objective = partial(compute_task_losses, context.compute_losses)
        losses = []
        loss_weights = []
        for start, stop, size in layout:
            fits = slice(start, stop)
            batch_rows = rows[fits, :size]
            weights = context.targets.loss_weights[self.fit_index[fits], batch_rows]
            batch = [
                self.inputs.read(batch_rows, positions[fits, :size], fits),
                context.targets.values[self.fit_index[fits], batch_rows],
                weights,
                *([fractions[fits]] if context.controls.mixup else []),
            ]
            with self._use_precision(self.autocast_dtype):
                losses.append(self.apply_networks(objective, fits, *batch))
            loss_weights.append(weights.mean(1))
            self.epoch_loss[fits].add_(losses[-1].detach().sum(1), alpha=size)
        self._clear_gradients()
        loss = self.weighting(torch.cat(losses), torch.cat(loss_weights), self.weights)
        self.scaler.scale(loss).backward()
        if max_norm := context.engine.settings.gradient_clip_val:
            self.scaler.unscale_(self.optimizer)
            self._clip_gradients(max_norm)
        self.scaler.step(self.optimizer)
        self.scaler.update()

    def _clip_gradients(self, max_norm: float) -> None:
        """Scale each fit's gradient as ``clip_grad_norm_`` does."""
        weights = (*self.weights, *self.weighting.parameters())
        gradients = [weight.grad for weight in weights if weight.grad is not None]
        norms = torch.stack([part.reshape(len(self.members), -1).norm(dim=1) for part in gradients]).norm(dim=0)
        factors = (max_norm / (norms + 1e-6)).clamp(max=1)
        for part in gradients:
            part.mul_(factors.view(-1, *[1] * (part.dim() - 1)) if len(factors) > 1 else factors[0])

    def predict(self, rows: Tensor) -> Tensor:
        self.set_training_mode(False)
        apply = partial(self.apply_networks, lambda network, x: network(x), slice(0, len(self.members)))
        with use_default_dtype(self.context.engine.dtype), self._use_precision(None):
            return compute_outputs(apply, self.inputs, rows, self.context.batch_size)

    def release_buffers(self) -> None:
        self.optimizer = self.graphs = None


class SingleFit(ModuleFits):
    """One fit, whose ``network`` is called directly."""

    def __init__(self, network: nn.Module, member: Member, inputs: Inputs, context: TrainingContext) -> None:
        super().__init__([member], inputs, context)
        self.network = network.to(context.engine.device)
        self.weights = [weight for weight in network.parameters() if weight.requires_grad]

    def apply_networks(self, function: Callable[..., Tensor], fits: slice, *arguments: Tensor) -> Tensor:
        return function(self.network, *(argument[0] for argument in arguments))[None]

    def set_training_mode(self, is_training: bool) -> None:
        self.network.train(is_training)

    def get_network(self, fit: int) -> nn.Module:
        return self.network

    def get_fit_tensors(self, fit: int) -> dict[str, Tensor]:
        return get_tensors(self.network)


class StackedFits(ModuleFits):
    """Fits whose parameters and buffers are stacked, and applied through the code of the first of ``networks``.

    Their dropout masks come from one random stream, so they depend on which fits share the stack.
    """

    def __init__(
        self, networks: list[nn.Module], members: Sequence[Member], inputs: Inputs, context: TrainingContext
    ) -> None:
        super().__init__(members, inputs, context)
        parameters, buffers = stack_module_state([network.to(context.engine.device) for network in networks])
        self.networks = networks
        self.tensors = parameters | buffers
        self.weights = [weight for weight in parameters.values() if weight.requires_grad]
        # Each module becomes a view of the stack, so it holds its fit's weights without a copy.
        for fit, network in enumerate(networks):
            for name, tensor in get_tensors(network).items():
                tensor.data = self.tensors[name].detach()[fit]

    def enable_cuda_graphs(self) -> None:
        # A graph's learning rate is a float32 tensor, so float64 stays eager.
        is_supported = self.inputs.is_on_device and self.context.engine.dtype == torch.float32
        if is_supported and use_kernels(self.weights[0], "module_graph"):
            self.graphs = {}

    def apply_networks(self, function: Callable[..., Tensor], fits: slice, *arguments: Tensor) -> Tensor:
        def apply_network(tensors: dict[str, Tensor], *values: Tensor) -> Tensor:
            return function(lambda x: functional_call(self.networks[0], tensors, (x,)), *values)

        tensors = self.tensors
        if fits.stop - fits.start < len(self.members):
            tensors = {name: tensor[fits] for name, tensor in tensors.items()}
        return vmap(apply_network, randomness="different")(tensors, *arguments)

    def set_training_mode(self, is_training: bool) -> None:
        self.networks[0].train(is_training)

    def get_network(self, fit: int) -> nn.Module:
        return self.networks[fit]

    def get_fit_tensors(self, fit: int) -> dict[str, Tensor]:
        return get_tensors(self.networks[fit])
