"""``transfer.tsv``: how much each source contributes to each task's score."""

import pandas as pd
import torch

from neuromtl.data.cohort import Cohort
from neuromtl.models.linear.centralized_ridge import CentralizedRidge
from neuromtl.study.design import Design
from neuromtl.study.fitting.results import FoldResult, filter_scored_folds


def create_transfer_table(cohort: Cohort, design: Design, results: list[FoldResult]) -> pd.DataFrame | None:
    """Return a row per scored task and source that it may use, or None if the model has no transfer.

    ``results`` starts with the final fold. A contribution is a signed SD, in SDs of the task's target.
    """
    model = design.model
    final = results[0].transfer
    if not isinstance(model, CentralizedRidge) or final is None:
        return None
    folds = torch.stack([result.transfer for result in filter_scored_folds(results) if result.transfer is not None])
    mask = model.get_source_mask(cohort.tasks) & torch.tensor(cohort.scored_mask)[:, None]
    task_indices, source_indices = mask.nonzero().T.tolist()
    source_names = model.list_source_names(cohort.tasks)
    return pd.DataFrame(
        {
            "task": [cohort.tasks[index].title for index in task_indices],
            "source": [source_names[index] for index in source_indices],
            "contribution": folds.mean(0)[mask].numpy(),
            "frequency": folds.ne(0).double().mean(0)[mask].numpy(),
            "final_contribution": final[mask].numpy(),
        }
    )
