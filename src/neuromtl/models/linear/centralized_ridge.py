"""``model=centralized_ridge``: ridge regressions with a common centre, and transfer between their targets."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import Annotated, ClassVar, Literal, Self

import pandas as pd
import torch
from pydantic import Field, PositiveFloat, PrivateAttr
from torch import Tensor

from neuromtl.components import Choices
from neuromtl.configs import read_default
from neuromtl.data.cohort import Cohort
from neuromtl.data.readers.limits import get_physical_memory
from neuromtl.errors import InputError
from neuromtl.fits import State
from neuromtl.kernels.algebra import multiply_matrices
from neuromtl.models.base import LeaveOutModel, Problem, Trained
from neuromtl.models.engine import Engine
from neuromtl.models.linear.base import LinearModel, estimate_score_bytes
from neuromtl.models.linear.coupled_system import CoupledSystem, FitBlock, Solution, SourcePredictions
from neuromtl.models.linear.iterative_system import IterativeSystem
from neuromtl.models.linear.solver_cost import SystemSize, Workload, choose_solver, estimate_exact_bytes
from neuromtl.models.linear.transfer import Transfer, estimate_source_scale, fit_transfer
from neuromtl.tasks import Task

UNCONVERGED_WARNING = "did not converge under the iterative solver; raise model.alpha, or set trainer.precision=64"
#: The keys of ``Fits.settings`` that hold each fit's ``Transfer.weights`` and ``Transfer.intercept``.
TRANSFER_WEIGHTS = "transfer_weights"
TRANSFER_INTERCEPT = "transfer_intercept"

PriorVariances = Choices[Annotated[float, Field(ge=0, le=100)]]


class CentralizedRidge(LinearModel, LeaveOutModel):
    """Multi-task ridge: each task's weights are a shared vector plus a deviation, with a squared penalty on both.

    Only tasks that measure the same quantity share a vector. The kernel between two of their subjects is ``x . x'``
    within a task, and ``coupling`` times that between tasks. Every task has a separate intercept. A task's score
    then gains a weighted sum of the scores of its sources: the other quantities, then the pretrained tasks.

    Attributes:
        alpha: the penalty, as a multiple of the features' summed variance, which is rounded to a power of two.
        coupling: 0 fits the tasks independently, and 1 pools them.
        sharing: the prior variances of a task's weights on the other targets' scores, which are averaged by their
            marginal likelihood. 0 alone turns this transfer off.
        lending: the same for the scores of the pretrained runs' tasks.
        solver: ``exact`` inverts the kernel, and ``iterative`` only multiplies by the features. ``auto`` chooses by
            the size of the study.
    """

    name: ClassVar[str] = "centralized_ridge"
    separable: ClassVar[bool] = True
    tunable: ClassVar[tuple[str, ...]] = ("alpha", "coupling")

    alpha: Choices[Annotated[PositiveFloat, Field(ge=1e-4)]] = read_default("model/centralized_ridge", "alpha")
    coupling: Choices[Annotated[float, Field(ge=0, le=1)]] = read_default("model/centralized_ridge", "coupling")
    sharing: PriorVariances = read_default("model/centralized_ridge", "sharing")
    lending: PriorVariances = read_default("model/centralized_ridge", "lending")
    solver: Literal["auto", "exact", "iterative"] = read_default("model/centralized_ridge", "solver")

    _chosen_solver: str = PrivateAttr("exact")
    _source: SourcePredictions | None = PrivateAttr(None)
    #: The settings that have no effect on this cohort.
    _unused_settings: tuple[str, ...] = PrivateAttr(())

    def group_tasks(self, tasks: tuple[Task, ...]) -> list[list[int]]:
        groups = defaultdict(list)
        for index, task in enumerate(tasks):
            groups[task.kind, task.quantity, task.label].append(index)
        return list(groups.values())

    def adapt_to_cohort(self, cohort: Cohort) -> Self:
        model = self.model_copy()
        model._unused_settings = () if len(self.group_tasks(cohort.tasks)) < len(cohort.tasks) else ("coupling",)
        return model

    def attach_source_predictions(self, source: SourcePredictions | None) -> Self:
        model = self.model_copy()
        model._source = source
        return model

    def grid(self) -> list[dict[str, float]]:
        points = (point | dict.fromkeys(self._unused_settings, 0.0) for point in super().grid())
        return list({tuple(point.values()): point for point in points}.values())

    def check(self, cohort: Cohort) -> None:
        if self.is_iterative and self._has_offsets:
            raise InputError(
                "model.solver=iterative cannot use a pretrained run that predicts the same target, whose slope needs "
                "leave-one-out errors. Use model.solver=exact, or omit pretrained."
            )
        required_bytes = estimate_exact_bytes(len(cohort), self._list_system_sizes(cohort))
        if not self.is_iterative and required_bytes > get_physical_memory():
            remedy = "omit pretrained and set" if self._has_offsets else "set"
            raise InputError(
                f"The exact solver of model=centralized_ridge needs {required_bytes / 2**30:,.0f} GiB for "
                f"{len(cohort):,} subjects, and this machine has {get_physical_memory() / 2**30:,.0f} GiB of RAM. "
                f"Use a larger machine, or {remedy} model.solver=iterative."
            )

    @property
    def is_iterative(self) -> bool:
        return (self._chosen_solver if self.solver == "auto" else self.solver) == "iterative"

    @property
    def _has_offsets(self) -> bool:
        return self._source is not None and bool(self._source.prior.any())

    def adapt_to_workload(self, cohort: Cohort, workload: Workload) -> Self:
        """Return the model with ``solver=auto`` resolved. Only the exact solver fits a slope on pretrained scores."""
        model = self.model_copy()
        model._chosen_solver = (
            "exact" if self._has_offsets else choose_solver(workload, self._list_system_sizes(cohort))
        )
        return model

    def _list_system_sizes(self, cohort: Cohort) -> list[SystemSize]:
        membership = ~pd.isna(cohort.targets)
        alpha_count, coupling_count = (len({point[name] for point in self.grid()}) for name in self.tunable)
        regression_counts = Counter(
            (int(membership[:, tasks].sum()), len(tasks), membership[:, tasks].tobytes())
            for tasks in self.group_tasks(cohort.tasks)
        )
        return [
            SystemSize(row_count, count, member_count, alpha_count, coupling_count if member_count > 1 else 1)
            for (row_count, member_count, _), count in regression_counts.items()
        ]

    def bytes_per_fit(self, problem: Problem, width: int, itemsize: int) -> float:
        return estimate_score_bytes(problem)

    def list_prior_variances(self, tasks: tuple[Task, ...]) -> Tensor:
        """Return the ``[prior, source]`` variances of the weights on the sources."""
        counts = [len(self.group_tasks(tasks)), 0 if self._source is None else len(self._source.scale)]
        axes = (value if isinstance(value, tuple) else (value,) for value in (self.sharing, self.lending))
        points = torch.tensor(list(itertools.product(*axes)), dtype=torch.float64)
        return points.repeat_interleave(torch.tensor(counts), 1).unique(dim=0)

    def get_source_mask(self, tasks: tuple[Task, ...]) -> Tensor:
        """Return the ``[task, source]`` mask of the sources that each task may use."""
        groups = self.group_tasks(tasks)
        # The classes of one task are not sources for each other.
        mask = torch.tensor(
            [[all(tasks[index].name != task.name for index in group) for group in groups] for task in tasks]
        )
        if self._source is not None:
            mask = torch.cat([mask, self._source.mask], 1)
        return mask & self.list_prior_variances(tasks).gt(0).any(0)

    def list_source_names(self, tasks: tuple[Task, ...]) -> list[str]:
        """Return the display name of each source: the regressions on ``tasks``, then the pretrained tasks."""
        names = [" + ".join(tasks[index].title for index in group) for group in self.group_tasks(tasks)]
        return names if self._source is None else [*names, *self._source.names]

    def uses_transfer(self, tasks: tuple[Task, ...]) -> bool:
        return bool(self.get_source_mask(tasks).any())

    def score_sources(self, problem: Problem, score_indices: Tensor, engine: Engine) -> Tensor:
        """Return ``[index, subject, regression]`` scores of test subjects, summed over the fits' ``score_indices``."""
        scores = self._create_source_scores(problem, int(score_indices.max()) + 1)
        for system, regressions, block, solution in self._solve(self._create_systems(problem, engine), engine):
            _add_source_scores(scores, score_indices, regressions, block, system.score_as_source(block, solution))
        return scores

    def learn_transfer(
        self, tasks: tuple[Task, ...], scores: Tensor, targets: Tensor, outputs: Tensor, groups: Tensor
    ) -> Transfer:
        """Return one training set's transfer, from its ``score_sources``. See ``fit_transfer`` for the rest."""
        targets = targets.where(~outputs.isnan(), torch.nan)
        scales = [
            estimate_source_scale(scores[..., index], targets[..., members], groups)[:, None]
            for index, members in enumerate(self.group_tasks(tasks))
        ]
        if self._source is not None:
            scales.append(self._source.scale.expand(len(scores), -1))
            scores = torch.cat([scores, self._source.scores.expand(len(scores), -1, -1)], 2)
        priors = self.list_prior_variances(tasks)
        return fit_transfer(scores, torch.cat(scales, 1), priors, self.get_source_mask(tasks), targets, outputs, groups)

    def train(self, problem: Problem, engine: Engine) -> Trained:
        fits = problem.fits
        scores = problem.create_empty_scores()
        systems = self._create_systems(problem, engine)
        weights = fits.settings.get(TRANSFER_WEIGHTS)
        source_scores = self._create_source_scores(problem, 0 if weights is None else len(fits))
        used_mask = None if weights is None else weights.ne(0).any(1)
        for system, regressions, block, solution in self._solve(systems, engine):
            system.write_scores(block, solution, scores)
            if used_mask is not None and used_mask[block.fit_indices[:, None], regressions].any():
                values = system.score_as_source(block, solution)
                _add_source_scores(source_scores, torch.arange(len(fits)), regressions, block, values)

        def get_state(fit: int, columns: Tensor | None = None) -> State:
            return self._compute_state(problem, [system for system, _ in systems], fit, columns)

        trained = Trained(scores, get_state, column_weights=lambda fit, columns: get_state(fit, columns)["weights"])
        masks = [system.unconverged_mask for system, _ in systems if isinstance(system, IterativeSystem)]
        if masks:
            trained.warning_masks[UNCONVERGED_WARNING] = torch.stack(masks).any(0)
        if weights is None:
            return trained
        terms = source_scores @ weights[..., : source_scores.shape[2]].mT + fits.settings[TRANSFER_INTERCEPT][:, None]
        if self._source is not None:
            terms += self._source.scores @ weights[..., source_scores.shape[2] :].mT
        shared_scores = scores.clone()
        for split in fits.split.unique().tolist():
            subject, task = problem.get_prediction_indices(split)
            shared_scores[fits.split == split, : len(task)] += terms[fits.split == split][:, subject, task]
        return replace(trained, scores=shared_scores, single_task_scores=scores)

    def _create_source_scores(self, problem: Problem, count: int) -> Tensor:
        return problem.targets.new_zeros(count, len(problem.membership), len(self.group_tasks(problem.tasks)))

    def _create_systems(self, problem: Problem, engine: Engine) -> list[tuple[CoupledSystem, Tensor]]:
        """Return a solver for each set of regressions with the same rows and use of offsets, and their indices."""
        task_groups = self.group_tasks(problem.tasks)
        source = self._source
        indices = defaultdict(list)
        for index, tasks in enumerate(task_groups):
            has_offset = source is not None and bool(source.prior[tasks].any())
            indices[problem.membership[:, tasks].numpy().tobytes(), has_offset].append(index)
        systems = []
        for position, ((_, has_offset), regressions) in enumerate(indices.items()):
            offsets = source.scores @ source.prior.T if source is not None and has_offset else None
            tasks_by_regression = torch.tensor([task_groups[index] for index in regressions])
            if self.is_iterative:
                system_engine = engine.rescale_progress(position / len(indices), (position + 1) / len(indices))
                system: CoupledSystem = IterativeSystem(problem, tasks_by_regression, system_engine)
            else:
                system = CoupledSystem(problem, tasks_by_regression, offsets, engine)
            systems.append((system, torch.tensor(regressions)))
        return systems

    def _solve(
        self, systems: list[tuple[CoupledSystem, Tensor]], engine: Engine
    ) -> Iterator[tuple[CoupledSystem, Tensor, FitBlock, Solution]]:
        for index, (system, regressions) in enumerate(systems):
            fit_count = len(system.problem.fits)
            solved_count = 0
            for block, solution in system.iterate_solutions(torch.arange(fit_count)):
                yield system, regressions, block, solution
                solved_count += int(block.mask.numpy().sum())
                if not self.is_iterative:
                    engine.progress((index + solved_count / fit_count / len(regressions)) / len(systems))

    def _compute_state(self, problem: Problem, systems: list[CoupledSystem], fit: int, columns: Tensor | None) -> State:
        """Return the ``weights``, ``intercept`` and any ``lent`` (weights on pretrained scores) of ``fit``, by task.

        With feature indices ``columns``, only the weights are valid.
        """
        fits = problem.fits
        train_mask = (problem.membership.T & fits.splits.train[fits.split[fit]]).double()
        averaging = train_mask / train_mask.sum(1, keepdim=True)
        weights, means, slope = _compute_feature_weights(systems, fit, averaging, columns)
        feature_count = weights.shape[1]
        if self._source is not None:
            weights = torch.cat([weights, slope.cpu()[:, None] * self._source.prior], 1)
            means = torch.cat([means, averaging @ self._source.scores], 1)
        targets = problem.targets[fits.permutation_index[fit]].T.nan_to_num()
        intercept = (averaging * targets).sum(1) - (weights * means).sum(1)
        if TRANSFER_WEIGHTS in fits.settings:
            groups = self.group_tasks(problem.tasks)
            mixing, lent = fits.settings[TRANSFER_WEIGHTS][fit].tensor_split([len(groups)], 1)
            source_weights = torch.stack([weights[tasks].mean(0) for tasks in groups])
            sizes = train_mask.sum(1)
            source_means = torch.stack([sizes[tasks] @ means[tasks] / sizes[tasks].sum() for tasks in groups])
            intercept += fits.settings[TRANSFER_INTERCEPT][fit] - mixing @ (source_weights * source_means).sum(1)
            weights = weights + mixing @ source_weights
            weights[:, feature_count:] += lent
        state = {"weights": weights[:, :feature_count].contiguous(), "intercept": intercept}
        if self._source is None:
            return state
        source_mean = self._source.scores[fits.splits.train[fits.split[fit]]].mean(0)
        return {**state, "lent": weights[:, feature_count:].contiguous(), "lent_mean": source_mean}


def _compute_feature_weights(
    systems: list[CoupledSystem], fit: int, averaging: Tensor, columns: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the ``[task, column]`` weights and training means of ``fit``, and its ``[task]`` slopes on offsets.

    ``averaging`` holds the ``[task, subject]`` coefficients of those means.
    """
    order = torch.tensor([task for system in systems for task in system.tasks]).argsort()
    cached = [system.compute_weights(fit, columns) for system in systems if isinstance(system, IterativeSystem)]
    if cached:
        weights, means = (torch.cat(parts)[order] for parts in zip(*cached, strict=True))
        return weights, means, weights.new_zeros(len(weights))
    coefficients = zip(*(system.get_coefficients(fit) for system in systems), strict=True)
    dual, slope = (torch.cat(parts)[order] for parts in coefficients)
    problem = systems[0].problem
    x = problem.matrices[int(problem.fits.matrix[fit])].get_columns(columns)
    weights, means = multiply_matrices(torch.cat([dual, averaging.to(dual)]), x).cpu().chunk(2)
    return weights, means, slope


def _add_source_scores(scores: Tensor, indices: Tensor, regressions: Tensor, block: FitBlock, values: Tensor) -> None:
    """Add the ``[subject, regression, fit]`` ``values`` of ``block`` to ``scores[indices[fit], :, regressions]``."""
    rows, columns = block.mask.nonzero().T
    scores[indices[block.fit_indices[columns]], :, regressions[rows]] += values[:, rows, columns].T
