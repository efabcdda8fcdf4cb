"""Platt scaling (Platt, 1999) of a binary task's scores, for many sets of labels at once."""

from collections.abc import Sequence

import torch
from torch import Tensor

from neuromtl.tasks import Task, apply_link

NEWTON_STEP_COUNT = 12
#: In logits for one SD of the scores. A positive slope keeps the model's ranking of subjects.
MIN_SLOPE = 0.05
MIN_STD = 1e-4


def fit_platt_scaling(scores: Tensor, targets: Tensor) -> Tensor:
    """Return ``[..., 2]`` slopes and intercepts from ``[..., subject]`` ``scores`` to logits of 0/1 ``targets``."""
    centre = scores.mean(-1, keepdim=True)
    std = scores.std(-1, keepdim=True, correction=0).clamp(min=MIN_STD)
    z = (scores - centre) / std
    case_count = targets.sum(-1, keepdim=True)
    # Platt's softened targets keep the slope finite when the scores separate the classes.
    soft_targets = torch.where(
        targets == 1, (case_count + 1) / (case_count + 2), 1 / (targets.shape[-1] - case_count + 2)
    )
    slope = torch.zeros_like(centre)
    intercept = soft_targets.mean(-1, keepdim=True).logit()
    for _ in range(NEWTON_STEP_COUNT):
        probability = torch.addcmul(intercept, slope, z).sigmoid_()
        error = probability - soft_targets
        weight = probability * (1 - probability)
        weight_sum = weight.sum(-1, keepdim=True)
        weighted_z = weight * z
        mean = weighted_z.sum(-1, keepdim=True) / weight_sum
        curvature = (weighted_z * z).sum(-1, keepdim=True) - weight_sum * mean**2
        error_sum = error.sum(-1, keepdim=True)
        step = ((error * z).sum(-1, keepdim=True) - mean * error_sum) / (curvature + 1e-9)
        step = slope - (slope - step.clamp(-2, 2)).clamp(min=MIN_SLOPE)
        slope = slope - step
        intercept = intercept - (error_sum / weight_sum - mean * step).clamp(-2, 2)
    return torch.cat([slope / std, intercept - slope * centre / std], -1)


def convert_to_predictions(scores: Tensor, calibration: Tensor, tasks: Sequence[Task], task: Tensor) -> Tensor:
    """Return probabilities, or values in the target's unit, for ``scores``: ``[..., prediction]`` model outputs.

    ``calibration`` is the ``[..., task, 2]`` slope and intercept, and ``task`` the ``[prediction]`` task indices.
    """
    return apply_link(scores * calibration[..., task, 0] + calibration[..., task, 1], tasks, task)


def normalize_class_scores(scores: Tensor, calibration: Tensor, tasks: Sequence[Task], task: Tensor) -> Tensor:
    """Return ``[..., prediction]`` model outputs ``scores``, with multiclass ones replaced by calibrated log odds.

    ``calibration`` is the ``[..., task, 2]`` slope and intercept, and ``task`` the ``[prediction]`` task indices.
    """
    is_exclusive = torch.tensor([column.kind.is_multiclass for column in tasks])[task]
    if not is_exclusive.any():
        return scores
    return convert_to_predictions(scores, calibration, tasks, task).logit(1e-15).where(is_exclusive, scores)
