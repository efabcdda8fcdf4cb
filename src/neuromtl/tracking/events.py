"""The events that a study sends to ``JobLog``. Progress and training metrics are passed as numbers."""

from collections.abc import Sequence
from dataclasses import dataclass

import pandas as pd

from neuromtl.study.run_folder import RunFolder
from neuromtl.tasks import Task


@dataclass(frozen=True)
class RunStarted:
    """A run's start, with the fewest unrelated training people in any fit, and in any fit with reported scores."""

    run: RunFolder
    min_group_count: float
    min_scored_group_count: float
    validation_fraction: float


@dataclass(frozen=True)
class ChunkFinished:
    """The event that a chunk of outer folds was saved, with its rows of ``predictions.tsv`` and their ``group``."""

    index: int
    tasks: Sequence[Task]
    predictions: pd.DataFrame
