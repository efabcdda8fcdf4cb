"""The loss of a network, for one fit or a batch of fits."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from neuromtl.errors import InputError
from neuromtl.models.scaling import compute_target_scales
from neuromtl.tasks import Task, group_by_kind


class ElementwiseLoss:
    """The unreduced loss of ``[..., task]`` outputs, using the loss function of each task's kind."""

    def __init__(self, tasks: Sequence[Task], device: torch.device) -> None:
        # Created once, because a CUDA graph cannot copy indices from the host.
        self.kinds = [(kind, torch.tensor(indices, device=device)) for kind, indices in group_by_kind(tasks)]

    def __call__(self, outputs: Tensor, targets: Tensor) -> Tensor:
        if len(self.kinds) == 1:
            return self.kinds[0][0].compute_loss(outputs, targets)
        losses = torch.zeros_like(outputs)
        for kind, indices in self.kinds:
            kind_losses = kind.compute_loss(outputs.index_select(-1, indices), targets.index_select(-1, indices))
            losses = losses.index_copy(-1, indices, kind_losses)
        return losses


def compute_output_scales(tasks: Sequence[Task], targets: Tensor, train_mask: Tensor) -> tuple[Tensor, Tensor]:
    """Return the ``[fit, task]`` means and SDs that standardise ``targets``: 0 and 1 for a classification task."""
    is_classification = torch.tensor([task.kind.is_classification for task in tasks], device=targets.device)
    mean, scale = compute_target_scales(targets, train_mask)
    return mean.masked_fill(is_classification, 0.0), scale.masked_fill(is_classification, 1.0)


def compute_task_losses(
    compute_losses: Callable[[Tensor, Tensor, Tensor], Tensor],
    network: Callable[[Tensor], Tensor],
    x: Tensor,
    targets: Tensor,
    loss_weights: Tensor,
    fraction: Tensor | None = None,
) -> Tensor:
    """Return each task's weighted loss on one minibatch, divided by its number of subjects.

    Args:
        compute_losses: maps ``[subject, task]`` outputs, targets and the mask of observed targets to such losses.
        loss_weights: ``[subject, task]``, zero where a target is missing.
        fraction: for mixup (Zhang et al., 2018), each subject's part in a blend with the previous one in the shuffled
            minibatch. Blending the two losses instead of the targets allows either target to be missing.
    """

    def average_losses(outputs: Tensor, values: Tensor, weights: Tensor) -> Tensor:
        losses = compute_losses(outputs.to(values.dtype), values, weights > 0)
        if losses.shape != values.shape:
            raise InputError(
                f"compute_subject_losses returned shape {list(losses.shape)}; expected {list(values.shape)}, which is "
                "[subject, task]. Do not reduce the losses."
            )
        return (losses * weights).mean(0)

    if fraction is None:
        return average_losses(network(x), targets, loss_weights)
    outputs = network(fraction * x + (1 - fraction) * x.roll(1, 0))
    partner_losses = average_losses(outputs, targets.roll(1, 0), loss_weights.roll(1, 0))
    return fraction * average_losses(outputs, targets, loss_weights) + (1 - fraction) * partner_losses


def has_batch_norm(network: nn.Module) -> bool:
    """Return whether ``network`` uses batch statistics, so that a minibatch of one subject must be skipped."""
    return any(isinstance(part, nn.modules.batchnorm._BatchNorm) for part in network.modules())
