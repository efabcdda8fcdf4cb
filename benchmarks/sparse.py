"""The centralized model at the size of PNC: 1,041 subjects, 1,540 edges, two tasks."""

import os
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

import numpy as np
import torch
from threadpoolctl import threadpool_limits

from benchmarks import cohorts
from benchmarks.measure import HAS_GPU, Row, is_installed, measure_min_seconds, time_call
from neuromtl import CentralizedRegressor, centralized_objective
from neuromtl.data.cohort import Cohort
from neuromtl.data.simulated import Simulated
from neuromtl.data.views.connectivity import to_matrices
from neuromtl.features.pearson import Pearson
from neuromtl.fits import Fits, Split
from neuromtl.models.base import FeatureMatrix, Problem, train_in_chunks
from neuromtl.models.engine import Engine, TrainerSettings
from neuromtl.models.linear.sparse import Centralized
from neuromtl.study.design import Design
from neuromtl.study.folds import KFold
from neuromtl.study.training_run import run_study
from neuromtl.tasks import Task

#: Fractions of the maximum gamma. Just below the last, residuals vanish and skglm does not converge.
RELATIVE_GAMMAS = (0.8, 0.65, 0.55, 0.45, 0.37, 0.3, 0.25, 0.21, 0.18, 0.15)
ACCURACY = 1e-5


@cache
def simulate_age_by_sex(quick: bool) -> Cohort:
    """Return standardised simulated connectomes, with a noisy age so that r is near the paper's."""
    cohort = Simulated(subjects=400 if quick else 1041, regions=12 if quick else 56, dead_fraction=0).load()
    age = cohort.subjects["age"].to_numpy() + np.random.default_rng(0).normal(0, 8, len(cohort))
    is_male = np.arange(len(cohort)) % 8 < 5
    return replace(
        cohort.replace_input(edges=(cohort.edges - cohort.edges.mean(0)) / cohort.edges.std(0)),
        tasks=(Task("male", "continuous"), Task("female", "continuous")),
        targets=np.where(np.stack([is_male, ~is_male], 1), age[:, None], np.nan),
    )


def load_abide_age_by_sex(root: Path) -> Cohort:
    """Return ABIDE's edges among its first 56 regions, standardised."""
    tasks = [{"name": "age", "column": "AGE_AT_SCAN"}, {"name": "sex", "column": "SEX", "cases": [1]}]
    cohort = cohorts.load_cohort("ABIDE", root, tasks=tasks)
    edges = to_matrices(torch.tensor(cohort.edges))[:, *np.triu_indices(56, 1)].nan_to_num().numpy()
    age, is_male = cohort.targets[:, :1], cohort.targets[:, 1] == 1
    return replace(
        cohort.replace_input(edges=np.ascontiguousarray((edges - edges.mean(0)) / edges.std(0))),
        tasks=(Task("male", "continuous"), Task("female", "continuous")),
        targets=np.where(np.stack([is_male, ~is_male], 1), age, np.nan),
    )


def extract_arrays(cohort: Cohort) -> tuple[np.ndarray, np.ndarray, np.ndarray, float]:
    """Return X, y, each row's task index, and the smallest gamma that zeroes every weight."""
    x, y, task = (cohort.edges.astype(float), np.nansum(cohort.targets, 1), np.isnan(cohort.targets[:, 0]).astype(int))
    centred = [y[task == t] - y[task == t].mean() for t in range(2)]
    return x, y, task, max(np.abs(r @ x[task == t]).max() / np.linalg.norm(r) for t, r in enumerate(centred))


def compute_objectives(
    cohort: Cohort, weights: np.ndarray, gamma: object, coupling: float, train: object = None
) -> np.ndarray:
    x, targets = torch.tensor(cohort.edges).double(), torch.tensor(cohort.targets)
    return centralized_objective(torch.tensor(weights), x, targets, gamma, coupling, train=train).numpy()


def compute_relative_excess(objectives: np.ndarray, peer_objectives: np.ndarray) -> tuple[float, float]:
    """Return each solver's maximum relative excess over the elementwise minimum of the objectives."""
    best = np.minimum(objectives, peer_objectives)
    return float((objectives / best - 1).max()), float((peer_objectives / best - 1).max())


def solve_skglm_path(x: np.ndarray, y: np.ndarray, gammas: np.ndarray, tolerance: float) -> np.ndarray:
    """Call SqrtLasso's solver with warm starts, because ``SqrtLasso.path`` starts every gamma from zero."""
    from skglm.experimental.sqrt_lasso import SqrtQuadratic
    from skglm.penalties import L1
    from skglm.solvers import ProxNewton

    x, y = np.asfortranarray(x - x.mean(0)), y - y.mean()
    solver, solutions = ProxNewton(tol=tolerance, max_iter=100, fit_intercept=False), [np.zeros(x.shape[1])]
    for gamma in gammas:
        solutions.append(solver.solve(x, y, SqrtQuadratic(), L1(gamma), solutions[-1].copy(), x @ solutions[-1])[0])
    return np.array(solutions[1:])


def solve_skglm_default(x: np.ndarray, y: np.ndarray, gammas: np.ndarray) -> np.ndarray:
    from skglm.experimental import SqrtLasso

    return SqrtLasso().path(np.asfortranarray(x - x.mean(0)), y, gammas)[1][:, :-1]


def find_tolerance(solve: Callable, score: Callable, best: np.ndarray) -> tuple[float, float]:
    """Return the largest tolerance at which ``solve`` is within ``ACCURACY`` of ``best``, and its relative excess."""
    for tolerance in (1e-1, 3e-2, 1e-2, 3e-3, 1e-3, 1e-4):
        if (excess := float((score(solve(tolerance)) / best - 1).max())) <= ACCURACY:
            break
    return tolerance, excess


def compare_solvers(title: str, solve_neuromtl: Callable, solve_peer: Callable, score: Callable) -> Iterator[Row]:
    """Time each solver, excluding compilation, at the largest tolerance that keeps every fit within ``ACCURACY``.

    ``solve_neuromtl`` takes a tolerance, and ``solve_peer`` a function that solves one task's path.
    """
    best = score(solve_neuromtl(1e-6))

    def measure_at_accuracy(run: Callable) -> tuple[float, float, float]:
        tolerance, excess = find_tolerance(run, score, best)
        return measure_min_seconds(partial(run, tolerance)), tolerance, excess

    seconds, tolerance, excess = measure_at_accuracy(solve_neuromtl)
    if not is_installed("skglm"):
        yield Row(title, "skglm is not installed", seconds)
        return
    peer_seconds, peer_tolerance, peer_excess = measure_at_accuracy(
        lambda tol: solve_peer(partial(solve_skglm_path, tolerance=tol))
    )
    quality = f"above the optimum by {excess:.0e}, "
    notes = f"tolerances {tolerance:g}, {peer_tolerance:g}"
    yield Row(title, "skglm, warm and tuned", seconds, peer_seconds, f"{quality}{peer_excess:.0e}", notes)
    solve_skglm_default(np.random.default_rng(0).normal(size=(30, 5)), np.arange(30.0), np.array([0.1]))
    peer_seconds, weights = time_call(lambda: solve_peer(solve_skglm_default))
    yield Row(title, "skglm SqrtLasso.path", seconds, peer_seconds, f"{quality}{(score(weights) / best - 1).max():.0e}")


def _find_abide_root() -> Path | None:
    root = Path(os.environ.get("DATA_ROOT", "data"))
    return root if (root / "ABIDE_pcp").is_dir() else None


def path(quick: bool) -> Iterator[Row]:
    """Time a gamma path on simulated edges, and on ABIDE if ``DATA_ROOT`` (default ``data``) has ``ABIDE_pcp``."""
    yield from _benchmark_path(simulate_age_by_sex(quick), "simulated")
    if not quick and (root := _find_abide_root()):
        yield from _benchmark_path(load_abide_age_by_sex(root), "ABIDE")


def _benchmark_path(cohort: Cohort, name: str) -> Iterator[Row]:
    engine = Engine.create(TrainerSettings())
    x, y, task, max_gamma = extract_arrays(cohort)
    gammas, test = max_gamma * np.array(RELATIVE_GAMMAS), torch.arange(len(x)) // 8 % 10 == torch.arange(10)[:, None]
    fits = Fits.from_splits(Split(~test_mask, test_mask, seed) for seed, test_mask in enumerate(test.numpy())).take(
        torch.arange(10).repeat_interleave(len(RELATIVE_GAMMAS))
    )
    fits = replace(fits, settings={"gamma": torch.tensor(gammas).repeat(10)})
    view = FeatureMatrix(torch.tensor(cohort.edges, device=engine.device))
    problem = Problem([view], torch.tensor(cohort.targets)[None], cohort.tasks, fits)

    def solve_neuromtl(tolerance: float) -> np.ndarray:
        chunks = train_in_chunks(
            Centralized(gamma=tuple(gammas), relative=False, standardize=False, tolerance=tolerance), problem, engine
        )
        return np.array([chunk.state(fit)["weights"].numpy() for index, chunk in chunks for fit in range(len(index))])

    def solve_peer(solve: Callable) -> np.ndarray:
        subsets = [[train & (task == t) for t in range(2)] for train in fits.splits.train.numpy()]
        return np.concatenate([np.stack([solve(x[s], y[s], gammas) for s in fold], 1) for fold in subsets])

    score = partial(
        compute_objectives, cohort, gamma=fits.settings["gamma"], coupling=0.0, train=fits.splits.train[fits.split]
    )
    yield from compare_solvers(
        f"Centralized, {name}, {x.shape[0]:,} x {x.shape[1]:,}, 10 folds x 10 gammas", solve_neuromtl, solve_peer, score
    )


def one_fit(quick: bool) -> Iterator[Row]:
    """Time one fit from the same row-major arrays, as the median CPU time of interleaved calls on one thread.

    skglm's solver is called directly, and its time includes centring each task's rows into the column-major copy that
    it requires. The notes give the speed-up if those copies exist beforehand.
    """
    for is_small in (True,) if quick else (False, True):
        yield from _benchmark_single_fit(simulate_age_by_sex(is_small), "simulated", quick)
    if not quick and (root := _find_abide_root()):
        yield from _benchmark_single_fit(load_abide_age_by_sex(root), "ABIDE", quick)


def _benchmark_single_fit(cohort: Cohort, name: str, quick: bool) -> Iterator[Row]:
    x, y, task, max_gamma = extract_arrays(cohort)

    def solve_neuromtl(gamma: float, tolerance: float) -> np.ndarray:
        return CentralizedRegressor(gamma, 0.0, standardize=False, tol=tolerance).fit(x, y, task).coef_

    def centre_tasks() -> list[tuple[np.ndarray, np.ndarray]]:
        subsets = [(np.asfortranarray(x[task == t]), y[task == t]) for t in range(2)]
        return [(np.subtract(rows, rows.mean(0), out=rows), target - target.mean()) for rows, target in subsets]

    def solve_peer(subsets: list | None, gamma: float, tolerance: float) -> np.ndarray:
        solver = ProxNewton(tol=tolerance, max_iter=100, fit_intercept=False)
        return np.array([solver.solve(*subset, SqrtQuadratic(), L1(gamma))[0] for subset in subsets or centre_tasks()])

    solvers = [solve_neuromtl]
    if is_installed("skglm"):
        from skglm.experimental.sqrt_lasso import SqrtQuadratic
        from skglm.penalties import L1
        from skglm.solvers import ProxNewton

        solvers += [partial(solve_peer, None), partial(solve_peer, centre_tasks())]
    for fraction in (0.5,) if quick else (0.5, 0.25, RELATIVE_GAMMAS[-1]):
        gamma = fraction * max_gamma
        score = partial(compute_objectives, cohort, gamma=gamma, coupling=0.0)
        best = score(solve_neuromtl(gamma, 1e-6))
        with threadpool_limits(1):
            tolerances, excess = zip(*(find_tolerance(partial(s, gamma), score, best) for s in solvers), strict=True)
            calls = [partial(solve, gamma, tolerance) for solve, tolerance in zip(solvers, tolerances, strict=True)]
            seconds, *peer_seconds = measure_interleaved_seconds(calls, 0 if quick else 2)
        title = f"CentralizedRegressor, {name}, {x.shape[0]:,} x {x.shape[1]:,}, gamma at {fraction} of its largest"
        if not peer_seconds:
            yield Row(title, "skglm is not installed", seconds)
            continue
        quality = f"above the optimum by {excess[0]:.0e}, {excess[1]:.0e}"
        notes = f"tolerances {tolerances[0]:g}, {tolerances[1]:g}; {peer_seconds[1] / seconds:.1f}x without its copies"
        yield Row(title, "skglm, tuned", seconds, peer_seconds[0], quality, notes)


def measure_interleaved_seconds(functions: list[Callable], total_seconds: float) -> list[float]:
    """Return each function's median CPU time, over rounds that call each once, for at least ``total_seconds``."""
    rounds = []
    deadline = time.process_time() + total_seconds
    while not rounds or time.process_time() < deadline:
        times = [time.process_time()]
        for function in functions:
            function()
            times.append(time.process_time())
        rounds.append(np.diff(times))
    return np.median(rounds, 0).tolist()


def coupled(quick: bool) -> Iterator[Row]:
    cohort = simulate_age_by_sex(quick)
    x, y, task, max_gamma = extract_arrays(cohort)
    gamma, coupling = 0.2 * max_gamma, len(x) / 2
    model = CentralizedRegressor(gamma, coupling, standardize=False, tol=1e-3)
    seconds = measure_min_seconds(lambda: model.fit(x, y, task))
    if not is_installed("cvxpy"):
        yield Row("One coupled fit", "cvxpy is not installed", seconds)
        return
    import cvxpy as cp

    w, b = cp.Variable((2, x.shape[1])), cp.Variable(2)
    weight_difference = np.sqrt(coupling) * (w[0] - w[1]) / 2
    roots = sum(cp.norm(cp.hstack([y[task == t] - x[task == t] @ w[t] - b[t], weight_difference])) for t in range(2))
    problem = cp.Problem(cp.Minimize(roots + gamma * cp.sum(cp.abs(w))))
    for solver in ("CLARABEL", "SCS"):
        peer_seconds, _ = time_call(partial(problem.solve, solver))
        excess = compute_relative_excess(
            *(compute_objectives(cohort, weights, gamma, coupling) for weights in (model.coef_, w.value))
        )
        quality = f"above the better objective by {excess[0]:.0e}, {excess[1]:.0e}"
        yield Row("One coupled fit", f"cvxpy, {solver}", seconds, peer_seconds, quality)


def nested(quick: bool) -> Iterator[Row]:
    # 200 outer folds x 6 inner folds x 7 gammas are 8,400 fits, before the refits.
    design = Design(
        Pearson(), Centralized(coupling=1.0), KFold(repeats=1 if quick else 20, inner_folds=6), stability=False
    )
    cohort = simulate_age_by_sex(quick)
    for run_label in ("first run", "second run") if HAS_GPU else ("first run",):
        with tempfile.TemporaryDirectory() as directory:
            seconds, run = time_call(lambda: run_study(cohort, design, Path(directory), report=False))
            metrics = run.metrics()
        quality = f"r {metrics['overall']['metrics']['pearson_r']['mean']:.3f}"
        title = f"Nested study, {metrics['fits']:,} fits, {run_label}"
        yield Row(title, "", seconds, None, quality, " ".join(metrics["warnings"]))
