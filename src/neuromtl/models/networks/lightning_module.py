"""The LightningModule that trains any network: one fold under the user's Trainer, or a batch of a study's fits."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from neuromtl.data.views.connectivity import get_region_count
from neuromtl.errors import InputError
from neuromtl.models.module import Batch, MultiTaskModule
from neuromtl.models.networks.batched_training import FitBatch
from neuromtl.models.networks.controls import TrainingControls
from neuromtl.models.networks.inputs import InputKind, format_features
from neuromtl.models.networks.loss import ElementwiseLoss, compute_output_scales, compute_task_losses, has_batch_norm
from neuromtl.models.networks.specification import NetworkSpecification
from neuromtl.models.networks.task_weighting import TaskWeighting
from neuromtl.models.scaling import compute_column_scales
from neuromtl.tasks import Task

LOGGER_KEYS = {"train_loss": "train/loss", "validation_loss": "val/loss"}
#: A study has its own version of these, since it trains many networks at once.
SINGLE_FIT_METHODS = ("training_step", "validation_step", "configure_optimizers", "compute_loss", "forward")


class NetworkModule(MultiTaskModule):
    """Trains any ``nn.Module`` on all tasks. Override ``compute_subject_losses`` to change the loss.

    Args:
        network: a class, called as ``network(input_size, output_count, **parameters)``. It is not in a checkpoint, so
            pass it to ``load_from_checkpoint`` too.
        input: ``vector``, ``matrix`` or ``series``, as for ``TorchModel``.
        parameters: the network's keyword arguments.
        standardize: scale each feature to zero mean and unit variance in the training set.
        seed: the seed of the initial weights. Defaults to the fold's if the DataModule sets the sizes, else random.
        width: the number of features, or of regions for series. Unless ``tasks`` is given too, both come from the
            DataModule.
        tasks: the tasks to predict.
        volumes: the window length for series. Defaults to the DataModule's.
        controls: ``optimizer``, ``learning_rate``, ``weight_decay``, ``momentum``, ``scheduler``, ``mixup``,
            ``task_weighting`` and ``task_weights``, as for any network model.

    Example:
        ``L.Trainer(max_epochs=20).fit(NetworkModule(MyNetwork, "matrix"), CohortDataModule(cohort, batch_size=16))``
    """

    mean: Tensor
    target_mean: Tensor
    target_scale: Tensor
    #: In a study, the fits that this module trains in place of ``network``.
    fit_batch: FitBatch | None = None

    def __init__(
        self,
        network: Callable[..., nn.Module],
        input: InputKind = "vector",
        parameters: Mapping[str, Any] | None = None,
        *,
        standardize: bool = False,
        seed: int | None = None,
        width: int | None = None,
        tasks: Sequence[Task | dict[str, Any]] | None = None,
        volumes: int | None = None,
        **controls: Any,
    ) -> None:
        super().__init__()
        if isinstance(network, nn.Module) or input not in ("vector", "matrix", "series"):
            raise InputError(
                f"{type(self).__name__}() got a {type(network).__name__} and {input=}; expected the network's class, "
                "and vector, matrix or series."
            )
        self.network_class = network
        self.network_parameters = dict(parameters or {})
        self.input_kind = input
        self.reads_series = input == "series"
        self.controls = TrainingControls.parse(controls)
        if grids := [name for name, value in self.controls if isinstance(value, tuple)]:
            raise InputError(f"{type(self).__name__}({grids[0]}={controls[grids[0]]}): it takes one value each.")
        # Built-in types only, because a checkpoint with a NumPy scalar would need unpickling.
        self._set_hparams(
            self.controls.model_dump()
            | {"input": input, "parameters": dict(parameters or {}), "standardize": bool(standardize)}
            | {"seed": None if seed is None else int(seed), "width": None, "tasks": None}
            | ({"volumes": None if volumes is None else int(volumes)} if self.reads_series else {})
        )
        self._hparams_initial = dict(self.hparams)
        self._losses: dict[torch.device, ElementwiseLoss] = {}
        self.initialize_layers(width, tasks)

    def compute_subject_losses(self, outputs: Tensor, targets: Tensor, observed_mask: Tensor) -> Tensor:
        """Return ``[subject, task]`` losses: by default cross-entropy for classes, and squared error for the rest.

        Args:
            outputs: ``[subject, task]`` logits, or standardised values. ``self.tasks`` describes the columns.
            targets: 0 or 1 for classes, and otherwise standardised by the training set. A missing target is 0.
            observed_mask: false where a target is missing. The loss there is ignored.
        """
        if outputs.device not in self._losses:
            self._losses[outputs.device] = ElementwiseLoss(self.tasks, outputs.device)
        return self._losses[outputs.device](outputs, targets)

    def build(self, feature_count: int) -> None:
        kind = self.input_kind
        name = getattr(self.network_class, "__name__", "network")
        self.specification = NetworkSpecification(name, partial(self.network_class, **self.network_parameters), kind)
        shape: tuple[int, ...] = (feature_count,)
        if kind == "series":
            if self.data is not None and self.hparams["volumes"] is None:
                self.hparams["volumes"] = self.data.volumes
            shape = (self.hparams["volumes"] or 2, feature_count)
        if kind == "matrix":
            try:
                shape = (get_region_count(feature_count),) * 2
            except ValueError as error:
                raise InputError(f"input=matrix needs one feature for each edge. {error}") from None
        if (seed := self.hparams["seed"]) is None:
            seed = int(torch.randint(2**62, ())) if self.data is None else self.data.split.seed
        self.network = self.specification.create(shape, len(self.tasks), seed, self.weight_dtype)
        self.weighting = TaskWeighting(self.controls.task_weighting, (len(self.tasks),))
        self.task_weights = self.controls.get_task_weights(self.tasks)
        for prefix, size in (("", feature_count), ("target_", len(self.tasks))):
            self.register_buffer(f"{prefix}mean", torch.zeros(size))
            self.register_buffer(f"{prefix}scale", torch.ones(size))

    def setup(self, stage: str) -> None:
        super().setup(stage)
        if self.data is not None and self.hparams.get("volumes") not in (None, self.data.volumes):
            raise InputError(
                f"The DataModule has volumes={self.data.volumes}; expected the module's {self.hparams['volumes']}. "
                "Pass the same volumes to both."
            )

    def learn_scales(self, x: Tensor, targets: Tensor) -> None:
        if self.hparams["standardize"] and self.input_kind != "series":
            self.mean[:], self.scale[:] = compute_column_scales(x.to(self.mean))
        train_mask = torch.ones(1, len(x), dtype=torch.bool, device=targets.device)
        self.target_mean[:], self.target_scale[:] = compute_output_scales(self.tasks, targets[None], train_mask)

    def _compute_outputs(self, x: Tensor) -> Tensor:
        """Return ``[subject, task]`` outputs: logits for a classification task, and z-scores for a continuous one."""
        if self.reads_series and x.dim() == 4:
            # Average each subject's windows, without those that are padding.
            valid_mask = ~x[:, :, 0, :1].isnan()
            outputs = torch.stack([self._compute_outputs(window.nan_to_num()) for window in x.unbind(1)], 1)
            return outputs.where(valid_mask, 0.0).sum(1) / valid_mask.sum(1)
        x = format_features((x.to(self.mean) - self.mean) / self.scale, self.input_kind)
        subject_count = len(x)
        if subject_count == 1 and not self.training:
            # A network that calls squeeze() would drop the axis of a single subject.
            x = torch.cat([x, x])
        return self.specification.check_outputs(self.network(x), x, len(self.tasks))[:subject_count]

    def forward(self, x: Tensor) -> Tensor:
        """Map a batch's ``x`` to ``[subject, task]`` logits, or values in the target's unit."""
        return self._compute_outputs(x) * self.target_scale + self.target_mean

    def compute_loss(self, x: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        values = ((targets - self.target_mean) / self.target_scale).nan_to_num(0.0).to(self.mean)
        loss_weights = ~targets.isnan() * self.task_weights.to(values)
        outputs = []

        def apply_network(inputs: Tensor) -> Tensor:
            outputs.append(self._compute_outputs(inputs))
            return outputs[0]

        mixup: Any = self.controls.mixup
        fraction = torch.distributions.Beta(mixup, mixup).sample().to(values) if mixup and self.training else None
        losses = compute_task_losses(self.compute_subject_losses, apply_network, x, values, loss_weights, fraction)
        weights = [weight for weight in self.network.parameters() if weight.requires_grad]
        loss = self.weighting(losses, loss_weights.mean(0), weights) if self.training else losses.sum()
        return loss, outputs[0].to(values) * self.target_scale + self.target_mean

    def prepare_for_study(self, tasks: tuple[Task, ...]) -> None:
        """Make this module train the ``fit_batch`` that a study sets. Raise ``InputError`` for unsupported changes."""
        name = type(self).__name__
        for method in SINGLE_FIT_METHODS:
            if getattr(type(self), method) is not getattr(NetworkModule, method):
                raise InputError(
                    f"{name} overrides {method}, which a study cannot use, since it trains many fits at once. "
                    "Override compute_subject_losses, and set the optimizer by its keys."
                )
        if names := [key for key, _ in self.named_parameters() if not key.startswith(("network.", "weighting."))]:
            raise InputError(
                f"{name} has the parameter {names[0]}, which all fits would share. Move it to the network."
            )
        self.tasks = tasks
        self.has_scales = True
        self.automatic_optimization = False
        self._losses = {}

    def training_step(self, batch: Batch, batch_idx: int) -> Any:
        if self.fit_batch is not None:
            return self._train_fit_batch(self.fit_batch)
        if len(batch[0]) == 1 and has_batch_norm(self.network):
            return None
        return super().training_step(batch, batch_idx)

    def _train_fit_batch(self, fit_batch: FitBatch) -> None:
        """Train for a whole epoch, because Lightning's per-step overhead exceeds the time of one minibatch."""
        active_mask = fit_batch.train_epoch(self.current_epoch, self.compute_subject_losses)
        self.trainer.should_stop = fit_batch.has_stopped
        # Logging synchronises with the GPU, so skip it unless there is a logger or a user callback.
        if self.trainer.loggers or len(self.trainer.callbacks) > 1:  # type: ignore[attr-defined]
            for name, epochs in fit_batch.history.items():
                key = LOGGER_KEYS[name]
                losses = epochs[-1][active_mask].float()
                summary = {key: losses.mean(), f"{key}_min": losses.min(), f"{key}_max": losses.max()}
                self.log_dict(summary, batch_size=1)

    def configure_optimizers(self) -> Any:
        if self.fit_batch is not None:
            return None
        # Lightning cannot clip the gradients of a fused optimizer under mixed precision.
        fused = self.device.type in ("cpu", "cuda") and not self.trainer.gradient_clip_val
        optimizer = self.controls.create_optimizer(self.network.parameters(), self.weighting.parameters(), fused=fused)
        if self.controls.scheduler == "none":
            return optimizer
        epoch_count = self.trainer.max_epochs
        if epoch_count is None or epoch_count < 1:
            raise InputError(f"scheduler={self.controls.scheduler} needs Trainer(max_epochs=N); got {epoch_count}.")
        scheduler = torch.optim.lr_scheduler.LambdaLR(
            optimizer, lambda epoch: self.controls.compute_rate_factor(epoch, epoch_count)
        )
        return [optimizer], [scheduler]
