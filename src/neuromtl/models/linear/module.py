"""Centralized regression as a LightningModule, for one fold under your own Trainer."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from neuromtl.errors import InputError
from neuromtl.models.base import Problem
from neuromtl.models.linear.sparse import Centralized
from neuromtl.models.module import Batch, MultiTaskModule
from neuromtl.models.solvers.objective import Penalty, centralized_objective
from neuromtl.models.solvers.sparse_solver import SparseSolver
from neuromtl.tasks import Task

#: The slope of the logit at a probability of one half. It turns a fit to 0 and 1 into a logit.
LOGIT_SLOPE = 4.0


class CentralizedModule(MultiTaskModule):
    """Trains sparse multi-task regression (``centralized_objective``) on the features or on top of any network.

    The objective's square roots couple all subjects, so a minibatch is insufficient for the linear weights. The sparse
    solver updates them after each epoch, on all of its batches, starting from their previous values. A ``backbone``
    takes an Adam step on every minibatch. It gets no gradient while ``gamma`` keeps every linear weight at zero.

    Args:
        gamma: the strength of the L1 penalty.
        coupling: the strength of the shrinkage of the tasks' weights toward their mean.
        penalty: the coupling term uses the ``squared`` distance to that mean, or with ``paper`` the distance.
        backbone: maps a batch's features to ``[subject, feature]``. Pass it again to ``load_from_checkpoint``.
        standardize: penalise the weights of features scaled to unit variance.
        steps: the solver's maximum number of steps in each epoch.
        tolerance: the relative duality gap at which the solver stops earlier.
        learning_rate: Adam's learning rate for the backbone.
        width: the number of input features. Unless ``tasks`` is given too, both come from the DataModule.
        tasks: the tasks to predict.

    Example:
        ``L.Trainer(max_epochs=10).fit(CentralizedModule(gamma=2.0, coupling=100.0), data)``
    """

    unit: Tensor
    subjects: Tensor

    def __init__(
        self,
        gamma: float = 1.0,
        coupling: float = 1.0,
        penalty: Penalty = "squared",
        backbone: nn.Module | None = None,
        standardize: bool = True,
        steps: int = 300,
        tolerance: float = 1e-4,
        learning_rate: float = 1e-3,
        width: int | None = None,
        tasks: Sequence[Task | dict[str, Any]] | None = None,
    ) -> None:
        super().__init__()
        self.save_hyperparameters(ignore="backbone")
        model_keys = {key: value for key, value in self.hparams.items() if key in Centralized.model_fields}
        self.settings = Centralized.parse({**model_keys, "relative": False, "max_steps": steps})
        if len(self.settings.grid()) > 1:
            raise InputError(f"CentralizedModule({gamma=}, {coupling=}) got a list. Pass one value for each.")
        # Stored as built-in types, since a checkpoint that contains a NumPy scalar would need unpickling.
        self.hparams.update(
            self.settings.model_dump(include=set(self.hparams)) | self.settings.grid()[0],
            steps=self.settings.max_steps,
            learning_rate=float(learning_rate),
        )
        self.backbone = nn.Identity() if backbone is None else backbone
        self.epoch_batches: list[Batch] = []
        self.initialize_layers(width, tasks)

    def build(self, width: int) -> None:
        parameter = next(self.backbone.parameters(), torch.empty(0))
        feature_count = self._extract_features([parameter.new_zeros(2, width)]).shape[1]
        #: ``[task, feature]`` and ``[task]``, for unscaled features.
        self.weights = nn.Parameter(torch.zeros(len(self.tasks), feature_count), requires_grad=False)
        self.intercept = nn.Parameter(torch.zeros(len(self.tasks)))
        self.register_buffer("scale", torch.ones(feature_count))
        self.register_buffer("unit", torch.ones(len(self.tasks)))
        self.register_buffer("subjects", torch.zeros(len(self.tasks)))

    @torch.no_grad()
    def _extract_features(self, batches: Sequence[Tensor]) -> Tensor:
        """Return the backbone's outputs in evaluation mode, and restore each submodule's mode."""
        modes = {module: module.training for module in self.backbone.modules()}
        features = torch.cat([self.backbone.eval()(x) for x in batches])
        for module, mode in modes.items():
            module.training = mode
        return features

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        checkpoint["backbone"] = type(self.backbone).__name__

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if checkpoint["backbone"] != type(self.backbone).__name__:
            raise InputError(
                f"The checkpoint was saved with a backbone of class {checkpoint['backbone']}, but this module has "
                f"{type(self.backbone).__name__}. Pass backbone=<instance of the saved class> to load_from_checkpoint."
            )
        super().on_load_checkpoint(checkpoint)

    def forward(self, x: Tensor) -> Tensor:
        """Return ``[subject, task]`` scores: logits for classes, and otherwise values in the targets' units."""
        return self._compute_scores(self.backbone(x.to(self.weights)))

    def _compute_scores(self, features: Tensor) -> Tensor:
        with torch.autocast(features.device.type, enabled=False):
            fitted = features.to(self.weights) @ self.weights.T + self.intercept
        class_mask = torch.tensor([task.kind.is_classification for task in self.tasks], device=fitted.device)
        return torch.where(class_mask, LOGIT_SLOPE * (fitted - 0.5), fitted)

    def objective(self, features: Tensor, targets: Tensor) -> Tensor:
        """Return the penalised square-root loss on backbone outputs, with errors scaled to the training set size."""
        row_counts = (~targets.isnan()).sum(0).clamp(min=1)
        residual_scale = (self.subjects / row_counts).where(self.subjects > 0, 1.0).sqrt() / self.unit
        weights = self.weights * self.scale / self.unit[:, None]
        with torch.autocast(features.device.type, enabled=False):
            # The objective depends only on residuals, so the scaled residuals are passed as targets with zero inputs.
            fitted = features.to(weights) @ self.weights.T + self.intercept
            residuals = (targets.to(weights) - fitted) * residual_scale
            settings = (self.hparams[key] for key in ("gamma", "coupling", "penalty"))
            zeros = weights.new_zeros(len(features), weights.shape[1])
            intercept = torch.zeros_like(self.intercept)
            return centralized_objective(weights, zeros, residuals, *settings, intercept=intercept)

    def compute_loss(self, x: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        features = self.backbone(x.to(self.weights))
        return self.objective(features, targets), self._compute_scores(features)

    def on_train_epoch_start(self) -> None:
        self.epoch_batches = []

    def on_train_batch_end(self, outputs: Any, batch: Batch, batch_idx: int) -> None:
        self.epoch_batches.append(batch)
        # Not at the epoch's end, which comes after validation and its checkpoint.
        if self.trainer.is_last_batch or self.trainer.global_step == self.trainer.max_steps:
            inputs, batch_targets = zip(*self.epoch_batches, strict=True)
            features = self._extract_features([x.to(self.weights) for x in inputs])
            targets = torch.cat(batch_targets)
            self.epoch_batches = []
            self.descend(features, targets)
            # DDP synchronizes only gradients, and the ranks' solutions can differ by rounding.
            self.synchronize_state()
            objective = self.objective(features, targets)
            self.log("train/objective", objective, on_step=False, on_epoch=True, batch_size=1, sync_dist=True)

    @torch.no_grad()
    def descend(self, features: Tensor, targets: Tensor) -> None:
        """Update the linear weights with the solver of ``model=centralized``, starting from their current values."""
        problem = Problem.create_single_fit(features, targets, self.tasks, self.settings.grid()[0])
        solver = SparseSolver(problem, self.settings.create_solver_options(allow_float32=features.dtype.itemsize < 8))
        solver.solve(self.weights)
        state = solver.get_state(0)
        observed_mask = ~targets.isnan()
        self.weights.copy_(state["weights"])
        self.intercept.copy_(state["intercept"])
        self.unit.copy_(solver.blocks.compute_target_scales(0, problem.fits.permutation_index)[1][0])
        self.subjects.copy_(observed_mask.sum(0))
        if self.settings.standardize:
            self.scale.copy_(features[observed_mask.nonzero()[:, 0]].std(0, correction=0))

    def configure_optimizers(self) -> torch.optim.Optimizer:
        # The intercept is set by the solver. It is listed so that global_step advances for checkpoints.
        groups: list[dict[str, Any]] = [{"params": [self.intercept], "lr": 0.0}]
        trainable = [weight for weight in self.backbone.parameters() if weight.requires_grad]
        if trainable:
            groups.append({"params": trainable})
        return torch.optim.Adam(groups, self.hparams["learning_rate"])
