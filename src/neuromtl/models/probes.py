"""Estimation of a fit's mean output for new subjects from probes: training subjects with shuffled features.

A flexible model reproduces its training targets, so its mean training output is the mean training target, regardless
of its output for new subjects. That mean is lower when a high target is held out, so subtracting it leaks test labels.
"""

from collections import defaultdict
from collections.abc import Callable

import torch
from torch import Tensor

from neuromtl.fits import Split
from neuromtl.models.base import FeatureMatrix, Model, Problem, Trained

#: The roles of the splits whose outputs become decision scores.
PROBED_ROLES = ("score", "curve", "stacking")


def shuffle_columns(x: Tensor, seed: int) -> Tensor:
    """Return ``x`` with each column permuted differently, which keeps its values but not the columns' correlations."""
    generator = torch.Generator().manual_seed(seed)
    offsets = torch.randint(len(x), (x.shape[1],), generator=generator).to(x.device)
    order = torch.randperm(len(x), generator=generator).to(x.device)
    return x[order].gather(0, (torch.arange(len(x), device=x.device)[:, None] + offsets) % len(x))


def estimate_projection_ratio(x: Tensor) -> float:
    """Estimate the fraction of a new subject's distance from the mean that lies in the span of the rows of ``x``.

    Every tenth row is projected onto the span of the others.
    """
    is_held_out = torch.arange(len(x), device=x.device) % 10 == 0
    x = x.double() - x[~is_held_out].double().mean(0)
    held_out = x[is_held_out]
    others = x[~is_held_out]
    products = held_out @ others.T
    inverse_gram = torch.linalg.pinv(others @ others.T, rtol=1e-6, hermitian=True)
    return float(((products @ inverse_gram * products).sum() / held_out.square().sum()).sqrt().nan_to_num(1))


def create_probes(matrix: FeatureMatrix, split: Split, x: Tensor, seed: int) -> Tensor:
    """Return surrogates for new subjects: ``x``, the ``[subject, feature]`` training rows, shuffled per column.

    If ``matrix.is_span``, they are shrunk to the mean: a new subject lies partly outside the training subjects' span.
    """
    probes = shuffle_columns(x, seed)
    if not matrix.is_span:
        return probes
    ratio = estimate_projection_ratio(matrix.base[torch.from_numpy(split.train).to(matrix.base.device)])
    return x.mean(0).lerp(probes, ratio)


def score_probes(model: Model, problem: Problem, trained: Trained, probe_mask: Tensor) -> Tensor:
    """Return ``[fit, prediction]`` outputs for training subjects with shuffled features (probes); NaN for all others.

    ``probe_mask`` is the ``[subject, task]`` mask of the subjects whose features are shuffled together for each task.
    Predictions are the pairs of ``Problem.get_prediction_indices``. Fits with a role outside ``PROBED_ROLES`` are NaN.
    """

    def create_scorer(fit: int) -> Callable[[Tensor], Tensor]:
        split = problem.fits.splits[int(problem.fits.split[fit])]
        matrix = problem.matrices[int(problem.fits.matrix[fit])]
        state = trained.state(fit)
        x = matrix.values()
        return lambda rows: model.predict(state, create_probes(matrix, split, x[rows.to(x.device)], split.seed))

    return score_probe_outputs(problem, probe_mask, create_scorer)


def score_probe_outputs(
    problem: Problem, probe_mask: Tensor, create_scorer: Callable[[int], Callable[[Tensor], Tensor]]
) -> Tensor:
    """Return ``score_probes``, where ``create_scorer(fit)`` maps subject indices to their probes' outputs by task."""
    tasks_by_mask = defaultdict(list)
    for task, mask in enumerate(probe_mask.T):
        tasks_by_mask[mask.numpy().tobytes()].append(task)
    scores = problem.create_empty_scores()
    for fit, split_index in enumerate(problem.fits.split.tolist()):
        split = problem.fits.splits[split_index]
        if split.role not in PROBED_ROLES:
            continue
        score_rows = create_scorer(fit)
        outputs = torch.full(probe_mask.shape, torch.nan, dtype=torch.float64)
        for tasks in tasks_by_mask.values():
            rows = (probe_mask[:, tasks[0]] & torch.from_numpy(split.train)).nonzero()[:, 0]
            outputs[rows[:, None], torch.tensor(tasks)] = score_rows(rows)[:, tasks].double().cpu()
        predictions = outputs[problem.get_prediction_indices(split_index)]
        scores[fit, : len(predictions)] = predictions
    return scores
