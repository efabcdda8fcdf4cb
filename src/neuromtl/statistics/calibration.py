"""Measures the calibration of one model's predictions on a test set. It does not change the predictions."""

from dataclasses import replace

import numpy as np

from neuromtl.statistics.estimates import Estimate
from neuromtl.statistics.intervals import Uncertainty
from neuromtl.statistics.results import Calibration, Interval
from neuromtl.tasks.metrics import Sample

#: A significant deviation is flagged if it also exceeds these: in the slope, in probability, and in SDs of the target.
SLOPE_TOLERANCE = 0.2
LEVEL_TOLERANCE = 0.05
BIAS_TOLERANCE = 0.2
MAX_NEWTON_STEPS = 50


def compute_log_odds(probabilities: np.ndarray) -> np.ndarray:
    from scipy.special import logit

    return logit(probabilities.clip(1e-9, 1 - 1e-9))


def measure_calibration(sample: Sample, is_binary: bool, uncertainty: Uncertainty) -> Calibration:
    """Return the mean error and calibration slope, with 95% intervals, of the first repeat in ``sample``."""
    tested_mask = sample.is_tested[0]
    target = sample.target[tested_mask]
    prediction = sample.prediction[0, tested_mask]
    uncertainty = replace(uncertainty, families=uncertainty.families[tested_mask], tested_mask=None)
    error = prediction - target
    mean_error = uncertainty.compute_interval(
        Estimate(error.mean(), (error - error.mean())[None] / len(error), len(error))
    )
    predictor = compute_log_odds(prediction) if is_binary else prediction
    slope = uncertainty.compute_interval(_estimate_slope(predictor, target, is_binary))
    off = ["slope"] if _is_off(slope, 1, SLOPE_TOLERANCE) else []
    if is_binary:
        off = ["level", *off] if _is_off(mean_error, 0, LEVEL_TOLERANCE) else off
        return Calibration(level=mean_error, slope=slope, off=off)
    off = ["bias", *off] if _is_off(mean_error, 0, BIAS_TOLERANCE * target.std()) else off
    return Calibration(bias=mean_error, slope=slope, off=off)


def _estimate_slope(x: np.ndarray, y: np.ndarray, is_logistic: bool) -> Estimate:
    """Return the linear or logistic regression slope of ``y`` on ``x``, NaN if undefined, by Newton's method."""
    from scipy.special import expit

    undefined = Estimate(np.nan, np.full((1, len(y)), np.nan), 0)
    if not (np.isfinite(x).all() and np.ptp(x) and np.ptp(y)):
        return undefined
    # Perfectly separated classes have no finite slope.
    if is_logistic and (x[y == 1].min() >= x[y == 0].max() or x[y == 0].min() >= x[y == 1].max()):
        return undefined
    inputs = np.stack([(x - x.mean()) / x.std(), np.ones(len(x))])
    coefficients = np.zeros(2)
    for _ in range(MAX_NEWTON_STEPS):
        fitted = expit(coefficients @ inputs) if is_logistic else coefficients @ inputs
        hessian = (inputs * (fitted * (1 - fitted) if is_logistic else 1)) @ inputs.T
        influence = np.linalg.pinv(hessian) @ (inputs * (y - fitted))
        step = influence.sum(1)
        coefficients += step
        if (np.abs(step) <= 1e-9 * (y.std() + np.abs(coefficients))).all():
            size = int(min(y.sum(), len(y) - y.sum())) if is_logistic else len(y) - 1
            return Estimate(coefficients[0] / x.std(), influence[:1] / x.std(), size)
    return undefined


def _is_off(interval: Interval, ideal: float, tolerance: float) -> bool:
    if interval.value is None or interval.low is None or interval.high is None:
        return False
    return bool(abs(interval.value - ideal) > tolerance and not interval.low <= ideal <= interval.high)
