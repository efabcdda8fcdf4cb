"""Time the cross-validation of any ``nn.Module`` beside one plain Lightning Trainer for each fold."""

import random
import time
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from benchmarks import peers
from benchmarks.measure import HAS_GPU, Row, time_call
from benchmarks.networks import compute_auroc, create_engine, create_problem
from neuromtl import TorchModel
from neuromtl.data.series import Series
from neuromtl.data.views.connectivity import to_matrices
from neuromtl.models.base import Problem, encode_grid, train_in_chunks
from neuromtl.models.networks.built_in import GCN, PLE, BrainNetCNN, BrainTransformer, MeanMLP
from neuromtl.models.networks.module_model import ModuleModel

REPEAT_COUNT = 3


class SmallNetwork(nn.Sequential):
    def __init__(self, input_size: int, output_count: int, hidden: int = 32) -> None:
        super().__init__(
            nn.Linear(input_size, hidden),
            nn.BatchNorm1d(hidden),
            nn.ReLU(),
            nn.Dropout(0.5),
            nn.Linear(hidden, output_count),
        )


@dataclass(frozen=True)
class Size:
    subject_count: int
    region_count: int
    fold_count: int
    epoch_count: int
    volume_count: int = 150


def list_cases(quick: bool) -> list[tuple[ModuleModel, Size]]:
    small = TorchModel(SmallNetwork, batch_size=32)
    architectures = [BrainNetCNN(), BrainTransformer(), GCN(), MeanMLP(), PLE()]
    if quick:
        return [(model, Size(30, 8, 1, 1, 10)) for model in (small, *architectures)]
    if HAS_GPU:
        return [(small, Size(200, 40, 50, 20)), *((model, Size(200, 100, 10, 20)) for model in architectures)]
    epoch_counts = (2, 1, 2, 5, 8)
    return [
        (small, Size(200, 40, 10, 20)),
        *((model, Size(100, 64, 3, count)) for model, count in zip(architectures, epoch_counts, strict=True)),
    ]


def create_inputs(model: ModuleModel, size: Size) -> tuple[Problem, Tensor]:
    """Return the problem for ``model``, and the same ``[subject, ...]`` inputs for the peer."""
    edge_count = size.region_count * (size.region_count - 1) // 2
    problem = create_problem(size.subject_count, edge_count, size.fold_count, create_engine(1, 32))
    settings = {name: values.expand(size.fold_count) for name, values in encode_grid(model.grid()).items()}
    problem = replace(problem, fits=replace(problem.fits, settings=settings))
    x = problem.matrices[0].base.cpu()
    if model.input_kind != "series":
        return problem, to_matrices(x, 0.0) if model.input_kind == "matrix" else x
    shape = (size.subject_count, size.volume_count, size.region_count)
    series = Series.from_arrays(np.random.default_rng(0).standard_normal(shape))
    return replace(problem, series=series), torch.from_numpy(series.values).view(shape)


def run_neuromtl(model: ModuleModel, problem: Problem, epoch_count: int) -> Tensor:
    chunks = train_in_chunks(model, problem, create_engine(epoch_count, 32))
    return torch.cat([trained.scores[~trained.scores.isnan()] for _, trained in chunks])


def run_peer(model: ModuleModel, problem: Problem, x: Tensor, epoch_count: int) -> Tensor:
    torch.manual_seed(0)
    random.seed(0)
    factory = model.create_specification(model.get_parameters()).factory
    y = problem.targets[0].float()
    scores = []
    with warnings.catch_warnings(action="ignore"):
        for train_mask in problem.fits.splits.train:
            module = peers.ReferenceModule(factory(x.shape[-1], y.shape[1]), model)
            outputs = module.fit_and_predict(x[train_mask], y[train_mask], x[~train_mask], epoch_count)
            scores.append(outputs[problem.membership[~train_mask]])
    return torch.cat(scores)


def measure_seconds(run: Callable[[], Tensor]) -> tuple[float, Tensor]:
    """Return the seconds and the result of ``run``: elapsed time on a GPU, and otherwise process CPU time."""
    start_time = time.process_time()
    seconds, result = time_call(run)
    return seconds if HAS_GPU else time.process_time() - start_time, result


def compare_with_peer(model: ModuleModel, size: Size, repeat_count: int) -> Row:
    problem, x = create_inputs(model, size)
    runs = (
        partial(run_neuromtl, model, problem, size.epoch_count),
        partial(run_peer, model, problem, x, size.epoch_count),
    )
    results = [[measure_seconds(run) for run in runs] for _ in range(repeat_count)]
    seconds, peer_seconds = np.min([[seconds for seconds, _ in pair] for pair in results], 0).tolist()
    auroc, peer_auroc = (compute_auroc(problem, scores) for _, scores in results[0])
    work = (
        f"{model.name}, {size.fold_count} folds, {size.subject_count} x {size.region_count} regions, "
        f"{size.epoch_count} epochs"
    )
    clock = "elapsed time" if HAS_GPU else "CPU time of one thread"
    quality = f"AUROC {auroc:.3f}, {peer_auroc:.3f}"
    return Row(work, "plain Lightning", seconds, peer_seconds, quality, f"{clock}, best of {repeat_count}")


def modules(quick: bool) -> Iterator[Row]:
    thread_count = torch.get_num_threads()
    torch.set_num_threads(thread_count if HAS_GPU else 1)
    try:
        for model, size in list_cases(quick):
            yield compare_with_peer(model, size, 1 if quick else REPEAT_COUNT)
    finally:
        torch.set_num_threads(thread_count)
