"""``model=ridge`` and the least-squares baselines, in closed form."""

from typing import ClassVar

import torch
from pydantic import PositiveFloat
from torch import Tensor

from neuromtl.components import Choices
from neuromtl.configs import read_default
from neuromtl.fits import State
from neuromtl.kernels.algebra import multiply_matrices
from neuromtl.models.base import Problem, Trained
from neuromtl.models.engine import Engine
from neuromtl.models.linear.base import LinearModel, Pooling, RegressionBlocks, estimate_score_bytes
from neuromtl.models.linear.dual_ridge import CenteredKernel, CholeskyRidge
from neuromtl.models.linear.feature_rows import FeatureRows


class RidgeSystem:
    """Ridge regression on one training set, dual if features outnumber rows. ``unit`` converts alpha to a penalty."""

    def __init__(self, rows: FeatureRows, block: int, train_mask: Tensor) -> None:
        self.rows = rows
        self.train_rows = train_mask.nonzero()[:, 0]
        self.is_dual = rows.matrix.feature_count > len(rows.subjects)
        # Smaller eigenvalues are the rounding error of the matrix product.
        rtol = 10 * torch.finfo(rows.dtype).eps ** 0.85
        if self.is_dual:
            self.gram = rows.get_gram(block).index_select(0, self.train_rows)
            self.kernel = CenteredKernel(self.gram.index_select(1, self.train_rows).double())
            self.solver = CholeskyRidge(self.kernel.matrix, rtol=rtol)
            self.unit = 1.0
        else:
            features = rows.values[self.train_rows]
            self.means = features.mean(0)
            features -= self.means
            self.solver = CholeskyRidge(multiply_matrices(features.T, features).double(), features, rtol)
            self.unit = float(self.solver.matrix.trace()) / len(features) or 1.0

    def get_test_inputs(self, test_rows: Tensor) -> Tensor:
        if self.is_dual:
            return self.kernel.transform(self.gram.T[test_rows].double())
        return (self.rows.values[test_rows] - self.means).double()

    def fit_weights(self, alpha: float, y: Tensor) -> tuple[Tensor, Tensor]:
        """Return ``[feature]`` weights and the intercept for ``[1, train]`` ``y``; rows must be centred on that set."""
        coefficients, intercept = self.solver.solve(alpha * self.unit, y)
        dual = coefficients.new_zeros(len(self.rows.subjects))
        if self.is_dual:
            dual[self.train_rows] = self.kernel.restore_solution(coefficients, intercept)[0][0]
        blocks = [(dual.to(values) @ values, mean, scale) for values, mean, scale in self.rows.iter_column_blocks()]
        dual_weights, mean, scale = (torch.cat(parts).double() for parts in zip(*blocks, strict=True))
        weights = (dual_weights if self.is_dual else coefficients[0]) / scale
        return weights, intercept[0] - weights @ mean


class Regression(LinearModel):
    """Least squares for each task separately, with the minimum-norm solution when features outnumber subjects."""

    name: ClassVar[str] = "regression"
    separable: ClassVar[bool] = True

    standardize: bool = read_default("model/regression", "standardize")

    def bytes_per_fit(self, problem: Problem, width: int, itemsize: int) -> float:
        return estimate_score_bytes(problem)

    def train(self, problem: Problem, engine: Engine) -> Trained:
        fits = problem.fits
        blocks = RegressionBlocks(problem, self.pooling)
        scores = problem.create_empty_scores()
        alphas = fits.settings.get("alpha", torch.zeros(len(fits), dtype=torch.float64))
        # Without a penalty, float32 products are too imprecise to determine the rank.
        dtype = engine.dtype if alphas.min() >= 1e-3 else torch.float64

        def create_system(matrix: int, block: int, split: int, rows: FeatureRows | None = None) -> RidgeSystem:
            subjects = blocks.pairs[block][0]
            train_mask = fits.splits.train[split, subjects].to(engine.device)
            if rows is None or self.standardize:
                rows = FeatureRows(problem.matrices[matrix], subjects, train_mask, dtype, self.standardize)
            return RidgeSystem(rows, block, train_mask)

        def score_split(system: RidgeSystem, block: int, split: int, fit_indices: Tensor, indices: Tensor) -> None:
            test_rows = (indices >= 0).nonzero()[:, 0]
            tasks = blocks.pairs[block][1][test_rows]
            permutations, permutation_index = fits.permutation_index[fit_indices].unique(return_inverse=True)
            offset, scale = blocks.compute_target_scales(split, permutations)
            y = blocks.get_scaled_targets(block, permutations, offset, scale).to(engine.device)[:, system.train_rows]
            penalties, penalty_index = (alphas[fit_indices] * system.unit).unique(return_inverse=True)
            test_inputs = system.get_test_inputs(test_rows.to(engine.device))
            for index, predictions in enumerate(system.solver.predict(penalties.tolist(), y, test_inputs)):
                fit_mask = penalty_index == index
                unscaled = predictions.cpu() * scale[:, tasks] + offset[:, tasks]
                scores[fit_indices[fit_mask, None], indices[test_rows]] = unscaled[permutation_index[fit_mask]]

        matrices = fits.matrix.unique().tolist()
        for count, matrix in enumerate(matrices, 1):
            matrix_fits = (fits.matrix == matrix).nonzero()[:, 0]
            for block in range(len(blocks.pairs)):
                rows = None
                for split in fits.split[matrix_fits].unique().tolist():
                    indices = blocks.get_prediction_indices(torch.tensor([split]))[block][0]
                    if (indices >= 0).any():
                        system = create_system(matrix, block, split, rows)
                        rows = system.rows
                        score_split(system, block, split, matrix_fits[fits.split[matrix_fits] == split], indices)
            engine.progress(count / len(matrices))

        def get_state(fit: int) -> State:
            split = int(fits.split[fit])
            permutation = fits.permutation_index[fit : fit + 1]
            offset, scale = blocks.compute_target_scales(split, permutation)
            solutions = []
            for block in range(len(blocks.pairs)):
                system = create_system(int(fits.matrix[fit]), block, split)
                y = blocks.get_scaled_targets(block, permutation, offset, scale).to(engine.device)[:, system.train_rows]
                solutions.append(system.fit_weights(float(alphas[fit]), y))
            weights, intercept = (torch.stack(parts) for parts in zip(*solutions, strict=True))
            return blocks.create_state(weights, intercept, offset[0], scale[0])

        return Trained(scores, get_state)


class ConRegression(Regression):
    """One least-squares regression on the subjects of all tasks."""

    name: ClassVar[str] = "con_regression"
    separable: ClassVar[bool] = False
    pooling: ClassVar[Pooling] = "pooled"


class Ridge(Regression):
    """Minimises ``|y - X w - b|^2 + alpha s |w|^2`` for each task, where ``s`` sums the features' variances."""

    name: ClassVar[str] = "ridge"
    tunable: ClassVar[tuple[str, ...]] = ("alpha",)

    alpha: Choices[PositiveFloat] = read_default("model/ridge", "alpha")


class ConRidge(Ridge):
    """One ridge regression on the subjects of all tasks."""

    name: ClassVar[str] = "con_ridge"
    separable: ClassVar[bool] = False
    pooling: ClassVar[Pooling] = "pooled"
