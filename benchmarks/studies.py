"""Cross-validation as ``run_study`` does it, without its files, baselines and final model."""

from dataclasses import dataclass

import numpy as np

from neuromtl import Cohort, Design
from neuromtl.models.engine import Engine
from neuromtl.statistics.metrics import SINGLE_TASK_COLUMN, remove_other_targets
from neuromtl.statistics.permutations import compute_permutation_tests, create_permuted_targets, is_permuted
from neuromtl.statistics.prediction_tables import create_scorer_from_table
from neuromtl.statistics.results import PermutationTest
from neuromtl.statistics.scoring import TaskScorer
from neuromtl.study.fitting.chunks import read_inputs, run_within_memory
from neuromtl.study.outputs.tables import create_predictions_table
from neuromtl.study.preparation import prepare_study


@dataclass(frozen=True)
class Outcome:
    """The results of a study without multiclass tasks, by task name.

    Attributes:
        scorers: a scorer of the predictions, and one of the single-task predictions if the model uses transfer.
        rows: the cohort index of each subject in those scorers.
        permutation_tests: empty unless ``design.permutations`` is set.
    """

    scorers: dict[str, tuple[TaskScorer, TaskScorer | None]]
    rows: dict[str, np.ndarray]
    permutation_tests: dict[str, PermutationTest]


def cross_validate(cohort: Cohort, design: Design) -> Outcome:
    cohort, design, folds = prepare_study(cohort, design)
    folds = [fold for fold in folds if fold.role == "score"]
    engine = Engine.create(design.trainer)
    targets = create_permuted_targets(cohort, folds, design.permutations, design.seed)
    inputs = read_inputs(cohort, design, engine)
    results = run_within_memory(cohort, inputs, targets, design, folds, engine, skip_views=True).folds
    table = create_predictions_table(cohort, results)
    table["group"] = cohort.subjects["group"].to_numpy()[table.index]
    scorers = {}
    rows = {}
    for task in cohort.tasks:
        shared = table[table["task"] == task.name]
        alone = None
        if SINGLE_TASK_COLUMN in shared:
            alone = create_scorer_from_table(task, remove_other_targets(shared), design.cv.by_site)
        scorers[task.name] = create_scorer_from_table(task, shared, design.cv.by_site), alone
        rows[task.name] = shared["subject"].drop_duplicates().sort_values().index.to_numpy()
    tests = {}
    if design.permutations:
        permuted = [result for result in results if is_permuted(result.split)]
        splits = [result.split for result in permuted]
        scores = [result.decision_scores for result in permuted]
        tests = compute_permutation_tests(cohort, targets, splits, scores, design.cv.by_site)
    return Outcome(scorers, rows, tests)
