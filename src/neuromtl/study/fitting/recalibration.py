"""Fits one task's level, slope and conformal margin to a few labelled subjects, and cross-validates that fit.

``scores`` are ``[subject, column]`` model outputs before the link: logits, or values in the target's unit.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch

from neuromtl.statistics.conformal import compute_margin
from neuromtl.study.folds import assign_folds
from neuromtl.tasks import Task, apply_link

FOLD_COUNT = 10
#: The SD of the slope's normal prior, whose mean is 1. Few subjects or similar scores leave the slope near 1.
SLOPE_PRIOR_STD = 0.5
#: The SD of the prior on the change in log odds, which keeps it finite in a fold that lacks a class.
LEVEL_PRIOR_STD = 5.0
#: A positive slope keeps the model's ranking of subjects.
MIN_SLOPE = 0.05


@dataclass(frozen=True)
class LocalSample:
    """One task's labelled subjects: its target columns ``classes``, their arrays, and ``[subject]`` family indices."""

    classes: tuple[Task, ...]
    scores: np.ndarray
    targets: np.ndarray
    groups: np.ndarray

    def take(self, rows: np.ndarray) -> "LocalSample":
        return LocalSample(self.classes, self.scores[rows], self.targets[rows], self.groups[rows])

    def fit_coefficients(self) -> np.ndarray:
        """Return the ``[column, 2]`` slopes and intercepts. Each family has weight 1; classes are one-vs-rest."""
        weights = 1 / np.bincount(self.groups)[self.groups]
        fit = _fit_logistic if self.classes[0].kind.is_classification else _fit_linear
        return np.array([fit(x, y, weights) for x, y in zip(self.scores.T, self.targets.T, strict=True)])

    def predict_targets(self, coefficients: np.ndarray) -> np.ndarray:
        """Return ``[subject, column]`` probabilities or target values under ``coefficients``."""
        scores = self.scores * coefficients[:, 0] + coefficients[:, 1]
        return apply_link(torch.from_numpy(scores), self.classes).numpy()

    def fit_margin(self, coverage: float, seed: int) -> float:
        """Return the conformal margin, from residuals of subjects whose family is left out of the fit."""
        predictions = np.empty_like(self.scores)
        for test_mask in self._generate_test_masks(seed):
            predictions[test_mask] = self.take(test_mask).predict_targets(self.take(~test_mask).fit_coefficients())
        return compute_margin(self.classes[0], self.targets, predictions, self.groups, coverage)

    def cross_validate(self, coverage: float, seed: int) -> tuple[np.ndarray, np.ndarray]:
        """Return ``[subject, column]`` predictions and margins, each fitted without the subject's family."""
        predictions = np.empty_like(self.scores)
        margins = np.empty_like(self.scores)
        for test_mask in self._generate_test_masks(seed):
            training = self.take(~test_mask)
            predictions[test_mask] = self.take(test_mask).predict_targets(training.fit_coefficients())
            margins[test_mask] = training.fit_margin(coverage, seed)
        return predictions, margins

    def _generate_test_masks(self, seed: int) -> Iterator[np.ndarray]:
        fold_count = min(FOLD_COUNT, len(np.unique(self.groups)))
        folds = assign_folds(self.targets, self.classes, self.groups, fold_count, seed)
        return (folds == fold for fold in np.unique(folds))


def _fit_linear(x: np.ndarray, y: np.ndarray, weights: np.ndarray) -> tuple[float, float]:
    """Minimise sum(w (y - a - b x)^2) / s^2 + (b - 1)^2 / SLOPE_PRIOR_STD^2, with least squares' variance s^2."""
    means = np.average([x, y], 1, weights)
    centred = np.stack([x, y]) - means[:, None]
    (sxx, sxy), (_, syy) = (centred * weights) @ centred.T
    slope = 1.0
    if np.ptp(x):
        penalty = max(syy - sxy**2 / sxx, 0) / (weights.sum() - 2) / SLOPE_PRIOR_STD**2
        slope = max((sxy + penalty) / (sxx + penalty), MIN_SLOPE)
    return slope, means[1] - slope * means[0]


def _fit_logistic(x: np.ndarray, y: np.ndarray, weights: np.ndarray) -> tuple[float, float]:
    """Return the posterior mode of a logistic regression's slope and intercept, under priors centred on no change."""
    from scipy.optimize import minimize
    from scipy.special import expit

    mean = np.average(x, weights=weights)
    inputs = np.stack([x - mean, np.ones(len(x))])
    prior_mean = np.array([1.0, mean])
    precision = np.array([SLOPE_PRIOR_STD, LEVEL_PRIOR_STD]) ** -2

    def compute_loss(coefficients: np.ndarray) -> tuple[float, np.ndarray]:
        logits = coefficients @ inputs
        change = coefficients - prior_mean
        loss = weights @ (np.logaddexp(0, logits) - y * logits) + precision @ change**2 / 2
        return loss, inputs @ (weights * (expit(logits) - y)) + precision * change

    slope, level = minimize(compute_loss, prior_mean, jac=True, bounds=[(MIN_SLOPE, None), (None, None)]).x
    return slope, level - slope * mean
