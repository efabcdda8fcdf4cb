"""The weight that a study with ``pretrained=RUN`` gives to the outputs of that run's model."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from neuromtl.statistics.metrics import DECISION_COLUMN

#: A slope must lie this many standard errors above zero, or it is shrunk to zero.
MIN_Z_SCORE = 3.0


def estimate_skill(predictions: pd.DataFrame, tasks: Sequence[str]) -> Tensor:
    """Return ``[task, 2]``: the within-site slope of targets on out-of-fold ``predictions``, and the predictions' SD.

    The slope is shrunk by its uncertainty and clipped to [0, 1]. Both are 0 if the slope is not positive.
    It uses the correlation of the decision scores, since that of a weak model's pooled predictions is biased low.
    """
    skill = pd.DataFrame(0.0, list(tasks), ["slope", "std"])
    rows = predictions[np.isfinite(predictions["prediction"])]
    if DECISION_COLUMN not in rows:
        rows = rows.assign(**{DECISION_COLUMN: rows["prediction"]})
    columns = ["prediction", DECISION_COLUMN, "target"]
    if "class" in rows:
        rows = rows.assign(task=rows["task"].where(rows["class"].fillna("") == "", rows["task"] + ": " + rows["class"]))
    means = rows.groupby(["task", "repeat", "site"])[columns].transform("mean")
    centred = rows[columns].to_numpy() - means.to_numpy()
    for task, indices in rows.groupby("task").indices.items():
        prediction, score, target = centred[indices].T
        if score @ target > 0 and prediction.any():
            explained = (score @ target) ** 2 / (score @ score) / (target @ target)
            slope = np.sqrt(explained) * target.std() / prediction.std()
            subject_count = rows["subject"].iloc[indices].nunique()
            shrinkage = 1 - MIN_Z_SCORE**2 * (1 - explained) / explained / subject_count
            skill.loc[task] = np.clip(min(slope, 1.0) * shrinkage, 0, 1), prediction.std()
    return torch.tensor(skill.to_numpy())
