"""Assesses a saved model's predictions for a new cohort, with the statistics of a study."""

import numpy as np
import pandas as pd
import torch

from neuromtl.data.cohort import Cohort
from neuromtl.fits import Split
from neuromtl.statistics.calibration import compute_log_odds
from neuromtl.statistics.metrics import DECISION_COLUMN
from neuromtl.statistics.permutations import compute_permutation_tests, create_permuted_targets
from neuromtl.statistics.run_metrics import RunMetrics
from neuromtl.study.assessment.coverage import add_coverage
from neuromtl.study.assessment.predictions import EvaluationFold, assess_predictions


def assess_external(
    cohort: Cohort, predictions: pd.DataFrame, groups: pd.DataFrame, permutation_count: int, seed: int, coverage: float
) -> tuple[RunMetrics, pd.DataFrame]:
    """Return the metrics and the per-site table of a saved model's ``predictions`` for the new subjects ``cohort``.

    ``predictions`` has a row per observed target, sorted by subject and then task. ``groups`` has a row per subject
    and a column per subgroup variable (e.g. sex). A permutation test is added unless ``permutation_count`` is 0.
    ``coverage`` is the nominal level of the predictions' intervals.
    """
    split = Split(train=np.zeros(len(cohort), bool), test=np.ones(len(cohort), bool))
    predicted = predictions["prediction"].to_numpy(float, copy=True)
    is_probability = np.array([task.kind.is_classification for task in cohort.tasks])[
        np.nonzero(~np.isnan(cohort.targets))[1]
    ]
    outputs = np.where(is_probability, compute_log_odds(predicted), predicted)
    if DECISION_COLUMN in predictions:
        outputs = predicted = predictions[DECISION_COLUMN].to_numpy(float, copy=True)
    fold = EvaluationFold(split, torch.from_numpy(outputs))
    predictions = predictions.assign(repeat=0)
    metrics, sites = assess_predictions(cohort, [fold], predictions, groups=groups, seed=seed)
    metrics, sites = add_coverage(metrics, sites, cohort, predictions, groups, coverage)
    if permutation_count:
        scores = torch.from_numpy(predicted).expand(permutation_count + 1, -1)
        targets = create_permuted_targets(cohort, [split], permutation_count, seed)
        metrics = metrics.add_permutations(compute_permutation_tests(cohort, targets, [split], [scores], by_site=False))
    return metrics, sites
