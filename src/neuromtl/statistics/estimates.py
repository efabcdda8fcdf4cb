"""Metrics over repeats and strata, with influence values: each subject's first-order contribution to the error.

Their sum of squares estimates the variance. They add and subtract as the metrics do, so a paired difference or a mean
over sites needs no separate method for its interval.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import numpy as np

from neuromtl.tasks import KINDS
from neuromtl.tasks.metrics import RepeatScores, Sample, compute_pearson_r, count_below, subtract_mean

METRICS = {name: metric for kind in KINDS.values() for name, metric in kind.metrics.items()}
#: A site is scored separately if it has this many subjects, and this many in each class that the metric uses.
MIN_SITE_SIZE = 10
MIN_SITE_CLASS_SIZE = 5

#: For each stratum, the indices of its subjects.
type Strata = Sequence[np.ndarray]


@dataclass(frozen=True)
class Estimate:
    """A metric's mean over cross-validation repeats (``value``, NaN if undefined), and what its variance needs.

    Attributes:
        influence: ``[repeat, subject]`` first-order contributions to the error. NaN in a repeat without a value.
        size: the number of subjects that limits the precision, such as the number of cases for sensitivity.
    """

    value: float
    influence: np.ndarray
    size: int

    def __sub__(self, other: Self) -> Self:
        return replace(self, value=self.value - other.value, influence=self.influence - other.influence)


def average_repeats(scores: RepeatScores) -> Estimate:
    """Return the mean of the per-repeat metric values in ``scores``, ignoring NaN, with their influence values."""
    values, influence, size = scores
    is_defined = np.isfinite(values)
    if not is_defined.any():
        return Estimate(np.nan, np.full(influence.shape, np.nan), 0)
    return Estimate(float(values[is_defined].mean()), np.where(is_defined[:, None], influence, np.nan), size)


def estimate_pooled(metric: str, sample: Sample) -> Estimate:
    return average_repeats(score_repeats(metric, sample))


def estimate_site_mean(metric: str, sample: Sample, strata: Strata) -> Estimate:
    return average_repeats(score_over_sites(metric, sample, strata))


def estimate_within_strata(metric: str, sample: Sample, strata: Strata) -> Estimate:
    return average_repeats(score_within_strata(metric, sample, strata))


def score_repeats(metric: str, sample: Sample) -> RepeatScores:
    """Return ``metric`` on tested subjects as ``[repeat]`` values, ``[repeat, subject]`` influences, sample size."""
    return _score_tested(lambda tested, _: METRICS[metric](tested), sample, [])


def score_within_strata(metric: str, sample: Sample, strata: Strata) -> RepeatScores:
    """Return each repeat's ``metric`` within ``strata`` (arrays of subject indices), its influences and sample size.

    AUROC uses only case-control pairs of the same stratum. Any other ``metric`` gives r after centring each stratum.
    """
    return _score_tested(_compute_auroc_within if metric == "auroc" else _compute_r_within, sample, strata)


def score_over_sites(metric: str, sample: Sample, sites: Strata) -> RepeatScores:
    """Return each repeat's mean ``metric`` over the ``sites`` where it is defined, its influences and sample size.

    ``sites`` are arrays of subject indices. Sites too small to score separately form one term, weighted by their total
    size over the other sites' mean size. Their AUROC and r still compare subjects of the same site only.
    """
    return _score_tested(partial(_average_sites, metric), sample, sites)


def _score_tested(function: Callable[[Sample, Strata], RepeatScores], sample: Sample, strata: Strata) -> RepeatScores:
    """Return ``[repeat]`` values, influences and sample size of the metric ``function``, on tested subjects only.

    A prediction that is not finite makes its repeat's value NaN, since scoring the rest would bias it upwards.
    """
    values = np.full(sample.shape[0], np.nan)
    influence = np.zeros(sample.shape)
    if not sample.prediction.size:
        return values, influence, 0
    if sample.tested_mask is None:
        with np.errstate(divide="ignore", invalid="ignore"):
            values, influence, size = function(sample, strata)
        return np.where(sample.is_finite.all(1) & np.isfinite(values), values, np.nan), influence, size
    sizes = []
    for repeat, tested in enumerate(sample.tested_mask):
        index = tested.cumsum() - 1
        tested_strata = [index[rows[tested[rows]]] for rows in strata if tested[rows].any()]
        tested_sample = replace(sample.select_repeat(repeat).take(tested), tested_mask=None)
        values[[repeat]], influence[repeat, tested], size = _score_tested(function, tested_sample, tested_strata)
        sizes.append(size)
    return values, influence, int(np.mean(sizes))


def _compute_auroc_within(sample: Sample, strata: Strata) -> RepeatScores:
    if class_samples := sample.split_classes():
        parts = [_compute_auroc_within(class_sample, strata) for class_sample in class_samples]
        values, influences, sizes = zip(*([part for part in parts if part[2]] or parts), strict=True)
        return np.mean(values, 0), np.mean(influences, 0), min(sizes)
    # For each subject: the number of pairs that it is in, how many of them are in order, and its stratum's size.
    pair_counts, concordant, stratum_sizes, stratum_pairs = np.zeros((4, *sample.shape))
    size = 0
    for rows in strata:
        is_case = sample.target[..., rows] == 1
        scores = sample.score[:, rows]
        case_count, control_count = (mask.sum(-1, keepdims=True) for mask in (is_case, ~is_case))
        pair_counts[:, rows] = np.where(is_case, control_count, case_count)
        concordant[:, rows] = np.where(is_case, count_below(scores, ~is_case), count_below(-scores, is_case))
        stratum_sizes[:, rows] = len(rows)
        stratum_pairs[:, rows] = case_count * control_count
        size += int(np.minimum(case_count, control_count).min())
    total_pairs = pair_counts.sum(1, keepdims=True) / 2
    values = concordant.sum(1, keepdims=True) / 2 / total_pairs
    # Measured from the overall score, a stratum with one case has an influence, which it lacks from the stratum's.
    # That counts a pair's variance at both of its ends; this factor restores the exact variance under the null.
    factor = (stratum_sizes + 1) / (stratum_sizes + 1 + 3 * (1 - stratum_pairs / total_pairs))
    return values[:, 0], (concordant - values * pair_counts) * np.sqrt(factor) / total_pairs, size


def _compute_r_within(sample: Sample, strata: Strata) -> RepeatScores:
    target = np.zeros(sample.target.shape)
    scores = np.zeros(sample.score.shape)
    factor = np.ones(sample.shape[1])
    for rows in strata:
        target[..., rows] = subtract_mean(sample.target[..., rows])
        scores[:, rows] = subtract_mean(sample.score[:, rows])
        # Removing a stratum's means takes one of its subjects' variance out of the influences.
        factor[rows] = len(rows) / max(len(rows) - 1, 1)
    values, influence, _ = compute_pearson_r(replace(sample, target=target, decision=scores))
    size = sum(len(rows) - 1 for rows in strata) + 1
    return values, influence * np.sqrt(factor * (size - 1) / size), size


def _average_sites(metric: str, sample: Sample, sites: Strata) -> RepeatScores:
    parts = []
    small_sites = []
    for rows in sites:
        values, influence, size = score_repeats(metric, sample.take(rows))
        has_score = np.isfinite(values).any()
        if len(rows) < MIN_SITE_SIZE or (has_score and size < MIN_SITE_CLASS_SIZE):
            small_sites.append(rows)
        elif has_score:
            # Each site's r loses 3 degrees of freedom, as in Fisher's z.
            inflation = np.sqrt(size / (size - 3)) if metric == "pearson_r" else 1
            parts.append((rows, values, influence * inflation, size))
    weights = [1.0] * len(parts)
    if small_sites:
        rows = np.concatenate(small_sites)
        strata = np.split(np.arange(len(rows)), np.cumsum([len(site) for site in small_sites])[:-1])
        if metric in ("auroc", "pearson_r"):
            values, influence, size = score_within_strata(metric, sample.take(rows), strata)
        else:
            values, influence, size = score_repeats(metric, sample.take(rows))
        if np.isfinite(values).any():
            weights.append(size / np.mean([part[3] for part in parts] or [size]))
            parts.append((rows, values, influence, size))
    weighted_sum, total_weight = np.zeros((2, sample.shape[0]))
    weighted_influence = np.zeros(sample.shape)
    for weight, (rows, values, influence, _) in zip(weights, parts, strict=True):
        is_defined = np.isfinite(values)
        weighted_sum += weight * np.where(is_defined, values, 0)
        total_weight += weight * is_defined
        weighted_influence[:, rows] = weight * np.where(is_defined[:, None], influence, 0)
    return (weighted_sum / total_weight, weighted_influence / total_weight[:, None], sum(part[3] for part in parts))
