"""Applies a saved model to a cohort, and writes the evaluation directory."""

import json
import time
from collections.abc import Mapping
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import pandas as pd
from pydantic import Field, NonNegativeInt

from neuromtl.components import Settings
from neuromtl.configs import read_default
from neuromtl.data.cohort import Cohort
from neuromtl.data.participants.tables import parse_label
from neuromtl.data.tabular_features import check_feature_limits
from neuromtl.statistics.conformal import add_interval_columns
from neuromtl.statistics.findings import add_verdicts
from neuromtl.statistics.metrics import DECISION_COLUMN, count_people
from neuromtl.statistics.run_metrics import MethodsSummary, RunMetrics
from neuromtl.statistics.serialization import to_json
from neuromtl.statistics.subgroups import Subgroups, assign_subgroups, create_subgroups_table, hash_subgroups
from neuromtl.study.assessment.coverage import list_coverage_warnings
from neuromtl.study.assessment.external import assess_external
from neuromtl.study.outputs.covariates import create_covariate_tables
from neuromtl.study.outputs.demographics import create_demographics_table
from neuromtl.study.outputs.methods import describe_input
from neuromtl.study.outputs.model_card import write_model_card
from neuromtl.study.outputs.model_files import save_model
from neuromtl.study.outputs.populations import describe_evaluation_populations
from neuromtl.study.outputs.saved_model import SavedModel
from neuromtl.study.outputs.value_ranges import check_unit
from neuromtl.study.recalibration import ModelOutputs, recalibrate_model
from neuromtl.study.run_folder import RunFolder, compute_cohort_digest, get_default_directory
from neuromtl.tasks import Task, group_by_name


class EvaluationSettings(Settings):
    """The settings for scoring a saved model's predictions on a new cohort, as in ``evaluate.py``."""

    recalibrate: bool = read_default("evaluate", "recalibrate")
    permutations: Annotated[int, Field(ge=0, le=100_000)] = read_default("evaluate", "permutations")
    subgroups: Subgroups = read_default("evaluate", "subgroups")
    seed: NonNegativeInt = read_default("evaluate", "seed")


def evaluate_model(
    model: SavedModel,
    cohort: Cohort,
    out: str | PathLike[str] | None = None,
    *,
    by_position: bool = False,
    check_resemblance: bool = True,
    check_ranges: bool = True,
    declared_classes: bool = True,
    config: Mapping[str, Any] | None = None,
    load_seconds: float = 0.0,
    **keys: Any,
) -> RunFolder:
    """Predict ``cohort``, score its subjects with targets who are new to ``model``, and return directory ``out``.

    Args:
        by_position: match regions by spatial location instead of by name, which accepts another atlas.
        check_resemblance: exclude scans that do not resemble the training scans; raise if there are many.
        check_ranges: raise ``InputError`` for a covariate, feature or target far from the training values.
        declared_classes: whether the user named the cohort's classes, which may then differ from the model's.
        config: additional settings to record in ``config.yaml``.
        keys: ``recalibrate``, ``permutations``, ``subgroups`` and ``seed``, as for ``evaluate.py``.

    Example:
        ``load_model(evaluate_model(load_model("runs/age"), cohort, "runs/local", recalibrate=True).path)``
    """
    start_time = time.perf_counter()
    validation = EvaluationSettings.parse(keys)
    cohort = cohort.select_tasks(cohort.scored_mask)
    cohort, overlap_mask = model.prepare_cohort(cohort, by_position, check_resemblance, declared_classes)
    cohort = _add_class_columns(model, replace(cohort, tasks=_match_tasks(model, cohort)))
    if check_ranges:
        _check_ranges(model, cohort)
    is_new = np.ones(len(cohort), bool) if overlap_mask is None else ~overlap_mask
    if validation.recalibrate:
        outputs = recalibrate_model(model, cohort, is_new, validation.seed)
    else:
        outputs = ModelOutputs(model, model.predict_cohort(cohort), model.get_margins(cohort))
    predictions = _create_predictions_table(outputs, cohort, overlap_mask)
    warnings = _list_warnings(model, cohort, overlap_mask) + outputs.warnings
    thresholds = {
        task.title: float(threshold)
        for task, threshold in zip(model.tasks, model.thresholds, strict=True)
        if task.kind.has_single_threshold and not task.auxiliary
    }
    config = {**(config or {}), **validation.model_dump(mode="json"), "thresholds": thresholds}
    scored_cohort, scored_predictions = _select_scored(model, cohort, predictions[is_new[predictions.index]])
    groups = assign_subgroups(scored_cohort, validation.subgroups)
    digest = compute_cohort_digest(cohort, _encode_outputs(model, predictions, warnings), *hash_subgroups(groups))
    directory = RunFolder(Path(out or get_default_directory(config, digest, "evaluation")))
    with directory.claim(config, digest):
        if not directory.complete:
            directory.write_table("predictions.tsv", predictions)
            directory.write_table("subjects.tsv", cohort.inclusion_table)
            metrics = RunMetrics(tasks={}, targets={})
            if len(scored_cohort):
                metrics, sites = assess_external(
                    scored_cohort, scored_predictions, groups, validation.permutations, validation.seed, model.coverage
                )
                for name, table in create_covariate_tables(scored_cohort).items():
                    directory.write_table(name, table)
                directory.write_table("sites.tsv", sites)
                directory.write_table("demographics.tsv", create_demographics_table(scored_cohort))
            if metrics.subgroups:
                directory.write_table("subgroups.tsv", create_subgroups_table(metrics))
            if validation.recalibrate:
                save_model(outputs.model, directory.path / "model")
                metrics = replace(metrics, recalibration=outputs.recalibration)
            warnings += list_coverage_warnings(metrics)
            populations = describe_evaluation_populations(scored_cohort, config.get("data", {}).get("name"), model)
            metrics = replace(metrics, populations=populations)
            methods = MethodsSummary(
                list(map(describe_input, cohort.inputs.values())), people=count_people(cohort.subjects)
            )
            seconds = {"load": load_seconds, "total": load_seconds + time.perf_counter() - start_time}
            metrics = replace(metrics, methods=methods, warnings=warnings, notes=list(cohort.notes), seconds=seconds)
            directory.finish(to_json(add_verdicts(metrics)))
        write_model_card(directory)
    return directory


def _create_predictions_table(outputs: ModelOutputs, cohort: Cohort, overlap_mask: np.ndarray | None) -> pd.DataFrame:
    model = outputs.model
    targets = dict(zip(cohort.tasks, cohort.targets.T, strict=True))
    output_masks = dict(zip(model.scored_tasks, _compute_output_mask(model, cohort).T, strict=True))
    has_labels = any(task.label for task in model.scored_tasks)
    table = pd.concat(
        cohort.subjects[["subject", "site"]].assign(
            task=task.name,
            **({"class": task.label} if has_labels else {}),
            target=targets.get(task, np.nan),
            prediction=outputs.predictions[:, index],
            threshold=float(model.thresholds[index]) if task.kind.is_classification else np.nan,
            in_training_set=overlap_mask,
            **({} if outputs.decision_scores is None else {DECISION_COLUMN: outputs.decision_scores[:, index]}),
            margin=outputs.margins[:, index],
        )[output_masks[task]]
        for index, task in enumerate(model.tasks)
        if not task.auxiliary
    )
    if has_labels:
        table = table.rename_axis("row").sort_values(["task", "row"], kind="stable")
    return add_interval_columns(table.drop(columns="margin"), model.scored_tasks, table["margin"].to_numpy())


def _list_warnings(model: SavedModel, cohort: Cohort, overlap_mask: np.ndarray | None) -> list[str]:
    """Return the evaluation's warnings. Their text is hashed into the run's identity, so it must not be reworded."""
    warnings = model.list_warnings(cohort)
    if overlap_mask is None:
        warnings.append("The model has no record of its training scans, so overlap with them was not checked.")
    elif overlap_mask.any():
        warnings.append(
            f"{overlap_mask.sum():,} of {len(cohort):,} subjects were in the model's training set, or are related to "
            "one who was. They are predicted but not scored: the training run's cross-validation gives their "
            "honest scores."
        )
    if cohort.primary_input.basis == "partial" and any(scans.basis == "plain" for scans in model.fingerprints or ()):
        warnings.append(
            "The model has format 1, and may not recognise its training subjects through another pipeline. Train "
            "it again if the two cohorts could share people."
        )
    if unknown := [task.title for task in cohort.tasks if task not in model.scored_tasks]:
        model_tasks = ", ".join(f"{task.title} ({task.kind})" for task in model.scored_tasks)
        warnings.append(f"The model cannot score {', '.join(unknown)}: its tasks are {model_tasks}.")
    return warnings


def _check_ranges(model: SavedModel, cohort: Cohort) -> None:
    check_feature_limits(cohort, model.feature_limits)
    model.check_metadata(cohort, model.get_used_metadata(cohort))
    for task, target in zip(cohort.tasks, cohort.targets.T, strict=True):
        if task in model.scored_tasks:
            training_range = model.target_ranges.get(task.title)
            name = f"The target of task {task.title}"
            check_unit(name, target, training_range, "set check_ranges=false", fits_intercept=False)


def _encode_outputs(model: SavedModel, predictions: pd.DataFrame, warnings: list[str]) -> np.ndarray:
    """Return the tasks, ``predictions`` and ``warnings`` as bytes to hash, in float32 to hide rounding differences."""
    table = predictions.astype(dict.fromkeys(predictions.select_dtypes(float).columns, np.float32))
    text = json.dumps([[task.describe() for task in model.scored_tasks], table.to_csv(), warnings])
    return np.frombuffer(text.encode(), np.uint8)


def _select_scored(model: SavedModel, cohort: Cohort, predictions: pd.DataFrame) -> tuple[Cohort, pd.DataFrame]:
    """Return the cohort of the subjects that have a target, and their ``predictions`` sorted by subject and task."""
    predictions = predictions.dropna(subset="target")
    keys = list(zip(predictions["task"], predictions.get("class", [""] * len(predictions)), strict=True))
    distinct_keys = set(keys)
    tasks = tuple(task for task in model.scored_tasks if (task.name, task.label) in distinct_keys)
    column_by_key = {(task.name, task.label): index for index, task in enumerate(tasks)}
    column = np.array([column_by_key[key] for key in keys], int)
    rows, row = np.unique(predictions.index, return_inverse=True)
    targets = np.full((len(rows), len(tasks)), np.nan)
    targets[row, column] = predictions["target"]
    # The assessment reads no scans, so one edge is retained to give the number of subjects.
    subset = cohort.keep_edges_only().replace_input(edges=cohort.edges[:, :1]).take(rows)
    subset = replace(subset, tasks=tasks, targets=targets, eligible=None)
    return subset, predictions.set_axis(row).iloc[np.lexsort([column, row])]


def _match_tasks(model: SavedModel, cohort: Cohort) -> tuple[Task, ...]:
    """Return the cohort's tasks, each replaced by the model's task of the same name, ignoring case.

    Their kinds must be equal too, unless the cohort has no targets for the task.
    """

    def get_key(task: Task) -> tuple[str, str | None]:
        return task.name.casefold(), parse_label(task.label) or task.label

    model_tasks = {get_key(task): task for task in model.scored_tasks}
    matches = (model_tasks.get(get_key(task), task) for task in cohort.tasks)
    return tuple(
        match if match.kind == task.kind or np.isnan(target).all() else task
        for task, match, target in zip(cohort.tasks, matches, cohort.targets.T, strict=True)
    )


def _add_class_columns(model: SavedModel, cohort: Cohort) -> Cohort:
    """Return ``cohort`` with a one-hot target column per class of a multiclass ``model``; NaN for unknown classes."""
    for task, model_columns in group_by_name(model.scored_tasks):
        columns = [index for index, other in enumerate(cohort.tasks) if other.name.casefold() == task.name.casefold()]
        if not (task.kind.is_multiclass and columns):
            continue
        target_by_task = dict(zip(cohort.tasks, cohort.targets.T, strict=True))
        classes = [model.scored_tasks[index] for index in model_columns]
        targets = np.stack([target_by_task.get(class_task, np.zeros(len(cohort))) for class_task in classes], 1)
        targets[targets.sum(1) != 1] = np.nan
        # The column of a class that the model lacks is retained, so that a warning can name it.
        retained = [
            index
            for index, other in enumerate(cohort.tasks)
            if index not in columns or (other.label and other not in classes)
        ]
        cohort = replace(
            cohort,
            tasks=(*(cohort.tasks[index] for index in retained), *classes),
            targets=np.hstack([cohort.targets[:, retained], targets]),
            eligible=None if cohort.eligible is None else cohort.eligible[:, retained + columns[:1] * len(classes)],
        )
    return cohort


def _compute_output_mask(model: SavedModel, cohort: Cohort) -> np.ndarray:
    """Return the ``[subject, task]`` mask of predictions to report: a subject's eligible tasks, or all if none."""
    eligible = {} if cohort.eligible is None else dict(zip(cohort.tasks, cohort.eligible.T, strict=True))
    mask = np.stack([eligible.get(task, np.ones(len(cohort), bool)) for task in model.scored_tasks], 1)
    return mask | ~mask.any(1, keepdims=True)
