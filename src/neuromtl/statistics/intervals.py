"""95% intervals for the scores of cross-validation, or of a test set."""

from dataclasses import dataclass, replace

import numpy as np

from neuromtl.statistics.estimates import Estimate
from neuromtl.statistics.results import Interval, nan_to_none
from neuromtl.tasks.binary import METRICS as PROPORTIONS

#: A variance is undefined with fewer independent groups of subjects than this.
MIN_GROUP_COUNT = 4


def compute_overlap_factor(fold_count: int) -> float:
    """Return the factor by which the variance of a k-fold score exceeds that of a test set of the same size.

    This is Nadeau and Bengio's 1/k + n_test/n_train, over the 1/k of independent folds. It is about 2 because a
    subject affects the score both when tested and through the models that it trains. It is 1 for a single split.
    """
    return 1 + fold_count / (fold_count - 1) if fold_count > 1 else 1.0


@dataclass(frozen=True)
class Uncertainty:
    """Computes variances and 95% intervals, allowing for related subjects and for overlapping training sets.

    ``families`` has a ``[subject]`` integer code that relatives share. ``tested_mask`` is the ``[subject]`` mask of
    the scored subjects, or None if all are scored.
    """

    families: np.ndarray
    fold_count: int
    tested_mask: np.ndarray | None = None

    def compute_interval(self, estimate: Estimate, metric: str | None = None) -> Interval:
        """Return ``estimate`` with 95% limits, None if undefined: in the range of ``metric``, or else symmetric."""
        low, high = self._compute_limits(estimate, metric)
        return Interval(nan_to_none(estimate.value), nan_to_none(low), nan_to_none(high))

    def compute_variance(self, estimate: Estimate, metric: str | None = None) -> tuple[float, int]:
        """Return the variance of ``estimate``, NaN if undefined, and the number of independent subjects behind it."""
        size = min(int(np.count_nonzero(np.bincount(self.families, self.tested_mask))), estimate.size)
        repeats = estimate.influence[np.isfinite(estimate.influence).all(1)]
        if not len(repeats) or size < MIN_GROUP_COUNT:
            return np.nan, size
        # Repeats reshuffle the same subjects, so their variances are averaged and never divided among them.
        test_variance = np.mean([(np.bincount(self.families, influence) ** 2).sum() for influence in repeats])
        # r has the n - 3 of Fisher's z.
        degrees_of_freedom = size - (3 if metric == "pearson_r" else 1)
        return float(compute_overlap_factor(self.fold_count) * size / degrees_of_freedom * test_variance), size

    def apply_variance_floor(self, estimate: Estimate, metric: str | None) -> Estimate:
        """Return ``estimate`` with its variance raised to at least Fisher's if ``metric`` is r, which small n needs."""
        variance, _ = self.compute_variance(estimate, metric)
        if metric != "pearson_r" or not variance > 0:
            return estimate
        min_variance = compute_overlap_factor(self.fold_count) * (1 - estimate.value**2) ** 2 / (estimate.size - 3)
        return replace(estimate, influence=estimate.influence * np.sqrt(max(1, min_variance / variance)))

    def compute_p_value(self, estimate: Estimate, null: float = 0.0, metric: str | None = None) -> float | None:
        """Return twice the one-sided p-value that ``estimate`` exceeds ``null``, at most 1, or None if undefined.

        This inverts ``compute_interval``. ``metric`` is ``auroc``, ``pearson_r``, or None for a difference.
        """
        from scipy.special import stdtr

        value = estimate.value
        variance, size = self.compute_variance(self.apply_variance_floor(estimate, metric), metric)
        if np.isnan(variance):
            return None
        distance = value - null
        if distance <= 0:
            return 1.0
        if metric in PROPORTIONS:
            variance = null * (1 - null) / self._compute_effective_count(value, variance, size)
        elif metric == "pearson_r" and abs(value) < 1:
            distance = (np.arctanh(value) - np.arctanh(null)) * (1 - value**2)
        return nan_to_none(2 * stdtr(size - 1, -distance / np.sqrt(variance))) if variance else 0.0

    def _compute_effective_count(self, proportion: float, variance: float, size: int) -> float:
        if variance > 1e-20:
            return proportion * (1 - proportion) / variance
        # A perfect or constant classifier shows no variance, which does not make its score certain.
        return size / compute_overlap_factor(self.fold_count)

    def _compute_limits(self, estimate: Estimate, metric: str | None) -> tuple[float, float]:
        from scipy.special import stdtrit

        value = estimate.value
        variance, size = self.compute_variance(self.apply_variance_floor(estimate, metric), metric)
        if np.isnan(variance):
            return np.nan, np.nan
        t = stdtrit(size - 1, 0.975)
        if metric in PROPORTIONS:
            return _compute_wilson_limits(value, self._compute_effective_count(value, variance, size), t)
        margin = t * np.sqrt(variance)
        with np.errstate(over="ignore"):
            if metric == "pearson_r" and abs(value) < 1:
                centre = np.arctanh(value)
                margin = margin / (1 - value**2)
                return np.tanh(centre - margin), np.tanh(centre + margin)
            if metric == "mae" and value > 0:
                return value * np.exp(-margin / value), value * np.exp(margin / value)
            if metric == "r2" and value < 1:
                ratio = np.exp(margin / (1 - value))
                return 1 - (1 - value) * ratio, 1 - (1 - value) / ratio
        return value - margin, value + margin


def _compute_wilson_limits(proportion: float, count: float, t: float) -> tuple[float, float]:
    """Return Wilson's interval for a ``proportion`` of an effective ``count``, which need not be an integer."""
    centre = (count * proportion + t**2 / 2) / (count + t**2)
    margin = t * np.sqrt(max(count * proportion * (1 - proportion), 0) + t**2 / 4) / (count + t**2)
    return max(min(centre - margin, proportion), 0), min(max(centre + margin, proportion), 1)
