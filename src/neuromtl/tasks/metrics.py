"""Every metric, with each subject's influence on it, from which its standard error follows.

A subject's influence is the first-order change in a score that it causes; for AUROC this is DeLong's
placement value.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch


@dataclass(frozen=True)
class Sample:
    """A task's targets and predictions: the input of every metric.

    Attributes:
        target: ``[subject]`` or ``[repeat, subject]``.
        prediction: ``[repeat, subject]``, or ``[repeat, subject, class]`` for a multiclass task.
        predicted_class, tested_mask: ``[repeat, subject]``. The mask is None if every repeat tested every subject.
        decision: the model outputs without each fold's intercept and scale, in the shape of ``prediction``. None if
            one model made all predictions.
    """

    target: np.ndarray
    prediction: np.ndarray
    predicted_class: np.ndarray
    tested_mask: np.ndarray | None = None
    decision: np.ndarray | None = None

    @property
    def score(self) -> np.ndarray:
        """The values that Pearson's r and AUROC are computed from: ``decision`` if set, otherwise ``prediction``."""
        return self.prediction if self.decision is None else self.decision

    @property
    def shape(self) -> tuple[int, ...]:
        """The numbers of repeats and of subjects."""
        return self.predicted_class.shape

    @property
    def is_tested(self) -> np.ndarray:
        """The ``[repeat, subject]`` mask of tested subjects: ``tested_mask``, or all True if it is None."""
        return np.ones(self.shape, bool) if self.tested_mask is None else self.tested_mask

    @property
    def is_finite(self) -> np.ndarray:
        """The ``[repeat, subject]`` mask of finite predictions."""
        finite_mask = np.isfinite(self.prediction)
        return finite_mask.all(2) if finite_mask.ndim > 2 else finite_mask

    def take(self, subjects: np.ndarray) -> Self:
        return self._index(self.target[..., subjects], (slice(None), subjects))

    def select_repeat(self, repeat: int) -> Self:
        return self._index(np.broadcast_to(self.target, self.shape)[repeat], [repeat])

    def _index(self, target: np.ndarray, index: Any) -> Self:
        tested_mask = None if self.tested_mask is None else self.tested_mask[index]
        decision = None if self.decision is None else self.decision[index]
        return type(self)(target, self.prediction[index], self.predicted_class[index], tested_mask, decision)

    def split_classes(self) -> list[Self]:
        """Return a one-vs-rest sample for each class of a multiclass task, and an empty list for another kind."""
        return [
            type(self)(
                (self.target == index) * 1.0,
                self.prediction[..., index],
                self.predicted_class == index,
                self.tested_mask,
                self.score[..., index],
            )
            for index in range(self.prediction.shape[2] if self.prediction.ndim > 2 else 0)
        ]


#: ``[repeat]`` scores, ``[repeat, subject]`` influences, and the number of subjects that limits the precision.
RepeatScores = tuple[np.ndarray, np.ndarray, int]
Metric = Callable[[Sample], RepeatScores]


def subtract_mean(values: np.ndarray) -> np.ndarray:
    # Shifting first makes a constant exactly zero, where its mean would leave rounding errors to correlate.
    with np.errstate(invalid="ignore"):
        values = values - values[..., :1]
        return values - values.mean(-1, keepdims=True)


def count_below(values: np.ndarray, mask: np.ndarray | None = None) -> np.ndarray:
    """Return, for each of the ``[..., subject]`` ``values``, how many within ``mask`` are smaller. A tie counts 0.5."""
    ordered = torch.tensor(values if mask is None else np.where(mask, values, np.inf)).contiguous().sort().values
    queries = torch.tensor(values).contiguous()
    return (torch.searchsorted(ordered, queries) + torch.searchsorted(ordered, queries, right=True)).numpy() / 2


def _average_subjects(values: np.ndarray, mask: np.ndarray | None = None) -> RepeatScores:
    mask = np.ones(values.shape[1], bool) if mask is None else mask
    count = mask.sum(-1, keepdims=True)
    mean = (values * mask).sum(1, keepdims=True) / count
    return mean[:, 0], (values - mean) * mask / count, int(count.min())


def _average_classes(metric: Metric, sample: Sample) -> RepeatScores:
    scores = [metric(class_sample) for class_sample in sample.split_classes() if class_sample.target.any()]
    values, influences, sizes = zip(*scores, strict=True)
    return np.mean(values, 0), np.mean(influences, 0), min(sizes)


def compute_accuracy(sample: Sample) -> RepeatScores:
    return _average_subjects(sample.predicted_class == sample.target)


def compute_sensitivity(sample: Sample) -> RepeatScores:
    return _average_subjects(sample.predicted_class, sample.target == 1)


def compute_specificity(sample: Sample) -> RepeatScores:
    return _average_subjects(~sample.predicted_class, sample.target == 0)


def compute_balanced_accuracy(sample: Sample) -> RepeatScores:
    if sample.prediction.ndim > 2:
        return _average_classes(compute_sensitivity, sample)
    cases = compute_sensitivity(sample)
    controls = compute_specificity(sample)
    return (cases[0] + controls[0]) / 2, (cases[1] + controls[1]) / 2, min(cases[2], controls[2])


def compute_auroc(sample: Sample) -> RepeatScores:
    if sample.prediction.ndim > 2:
        return _average_classes(compute_auroc, sample)
    is_case = sample.target == 1
    controls_below = count_below(sample.score, ~is_case) / (~is_case).sum(-1, keepdims=True)
    cases_below = count_below(sample.score, is_case) / is_case.sum(-1, keepdims=True)
    cases = _average_subjects(controls_below, is_case)
    controls = _average_subjects(1 - cases_below, ~is_case)
    return cases[0], cases[1] + controls[1], min(cases[2], controls[2])


def compute_pearson_r(sample: Sample) -> RepeatScores:
    x, y = (z / z.std(-1, keepdims=True) for z in map(subtract_mean, (sample.score, sample.target)))
    r = (x * y).mean(1).clip(-1, 1)
    return r, (x * y - r[:, None] * (x**2 + y**2) / 2) / x.shape[1], x.shape[1]


def compute_mae(sample: Sample) -> RepeatScores:
    return _average_subjects(np.abs(sample.prediction - sample.target))


def compute_r2(sample: Sample) -> RepeatScores:
    squared_error = (sample.prediction - sample.target) ** 2
    squared_deviation = subtract_mean(sample.target) ** 2
    total = squared_deviation.sum(-1, keepdims=True)
    unexplained = squared_error.sum(1, keepdims=True) / total
    return 1 - unexplained[:, 0], (unexplained * squared_deviation - squared_error) / total, squared_error.shape[1]
