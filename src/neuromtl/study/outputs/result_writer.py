"""Writes a study's model and tables from the results of all its chunks, and assembles its metrics."""

from dataclasses import replace
from typing import Any

import pandas as pd
from torch import Tensor

from neuromtl.data.checks.overlap import TrainingScans
from neuromtl.data.checks.resemblance import MeanConnectomes
from neuromtl.data.cohort import Cohort
from neuromtl.data.tabular_features import compute_feature_limits
from neuromtl.fits import State
from neuromtl.models.base import PathModel
from neuromtl.statistics.findings import add_verdicts
from neuromtl.statistics.permutations import compute_permutation_tests, is_permuted
from neuromtl.statistics.run_metrics import RunMetrics
from neuromtl.statistics.skill import estimate_skill
from neuromtl.statistics.subgroups import assign_subgroups, create_subgroups_table
from neuromtl.study.assessment.brain_age import add_gap_column, add_gap_differences
from neuromtl.study.assessment.coverage import add_coverage, list_coverage_warnings
from neuromtl.study.assessment.harmonization import list_combat_warnings
from neuromtl.study.assessment.predictions import assess_predictions
from neuromtl.study.design import Design
from neuromtl.study.fitting.lesions import Lesion
from neuromtl.study.fitting.results import ChunkResult, FoldResult, filter_scored_folds
from neuromtl.study.fitting.stacking import add_stacking_scores
from neuromtl.study.learning_curves import score_learning_curves
from neuromtl.study.outputs import edges, networks, tables
from neuromtl.study.outputs.covariates import create_covariate_tables
from neuromtl.study.outputs.demographics import create_demographics_table
from neuromtl.study.outputs.fold_table import create_folds_table
from neuromtl.study.outputs.margins import add_fold_intervals, compute_model_margins
from neuromtl.study.outputs.methods import describe_methods
from neuromtl.study.outputs.model_files import save_model
from neuromtl.study.outputs.model_inputs import InputSpecification
from neuromtl.study.outputs.populations import describe_model_populations, describe_study_populations
from neuromtl.study.outputs.saved_model import SavedModel
from neuromtl.study.outputs.scored_results import select_scored_lesion, select_scored_results
from neuromtl.study.outputs.transfer import create_transfer_table
from neuromtl.study.outputs.value_ranges import summarize_metadata, summarize_targets
from neuromtl.study.run_folder import RunFolder


def write_results(
    cohort: Cohort,
    targets: Tensor,
    design: Design,
    merged: ChunkResult,
    lesions: dict[Lesion, State],
    directory: RunFolder,
) -> RunMetrics:
    """Write the model and the tables to ``directory``. Return the metrics, without ``seconds``.

    ``targets`` is ``[permutation, subject, task]``, true targets first. The first fold of ``merged`` is the final fold.
    """
    by_site = design.cv.by_site
    add_stacking_scores(cohort, merged.folds)
    predictions = tables.create_predictions_table(cohort, filter_scored_folds(merged.folds))
    model = _create_saved_model(cohort, design, merged.folds[0], predictions, directory.config().get("data", {}))
    storage_message = save_model(model, directory.path / "model")
    methods = describe_methods(cohort, design)
    transfer = create_transfer_table(cohort, design, merged.folds)

    # Only the saved model, the methods and the sources of transfer include auxiliary tasks.
    results = select_scored_results(cohort, merged.folds)
    lesions = {lesion: select_scored_lesion(cohort, merged.folds, state) for lesion, state in lesions.items()}
    if not cohort.scored_mask.all():
        targets = targets[..., cohort.scored_mask]
        cohort = cohort.select_tasks(cohort.scored_mask)
        predictions = tables.create_predictions_table(cohort, filter_scored_folds(results))
    final = results[0]
    predictions = add_fold_intervals(cohort, filter_scored_folds(results), predictions)
    lesion_predictions = networks.create_lesion_predictions(cohort, results, lesions)
    groups = assign_subgroups(cohort, design.subgroups, predictions.index.unique())
    metrics, sites = assess_predictions(
        cohort, results, predictions, by_site, lesion_predictions, groups=groups, seed=design.seed
    )
    metrics, sites = add_coverage(metrics, sites, cohort, predictions, groups, design.coverage)
    # The gap is added after scoring, because it is computed from the true age.
    predictions = add_gap_column(cohort, results, predictions)
    metrics = add_gap_differences(metrics, cohort, predictions, groups)
    is_sparse = isinstance(design.model, PathModel)
    selects_edges = is_sparse and design.features.describe_edges().is_one_to_one
    has_inner_folds = not final.quality.isnan().all()
    edge_values = edges.collect_edge_values(results, is_sparse)
    learning_curve_table, learning_curves = score_learning_curves(cohort, results, by_site)
    tables_by_name = {
        "predictions.tsv": predictions,
        "subjects.tsv": tables.create_subjects_table(cohort),
        "folds.tsv": create_folds_table(cohort, [result.split for result in filter_scored_folds(results)]),
        "curves.tsv": tables.create_curves_table(results),
        "selection.tsv": tables.create_selection_table(cohort, design, results) if has_inner_folds else None,
        "gates.tsv": tables.create_gates_table(cohort, final),
        "transfer.tsv": transfer,
        "edges.tsv": edges.create_edges_table(cohort, edge_values),
        "top_edges.tsv": edges.create_top_edges_table(cohort, edge_values) if selects_edges else None,
        "input_edges.tsv": edges.create_input_edges_table(cohort, results),
        "networks.tsv": networks.create_networks_table(cohort, final.maps),
        "lesions.tsv": networks.create_lesions_table(metrics.assessment),
        "regions.tsv": edges.create_regions_table(cohort),
        "sites.tsv": sites,
        "subgroups.tsv": create_subgroups_table(metrics) if design.subgroups else None,
        "learning_curve.tsv": learning_curve_table,
        **create_covariate_tables(cohort),
        "demographics.tsv": create_demographics_table(cohort),
    }
    for name, table in tables_by_name.items():
        if table is not None:
            directory.write_table(name, table)
    warnings = tables.list_training_warnings(cohort, results, merged.warning_counts, merged.fit_count)
    warnings += [warning for state in lesions.values() for warning in state["warnings"]]
    warnings += list_coverage_warnings(metrics)
    warnings += list_combat_warnings(design, metrics)
    notes = list(cohort.notes)
    if model_note := design.model.get_sharing_warning():
        notes.append(model_note)
    if storage_message:
        messages = warnings if "unsaved" in final.fits[0] else notes
        messages.append(storage_message)
    metrics = replace(
        metrics,
        learning_curve=learning_curves,
        edges=edges.summarise_edge_maps(cohort, design, results, edge_values, metrics.assessment),
        methods=methods,
        populations=describe_study_populations(cohort, [result.split for result in results], model),
        fits=merged.fit_count,
        warnings=warnings,
        notes=notes,
        storage=storage_message or None,
        inner_score=tables.summarise_inner_scores(cohort, design, results) if has_inner_folds else None,
    )
    if design.permutations:
        permuted = [result for result in results if is_permuted(result.split)]
        splits = [result.split for result in permuted]
        scores = [result.decision_scores for result in permuted]
        metrics = metrics.add_permutations(compute_permutation_tests(cohort, targets, splits, scores, by_site))
    return add_verdicts(metrics)


def _create_saved_model(
    cohort: Cohort, design: Design, final: FoldResult, predictions: pd.DataFrame, data_config: dict[str, Any]
) -> SavedModel:
    # A locked test set must not influence the model, not even through its score.
    training_cohort = cohort if final.split.train.all() else cohort.take(final.split.train)
    finetuned_from = () if design.borrows else design.pretrained
    pretraining_scans = [scans for model in finetuned_from for scans in model.fingerprints or ()]
    return SavedModel(
        design.model,
        cohort.tasks,
        cohort.regions,
        cohort.edges.shape[1],
        final.fits,
        final.calibration,
        final.threshold,
        data_config,
        [TrainingScans.from_cohort(training_cohort), *pretraining_scans],
        cohort.weights,
        MeanConnectomes.from_cohort(training_cohort) if cohort.regions else None,
        populations=describe_model_populations(training_cohort, data_config.get("name"), design.pretrained),
        fallback=final.fallback,
        coverage=design.coverage,
        margins=compute_model_margins(cohort, final, predictions, design.coverage),
        feature_limits=compute_feature_limits(training_cohort),
        target_ranges=summarize_targets(training_cohort),
        metadata_ranges=summarize_metadata(training_cohort),
        secondary_inputs=tuple(
            InputSpecification.from_cohort(training_cohort.select_input(name)) for name in list(cohort.inputs)[1:]
        ),
        source_models=design.pretrained if design.borrows else (),
        skill=estimate_skill(predictions, [task.title for task in cohort.tasks]) if training_cohort is cohort else None,
    )
