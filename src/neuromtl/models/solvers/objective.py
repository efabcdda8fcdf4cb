"""The square-root centralized objective (Zhu, Li and Fan, Eq. 4)."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

Penalty = Literal["squared", "paper"]

#: The outer root is quadratic below this fraction of a task's ``|y - mean(y)|``.
RESIDUAL_FLOOR = 0.01


@dataclass(frozen=True)
class ObjectiveForm:
    """Selects the objective ``sum_t L(|y_t - X_t w_t - b_t|^2 + coupling * P(w_t - mean(w))) + gamma * R(w)``.

    If ``root``, ``L(s)`` is the smoothed ``sqrt(s)``, and otherwise ``s / 2``. By ``penalty``, ``P`` is the squared
    Euclidean norm (``squared``), the smoothed norm (``paper``), or zero (None). If ``grouped``, ``R`` is the L2,1 norm,
    which groups a feature's weights over the tasks ``t``, and otherwise the L1 norm.
    """

    root: bool
    penalty: Penalty | None = None
    grouped: bool = False


def compute_smoothed_root(square: Tensor, floor: Tensor) -> tuple[Tensor, Tensor]:
    """Return ``sqrt(square)``, made linear in ``square`` below ``floor ** 2``, and its derivative in ``square``.

    The derivative is the paper's alpha for a task's loss (Eq. 5b), and beta for a distance to the mean weights (6b).
    """
    root = torch.maximum(square, floor.square()).sqrt()
    return (square / root + root) / 2, 0.5 / root


def centralized_objective(
    weights: Tensor,
    x: Tensor,
    targets: Tensor,
    gamma: Tensor | float,
    coupling: Tensor | float,
    penalty: Penalty = "squared",
    *,
    train: Tensor | None = None,
    intercept: Tensor | None = None,
) -> Tensor:
    """Return each fit's ``sum_t sqrt(|y_t - X_t w_t - b_t|^2 + coupling * P(w_t - m)) + gamma * sum_t |w_t|_1``.

    ``t`` is a task, and ``m`` the mean of the ``w_t``. ``P`` is the squared Euclidean norm, or with ``penalty="paper"``
    the norm. The result is differentiable in every tensor argument, so ``x`` can be the output of a network. Gradients
    stay finite: the root is quadratic below 1% of a task's ``|y - mean(y)|``. Another ``penalty`` raises ValueError.

    Args:
        weights: ``[fit, task, feature]``, or ``[task, feature]`` for one fit.
        x: ``[subject, feature]``, or ``[fit, subject, feature]``.
        targets: ``[subject, task]``, NaN where a subject is not in a task.
        gamma: the strength of the L1 penalty, a number or ``[fit]``.
        coupling: the strength of the centralization term, a number or ``[fit]``.
        train: a ``[fit, subject]`` training mask; by default all subjects.
        intercept: ``[fit, task]``; by default the optimal one.
    """
    if penalty not in ("squared", "paper"):
        raise ValueError(
            f"centralized_objective(penalty={penalty!r}) is invalid: penalty must be 'squared' or 'paper'."
        )
    train_mask = ~targets.isnan() if train is None else ~targets.isnan() & train[..., None]
    row_count = train_mask.sum(-2, keepdim=True).clamp(min=1)

    def centre(values: Tensor) -> Tensor:
        values = values.where(train_mask, 0.0)
        return (values - values.sum(-2, keepdim=True) / row_count).where(train_mask, 0.0)

    residual = targets.nan_to_num() - x @ weights.mT
    residual = centre(residual) if intercept is None else (residual - intercept[..., None, :]).where(train_mask, 0.0)
    deviation = weights - weights.mean(-2, keepdim=True)
    distance = deviation.square().sum(-1) if penalty == "squared" else deviation.norm(dim=-1)
    gamma, coupling = (torch.as_tensor(value, dtype=x.dtype, device=x.device) for value in (gamma, coupling))
    floor = (RESIDUAL_FLOOR * centre(targets).norm(dim=-2)).clamp(min=torch.finfo(x.dtype).tiny ** 0.25)
    roots, _ = compute_smoothed_root(residual.square().sum(-2) + coupling[..., None] * distance, floor)
    return roots.sum(-1) + gamma * weights.abs().sum((-2, -1))
