"""Thresholds on head motion and on the length of a scan."""

import numpy as np
import pandas as pd
from pydantic import PositiveFloat, PositiveInt

from neuromtl.components import Settings
from neuromtl.errors import InputError

#: Each key, the metadata column that it limits, and the remedy if that column is empty.
THRESHOLDS = (
    ("min_volumes", "volumes", "Matrices have no volume count, so remove that key"),
    ("min_minutes", "minutes", "For series, set data.repetition_time in seconds"),
    ("max_motion", "motion", "Set data.motion to the column of mean framewise displacement"),
)


class Quality(Settings):
    """Quality thresholds. A subject is excluded if its value is beyond a threshold, or is missing.

    Attributes:
        max_motion: mean framewise displacement, in millimetres.
        min_minutes, min_volumes: the length of the combined runs after censoring.
        repetition_time: seconds per volume, for scans whose files do not specify it.
    """

    max_motion: PositiveFloat | None = None
    min_minutes: PositiveFloat | None = None
    min_volumes: PositiveInt | None = None
    repetition_time: PositiveFloat | None = None

    def get_exclusion_reasons(self, subjects: pd.DataFrame) -> np.ndarray:
        """Return each row's exclusion reason or ``''``. Raise InputError if a threshold's column is entirely NaN."""
        reasons = np.full(len(subjects), "", object)
        for key, column, remedy in THRESHOLDS:
            threshold = getattr(self, key)
            if threshold is None:
                continue
            values = subjects[column].to_numpy(float)
            if np.isnan(values).all():
                if column == "motion" and not hasattr(self, "motion"):
                    remedy = "Remove that key"
                cohorts = ", ".join(subjects["cohort"].unique())
                raise InputError(f"data.{key} needs the subjects' {column}, and none is known in {cohorts}. {remedy}.")
            if key.startswith("max"):
                reasons[values > threshold] = f"{column} above data.{key}"
            else:
                reasons[values < threshold] = f"{column} below data.{key}"
            reasons[np.isnan(values)] = f"{column} unknown, which data.{key} needs"
        return reasons
