"""The ``fit`` axis: the subject splits of a study, and the table of the fits that are trained on them."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, Self

import numpy as np
import torch
from torch import Tensor

#: The learned state of a feature step or a model: nested dictionaries and lists of tensors and JSON values.
State = dict[str, Any]


def derive_seed(*parts: int) -> int:
    """Return a seed that is statistically independent of the seed for any other ``parts``."""
    # SeedSequence ignores trailing zeros, so the length is part of the entropy.
    return int(np.random.SeedSequence([len(parts), *parts]).generate_state(1, np.uint64)[0] >> np.uint64(1))


@dataclass(frozen=True, eq=False)
class Split:
    """The training and test subjects of a fit, as ``[subject]`` masks.

    Attributes:
        seed: the seed of everything that is trained on the split.
        role: ``score`` is an outer fold, and ``inner`` an inner fold. ``final`` trains the saved model. ``half`` trains
            on half of the subjects, for the split-half stability of edge patterns. ``curve`` is an outer fold reduced
            to about ``size`` training subjects, for a learning curve. ``stacking`` yields held-out scores for training
            subjects of several outer folds, to train a second-level model on.
        validation: the subset of ``train`` that is held out for early stopping.
    """

    train: np.ndarray
    test: np.ndarray
    seed: int = 0
    role: Literal["score", "final", "half", "inner", "curve", "stacking"] = "score"
    repeat: int = 0
    name: str = ""
    validation: np.ndarray | None = None
    size: int = 0

    @property
    def train_without_validation(self) -> np.ndarray:
        return self.train if self.validation is None else self.train & ~self.validation

    @cached_property
    def is_leave_one_group_out(self) -> bool:
        """Whether this is an inner split that tests its own training subjects, for leave-one-family-out scores."""
        return self.role == "inner" and bool((self.train & self.test).any())

    def select_subjects(self, rows: np.ndarray) -> Self:
        """Return a copy whose ``[subject]`` masks keep only the subjects that ``rows`` indexes."""
        validation = None if self.validation is None else self.validation[rows]
        return replace(self, train=self.train[rows], test=self.test[rows], validation=validation)


class Splits(tuple[Split, ...]):
    """Splits whose masks can be read as ``[split, subject]`` tensors. ``train`` excludes validation subjects."""

    @cached_property
    def train(self) -> Tensor:
        return torch.from_numpy(np.stack([split.train_without_validation for split in self]))

    @cached_property
    def validation(self) -> Tensor:
        return torch.from_numpy(np.stack([split.train & ~split.train_without_validation for split in self]))

    @cached_property
    def test(self) -> Tensor:
        return torch.from_numpy(np.stack([split.test for split in self]))


@dataclass(frozen=True)
class Fits:
    """A table with a row for each fit. Its columns are ``[fit]`` tensors on the CPU.

    Attributes:
        split: the index into ``splits``.
        matrix: the index of the fit's feature matrix in ``Problem.matrices``.
        permutation_index: the index into ``Problem.targets``: 0 for the true targets, higher for permuted ones.
        seed: the seed of the initialisation, minibatch order and dropout.
        settings: the hyperparameter values, by name. With transfer between targets, they have a task axis too.
    """

    splits: Splits
    split: Tensor
    matrix: Tensor
    permutation_index: Tensor
    seed: Tensor
    settings: dict[str, Tensor] = field(default_factory=dict)

    @classmethod
    def from_splits(cls, splits: Iterable[Split], settings: Mapping[str, float] | None = None) -> Self:
        """Return one fit per split, each with feature matrix 0, unpermuted targets and the same ``settings``."""
        splits = Splits(splits)
        zeros = torch.zeros(len(splits), dtype=torch.long)
        seeds = torch.tensor([split.seed for split in splits])
        values = {name: zeros.double() + value for name, value in (settings or {}).items()}
        return cls(splits, torch.arange(len(splits)), zeros, zeros, seeds, values)

    def __len__(self) -> int:
        return len(self.split)

    def find_distinct_inputs(self) -> list[int]:
        """Return the index of one fit for each distinct pair of a split and a feature matrix."""
        pairs = zip(self.split.tolist(), self.matrix.tolist(), strict=True)
        return list({pair: fit for fit, pair in enumerate(pairs)}.values())

    def take(self, index: Tensor) -> Self:
        settings = {name: values[index] for name, values in self.settings.items()}
        return type(self)(
            self.splits,
            self.split[index],
            self.matrix[index],
            self.permutation_index[index],
            self.seed[index],
            settings,
        )


def get_prediction_indices(membership: Tensor, subject_mask: np.ndarray) -> tuple[Tensor, Tensor]:
    """Return the subject and task indices (1-D) of the ``[subject, task]`` ``membership`` within ``subject_mask``."""
    subject_indices, task_indices = (membership & torch.from_numpy(subject_mask)[:, None]).nonzero().T
    return subject_indices, task_indices


def draw_epoch(
    seed: int, epoch: int, subject_count: int, shape: tuple[int, ...], device: torch.device
) -> tuple[Tensor, Tensor]:
    """Return a permutation of the subjects for ``epoch``, and ``[subject_count, *shape]`` uniform draws for dropout."""
    generator = torch.Generator(device).manual_seed(derive_seed(seed, epoch))
    order = torch.randperm(subject_count, generator=generator, device=device)
    return order, torch.rand(subject_count, *shape, generator=generator, device=device, dtype=torch.float32)


def get_padded_indices(masks: Tensor) -> tuple[Tensor, Tensor]:
    """Return ``[mask, max count]`` indices of the True entries of ``[mask, subject]`` ``masks``, and a validity mask.

    Padding is False in the second tensor, and repeats the mask's first subject, so that no other subject is read.
    """
    counts = masks.sum(1, keepdim=True)
    order = masks.to(torch.uint8).argsort(dim=1, descending=True, stable=True)[:, : max(1, int(counts.max()))]
    valid_mask = torch.arange(order.shape[1], device=masks.device) < counts
    return torch.where(valid_mask, order, order[:, :1]), valid_mask
