"""Means and standard deviations for standardisation, from training subjects only."""

import torch
from torch import Tensor

#: A standard deviation below this fraction of the absolute mean is treated as rounding error.
CONSTANT_TOLERANCE = 1e-6


def replace_constant_std(std: Tensor, mean: Tensor) -> Tensor:
    """Return ``std``, with 1 wherever it is so small relative to ``mean`` that it is only rounding error."""
    return std.where(std > CONSTANT_TOLERANCE * mean.abs(), 1.0)


def compute_column_scales(x: Tensor) -> tuple[Tensor, Tensor]:
    mean = x.mean(0)
    return mean, replace_constant_std((x - mean).square_().mean(0).sqrt(), mean)


def compute_target_scales(targets: Tensor, train_mask: Tensor) -> tuple[Tensor, Tensor]:
    """Return ``[fit, task]`` training means and SDs (1 if constant) of ``[fit, subject, task]`` ``targets``."""
    train_targets = targets.where(train_mask[..., None], torch.nan)
    mean = train_targets.nanmean(1)
    return mean, replace_constant_std((train_targets - mean[:, None]).square().nanmean(1).sqrt(), mean)
