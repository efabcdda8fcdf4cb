"""LightningDataModules that serve one fold of a cohort."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any, ClassVar, Literal

import numpy as np
import pandas as pd
import torch
from lightning import LightningDataModule
from lightning.pytorch.utilities import rank_zero_warn
from torch import Tensor
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

from neuromtl.components import resolve_component
from neuromtl.configs import read_default
from neuromtl.data.assembly.alignment import match_regions
from neuromtl.data.cohort import Cohort, Locations, Source
from neuromtl.data.covariates import PREFIX, is_categorical, read_trained_covariates
from neuromtl.data.series_windows import SeriesWindows, select_window_length
from neuromtl.errors import InputError
from neuromtl.fits import Split, State, draw_epoch
from neuromtl.hashing import compute_digest, compute_integer_digest
from neuromtl.tasks import Task

Part = Literal["train", "validation", "test", "predict"]


class CohortDataModule(LightningDataModule):
    """One fold of any cohort, with features that were learned on that fold's training subjects.

    A batch is ``(x, targets)``: ``[subject, feature]``, and ``[subject, task]`` with NaN outside a task. The folds
    are those of a study with the same ``cv`` and ``seed``. The predict loader has every subject.

    Under DDP the loaders are replicated, not sharded: every rank gets the batches that a single process gets.

    Args:
        source: a ``Cohort``, or a ``Source`` as an instance, a name or a dictionary of keys.
        locations: required if ``source`` reads files.
        batch_size: the number of subjects in one step, for any number of ranks. By default a loader has one batch.
        features: the feature pipeline, as a name, dictionary or instance.
        cv: the cross-validation scheme, in the same forms.
        fold: the zero-based index through all repeats. With None, all subjects train and there is no test set.
        validation: the fraction of the fold's training subjects that is held out for validation.
        series: serve windows of time series instead of features. ``x`` is ``[subject, volume, region]`` in training,
            and otherwise ``[subject, window, volume, region]``, with NaN windows as padding.
        volumes: the window length for ``series``. By default it is selected from the training subjects' series.

    Example:
        ``CohortDataModule(Cohort.from_arrays(series, table, target="Age"), batch_size=32, features="tangent")``
    """

    def __init__(
        self,
        source: Cohort | Source | str | dict[str, Any],
        locations: Locations | None = None,
        batch_size: int | None = None,
        *,
        features: Any = "pearson",
        fold: int | None = 0,
        cv: Any = "kfold",
        validation: float = read_default("model/mmoe", "validation"),
        seed: int = read_default("train", "seed"),
        series: bool = False,
        volumes: int | None = None,
    ) -> None:
        super().__init__()
        if volumes is not None and (volumes < 1 or not series):
            raise InputError(f"{type(self).__name__}({volumes=}, {series=}): expected series=True and volumes >= 1.")
        if series and features != "pearson":
            raise InputError(f"{type(self).__name__}(series=True) serves no features; got {features=}. Omit features.")
        self.series = series
        self._volumes = volumes
        if not 0 <= validation <= 0.5:
            raise InputError(f"{type(self).__name__}(): validation must lie between 0 and 0.5; got {validation}.")
        if batch_size is not None and batch_size < 1:
            raise InputError(f"{type(self).__name__}(): batch_size must be at least 1; got {batch_size}.")
        self.source = source if isinstance(source, Cohort) else resolve_component("data", source)
        self.locations = locations
        self.batch_size = batch_size
        self.fold = fold
        self.validation = validation
        self.seed = seed
        self.cv = resolve_component("cv", cv)
        self.features, *other_variants = resolve_component("features", features).get_variants()
        if other_variants:
            raise InputError(
                f"{type(self).__name__}(features=...) has list-valued settings ({1 + len(other_variants)} variants), "
                "which a DataModule cannot tune. Give each one value."
            )
        self._cohorts: dict[bool, Cohort] = {}
        self._is_predicting = False

    def prepare_data(self) -> None:
        if self.locations and not isinstance(self.source, Cohort):
            self.source.prepare(self.locations)

    def setup(self, stage: str | None = None) -> None:
        """Read the cohort. The stage ``predict`` keeps the subjects who have no target."""
        if self.trainer is not None and self.trainer.world_size > 1:
            rank_zero_warn(
                f"Each of the {self.trainer.world_size} ranks gets every batch of {type(self).__name__}, so training "
                "is no faster than with Trainer(devices=1). Average logged values over ranks; a sum or an all_gather "
                "counts each subject once per rank."
            )
        self._is_predicting = stage == "predict"
        self._load_cohort(self._is_predicting)

    def _load_cohort(self, predicting: bool = False) -> Cohort:
        if isinstance(self.source, Cohort):
            return self.source
        if predicting not in self._cohorts:
            if self.locations is None and self.source.reads_files:
                raise InputError(
                    f"data={self.source.name} needs CohortDataModule(locations=Locations(data_root, cache_dir))."
                )
            cohort = self.source.load(self.locations, predicting)
            self._cohorts[predicting] = replace(cohort, origin=self.source.describe())
        return self._cohorts[predicting]

    @property
    def cohort(self) -> Cohort:
        """The subjects of the stage that was last set up."""
        return self._load_cohort(self._is_predicting)

    @property
    def tasks(self) -> tuple[Task, ...]:
        return self._load_cohort().tasks

    @property
    def width(self) -> int:
        """The number of features, or of regions for ``series``."""
        return self._load_cohort().load_series().region_count if self.series else self._fitted_features[1].shape[1]

    @cached_property
    def volumes(self) -> int | None:
        """The length of a window, or None without ``series``."""
        if not self.series:
            return None
        lengths = self._load_cohort().load_series().lengths
        return self._volumes or select_window_length(lengths[self.split.train_without_validation])

    @cached_property
    def split(self) -> Split:
        """The fold's training, validation and test masks, each ``[subject]`` over the subjects that have a target."""
        cohort = self._load_cohort()
        if self.fold is None:
            return self.cv.add_validation_mask(cohort, self.cv.create_final_split(cohort, self.seed), self.validation)
        splits = self.cv.split(cohort, self.seed)[1:]
        if self.fold not in range(len(splits)):
            raise InputError(f"{type(self).__name__}(fold={self.fold}) is not among the folds 0 to {len(splits) - 1}.")
        return self.cv.add_validation_mask(cohort, splits[self.fold], self.validation)

    @cached_property
    def _fitted_features(self) -> tuple[State, Tensor]:
        """The state of the feature pipeline, and the ``[subject, feature]`` matrix of all subjects."""
        cohort = self._load_cohort()
        train_mask = torch.from_numpy(self.split.train_without_validation)
        self.features = self.features.adapt_to_cohort(cohort)[0]
        self.features.check(cohort)
        state, x = self.features.learn(
            torch.from_numpy(self.features.read(cohort)), cohort.get_feature_metadata(), train_mask
        )
        if not self.features.is_selector:
            return state, x
        train_targets = torch.from_numpy(cohort.targets).where(train_mask[:, None], torch.nan)
        selection = self.features.select_columns(state, x, train_targets, cohort.regions)
        if selection.fallback:
            raise InputError(selection.fallback)
        return {**state, "columns": selection.columns}, x[:, selection.columns]

    def _get_subject_mask(self, part: Part) -> np.ndarray:
        split = self.split
        masks = {
            "train": split.train_without_validation,
            "validation": split.train & ~split.train_without_validation,
            "test": split.test,
        }
        if part not in masks:
            raise InputError(f"dataset() or subjects() got {part=}; expected train, validation, test or predict.")
        return masks[part]

    def subjects(self, part: Part) -> pd.DataFrame:
        """Return the subject metadata for each row of ``dataset(part)``."""
        if part == "predict":
            return self._load_cohort(True).subjects
        return self._load_cohort().subjects[self._get_subject_mask(part)].reset_index(drop=True)

    def dataset(self, part: Part) -> TensorDataset:
        """Return the ``[subject, feature]`` features and ``[subject, task]`` targets of the subjects in ``part``."""
        if part == "predict":
            return self._transform_cohort(self._load_cohort(True))
        mask = torch.from_numpy(self._get_subject_mask(part))
        targets = torch.from_numpy(self._load_cohort().targets)[mask]
        if self.volumes is not None:
            return SeriesWindows(self._load_cohort().load_series().take(mask.numpy()), targets, self.volumes)
        return TensorDataset(self._fitted_features[1][mask], targets)

    def loader(self, cohort: Cohort) -> DataLoader[Any]:
        """Return another ``cohort``'s unshuffled loader, with this fold's features; InputError if incompatible."""
        training = self._load_cohort()
        if cohort.weights != training.weights:
            raise InputError(
                f"loader(cohort=...) has weights={cohort.weights}, but must match the training cohort's "
                f"weights={training.weights} (True for connection weights). Pass the same kind of data."
            )
        if training.regions is None and cohort.edges.shape[1] != training.edges.shape[1]:
            raise InputError(
                f"loader(cohort=...) has {cohort.edges.shape[1]:,} features, but must match the training cohort's "
                f"{training.edges.shape[1]:,}. Pass the same feature columns."
            )
        return self._create_loader(
            self._transform_cohort(match_regions(cohort, training.regions) if training.regions else cohort)
        )

    def _transform_cohort(self, cohort: Cohort) -> TensorDataset:
        training = self._load_cohort()
        # A cohort that was read for prediction may have other tasks, or none.
        targets = np.full((len(cohort), len(self.tasks)), np.nan)
        for column, task in enumerate(self.tasks):
            if task in cohort.tasks:
                targets[:, column] = cohort.targets[:, cohort.tasks.index(task)]
        if self.volumes is not None:
            return SeriesWindows(cohort.load_series(), torch.from_numpy(targets), self.volumes)
        if not (supported_mask := self.features.get_supported_mask(cohort)).all():
            raise InputError(
                f"{(~supported_mask).sum():,} of {len(cohort):,} subjects lack the time series or additional inputs "
                f"that features={self.features.name} used in training. Add that data, or remove those subjects."
            )
        kinds = {
            training.metadata_columns[key]: "categorical" if is_categorical(training.subjects[key]) else "numeric"
            for key in training.metadata_columns
            if key.startswith(PREFIX)
        }
        cohort = read_trained_covariates(cohort, kinds)
        x = self.features.apply(self._fitted_features[0], torch.from_numpy(self.features.read(cohort)), cohort.subjects)
        return TensorDataset(x, torch.from_numpy(targets))

    def hash_scans(self, part: Part) -> frozenset[int]:
        """Return a hash of each connectome in ``part``, by which a LightningModule recognises training subjects."""
        edges = self._load_cohort().edges[self._get_subject_mask(part)]
        return frozenset(compute_integer_digest(row.tobytes(), "sha256") for row in edges)

    def compute_signature(self) -> str:
        """Return a hash of the feature settings and the training scans."""
        settings = {"volumes": self.volumes} if self.series else self.features.describe()
        return compute_digest(repr((settings, sorted(self.hash_scans("train")))).encode())

    def train_dataloader(self) -> DataLoader[Any]:
        return self._create_loader(self.dataset("train"), self.split.seed)

    def val_dataloader(self) -> DataLoader[Any] | list[Any]:
        return self._create_loader(self.dataset("validation")) if self.validation else []

    def test_dataloader(self) -> DataLoader[Any]:
        if self.fold is None:
            raise InputError(f"{type(self).__name__}(fold=None) trains on everyone and has no test set. Set fold=0.")
        return self._create_loader(self.dataset("test"))

    def predict_dataloader(self) -> DataLoader[Any]:
        return self._create_loader(self.dataset("predict"))

    def _create_loader(self, dataset: TensorDataset, shuffle_seed: int | None = None) -> DataLoader[Any]:
        if self.trainer is not None and self.trainer.strategy.root_device.type == "mps":
            # Apple's GPUs have no float64.
            dataset.tensors = tuple(part.float() for part in dataset.tensors)
        # No workers, since the data is in memory.
        sampler = ReplicatedSampler(len(dataset))
        if shuffle_seed is not None:
            sampler = (WindowSampler if self.series else SeededSampler)(len(dataset), shuffle_seed)
        return DataLoader(dataset, batch_size=self.batch_size or len(dataset), sampler=sampler)


class ReplicatedSampler(DistributedSampler[int]):
    """Yields every index in order, on every rank.

    Under DDP, Lightning replaces any sampler that is not a ``DistributedSampler`` with one that shards the subjects
    and pads the shards with duplicates.
    """

    def __init__(self, subject_count: int) -> None:
        indices: Any = range(subject_count)
        super().__init__(indices, num_replicas=1, rank=0, shuffle=False)


class SeededSampler(ReplicatedSampler):
    """Yields a permutation of the subject indices that depends only on ``seed`` and the epoch, as in a study."""

    def __init__(self, subject_count: int, seed: int) -> None:
        super().__init__(subject_count)
        self.seed = seed

    def __iter__(self) -> Iterator[int]:
        yield from draw_epoch(self.seed, self.epoch, len(self), (0,), torch.device("cpu"))[0].tolist()
        self.epoch += 1


class WindowSampler(SeededSampler):
    """Yields each subject's index with the position of its window in this epoch, as in a study."""

    def __iter__(self) -> Iterator[Any]:
        order, positions = draw_epoch(self.seed, self.epoch, len(self), (), torch.device("cpu"))
        yield from zip(order.tolist(), positions, strict=True)
        self.epoch += 1


class _PublicCohortDataModule(CohortDataModule):
    source_name: ClassVar[str]

    def __init__(self, locations: Locations, batch_size: int | None = None, **keys: Any) -> None:
        names = ("features", "fold", "cv", "validation", "seed", "series", "volumes")
        options = {name: keys.pop(name) for name in names if name in keys}
        super().__init__({**keys, "name": self.source_name}, locations, batch_size, **options)


class AbideDataModule(_PublicCohortDataModule):
    """ABIDE I. It takes the keywords of ``CohortDataModule``, and the keys of ``data=abide``."""

    source_name = "abide"


class Adhd200DataModule(_PublicCohortDataModule):
    """ADHD-200. It takes the keywords of ``CohortDataModule``, and the keys of ``data=adhd200``."""

    source_name = "adhd200"


class AbideAdhd200DataModule(_PublicCohortDataModule):
    """ABIDE I and ADHD-200 in one atlas. Takes the keywords of ``CohortDataModule`` and ``data=abide_adhd200``."""

    source_name = "abide_adhd200"


class PncDataModule(_PublicCohortDataModule):
    """PNC. It takes the keywords of ``CohortDataModule``, and the keys of ``data=pnc``."""

    source_name = "pnc"
