"""Selects hyperparameters, calibration and thresholds from the scores of inner folds, for every model."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from neuromtl.data.cohort import Cohort
from neuromtl.features.pipeline import has_inner_fold_steps
from neuromtl.fits import Split, get_prediction_indices
from neuromtl.models.base import LeaveOutModel, NeuralModel, PathModel
from neuromtl.models.linear.centralized_ridge import CentralizedRidge
from neuromtl.models.linear.solver_cost import MAX_SMALL_COHORT_SIZE, Workload
from neuromtl.models.linear.transfer import Transfer
from neuromtl.statistics.conformal import compute_margins
from neuromtl.study.design import Design
from neuromtl.study.fitting.calibration import convert_to_predictions, fit_platt_scaling, normalize_class_scores
from neuromtl.study.fitting.decision_scores import compute_left_out_means
from neuromtl.study.folds import count_classes
from neuromtl.tasks import Task

#: The iterative solver uses one inner fold if that holds out at least this many families of each class and task.
MIN_HELD_OUT_GROUP_COUNT = 100


@dataclass(frozen=True)
class InnerSelection:
    """The outcome of one outer fold's inner cross-validation.

    Attributes:
        candidate: ``[permutation, task]`` indices of the selected hyperparameter combinations.
        calibration: ``[permutation, task, 2]`` slope and intercept, fitted per permutation only for a multiclass task.
        quality: ``[candidate, task]`` inner scores on the true labels; NaN when no inner folds were needed.
        threshold: ``[task]``, the probability above which a subject is a case; NaN for a continuous task.
        held_out: ``[subject, task]`` inner-fold test outputs of the selected candidates on the true labels, if any,
            without their fits' intercepts.
        held_out_std: ``[permutation, task]``, the SD of such outputs.
        nonzero: ``[candidate, task]``, the mean number of nonzero weights in a sparse model's inner fits.
        transfer: the term that adds other targets' scores, if the model uses one.
        margins: ``[task]`` conformal margins of the held-out predictions; NaN with too few families.
        single_task: with ``transfer``, the selection for the scores without it.
    """

    candidate: Tensor
    calibration: Tensor
    quality: Tensor
    threshold: Tensor
    held_out: Tensor | None = None
    nonzero: Tensor | None = None
    held_out_std: Tensor | None = None
    transfer: Transfer | None = None
    margins: Tensor | None = None
    single_task: "InnerSelection | None" = None


@dataclass(frozen=True)
class HeldOutOutputs:
    """The ``[permutation, prediction]`` outputs of the selected candidates for a fold's training subjects.

    ``subject``, ``task`` and ``split`` are each prediction's indices. ``is_leave_out``: the outputs are closed-form.
    """

    outputs: Tensor
    subject: Tensor
    task: Tensor
    split: Tensor
    is_leave_out: bool


def needs_calibration(design: Design, task: Task) -> bool:
    return task.kind.is_classification and (
        design.calibrate or design.threshold == "balanced" or not isinstance(design.model, NeuralModel)
    )


def needs_inner_folds(design: Design, tasks: tuple[Task, ...]) -> bool:
    candidate_count = len(design.features.get_variants()) * len(design.model.grid())
    if candidate_count > 1 or design.inner_score or design.model.uses_transfer(tasks):
        return True
    return any(needs_calibration(design, task) for task in tasks)


def uses_leave_out_scores(design: Design) -> bool:
    """Return whether closed-form leave-one-group-out CV replaces inner folds; features must need no refitting."""
    features = design.features.get_variants()[0]
    return (
        isinstance(design.model, LeaveOutModel)
        and not uses_iterative_solver(design)
        and design.cv.holds_out_groups
        and not (has_inner_fold_steps(features) or features.is_selector)
    )


def uses_iterative_solver(design: Design) -> bool:
    return isinstance(design.model, CentralizedRidge) and design.model.is_iterative


def create_inner_splits(cohort: Cohort, design: Design, fold: Split) -> list[Split]:
    """Return the splits of ``fold``'s training subjects whose held-out scores select and calibrate its model."""
    if uses_leave_out_scores(design):
        return [design.cv.create_leave_out_split(cohort, fold)]
    splits = design.cv.create_inner_splits(cohort, fold)
    return splits[:1] if uses_one_inner_fold(cohort, design, fold) else splits


def uses_one_inner_fold(cohort: Cohort, design: Design, fold: Split) -> bool:
    return uses_iterative_solver(design) and _is_one_inner_fold_sufficient(cohort, design, fold.train)


def _is_one_inner_fold_sufficient(cohort: Cohort, design: Design, train_mask: np.ndarray) -> bool:
    counts = [group_count for _, _, group_count, _ in count_classes(cohort, train_mask)]
    # count_classes omits auxiliary tasks.
    counts += np.isfinite(cohort.targets[train_mask]).sum(0).tolist()
    return design.cv.holds_out_groups and min(counts) >= MIN_HELD_OUT_GROUP_COUNT * design.cv.inner_folds


def resolve_solver(cohort: Cohort, design: Design) -> Design:
    """Return ``design`` with ``model.solver=auto`` resolved. Its features and model must be adapted to ``cohort``."""
    if not isinstance(design.model, CentralizedRidge) or len(cohort) <= MAX_SMALL_COHORT_SIZE:
        return design
    features = design.features.get_variants()[0]
    has_one_inner_fold = _is_one_inner_fold_sufficient(cohort, design, np.ones(len(cohort), bool))
    workload = Workload(
        subject_count=len(cohort),
        feature_count=features.estimate_feature_count(cohort.edges.shape[1]),
        split_count=1 + len(design.cv.create_scored_splits(cohort, design.seed)),
        inner_split_count=1 if has_one_inner_fold else design.cv.inner_folds,
        permutation_count=1 + design.permutations,
        shares_features=not (features.get_steps() or features.is_selector),
    )
    return replace(design, model=design.model.adapt_to_workload(cohort, workload))


def create_default_selection(design: Design, tasks: tuple[Task, ...], permutation_count: int) -> InnerSelection:
    """Return the selection used without inner folds: hyperparameter index 0 and identity calibration for each task."""
    threshold = 0.5 if design.threshold == "balanced" else design.threshold
    return InnerSelection(
        torch.zeros(permutation_count, len(tasks), dtype=torch.long),
        torch.tensor([1.0, 0.0], dtype=torch.float64).repeat(permutation_count, len(tasks), 1),
        torch.full((1, len(tasks)), torch.nan),
        torch.tensor([threshold if task.kind.is_classification else torch.nan for task in tasks], dtype=torch.float64),
    )


def select_hyperparameters(
    design: Design,
    tasks: tuple[Task, ...],
    targets: Tensor,
    inner_splits: list[Split],
    scores: Tensor,
    nonzero: Tensor,
    groups: Tensor,
) -> tuple[InnerSelection, HeldOutOutputs]:
    """Return the selection from ``[split, permutation, candidate, prediction]`` ``scores``, and its outputs.

    ``targets`` is ``[permutation, subject, task]``, ``nonzero`` the ``[split, candidate, task]`` nonzero weight counts,
    and ``groups`` the ``[subject]`` family indices. Only classification tasks that need it are calibrated.
    """
    index_pairs = [get_prediction_indices(~targets[0].isnan(), split.test) for split in inner_splits]
    # For each task, the scores and labels of each inner split that tests it.
    task_parts: list[list[tuple[Tensor, Tensor]]] = [[] for _ in tasks]
    for (subject, task), split_scores in zip(index_pairs, scores, strict=True):
        for index in task.unique().tolist():
            columns = (task == index).nonzero()[:, 0]
            task_scores = split_scores[..., : len(columns)] if len(tasks) == 1 else split_scores[..., columns]
            task_parts[index].append((task_scores, targets[:, subject[columns], index]))
    quality = torch.stack(
        [task.kind.compute_inner_score(parts) for task, parts in zip(tasks, task_parts, strict=True)], -1
    )
    ranked = quality.nan_to_num(-torch.inf)
    task_groups = design.model.group_tasks(tasks)
    # A choice that affects a scored task is made by the scores of scored tasks alone.
    scored_groups = [[index for index in group if not tasks[index].auxiliary] for group in task_groups]
    if design.model.uses_transfer(tasks):
        ranked = _keep_best_variant(ranked, list(filter(None, scored_groups)), len(design.features.get_variants()))
    default = create_default_selection(design, tasks, len(targets))
    candidate = default.candidate
    for task_group, scored_group in zip(task_groups, scored_groups, strict=True):
        candidate[:, task_group] = ranked[..., scored_group or task_group].mean(-1, keepdim=True).argmax(1)
    subject, task = (torch.cat(part) for part in zip(*index_pairs, strict=True))
    split = torch.tensor([len(indices) for indices, _ in index_pairs])
    split = torch.arange(len(split)).repeat_interleave(split)
    permutations = torch.arange(len(targets))
    outputs = targets.new_empty(len(targets), len(task))
    for index, parts in enumerate(task_parts):
        outputs[:, task == index] = torch.cat([part[permutations, candidate[:, index]] for part, _ in parts], -1)
    held_out = HeldOutOutputs(outputs, subject, task, split, inner_splits[0].is_leave_one_group_out)
    mean_nonzero = nonzero.mean(0) if isinstance(design.model, PathModel) else None
    selection = replace(default, quality=quality[0], nonzero=mean_nonzero)
    return calibrate_outputs(design, tasks, targets, selection, held_out, groups), held_out


def _keep_best_variant(ranked: Tensor, task_groups: list[list[int]], variant_count: int) -> Tensor:
    """Return ``[permutation, candidate, task]`` scores, -inf outside the features that are best over all tasks."""
    by_variant = ranked.unflatten(1, (variant_count, -1))
    totals = torch.stack([by_variant[..., group].sum(-1).amax(-1).clamp(min=-1e6) for group in task_groups]).sum(0)
    is_best = torch.arange(variant_count) == totals.argmax(1, keepdim=True)
    return by_variant.clamp(min=-1e300).masked_fill(~is_best[..., None, None], -torch.inf).flatten(1, 2)


def calibrate_outputs(
    design: Design,
    tasks: tuple[Task, ...],
    targets: Tensor,
    selection: InnerSelection,
    held_out: HeldOutOutputs,
    groups: Tensor,
) -> InnerSelection:
    """Return ``selection`` with the calibration, thresholds and held-out scores that follow from ``held_out``."""
    default = create_default_selection(design, tasks, len(targets))
    calibration = default.calibration
    task_columns = held_out.task.argsort(stable=True).split(held_out.task.bincount(minlength=len(tasks)).tolist())
    for index, columns in enumerate(task_columns):
        if needs_calibration(design, tasks[index]):
            count = len(targets) if tasks[index].kind.is_multiclass else 1
            labels = targets[:count, held_out.subject[columns], index]
            calibration[:, index] = fit_platt_scaling(held_out.outputs[:count, columns], labels)
            if design.class_weight == "balanced":
                calibration[:, index, 1] -= labels.mean(-1).logit(1e-6)
            elif design.threshold == "balanced":
                # For calibrated probabilities, balanced accuracy is highest at the fraction of cases.
                default.threshold[index] = labels[0].mean()
    outputs = normalize_class_scores(held_out.outputs, calibration, tasks, held_out.task)
    scores = torch.full_like(targets[0], torch.nan)
    std = targets.new_empty(len(targets), len(tasks))
    for index, columns in enumerate(task_columns):
        rows = held_out.subject[columns]
        task_outputs = outputs[:, columns]
        # A model that leaves out groups has already corrected a class's scores for the shift of its intercept.
        if held_out.is_leave_out and not tasks[index].kind.is_classification:
            task_outputs -= compute_left_out_means(targets[:, rows, index], groups[rows])
        by_split = task_outputs.split(held_out.split[columns].unique(return_counts=True)[1].tolist(), -1)
        centred = torch.cat([part - part.mean(-1, keepdim=True) for part in by_split], -1)
        scores[rows, index] = centred[0]
        std[:, index] = (centred.square().sum(-1) / (len(rows) - len(by_split))).sqrt()
    predictions = torch.full_like(targets[0], torch.nan)
    predictions[held_out.subject, held_out.task] = convert_to_predictions(
        held_out.outputs[0], calibration[0], tasks, held_out.task
    )
    margins = compute_margins(tasks, targets[0].numpy(), predictions.numpy(), groups.numpy(), design.coverage)
    selection = replace(selection, margins=torch.from_numpy(margins))
    return replace(selection, calibration=calibration, threshold=default.threshold, held_out=scores, held_out_std=std)
