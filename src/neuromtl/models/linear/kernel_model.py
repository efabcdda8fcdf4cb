"""The base class of kernel models: logistic regression, support vector machines and kernel ridge."""

from typing import ClassVar, Literal, NamedTuple

import torch
from torch import Tensor

from neuromtl.fits import State
from neuromtl.kernels.algebra import multiply_matrices
from neuromtl.models.base import FeatureMatrix, Model, Problem, Trained
from neuromtl.models.engine import Engine
from neuromtl.models.linear.base import iter_training_sets
from neuromtl.models.linear.dual_ridge import CenteredKernel, compute_total_variance
from neuromtl.models.linear.feature_rows import ALL_SUBJECTS, FeatureRows
from neuromtl.tasks import Task

KernelName = Literal["linear", "rbf"]
RBF_WARNING = "With an RBF kernel, model/ holds training subjects' features. Share it only as you would their scans."
CONVERGENCE_WARNING = "stopped before they had converged"


class TaskSolution(NamedTuple):
    """Training subject indices, dual coefficients, intercept (if linear, the mean training score) and RBF ``rate``."""

    train: Tensor
    dual: Tensor
    intercept: Tensor
    rate: float


class KernelModel(Model):
    """Base class of per-task kernel models. Implement ``solve``; ``tunable[0]`` names its ``regularization``."""

    separable: ClassVar[bool] = True

    def solve(self, kernel: Tensor, y: Tensor, regularization: float, task: Task) -> tuple[Tensor, Tensor, bool]:
        """Fit ``[permutation, subject]`` targets ``y`` on a centred ``kernel`` whose mean diagonal is 1.

        Return ``[permutation, subject]`` dual coefficients, ``[permutation]`` intercepts, and whether all converged.
        """
        raise NotImplementedError

    @property
    def is_linear(self) -> bool:
        return getattr(self, "kernel", "linear") == "linear"

    def get_sharing_warning(self) -> str | None:
        return None if self.is_linear else RBF_WARNING

    def bytes_per_fit(self, problem: Problem, width: int, itemsize: int) -> float:
        # Training sets are solved sequentially, so a fit holds only its scores and its coefficients.
        return 32 * int(problem.membership.sum())

    def train(self, problem: Problem, engine: Engine) -> Trained:
        fits = problem.fits
        scores = problem.create_empty_scores()
        regularizations = fits.settings[self.tunable[0]]
        gammas = torch.zeros_like(regularizations) if self.is_linear else fits.settings["gamma"]
        unconverged_mask = torch.zeros(len(fits), dtype=torch.bool)
        solutions: dict[int, list[TaskSolution]] = {}
        for matrix, split, split_fits in iter_training_sets(problem, engine):
            test_subject, test_task = problem.get_prediction_indices(split)
            for task_index, task in enumerate(problem.tasks):
                train = (fits.splits.train[split] & problem.membership[:, task_index]).nonzero()[:, 0]
                indices = (test_task == task_index).nonzero()[:, 0]
                gram, gram_row = _get_gram(problem, matrix, split, task_index, engine)
                for gamma in gammas[split_fits].unique().tolist():
                    values, rate = _build_kernel(gram, gram_row[train], gram_row[test_subject[indices]], gamma)
                    kernel = CenteredKernel(values[: len(train)])
                    gamma_fits = split_fits[gammas[split_fits] == gamma]
                    for regularization in regularizations[gamma_fits].unique().tolist():
                        batch = gamma_fits[regularizations[gamma_fits] == regularization]
                        y = problem.targets[fits.permutation_index[batch, None], train, task_index].to(gram.device)
                        dual, intercept, has_converged = self.solve(kernel.matrix, y, regularization, task)
                        dual, intercept = kernel.restore_solution(dual, intercept)
                        scores[batch[:, None], indices] = (dual @ values[len(train) :].T + intercept[:, None]).cpu()
                        unconverged_mask[batch] |= not has_converged
                        if self.is_linear:
                            intercept = intercept + dual @ kernel.means
                        for fit, fit_dual, constant in zip(batch.tolist(), dual.cpu(), intercept.cpu(), strict=True):
                            if not fits.permutation_index[fit] and fits.splits[split].role != "inner":
                                solutions.setdefault(fit, []).append(TaskSolution(train, fit_dual, constant, rate))

        def get_state(fit: int) -> State:
            return self._create_state(problem.matrices[int(fits.matrix[fit])].values(), solutions[fit])

        return Trained(scores, get_state, {CONVERGENCE_WARNING: unconverged_mask})

    def _create_state(self, x: Tensor, solutions: list[TaskSolution]) -> State:
        dual, averaging = torch.zeros(2, len(solutions), len(x), dtype=torch.float64)
        for task, solution in enumerate(solutions):
            dual[task, solution.train] = solution.dual
            averaging[task, solution.train] = 1 / len(solution.train)
        intercept = torch.stack([solution.intercept for solution in solutions])
        if self.is_linear:
            weights, means = multiply_matrices(torch.cat([dual, averaging]).to(x.device), x).cpu().split(len(dual))
            return {"weights": weights, "intercept": intercept - (weights * means).sum(1)}
        support = (dual != 0).any(0)
        rate = torch.tensor([solution.rate for solution in solutions], dtype=torch.float64)
        return {"rows": x[support.to(x.device)].cpu(), "dual": dual[:, support], "rate": rate, "intercept": intercept}

    def get_probe_mask(self, membership: Tensor) -> None:
        return None

    def predict(self, state: State, x: Tensor) -> Tensor:
        x = x.double()
        if self.is_linear:
            return x @ state["weights"].to(x).T + state["intercept"].to(x)
        rows = state["rows"].to(x)
        distances = x.square().sum(1, keepdim=True) + rows.square().sum(1) - 2 * x @ rows.T
        pairs = zip(state["rate"].tolist(), state["dual"].to(x), strict=True)
        scores = [(-rate * distances).exp() @ dual for rate, dual in pairs]
        return torch.stack(scores, 1) + state["intercept"].to(x)

    def weights(self, state: State, x: Tensor, membership: Tensor) -> Tensor:
        return state["weights"] if self.is_linear else super().weights(state, x, membership)


def _build_kernel(gram: Tensor, train: Tensor, test: Tensor, gamma: float) -> tuple[Tensor, float]:
    """Return the ``[train + test, train]`` kernel ``exp(-rate |a - b|^2)`` (linear if ``gamma`` is 0), and ``rate``."""
    rows = torch.cat([train, test])
    kernel = gram.index_select(0, rows).index_select(1, train).double()
    if not gamma:
        return kernel, 0.0
    rate = gamma / compute_total_variance(kernel[: len(train)])
    squares = gram.diagonal()[rows].double()
    return kernel.mul_(2).sub_(squares[:, None]).sub_(squares[: len(train)]).mul_(rate).exp_(), rate


def _get_gram(problem: Problem, matrix: FeatureMatrix, split: int, task: int, engine: Engine) -> tuple[Tensor, Tensor]:
    """Return a Gram matrix with the subjects of ``task``, and each subject's row in it. Overlapping tasks reuse it."""
    is_shared = len(problem.membership) ** 2 <= problem.membership.sum(0).square().sum()
    subject_mask = problem.membership[:, task] | is_shared
    train_mask = problem.fits.splits.train[split, subject_mask].to(engine.device)
    rows = FeatureRows(matrix, subject_mask.nonzero()[:, 0], train_mask, engine.dtype)
    return rows.get_gram(ALL_SUBJECTS if is_shared else task), (subject_mask.cumsum(0) - 1).to(engine.device)
