"""``folds.tsv``: a run's folds, for another tool to use."""

import numpy as np
import pandas as pd

from neuromtl.data.cohort import Cohort
from neuromtl.fits import Split


def create_folds_table(cohort: Cohort, folds: list[Split]) -> pd.DataFrame:
    """Return a row per repeat and subject: its test ``fold``, and per fold F a column ``train_F``, 1 if it trains."""
    parts = []
    for repeat in sorted({fold.repeat for fold in folds}):
        repeat_folds = [fold for fold in folds if fold.repeat == repeat]
        names = np.full(len(cohort), "", object)
        for fold in repeat_folds:
            names[fold.test] = fold.name
        columns = {"subject": cohort.subjects["subject"].to_numpy(), "repeat": repeat, "fold": names}
        parts.append(
            pd.DataFrame(columns | {f"train_{fold.name}": fold.train.astype(np.int8) for fold in repeat_folds})
        )
    table = pd.concat(parts, ignore_index=True)
    # Where repeats name their folds differently, nobody trains in a fold that a repeat lacks.
    return table.fillna(0).astype(dict.fromkeys(table.columns[3:], np.int8))
