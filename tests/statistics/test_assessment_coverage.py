"""Interval coverage of the performance on new subjects. Run as a script for the table in docs/statistics.md."""

import sys
from dataclasses import dataclass
from itertools import product

import numpy as np
import pandas as pd
import pytest
from scipy.special import ndtr

from neuromtl.statistics.estimates import Sample, estimate_pooled
from neuromtl.statistics.intervals import Uncertainty
from neuromtl.statistics.serialization import to_json
from neuromtl.study.folds import assign_folds
from neuromtl.tasks import Task

SUBJECT_COUNT, FOLD_COUNT = 300, 10
#: The fraction of variance that relatives have in common.
FAMILY_VARIANCE_FRACTION = 0.6


@dataclass(frozen=True)
class Population:
    """Standard normal features. The first is shifted by ``signal`` times the label or the target."""

    binary: bool
    signal: float
    family: int = 1
    features: int = 50
    repeats: int = 1

    def simulate_study(self, rng):
        """Return ridge's out-of-fold predictions, the families, and the true scores of the fit on all subjects."""
        families = np.arange(SUBJECT_COUNT) // self.family

        def draw_normal(column_count):
            family_effect = rng.standard_normal((families[-1] + 1, column_count))[families]
            return FAMILY_VARIANCE_FRACTION**0.5 * family_effect + (
                1 - FAMILY_VARIANCE_FRACTION
            ) ** 0.5 * rng.standard_normal(family_effect.shape)

        y = draw_normal(1)[:, 0]
        y = (y > 0).astype(float) if self.binary else y
        x = draw_normal(self.features)
        x[:, 0] += self.signal * y
        # The large constant is an almost unpenalised intercept. One inverse gives every fold's residuals.
        inverse = np.linalg.inv(x @ x.T + 1e4 + self.features * np.eye(SUBJECT_COUNT))
        dual = inverse @ y
        tasks = (Task("y", "binary" if self.binary else "continuous"),)
        predicted = np.empty((self.repeats, SUBJECT_COUNT))
        for repeat_predictions in predicted:
            fold = assign_folds(y[:, None], tasks, families, FOLD_COUNT, rng.integers(2**32))
            for test in (fold == number for number in range(FOLD_COUNT)):
                repeat_predictions[test] = y[test] - np.linalg.solve(inverse[test][:, test], dual[test])
        return Sample(y, predicted, predicted > 0.5), families, self.compute_true_scores(x.T @ dual, 1e4 * dual.sum())

    def compute_true_scores(self, weights, intercept):
        slope, noise = self.signal * weights[0], np.linalg.norm(weights)
        if self.binary:
            sensitivity, specificity = ndtr((intercept + slope - 0.5) / noise), ndtr((0.5 - intercept) / noise)
            accuracies = dict.fromkeys(("accuracy", "balanced_accuracy"), (sensitivity + specificity) / 2)
            return {
                "auroc": ndtr(slope / noise / 2**0.5),
                **accuracies,
                "sensitivity": sensitivity,
                "specificity": specificity,
            }
        error_std = np.hypot(1 - slope, noise)
        z = intercept / error_std
        mae = error_std * np.sqrt(2 / np.pi) * np.exp(-(z**2) / 2) + intercept * (2 * ndtr(z) - 1)
        return {"pearson_r": slope / np.hypot(slope, noise), "mae": mae, "r2": 1 - error_std**2 - intercept**2}


def estimate_coverage(population, cohort_count):
    """Return each metric's coverage and mean interval width, and the coverage of an independent-sample interval."""
    rng, rows = np.random.default_rng(0), []
    for _ in range(cohort_count):
        sample, families, true_scores = population.simulate_study(rng)
        for metric, true_score in true_scores.items():
            estimate = estimate_pooled(metric, sample)
            _, low, high = to_json(Uncertainty(families, FOLD_COUNT).compute_interval(estimate, metric)).values()
            naive = abs(estimate.value - true_score) < 1.96 * np.linalg.norm(estimate.influence.mean(0))
            rows.append((metric, true_score, low <= true_score <= high, high - low, naive))
    table = pd.DataFrame(rows, columns=["metric", "truth", "covered", "width", "naive"])
    return table.groupby("metric", sort=False).mean()


@pytest.mark.parametrize(
    "population",
    [Population(True, 0), Population(True, 1), Population(True, 0, family=3), Population(False, 0.6, family=3)],
    ids=repr,
)
def test_intervals_cover_the_performance_on_new_subjects(population):
    table = estimate_coverage(population, 300)
    assert table["covered"].min() >= 0.93
    assert table["naive"].iloc[0] < 0.93
    assert table["width"].iloc[0] < (0.25 if population.binary else 0.45)


if __name__ == "__main__":
    for (features, repeats), (binary, signal), family in product(
        [(50, 1), (500, 3)], [(True, 0), (True, 1), (True, 2), (False, 0), (False, 0.6)], (1, 3)
    ):
        population = Population(binary, signal, family, features, repeats)
        table = estimate_coverage(population, int(sys.argv[1]))
        print(population, table.round(3).to_string(), sep="\n", flush=True)
