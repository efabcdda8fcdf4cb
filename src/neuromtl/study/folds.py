"""Training and test splits. The rows of one group (a family, a duplicated scan) are on one side of every split."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import compress
from typing import Annotated, ClassVar

import numpy as np
import pandas as pd
from pydantic import Field

from neuromtl.components import Component
from neuromtl.configs import read_default
from neuromtl.data.cohort import Cohort
from neuromtl.data.participants.tables import parse_label
from neuromtl.data.participants.task_keys import Cells, format_values
from neuromtl.errors import InputError
from neuromtl.fits import Split, derive_seed
from neuromtl.study.stratification import assign_balanced_folds
from neuromtl.tasks import Task, group_by_name

#: The minimum number of groups of each class or task in either half of the stability analysis.
MIN_HALF_GROUP_COUNT = 8
#: The minimum mean number of groups in a joint stratum of several targets. Only ties make repeats differ.
MIN_STRATUM_SIZE = 4


def assign_folds(
    targets: np.ndarray, tasks: tuple[Task, ...], groups: np.ndarray, fold_count: int, seed: int
) -> np.ndarray:
    """Return ``[subject]`` fold indices, stratified by ``[subject, task]`` ``targets``, keeping ``groups`` whole.

    Site is not balanced. That would repeat each site's chance excess of cases in its training and test subjects, and
    a model that recognises sites would then score above chance on noise.

    Groups are sorted by stratum and assigned round-robin. scikit-learn's ``StratifiedGroupKFold`` balances one label
    only, and takes a second for each split of a large cohort.

    Subjects with a scored target get the folds that they would have without auxiliary tasks. The others follow their
    group, or are stratified separately.
    """
    task_mask = np.array([not task.auxiliary for task in tasks], bool)
    if task_mask.all():
        return _assign_stratified_folds(targets, tasks, groups, fold_count, seed)
    group = pd.factorize(groups)[0]
    group_folds = np.full(group.max() + 1, -1)
    for columns in (task_mask, np.ones_like(task_mask)):
        rows = group_folds[group] < 0
        if not columns.all():
            rows &= np.isfinite(targets[:, columns]).any(1)
        if rows.any():
            group_folds[group[rows]] = _assign_stratified_folds(
                targets[rows][:, columns], tuple(compress(tasks, columns)), group[rows], fold_count, seed
            )
    return group_folds[group]


def _assign_stratified_folds(
    targets: np.ndarray, tasks: tuple[Task, ...], groups: np.ndarray, fold_count: int, seed: int
) -> np.ndarray:
    rng = np.random.default_rng(seed)
    group = pd.factorize(groups)[0]
    task_columns = [columns[0] for _, columns in group_by_name(tasks)]
    # Sorting balances only its leading keys, which is enough unless subjects have several targets.
    needs_balancing = group.max() >= fold_count and np.isfinite(targets[:, task_columns]).sum(1).max() > 1
    order = sort_groups_by_stratum(targets, tasks, group, rng, MIN_STRATUM_SIZE if needs_balancing else 1)
    if needs_balancing:
        return rng.permutation(fold_count)[assign_balanced_folds(targets, tasks, group, order, fold_count)]
    return rng.permutation(fold_count)[order.argsort() % fold_count][group]


def sort_groups_by_stratum(
    targets: np.ndarray, tasks: tuple[Task, ...], group: np.ndarray, rng: np.random.Generator, min_stratum_size: int = 1
) -> np.ndarray:
    """Return the distinct ``[subject]`` ``group`` indices by descending size, then target stratum, ties at random."""
    task_order = sorted(
        range(len(tasks)), key=lambda index: (tasks[index].auxiliary, not tasks[index].kind.is_classification)
    )
    strata = [_compute_group_strata(targets[:, index], group, tasks[index]) for index in task_order]
    group_count = group.max() + 1
    for key_count in range(2, len(strata) + 1):
        if np.unique(strata[:key_count], axis=1).shape[1] * min_stratum_size > group_count:
            strata = strata[: key_count - 1]
            break
    return np.lexsort([rng.permutation(group_count), *strata[::-1], -np.bincount(group)])


def _compute_group_strata(target: np.ndarray, group: np.ndarray, task: Task) -> np.ndarray:
    """Return the ``[group]`` mean of ``target``'s class index or quantile bin; -1 for a group without a target."""
    observed_mask = ~np.isnan(target)
    values = task.kind.compute_strata(target[observed_mask])
    total, count = (np.bincount(group[observed_mask], weights, group.max() + 1) for weights in (values, None))
    return np.where(count, (total / count.clip(1)).round(1), -1)


class CrossValidation(Component):
    """An option of ``cv``. Implement ``assign``, or ``create_scored_splits`` if a repeat leaves subjects untested."""

    config_group: ClassVar[str] = "cv"

    #: Whether each fold is a site, so that scores are computed per fold and then averaged.
    by_site: ClassVar[bool] = False

    inner_folds: Annotated[int, Field(ge=2)] = read_default("cv/kfold", "inner_folds")
    #: For a learning curve: each fold is trained again on about this many of its training subjects.
    train_sizes: tuple[Annotated[int, Field(ge=4)], ...] | None = None

    def assign(self, cohort: Cohort, seed: int) -> list[np.ndarray]:
        """Return one ``[subject]`` array per repeat, holding the name of the fold that tests each subject."""
        raise NotImplementedError

    def create_scored_splits(self, cohort: Cohort, seed: int) -> list[Split]:
        """Return the outer folds of all repeats: the splits whose test subjects give the reported predictions."""
        folds = []
        for repeat, names in enumerate(self.assign(cohort, seed)):
            for index, test in enumerate(names == np.unique(names)[:, None]):
                fold_seed = derive_seed(seed, repeat, index)
                folds.append(Split(~test, test, fold_seed, repeat=repeat, name=str(names[test.argmax()])))
        return folds

    def create_final_split(self, cohort: Cohort, seed: int) -> Split:
        return Split(np.ones(len(cohort), bool), np.zeros(len(cohort), bool), derive_seed(seed), "final", name="all")

    def split(self, cohort: Cohort, seed: int) -> list[Split]:
        """Return the final model's split, then the outer folds. ``InputError`` if a task is untrainable or untested.

        A subject who is tested, or who is in the group of a test subject, is removed from that split's training set.
        """
        scored = self.create_scored_splits(cohort, seed)
        eligible = find_unrelated_subjects(cohort, np.stack([fold.test for fold in scored]))
        folds = [self.create_final_split(cohort, seed)]
        folds += [replace(fold, train=fold.train & mask) for fold, mask in zip(scored, eligible, strict=True)]
        for fold in folds:
            check_trainable(cohort, fold.train, f"The training set of fold {fold.name}")
        for task, target in zip(cohort.tasks, cohort.targets.T, strict=True):
            if not task.auxiliary and np.isnan(target[~eligible.all(0)]).all():
                raise InputError(f"cv={self.name} has no test subjects in task {task.title}. Use folds that test it.")
        return folds

    def partition_training_set(self, cohort: Cohort, train: np.ndarray, fold_count: int, seed: int) -> list[np.ndarray]:
        """Return the ``[subject]`` test masks of up to ``fold_count`` inner folds that partition mask ``train``."""
        return partition_subjects(cohort, train, "group", fold_count, seed)

    @property
    def holds_out_groups(self) -> bool:
        """Whether the inner folds hold out groups, as opposed to larger units such as sites."""
        return type(self).partition_training_set is CrossValidation.partition_training_set

    def create_leave_out_split(self, cohort: Cohort, fold: Split) -> Split:
        """Return a split with train = test = ``fold.train``, for leave-one-group-out CV; raise if only one group."""
        group = cohort.subjects["group"].factorize()[0][fold.train, None]
        observed = ~np.isnan(cohort.targets[fold.train])
        has_single_group = np.where(observed, group, -1).max(0) == np.where(observed, group, len(cohort)).min(0)
        has_single_group &= cohort.scored_mask
        if has_single_group.any():
            raise InputError(
                f"The training set of fold {fold.name} has only one family or person in task "
                f"{cohort.tasks[has_single_group.argmax()].name}; expected at least 2. Add subjects."
            )
        return Split(fold.train, fold.train, derive_seed(fold.seed, 2, 0), "inner")

    def create_inner_splits(self, cohort: Cohort, fold: Split) -> list[Split]:
        tests = np.stack(
            self.partition_training_set(cohort, fold.train, self.inner_folds, derive_seed(fold.seed, 1, 0))
        )
        splits = [
            Split(train, test, derive_seed(fold.seed, 2, index), "inner")
            for index, (train, test) in enumerate(
                zip(fold.train & find_unrelated_subjects(cohort, tests), tests, strict=True)
            )
        ]
        for split in splits:
            check_trainable(cohort, split.train, f"An inner training set of fold {fold.name}")
        return splits

    def add_validation_mask(self, cohort: Cohort, split: Split, fraction: float) -> Split:
        """Return ``split`` with about ``fraction`` of its training set held out for early stopping; unchanged for 0."""
        if not fraction:
            return split
        validation = partition_subjects(
            cohort, split.train, "group", round(1 / fraction), derive_seed(split.seed, 0, 0)
        )[0]
        check_trainable(cohort, split.train & ~validation, "A training set without its early-stopping subjects")
        return replace(split, validation=validation)


def partition_subjects(cohort: Cohort, mask: np.ndarray, column: str, part_count: int, seed: int) -> list[np.ndarray]:
    """Split ``mask`` into at most ``part_count`` stratified ``[subject]`` masks, keeping equal ``column`` together."""
    groups = cohort.subjects[column].factorize()[0][mask]
    is_auxiliary_only = np.isnan(cohort.targets[mask][:, cohort.scored_mask]).all(1) & ~cohort.scored_mask.all()
    part_count = min(part_count, len(np.unique(groups[~is_auxiliary_only])))
    part_indices = np.full(len(cohort), -1)
    part_indices[mask] = assign_folds(cohort.targets[mask], cohort.tasks, groups, part_count, seed)
    return [part_indices == index for index in range(part_count)]


def find_unrelated_subjects(cohort: Cohort, masks: np.ndarray) -> np.ndarray:
    """Return ``[..., subject]`` masks of the subjects who share no group (family) with anyone in each of ``masks``."""
    group = pd.factorize(cohort.subjects["group"])[0]
    return np.apply_along_axis(lambda mask: ~np.isin(group, group[mask]), -1, masks)


def count_classes(cohort: Cohort, mask: np.ndarray | slice = slice(None)) -> Iterator[tuple[Task, str, int, int]]:
    """Yield ``(task, noun, family count, subject count)`` per scored class in ``mask``; noun such as cases."""
    cohort = cohort.select_tasks(cohort.scored_mask)
    groups = cohort.subjects["group"].to_numpy()[mask]
    for task, target in zip(cohort.tasks, cohort.targets[mask].T, strict=True):
        for label, class_mask in task.kind.get_required_groups(target).items():
            yield task, label, len(set(groups[class_mask])), int(class_mask.sum())


def create_split_half_folds(cohort: Cohort, seed: int, mask: np.ndarray) -> list[Split]:
    """Return two splits that train on disjoint halves of ``mask``, or [] if a half has under 8 groups of a class."""
    parts = partition_subjects(cohort, mask, "group", 2, derive_seed(seed, 0, 0, 1))
    if (
        min(group_count for part in parts for _, _, group_count, _ in count_classes(cohort, part))
        < MIN_HALF_GROUP_COUNT
    ):
        return []
    return [
        Split(part, np.zeros_like(part), derive_seed(seed, 0, 0, 1, number), "half", name=str(number))
        for number, part in enumerate(parts, 1)
    ]


def check_trainable(cohort: Cohort, train: np.ndarray, label: str) -> None:
    """Raise an ``InputError`` that starts with ``label`` if a scored target is constant within the mask ``train``."""
    for task, target in zip(cohort.tasks, cohort.targets[train].T, strict=True):
        values = target[~np.isnan(target)]
        if not task.auxiliary and (values == values[:1]).all():
            raise InputError(
                f"{label} {task.kind.constant_target_error} for task {task.title}. Use other folds, or more subjects."
            )


class KFold(CrossValidation):
    """Repeated k-fold cross-validation, stratified by task and target, with each group in one fold."""

    name: ClassVar[str] = "kfold"

    folds: Annotated[int, Field(ge=2)] = read_default("cv/kfold", "folds")
    repeats: Annotated[int, Field(gt=0, le=1000)] = read_default("cv/kfold", "repeats")

    def assign(self, cohort: Cohort, seed: int) -> list[np.ndarray]:
        groups = cohort.subjects["group"].to_numpy()
        for task, label, count, subject_count in count_classes(cohort):
            if count < self.folds:
                remedy = f"Set cv.folds to {count} or fewer." if count > 1 else "It needs more subjects."
                label = f"unrelated {label}" if count < subject_count else label
                raise InputError(f"Task {task.title} has {count} {label}, too few for cv.folds={self.folds}. {remedy}")
        return [
            assign_folds(cohort.targets, cohort.tasks, groups, self.folds, derive_seed(seed, repeat))
            for repeat in range(self.repeats)
        ]


class Column(CrossValidation):
    """Folds from a table column. A relative or duplicate of a test subject is excluded from that fold's training."""

    name: ClassVar[str] = "column"

    column: str

    def assign(self, cohort: Cohort, seed: int) -> list[np.ndarray]:
        names = cohort.column(self.column, "cv.column")
        if names.isna().any():
            subject = cohort.subjects["subject"][names.isna()].iloc[0]
            raise InputError(f"cv.column={self.column} is empty for subject {subject}. Assign every subject a fold.")
        if names.nunique() < 2:
            raise InputError(f"cv.column={self.column} has only one value; expected at least 2, one for each fold.")
        return [names.to_numpy(str)]


class Holdout(CrossValidation):
    """One fixed test set. The tested model is the final model, and trains on no test subject or relative of one."""

    name: ClassVar[str] = "holdout"

    column: str
    test: Cells

    def create_scored_splits(self, cohort: Cohort, seed: int) -> list[Split]:
        cells = cohort.get_column_or_metadata(self.column, "cv.column")
        labels = {parse_label(cell): cell for cell in cells.dropna().unique()}
        if not self.test:
            raise InputError(f"cv.test needs a value of column {self.column}, from: {format_values(labels.values())}.")
        if unknown := [value for value in self.test if parse_label(value) not in labels]:
            raise InputError(
                f"cv.test={unknown[0]} is not a value of {self.column} for any included subject. Choose from "
                f"{format_values(labels.values())}."
            )
        test = cells.isin([labels[parse_label(value)] for value in self.test]).to_numpy(copy=True)
        train = find_unrelated_subjects(cohort, test)
        if not train.any():
            raise InputError(
                f"cv.test=[{','.join(self.test)}] covers every subject or a relative, so the training set is empty. "
                "List fewer values."
            )
        return [Split(train, test, derive_seed(seed), name="test")]

    def create_final_split(self, cohort: Cohort, seed: int) -> Split:
        return replace(super().create_final_split(cohort, seed), train=self.create_scored_splits(cohort, seed)[0].train)


class Site(CrossValidation):
    """Leave one site out. The inner folds hold out sites too, so hyperparameters are selected for a new site."""

    name: ClassVar[str] = "site"
    by_site: ClassVar[bool] = True

    def assign(self, cohort: Cohort, seed: int) -> list[np.ndarray]:
        if cohort.subjects["site"].nunique() < 2:
            raise InputError("cv=site needs at least two sites; found one. Set data.site to the site column.")
        return [cohort.subjects["site"].to_numpy(str)]

    def partition_training_set(self, cohort: Cohort, train: np.ndarray, fold_count: int, seed: int) -> list[np.ndarray]:
        # If holding out sites leaves an untrainable inner fold, groups are held out instead.
        with suppress(InputError):
            parts = partition_subjects(cohort, train, "site", fold_count, seed)
            for test in parts:
                check_trainable(cohort, train & find_unrelated_subjects(cohort, test), "")
            return parts
        return super().partition_training_set(cohort, train, fold_count, seed)
