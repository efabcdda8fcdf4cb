"""Chooses the solver of ``model=centralized_ridge`` from the size of a study.

No property of the machine enters, so every shard and every resumed run makes the same choice.
"""

from dataclasses import dataclass
from typing import Literal

#: The exact solver's memory for each pair of rows: the Gram matrix, and the kernel, its factor and its inverse.
BYTES_PER_PAIR = 36
#: The largest memory for which the exact solver is considered.
MAX_EXACT_BYTES = 16 * 2**30
#: Up to this many subjects, the exact solver is fast enough, and its leave-one-out errors use all of them.
MAX_SMALL_COHORT_SIZE = 4000
#: The iterations of an inner and an outer fit together, for each square root of the number of rows.
ITERATIONS_PER_ROOT_ROW = 1.0
#: The time of a float32 operation in a thin product, and of a float64 one, relative to one in a Gram matrix.
THIN_PRODUCT_COST = 2.0
FLOAT64_COST = 3.0
#: A product with fewer vectors is limited by memory bandwidth, and takes as long as one with this many.
MIN_VECTOR_COUNT = 4


@dataclass(frozen=True)
class Workload:
    """The size of a study.

    Attributes:
        split_count: the number of outer training sets.
        inner_split_count: the number of inner training sets of each, under the iterative solver.
        permutation_count: the number of sets of targets, including the true one.
        shares_features: whether all splits read one feature matrix.
    """

    subject_count: int
    feature_count: int
    split_count: int
    inner_split_count: int
    permutation_count: int
    shares_features: bool


@dataclass(frozen=True)
class SystemSize:
    """The size of the regressions that have the same rows. Each has ``member_count`` coupled tasks."""

    row_count: int
    regression_count: int
    member_count: int
    alpha_count: int
    coupling_count: int


def estimate_exact_bytes(subject_count: int, systems: list[SystemSize]) -> int:
    return BYTES_PER_PAIR * max(subject_count, *(system.row_count for system in systems)) ** 2


def choose_solver(workload: Workload, systems: list[SystemSize]) -> Literal["exact", "iterative"]:
    """Return the solver with the lower estimated time, unless the cohort is small or too large for the exact one."""
    subject_count = workload.subject_count
    if subject_count <= MAX_SMALL_COHORT_SIZE:
        return "exact"
    if estimate_exact_bytes(subject_count, systems) > MAX_EXACT_BYTES:
        return "iterative"
    # Both costs are for one feature matrix.
    split_count = workload.split_count if workload.shares_features else 1
    exact_cost = float(subject_count**2 * workload.feature_count)
    iterative_cost = 0.0
    for system in systems:
        target_count = split_count * system.regression_count * workload.permutation_count
        inverse_count = system.alpha_count * system.coupling_count + 1
        exact_cost += FLOAT64_COST * inverse_count * system.row_count**2 * (system.row_count + 2 * target_count)
        vector_count = target_count * system.member_count * (1 + workload.inner_split_count * system.coupling_count) / 2
        product_cost = 4 * subject_count * workload.feature_count * max(MIN_VECTOR_COUNT, vector_count)
        iterative_cost += THIN_PRODUCT_COST * product_cost * ITERATIONS_PER_ROOT_ROW * system.row_count**0.5
    return "iterative" if iterative_cost < exact_cost else "exact"
