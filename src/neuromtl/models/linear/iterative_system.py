"""The regressions of ``coupled_system``, solved by Lanczos iteration without a Gram matrix."""

from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from math import ceil
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from neuromtl.models.base import Problem
from neuromtl.models.engine import Engine
from neuromtl.models.linear.coupled_system import CoupledSystem, FitBlock, Solution
from neuromtl.models.linear.feature_operator import FeatureOperator
from neuromtl.models.linear.lanczos import LanczosProcess

#: As fractions of the centred targets' norm: the residual at which an iteration stops, and the largest that a fit may
#: have when it is recomputed from the fit's outputs.
RESIDUAL_TOLERANCE = 5e-5
MAX_VERIFIED_RESIDUAL = 2e-4
MAX_REFINEMENTS = 2
#: An inner fit's tolerances are this much larger. Only the smallest alphas come near them, and their error stays far
#: below the sampling error of the held-out scores.
INNER_TOLERANCE_FACTOR = 100
#: The number of basis vectors for each right-hand side that the memory budget assumes.
BUDGETED_BASIS_SIZE = 128
#: More right-hand sides in one product do not make it faster.
MAX_BATCH_SIZE = 128


class RightHandSide(NamedTuple):
    """One target on one training set. Its fits differ only in their penalty, and share a Krylov basis."""

    coupling: float
    split: int
    regression: int
    permutation: int


class RidgeFit(NamedTuple):
    """A fit's ``[row]`` duals, and its ``[member, subject]`` outputs for each coupled task without an intercept."""

    dual: Tensor
    outputs: Tensor


class IterativeSystem(CoupledSystem):
    """A ``CoupledSystem`` without offsets or leave-one-group-out errors, whose right-hand sides advance together.

    A Lanczos vector is zero outside its training rows, and each process stops by its own residual, so test subjects
    affect a fit only through rounding.
    """

    def __init__(self, problem: Problem, task_groups: Tensor, engine: Engine) -> None:
        super().__init__(problem, task_groups, None, engine)
        self._engine = engine
        self._member_masks = F.one_hot(self.member).T.to(self.device, torch.float64)
        self._row_subjects = self.subject.to(self.device)
        #: By fit and regression: the results for the current feature matrix, and the ``[member, feature]`` weights
        #: of the fits whose state a study reads.
        self._ridge_fits: dict[tuple[int, int], RidgeFit] = {}
        self._weights: dict[tuple[int, int], Tensor] = {}
        #: By fit, the ``[member, feature]`` training means that accompany those weights.
        self._means: dict[int, Tensor] = {}
        self.unconverged_mask = torch.zeros(len(problem.fits), dtype=torch.bool)

    def iterate_solutions(self, fit_indices: Tensor) -> Iterator[tuple[FitBlock, Solution]]:
        fits = self.problem.fits
        is_outer = torch.tensor([split.role != "inner" for split in fits.splits])[fits.split]
        stored_mask = (is_outer & (fits.permutation_index == 0)) | (len(fit_indices) == 1)
        blocks_by_matrix: dict[int, list[FitBlock]] = defaultdict(list)
        for settings, blocks in self._group_fits(fit_indices).items():
            blocks_by_matrix[settings.matrix] += blocks
        for index, (matrix, blocks) in enumerate(blocks_by_matrix.items()):
            features = FeatureOperator(self.problem.matrices[matrix])
            engine = self._engine.rescale_progress(index / len(blocks_by_matrix), (index + 1) / len(blocks_by_matrix))
            penalties = list(self._collect_penalties(blocks).items())
            batch_size = ceil(len(penalties) / ceil(len(penalties) / self._get_max_batch_size(matrix)))
            for start in range(0, len(penalties), batch_size):
                stop = min(start + batch_size, len(penalties))
                batch_engine = engine.rescale_progress(start / len(penalties), stop / len(penalties))
                self._solve_batch(features, dict(penalties[start:stop]), stored_mask, batch_engine)
            self._store_means(features, fit_indices[(stored_mask & (fits.matrix == matrix))[fit_indices]])
            for block in blocks:
                yield block, self._assemble_solution(block)
            self._ridge_fits.clear()

    def compute_weights(self, fit: int, columns: Tensor | None) -> tuple[Tensor, Tensor]:
        """Return the ``[task, column]`` weights of ``fit`` for ``self.tasks``, and those tasks' training means."""
        if fit not in self._means:
            list(self.iterate_solutions(torch.tensor([fit])))
        weights = torch.cat([self._weights[fit, regression] for regression in range(len(self.task_groups))])
        means = self._means[fit].repeat(len(self.task_groups), 1)
        return (weights, means) if columns is None else (weights[:, columns], means[:, columns])

    def _store_means(self, features: FeatureOperator, fit_indices: Tensor) -> None:
        if len(fit_indices):
            fits = self.problem.fits
            masks = fits.splits.train[fits.split[fit_indices], None] & self.problem.membership.T[self.task_groups[0]]
            means = features.compute_means(masks.flatten(0, 1)).cpu()
            self._means.update(zip(fit_indices.tolist(), means.split(self.member_count), strict=True))

    def _get_max_batch_size(self, matrix: int) -> int:
        weight_bytes = self.dtype.itemsize * self.member_count * self.problem.matrices[matrix].feature_count
        process_bytes = BUDGETED_BASIS_SIZE * (8 * len(self.subject) + weight_bytes)
        return int(min(MAX_BATCH_SIZE, 1 + self._engine.memory // process_bytes))

    def _compute_variances(self, matrix: int, masks: Tensor) -> Tensor:
        return FeatureOperator(self.problem.matrices[matrix]).compute_variances(masks)

    def _compute_source_outputs(self, block: FitBlock, solution: Solution) -> Tensor:
        return self._stack_fits(block, "outputs").mean(0)

    def _collect_penalties(self, blocks: list[FitBlock]) -> dict[RightHandSide, dict[int, float]]:
        """Return the penalty of each fit index, by right-hand side."""
        permutations = self.problem.fits.permutation_index.tolist()
        penalties: dict[RightHandSide, dict[int, float]] = defaultdict(dict)
        for block in blocks:
            fit_indices = block.fit_indices.tolist()
            for regression, column in block.mask.nonzero().tolist():
                fit = fit_indices[column]
                side = RightHandSide(block.settings.coupling, block.split, regression, permutations[fit])
                penalties[side][fit] = block.settings.penalty
        return penalties

    def _solve_batch(
        self,
        features: FeatureOperator,
        penalties: dict[RightHandSide, dict[int, float]],
        stored_mask: Tensor,
        engine: Engine,
    ) -> None:
        """Solve the fits in ``penalties``, and store the weights of those in the ``[fit]`` ``stored_mask``."""
        targets = {side: self._centre_targets(side) for side in penalties}
        splits = self.problem.fits.splits
        factors = {side: INNER_TOLERANCE_FACTOR if splits[side.split].role == "inner" else 1 for side in penalties}
        processes = [
            LanczosProcess(
                targets[side], list(values.values()), partial(self._centre, side), RESIDUAL_TOLERANCE * factors[side]
            )
            for side, values in penalties.items()
        ]
        duals, weights = self._run_processes(features, list(penalties), processes, engine)
        outputs = _compute_outputs(features, weights)
        fits = [(side, fit, penalty) for side, values in penalties.items() for fit, penalty in values.items()]
        # The iteration's own residual omits rounding errors, so each fit is verified, and refined if necessary.
        for refinement_count in range(MAX_REFINEMENTS + 1):
            corrections = {}
            for index, (side, _, penalty) in enumerate(fits):
                fitted = outputs[index, self.member, self.subject] + penalty * duals[index]
                residual = self._centre(side, targets[side] - fitted)
                scale = factors[side] * targets[side].norm()
                if residual.norm() > MAX_VERIFIED_RESIDUAL * scale:
                    tolerance = float(RESIDUAL_TOLERANCE * scale / residual.norm())
                    corrections[index] = LanczosProcess(residual, [penalty], partial(self._centre, side), tolerance)
            if not corrections or refinement_count == MAX_REFINEMENTS:
                break
            indices = list(corrections)
            sides = [fits[index][0] for index in indices]
            steps = self._run_processes(features, sides, list(corrections.values()), engine.rescale_progress(1, 1))
            duals[indices] += steps[0]
            weights[indices] += steps[1]
            outputs[indices] = _compute_outputs(features, weights[indices])
        for index, (side, fit, _) in enumerate(fits):
            self._ridge_fits[fit, side.regression] = RidgeFit(duals[index], outputs[index])
            self.unconverged_mask[fit] |= index in corrections
            if stored_mask[fit]:
                self._weights[fit, side.regression] = weights[index].to("cpu", copy=True)

    def _run_processes(
        self, features: FeatureOperator, sides: list[RightHandSide], processes: list[LanczosProcess], engine: Engine
    ) -> tuple[Tensor, Tensor]:
        """Advance ``processes`` together; return the duals and weights of each one's penalties, concatenated."""
        while active := [index for index, process in enumerate(processes) if not process.is_finished]:
            vectors = torch.stack([processes[index].vector for index in active])
            weights = self._convert_to_weights(features, vectors, [sides[index].coupling for index in active])
            products = _compute_outputs(features, weights)[:, self.member, self.subject]
            for index, vector_weights, product in zip(active, weights, products, strict=True):
                processes[index].advance(vector_weights, product)
            engine.progress(min(process.progress for process in processes))
        duals, weights_by_process = zip(*(process.compute_solutions() for process in processes), strict=True)
        return torch.cat(duals), torch.cat(weights_by_process)

    def _centre_targets(self, side: RightHandSide) -> Tensor:
        y = self.problem.targets[side.permutation, self.subject, self.task[:, side.regression]].to(self.device)
        # The second pass removes the rounding error of a mean that is large relative to the SD.
        return self._centre(side, self._centre(side, y))

    def _centre(self, side: RightHandSide, values: Tensor) -> Tensor:
        """Return ``[row]`` ``values`` minus their task's training mean; 0 outside the training rows of ``side``."""
        train_mask = self._train_masks[side.split]
        masks = self._member_masks * train_mask
        return values * train_mask - (masks @ values / masks.sum(1).clamp(min=1)) @ masks

    def _convert_to_weights(self, features: FeatureOperator, duals: Tensor, couplings: list[float]) -> Tensor:
        """Return the ``[vector, member, feature]`` weights of ``[vector, row]`` ``duals``."""
        coupling = duals.new_tensor(couplings)[:, None, None]
        by_member = (duals[:, None] * (coupling + (1 - coupling) * self._member_masks)).flatten(0, 1)
        by_subject = duals.new_zeros(len(by_member), len(self.problem.membership))
        weights = features.multiply_left(by_subject.index_add_(1, self._row_subjects, by_member))
        return weights.unflatten(0, (len(duals), self.member_count))

    def _stack_fits(self, block: FitBlock, name: str) -> Tensor:
        """Return the field ``name`` of ``block``'s fits with two more axes, ``[regression, fit]``; 0 if masked."""
        regressions, columns = block.mask.nonzero().T
        keys = zip(block.fit_indices[columns].tolist(), regressions.tolist(), strict=True)
        values = torch.stack([getattr(self._ridge_fits[key], name) for key in keys], -1)
        stacked = values.new_zeros(*values.shape[:-1], *block.mask.shape)
        stacked[..., regressions, columns] = values
        return stacked

    def _assemble_solution(self, block: FitBlock) -> Solution:
        train_mask = self._train_masks[block.split]
        permutations = self.problem.fits.permutation_index[block.fit_indices]
        y = self.problem.targets[permutations, self.subject[:, None, None], self.task[..., None]].to(self.device)
        outputs = self._stack_fits(block, "outputs")[self.member, self.subject]
        masks = self._member_masks * train_mask
        intercepts = torch.tensordot(masks / masks.sum(1, keepdim=True), y - outputs, 1)
        predictions = (outputs + intercepts[self.member])[~train_mask]
        return Solution(train_mask, y, self._stack_fits(block, "dual"), predictions, None, y.new_zeros(y.shape[1:]))


def _compute_outputs(features: FeatureOperator, weights: Tensor) -> Tensor:
    """Return the float64 ``[vector, member, subject]`` outputs of ``[vector, member, feature]`` ``weights``."""
    return features.multiply_right(weights.flatten(0, 1)).double().unflatten(0, weights.shape[:2])
