"""The kernels, targets and penalties of ``model=centralized_ridge``, for regressions that have the same rows."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from neuromtl.kernels.algebra import multiply_matrices
from neuromtl.models.base import Problem
from neuromtl.models.engine import Engine
from neuromtl.models.linear import dual_ridge
from neuromtl.models.linear.dual_ridge import DowndatedRidge, InverseRidge
from neuromtl.models.linear.factored_ridge import FactoredRidge
from neuromtl.models.linear.feature_rows import ALL_SUBJECTS, FeatureRows

#: The prior on the slope of a task's target on the source model's score.
SOURCE_SLOPE_MEAN = 0.7
SOURCE_SLOPE_SD = 0.3
#: The prior SD of the fraction by which ridge predictions are over-shrunk.
INFLATION_SD = 0.5
#: The memory limit of the precision matrices that are cached for other fits on the same features.
MAX_CACHE_BYTES = 1 << 29
#: Precision matrices are derived from those of all subjects only if the cache can hold this many of the latter.
MIN_CACHED_PRECISION_COUNT = 16


@dataclass(frozen=True)
class SourcePredictions:
    """The predictions for this cohort by pretrained ("source") models.

    Attributes:
        scores: ``[subject, source task]``.
        prior: ``[task, source task]`` slopes on the matching source task's score. A row of zeros has no match.
        scale: ``[source task]`` factors that standardise the scores as inputs; 0 for a task at chance level.
        mask: ``[task, source task]``, the scores that each task may use as sources, apart from its ``prior``.
        names: the display name of each source task.
    """

    scores: Tensor
    prior: Tensor
    scale: Tensor
    mask: Tensor
    names: tuple[str, ...] = ()


class KernelSettings(NamedTuple):
    """A feature matrix index and the settings of ``CentralizedRidge``, with alpha in absolute units."""

    matrix: int
    penalty: float
    coupling: float


class FitBlock(NamedTuple):
    """Fits of one split that are solved together. ``mask`` ``[regression, fit]`` marks the pairs with ``settings``."""

    settings: KernelSettings
    split: int
    fit_indices: Tensor
    mask: Tensor


@dataclass(frozen=True)
class Solution:
    """The fits of one training set. Tensors are ``[row, regression, permutation]`` unless stated.

    Attributes:
        predictions: for the rows outside ``train_mask`` only.
        errors: the training rows' leave-one-group-out errors, if they are required.
        source_slope: ``[regression, permutation]``, the fitted slope on the source model's score.
    """

    train_mask: Tensor
    y: Tensor
    dual: Tensor
    predictions: Tensor
    errors: Tensor | None
    source_slope: Tensor


class CoupledSystem:
    """Multi-task ridge regressions that share a kernel, whose rows are pairs of a subject and one of the coupled tasks.

    Each row of ``task_groups`` (``[regression, member]``) lists one regression's tasks. ``offsets``, if given, are a
    pretrained model's ``[subject, task]`` scores for these tasks, which enter with a fitted slope.
    """

    def __init__(self, problem: Problem, task_groups: Tensor, offsets: Tensor | None, engine: Engine) -> None:
        self.problem = problem
        self.task_groups = task_groups
        self.offsets = None if offsets is None else offsets.to(engine.device)
        self.device = engine.device
        self.dtype = engine.dtype
        self.tasks = task_groups.flatten().tolist()
        self.member_count = task_groups.shape[1]
        self.member, self.subject = problem.membership[:, task_groups[0]].T.nonzero().T
        self.task = task_groups[:, self.member].T
        self.class_mask = torch.tensor(
            [problem.tasks[t].kind.is_classification for t in task_groups[:, 0]], device=self.device
        )
        self.group = self.subject if problem.groups is None else problem.groups[self.subject]
        self.offset = None if offsets is None else offsets[self.subject[:, None], self.task].to(self.device)
        self._subject_mask = problem.membership[:, task_groups[0]].any(1)
        self._train_masks = problem.fits.splits.train[:, self.subject].to(self.device)
        self._has_classes = any(problem.tasks[task].kind.is_classification for task in self.tasks)
        # The inverse for all subjects pays only if it serves the other targets too.
        self._restricts_precision = (
            self.member_count == 1
            and len(self.tasks) < len(problem.tasks)
            and dual_ridge.MIN_RESTRICT_FRACTION <= len(self.subject) / len(problem.membership) < 1
            and MIN_CACHED_PRECISION_COUNT * 8 * len(problem.membership) ** 2 <= MAX_CACHE_BYTES
        )
        self._precisions: dict[KernelSettings, Tensor] = {}
        #: The kernel of the latest ``FactoredRidge``, by matrix index and split, for reuse with other penalties.
        self._training_kernel: dict[tuple[int, int], Tensor] = {}
        self._group_batches: dict[int, list[Tensor]] = {}
        self._prediction_indices: dict[int, tuple[Tensor, np.ndarray]] = {}
        #: By fit and regression, the ``[row]`` duals and the offset's slope of the fits whose state a study reads.
        self._duals: dict[tuple[int, int], tuple[Tensor, Tensor]] = {}

    def iterate_solutions(self, fit_indices: Tensor) -> Iterator[tuple[FitBlock, Solution]]:
        """Solve the fits ``fit_indices``, together where they share a split and settings, and one inverse at a time."""
        fits = self.problem.fits
        for settings, blocks in self._group_fits(fit_indices).items():
            for block in blocks:
                permutations = fits.permutation_index[block.fit_indices]
                solution = self._solve(settings, block.split, permutations)
                if len(fit_indices) == 1 or fits.splits[block.split].role != "inner":
                    is_stored = block.mask & ((permutations == 0) | (len(fit_indices) == 1))
                    for regression, column in is_stored.nonzero().tolist():
                        parts = solution.dual[:, regression, column], solution.source_slope[regression, column]
                        self._duals[int(block.fit_indices[column]), regression] = parts[0].clone(), parts[1]
                yield block, solution
            self._precisions.clear()

    def _get_setting(self, name: str, fit_indices: Tensor) -> Tensor:
        """Return ``[regression, fit]`` values. A setting has one value for each fit, or one for each fit and task."""
        values = self.problem.fits.settings[name][fit_indices]
        return values.expand(len(self.task_groups), -1) if values.dim() == 1 else values[:, self.task_groups[:, 0]].T

    def _group_fits(self, fit_indices: Tensor) -> dict[KernelSettings, list[FitBlock]]:
        """A training set's variance is rounded, so that most splits have equal settings without using test subjects."""
        fits = self.problem.fits
        matrices = fits.matrix[fit_indices]
        split_indices = fits.split[fit_indices]
        unit = torch.empty(len(fit_indices), dtype=torch.float64)
        for matrix in matrices.unique().tolist():
            splits, split_index = split_indices[matrices == matrix].unique(return_inverse=True)
            variance = self._compute_variances(matrix, fits.splits.train[splits] & self._subject_mask)
            unit[matrices == matrix] = 2 ** variance.where(variance > 0, 1.0).log2().round()[split_index]
        penalty = self._get_setting("alpha", fit_indices) * unit
        coupling = self._get_setting("coupling", fit_indices) if self.member_count > 1 else torch.ones_like(penalty)
        columns = torch.broadcast_tensors(matrices, penalty, coupling, split_indices)
        keys = np.stack([column.flatten().numpy() for column in columns])
        order = np.lexsort(keys[::-1])
        boundaries = np.flatnonzero(np.diff(keys[:, order]).any(0)) + 1
        blocks = defaultdict(list)
        for cells in np.split(order, boundaries):
            regressions, positions = np.divmod(cells, len(fit_indices))
            mask = np.zeros((len(self.task_groups), len(fit_indices)), bool)
            mask[regressions, positions] = True
            used_mask = mask.any(0)
            matrix_index, *values, split = keys[:, cells[0]].tolist()
            settings = KernelSettings(int(matrix_index), *values)
            parts = map(torch.from_numpy, (fit_indices.numpy()[used_mask], mask[:, used_mask]))
            blocks[settings].append(FitBlock(settings, int(split), *parts))
        return blocks

    def _compute_variances(self, matrix: int, masks: Tensor) -> Tensor:
        """Return the ``[mask]`` summed variance of the features over the subjects in ``[mask, subject]`` ``masks``."""
        gram = self._get_gram(matrix)
        averaging = masks.to(gram)
        averaging /= averaging.sum(1, keepdim=True)
        return (averaging @ gram.diagonal() - (averaging @ gram * averaging).sum(1)).double().cpu()

    def _compute_source_outputs(self, block: FitBlock, solution: Solution) -> Tensor:
        """Return the ``[subject, regression, fit]`` mean output of the coupled tasks, without intercepts or offsets."""
        gram = self._get_gram(block.settings.matrix)
        coupling = block.settings.coupling
        dual = solution.dual.flatten(1) * (coupling + (1 - coupling) / self.member_count)
        dual = dual.new_zeros(len(gram), dual.shape[1]).index_add_(0, self.subject.to(self.device), dual)
        return multiply_matrices(dual.T, gram).T.reshape(len(gram), *solution.dual.shape[1:])

    def _compute_held_out_outputs(self, solution: Solution) -> Tensor:
        assert solution.errors is not None
        outputs = solution.y - solution.errors
        if self._has_classes:
            outputs += self._compute_mean_shift(solution) * self.class_mask[:, None]
        return outputs

    def write_scores(self, block: FitBlock, solution: Solution, scores: Tensor) -> None:
        """Write the test predictions of ``block`` to ``scores``, which is ``[fit, prediction]``."""
        splits = self.problem.fits.splits
        split = block.split
        if split not in self._prediction_indices:
            rows = splits.test[split, self.subject].nonzero()[:, 0]
            test_mask = self.problem.membership & splits.test[split, :, None]
            table = (test_mask.flatten().cumsum(0) - 1).view_as(test_mask)
            indices = table[self.subject[rows, None], self.task[rows]].numpy()
            self._prediction_indices[split] = rows.to(self.device), indices
        rows, indices = self._prediction_indices[split]
        if splits[split].is_leave_one_group_out:
            predictions = self._compute_held_out_outputs(solution)
        else:
            predictions = solution.y - block.settings.penalty * solution.dual
            predictions[~solution.train_mask] = solution.predictions
        # NumPy indexes small arrays several times faster than PyTorch.
        regressions, columns = block.mask.numpy().nonzero()
        values = predictions.index_select(0, rows).cpu().numpy()[:, regressions, columns]
        scores.numpy()[block.fit_indices.numpy()[columns], indices[:, regressions]] = values

    def score_as_source(self, block: FitBlock, solution: Solution) -> Tensor:
        """Return ``[subject, regression, fit]`` scores of the test subjects, with or without a target; 0 for others.

        A score is the mean of the coupled tasks' outputs, minus its mean over the training rows. On a leave-out split,
        no score depends on its subject's family.
        """
        splits = self.problem.fits.splits
        subject = self.subject.to(self.device)
        train_mask = solution.train_mask
        scores = self._compute_source_outputs(block, solution)
        if self.offsets is not None:
            scores = scores + self.offsets[:, self.task_groups].mean(-1, keepdim=True) * solution.source_slope
        scores = scores - scores[subject[train_mask]].mean(0)
        if splits[block.split].is_leave_one_group_out:
            assert solution.errors is not None and self.problem.groups is not None
            # Adding the shift gives every row the intercept of the whole training set, which is then removed.
            held_out = (solution.y - solution.errors + self._compute_mean_shift(solution))[train_mask]
            member = self.member.to(self.device)[train_mask]
            subject = subject[train_mask]
            member_sizes = member.bincount()[member][:, None, None]
            held_out += _sum_by_index(scores[subject] - solution.y[train_mask], member) / member_sizes
            # A relative who lacks the target has no closed-form held-out score, and gets the mean.
            scores[torch.isin(self.problem.groups, self.group[train_mask.cpu()]).to(self.device)] = 0
            scores.index_add_(0, subject, held_out / subject.bincount()[subject][:, None, None])
        return scores.cpu() * splits.test[block.split, :, None, None]

    def get_coefficients(self, fit: int) -> tuple[Tensor, Tensor]:
        """Return the ``[task, subject]`` duals of ``fit`` for ``self.tasks``, and the ``[task]`` slopes on offsets."""
        fit_indices = torch.tensor([fit])
        if (fit, 0) not in self._duals:
            list(self.iterate_solutions(fit_indices))
        parts = [self._duals[fit, regression] for regression in range(len(self.task_groups))]
        dual, slope = map(torch.stack, zip(*parts, strict=True))
        coupling = self._get_setting("coupling", fit_indices)[..., None].to(dual)
        is_same_task = (self.member == torch.arange(self.member_count)[:, None]).to(dual)
        dual = (dual[:, None] * (coupling + (1 - coupling) * is_same_task)).flatten(0, 1)
        by_subject = dual.new_zeros(len(dual), len(self.problem.membership))
        return by_subject.index_add_(1, self.subject.to(self.device), dual), slope.repeat_interleave(self.member_count)

    def _solve(self, settings: KernelSettings, split: int, permutations: Tensor) -> Solution:
        splits = self.problem.fits.splits
        train_mask = self._train_masks[split]
        y = self.problem.targets[permutations, self.subject[:, None, None], self.task[..., None]].to(self.device)
        # The solver is linear, so the offset is fitted as one more target and its slope is applied afterwards.
        stacked = y if self.offset is None else torch.cat([y, self.offset[..., None]], -1)
        needs_errors = self.offset is not None or splits[split].is_leave_one_group_out
        factored = None if needs_errors else self._create_factored_solver(settings, split)
        solver = factored or self._create_solver(settings, train_mask)
        dual, predictions = solver.solve(stacked.flatten(1))
        errors = None
        if needs_errors and not isinstance(solver, FactoredRidge):
            if split not in self._group_batches:
                rows = splits.train[split, self.subject].nonzero()[:, 0]
                batches = dual_ridge.batch_groups_by_size(self.group[rows])
                self._group_batches[split] = [rows[batch].to(self.device) for batch in batches]
            errors = solver.compute_held_out_errors(dual, self._group_batches[split]).view(stacked.shape)
        dual = dual.view(stacked.shape)
        predictions = predictions.view(len(predictions), *stacked.shape[1:])
        if self.offset is None or errors is None:
            return Solution(train_mask, y, dual, predictions, errors, y.new_zeros(y.shape[1:]))
        slope = _estimate_source_slope(*(part[train_mask] for part in (y, errors[..., :-1], errors[..., -1:])))
        dual, predictions, errors = (part[..., :-1] - slope * part[..., -1:] for part in (dual, predictions, errors))
        return Solution(train_mask, y, dual, predictions + slope * self.offset[~train_mask][..., None], errors, slope)

    def _create_factored_solver(self, settings: KernelSettings, split: int) -> FactoredRidge | None:
        """Return a solver for ``split`` alone, or None if other splits could share the inverse of its matrix."""
        fits = self.problem.fits
        train_mask = self._train_masks[split]
        key = settings.matrix, split
        rows = (~train_mask).int().argsort(stable=True)
        if key not in self._training_kernel:
            if self.problem.matrices[settings.matrix].is_shared or (fits.split[fits.matrix == key[0]] != split).any():
                return None
            subject = self.subject.to(self.device)
            gram = self._get_gram(settings.matrix).index_select(0, subject[rows])
            self._training_kernel = {key: gram.gather(1, subject[train_mask].expand(len(gram), -1)).double()}
        kernel = self._training_kernel[key]
        member = self.member.to(self.device)
        if settings.coupling != 1:
            is_same_task = member[rows, None] == member[train_mask]
            kernel = kernel * torch.where(is_same_task, 1.0, kernel.new_tensor(settings.coupling))
        dtype = self.dtype if fits.splits[split].role == "inner" else torch.float64
        return FactoredRidge(kernel, settings.penalty, member, train_mask, dtype)

    def _create_solver(self, settings: KernelSettings, train_mask: Tensor) -> DowndatedRidge | InverseRidge:
        if not dual_ridge.should_downdate(train_mask):
            kernel = self._build_kernel(settings, self.subject, self.member, train_mask.nonzero()[:, 0])
            return InverseRidge(kernel, settings.penalty, self.member.to(self.device), train_mask)
        if settings not in self._precisions:
            if self._restricts_precision and self.problem.matrices[settings.matrix].is_shared:
                subject = torch.arange(len(self._subject_mask))
                precision = self._get_precision(settings, subject, torch.zeros_like(subject))
                precision = dual_ridge.restrict_precision(precision, self._subject_mask.to(self.device))
            else:
                precision = self._get_precision(settings, self.subject, self.member)
            self._precisions[settings] = precision
        return DowndatedRidge(self._precisions[settings], train_mask)

    def _get_precision(self, settings: KernelSettings, subject: Tensor, member: Tensor) -> Tensor:
        """Return the precision matrix of the rows with these ``[row]`` indices, cached with shared features."""
        features = self.problem.matrices[settings.matrix]
        key = (subject.numpy().tobytes(), member.numpy().tobytes(), *settings[1:])
        if key in features.derived_cache:
            return features.derived_cache[key]
        kernel = self._build_kernel(settings, subject, member, torch.arange(len(subject), device=self.device))
        precision = dual_ridge.compute_precision(kernel, settings.penalty, member.to(self.device))
        cached_bytes = sum(tensor.nbytes for tensor in features.derived_cache.values())
        # The matrices of all subjects serve many targets, so they are cached even if others have filled the cache.
        has_priority = self._restricts_precision and len(subject) == len(self._subject_mask)
        if features.is_shared and precision.nbytes + cached_bytes < MAX_CACHE_BYTES * (1 + has_priority / 2):
            features.derived_cache[key] = precision
        return precision

    def _build_kernel(self, settings: KernelSettings, subject: Tensor, member: Tensor, columns: Tensor) -> Tensor:
        """Return the ``[row, len(columns)]`` kernel between all rows and the rows at the indices ``columns``."""
        subject = subject.to(self.device)
        member = member.to(self.device)
        kernel = self._get_gram(settings.matrix).index_select(0, subject[columns]).index_select(1, subject).T.double()
        if settings.coupling != 1:
            kernel *= torch.where(member[:, None] == member[columns], 1.0, kernel.new_tensor(settings.coupling))
        return kernel

    def _get_gram(self, matrix: int) -> Tensor:
        fits = self.problem.fits
        train_mask = fits.splits.train[fits.split[fits.matrix == matrix][0]].to(self.device)
        rows = FeatureRows(self.problem.matrices[matrix], torch.arange(len(train_mask)), train_mask, self.dtype)
        return rows.get_gram(ALL_SUBJECTS)

    def _compute_mean_shift(self, solution: Solution) -> Tensor:
        """Return how much excluding each row's group lowers the mean of its task's training targets.

        Excluding a case lowers the intercept that scores it. Without this correction, weak scores rank cases last.
        """
        train_mask = solution.train_mask[:, None, None]
        group_index = (self.group * self.member_count + self.member).unique(return_inverse=True)[1].to(self.device)
        y = solution.y if self.offset is None else solution.y - solution.source_slope * self.offset[..., None]
        terms = y.where(train_mask, 0.0), train_mask.to(y)
        task_sum, task_size = (_sum_by_index(values, self.member.to(self.device)) for values in terms)
        group_sum, group_size = (_sum_by_index(values, group_index) for values in terms)
        return (group_sum - group_size * task_sum / task_size) / (task_size - group_size).clamp(min=1)


def _estimate_source_slope(y: Tensor, target_errors: Tensor, source_errors: Tensor) -> Tensor:
    """Return the slope in [0, 1] of ``y`` on a pretrained score, from the held-out errors of ridge fits to each.

    With many features, ridge predictions are over-shrunk, and that score would gain weight only to increase their
    variance. This regression therefore also fits a factor that enlarges them, and the slope is divided by that factor.
    """
    held_out = (y - target_errors) - (y - target_errors).mean(0)
    residuals = target_errors - SOURCE_SLOPE_MEAN * source_errors
    noise = residuals.square().mean(0).clamp(min=1e-30)
    # The 2 x 2 normal equations are [[a, b], [b, c]] @ [inflation, slope - prior mean] = [u, v].
    a = held_out.square().sum(0) + noise / INFLATION_SD**2
    b = (held_out * source_errors).sum(0)
    c = source_errors.square().sum(0) + noise / SOURCE_SLOPE_SD**2
    u = (held_out * residuals).sum(0)
    v = (source_errors * residuals).sum(0)
    inflation = ((u * c - v * b) / (a * c - b**2)).clamp(min=0)
    return ((SOURCE_SLOPE_MEAN + (v - b * inflation) / c) / (1 + inflation)).clamp(0, 1)


def _sum_by_index(values: Tensor, index: Tensor) -> Tensor:
    """Return, for each row of ``values``, the sum of all rows with the same ``index``."""
    return values.new_zeros(int(index.max()) + 1, *values.shape[1:]).index_add_(0, index, values)[index]
