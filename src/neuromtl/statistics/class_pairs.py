"""One-versus-one AUROCs of a multiclass task."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import combinations

import numpy as np

from neuromtl.statistics.estimates import Estimate
from neuromtl.statistics.results import ClassPairScore
from neuromtl.statistics.scoring import TaskScorer


def score_class_pairs(scorer: TaskScorer, labels: Sequence[str]) -> list[ClassPairScore]:
    """Return the AUROC of each pair of the classes ``labels``, among the tested subjects of those two classes.

    It is the mean of the two AUROCs that the two classes' scores give (Hand and Till, 2001).
    """
    samples = dict(zip(labels, scorer.sample.split_classes(), strict=True))
    scores = []
    for first, second in combinations(labels, 2):
        pair_mask = scorer.sample.is_tested & (samples[first].target + samples[second].target == 1)
        forward, backward = (
            scorer.estimate("auroc", replace(samples[label], tested_mask=pair_mask)) for label in (first, second)
        )
        mean = Estimate(
            (forward.value + backward.value) / 2, (forward.influence + backward.influence) / 2, forward.size
        )
        subject_mask = np.any(pair_mask, 0)
        interval = replace(scorer.uncertainty, tested_mask=subject_mask).compute_interval(mean, "auroc")
        scores.append(ClassPairScore(int(subject_mask.sum()), first, second, interval))
    return scores
