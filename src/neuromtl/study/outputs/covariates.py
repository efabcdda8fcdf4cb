"""``covariates.tsv``: the demographics of ``data.covariates``. It holds only aggregates over subjects."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from neuromtl.data.cohort import Cohort
from neuromtl.data.covariates import MIN_LEVEL_SIZE, is_categorical, list_covariates, list_levels
from neuromtl.tasks import group_by_name

COLUMNS = ["task", "class", "covariate", "level", "subjects", "known", "count", "mean", "sd"]


def create_covariate_tables(cohort: Cohort) -> dict[str, pd.DataFrame]:
    """Return ``{"covariates.tsv": table}``, or nothing without ``data.covariates``. An empty ``class`` means all."""
    covariates = list_covariates(cohort)
    rows = []
    for task, columns in group_by_name(cohort.tasks) if covariates else ():
        labels = [cohort.tasks[column].label for column in columns]
        task_mask = ~np.isnan(cohort.targets[:, columns[0]])
        masks = task.kind.get_class_masks(cohort.targets[:, columns], labels) | {"": task_mask}
        for name, values in covariates.items():
            levels = list_levels(values[task_mask]) if is_categorical(values) else []
            for label, mask in masks.items():
                keys = {"task": task.name, "class": label, "covariate": name, "subjects": mask.sum()}
                rows += [keys | row for row in _summarise_values(values[mask].dropna(), levels)]
    return {"covariates.tsv": pd.DataFrame(rows, columns=COLUMNS).astype({"count": "Int64"})} if rows else {}


def _summarise_values(values: pd.Series, levels: list[str]) -> Iterator[dict[str, Any]]:
    is_disclosive = len(values) < MIN_LEVEL_SIZE
    for level in levels:
        yield {"level": level, "known": len(values), "count": None if is_disclosive else (values == level).sum()}
    if not is_categorical(values):
        yield {"known": len(values)} | ({} if is_disclosive else {"mean": values.mean(), "sd": values.std()})
