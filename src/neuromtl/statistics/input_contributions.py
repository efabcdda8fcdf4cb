"""What each input of a study contributes to its held-out scores."""

import re
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from neuromtl.statistics.results import InputContribution, nan_to_none
from neuromtl.statistics.scoring import TaskScorer

#: The start of the name of a view of an input after the first.
INPUT_PREFIX = re.compile(r"input (\d+) ")


def score_inputs(scorer: TaskScorer, view_scores: Mapping[str, np.ndarray]) -> list[InputContribution]:
    """Return each input's contribution, from each view's ``[subject, class]`` part of the first repeat's scores.

    The list is empty for one input. A part is NaN for a subject who was not tested.
    """
    parts: dict[int, np.ndarray] = {}
    for name, values in view_scores.items():
        number = int(match[1]) if (match := INPUT_PREFIX.match(name)) else 1
        parts[number] = parts.get(number, 0) + values
    if len(parts) < 2:
        return []
    sample = scorer.sample.select_repeat(0)
    total = np.sum(list(parts.values()), 0)
    centred = total - np.nanmean(total, 0)

    def create_scorer(values: np.ndarray) -> TaskScorer:
        return replace(scorer, sample=replace(sample, decision=values.reshape(sample.prediction.shape)))

    combined = create_scorer(total).sample
    contributions = []
    for number, part in parts.items():
        alone = create_scorer(part)
        _, gain = create_scorer(total - part).score_change(combined)
        with np.errstate(invalid="ignore", divide="ignore"):
            fraction = np.nansum(part * centred) / np.nansum(centred**2)
        score = alone.compute_interval(alone.primary_estimate)
        contributions.append(InputContribution(number, score, gain, nan_to_none(fraction)))
    return contributions
