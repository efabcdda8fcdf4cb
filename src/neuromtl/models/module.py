"""The base class of the single-fold LightningModules: sizing from the DataModule, metrics and checkpoints."""

from collections.abc import Sequence
from typing import Any

import lightning.pytorch as pl
import torch
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.strategies.launchers.multiprocessing import _MultiProcessingLauncher
from torch import Tensor, nn
from torchmetrics import Metric, MetricCollection

from neuromtl.data.modules import CohortDataModule
from neuromtl.errors import InputError
from neuromtl.tasks import Task, apply_link

#: ``[subject, feature]`` inputs, and ``[subject, task]`` targets that are NaN outside a task.
Batch = tuple[Tensor, Tensor]

#: The relative difference between two ranks' copies of a batch that counts as rounding. Each process computes
#: the features itself, possibly with a different thread count.
RANK_TOLERANCE = 1e-3


def _is_metric_distributed() -> bool:
    return False  # Every rank evaluates every subject, so gathering metric states would duplicate them.


def _is_equal_within_rounding(values: Tensor, reference: Tensor) -> bool:
    difference = values.nan_to_num().double() - reference.nan_to_num().double()
    max_difference = RANK_TOLERANCE * reference.nan_to_num().double().norm()
    return torch.equal(values.isnan(), reference.isnan()) and bool(difference.norm() <= max_difference)


class MultiTaskModule(pl.LightningModule):
    """The base LightningModule for one fold. Logs ``{train,val,test}/loss`` and ``{val,test}/TASK/METRIC``.

    A subclass has the hyperparameters ``width`` (the feature count) and ``tasks``, which default to the DataModule's.

    Under DDP every rank must get the same batches, as it does from a ``CohortDataModule``. The centralized objective
    is not a sum over subjects, so the mean gradient of a batch's shards would not be the gradient of the batch.
    """

    tasks: tuple[Task, ...] = ()
    #: Digests of the scans used for training or validation.
    trained_on: frozenset[int] = frozenset()
    #: The digest of the training DataModule's feature settings and training scans.
    features: str | None = None
    #: Whether ``learn_scales`` has been called. Further training keeps the scales, because the weights depend on them.
    has_scales: bool = False
    #: Whether the module takes windows of time series instead of features.
    reads_series: bool = False
    #: The ``[feature]`` divisors that standardise the input.
    scale: Tensor

    def build(self, feature_count: int) -> None:
        """Create the weights for ``feature_count`` inputs and ``self.tasks``."""
        raise NotImplementedError

    def learn_scales(self, x: Tensor, targets: Tensor) -> None:
        """Store the statistics that standardise ``x`` and ``targets``, the whole training set, before training."""

    def compute_loss(self, x: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Return the loss of a batch and its ``[subject, task]`` scores: logits, or values in the target's unit."""
        raise NotImplementedError

    def initialize_layers(self, feature_count: int | None, tasks: Sequence[Task | dict[str, Any]] | None) -> None:
        """Create the metrics and weights. If either argument is None, ``setup`` does so later from the DataModule."""
        if feature_count is None or tasks is None:
            return
        self.tasks = tuple(task if isinstance(task, Task) else Task(**task) for task in tasks)
        # Built-in types only, so that a checkpoint loads without unpickling.
        self.hparams.update(width=feature_count, tasks=[task.describe() for task in self.tasks])
        self.scores = nn.ModuleDict()
        for stage in ("val", "test"):
            self.scores[stage] = nn.ModuleList(
                MetricCollection(
                    {**task.kind.create_running_metrics()}, prefix=f"{stage}/{task.title}/", compute_groups=False
                )
                for task in self.tasks
            )
        for metric in self.scores.modules():
            if isinstance(metric, Metric):
                metric.distributed_available_fn = _is_metric_distributed
        self.build(feature_count)
        self.to(self.weight_dtype)

    def setup(self, stage: str) -> None:
        self._check_strategy()
        if (data := self.data) is None:
            if not self.tasks:
                raise InputError(
                    f"{type(self).__name__} cannot size its layers. Use Trainer.fit(datamodule=CohortDataModule(...)), "
                    f"or pass width= and tasks= to {type(self).__name__}()."
                )
            return
        if data.series != self.reads_series:
            raise InputError(
                f"The DataModule has series={data.series}, but this {type(self).__name__} expects "
                f"series={self.reads_series}. Time series need both series=True and NetworkModule(input='series')."
            )
        if not self.tasks:
            self.initialize_layers(data.width, data.tasks)
        if data.width != self.hparams["width"]:
            raise InputError(
                f"The DataModule has other features than the module was built for: {data.width} per subject; expected "
                f"{self.hparams['width']}. Use the training DataModule's features and atlas, or create a new module."
            )
        if data.tasks != self.tasks and stage != "predict":
            raise InputError(
                f"The DataModule's tasks are {[(task.title, task.kind) for task in data.tasks]}, but the module was "
                f"built for {[(task.title, task.kind) for task in self.tasks]}. Use those, or create a new module."
            )

    def _check_strategy(self) -> None:
        if self._trainer is None:
            return
        strategy = self.trainer.strategy
        if isinstance(strategy.launcher, _MultiProcessingLauncher):
            # The parent process would keep a module without the weights that ``setup`` creates in the workers.
            raise InputError(
                f"{type(self).__name__} does not support strategies that spawn or fork workers (ddp_spawn, ddp_fork, "
                "ddp_notebook). Use Trainer(devices=1), or strategy='ddp' in a script."
            )
        if self.trainer.world_size > 1 and not isinstance(strategy, DDPStrategy):
            raise InputError(
                f"{type(self).__name__} does not support {type(strategy).__name__}. "
                "Use Trainer(devices=1) or strategy='ddp'."
            )

    def _broadcast_tensor(self, tensor: Tensor) -> Tensor:
        """Return a copy of rank 0's ``tensor``, which must have the same shape on every rank."""
        copy = tensor.to(self.device).clone(memory_format=torch.contiguous_format)
        torch.distributed.broadcast(copy, src=0)
        return copy.to(tensor.device)

    def synchronize_state(self) -> None:
        """Copy rank 0's parameters and buffers to every rank, after an update that bypasses the optimizer."""
        if self.trainer.world_size > 1:
            for tensor in self.state_dict().values():
                tensor.copy_(self._broadcast_tensor(tensor))

    def synchronize_batch(self, batch: Sequence[Tensor]) -> Sequence[Tensor]:
        """Return rank 0's ``batch`` under DDP, else ``batch``. Raise InputError if ranks differ beyond rounding."""
        if self._trainer is None or self.trainer.world_size == 1:
            return batch
        strategy = self.trainer.strategy
        layout = [(tensor.shape, tensor.dtype) for tensor in batch]
        if strategy.reduce_boolean_decision(layout == strategy.broadcast(layout), all=True):
            reference = [self._broadcast_tensor(tensor) for tensor in batch]
            is_equal = all(map(_is_equal_within_rounding, batch, reference))
            if strategy.reduce_boolean_decision(is_equal, all=True):
                return reference
        raise InputError(
            f"The {self.trainer.world_size} ranks got different batches; {type(self).__name__} expects the same "
            "batches on every rank. Use Trainer(devices=1), a CohortDataModule of the same cohort and fold on every "
            "rank, or Trainer(use_distributed_sampler=False) with a DataLoader that is seeded equally on every rank."
        )

    @property
    def data(self) -> CohortDataModule | None:
        data = getattr(self._trainer, "datamodule", None)
        return data if isinstance(data, CohortDataModule) else None

    @property
    def weight_dtype(self) -> torch.dtype:
        """The dtype in which to create weights. A Trainer converts them only after they are initialised."""
        return torch.float64 if self._trainer and self.trainer.precision == "64-true" else torch.float32

    # Unlike ``setup``, the following hooks run after a checkpoint is restored.
    def on_fit_start(self) -> None:
        if (data := self.data) is not None:
            self._check_test_overlap(data)
            self.trained_on |= data.hash_scans("train") | data.hash_scans("validation")
            self.features = data.compute_signature()

    def on_train_start(self) -> None:
        if self.has_scales:
            return
        if self.data is not None:
            self.learn_scales(*self.data.dataset("train").tensors)
        else:
            loader: Any = self.trainer.train_dataloader
            batches = map(self.synchronize_batch, loader)
            self.learn_scales(*map(torch.cat, zip(*batches, strict=True)))
        self.synchronize_state()
        self.has_scales = True

    def on_validation_start(self) -> None:
        if self.data is not None and self.trainer.state.fn == "validate":
            self._check_features(self.data)

    def on_test_start(self) -> None:
        if self.data is not None:
            self._check_test_overlap(self.data)
            self._check_features(self.data)

    def on_predict_start(self) -> None:
        if self.data is not None:
            self._check_features(self.data)

    def _check_test_overlap(self, data: CohortDataModule) -> None:
        if overlap := self.trained_on & data.hash_scans("test"):
            raise InputError(
                f"The module has trained on scans in this DataModule's test set ({len(overlap)} with fold={data.fold}),"
                " which would leak. Use a DataModule with the fold that the module was trained on."
            )

    def _check_features(self, data: CohortDataModule) -> None:
        if self.features and self.features != data.compute_signature():
            raise InputError(
                "This DataModule has other features than the module was trained on, or has learned them from other "
                f"subjects (fold={data.fold}). Use the training DataModule, and its loader(cohort) for new subjects."
            )

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint.update(trained_on=sorted(self.trained_on), features=self.features, scaled=self.has_scales)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self.trained_on = frozenset(checkpoint["trained_on"])
        self.features = checkpoint["features"]
        self.has_scales = checkpoint["scaled"]
        if self._trainer is None:
            # Weights in float64 would otherwise be rounded as they are loaded.
            self.to(checkpoint["state_dict"]["scale"].dtype)

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        x, targets = self.synchronize_batch(batch)
        loss, _ = self.compute_loss(x, targets)
        self.log("train/loss", loss, prog_bar=True, on_step=False, on_epoch=True, batch_size=len(x), sync_dist=True)
        return loss

    def validation_step(self, batch: Batch, batch_idx: int) -> None:
        self._evaluate("val", batch)

    def test_step(self, batch: Batch, batch_idx: int) -> None:
        self._evaluate("test", batch)

    def predict_step(self, batch: Batch, batch_idx: int) -> Tensor:
        """Return ``[subject, task]`` predictions: probabilities for classification, target values for regression."""
        (x,) = self.synchronize_batch([batch[0]])
        return self._apply_link(self(x))

    def _apply_link(self, scores: Tensor) -> Tensor:
        # In float32, large logits would all round to a probability of 1.
        return apply_link(scores.detach().to(torch.float32 if scores.is_mps else torch.float64), self.tasks)

    def _evaluate(self, stage: str, batch: Batch) -> None:
        x, targets = self.synchronize_batch(batch)
        loss, scores = self.compute_loss(x, targets)
        self.log(f"{stage}/loss", loss, prog_bar=True, batch_size=len(scores), sync_dist=True)
        collections: Any = self.scores[stage]
        predictions = self._apply_link(scores)
        for task, metrics, predicted, target in zip(self.tasks, collections, predictions.T, targets.T, strict=True):
            observed_mask = ~target.isnan()
            if observed_mask.any():
                observed = target[observed_mask]
                metrics.update(
                    predicted[observed_mask], observed.long() if task.kind.is_classification else observed.to(predicted)
                )
                self.log_dict(metrics, batch_size=len(observed))
