"""The subprocess of ``kernels.certification``: compares a fast path (optimised GPU code) with reference PyTorch."""

import faulthandler
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from time import perf_counter

import numpy as np
import torch
from torch import Tensor

from neuromtl.features import spd
from neuromtl.fits import Fits, Split
from neuromtl.kernels import gpu
from neuromtl.kernels.certification import DISAGREED, FAST_PATHS, TRIAL_TIMEOUT_SECONDS, USED
from neuromtl.models.base import FeatureMatrix, Model, Problem
from neuromtl.models.engine import Engine, TrainerSettings
from neuromtl.models.linear.sparse import Centralized, Lasso
from neuromtl.models.networks.mmoe import MMoE
from neuromtl.tasks import Task

#: A fast path must take less than this fraction of the time without it, in the best of ``TIMING_REPEATS`` runs.
MAX_TIME_RATIO = 0.95
TIMING_REPEATS = 3


@dataclass(frozen=True)
class ProblemSize:
    """The dimensions of the simulated data: not multiples of a GPU kernel's tile size, so the last tile is partial."""

    subject_count: int = 300
    feature_count: int = 2011
    region_count: int = 200
    fold_count: int = 8
    hidden_size: int = 100
    epoch_count: int = 4


@dataclass(frozen=True)
class Workload:
    """A test computation. Each row of ``run()`` may differ from the reference by ``tolerance`` times its norm."""

    run: Callable[[], Tensor]
    tolerance: float


def _create_logarithm_workloads(device: torch.device, size: ProblemSize) -> list[Workload]:
    generator = torch.Generator().manual_seed(0)
    series = torch.randn(8 * size.fold_count, size.region_count, size.region_count // 2, generator=generator)
    # These condition numbers cover each order of the Chebyshev series.
    shrinkage = torch.tensor([0.5, 0.35, 0.1, 0.02]).repeat(2 * size.fold_count)[:, None, None]
    correlations = torch.stack([scan.corrcoef() for scan in series])
    matrices = ((1 - shrinkage) * correlations + shrinkage * torch.eye(size.region_count)).to(device)
    return [Workload(lambda: spd.compute_logarithm(matrices), 1e-3)]


def _create_training_workload(
    model: Model, device: torch.device, size: ProblemSize, precision: str, tolerance: float
) -> Workload:
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(size.subject_count, size.feature_count, generator=generator, dtype=torch.float64)
    y = x[:, :5].sum(1) + torch.randn(size.subject_count, generator=generator)
    targets = torch.stack([y, y], 1)
    targets[::2, 0] = targets[1::2, 1] = torch.nan
    fold = np.arange(size.subject_count) // 2 % size.fold_count
    grid = model.grid()
    fits = Fits.from_splits(Split(fold != n, fold == n, n) for n in range(size.fold_count))
    fits = replace(
        fits.take(torch.arange(size.fold_count).repeat_interleave(len(grid))),
        settings={
            name: torch.tensor([point[name] for point in grid], dtype=torch.float64).repeat(size.fold_count)
            for name in grid[0]
        },
    )
    engine = Engine(TrainerSettings.parse({"max_epochs": size.epoch_count, "precision": precision}), device)
    tasks = (Task("first", "continuous"), Task("second", "continuous"))
    problem = Problem([FeatureMatrix(x.to(device, engine.dtype))], targets[None], tasks, fits)

    def run() -> Tensor:
        trained = model.train(problem, engine)
        # Scores are padded with NaN.
        scores = trained.scores.nan_to_num(0.0)
        # A warning in only one result is a disagreement. It is scaled so that one in both does not hide score errors.
        flag_count = torch.zeros(len(fits)) + sum(trained.warning_masks.values())
        return torch.cat([scores, (flag_count * scores.norm(dim=1))[:, None]], 1)

    return Workload(run, tolerance)


def _create_network_workloads(device: torch.device, size: ProblemSize) -> list[Workload]:
    # At a higher learning rate, training would amplify rounding until it looked like a disagreement.
    model = MMoE(experts=4, hidden=size.hidden_size, learning_rate=1e-4)
    tolerances = {"32": 0.005, "bf16-mixed": 0.02, "16-mixed": 0.02}
    return [_create_training_workload(model, device, size, *item) for item in tolerances.items()]


def _create_module_workloads(device: torch.device, size: ProblemSize) -> list[Workload]:
    # A schedule needs the general route, and a graph draws other dropout masks than an eager step.
    model = MMoE(experts=2, hidden=8, learning_rate=1e-4, dropout=0, scheduler="cosine")
    return [_create_training_workload(model, device, size, *item) for item in (("32", 0.005), ("bf16-mixed", 0.02))]


def _create_sparse_workloads(device: torch.device, size: ProblemSize) -> list[Workload]:
    grid = {"gamma": (0.7, 0.5, 0.35), "tolerance": 1e-6}
    return [
        _create_training_workload(Centralized.parse({**grid, "coupling": (0.0, 1.0)}), device, size, "32", 0.01),
        _create_training_workload(Centralized.parse({**grid, "penalty": "paper"}), device, size, "64", 0.01),
        _create_training_workload(Lasso.parse(grid), device, size, "32", 0.01),
    ]


#: The first workload of each trial is also timed.
TRIALS = {
    "logarithm": _create_logarithm_workloads,
    **dict.fromkeys(("input_layer", "adam", "network_graph"), _create_network_workloads),
    **dict.fromkeys(("proximal", "proximal_graph", "side_by_side"), _create_sparse_workloads),
    "module_graph": _create_module_workloads,
}


def _run_workload(workload: Workload, paths: Sequence[str]) -> tuple[Tensor, float, set[str]]:
    """Run ``workload`` with only the GPU fast ``paths`` named. Return its result, seconds, and the paths it used."""
    with gpu.restrict_paths(paths) as used_paths:
        start_time = perf_counter()
        # Copying the result to the CPU synchronises with the device.
        result = workload.run().flatten(1).cpu()
        return result.double(), perf_counter() - start_time, used_paths


def evaluate_fast_path(workloads: Sequence[Workload], path: str, passed: Sequence[str]) -> str:
    """Return ``USED`` if the optimised GPU implementation named ``path`` is acceptable, or else the reason why not.

    It must match reference PyTorch on ``workloads``, alone and with the already ``passed`` paths, and save time.
    """
    combined = (*passed, path)
    for workload in workloads:
        reference = _run_workload(workload, ())[0]
        for paths in dict.fromkeys([combined, (path,)]):
            result, _, used_paths = _run_workload(workload, paths)
            if workload is workloads[0] and paths == combined and path not in used_paths:
                return gpu.UNAVAILABLE
            error = (result - reference).norm(dim=1) / reference.norm(dim=1).clamp(min=1e-30)
            if not (error <= workload.tolerance).all():
                return f"{DISAGREED} (by {error.max():.2g} of the result)"
    # Exclude later paths: on a problem this small, a CUDA graph that passed first would hide a kernel's speed-up.
    preceding = [name for name in passed if name in FAST_PATHS[: FAST_PATHS.index(path)]]
    variants = (preceding, (*preceding, path))
    seconds = [[_run_workload(workloads[0], paths)[1] for paths in variants] for _ in range(TIMING_REPEATS)]
    before, after = np.min(seconds, 0)
    return USED if after < MAX_TIME_RATIO * before else f"not faster ({after / before:.2f} times the time)"


def main(verdict_path: str, device: str, expected_name: str, path: str, *passed: str) -> None:
    # Lightning's own Trainer sets CUDA_DEVICE_ORDER, which renumbers the devices for later processes only.
    name = torch.cuda.get_device_name(device)
    if name != expected_name:
        raise RuntimeError(f"{device} is {name} in a subprocess, not {expected_name}. Set CUDA_DEVICE_ORDER=PCI_BUS_ID")
    torch.cuda.set_device(device)
    verdict = evaluate_fast_path(TRIALS[path](torch.device(device), ProblemSize()), path, passed)
    Path(verdict_path).write_text(verdict, encoding="utf-8")


if __name__ == "__main__":
    # A trial that hangs must release the device even if its parent was killed.
    faulthandler.dump_traceback_later(TRIAL_TIMEOUT_SECONDS, exit=True)
    main(*sys.argv[1:])
