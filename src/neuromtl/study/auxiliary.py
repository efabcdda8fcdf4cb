"""Finds the auxiliary tasks that are too rare for some training set of a study."""

from collections.abc import Iterator
from contextlib import suppress

import numpy as np

from neuromtl.data.cohort import Cohort
from neuromtl.errors import InputError
from neuromtl.fits import Split
from neuromtl.study.design import Design

#: The minimum number of unrelated training subjects of an auxiliary task, in all and in each class.
MIN_GROUP_COUNT = 4
MIN_CLASS_GROUP_COUNT = 2


def find_untrainable_tasks(cohort: Cohort, design: Design, splits: list[Split]) -> set[str]:
    """Return the names of the auxiliary tasks that a training set of ``splits`` or their inner splits cannot fit."""
    train = np.stack(list(_list_training_masks(cohort, design, splits)))
    group = cohort.subjects["group"].factorize()[0]

    def count_min_groups(mask: np.ndarray) -> int:
        return min(len(np.unique(group[rows])) for rows in train & mask)

    names = set()
    for task, target in zip(cohort.tasks, cohort.targets.T, strict=True):
        observed_mask = ~np.isnan(target)
        if task.auxiliary and (
            count_min_groups(observed_mask) < MIN_GROUP_COUNT
            or min(map(count_min_groups, task.kind.get_required_groups(target).values())) < MIN_CLASS_GROUP_COUNT
            or any(np.ptp(target[rows]) == 0 for rows in train & observed_mask)
        ):
            names.add(task.name)
    return names


def _list_training_masks(cohort: Cohort, design: Design, splits: list[Split]) -> Iterator[np.ndarray]:
    """Yield the ``[subject]`` training masks of ``splits`` and their inner splits, without early-stopping subjects."""
    fraction = design.model.validation_share()
    for split in splits:
        yield split.train
        # These errors concern scored tasks, and training raises them if the model needs such a split.
        with suppress(InputError):
            yield _remove_validation_subjects(cohort, design, split, fraction)
            for inner_split in design.cv.create_inner_splits(cohort, split) if split.role != "stacking" else ():
                yield _remove_validation_subjects(cohort, design, inner_split, fraction)


def _remove_validation_subjects(cohort: Cohort, design: Design, split: Split, fraction: float) -> np.ndarray:
    validation = design.cv.add_validation_mask(cohort, split, fraction).validation
    return split.train if validation is None else split.train & ~validation
