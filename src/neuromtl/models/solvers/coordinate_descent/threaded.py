"""Distributes a problem's paths over threads. A path's result does not depend on the other paths or on the threads."""

from collections import defaultdict
from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import cache, partial
from itertools import groupby
from threading import Event

import numpy as np
import torch
from numpy import ndarray as Array
from threadpoolctl import ThreadpoolController
from torch import Tensor

from neuromtl.models.linear.base import RegressionBlocks
from neuromtl.models.solvers.coordinate_descent.backend import FitSolution, solve_path
from neuromtl.models.solvers.coordinate_descent.training_set import CentredTargets, TrainingSet
from neuromtl.models.solvers.options import SolverOptions
from neuromtl.models.solvers.results import FitResults

#: A permutation index, a coupling, and the indices of the path's fits in descending order of gamma.
PathSpec = tuple[int, float, list[int]]
#: A matrix index, a split index, and some of their paths.
Job = tuple[int, int, list[PathSpec]]
#: By fit index: the solution, and the ``[task]`` offset and scale of its targets.
JobResult = dict[int, tuple[FitSolution, Array, Array]]

#: Cached, because scanning the loaded libraries takes longer than solving a small problem.
_get_threadpool_controller = cache(ThreadpoolController)


class ThreadedBackend:
    """Solves all fits of ``blocks.problem`` by coordinate descent in a thread pool, and writes them to ``results``."""

    def __init__(
        self, blocks: RegressionBlocks, options: SolverOptions, initial_weights: Tensor | None, results: FitResults
    ):
        self.blocks = blocks
        self.options = options
        self.initial_weights = None if initial_weights is None else initial_weights.detach().double().numpy()
        self.results = results
        self.scores = results.scores.numpy()
        self.gammas = blocks.problem.fits.settings["gamma"].tolist()
        self.pairs = [(subject.numpy(), task.numpy()) for subject, task in blocks.pairs]
        self.cancelled = Event()

    def run(self) -> Generator[float, None, None]:
        """Solve all fits, yielding the solved fraction after each job."""
        results = self.results
        columns = (results.gap, results.floored, results.converged, results.step_count, results.nonzero_count)
        gap, floored, converged, step_count, nonzero_count = (column.numpy() for column in columns)
        indicator_count = len(self.blocks.problem.tasks) if self.options.pooling == "mixed" else 0
        with _get_threadpool_controller().limit(limits=1, user_api="blas"), closing(self._run_jobs()) as job_results:
            for job_result in job_results:
                for index, (fit, offset, scale) in job_result.items():
                    gap[index] = fit.gap
                    floored[index] = fit.floored
                    converged[index] = fit.converged
                    step_count[index] = fit.step_count
                    input_count = fit.feature_count - indicator_count
                    nonzero_count[index] = [np.count_nonzero(active < input_count) for active, _ in fit.sparse_weights]
                    results.objectives[index] = fit.objectives
                    results.loaders[index] = partial(_load_parameters, fit, offset, scale)
                yield len(results.loaders) / len(gap)

    def _run_jobs(self) -> Generator[JobResult, None, None]:
        thread_count = torch.get_num_threads()
        jobs = self._plan_jobs(thread_count)
        if min(thread_count, len(jobs)) == 1:
            yield from map(self._solve_job, jobs)
            return
        try:
            with ThreadPoolExecutor(thread_count, initializer=torch.set_num_threads, initargs=(1,)) as pool:
                try:
                    yield from pool.map(self._solve_job, jobs)
                finally:
                    self.cancelled.set()
        finally:
            torch.set_num_threads(thread_count)

    def _plan_jobs(self, thread_count: int) -> list[Job]:
        """Return ``(matrix index, split index, paths)`` jobs: one per such pair, or more to keep all threads in use."""
        fits = self.blocks.problem.fits
        couplings = fits.settings["coupling"].tolist() if "coupling" in fits.settings else [0.0] * len(fits)
        keys = list(
            zip(fits.matrix.tolist(), fits.split.tolist(), fits.permutation_index.tolist(), couplings, strict=True)
        )
        order = sorted(range(len(keys)), key=lambda fit: (keys[fit], -self.gammas[fit]))
        groups: dict[tuple[int, int], list[PathSpec]] = defaultdict(list)
        for (matrix, split, permutation, coupling), indices in groupby(order, keys.__getitem__):
            groups[matrix, split].append((permutation, float(coupling), list(indices)))
        stride = 1 if thread_count == 1 else -(-2 * thread_count // len(groups))
        return [(*key, paths[i::stride]) for key, paths in groups.items() for i in range(min(stride, len(paths)))]

    def _solve_job(self, job: Job) -> JobResult:
        matrix, split, paths = job
        problem = self.blocks.problem
        values = problem.matrices[matrix].values().detach()
        block_rows = [subject for subject, _ in self.pairs]
        if self.options.pooling == "mixed":
            values = self.blocks.get_inputs(values, 0)
            block_rows = [np.arange(len(values))]
        x = np.ascontiguousarray((values if values.dtype == torch.float64 else values.float()).numpy())
        masks = [problem.fits.splits[split].train_without_validation[subject] for subject, _ in self.pairs]
        train_rows = [rows[mask] for rows, mask in zip(block_rows, masks, strict=True)]
        data = TrainingSet(x, train_rows, self.options.standardize)
        test_sets = list(self._iter_test_sets(split, block_rows)) if self.scores.shape[1] else []
        job_result = {}
        for permutation, permutation_paths in groupby(paths, lambda path: path[0]):
            offset, scale = (
                unit[0].numpy() for unit in self.blocks.compute_target_scales(split, torch.tensor([permutation]))
            )
            y = (problem.targets.detach().numpy()[permutation] - offset) / scale
            targets = CentredTargets(data, [y[pair][mask] for pair, mask in zip(self.pairs, masks, strict=True)])
            initial_weights = None if self.initial_weights is None else self.initial_weights / scale[:, None]
            for _, coupling, indices in permutation_paths:
                gammas = [self.gammas[index] for index in indices]
                solutions = solve_path(targets, self.options, gammas, coupling, initial_weights, self.cancelled.is_set)
                for index in indices:
                    if self.cancelled.is_set():
                        return {}
                    fit = next(solutions)
                    job_result[index] = (fit, offset, scale)
                    for block, (rows, task, score_index) in enumerate(test_sets):
                        self.scores[index, score_index] = fit.predict(block, x, rows) * scale[task] + offset[task]
        return job_result

    def _iter_test_sets(self, split: int, block_rows: list[Array]) -> Iterator[tuple[Array, Array, Array]]:
        """Yield three vectors per regression: its test rows' indices, task indices, and columns in ``self.scores``."""
        prediction_indices = [
            indices[0].numpy() for indices in self.blocks.get_prediction_indices(torch.tensor([split]))
        ]
        for rows, (_, task), indices in zip(block_rows, self.pairs, prediction_indices, strict=True):
            yield rows[indices >= 0], task[indices >= 0], indices[indices >= 0]


def _load_parameters(fit: FitSolution, offset: Array, scale: Array) -> dict[str, Tensor]:
    arrays = {"weights": fit.get_dense_weights(), "intercept": fit.intercept, "offset": offset, "scale": scale}
    arrays |= {"alpha": fit.alpha, "beta": fit.beta, "gamma": fit.gamma, "coupling": np.array([fit.coupling])}
    return {name: torch.from_numpy(array.copy()) for name, array in arrays.items()}
