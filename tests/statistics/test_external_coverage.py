"""Test-set interval coverage of a fixed model's true scores. Run as a script for the table in docs/validation.md."""

import sys
from itertools import product

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit, ndtr

from neuromtl.statistics.calibration import measure_calibration
from neuromtl.statistics.intervals import Uncertainty
from neuromtl.statistics.scoring import TaskScorer
from neuromtl.statistics.subgroups import score_subgroups
from neuromtl.tasks import Task
from neuromtl.tasks.metrics import Sample

#: The fraction of variance that relatives have in common.
FAMILY_VARIANCE_FRACTION = 0.6


def check_coverage(is_binary, signal, subject_count, family_size, rng):
    """A score is ``signal`` times the target plus standard normal noise, and predictions are calibrated."""
    families = np.arange(subject_count) // family_size
    family_effect, individual_effect = rng.standard_normal((2, 2, subject_count))
    y, noise = (
        FAMILY_VARIANCE_FRACTION**0.5 * family_effect[:, families]
        + (1 - FAMILY_VARIANCE_FRACTION) ** 0.5 * individual_effect
    )
    y = (y > 0).astype(float) if is_binary else y
    x = signal * y + noise
    prediction = expit(signal * x - signal**2 / 2) if is_binary else x * signal / (1 + signal**2)
    task = Task("y", "binary" if is_binary else "continuous")
    sample, uncertainty = Sample(y, prediction[None], prediction[None] > 0.5), Uncertainty(families, 1)
    scores = TaskScorer(task, sample, {}, uncertainty, False)
    calibration = measure_calibration(sample, is_binary, uncertainty)
    groups = score_subgroups(scores, pd.Series(np.where(np.arange(subject_count) % 3, "most", "few"))).groups
    truth = ndtr(signal / 2**0.5) if is_binary else signal / np.hypot(signal, 1)
    intervals = {
        "score": (scores.compute_intervals()[scores.primary_metric], truth),
        "slope": (calibration.slope, 1),
        "level": (calibration.level if is_binary else calibration.bias, 0),
    }
    if "few" in groups:
        intervals["difference"] = groups["few"].differences[scores.primary_metric], 0
    return {"truth": truth} | {
        name: interval.low <= true_value <= interval.high for name, (interval, true_value) in intervals.items()
    }


def estimate_coverage(cohort_count, *population):
    rng = np.random.default_rng(0)
    return pd.DataFrame(check_coverage(*population, rng) for _ in range(cohort_count)).astype(float).mean()


@pytest.mark.parametrize("is_binary", [True, False])
def test_intervals_cover_with_families(is_binary):
    # Three standard errors either side of 95%. Treating relatives as independent would give about 86%.
    coverage = estimate_coverage(200, is_binary, 0.7, 150, 3).drop("truth")
    assert coverage.between(0.904, 0.996).all(), coverage


if __name__ == "__main__":
    for population in product((True, False), (0.3, 1.0), (90, 300), (1, 3)):
        print(population, estimate_coverage(int(sys.argv[1]), *population).round(3).to_dict(), flush=True)
