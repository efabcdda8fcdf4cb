"""The epochs of a batch of fits: their targets, loss curves and early stopping, however their steps are computed."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol, Self

import torch
from torch import Tensor

from neuromtl.fits import Fits, get_padded_indices
from neuromtl.models.base import Problem
from neuromtl.models.engine import Engine
from neuromtl.models.networks.loss import compute_output_scales

#: Maps ``[subject, task]`` outputs, targets and an observed mask to ``[subject, task]`` losses.
SubjectLoss = Callable[[Tensor, Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class TrainingTargets:
    """The targets of each fit.

    Attributes:
        values: ``[fit, subject, task]`` on the device, standardised if continuous, and zero for test subjects.
        loss_weights: shaped like ``values``, and zero where there is no target.
        mean, scale: ``[fit, task]`` on the CPU, which convert outputs to the targets' units.
    """

    values: Tensor
    loss_weights: Tensor
    mean: Tensor
    scale: Tensor

    @classmethod
    def from_problem(cls, problem: Problem, task_weights: Tensor, engine: Engine) -> Self:
        fits = problem.fits
        train_mask = fits.splits.train[fits.split]
        targets = problem.targets[fits.permutation_index]
        mean, scale = compute_output_scales(problem.tasks, targets, train_mask)
        observed_mask = problem.membership & (train_mask | fits.splits.validation[fits.split])[..., None]
        loss_weights = observed_mask.double()
        if problem.balanced:
            is_binary = torch.tensor([task.kind.is_classification for task in problem.tasks])
            case_fraction = targets.where(train_mask[..., None], torch.nan).nanmean(1, keepdim=True)
            class_weights = 0.5 / torch.where(targets == 1, case_fraction, 1 - case_fraction)
            loss_weights = class_weights.where(observed_mask & is_binary & class_weights.isfinite(), loss_weights)
        values = ((targets - mean[:, None]) / scale[:, None]).where(observed_mask, 0.0)
        loss_weights = loss_weights * task_weights
        return cls(values.to(engine.device, engine.dtype), loss_weights.to(engine.device, engine.dtype), mean, scale)


class FitGroup(Protocol):
    """Fits whose steps are one computation. Each ``fit`` axis or index below is a position in ``fit_indices``."""

    fit_indices: Tensor

    def train_epoch(self, epoch: int, active_mask: Tensor) -> Tensor:
        """Return the ``[fit]`` training loss per subject. Fits outside ``active_mask`` have stopped early."""

    def predict(self, rows: Tensor) -> Tensor:
        """Return ``[fit, row, task]`` outputs in evaluation mode, for the ``[fit, row]`` subject indices ``rows``."""

    def copy_weights(self, fit: int) -> dict[str, Tensor]: ...

    def set_weights(self, fit: int, weights: dict[str, Tensor]) -> None: ...

    def release_buffers(self) -> None:
        """Free what only training needs."""


class FitBatch:
    """Trains ``groups``, which partition ``fits``, by epoch. ``history`` has each epoch's ``[fit]`` losses."""

    def __init__(self, groups: Sequence[FitGroup], fits: Fits, targets: TrainingTargets, patience: int | None) -> None:
        device = targets.values.device
        self.groups = groups
        self.fits = fits
        self.targets = targets
        self.patience = patience
        self.group_indices = [group.fit_indices.to(device) for group in groups]
        self.positions = {
            fit: (group, position) for group in groups for position, fit in enumerate(group.fit_indices.tolist())
        }
        self.active_mask = torch.ones(len(fits), dtype=torch.bool, device=device)
        self.stopped_groups: set[int] = set()
        self.history: dict[str, list[Tensor]] = {}
        self.best_weights: dict[int, dict[str, Tensor]] = {}
        self.best_loss = torch.full((len(fits),), torch.inf, dtype=torch.float64, device=device)
        self.stale_epochs = torch.zeros_like(self.active_mask, dtype=torch.long)

    @property
    def has_stopped(self) -> bool:
        return len(self.stopped_groups) == len(self.groups)

    def train_epoch(self, epoch: int, compute_losses: SubjectLoss) -> Tensor:
        """Train and validate once. Return the ``[fit]`` mask of the fits that trained."""
        active_mask = self.active_mask.clone()
        losses = torch.full_like(self.best_loss, torch.nan)
        for index, (group, indices) in enumerate(zip(self.groups, self.group_indices, strict=True)):
            if index not in self.stopped_groups:
                losses[indices] = group.train_epoch(epoch, active_mask[indices]).double()
        self._record_loss("train_loss", losses)
        if self.patience is not None:
            self._validate(self.patience, compute_losses)
        return active_mask

    def _record_loss(self, name: str, losses: Tensor) -> None:
        self.history.setdefault(name, []).append(losses.where(self.active_mask, torch.nan))

    @torch.no_grad()
    def _validate(self, patience: int, compute_losses: SubjectLoss) -> None:
        masks = self.fits.splits.validation[self.fits.split]
        losses = torch.full_like(self.best_loss, torch.nan)
        for index, group in enumerate(self.groups):
            if index in self.stopped_groups:
                continue
            group_masks = masks[group.fit_indices]
            rows = get_padded_indices(group_masks)[0].to(losses.device)
            outputs = group.predict(rows).to(self.targets.values.dtype)
            counts = group_masks.sum(1).tolist()
            for position, (fit, count) in enumerate(zip(group.fit_indices.tolist(), counts, strict=True)):
                subjects = rows[position, :count]
                weights = self.targets.loss_weights[fit, subjects]
                values = compute_losses(outputs[position, :count], self.targets.values[fit, subjects], weights > 0)
                losses[fit] = (values * weights).sum() / count
        self._record_loss("validation_loss", losses)
        improved = self.active_mask & (losses < self.best_loss)
        self.best_loss = torch.where(improved, losses, self.best_loss)
        for fit in improved.nonzero()[:, 0].tolist():
            group, position = self.positions[fit]
            self.best_weights[fit] = group.copy_weights(position)
        self.stale_epochs = (self.stale_epochs + 1).masked_fill_(improved, 0)
        self.active_mask &= self.stale_epochs < patience
        self.stopped_groups = {
            index for index, indices in enumerate(self.group_indices) if not self.active_mask[indices].any()
        }

    @torch.no_grad()
    def finish(self, problem: Problem) -> Tensor:
        """Restore each fit's best epoch, and return ``[fit, prediction]`` test scores in the targets' units."""
        while self.best_weights:
            fit, weights = self.best_weights.popitem()
            group, position = self.positions[fit]
            group.set_weights(position, weights)
        scores = problem.create_empty_scores()
        for group in self.groups:
            masks = self.fits.splits.test[self.fits.split[group.fit_indices]]
            outputs = group.predict(get_padded_indices(masks)[0].to(self.active_mask.device)).double().cpu()
            group.release_buffers()
            for fit, mask, values in zip(group.fit_indices.tolist(), masks, outputs, strict=True):
                values = values[: int(mask.sum())] * self.targets.scale[fit] + self.targets.mean[fit]
                predictions = values[problem.membership[mask]]
                scores[fit, : len(predictions)] = predictions
        return scores

    def get_curves(self) -> dict[str, Tensor]:
        """Return the ``[fit, epoch]`` losses by name, NaN after a fit has stopped."""
        return {name: torch.stack(epochs, 1).cpu() for name, epochs in self.history.items()}
