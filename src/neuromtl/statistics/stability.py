"""Whether the Haufe patterns of models trained on two disjoint halves of a cohort agree by more than chance.

Their correlation is no evidence in itself: any model's output follows the connectomes' principal components, so two
models of noise can have much the same pattern. The test asks whether each half's pattern agrees with the other half's
covariances of edges with the target. Permuting that half's targets gives an exact null without training again.
"""

import numpy as np

from neuromtl.data.cohort import Cohort
from neuromtl.statistics.permutations import shuffle_targets

SHUFFLE_COUNT = 99


def compute_stability_p_values(
    cohort: Cohort, masks: list[np.ndarray], projections: list[np.ndarray], seed: int
) -> np.ndarray:
    """Return ``[task]`` permutation p-values that each cohort half's Haufe pattern predicts the other's targets.

    Each half has a ``[subject]`` mask and ``[task, subject]`` projections: every subject's edges weighted by the
    pattern learned from that half. The larger of the two halves' p-values is returned.
    """
    side = masks[0] + 2 * masks[1]
    targets = np.nan_to_num(shuffle_targets(cohort, side, side, SHUFFLE_COUNT, seed), copy=False)
    p_values = []
    for projection, other_mask in zip(projections, masks[::-1], strict=True):
        agreement = np.einsum("lst,ts->lt", targets, projection * other_mask)
        # An undefined agreement counts against the pattern.
        p_values.append(np.mean(~(agreement < agreement[0] - 1e-12 * np.abs(agreement[0])), 0))
    return np.max(p_values, 0)
