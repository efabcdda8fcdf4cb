"""The statistics of one training set and its targets, which all of its paths share."""

from collections.abc import Sequence
from itertools import accumulate

import numpy as np
from numpy import ndarray as Array

from neuromtl.models.scaling import CONSTANT_TOLERANCE
from neuromtl.models.solvers.coordinate_descent import passes
from neuromtl.models.solvers.objective import RESIDUAL_FLOOR, ObjectiveForm
from neuromtl.models.solvers.path_driver import TINY, PathStatistics

#: Row counts are padded to a multiple of this, to fill the SIMD registers.
SIMD_LANES = 16


class TrainingSet:
    """Feature means and scales of ``[subject, feature]`` ``x``; ``rows[regression]`` indexes its training rows.

    Unless ``is_shared`` by several targets, they are computed in ``correlate_targets``, which saves a pass over ``x``.
    """

    def __init__(self, x: Array, rows: list[Array], standardize: bool, is_shared: bool = True) -> None:
        self.x = x
        self.standardize = standardize
        self.is_shared = is_shared
        self.rows = np.concatenate(rows)
        self.row_counts = list(map(len, rows))
        self.padded_row_counts = [-(-count // SIMD_LANES) * SIMD_LANES for count in self.row_counts]
        self.bounds = np.array([0, *accumulate(self.row_counts)])
        if is_shared:
            self._compute_scales(None)

    def _compute_scales(self, y: Array | None) -> Array:
        x = self.x
        self.mean = np.zeros((len(self.row_counts), x.shape[1]))
        self.inverse_scale = np.zeros(x.shape[1])
        correlations = np.zeros((0 if y is None else len(y), x.shape[1]))
        inputs = (x, self.rows, self.bounds, self.standardize, CONSTANT_TOLERANCE)
        self.variance = passes.compute_scales(*inputs, self.mean, self.inverse_scale, y, correlations)
        self.rounded_mean = self.mean.astype(x.dtype, copy=False)
        return correlations.astype(x.dtype, copy=False)

    def correlate_targets(self, y: Array) -> Array:
        """Return ``correlate`` of every regression's centred targets ``y``."""
        return self.correlate(0, y) if self.is_shared else self._compute_scales(y)

    def correlate(self, first_block: int, residual: Array) -> Array:
        """Return ``[regression, feature]`` ``|scaled feature . residual|``, starting at regression ``first_block``."""
        out = np.empty((len(residual), self.x.shape[1]), self.x.dtype)
        mean = self.rounded_mean[first_block:]
        passes.correlate(self.x, self.rows, self.bounds[first_block:], mean, self.inverse_scale, residual, out)
        return out


class CentredTargets:
    """A training set with each regression's targets. ``y`` is ``[regression, row]``, centred and padded with zeros."""

    def __init__(self, data: TrainingSet, targets: Sequence[Array]) -> None:
        self.data = data
        self.y = np.zeros((len(targets), max(data.padded_row_counts)))
        self.mean = np.empty(len(targets))
        self.norm = np.empty(len(targets))
        passes.centre_targets(np.concatenate(targets, dtype=float), data.bounds, self.y, self.mean, self.norm)
        self.residual_floors = [max(RESIDUAL_FLOOR * norm, TINY) for norm in self.norm.tolist()]
        self.correlations = data.correlate_targets(self.y)

    def compute_max_gammas(self, form: ObjectiveForm) -> list[float]:
        """Return each regression's smallest gamma at which all weights are zero."""
        correlations = np.linalg.norm(self.correlations, axis=0, keepdims=True) if form.grouped else self.correlations
        maxima = correlations.max(1).tolist() * (len(self.y) // len(correlations))
        if not form.root:
            return maxima
        return [maximum / max(norm, TINY) for maximum, norm in zip(maxima, self.norm.tolist(), strict=True)]

    def compute_statistics(self, form: ObjectiveForm) -> PathStatistics:
        data = self.data
        max_gamma = np.array(self.compute_max_gammas(form))
        return PathStatistics(np.array(data.row_counts), self.norm, max_gamma, data.variance, data.x.shape[1])
