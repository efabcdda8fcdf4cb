"""Trains a chunk of outer folds: features, inner fits, hyperparameter selection, outer fits, predictions."""

import itertools
import time
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from neuromtl.data.cohort import Cohort
from neuromtl.features.pipeline import has_inner_fold_steps
from neuromtl.fits import Split, get_prediction_indices
from neuromtl.models.base import FeatureMatrix, FeatureSetModel, PathModel, Trained
from neuromtl.models.engine import Engine
from neuromtl.models.linear.centralized_ridge import CentralizedRidge
from neuromtl.models.networks.controls import TrainingControls
from neuromtl.statistics.permutations import is_permuted
from neuromtl.study.borrowing import remove_source_model
from neuromtl.study.design import Design
from neuromtl.study.fitting import selection
from neuromtl.study.fitting.calibration import convert_to_predictions, normalize_class_scores
from neuromtl.study.fitting.decision_scores import average_by_task, find_discrete_outputs, fit_score_scale
from neuromtl.study.fitting.explaining import add_fit, add_patterns, add_view_scores
from neuromtl.study.fitting.features import select_features_class
from neuromtl.study.fitting.results import ChunkResult, FoldResult
from neuromtl.study.fitting.selection import InnerSelection
from neuromtl.study.fitting.table import count_seeds, create_candidate_table
from neuromtl.study.fitting.training import ChunkTrainer
from neuromtl.study.fitting.transfer import add_transfer, get_outer_settings
from neuromtl.study.pretraining import attach_pretrained_model
from neuromtl.tasks import group_by_name

#: A CPU gains nothing from larger chunks, and an interruption loses the current chunk.
MAX_CPU_CHUNK_SIZE = 16
#: The size of a row of the table of fits, with its copies.
FIT_ROW_BYTES = 200
#: The peak number of float64 copies of a fold's scores.
SCORE_COPIES = 3


def read_inputs(cohort: Cohort, design: Design, engine: Engine) -> FeatureMatrix:
    """Return the ``[subject, feature]`` inputs of the feature pipeline, on the device of ``engine``."""
    return FeatureMatrix(torch.from_numpy(design.features.read(cohort)).to(engine.device, engine.dtype), is_shared=True)


def plan_chunks(
    cohort: Cohort, design: Design, folds: list[Split], engine: Engine, max_size: int | None = None
) -> list[list[int]]:
    """Return a list of ``folds`` indices per chunk: at most ``max_size``, and within ``engine.memory`` if possible."""
    variants = design.features.get_variants()
    copy_count = 2 + design.cv.inner_folds if has_inner_fold_steps(variants[0]) else int(bool(variants[0].get_steps()))
    matrix_bytes = len(cohort) * design.features.estimate_feature_count(cohort.edges.shape[1]) * engine.dtype.itemsize
    feature_bytes = copy_count * len(variants) * matrix_bytes
    score_bytes = _estimate_permutation_bytes(cohort, design)
    max_size = min(max_size or len(folds), MAX_CPU_CHUNK_SIZE if engine.device.type == "cpu" else len(folds))
    keys = [(1 + design.permutations * is_permuted(fold), fold.role == "stacking") for fold in folds]
    chunks = []
    for (permutation_count, _), group in itertools.groupby(range(len(folds)), keys.__getitem__):
        indices = list(group)
        size = max(1, min(max_size, int(engine.memory / 2 // (feature_bytes + permutation_count * score_bytes))))
        chunks += [chunk.tolist() for chunk in np.array_split(indices, -(-len(indices) // size))]
    return chunks


def _estimate_permutation_bytes(cohort: Cohort, design: Design) -> int:
    """Return the bytes that one fold needs for each permutation, besides those of the model's ``bytes_per_fit``."""
    variant_count = len(design.features.get_variants())
    candidate_count = variant_count * len(design.model.grid())
    seed_count = count_seeds(design)
    inner_split_count = design.cv.inner_folds * selection.needs_inner_folds(design, cohort.tasks)
    fit_count = seed_count * (1 + inner_split_count * candidate_count)
    value_count = (SCORE_COPIES + seed_count - 1) * candidate_count * int(np.isfinite(cohort.targets).sum())
    if design.features.is_selector:
        # Each training set and permutation has its own column indices.
        feature_count = design.features.estimate_feature_count(cohort.edges.shape[1])
        value_count += (1 + inner_split_count) * variant_count * feature_count
    if design.model.uses_transfer(cohort.tasks):
        # Source scores and transfer terms are [subject, task] without regard to missing values; weights, [task, task].
        value_count += 4 * (len(cohort) + len(cohort.tasks)) * len(cohort.tasks)
    return 8 * value_count + FIT_ROW_BYTES * fit_count


def run_within_memory(
    cohort: Cohort,
    inputs: FeatureMatrix,
    targets: Tensor,
    design: Design,
    folds: list[Split],
    engine: Engine,
    skip_views: bool = False,
) -> ChunkResult:
    """Select hyperparameters, train and predict ``folds`` in batches that fit ``engine.memory``; return all results."""
    chunks = plan_chunks(cohort, design, folds, engine)
    results = []
    for index, chunk in enumerate(chunks):
        chunk_engine = engine.rescale_progress(index / len(chunks), (index + 1) / len(chunks))
        chunk_folds = [folds[fold_index] for fold_index in chunk]
        results.append(run_chunk(cohort, inputs, targets, design, chunk_folds, chunk_engine, skip_views))
    return ChunkResult.merge(results)


def run_chunk(
    cohort: Cohort,
    inputs: FeatureMatrix,
    targets: Tensor,
    design: Design,
    folds: list[Split],
    engine: Engine,
    skip_views: bool = False,
) -> ChunkResult:
    """Tune, train and predict ``folds``; return a result per fold. ``targets``: ``[permutation, subject, task]``.

    Permutations whose scores would exceed half of ``engine.memory`` train in batches, which share the features.
    """
    start_time = time.perf_counter()
    subjects = cohort.get_feature_metadata()
    variants = design.features.get_variants()
    features_class = select_features_class(variants[0], design.model)
    features = [[features_class(cohort, subjects, inputs, variant, fold) for variant in variants] for fold in folds]
    features_time = time.perf_counter()
    engine = replace(engine, memory=engine.memory / 2)
    # Retraining every task alone is assumed to take as long as training them together.
    baseline_engine = engine.rescale_progress(0.5, 1)
    if design.compare_single_task:
        engine = engine.rescale_progress(0, 0.5)
    # A borrowing model's score includes the source model's, which belongs to none of the views.
    scores_views = not skip_views and not design.borrows
    trainer = ChunkTrainer(cohort, design, targets if is_permuted(folds[0]) else targets[:1], features)
    batch_size = max(1, int(engine.memory // (len(folds) * _estimate_permutation_bytes(cohort, design))))
    if len(trainer.targets) <= 1 + batch_size:
        results = _train_folds(trainer, folds, engine, targets, scores_views)
    else:
        trainer.targets = targets[:1]
        results = _train_folds(trainer, folds, engine.rescale_progress(0, 0), targets, scores_views)
        _add_permutation_batches(trainer, results, targets[1:].split(batch_size), engine)
    if design.borrows:
        _run_baseline_without_borrowing(trainer, results, engine.rescale_progress(1, 1))
    if design.compare_single_task:
        _run_single_task_baselines(trainer, results, baseline_engine)
    seconds = {"features": features_time - start_time, "train": time.perf_counter() - features_time}
    return ChunkResult(results, trainer.fit_count, dict(trainer.warning_counts), seconds)


def _train_folds(
    trainer: ChunkTrainer, folds: list[Split], engine: Engine, targets: Tensor, scores_views: bool = False
) -> list[FoldResult]:
    """Run the inner and outer fits of ``folds``, and move the features' warning counts to ``trainer``."""
    design = trainer.design
    inner_fraction = 0.0
    if selection.needs_inner_folds(design, trainer.cohort.tasks):
        inner_fraction = 1 - 1 / (1 + design.cv.inner_folds * len(create_candidate_table(design)))
    selections = _run_inner_fits(trainer, folds, engine.rescale_progress(0, inner_fraction))
    outer_engine = engine.rescale_progress(inner_fraction, 1)
    results = _run_outer_fits(trainer, folds, selections, outer_engine, targets, scores_views)
    for features in itertools.chain.from_iterable(trainer.features):
        trainer.warning_counts += features.warning_counts
        features.warning_counts.clear()
    return results


def _add_permutation_batches(
    trainer: ChunkTrainer, results: list[FoldResult], batches: Sequence[Tensor], engine: Engine
) -> None:
    """Train ``batches`` of permuted targets. Extend the decision scores of ``results`` and the counts of ``trainer``.

    ``trainer`` has trained only the true targets, with these ``results``.
    """
    folds = [result.split for result in results]
    true_fit_count = trainer.fit_count
    true_warning_counts = trainer.warning_counts.copy()
    scores = [[result.decision_scores] for result in results]
    for index, batch in enumerate(batches):
        # Models and calibration read permutation 0 as the true targets, so each batch repeats their fits.
        targets = torch.cat([trainer.targets, batch])
        batch_trainer = ChunkTrainer(trainer.cohort, trainer.design, targets, trainer.features)
        batch_engine = engine.rescale_progress(index / len(batches), (index + 1) / len(batches))
        for fold_scores, result in zip(scores, _train_folds(batch_trainer, folds, batch_engine, targets), strict=True):
            fold_scores.append(result.decision_scores[1:])
        trainer.fit_count += batch_trainer.fit_count - true_fit_count
        trainer.warning_counts += batch_trainer.warning_counts - true_warning_counts
    for result, fold_scores in zip(results, scores, strict=True):
        result.decision_scores = torch.cat(fold_scores)


def _run_inner_fits(trainer: ChunkTrainer, folds: list[Split], engine: Engine) -> list[InnerSelection]:
    """Return each fold's hyperparameters and calibration, from inner CV on its training subjects if needed."""
    cohort = trainer.cohort
    design = trainer.design
    if not selection.needs_inner_folds(design, cohort.tasks):
        return [selection.create_default_selection(design, cohort.tasks, len(trainer.targets))] * len(folds)
    inner_splits = [selection.create_inner_splits(cohort, design, fold) for fold in folds]
    split_counts = list(map(len, inner_splits))
    candidates = torch.arange(len(create_candidate_table(design))).expand(sum(split_counts), len(trainer.targets), -1)
    scores, nonzero, *_ = trainer.train_candidates(inner_splits, candidates, engine)
    groups = torch.from_numpy(cohort.subjects["group"].factorize()[0])
    results = [
        selection.select_hyperparameters(design, cohort.tasks, trainer.targets, *inner_results, groups)
        for inner_results in zip(inner_splits, scores.split(split_counts), nonzero.split(split_counts), strict=True)
    ]
    del scores
    selections, held_out = map(list, zip(*results, strict=True))
    if not isinstance(design.model, CentralizedRidge) or not design.model.uses_transfer(cohort.tasks):
        return selections
    return add_transfer(
        trainer, design.model, inner_splits, selections, held_out, groups, engine.rescale_progress(1, 1)
    )


def _run_outer_fits(
    trainer: ChunkTrainer,
    folds: list[Split],
    selections: list[InnerSelection],
    engine: Engine,
    targets: Tensor,
    scores_views: bool = False,
) -> list[FoldResult]:
    """Train each fold's selected candidates and return its results. ``targets`` serve the edges' permutation test."""
    model = trainer.design.model
    variant_indices = create_candidate_table(trainer.design)["variant"].tolist()
    unused = torch.zeros(len(trainer.cohort.tasks), 1, dtype=torch.bool)
    results = [
        FoldResult(fold, best.candidate[0], best.quality, best.calibration[0], best.threshold, best.nonzero, unused)
        for fold, best in zip(folds, selections, strict=True)
    ]

    settings = None
    if isinstance(model, CentralizedRidge) and selections[0].transfer is not None:
        settings = get_outer_settings(model, selections)
    # With transfer, one fit has the selected settings of every task.
    has_task_fits = model.separable and settings is None

    def record_fit(fold_index: int, candidate: int, matrix: FeatureMatrix, trained: Trained, fit_index: int) -> None:
        result = results[fold_index]
        features = trainer.features[fold_index][variant_indices[candidate]]
        task_weights = ((result.candidate == candidate) | (not has_task_fits)).double() / count_seeds(trainer.design)
        add_fit(result, model, features, matrix, trained, fit_index, task_weights)
        if scores_views and result.split.role == "score" and result.split.repeat == 0:
            add_view_scores(result, model, features, trained, fit_index, task_weights)

    # Patterns, and the origin of the decision scores, come from a model's outputs for its training subjects.
    splits = [replace(fold, test=fold.train | fold.test) for fold in folds]
    candidates = torch.stack([best.candidate if has_task_fits else best.candidate[:, :1] for best in selections])
    scores, _, probe_scores, single_task_scores = trainer.train_candidates(
        [[split] for split in splits], candidates, engine, record_fit, settings
    )
    membership = ~trainer.targets[0].isnan()
    for index, (split, best, result) in enumerate(zip(splits, selections, results, strict=True)):
        subject, task = get_prediction_indices(membership, split.test)
        selected = (slice(None), task if has_task_fits else 0, torch.arange(len(task)))
        result.margins = best.margins
        if best.transfer is not None:
            result.transfer = best.transfer.contributions
        if split.role in ("final", "half"):
            task_features = [trainer.features[index][variant_indices[candidate]] for candidate in result.candidate]
            add_patterns(result, task_features, scores[index][selected][0], subject, task, targets)
        else:
            probes = None if probe_scores is None else probe_scores[index][selected]
            if single_task_scores is not None and best.single_task is not None:
                # The transfer term has mean zero for new subjects, but not for the sources' training subjects.
                probes = single_task_scores[index][selected]
                alone = replace(result, calibration=best.single_task.calibration[0], views={})
                _add_test_scores(alone, trainer, best.single_task, probes, None)
                result.single_task = torch.stack([alone.predictions, alone.decision_scores[0]])
            _add_test_scores(result, trainer, best, scores[index][selected], probes)
    return results


def _add_test_scores(
    result: FoldResult, trainer: ChunkTrainer, best: InnerSelection, outputs: Tensor, probes: Tensor | None
) -> None:
    """Set ``result``'s test predictions and standardised decision scores, from ``[permutation, prediction]`` tensors.

    ``outputs`` are the model's for training and test subjects; ``probes`` are those for shuffled training features.
    """
    tasks = trainer.cohort.tasks
    membership = ~trainer.targets[0].isnan()
    subject, task = get_prediction_indices(membership, result.split.train | result.split.test)
    is_test = torch.from_numpy(result.split.test)[subject]
    test_task = task[is_test]
    training_task = task[~is_test]
    result.predictions = convert_to_predictions(outputs[0, is_test], result.calibration, tasks, test_task)
    scores = normalize_class_scores(outputs, best.calibration, tasks, task)
    # An inner fit of a sparse model can use few features or none, so it does not estimate the outer fit's scale.
    held_out_std = None if isinstance(trainer.design.model, PathModel | FeatureSetModel) else best.held_out_std
    origin, unit = fit_score_scale(scores[:, ~is_test], training_task, len(tasks), held_out_std)
    if probes is not None:
        probes = probes[:, ~is_test]
        probe_scores = normalize_class_scores(probes, best.calibration, tasks, training_task)
        probe_origin = average_by_task(probe_scores, training_task, len(tasks))
        origin = probe_origin.where(probe_origin.isfinite(), origin)
    standardized = (scores[:, is_test] - origin[:, test_task]) / unit[:, test_task]
    result.decision_scores = standardized
    result.score_unit = unit[0].clone()
    if probes is not None and best.transfer is None:
        is_discrete = find_discrete_outputs(probes, training_task, tasks) & unit.isfinite()
        result.decision_scores = outputs[:, is_test].where(is_discrete[:, test_task], standardized)
    result.views = {name: view_scores / unit[0, test_task] for name, view_scores in result.views.items()}
    if result.split.role == "score" and best.held_out is not None and trainer.cohort.regions is not None:
        imaging = (best.held_out / unit[0]).index_put((subject[is_test], test_task), standardized[0])
        result.imaging = imaging[membership]


def _run_baseline_without_borrowing(trainer: ChunkTrainer, results: list[FoldResult], engine: Engine) -> None:
    """Retrain the outer and learning-curve folds without the pretrained model, storing the outputs in ``result.alone``.

    This is a step of the chunk instead of a work unit, because it reuses the chunk's learned features.
    """
    indices = [index for index, result in enumerate(results) if result.split.role in ("score", "curve")]
    folds = {index: results[index].split for index in indices}
    design = remove_source_model(trainer.cohort, trainer.design)
    for index, outputs in _retrain_folds(trainer, trainer.cohort, design, folds, engine).items():
        results[index].alone = outputs


def _run_single_task_baselines(trainer: ChunkTrainer, results: list[FoldResult], engine: Engine) -> None:
    """Retrain the outer folds on each scored task alone, storing the outputs in ``result.single_task``."""
    cohort = trainer.cohort
    membership = ~trainer.targets[0].isnan()
    single_task = {
        index: result.predictions.new_full((2, len(result.predictions)), torch.nan)
        for index, result in enumerate(results)
        if result.split.role == "score"
    }
    task_columns = [columns for task, columns in group_by_name(cohort.tasks) if not task.auxiliary]
    for task_index, columns in enumerate(task_columns):
        tasks = tuple(cohort.tasks[column] for column in columns)
        task_cohort = replace(cohort, tasks=tasks, targets=cohort.targets[:, columns])
        observed_mask = membership[:, columns[0]].numpy()
        folds = {
            index: replace(fold, train=fold.train & observed_mask, test=fold.test & observed_mask)
            for index in single_task
            if ((fold := results[index].split).test & observed_mask).any()
        }
        design = attach_pretrained_model(task_cohort, trainer.design)[0]
        model = design.model.adapt_to_cohort(task_cohort)
        if isinstance(model, TrainingControls):
            model = model.model_copy(update={"task_weights": None})
        design = replace(design, model=model)
        task_engine = engine.rescale_progress(task_index / len(task_columns), (task_index + 1) / len(task_columns))
        for index, outputs in _retrain_folds(trainer, task_cohort, design, folds, task_engine).items():
            task = get_prediction_indices(membership, results[index].split.test)[1]
            single_task[index][:, torch.isin(task, torch.tensor(columns))] = outputs
    for index, outputs in single_task.items():
        results[index].single_task = outputs


def _retrain_folds(
    trainer: ChunkTrainer, cohort: Cohort, design: Design, folds: dict[int, Split], engine: Engine
) -> dict[int, Tensor]:
    """Tune and train ``design`` on ``cohort``'s true targets, reusing the features of ``trainer``.

    Return ``[2, prediction]`` predictions and decision scores for ``folds``, which are keyed by index in the chunk.
    """
    if not folds:
        return {}
    splits = list(folds.values())
    targets = torch.from_numpy(cohort.targets)[None]
    trainer = ChunkTrainer(cohort, design, targets, [trainer.features[index] for index in folds])
    # A baseline's losses would be logged as the study's.
    results = _train_folds(trainer, splits, replace(engine, log=None), targets)
    return {
        index: torch.stack([result.predictions, result.decision_scores[0]])
        for index, result in zip(folds, results, strict=True)
    }
