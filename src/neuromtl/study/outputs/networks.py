"""The tables of results by brain network: ``networks.tsv`` and ``lesions.tsv``."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import pandas as pd
from torch import Tensor

from neuromtl.data.cohort import Cohort
from neuromtl.fits import State
from neuromtl.statistics.networks import find_network_pairs
from neuromtl.statistics.results import TaskAssessment
from neuromtl.study.fitting.lesions import Lesion
from neuromtl.study.fitting.results import FoldResult, filter_scored_folds
from neuromtl.study.outputs.tables import create_predictions_table

#: The columns that permutations add to ``networks.tsv``, and the maps that they come from.
TEST_COLUMNS = {"target_r": "r_networks", "p_corrected": "p_networks"}


def create_networks_table(cohort: Cohort, maps: dict[str, Tensor]) -> pd.DataFrame | None:
    """Return the mean and RMS Haufe pattern, and any p-value, by task and brain network pair; None without networks."""
    pairs = find_network_pairs(cohort.regions)
    if pairs is None:
        return None
    counts = np.bincount(pairs.pair_indices)
    return pd.concat(
        pd.DataFrame(
            {
                "task": task.title,
                "network_1": pairs.first,
                "network_2": pairs.second,
                "edges": counts,
                "mean_pattern": np.bincount(pairs.pair_indices, pattern) / counts,
                "rms_pattern": np.sqrt(np.bincount(pairs.pair_indices, pattern**2) / counts),
                **{column: maps[name][index].numpy() for column, name in TEST_COLUMNS.items() if name in maps},
            }
        )
        for index, (task, pattern) in enumerate(zip(cohort.tasks, maps["pattern"].float().numpy(), strict=True))
    )


def create_lesion_predictions(
    cohort: Cohort, results: list[FoldResult], lesions: Mapping[Lesion, State]
) -> dict[Lesion, pd.DataFrame]:
    """Return the table of predictions of each of ``lesions`` that could be trained."""
    tables = {}
    for lesion, state in lesions.items():
        if "predictions" in state:
            outputs = zip(filter_scored_folds(results), state["predictions"], state["decision_scores"], strict=True)
            folds = [replace(fold, predictions=values, decision_scores=scores) for fold, values, scores in outputs]
            tables[lesion] = create_predictions_table(cohort, folds)
    return tables


def create_lesions_table(assessments: Mapping[str, TaskAssessment]) -> pd.DataFrame | None:
    rows = []
    for task, assessment in assessments.items():
        for lesion in assessment.lesions:
            row = {"task": task, "network": lesion.network, "lesion": lesion.lesion, "regions": lesion.regions}
            scores = lesion.score.flatten("score") | lesion.change.flatten("change")
            rows.append({**row, "metric": assessment.metric, **scores})
    return pd.DataFrame(rows) if rows else None
