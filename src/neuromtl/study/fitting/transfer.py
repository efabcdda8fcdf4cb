"""Learns, from a fold's inner splits, how much each task takes from other targets and from earlier runs."""

from dataclasses import replace

import torch
from torch import Tensor

from neuromtl.fits import Split
from neuromtl.models.base import encode_grid
from neuromtl.models.engine import Engine
from neuromtl.models.linear.centralized_ridge import TRANSFER_INTERCEPT, TRANSFER_WEIGHTS, CentralizedRidge
from neuromtl.study.fitting.selection import HeldOutOutputs, InnerSelection, calibrate_outputs
from neuromtl.study.fitting.training import ChunkTrainer


def get_task_settings(model: CentralizedRidge, candidates: Tensor) -> dict[str, Tensor]:
    """Return the ``[split, permutation, task]`` values of each setting, for such candidate indices."""
    grid = model.grid()
    return {name: values[candidates % len(grid)] for name, values in encode_grid(grid).items()}


def get_outer_settings(model: CentralizedRidge, selections: list[InnerSelection]) -> dict[str, Tensor]:
    """Return the settings of the one fit that serves all tasks of each fold and permutation."""
    transfers = [selection.transfer for selection in selections if selection.transfer is not None]
    return {
        **get_task_settings(model, torch.stack([selection.candidate for selection in selections])),
        TRANSFER_WEIGHTS: torch.stack([transfer.weights for transfer in transfers]),
        TRANSFER_INTERCEPT: torch.stack([transfer.intercept for transfer in transfers]),
    }


def add_transfer(
    trainer: ChunkTrainer,
    model: CentralizedRidge,
    inner_splits: list[list[Split]],
    selections: list[InnerSelection],
    held_out: list[HeldOutOutputs],
    groups: Tensor,
    engine: Engine,
) -> list[InnerSelection]:
    """Return each fold's selection with its ``transfer``, and calibrated for the scores that include it."""
    targets = trainer.targets
    tasks = trainer.cohort.tasks
    results = []
    candidates = torch.stack(
        [best.candidate for best, splits in zip(selections, inner_splits, strict=True) for _ in splits]
    )
    problem = trainer.create_problem(inner_splits, candidates[..., :1], get_task_settings(model, candidates))
    trainer.fit_count += len(problem.fits)
    fold_indices = torch.arange(len(selections)).repeat_interleave(torch.tensor(list(map(len, inner_splits))))
    # The inner splits of a fold test disjoint subjects, so their scores add up to one table.
    score_indices = fold_indices[problem.fits.split] * len(targets) + problem.fits.permutation_index
    source_scores = model.score_sources(problem, score_indices, engine).unflatten(0, (len(selections), -1))
    for best, single_task, scores in zip(selections, held_out, source_scores, strict=True):
        outputs = torch.full_like(targets, torch.nan)
        outputs[:, single_task.subject, single_task.task] = single_task.outputs
        transfer = model.learn_transfer(tasks, scores, targets, outputs, groups)
        shared = replace(
            single_task, outputs=single_task.outputs + transfer.held_out[:, single_task.subject, single_task.task]
        )
        calibrated = calibrate_outputs(trainer.design, tasks, targets, best, shared, groups)
        # The held-out term is as large as the targets.
        results.append(replace(calibrated, transfer=replace(transfer, held_out=torch.empty(0)), single_task=best))
    return results
