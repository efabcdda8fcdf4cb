"""The table of results that either back end fills in."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from neuromtl.models.base import Problem


class FitResults:
    """The results of a problem's fits, on the CPU. Each tensor's first axis, and each dictionary's key, is the fit.

    Attributes:
        gap: the duality gap, relative to the objective.
        floored: whether a regression fits so closely that its square-root loss is smoothed (``RESIDUAL_FLOOR``).
        objectives: the objective at each convergence check, possibly followed by NaN.
        loaders: functions that return a fit's parameters. They are lazy because few fits' parameters are read.
    """

    def __init__(self, problem: Problem) -> None:
        self.scores = problem.create_empty_scores()
        self.gap = torch.zeros(len(problem.fits), dtype=torch.float64)
        self.floored = torch.zeros(len(problem.fits), dtype=torch.bool)
        self.converged = torch.zeros_like(self.floored)
        self.step_count = torch.zeros(len(problem.fits), dtype=torch.long)
        self.nonzero_count = torch.zeros(len(problem.fits), len(problem.tasks), dtype=torch.long)
        self.objectives: dict[int, Sequence[float]] = {}
        self.loaders: dict[int, Callable[[], dict[str, Tensor]]] = {}

    def copy_fits(self, sources: Tensor, destinations: Tensor) -> None:
        for values in (self.scores, self.gap, self.floored, self.converged, self.step_count, self.nonzero_count):
            values[destinations] = values[sources]
        for source, destination in zip(sources.tolist(), destinations.tolist(), strict=True):
            self.objectives[destination] = self.objectives[source]
            self.loaders[destination] = self.loaders[source]

    def stack_objectives(self) -> Tensor:
        """Return ``[fit, check]``: the objective at each convergence check, padded with NaN."""
        curves = np.full((len(self.gap), max(map(len, self.objectives.values()))), np.nan)
        for index, objectives in self.objectives.items():
            curves[index, : len(objectives)] = objectives
        return torch.from_numpy(curves)
