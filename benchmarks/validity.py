"""Bias, coverage and false positives of cross-validated scores: ``python -m benchmarks.validity [DATA_ROOT]``.

Each draw is a random subsample of a pool of subjects. Its true score is that of the study's final model on the rest of
the pool. A null target is drawn independently of the scans, so its true score is chance.
"""

import argparse
import multiprocessing
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from functools import cache
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
import torch

from benchmarks import cohorts
from neuromtl import Cohort, Design, InputError
from neuromtl.data.simulated import Simulated
from neuromtl.fits import derive_seed
from neuromtl.models.base import FeatureMatrix
from neuromtl.models.engine import Engine
from neuromtl.statistics.estimates import estimate_pooled, estimate_site_mean
from neuromtl.statistics.prediction_tables import create_scorer_from_table
from neuromtl.statistics.serialization import to_json
from neuromtl.study.fitting.chunks import run_chunk
from neuromtl.study.fitting.results import FoldResult
from neuromtl.study.outputs.tables import create_predictions_table
from neuromtl.study.preparation import prepare_study
from neuromtl.tasks import Task

#: The default model reads its log views as tabular features, which ``load_pool`` computes.
MODELS = {
    "default": ("pearson", "centralized_ridge"),
    "cpm": ("pearson", "cpm"),
    "tree": ("pearson", {"name": "sklearn", "estimator": "DecisionTreeRegressor"}),
    "mmoe": ("log_edges", {"name": "mmoe", "experts": 4, "hidden": 32}),
}
CROSS_VALIDATIONS = {"10-fold": "kfold", "leave-one-out": {"name": "column", "column": "row"}, "site": "site"}
#: 10-fold cross-validation refuses a smaller class.
MIN_CLASS_SIZE = 10
TASKS = tuple(
    Task(f"{signal} {kind}", kind, f"{signal} {kind}")
    for signal in ("weak", "null")
    for kind in ("binary", "continuous")
)


@dataclass(frozen=True)
class Draw:
    """One subsample. It is simulated unless ``data_root`` holds ABIDE."""

    data_root: Path | None
    model: str
    cv: str
    subject_count: int
    index: int


@cache
def load_pool(data_root: Path | None, model: str) -> Cohort:
    """Return a cohort whose targets are a diagnosis and a measurement: autism and IQ, or simulated ones."""
    if data_root is None:
        pool = Simulated(subjects=3000, regions=30, sites=6, effect=0.8, dead_fraction=0).load()
        noisy_age = pool.subjects["age"] + np.random.default_rng(0).normal(0, 10, len(pool))
        targets = np.column_stack([np.nansum(pool.targets, 1), noisy_age])
    else:
        tasks = [task for task in cohorts.ABIDE_TASKS if task["column"] in ("DX_GROUP", "FIQ")]
        pool = cohorts.load_cohort("ABIDE", data_root, tasks=tasks)
        targets = pool.targets
    pool = replace(pool, tasks=TASKS[:2], targets=targets, eligible=None).take(np.isfinite(targets).all(1))
    if model != "default":
        return pool
    # Ridge depends only on the distances between subjects, so their principal components give the same results faster.
    x = torch.from_numpy(Design().features.adapt_to_cohort(pool)[0].read(pool)).double()
    x -= x.mean(0)
    variances, components = torch.linalg.eigh(x @ x.T)
    rotated = (components * variances.clamp(min=0).sqrt())[:, -min(x.shape) :]
    return pool.replace_input(edges=rotated.float().contiguous().numpy(), regions=None)


@cache
def read_features(data_root: Path | None, model: str) -> torch.Tensor:
    """Return the pool's features. Each row depends on one subject only, so all draws can reuse them."""
    pool = load_pool(data_root, model)
    return torch.from_numpy(Design(*MODELS[model]).features.adapt_to_cohort(pool)[0].read(pool))


def run_draw(draw: Draw) -> list[tuple[Task, pd.DataFrame, float]]:
    """Return each task's table of predictions and its true score. A study that is refused returns none."""
    pool = load_pool(draw.data_root, draw.model)
    rng = np.random.default_rng([draw.subject_count, draw.index])
    while True:
        is_drawn = rng.permutation(len(pool)) < draw.subject_count
        targets = np.hstack([pool.targets[is_drawn], pool.targets[rng.choice(len(pool), draw.subject_count)]])
        case_counts = targets[:, ::2].sum(0)
        if min(*case_counts, *(draw.subject_count - case_counts)) >= MIN_CLASS_SIZE:
            break
    cohort = pool.take(is_drawn)
    cohort = replace(cohort, columns=cohort.columns.assign(row=[str(row) for row in range(len(cohort))]))
    design = Design(*MODELS[draw.model], CROSS_VALIDATIONS[draw.cv], stability=False, seed=derive_seed(draw.index))
    # If the folds ignore the targets and the model fits each task separately, one study gives the results of four.
    is_shared = draw.cv != "10-fold" and design.model.separable
    outcomes = []
    for columns in [[0, 1, 2, 3]] if is_shared else [[0], [1], [2], [3]]:
        study = replace(cohort, tasks=tuple(TASKS[column] for column in columns), targets=targets[:, columns])
        try:
            outcomes += run_in_memory(draw, study, design, is_drawn)
        except InputError:
            continue
    return outcomes


def run_in_memory(
    draw: Draw, cohort: Cohort, design: Design, is_drawn: np.ndarray
) -> Iterator[tuple[Task, pd.DataFrame, float]]:
    """Train as ``run_study`` does, without its files and baselines."""
    cohort, design, folds = prepare_study(cohort, design)
    inputs = FeatureMatrix(read_features(draw.data_root, draw.model)[is_drawn], is_shared=True)
    folds = [fold for fold in folds if fold.role in ("final", "score")]
    targets = torch.from_numpy(cohort.targets)[None]
    final, *results = run_chunk(cohort, inputs, targets, design, folds, Engine(design.trainer), skip_views=True).folds
    table = create_predictions_table(cohort, results)
    table["group"] = cohort.subjects["group"].to_numpy()[table.index]
    truths = score_final_model(draw, cohort.tasks, design, final, ~is_drawn)
    for task, truth in zip(cohort.tasks, truths, strict=True):
        yield task, table[table["task"] == task.name], truth


def score_final_model(
    draw: Draw, tasks: tuple[Task, ...], design: Design, final: FoldResult, is_new: np.ndarray
) -> Iterator[float]:
    pool = load_pool(draw.data_root, draw.model)
    x = read_features(draw.data_root, draw.model)
    if any(task in pool.tasks for task in tasks):
        scores = sum(
            design.model.predict(fit["state"], design.features.apply(fit["learned"], x, pool.subjects)) * fit["share"]
            for fit in final.fits
        )[is_new].numpy()
    sites = list(pool.subjects[is_new].groupby("site").indices.values())
    for index, task in enumerate(tasks):
        truth = np.nan
        if task in pool.tasks:
            sample = task.kind.create_sample(
                pool.targets[is_new][:, [pool.tasks.index(task)]], scores[None, :, [index]]
            )
            metric = task.kind.primary_metric
            truth = (
                estimate_site_mean(metric, sample, sites) if design.cv.by_site else estimate_pooled(metric, sample)
            ).value
        # A constant model has no r, and is at chance.
        yield truth if np.isfinite(truth) else task.kind.chance


def assess_draw(draw: Draw, outcomes: list[tuple[Task, pd.DataFrame, float]]) -> Iterator[dict[str, object]]:
    for task, table, truth in outcomes:
        interval = create_scorer_from_table(task, table, draw.cv == "site").compute_intervals()[
            task.kind.primary_metric
        ]
        source = "simulated" if draw.data_root is None else "ABIDE"
        keys = {"source": source, "model": draw.model, "cv": draw.cv, "subjects": draw.subject_count}
        yield keys | {"target": task.name, "truth": truth, "chance": task.kind.chance, **to_json(interval)}


def summarise_draws(records: pd.DataFrame) -> pd.DataFrame:
    """Return a row for each design and target. Coverage and width are means over the draws that have an interval."""
    records = records.astype(dict.fromkeys(("value", "low", "high"), float))
    covered = records["truth"].between(records["low"], records["high"])
    return (
        records.assign(
            error=records["value"] - records["truth"],
            covered=covered.astype(float).where(records["low"].notna()),
            beats=records["low"] > records["chance"],
            width=records["high"] - records["low"],
        )
        .groupby(["source", "model", "cv", "subjects", "target"])
        .agg(
            draws=("truth", "size"),
            intervals=("low", "count"),
            truth=("truth", "mean"),
            bias=("error", "mean"),
            bias_se=("error", "sem"),
            coverage=("covered", "mean"),
            beats_chance=("beats", "mean"),
            width=("width", "mean"),
        )
    )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.validity", description=__doc__)
    parser.add_argument("data_root", nargs="?", type=Path, help="holds ABIDE_pcp; by default the data are simulated")
    parser.add_argument("--model", choices=MODELS, default="default")
    parser.add_argument("--cv", nargs="+", choices=CROSS_VALIDATIONS, default=list(CROSS_VALIDATIONS))
    parser.add_argument("--subjects", nargs="+", type=int, default=[30, 40, 100, 300])
    parser.add_argument("--draws", type=int, default=200)
    options = parser.parse_args()
    draws = [
        Draw(options.data_root, options.model, *keys)
        for keys in product(options.cv, options.subjects, range(options.draws))
    ]
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(torch.get_num_threads(), context, torch.set_num_threads, (1,)) as pool:
        outcomes = zip(draws, pool.map(run_draw, draws), strict=True)
        records = pd.DataFrame(record for pair in outcomes for record in assess_draw(*pair))
    print(summarise_draws(records).to_csv(sep="\t", float_format="%.3f"), end="")


if __name__ == "__main__":
    main()
