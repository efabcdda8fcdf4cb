"""ComBat: each site's shift and scale of each edge, shrunk by empirical Bayes (Johnson, Li and Rabinovic, 2007)."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import ClassVar

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from torch import Tensor

from neuromtl.features.adjustment import RowAdjustment
from neuromtl.features.covariates import Covariate, build_design_matrix, learn_design
from neuromtl.fits import State
from neuromtl.kernels.algebra import CACHED_VALUES

#: A site with fewer training subjects is not estimated.
MIN_SUBJECTS = 5
MAX_ITERATIONS = 30
#: Narrower blocks of features are slow to gather and to multiply.
MIN_BLOCK_COLUMNS = 2048


@dataclass(frozen=True)
class ComBat:
    """Removes site effects and preserves the effects of the covariates ``keep``.

    Only sites with ``MIN_SUBJECTS`` training subjects are changed, and none unless there are two such sites. Estimating
    a new site from its test subjects would make one subject's prediction depend on the others.
    """

    name: ClassVar[str] = "combat"
    keep: tuple[Covariate, ...]

    def learn(self, x: Tensor, subjects: pd.DataFrame) -> State:
        return self.learn_on_mask(x, subjects, np.ones(len(x), bool))

    def learn_on_mask(self, x: Tensor, subjects: pd.DataFrame, train: np.ndarray) -> State:
        """Return ``learn`` of the rows in the ``[subject]`` mask ``train``, without copying them all at once."""
        subjects = subjects[train]
        by_cohort = subjects["cohort"].nunique() > 1
        batches = _get_batches(subjects, by_cohort)
        names = sorted(name for name, count in batches.value_counts().items() if count >= MIN_SUBJECTS)
        if len(names) < 2:
            levels = learn_design(self.keep, subjects).get("levels")
            return {"batches": [], "by_cohort": by_cohort} | ({"levels": levels} if levels else {})
        rows = batches.isin(names).to_numpy()
        row_indices = torch.tensor(np.flatnonzero(train)[rows], device=x.device)
        subjects = subjects[rows]
        indicators = torch.tensor(batches[rows].to_numpy(object)[:, None] == np.array(names, object)).double()
        state = learn_design(self.keep, subjects)
        covariates = build_design_matrix(state, self.keep, subjects)
        counts = indicators.sum(0).to(x)[:, None]
        means, slopes, scatter = _regress_on_sites(x, row_indices, indicators, covariates)
        grand_mean = (means * counts).sum(0) / len(row_indices)
        std = (scatter.sum(0) / len(row_indices)).sqrt()
        is_variable = std > 1e-6 * grand_mean.abs().clamp(min=float(std.mean()))
        shift = torch.zeros_like(means)
        scale = torch.ones_like(means)
        mean_weights = means.new_zeros(len(means))
        if is_variable.sum() > 1:
            # A slice avoids copies in the usual case.
            columns = slice(None) if is_variable.all() else is_variable
            std = std[columns]
            inputs = (means - grand_mean)[:, columns] / std, scatter[:, columns] / std**2, counts
            # Large sites converge in fewer iterations, and a block of few sites stays in the CPU's cache.
            site_count = max(1, CACHED_VALUES // 8 // len(std)) if x.is_cpu else len(means)
            blocks = map(_shrink_estimates, *(values.split(site_count) for values in inputs))
            offsets, variance, weights = map(torch.cat, zip(*blocks, strict=True))
            shift[:, columns] = offsets * std
            scale[:, columns] = variance.sqrt()
            mean_weights = weights @ std.square() / std.square().sum()
        learned = {"grand": grand_mean, "slopes": slopes, "shift": shift, "scale": scale, "mean_weights": mean_weights}
        return {**state, **learned, "batches": names, "by_cohort": by_cohort}

    def create_inner_adjustment(
        self, state: State, subjects: pd.DataFrame, outer_train: np.ndarray, inner_train: np.ndarray
    ) -> RowAdjustment | None:
        """Return the adjustment that replaces the site means of ``outer_train`` with those of ``inner_train``.

        It applies to the output of ``state``, which is learned on ``outer_train``. The scales and each site's average
        empirical Bayes weight are reused, since they treat held-out and training subjects alike. Return None if the two
        ``[subject]`` masks would not harmonise the same sites, as when an inner fold holds out a whole site.
        """
        batches = _get_batches(subjects, state["by_cohort"]).to_numpy(object)
        indicators = torch.tensor(batches[:, None] == np.array(state["batches"], object)).double()
        if not state["batches"] or indicators[inner_train].sum(0).min() < MIN_SUBJECTS:
            return None
        covariates = build_design_matrix(state, self.keep, subjects)
        estimator = indicators.new_zeros(indicators.T.shape)
        for sign, train in ((1, inner_train), (-1, outer_train)):
            rows = torch.tensor(train) & indicators.any(1)
            means = _compute_mean_estimator(indicators[rows], covariates[rows])
            estimator[:, rows] += sign * (means - indicators[rows].mean(0) @ means)
        return RowAdjustment(indicators * state["mean_weights"].cpu(), estimator)

    @staticmethod
    def count_unharmonized_subjects(state: State, subjects: pd.DataFrame) -> int:
        return int((~_get_batches(subjects, state["by_cohort"]).isin(state["batches"])).sum())

    def apply(self, state: State, x: Tensor, subjects: pd.DataFrame) -> Tensor:
        return Harmonizer(self.keep, state, subjects).apply(x) if state["batches"] else x


class Harmonizer:
    """Applies a learned ComBat ``state``, which must have batches, to any columns of the features of ``subjects``."""

    def __init__(self, keep: tuple[Covariate, ...], state: State, subjects: pd.DataFrame) -> None:
        # An unknown site has index 0, whose shift is 0 and whose gain is 1.
        batches = pd.Index(state["batches"]).get_indexer(_get_batches(subjects, state["by_cohort"]))
        self._batch_indices = torch.tensor(batches) + 1
        self._design = F.pad(build_design_matrix(state, keep, subjects), (1, 0), value=1.0)
        self._coefficients = torch.cat([state["grand"][None], state["slopes"]])
        self._shift = F.pad(state["shift"], (0, 0, 1, 0))
        self._gain = F.pad(1 / state["scale"], (0, 0, 1, 0), value=1.0)

    def apply(self, x: Tensor, columns: Tensor | slice = slice(None)) -> Tensor:
        """Return ``(x - expected - shift) / scale + expected``. ``x`` holds the features at the indices ``columns``."""
        harmonized = x.new_empty(x.shape)
        row_count = max(1, CACHED_VALUES // max(1, x.shape[1])) if x.is_cpu else max(1, len(x))
        design = self._design.to(x)
        order = self.sort_rows(torch.arange(len(x)))
        for positions, gain, coefficients in self._iter_batches(x, order, columns):
            for rows in order[positions].to(x.device).split(row_count):
                harmonized.index_copy_(0, rows, x.index_select(0, rows).mul_(gain).addmm_(design[rows], coefficients))
        return harmonized

    def sort_rows(self, rows: Tensor) -> Tensor:
        """Return the subject indices ``rows`` in the order of their batches."""
        return rows[self._batch_indices[rows].argsort(stable=True)]

    def compute_centred_rows(self, x: Tensor, columns: slice, rows: Tensor) -> Tensor:
        """Return ``apply(x, columns)[rows]`` minus the grand mean. ``rows`` should be the result of ``sort_rows``."""
        values = x.index_select(0, rows.to(x.device))
        design = self._design[rows].to(x)
        grand_mean = self._coefficients[0, columns].to(x)
        for positions, gain, coefficients in self._iter_batches(x, rows, columns):
            coefficients[0] -= grand_mean
            values[positions].mul_(gain).addmm_(design[positions], coefficients)
        return values

    def _iter_batches(self, x: Tensor, rows: Tensor, columns: Tensor | slice) -> Iterator[tuple[slice, Tensor, Tensor]]:
        """Yield each slice of ``rows`` in one batch, whose result is ``x * gain + design @ coefficients``, and both."""
        expected, shift, gain = (part[:, columns].to(x) for part in (self._coefficients, self._shift, self._gain))
        batches, counts = self._batch_indices[rows].unique_consecutive(return_counts=True)
        bounds = pairwise([0, *counts.cumsum(0).tolist()])
        for batch, (start, stop) in zip(batches.tolist(), bounds, strict=True):
            coefficients = expected * (1 - gain[batch])
            coefficients[0].addcmul_(shift[batch], gain[batch], value=-1)
            yield slice(start, stop), gain[batch], coefficients


def _get_batches(subjects: pd.DataFrame, by_cohort: bool) -> pd.Series:
    """Return each subject's site, or ``cohort/site`` if ``by_cohort``, since cohorts differ in preprocessing."""
    return subjects["cohort"] + "/" + subjects["site"] if by_cohort else subjects["site"]


def _compute_slope_estimator(indicators: Tensor, covariates: Tensor) -> Tensor:
    """Return the ``[covariate, subject]`` matrix that maps edges to their slopes on ``covariates``."""
    # Slopes are estimated within sites, so the effect of a covariate that is constant in each site is removed.
    within = covariates - indicators @ (indicators.T @ covariates / indicators.sum(0)[:, None])
    return torch.linalg.pinv(within, atol=1e-6)


def _compute_mean_estimator(indicators: Tensor, covariates: Tensor) -> Tensor:
    """Return the ``[site, subject]`` matrix that maps edges to their site means, adjusted for ``covariates``."""
    sums = indicators.T - indicators.T @ covariates @ _compute_slope_estimator(indicators, covariates)
    return sums / indicators.sum(0)[:, None]


def _regress_on_sites(x: Tensor, rows: Tensor, indicators: Tensor, covariates: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the site means, covariate slopes and each site's residual sums of squares of ``x[rows]``, by edge."""
    estimator = x.new_zeros(covariates.shape[1], len(x))
    slopes = estimator.index_copy_(1, rows, _compute_slope_estimator(indicators, covariates).to(x)) @ x
    means = x.new_empty(indicators.shape[1], x.shape[1])
    scatter = torch.empty_like(means)
    for site, mask in enumerate(indicators.T.bool()):
        site_rows = rows[mask.to(x.device)]
        design = covariates[mask].to(x)
        block_size = max(MIN_BLOCK_COLUMNS, CACHED_VALUES // len(site_rows)) if x.is_cpu else x.shape[1]
        for start in range(0, x.shape[1], block_size):
            columns = slice(start, start + block_size)
            block = x[:, columns].index_select(0, site_rows).addmm_(design, slopes[:, columns], alpha=-1)
            means[site, columns] = block.mean(0)
            scatter[site, columns] = block.sub_(means[site, columns]).square_().sum(0)
    return means, slopes, scatter


def _compute_row_moments(values: Tensor) -> tuple[Tensor, Tensor]:
    """Return each row's sample variance and mean. On a CPU, ``torch.var_mean`` takes ten times as long."""
    mean = values.mean(1, keepdim=True)
    return (values - mean).square_().sum(1, keepdim=True) / (values.shape[1] - 1), mean


def _shrink_estimates(means: Tensor, scatter: Tensor, counts: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return posterior ``[site, edge]`` means and variances, and the weights of the sample ``means`` in the former.

    ``scatter`` holds the sums of squares about ``means``.
    """
    variance = scatter / (counts - 1)
    prior_variance, prior_mean = _compute_row_moments(means)
    variance_of_variances, mean = _compute_row_moments(variance)
    shape = 2 + mean**2 / variance_of_variances.clamp(min=1e-12)
    rate = mean * (shape - 1)
    # A sample mean's distance from its posterior mean is its distance from the prior mean, times 1 - weight.
    distances = counts * (means - prior_mean).square() / 2
    signal = counts * prior_variance
    fixed_rate = rate + scatter / 2
    tolerance = 4 * torch.finfo(means.dtype).eps
    for _ in range(MAX_ITERATIONS):
        previous = variance
        prior_weights = variance / (signal + variance)
        variance = torch.addcmul(fixed_rate, distances, prior_weights.square()).div_(counts / 2 + shape - 1)
        if (previous / variance).sub_(1).abs_().max() <= tolerance:
            break
    weights = 1 - prior_weights
    offsets = means.lerp(prior_mean, prior_weights)
    return offsets.nan_to_num(0.0), variance.where(variance > 0, 1.0), weights.nan_to_num(0.0)
