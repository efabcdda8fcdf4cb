"""The state and constants that the reference and Triton proximal steps share."""

from dataclasses import dataclass, fields
from typing import Self

import torch
from torch import Tensor

#: The curvature estimate decays each step, or is set to the margin times an observed curvature that exceeds it.
CURVATURE_DECAY = 0.92
CURVATURE_MARGIN = 1.2
#: A step may raise the objective by this many units in the last place.
ROUNDING_ULPS = 8


@dataclass(frozen=True)
class Iterate:
    """The state of the accelerated method.

    Attributes:
        weights, momentum: ``[task, fit, feature]``; the next step starts from ``weights + momentum``.
        curvature: ``[task, fit]``, an estimate of the largest ``|X d|^2 / |d|^2`` over the updates ``d``.
        momentum_steps: ``[1, fit]``, the number of steps since the momentum was reset.
    """

    weights: Tensor
    momentum: Tensor
    curvature: Tensor
    momentum_steps: Tensor

    @classmethod
    def create(cls, weights: Tensor, curvature: Tensor) -> Self:
        return cls(weights, torch.zeros_like(weights), curvature, torch.zeros_like(curvature[:1]))

    def take(self, fits: Tensor) -> Self:
        return type(self)(*(getattr(self, field.name)[:, fits] for field in fields(self)))
