"""Graph-based feature selection (Huang, Liu and Tan, section III-A)."""

import math
from typing import ClassVar

import torch
from pydantic import NonNegativeInt, PositiveFloat
from torch import Tensor

from neuromtl.configs import read_default
from neuromtl.data.cohort import Cohort
from neuromtl.data.regions.atlas import Regions
from neuromtl.errors import InputError
from neuromtl.features.base import EdgeProperties, Features, Selection


class GBFS(Features):
    """Selects the edges around those that are extreme in exactly one disorder's mean connectome.

    An edge is extreme if it lies more than ``alpha`` SDs from the mean over edges. A seed is extreme in one disorder's
    cases, and neither in another's nor in the pooled controls (Eqs. 1 and 2); if none is, ``alpha`` is lowered. Each
    end of a seed is expanded to its ``neighbours`` nearest regions, and every edge between the two sets is selected.
    """

    name: ClassVar[str] = "gbfs"

    alpha: PositiveFloat = read_default("features/gbfs", "alpha")
    neighbours: NonNegativeInt = read_default("features/gbfs", "neighbours")

    def describe_edges(self) -> EdgeProperties:
        return EdgeProperties(is_one_to_one=True, needs_same_regions=True)

    def check(self, cohort: Cohort) -> None:
        super().check(cohort)
        regions = cohort.regions
        if continuous := [task.name for task in cohort.tasks if not task.kind.is_classification]:
            raise InputError(
                f"features=gbfs compares cases with controls, but task {continuous[0]} is continuous. "
                "Use features=pearson."
            )
        if regions is None:
            raise InputError("features=gbfs needs connectomes, but the input is tabular. Use features=pearson.")
        if regions.centres is None and self.neighbours:
            raise InputError(
                f"features=gbfs needs the regions' coordinates for features.neighbours={self.neighbours}, but the "
                "cohort has none. Set data.atlas to an atlas with coordinates, or set features.neighbours=0."
            )

    def select(self, x: Tensor, targets: Tensor, regions: Regions | None) -> Selection:
        assert regions is not None
        highest, runner_up = self._compute_z_scores(x, targets)
        seeds = (highest > self.alpha) & (runner_up <= self.alpha)
        fallback = None
        if not seeds.any():
            # An edge is a seed for every alpha in [runner_up, highest).
            candidate_mask = highest > runner_up
            if not candidate_mask.any():
                raise InputError(
                    "GBFS finds no seed edge at any alpha: in a training set, no edge is more extreme in one task's "
                    "cases than in the controls and in all other cases. Check the targets, or use features=pearson."
                )
            top = highest[candidate_mask].max()
            seeds = candidate_mask & (highest == top)
            alpha = _find_short_decimal(float(runner_up[seeds].min()), float(top))
            fallback = (
                f"GBFS finds no seed edge at features.alpha={self.alpha:g}. "
                f"The largest value that gives some is features.alpha={alpha}."
            )
        return Selection(self._expand_seeds(seeds, regions), fallback)

    @staticmethod
    def _compute_z_scores(x: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Return each edge's largest |z| in any task's mean case connectome, and in other tasks' cases or controls."""
        cases = targets == 1
        controls = (targets == 0).any(1) & ~cases.any(1)
        if not controls.any():
            raise InputError(
                "features=gbfs needs a training subject with target 0 in some task and 1 in none; found none. "
                "Use features=pearson."
            )
        groups = torch.cat([cases, controls[:, None]], 1).T.to(x)
        means = (groups @ x / groups.sum(1, keepdim=True).clamp(min=1)).double().cpu()
        z = (means - means.mean(1, keepdim=True)).abs() / means.std(1, keepdim=True, correction=0)
        z = z.nan_to_num(0.0)
        highest, disorder = z[:-1].max(0)
        return highest, z.scatter(0, disorder[None], 0.0).amax(0)

    def _expand_seeds(self, seeds: Tensor, regions: Regions) -> Tensor:
        adjacency = torch.eye(len(regions))
        if self.neighbours:
            centres = torch.tensor(regions.centres, dtype=torch.float64)
            distances = (centres[:, None] - centres).norm(dim=2).fill_diagonal_(-1)
            adjacency.scatter_(1, distances.argsort(dim=1, stable=True)[:, : self.neighbours + 1], 1.0)
        first, second = (torch.from_numpy(end) for end in regions.get_edge_endpoints())
        pair_counts = adjacency[first[seeds]].T @ adjacency[second[seeds]]
        return ((pair_counts + pair_counts.T)[first, second] > 0).nonzero()[:, 0]


def _find_short_decimal(low: float, high: float) -> float:
    """Return a number with few decimals that is just below ``high`` and at least ``low``."""
    values = ((math.ceil(high * 10**digits) - 1) / 10**digits for digits in range(2, 16))
    return next((value for value in values if value >= low), low)
