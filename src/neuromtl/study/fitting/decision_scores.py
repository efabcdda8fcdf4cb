"""Decision scores, ``(model output - origin) / unit`` within each fold, from which r and AUROC are computed.

Each fold has its own model. A fold that holds out high targets trains on low ones, and one that holds out the
subjects who fit best shrinks its predictions most. Pooled as they are, a weak model's predictions therefore score
far below the final model. A decision score has the fold's intercept and scale removed, using training subjects only.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from neuromtl.statistics.baselines import CONSTANT_TOLERANCE
from neuromtl.tasks import Task

#: The lower bound of the unit, as a fraction of the SD of the training subjects' own scores.
MIN_UNIT_FRACTION = 0.01
#: Outputs are discrete if two of them are equal with a higher probability.
MAX_TIE_PROBABILITY = 0.08


def average_by_task(values: Tensor, task: Tensor, task_count: int) -> Tensor:
    """Return the ``[permutation, task]`` means of ``[permutation, prediction]`` values with task indices ``task``."""
    sums = values.new_zeros(len(values), task_count).index_add_(1, task, values)
    return sums / task.bincount(minlength=task_count)


def find_discrete_outputs(outputs: Tensor, task: Tensor, tasks: Sequence[Task]) -> Tensor:
    """Return the ``[permutation, task]`` mask of classification tasks whose outputs often tie.

    ``outputs`` is ``[permutation, prediction]``, with task indices ``task``. Tied outputs, like a tree's, must not be
    shifted: a shift that depends on a fold's training labels breaks ties between folds in favour of the test label.
    """
    is_discrete = torch.zeros(len(outputs), len(tasks), dtype=torch.bool)
    for index in (index for index, column in enumerate(tasks) if column.kind.is_classification):
        ordered = outputs[:, task == index].sort().values
        tie_counts = torch.searchsorted(ordered, ordered, right=True) - torch.searchsorted(ordered, ordered) - 1
        is_discrete[:, index] = tie_counts.double().mean(1) > MAX_TIE_PROBABILITY * (ordered.shape[1] - 1)
    return is_discrete


def fit_score_scale(
    training_scores: Tensor, task: Tensor, task_count: int, held_out_std: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Return ``(mean, divisor)``, each ``[permutation, task]``, to standardise outputs. Divisor is inf if constant.

    Args:
        training_scores: ``[permutation, prediction]``, the fold's model applied to its training subjects.
        task: ``[prediction]`` task indices.
        held_out_std: ``[permutation, task]``, the SD of the training subjects' held-out scores. Where it is None,
            zero or undefined, the divisor is the SD of ``training_scores``.
    """
    origin = average_by_task(training_scores, task, task_count)
    std = average_by_task((training_scores - origin[:, task]).square(), task, task_count).sqrt()
    tolerance = CONSTANT_TOLERANCE * origin.abs()
    unit = std
    if held_out_std is not None:
        is_usable = held_out_std.isfinite() & (held_out_std > tolerance)
        unit = held_out_std.maximum(MIN_UNIT_FRACTION * std).where(is_usable, std)
    return origin, unit.masked_fill(std <= tolerance, torch.inf)


def compute_left_out_means(targets: Tensor, groups: Tensor) -> Tensor:
    """Return the ``[permutation, subject]`` mean of ``targets`` outside each subject's family index in ``groups``."""
    group_sums = targets.new_zeros(len(targets), int(groups.max()) + 1).index_add_(1, groups, targets)
    other_counts = len(groups) - groups.bincount()[groups]
    return (targets.sum(1, keepdim=True) - group_sums[:, groups]) / other_counts
