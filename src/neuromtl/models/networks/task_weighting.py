"""The combination of the tasks' losses into the one value that an optimizer minimises."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn


class TaskWeighting(nn.Module):
    """Sums ``[..., task]`` losses by ``method``, a value of ``model.task_weighting``. ``shape`` is their shape.

    ``uncertainty`` learns each task's log variance s, and minimises exp(-s) loss + s (Kendall, Gal and Cipolla, 2018).
    ``upgrad`` gives a gradient that conflicts with no task's (Quinton and Rey, 2024), and takes no leading axis.
    """

    def __init__(self, method: str, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.method = method
        if method == "uncertainty":
            self.log_variances = nn.Parameter(torch.zeros(shape))

    def forward(self, losses: Tensor, loss_weights: Tensor, weights: Sequence[Tensor]) -> Tensor:
        """Return the scalar objective.

        Args:
            losses: ``[..., task]``, each a minibatch's weighted sum over subjects, divided by their number.
            loss_weights: ``[..., task]``, the subjects' weights averaged likewise, so 0 for a task without targets.
            weights: the network's trainable parameters.
        """
        if self.method == "uncertainty":
            return ((-self.log_variances).exp() * losses + self.log_variances * loss_weights).sum()
        if self.method == "upgrad" and losses.numel() > 1:
            from neuromtl.models.networks.upgrad import compute_upgrad_factors

            return (compute_upgrad_factors(losses.flatten(), weights) * losses).sum()
        return losses.sum()
