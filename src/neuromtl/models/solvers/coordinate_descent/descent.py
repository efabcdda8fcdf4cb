"""Solves at one gamma in rounds: add the features that violate the KKT conditions, then descend on the working set."""

from collections.abc import Callable
from functools import partial
from math import isfinite
from operator import lt

import numpy as np
from numpy import ndarray as Array
from numpy.typing import DTypeLike

from neuromtl.kernels.numba_compilation import allocate_aligned
from neuromtl.models.solvers.coordinate_descent import newton, passes, sweeps
from neuromtl.models.solvers.coordinate_descent.training_set import CentredTargets
from neuromtl.models.solvers.options import FLOOR_TOLERANCE_FACTOR, WORKING_SET_KKT_RATIO

#: A round adds about this many features to the working set, plus one for each feature with a nonzero weight.
WORKING_SET_GROWTH = 60
#: While violating features remain outside the working set, a round reduces the gap by this factor only.
PARTIAL_GAP_FACTOR = 0.1
#: Limits a round, because a fit that reaches the residual floor may stop earlier, which is checked between rounds.
MAX_ROUND_STEPS = 600
#: Newton steps replace the sweeps after this many sweeps per row, and no fewer than ``MIN_SWEEPS_BEFORE_NEWTON``.
SWEEPS_PER_ROW_BEFORE_NEWTON = 3
MIN_SWEEPS_BEFORE_NEWTON = 600
#: A Newton step factorises a ``[row, row]`` matrix, so none is taken above this row count.
MAX_NEWTON_ROWS = 3000


class WorkingSetSolver:
    """Solves the sparse regressions in the slice ``blocks`` by coordinate descent on a growing subset of features."""

    def __init__(
        self, targets: CentredTargets, blocks: slice, terms: sweeps.ObjectiveTerms, dtype: type, initial: Array | None
    ) -> None:
        self.data = targets.data
        self.blocks = blocks
        self.terms = terms
        row_counts = self.data.padded_row_counts[blocks]
        self.lengths = tuple(row_counts) if len(row_counts) <= 2 else np.array(row_counts)
        self.correlations = targets.correlations[blocks]
        self.squared_floors = [floor**2 for floor in targets.residual_floors[blocks]]
        self.size = 0
        self._allocate(min(4 * WORKING_SET_GROWTH, self.data.x.shape[1]), targets.y[blocks, : max(row_counts)], dtype)
        if initial is not None and initial[blocks].any():
            features = np.flatnonzero(initial[blocks].any(0))
            self._add_features(features)
            self.weights[: self.size] = initial[blocks, features].T
            self.residual -= np.einsum("mt,mtr->tr", self.weights[: self.size], self.columns[: self.size])
            self.correlations = self.data.correlate(blocks.start, self.residual)
        elif self.data.x.shape[1] <= 2 * WORKING_SET_GROWTH:
            # Selecting among so few features would take longer than sweeping all of them.
            self._add_features(np.arange(self.data.x.shape[1]))

    def _allocate(self, capacity: int, y: Array, dtype: DTypeLike) -> None:
        """Allocate ``capacity`` columns, and set ``self.y`` and ``self.residual`` to ``y``."""
        buffer = allocate_aligned((2 + capacity, *y.shape), dtype)
        buffer[:2] = y
        self.y: Array = buffer[0]
        self.residual: Array = buffer[1]
        self.columns: Array = buffer[2:]
        self.features = np.empty(capacity, np.int64)
        self.weights = np.zeros((capacity, len(y)))
        self.norms = np.empty((capacity, len(y)))

    def _add_features(self, features: Array) -> None:
        data = self.data
        added = slice(self.size, self.size + len(features))
        if added.stop > len(self.features):
            old_buffers = (self.features, self.columns, self.weights, self.norms)
            residual = self.residual
            self._allocate(min(2 * added.stop, data.x.shape[1]), self.y, self.y.dtype)
            self.residual[:] = residual
            for old, new in zip(old_buffers, (self.features, self.columns, self.weights, self.norms), strict=True):
                new[: self.size] = old[: self.size]
        self.features[added] = features
        self.size = added.stop
        source = (data.x, data.rows, data.bounds[self.blocks.start :], data.mean[self.blocks], data.inverse_scale)
        passes.gather(*source, features, self.columns[added], self.norms[added])

    def _descend(self, tolerance: float, max_steps: int, descend: Callable = sweeps.descend) -> sweeps.DescentResult:
        arrays = (self.columns, self.lengths, self.norms, self.y, self.weights[: self.size], self.residual)
        return descend(*arrays, self.terms, tolerance, max_steps)

    def _run_round(self, tolerance: float, max_steps: int, is_cancelled: Callable[[], bool]) -> sweeps.DescentResult:
        row_count = int(sum(self.lengths))
        round_steps = min(max_steps - self.step_count, MAX_ROUND_STEPS)
        newton_start = max(MIN_SWEEPS_BEFORE_NEWTON, min(SWEEPS_PER_ROW_BEFORE_NEWTON * row_count, max_steps // 2))
        if self.step_count < newton_start or row_count > MAX_NEWTON_ROWS or self.terms.grouped or not self.terms.gamma:
            return self._descend(tolerance, round_steps)
        self.y = self.y.astype(float, copy=False)
        self.residual = self.residual.astype(float, copy=False)
        self.columns = self.columns[: self.size].astype(float, copy=False)
        self.features = self.features[: self.size]
        return self._descend(tolerance, round_steps, partial(newton.descend, is_cancelled=is_cancelled))

    def solve(self, gamma: float, tolerance: float, max_steps: int, is_cancelled: Callable[[], bool]) -> None:
        """Update the weights, and set ``step_count``, ``objectives``, ``gap``, ``converged`` and ``floored``."""
        self.terms = terms = sweeps.ObjectiveTerms(gamma, *self.terms[1:])
        self.step_count = 0
        self.objectives: list[float] = []
        gradients = np.empty(self.data.x.shape[1])
        _, objective, penalty, inner_product, max_inside, self.gap = self._descend(0.0, 0)
        while True:
            max_outside = 0.0
            if self.size < len(gradients):
                max_outside = passes.compute_gradient_norms(
                    self.correlations, terms.loss_weight, terms.grouped, self.features[: self.size], gradients
                )
                if not isfinite(max_outside):
                    self.gap = np.nan
                elif max_outside > max_inside:
                    self.gap = sweeps.compute_gap(terms, objective, penalty, inner_product, max_outside)
            self.objectives.append(objective)
            self.floored = any(map(lt, terms.squared_loss.tolist(), self.squared_floors)) and bool(terms.floor[0])
            target_gap = tolerance * (FLOOR_TOLERANCE_FACTOR if self.floored else 1.0)
            self.converged = self.gap <= target_gap
            if self.converged or self.step_count >= max_steps or not isfinite(self.gap) or is_cancelled():
                return
            min_gradient = WORKING_SET_KKT_RATIO * gamma
            if max_outside > min_gradient:
                capacity = WORKING_SET_GROWTH + np.count_nonzero(self.weights[: self.size]) // len(self.y)
                added, threshold = passes.select_features(gradients, min_gradient, max_outside, capacity)
                self._add_features(added)
                if threshold > gamma:
                    target_gap = max(target_gap, PARTIAL_GAP_FACTOR * self.gap)
            result = self._run_round(target_gap, max_steps, is_cancelled)
            steps, objective, penalty, inner_product, max_inside, self.gap = result
            self.step_count += max(1, steps)
            if self.size < len(gradients):
                self.correlations = self.data.correlate(self.blocks.start, self.residual)

    def write_weights(self, weights: Array, intercept: Array) -> None:
        """Write to the zeros in ``[regression, feature]`` ``weights``; shift ``intercept`` to uncentred features."""
        arrays = (self.weights, self.features[: self.size], self.data.mean, self.data.inverse_scale)
        passes.write_weights(*arrays, self.blocks.start, weights, intercept)

    def extract_weights(self) -> list[tuple[Array, Array, float]]:
        return [
            passes.extract_weights(self.weights, task, self.features[: self.size], mean, self.data.inverse_scale)
            for task, mean in enumerate(self.data.mean[self.blocks])
        ]
