"""The synthetic regression problems of Zhu, Li and Fan, Data 1 to 4: tabular features, not connectomes."""

from typing import ClassVar

import numpy as np
import pandas as pd
from pydantic import Field

from neuromtl.configs import read_default
from neuromtl.data.assembly.cohort_reader import create_inclusion_table
from neuromtl.data.cohort import SCANS, Cohort, Input, Locations, Source
from neuromtl.tasks import Task

# Tasks, subjects in each task, and features.
SIZES = {1: (30, 1000, 400), 2: (50, 1000, 2000), 3: (2, 1000, 400), 4: (2, 1000, 2000)}
WEIGHT_RANGE = 5.0
COMMON_ZERO_FRACTION = 0.2
TASK_ZERO_FRACTION = 0.6


class Synthetic(Source):
    """Simulated cohort with ``y = X w_t + noise`` for each continuous task t. The tasks have disjoint subjects.

    X is standard normal and the weights are uniform on [-5, 5]. A fifth of the features have no weight in
    any task, and each task zeroes 60% of the others. ``relatedness`` is the expected correlation between two
    tasks' weights; it is 0 in the paper's text. ``dataset`` (1 to 4) selects the paper's default sizes.
    """

    name: ClassVar[str] = "synthetic"
    reads_files: ClassVar[bool] = False

    dataset: int = Field(read_default("data/synthetic", "dataset"), ge=1, le=len(SIZES))
    tasks: int | None = Field(None, ge=1)
    subjects: int | None = Field(None, ge=2)
    features: int | None = Field(None, ge=2)
    relatedness: float = Field(read_default("data/synthetic", "relatedness"), ge=0, le=1)
    noise_variance: float = Field(read_default("data/synthetic", "noise_variance"), ge=0, allow_inf_nan=False)
    seed: int = Field(read_default("data/synthetic", "seed"), ge=0)

    def get_sizes(self) -> tuple[int, int, int]:
        """Return the numbers of tasks, subjects per task, and features."""
        task_count, subject_count, feature_count = SIZES[self.dataset]
        return self.tasks or task_count, self.subjects or subject_count, self.features or feature_count

    def weights(self) -> np.ndarray:
        """Return the true weights, ``[task, feature]``."""
        task_count, _, feature_count = self.get_sizes()
        rng = np.random.default_rng([self.seed, 0])
        active = rng.permutation(feature_count)[round(COMMON_ZERO_FRACTION * feature_count) :]
        samples = rng.uniform(-WEIGHT_RANGE, WEIGHT_RANGE, (task_count + 1, len(active)))
        samples[rng.random(samples.shape).argsort(axis=1) < round(TASK_ZERO_FRACTION * len(active))] = 0
        # Copying entries, zeros included, keeps the weights' distribution where averaging would not. Two
        # tasks both copy an entry with probability ``relatedness``.
        copy_mask = rng.random((task_count, len(active))) < np.sqrt(self.relatedness)
        weights = np.zeros((task_count, feature_count))
        weights[:, active] = np.where(copy_mask, samples[0], samples[1:])
        return weights

    def load(self, locations: Locations | None = None, predicting: bool = False) -> Cohort:
        task_count, subject_count, feature_count = self.get_sizes()
        rng = np.random.default_rng([self.seed, 1])
        x = rng.standard_normal((task_count * subject_count, feature_count), np.float32)
        targets = np.full((len(x), task_count), np.nan)
        for task, weights in enumerate(self.weights()):
            rows = slice(task * subject_count, (task + 1) * subject_count)
            targets[rows, task] = x[rows] @ weights + rng.normal(0, np.sqrt(self.noise_variance), subject_count)

        names = [f"task{task + 1}" for task in range(task_count)]
        ids = [f"syn{self.seed}-{row + 1:05d}" for row in range(len(x))]
        missing = dict.fromkeys(("age", "sex", "motion", "volumes", "minutes"), np.nan)
        subjects = pd.DataFrame({"subject": ids, "cohort": self.name, "site": self.name, "group": ids, **missing})
        subjects["dead_regions"] = 0.0
        size = f"{task_count:,} tasks of {subject_count:,} subjects each, with {feature_count:,} features"
        return Cohort(
            subjects=subjects,
            columns=pd.DataFrame({"subject": ids, "task": np.repeat(names, subject_count)}),
            inputs={SCANS: Input(x)},
            origin=self.describe(),
            tasks=tuple(Task(name, "continuous", "y") for name in names),
            targets=targets,
            inclusion_table=create_inclusion_table(subjects),
            notes=(f"{self.name}: {size}.",),
        )
