"""Time the iterative ridge solver at several cohort sizes, beside himalaya, in CPU seconds of one thread."""

import time
from collections.abc import Iterator

import numpy as np
import torch
from threadpoolctl import threadpool_limits
from torch import Tensor

from benchmarks.measure import Row, is_installed
from benchmarks.targets import predict_with_himalaya
from neuromtl.fits import Fits, Split, Splits
from neuromtl.models.base import FeatureMatrix, Problem
from neuromtl.models.engine import Engine, TrainerSettings
from neuromtl.models.linear.centralized_ridge import CentralizedRidge
from neuromtl.tasks import Task

FOLD_COUNT = 10
INNER_FOLD_COUNT = 5
#: The k-th eigenvalue of the covariance is proportional to k to this power, as for ABIDE's leading components.
SPECTRUM_EXPONENT = -0.7
ALPHAS = torch.tensor(CentralizedRidge().alpha, dtype=torch.float64)


def biobank(quick: bool) -> Iterator[Row]:
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    with threadpool_limits(1):
        for subject_count in (100,) if quick else (2500, 5000, 10_000):
            yield measure_solver(subject_count, 200 if quick else 19_900)
    torch.set_num_threads(thread_count)


def simulate_features(subject_count: int, feature_count: int) -> tuple[Tensor, Tensor]:
    """Return features and a target that is half noise. Ridge is rotation invariant, so the columns are independent."""
    generator = torch.Generator().manual_seed(0)
    std = torch.arange(1, feature_count + 1) ** (SPECTRUM_EXPONENT / 2)
    x = torch.randn(subject_count, feature_count, generator=generator).mul_(std / std.norm())
    signal = x @ torch.randn(feature_count, generator=generator)
    return x, (signal / signal.std() + torch.randn(subject_count, generator=generator)).double()


def measure_solver(subject_count: int, feature_count: int) -> Row:
    """Select alpha on one inner split and fit, for every fold and for the final model."""
    x, y = simulate_features(subject_count, feature_count)
    inner_indices, fold_indices = np.divmod(np.arange(subject_count), FOLD_COUNT)
    folds = [Split(fold_indices != index, fold_indices == index) for index in range(FOLD_COUNT + 1)]
    held_out_mask = inner_indices % INNER_FOLD_COUNT == 0
    inner_splits = [Split(fold.train & ~held_out_mask, fold.train & held_out_mask, role="inner") for fold in folds]
    matrix = FeatureMatrix(x, is_shared=True)
    start_time = time.process_time()
    inner_scores = predict("iterative", matrix, y, inner_splits, ALPHAS.expand(len(folds), -1))
    errors = [
        (scores - y[split.test]).square().mean(1) for scores, split in zip(inner_scores, inner_splits, strict=True)
    ]
    alphas = ALPHAS[torch.stack(errors).argmin(1, keepdim=True)]
    predictions = predict("iterative", matrix, y, folds, alphas)[0][0]
    seconds = time.process_time() - start_time
    quality = f"first fold's r {np.corrcoef(y[folds[0].test], predictions)[0, 1]:.3f}"
    (exact,) = predict("exact", matrix, y, folds[:1], ALPHAS[None, :1], precision=64)
    (iterative,) = predict("iterative", matrix, y, folds[:1], ALPHAS[None, :1])
    gap = (iterative - exact).abs().max() / exact.std()
    notes = f"CPU seconds at one thread; at the smallest alpha, predictions are within {gap:.0e} SD of the exact ones"
    peer_seconds = None
    if is_installed("himalaya"):
        inputs = x[folds[0].train].numpy(), y[folds[0].train, None].float().numpy(), x[folds[0].test].numpy()
        start_time = time.process_time()
        peer_predictions = predict_with_himalaya(*inputs)[:, 0]
        peer_seconds = FOLD_COUNT * (time.process_time() - start_time)
        quality += f", {np.corrcoef(y[folds[0].test], peer_predictions)[0, 1]:.3f}"
        notes += "; the peer's time is scaled up from one fold"
    work = f"Iterative ridge, {subject_count:,} x {feature_count:,} simulated features, {FOLD_COUNT} folds"
    return Row(work, "himalaya KernelRidgeCV", seconds, peer_seconds, quality, notes)


def predict(
    solver: str, matrix: FeatureMatrix, y: Tensor, splits: list[Split], alphas: Tensor, precision: int = 32
) -> list[Tensor]:
    """Return each split's ``[alpha, test subject]`` predictions, for ``[split, alpha]`` ``alphas``."""
    split_indices = torch.arange(len(splits)).repeat_interleave(alphas.shape[1])
    zeros = torch.zeros_like(split_indices)
    settings = {"alpha": alphas.flatten(), "coupling": zeros.double()}
    fits = Fits(Splits(splits), split_indices, zeros, zeros, zeros, settings)
    problem = Problem([matrix], y[None, :, None], (Task("score", "continuous"),), fits)
    scores = CentralizedRidge(solver=solver).train(problem, Engine(TrainerSettings(precision=precision))).scores
    return [scores[split_indices == index, : split.test.sum()] for index, split in enumerate(splits)]
