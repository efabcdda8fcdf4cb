"""Adam with a separate step count and learning rate for each fit, in which any fit can skip a step."""

from dataclasses import dataclass

import torch
from torch import Tensor

BETA1, BETA2, EPSILON = 0.9, 0.999, 1e-8


@dataclass(frozen=True)
class AdamStep:
    """One Adam step's ``[fit]`` parameters. The step ``count`` includes this one. Only ``active`` fits are updated."""

    active: Tensor
    count: Tensor
    learning_rate: Tensor

    def apply(self, weight: Tensor, gradient: Tensor, mean: Tensor, square: Tensor) -> None:
        """Update the ``[fit, ...]`` ``weight`` and its two moments in place. The finite ``gradient`` is overwritten."""

        def broadcast(values: Tensor) -> Tensor:
            return values.to(weight.dtype).view(-1, *[1] * (weight.dim() - 1))

        active = self.active.double()
        size, epsilon = self.compute_step_sizes()
        mean.lerp_(gradient, broadcast(active * (1 - BETA1)))
        square.lerp_(gradient.square_(), broadcast(active * (1 - BETA2)))
        denominator = torch.sqrt(square, out=gradient).add_(broadcast(epsilon))
        weight.addcmul_(torch.div(mean, denominator, out=denominator), broadcast(-size * active))

    def compute_step_sizes(self) -> tuple[Tensor, Tensor]:
        """Return the ``[fit]`` step sizes and ``[fit]`` epsilons, into which Adam's bias corrections are folded."""
        count = self.count.double().clamp(min=1)
        root = (1 - BETA2**count).sqrt()
        return self.learning_rate * root / (1 - BETA1**count), EPSILON * root

    def list_active_fits(self) -> list[tuple[int, Tensor, float]]:
        """Return an (index, step count, learning rate) tuple for each fit in the mask ``active``."""
        counts = self.count.float()
        rates = self.learning_rate.tolist()
        return [(fit, counts[fit], rates[fit]) for fit in self.active.nonzero()[:, 0].tolist()]


def run_fused_adam(weight: Tensor, gradient: Tensor, mean: Tensor, square: Tensor, count: Tensor, rate: float) -> None:
    """Apply Adam step number ``count`` in place to contiguous ``weight`` and its moments ``mean`` and ``square``."""
    # This is the kernel behind torch.optim.Adam(fused=True), whose Python wrapper takes longer than a tile.
    torch._fused_adam_(
        [weight], [gradient], [mean], [square], [], [count],
        lr=rate, beta1=BETA1, beta2=BETA2, weight_decay=0.0, eps=EPSILON, amsgrad=False, maximize=False,
    )  # fmt: skip
