"""Transfer between targets by stacking: a Bayesian regression of a task's held-out residuals on sources' scores.

A source is another target's ridge regression, or a task of an earlier run. Both score a subject from the scan alone.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

#: A source's held-out correlation with its own target must lie this many standard errors above zero to have weight.
MIN_Z_SCORE = 3.0


@dataclass(frozen=True)
class Transfer:
    """The term ``source_scores @ weights.mT + intercept`` that one training set adds to its tasks' scores.

    Attributes:
        weights, intercept: ``[permutation, task, source]`` and ``[permutation, task]``, in the targets' units.
        held_out: ``[permutation, subject, task]``, the term for each training subject, fitted without that subject.
        contributions: ``[task, source]`` for the true targets: the signed SD of each source's part, in target SDs.
    """

    weights: Tensor
    intercept: Tensor
    held_out: Tensor
    contributions: Tensor


def estimate_source_scale(scores: Tensor, targets: Tensor, groups: Tensor) -> Tensor:
    """Return the ``[permutation]`` factor that puts a source's scores in SDs of its target, or 0 without clear skill.

    Args:
        scores: ``[permutation, subject]`` held-out scores.
        targets: ``[permutation, subject, member]`` for the source's coupled tasks, NaN outside the training set.
        groups: ``[subject]`` family indices.
    """
    observed_mask = ~targets[0].isnan()
    scores = scores[..., None].where(observed_mask, torch.nan)
    scores, targets = ((part - part.nanmean(1, keepdim=True)).nan_to_num().flatten(1) for part in (scores, targets))
    correlation = torch.cosine_similarity(scores, targets, dim=1, eps=1e-150).clamp(min=0)
    squared_z = correlation.square() * len(groups[observed_mask.any(1)].unique())
    std = targets.norm(dim=1) / observed_mask.sum().double().sqrt()
    return ((1 - MIN_Z_SCORE**2 / squared_z).sqrt() / std).where(squared_z > MIN_Z_SCORE**2, 0.0)


def fit_transfer(
    source_scores: Tensor,
    source_scale: Tensor,
    prior_variances: Tensor,
    source_mask: Tensor,
    targets: Tensor,
    outputs: Tensor,
    groups: Tensor,
) -> Transfer:
    """Return the posterior mean of each task's weights, averaged over the priors by their marginal likelihood.

    Args:
        source_scores: ``[permutation, subject, source]`` held-out scores.
        source_scale: ``[permutation, source]`` factors that standardise them. A source with 0 is not used.
        prior_variances: ``[prior, source]`` variances of the standardised weights, whose prior mean is 0.
        source_mask: ``[task, source]``, the sources that each task may use.
        targets, outputs: ``[permutation, subject, task]`` targets, and each task's own held-out outputs, which are
            NaN outside the training set.
        groups: ``[subject]`` family indices.
    """
    weights = targets.new_zeros(len(targets), *source_mask.shape)
    intercept = weights[..., 0].clone()
    held_out = torch.zeros_like(outputs)
    contributions = weights[0].clone()
    # Most permutations have no source with skill, and their terms are zero.
    active_mask = source_scale.ne(0).any(1)
    active_mask[0] = True
    active = active_mask.nonzero()
    source_scores, source_scale, targets, outputs = (
        part if active_mask.all() else part[active_mask] for part in (source_scores, source_scale, targets, outputs)
    )
    for task, sources in enumerate(source_mask & source_scale.ne(0).any(0)):
        rows = (~outputs[0, :, task].isnan()).nonzero()[:, 0]
        if not sources.any() or len(rows) < 3:
            continue
        raw = source_scores[:, rows[:, None], sources.nonzero()[:, 0]]
        means = raw.mean(1, keepdim=True)
        x = (raw - means) * source_scale[:, None, sources]
        y = targets[:, rows, task]
        std = y.std(1, correction=0, keepdim=True).clamp(min=1e-150)
        residuals = (y - outputs[:, rows, task]) / std
        residuals = residuals - residuals.mean(1, keepdim=True)
        # A family, or a person's visits, count as one observation.
        noise = residuals.square().mean(1).clamp(min=1e-12) * len(rows) / len(groups[rows].unique())
        smoother = _compute_smoother(x, residuals, noise, prior_variances[:, sources])
        slopes = (smoother @ residuals[..., None])[..., 0]
        fitted = (x @ slopes[..., None])[..., 0]
        leverage = (x * smoother.mT).sum(-1)
        held_out[active, rows, task] = std * (fitted - leverage * residuals) / (1 - leverage)
        task_weights = std * slopes * source_scale[:, sources]
        weights[active, task, sources.nonzero()[:, 0]] = task_weights
        intercept[active, task] = -(task_weights * means[:, 0]).sum(1, keepdim=True)
        contributions[task, sources] = slopes[0] * x[0].std(0, correction=0)
    return Transfer(weights, intercept, held_out, contributions)


def _compute_smoother(x: Tensor, y: Tensor, noise: Tensor, prior_variances: Tensor) -> Tensor:
    """Return the ``[permutation, source, row]`` matrices that map ``y`` to its posterior mean slopes on ``x``."""
    weighted = x.mT / noise[:, None, None]
    prior_std = prior_variances.sqrt()[:, None, :, None]
    factor = torch.linalg.cholesky(torch.eye(x.shape[2]) + prior_std * (weighted @ x) * prior_std.mT)
    covariance = prior_std * torch.cholesky_inverse(factor) * prior_std.mT
    products = weighted @ y[..., None]
    log_evidence = (products.mT @ covariance @ products)[..., 0, 0] / 2 - factor.diagonal(0, -2, -1).log().sum(-1)
    return (log_evidence.softmax(0)[..., None, None] * covariance).sum(0) @ weighted
