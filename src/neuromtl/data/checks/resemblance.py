"""Detection of new scans that do not correlate with the training mean, as with another atlas or region order."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from neuromtl.data.cohort import Cohort
from neuromtl.kernels.algebra import CACHED_VALUES

#: The check is skipped if a training cohort's scans correlate less than this with their mean.
MIN_TYPICAL_CORRELATION = 0.2
#: The fractions of the typical correlation that a single scan, and the median of many scans, must reach.
SINGLE_SCAN_FRACTION = 0.15
MANY_SCAN_FRACTION = 0.45
#: A deficit counts only beyond this many standard errors of the correlation.
Z_THRESHOLD = 5.0
#: The check is skipped for fewer edges, summed over the scans that are tested together.
MIN_EDGE_COUNT = 150
MAX_SAMPLED_SCANS = 500
#: Scans are correlated about this many values at a time, which bounds the memory.
BLOCK_VALUES = 1 << 22


@dataclass(frozen=True)
class MeanConnectomes:
    """``[cohort, edge]`` ``means``, and each cohort's median scan-to-mean correlation. Field names are stored keys."""

    means: Tensor
    typical: Tensor

    @classmethod
    def from_cohort(cls, cohort: Cohort) -> Self:
        means = []
        typical = []
        for rows in cohort.subjects.groupby("cohort").indices.values():
            edges = _get_edges(cohort, rows[:: math.ceil(len(rows) / MAX_SAMPLED_SCANS)])
            means.append(edges.nanmean(0))
            # The leave-one-out mean is independent of the scan's noise.
            total = len(edges) * means[-1]
            blocks = edges.split(max(1, CACHED_VALUES // edges.shape[1]))
            parts = [_correlate_rows(block, (total - block) / max(1, len(edges) - 1)) for block in blocks]
            typical.append(torch.cat(parts).nanmedian().nan_to_num(0.0))
        return cls(torch.stack(means), torch.stack(typical))

    def find_outliers(self, cohort: Cohort) -> tuple[np.ndarray, str]:
        """Return the mask of scans that correlate too weakly with every training mean, and error text (or ``''``).

        No scan is flagged if a training cohort's own median correlation with its mean is below 0.2.
        """
        is_outlier = np.zeros(len(cohort), bool)
        if (self.typical < MIN_TYPICAL_CORRELATION).any():
            return is_outlier, ""
        blocks = np.array_split(np.arange(len(cohort)), math.ceil(cohort.edges.size / BLOCK_VALUES))
        parts = [
            torch.stack([_correlate_rows(_get_edges(cohort, rows), mean) for mean in self.means], 1) for rows in blocks
        ]
        correlations = torch.cat(parts)
        is_outlier |= (correlations < self._compute_thresholds(1)).all(1).numpy()
        for rows in cohort.subjects.groupby("cohort").indices.values():
            # If a cohort's median is too low, all its scans are outliers.
            medians = correlations[rows].nanmedian(0).values
            is_outlier[rows] |= bool((medians < self._compute_thresholds(len(rows))).all())
        if not is_outlier.any():
            return is_outlier, ""
        return is_outlier, (
            f"they correlate with its mean connectome at {correlations[is_outlier].amax(1).nanmedian():.2f}, and its "
            f"own scans at {self.typical.min():.2f}"
        )

    def _compute_thresholds(self, scan_count: int) -> Tensor:
        edge_count = scan_count * self.means.shape[1]
        if edge_count < MIN_EDGE_COUNT:
            return torch.full_like(self.typical, -torch.inf)
        fraction = MANY_SCAN_FRACTION - (MANY_SCAN_FRACTION - SINGLE_SCAN_FRACTION) / scan_count**0.5
        margin = Z_THRESHOLD / edge_count**0.5
        return torch.minimum(fraction * self.typical, (self.typical.clamp(max=0.999).atanh() - margin).tanh())


def _get_edges(cohort: Cohort, rows: np.ndarray) -> Tensor:
    edges = torch.from_numpy(cohort.edges[rows])
    return edges.asinh() if cohort.weights else edges


def _correlate_rows(first: Tensor, second: Tensor) -> Tensor:
    zero_or_nan = (first + second) * 0
    masked = (first + zero_or_nan, second + zero_or_nan)
    first, second = (values - values.nanmean(1, keepdim=True) for values in masked)
    return (first * second).nansum(1) / (first.square().nansum(1) * second.square().nansum(1)).sqrt()
