"""Estimates of a study's fit count, memory and relative run times, from its settings and before any allocation."""

from math import prod
from typing import NamedTuple

import numpy as np

from neuromtl.data.cohort import Cohort
from neuromtl.data.readers.limits import get_physical_memory
from neuromtl.errors import InputError
from neuromtl.fits import Split
from neuromtl.models.base import FeatureSetModel, LeaveOutModel
from neuromtl.models.linear.ridge import Regression
from neuromtl.models.networks.base import NetworkModel
from neuromtl.statistics.permutations import is_permuted
from neuromtl.study.design import Design
from neuromtl.study.fitting.chunks import FIT_ROW_BYTES, SCORE_COPIES
from neuromtl.study.fitting.selection import (
    needs_inner_folds,
    uses_iterative_solver,
    uses_leave_out_scores,
    uses_one_inner_fold,
)
from neuromtl.study.fitting.table import count_seeds

MAX_CANDIDATES = 10_000
#: The time of a permutation relative to its fold's, for a model that solves all permutations with one matrix product.
BATCHED_PERMUTATION_COST = 0.002
#: The peak number of float64 copies of the permuted targets in the permutation test.
TARGET_COPIES = 8


class Workload(NamedTuple):
    """A study's approximate fit count, its peak bytes for targets and scores, and its time in independent fits."""

    fit_count: int
    score_bytes: int
    cost: float


#: A study that reaches any of these values is announced as large.
LARGE_WORKLOAD = Workload(fit_count=500_000, score_bytes=2**31, cost=20_000)


def check_grid_size(design: Design) -> None:
    """Raise ``InputError`` if the model's grid exceeds ``MAX_CANDIDATES``, without creating the grid."""
    model = design.model
    axes = model.get_axes() if isinstance(model, NetworkModel) else {key: getattr(model, key) for key in model.tunable}
    sizes = {key: len(values) for key, values in axes.items() if isinstance(values, tuple) and len(values) > 1}
    if prod(sizes.values()) > MAX_CANDIDATES:
        factors = " x ".join(f"{size:,} model.{key}" for key, size in sizes.items())
        raise InputError(
            f"The grid of {factors} has {prod(sizes.values()):,} candidates; expected at most {MAX_CANDIDATES:,}. "
            "List fewer values."
        )


def estimate_split_cost(design: Design, split: Split) -> float:
    """Return the training time of ``split`` with its permutations, relative to an outer fold without any."""
    is_batched = (
        isinstance(design.model, LeaveOutModel | Regression | FeatureSetModel) and not design.features.is_selector
    )
    is_batched &= not uses_iterative_solver(design)
    return 1 + is_permuted(split) * design.permutations * (BATCHED_PERMUTATION_COST if is_batched else 1)


def estimate_workload(cohort: Cohort, design: Design, splits: list[Split], lesion_count: int) -> Workload:
    """Return the size of the study. Its memory excludes the features and batches of fits, within ``memory_gb``."""
    candidate_count = len(design.features.get_variants()) * len(design.model.grid())
    has_one_inner_split = uses_leave_out_scores(design) or uses_one_inner_fold(cohort, design, splits[0])
    inner_split_count = 1 if has_one_inner_split else design.cv.inner_folds
    inner_candidate_count = candidate_count * needs_inner_folds(design, cohort.tasks)
    fits_per_fold = count_seeds(design) * (1 + inner_split_count * inner_candidate_count)
    lesion_fold_count = lesion_count * sum(split.role == "score" for split in splits)
    fold_count = len(splits) + design.permutations * sum(map(is_permuted, splits)) + lesion_fold_count
    cost = sum(estimate_split_cost(design, split) for split in splits) + lesion_fold_count

    score_count = max(1, inner_candidate_count) * int(np.isfinite(cohort.targets).sum())
    fold_bytes = 8 * score_count * (SCORE_COPIES + count_seeds(design) - 1) + FIT_ROW_BYTES * fits_per_fold
    # Permutations train in batches within ``memory_gb``, but the permutation test holds all of them.
    score_bytes = fold_bytes + design.permutations * TARGET_COPIES * 8 * cohort.targets.size
    return Workload(fold_count * fits_per_fold, score_bytes, cost * fits_per_fold)


def check_workload(workload: Workload, design: Design) -> str | None:
    """Return a note on the size of a large study, or None. Raise ``InputError`` if it exceeds the physical memory."""
    settings = (
        f"permutations={design.permutations}, ensemble={design.ensemble} and a grid of {len(design.model.grid()):,}"
    )
    size = f"about {workload.fit_count:,} fits and {workload.score_bytes / 2**30:,.1f} GiB for their scores"
    memory = get_physical_memory()
    if workload.score_bytes > memory:
        raise InputError(
            f"With {settings}, this study needs {size}, but this machine has {memory / 2**30:,.1f} GiB. "
            "Reduce one of these settings; permutations=1000 resolves p-values down to 0.001."
        )
    if all(value < limit for value, limit in zip(workload, LARGE_WORKLOAD, strict=True)):
        return None
    return f"This study is large: {size}, besides the features. Its progress will show the time left."
