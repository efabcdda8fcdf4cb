"""Converts the folds' results to the tables of a run directory."""

from typing import Any

import numpy as np
import pandas as pd

from neuromtl.data.cohort import Cohort
from neuromtl.statistics.metrics import (
    DECISION_WITHOUT_BORROWING_COLUMN,
    SINGLE_TASK_COLUMN,
    SINGLE_TASK_DECISION_COLUMN,
    WITHOUT_BORROWING_COLUMN,
)
from neuromtl.statistics.results import nan_to_none
from neuromtl.statistics.run_metrics import FoldInnerScore, InnerScore
from neuromtl.study.design import Design
from neuromtl.study.fitting.results import FoldResult, filter_scored_folds
from neuromtl.study.fitting.selection import uses_leave_out_scores, uses_one_inner_fold
from neuromtl.study.folds import find_unrelated_subjects


def create_predictions_table(cohort: Cohort, results: list[FoldResult]) -> pd.DataFrame:
    """Return a row of target and prediction per repeat, test subject and task, indexed by the row in ``cohort``."""
    folds = [result.split for result in results]
    test_masks = np.stack([fold.test for fold in folds])
    fold_index, subject, task = np.nonzero(~np.isnan(cohort.targets) & test_masks[..., None])
    table = (
        cohort.subjects[["subject", "site"]]
        .iloc[subject]
        .assign(
            task=np.array([task.name for task in cohort.tasks])[task],
            repeat=np.array([fold.repeat for fold in folds])[fold_index],
            fold=np.array([fold.name for fold in folds])[fold_index],
            target=cohort.targets[subject, task],
            prediction=np.concatenate([result.predictions.numpy() for result in results]),
            threshold=np.stack([result.threshold.numpy() for result in results])[fold_index, task],
            decision_score=np.concatenate([result.decision_scores[0].numpy() for result in results]),
        )
    )
    labels = [task.label for task in cohort.tasks]
    if any(labels):
        table.insert(3, "class", np.array(labels)[task])
    without_borrowing = [result.alone.numpy() for result in results if result.alone is not None]
    if without_borrowing:
        table[WITHOUT_BORROWING_COLUMN], table[DECISION_WITHOUT_BORROWING_COLUMN] = np.concatenate(without_borrowing, 1)
    single_task = [result.single_task.numpy() for result in results if result.single_task is not None]
    if single_task:
        table[SINGLE_TASK_COLUMN], table[SINGLE_TASK_DECISION_COLUMN] = np.concatenate(single_task, 1)
    return table.rename_axis("row").sort_values(["repeat", "task", "row"])


def create_subjects_table(cohort: Cohort) -> pd.DataFrame:
    """Return every participant, whether it was ``used``, and the number of its ``group``, such as a family."""
    numbers = dict(zip(cohort.subjects["subject"], cohort.subjects["group"].factorize()[0] + 1, strict=True))
    table = cohort.inclusion_table
    return table.assign(group=table["subject"].map(numbers).where(table["used"]).astype("Int64"))


def create_curves_table(results: list[FoldResult]) -> pd.DataFrame:
    rows = [
        (result.split.repeat, result.split.name, name, step, value)
        for result in filter_scored_folds(results)
        for name, values in result.curves.items()
        for step, value in enumerate(values.tolist(), 1)
    ]
    return pd.DataFrame(rows, columns=["repeat", "fold", "curve", "step", "value"]).dropna()


def create_selection_table(cohort: Cohort, design: Design, results: list[FoldResult]) -> pd.DataFrame:
    """Return every candidate's inner score in every fold, and whether it was selected."""
    variants = [variant.model_dump() for variant in design.features.get_variants()]
    varied = [key for key in variants[0] if any(variant[key] != variants[0][key] for variant in variants)]
    candidates: list[dict[str, Any]] = [
        {**{f"features.{key}": variant[key] for key in varied}, **point}
        for variant in variants
        for point in design.model.grid()
    ]
    return pd.DataFrame(
        {
            "repeat": result.split.repeat,
            "fold": result.split.name if result.split.role == "score" else "final",
            "task": task.title,
            **candidate,
            "inner_score": float(result.quality[candidate_index, index]),
            **({} if result.nonzero is None else {"nonzero": float(result.nonzero[candidate_index, index])}),
            "chosen": candidate_index == int(result.candidate[index]),
        }
        for result in results
        if result.split.role in ("score", "final")
        for index, task in enumerate(cohort.tasks)
        for candidate_index, candidate in enumerate(candidates)
    )


def list_training_warnings(
    cohort: Cohort, results: list[FoldResult], counts: dict[str, int], fit_count: int
) -> list[str]:
    """Return warnings on failed fits and relatives in different folds. ``counts`` maps a warning to its fit count."""
    warnings = [f"{count:,} of {fit_count:,} fits {warning}." for warning, count in counts.items()]
    if diverged_count := sum(not result.predictions.isfinite().all() for result in filter_scored_folds(results)):
        warnings.append(
            f"{diverged_count} folds diverged. Their predictions are empty and their repeats are not scored."
        )
    if any(
        (~find_unrelated_subjects(cohort, result.split.test) & ~result.split.test).any()
        for result in filter_scored_folds(results)
    ):
        warnings.append(
            "Some relatives or duplicate scans lie in different folds. Each was left out of the other's training."
        )
    return warnings


def create_gates_table(cohort: Cohort, final: FoldResult) -> pd.DataFrame | None:
    if final.gates is None:
        return None
    return pd.DataFrame(
        {"task": task.title, "expert": expert, "share": weight}
        for task, weights in zip(cohort.tasks, final.gates.tolist(), strict=True)
        for expert, weight in enumerate(weights, 1)
    )


def summarise_inner_scores(cohort: Cohort, design: Design, results: list[FoldResult]) -> InnerScore:
    """Return the selected candidates' inner score, averaged over tasks, in each outer fold and overall.

    No test subject of a fold contributes to that fold's score.
    """
    scores = [float(result.quality.gather(0, result.candidate[None]).mean()) for result in filter_scored_folds(results)]
    folds = [
        FoldInnerScore(result.split.repeat, result.split.name, nan_to_none(score))
        for result, score in zip(filter_scored_folds(results), scores, strict=True)
    ]
    has_one_fold = all(uses_one_inner_fold(cohort, design, result.split) for result in filter_scored_folds(results))
    mean = nan_to_none(float(np.mean(scores)))
    return InnerScore(mean=mean, folds=folds, leaves_out=uses_leave_out_scores(design), has_one_fold=has_one_fold)
