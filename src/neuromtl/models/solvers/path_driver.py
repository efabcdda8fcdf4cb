"""The policies of a regularisation path, for both back ends: relative gammas, floors, and where a path ends.

A path is a sequence of fits that differ only in gamma, in descending order. A back end passes ``PathStatistics`` to
``plan_paths``, and solves the fits of that ``PathSchedule`` that ``follow_path`` or ``BatchedPathDriver`` requests.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy import ndarray as Array
from torch import Tensor

from neuromtl.models.solvers.objective import RESIDUAL_FLOOR
from neuromtl.models.solvers.options import SolverOptions

#: Replaces ``RESIDUAL_FLOOR`` on a path with at least as many features as subjects.
WIDE_FLOOR = 0.2
#: The ``paper`` penalty is quadratic below this fraction of a typical weight, which keeps beta finite.
DISTANCE_FLOOR = 1e-7
#: The smallest floor, which a constant target gets. Its square is still a normal float32.
TINY = 1e-15


def compute_residual_floor(target_norm: Any, fraction: Any = RESIDUAL_FLOOR) -> Any:
    """Return ``fraction * target_norm``: the residual norm below which the square-root loss is made quadratic."""
    return (fraction * target_norm).clip(min=TINY)


def compute_distance_floor(target_norm: Any, row_count: Any) -> Any:
    """Return the distance from a task's weights to the task mean below which the ``paper`` penalty is quadratic."""
    return (DISTANCE_FLOOR * target_norm / row_count.clip(min=1) ** 0.5).clip(min=TINY)


class PathStatistics(NamedTuple):
    """Training set statistics: ``[fit, regression]``, or ``[regression]`` if the fits differ only in gamma.

    ``target_norm`` is that of the centred targets, and ``max_gamma`` the smallest gamma at which all weights are zero.
    ``variance``, ``[fit, 1]`` or a number, is the mean variance of the scaled features.
    """

    row_count: Array
    target_norm: Array
    max_gamma: Array
    variance: Array | float
    feature_count: int


class EndCondition(NamedTuple):
    """``[fit, regression]`` thresholds. A descent through gammas ends at the first fit whose regressions all meet them.

    Beyond that fit, a smaller gamma takes thousands of steps and changes too little to affect model selection.
    """

    max_squared_loss: Any
    min_nonzero_count: Any

    def is_met(self, index: Any, squared_loss: Any, nonzero_count: Any) -> Any:
        is_smoothed = squared_loss < self.max_squared_loss[index]
        return (is_smoothed & (self.min_nonzero_count[index] <= nonzero_count)).all(-1)


class PathSchedule(NamedTuple):
    """Each fit's absolute ``coupling``, and ``[fit, regression]`` ``gamma`` and ``floor`` (``compute_residual_floor``).

    ``gamma`` is ``gamma_factor * gamma_unit``, and ``gamma_factor`` is at least ``min_gamma_factor``.
    """

    gamma: Array
    floor: Array
    coupling: Array
    gamma_factor: Array
    gamma_unit: Array
    min_gamma_factor: Array | float
    row_count: Array
    has_root: bool

    def create_end_condition(self) -> EndCondition:
        """Return the thresholds to skip smaller gammas: every regression has a square-root loss below ``floor``.

        While the effective Lasso penalty can still decrease, each must also have a nonzero weight for every two rows.
        """
        can_decrease = (self.min_gamma_factor > 0) & (self.min_gamma_factor < WIDE_FLOOR * self.gamma_factor)
        max_squared_loss = self.floor**2 if self.has_root else np.zeros_like(self.floor)
        return EndCondition(max_squared_loss, can_decrease * self.row_count / 2)


def plan_paths(statistics: PathStatistics, options: SolverOptions, gamma: Array, coupling: Array) -> PathSchedule:
    """Convert the configured ``gamma`` (``[fit, 1]``) and ``coupling`` (``[fit, 1]`` or ``[1]``) to absolute values.

    With ``options.relative``, gamma is a fraction of ``max_gamma`` (per regression if ``options.separable``, else the
    largest), and a ``squared`` coupling a multiple of a task's sum of squares in one feature. If a regression then has
    no more rows than features (all rows count with that coupling), gamma is at least ``options.path_end``, and the loss
    is quadratic below ``max(WIDE_FLOOR, path_end / gamma)`` of the target norm. There the fit is a Lasso, whose penalty
    is thus at least ``path_end`` of its maximum. ``path_end=0`` disables both limits.
    """
    row_count, target_norm, max_gamma, variance, feature_count = statistics
    unit = np.ones(max_gamma.shape)
    min_gamma: Array | float = 0.0
    floor_fraction = np.full(gamma.shape, RESIDUAL_FLOOR)
    if options.relative:
        unit = max_gamma if options.separable else unit * max_gamma.max(-1, keepdims=True)
        total_row_count = row_count.sum(-1, keepdims=True)
        if options.form.penalty != "paper":
            coupling = coupling * (total_row_count / row_count.shape[-1] * variance)
        if options.path_end:
            pools_rows = (coupling > 0) & (options.form.penalty == "squared")
            is_wide = feature_count >= np.where(pools_rows, total_row_count, row_count.min(-1, keepdims=True))
            min_gamma = options.path_end * is_wide
            gamma = np.maximum(gamma, min_gamma)
            wide_fraction = np.maximum(WIDE_FLOOR, options.path_end / np.maximum(gamma, options.path_end))
            floor_fraction = np.where(is_wide, wide_fraction, floor_fraction)
    floor = compute_residual_floor(target_norm, floor_fraction)
    return PathSchedule(gamma * unit, floor, coupling, gamma, unit, min_gamma, row_count, options.form.root)


def follow_path[Fit](
    schedule: PathSchedule, solve: Callable[[Array, Array], tuple[Fit, Array, list[int]]]
) -> Iterator[Fit]:
    """Yield a fit for each descending gamma of ``schedule``. After the end condition, the last fit is repeated.

    ``solve(gamma, floor)`` returns the fit, and each regression's squared loss and number of nonzero weights.
    """
    fit_count = len(schedule.gamma)
    end_condition = schedule.create_end_condition() if fit_count > 1 else None
    for index in range(fit_count):
        fit, squared_loss, nonzero_count = solve(schedule.gamma[index], schedule.floor[index])
        if end_condition and end_condition.is_met(index, squared_loss, nonzero_count):
            yield from [fit] * (fit_count - index)
            return
        yield fit


class BatchedPathDriver:
    """Schedules many paths (fits in descending order of gamma) at once. ``path_index`` is each fit's path, sorted."""

    def __init__(self, schedule: PathSchedule, path_index: Tensor) -> None:
        self.path_index = path_index
        self.fit_index = torch.arange(len(path_index), device=path_index.device)
        self.ended_mask = torch.zeros_like(path_index, dtype=torch.bool)
        thresholds = (torch.from_numpy(values).to(path_index.device) for values in schedule.create_end_condition())
        self.end_condition = EndCondition(*thresholds)

    def iter_batches(self, concurrent: bool) -> Iterator[Tensor]:
        """Yield the indices of the fits to solve next: all if ``concurrent``, else one from each unfinished path."""
        if concurrent:
            yield self.fit_index
            return
        position = self.fit_index - torch.searchsorted(self.path_index, self.path_index)
        for number in range(int(position.max()) + 1):
            index = ((position == number) & (self.find_sources() == self.fit_index)).nonzero()[:, 0]
            if len(index):
                yield index

    def update(self, index: Tensor, finished_mask: Tensor, squared_loss: Tensor, nonzero_count: Tensor) -> Tensor:
        """Record which of the fits ``index`` end their path; return a mask of those whose path didn't end earlier."""
        self.ended_mask[index] = finished_mask & self.end_condition.is_met(index, squared_loss, nonzero_count)
        return self.find_sources()[index] == index

    def find_sources(self) -> Tensor:
        """Return ``[fit]``: each fit's index, or that of the earlier fit at which its path ended."""
        no_end = torch.full_like(self.fit_index, len(self.fit_index))
        path_end = no_end.scatter_reduce(0, self.path_index, self.fit_index.where(self.ended_mask, no_end), "amin")
        return self.fit_index.minimum(path_end[self.path_index])
