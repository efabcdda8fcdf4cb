"""Solves the fits that share a feature matrix, in the batches that ``BatchedPathDriver`` requests.

With the Triton kernels a large batch takes little longer than a small one, so all gammas are solved concurrently.
Otherwise a batch has one fit of each path, which starts from the previous solution of that path.
"""

from collections.abc import Generator, Iterator
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from neuromtl.kernels.algebra import BLOCK_VALUES
from neuromtl.models.linear.base import RegressionBlocks
from neuromtl.models.scaling import CONSTANT_TOLERANCE
from neuromtl.models.solvers.options import SolverOptions
from neuromtl.models.solvers.path_driver import BatchedPathDriver, PathStatistics, plan_paths
from neuromtl.models.solvers.proximal.batch import Batch
from neuromtl.models.solvers.proximal.solver import CONCURRENT_CHECKS, SEQUENTIAL_CHECKS, Solution, solve
from neuromtl.models.solvers.results import FitResults


class CentredInputs:
    """``x`` as a centred ``[row, feature]`` tensor per regression, and ``[split, feature]`` inverse training SDs."""

    def __init__(self, x: Tensor, blocks: RegressionBlocks, splits: Tensor, options: SolverOptions) -> None:
        train_mask = blocks.problem.fits.splits.train[splits]
        # The solutions do not depend on the offset. The first split's mean keeps float32 products accurate.
        first_mask = train_mask[0].to(x)
        self.centre = (first_mask @ x / first_mask.sum()).double()
        if options.pooling == "mixed":
            self.centre = torch.cat([self.centre, self.centre.new_zeros(len(blocks.quantity_index))])
        self.x = [blocks.get_inputs(x, block).sub_(self.centre.to(x)) for block in range(len(blocks.pairs))]
        sums = self.centre.new_zeros(2, len(splits), len(self.centre))
        for rows, (subject, _) in zip(self.x, blocks.pairs, strict=True):
            mask = train_mask[:, subject].to(sums)
            chunk_size = max(1, BLOCK_VALUES // len(rows))
            for total, chunk in zip(sums.split(chunk_size, 2), rows.split(chunk_size, 1), strict=True):
                values = chunk.to(torch.float64, copy=True)
                total[0] += mask @ values
                total[1] += mask @ values.square_()
        self.x_float32 = [rows.float() for rows in self.x] if options.allow_float32 else None
        mean, mean_square = sums / (train_mask * blocks.problem.membership.sum(1)).sum(1, keepdim=True).to(sums)
        variance = mean_square - mean.square()
        varying_mask = variance > CONSTANT_TOLERANCE**2 * (mean_square + (mean + self.centre).square())
        inverse_scale = variance.rsqrt() if options.standardize else torch.ones_like(variance)
        self.inverse_scale = inverse_scale.where(varying_mask, 0.0)
        self.variance = (variance * self.inverse_scale.square()).sum(1) / varying_mask.sum(1).clamp(min=1)
        self.splits = splits


class PathData:
    """The training data of each path (fits that differ only in gamma). ``first_fits`` indexes each path's first fit.

    Attributes:
        batch: one fit per path, with placeholders for its ``gamma``, ``coupling`` and ``floor``.
        offset, scale: ``[path, task]``, with which the targets were standardised.
        mean: ``[regression, path]``, which was subtracted from ``batch.y``.
        variance: ``[path]``, the mean variance of the scaled features.
        prediction_indices: for each regression, ``[path, row]`` columns of the scores; -1 for a row that is not tested.
    """

    def __init__(
        self, inputs: CentredInputs, blocks: RegressionBlocks, first_fits: Tensor, options: SolverOptions
    ) -> None:
        fits = blocks.problem.fits.take(first_fits)
        device = inputs.centre.device
        offset, scale = blocks.compute_target_scales(fits.split, fits.permutation_index)
        mask = _stack_padded([fits.splits.train[fits.split][:, subject] for subject, _ in blocks.pairs]).to(device)
        y = _stack_padded(
            [
                blocks.get_scaled_targets(block, fits.permutation_index, offset, scale)
                for block in range(len(blocks.pairs))
            ]
        )
        y = y.to(device).where(mask, 0.0)
        self.mean = y.sum(-1) / mask.sum(-1)
        y = (y - self.mean[..., None]).where(mask, 0.0)
        split_index = torch.searchsorted(inputs.splits, fits.split).to(device)
        ones = torch.ones_like(self.mean)
        inverse_scale = inputs.inverse_scale[split_index]
        self.batch = Batch(options.form, inputs.x, mask.double(), y, inverse_scale, ones, ones[0], ones)
        self.centre = inputs.centre
        self.offset = offset.to(device)
        self.scale = scale.to(device)
        self.variance = inputs.variance[split_index]
        self.prediction_indices = [
            indices.to(device)[split_index] for indices in blocks.get_prediction_indices(inputs.splits)
        ]

    def compute_statistics(self, path_index: Tensor, needs_max_gamma: bool) -> PathStatistics:
        batch = self.batch
        max_gamma = batch.compute_max_gamma() if needs_max_gamma else batch.gamma
        columns = (batch.row_count, batch.y.norm(dim=-1), max_gamma, self.variance[None])
        row_count, norm, max_gammas, variance = (values.T[path_index].detach().cpu().numpy() for values in columns)
        return PathStatistics(row_count, norm, max_gammas, variance, len(self.centre))


@dataclass
class SolutionBatch:
    """The ``[regression, fit, ...]`` parameters of one batch. They move to the CPU when a fit is first loaded."""

    parameters: dict[str, Tensor]

    def load_fit(self, position: int) -> dict[str, Tensor]:
        self.parameters = {name: values.cpu() for name, values in self.parameters.items()}
        return {name: values[:, position] for name, values in self.parameters.items()}


@dataclass
class ProximalBackend:
    """Solves all fits of ``blocks.problem`` by batched proximal gradient steps, and writes them to ``results``."""

    blocks: RegressionBlocks
    options: SolverOptions
    initial_weights: Tensor | None
    results: FitResults

    def run(self) -> Generator[float, None, None]:
        """Solve all fits, yielding the solved fraction after each round of steps."""
        fits = self.blocks.problem.fits
        for matrix in fits.matrix.unique().tolist():
            yield from self._solve_matrix(matrix, (fits.matrix == matrix).nonzero()[:, 0])
            yield len(self.results.loaders) / len(fits)

    def _solve_matrix(self, matrix: int, fit_index: Tensor) -> Iterator[float]:
        problem = self.blocks.problem
        fits = problem.fits
        options = self.options
        inputs = CentredInputs(problem.matrices[matrix].values(), self.blocks, fits.split[fit_index].unique(), options)
        # Sort the fits by path, and within a path by descending gamma.
        gammas = fits.settings["gamma"].double()
        couplings = fits.settings.get("coupling", torch.zeros(len(fits))).double()
        fit_index = fit_index[gammas[fit_index].argsort(descending=True, stable=True)]
        target_key = fits.split[fit_index] * len(problem.targets) + fits.permutation_index[fit_index]
        path_key = couplings[fit_index].unique(return_inverse=True)[1] + target_key * len(fit_index)
        path_index, order = path_key.unique(return_inverse=True)[1].sort(stable=True)
        fit_index = fit_index[order]
        data = PathData(inputs, self.blocks, fit_index[torch.searchsorted(path_index, path_index.unique())], options)
        path_index = path_index.to(inputs.centre.device)

        statistics = data.compute_statistics(path_index, options.relative)
        schedule = plan_paths(statistics, options, gammas[fit_index, None].numpy(), couplings[fit_index, None].numpy())
        gamma, floor, coupling = (torch.from_numpy(values.T.copy()).to(inputs.centre) for values in schedule[:3])
        driver = BatchedPathDriver(schedule, path_index)
        concurrent = options.uses_concurrent_gammas(inputs.centre)
        checks = CONCURRENT_CHECKS if concurrent else SEQUENTIAL_CHECKS
        solution = None
        previous_paths = path_index
        for index in driver.iter_batches(concurrent):
            paths = path_index[index]
            batch = data.batch.take(paths)
            batch = replace(batch, gamma=gamma[:, index], floor=floor[:, index], coupling=coupling[0, index])
            if solution is None:
                solution = self._create_initial_solution(data, paths, batch)
            else:
                continued_mask = torch.isin(previous_paths, paths)
                solution = Solution(solution.weights[:, continued_mask], solution.curvature[:, continued_mask])
            previous_paths = paths
            max_fraction = 0.0
            for fraction in solve(batch, solution, options, inputs.x_float32, checks, driver, index):
                max_fraction = max(max_fraction, fraction)
                yield (len(self.results.loaders) + max_fraction * len(index)) / len(fits)
            self._record_batch(data, fit_index[index.cpu()], paths, batch, solution)
        self.results.copy_fits(fit_index[driver.find_sources().cpu()], fit_index)

    def _create_initial_solution(self, data: PathData, paths: Tensor, batch: Batch) -> Solution:
        weights = batch.y.new_zeros(len(batch.x), *batch.inverse_scale.shape)
        if self.initial_weights is not None:
            units = data.scale[paths].T[..., None] * batch.inverse_scale
            weights = (self.initial_weights.to(weights)[:, None] / units).where(units > 0, 0.0)
        return Solution(weights, (batch.row_count * data.variance[paths]).clamp(min=1e-30))

    def _record_batch(self, data: PathData, fit_index: Tensor, paths: Tensor, batch: Batch, solution: Solution) -> None:
        results = self.results
        fitted = batch.predict(solution.weights)
        intercept = data.mean[:, paths] - (fitted * batch.mask).sum(-1) / batch.row_count
        offset = data.offset[paths]
        scale = data.scale[paths]
        # Column 0 receives the rows that are not tested.
        scores = fitted.new_full((len(fit_index), 1 + results.scores.shape[1]), torch.nan)
        for block, (indices, (_, task)) in enumerate(zip(data.prediction_indices, self.blocks.pairs, strict=True)):
            task = task.to(indices.device)
            values = fitted[block, :, : len(task)] + intercept[block, :, None]
            scores.scatter_(1, indices[paths] + 1, values * scale[:, task] + offset[:, task])
        weights = solution.weights * batch.inverse_scale
        indicator_count = len(self.blocks.problem.tasks) if self.options.pooling == "mixed" else 0
        results.scores[fit_index] = scores[:, 1:].cpu()
        results.nonzero_count[fit_index] = weights[..., : weights.shape[2] - indicator_count].count_nonzero(2).T.cpu()
        results.gap[fit_index] = solution.gap.cpu()
        results.floored[fit_index] = solution.floored.cpu()
        results.converged[fit_index] = solution.converged.cpu()
        results.step_count[fit_index] = solution.step_count.cpu()
        results.objectives.update(zip(fit_index.tolist(), solution.stack_objectives().tolist(), strict=True))
        parameters = {"weights": weights, "intercept": intercept - weights @ data.centre}
        parameters |= {"offset": offset.T, "scale": scale.T, "alpha": solution.alpha, "beta": solution.beta}
        stored = SolutionBatch(parameters | {"gamma": batch.gamma, "coupling": batch.coupling[None]})
        results.loaders |= {fit: partial(stored.load_fit, position) for position, fit in enumerate(fit_index.tolist())}


def _stack_padded(blocks: list[Tensor]) -> Tensor:
    return pad_sequence([block.T for block in blocks], batch_first=True).mT.contiguous()
