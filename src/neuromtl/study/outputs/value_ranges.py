"""The distribution of a model's training targets and metadata, and checks of new values against it."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np

from neuromtl.data.cohort import Cohort
from neuromtl.data.covariates import PREFIX, is_categorical
from neuromtl.errors import InputError

#: The ratio of root mean squares that indicates another unit. Months against years give 12.
UNIT_RATIO = 5.0
#: The same for values within a non-negative training range, which may be its lower end.
UNIT_RATIO_WITHIN_RANGE = 8.0
#: Another unit also scales the SD, which a shift of level does not.
STD_RATIO = 2.0
#: Fewer values within the training range can all be near zero by chance.
MIN_VALUE_COUNT = 10
#: The accepted distance beyond the training range, in multiples of its length. Motion has a long upper tail.
RANGE_MARGINS = {"age": 1.0, "motion": 5.0}
COVARIATE_MARGIN = 2.0
#: An age below this fraction of the training minimum is refused, as years are by a model trained on months.
MIN_AGE_FRACTION = 1 / 3


@dataclass(frozen=True)
class ValueRange:
    """Summary statistics of one column. The bounds are rounded outward, so that they disclose no subject's value."""

    mean: float
    std: float
    minimum: float
    maximum: float

    @classmethod
    def from_values(cls, values: np.ndarray) -> Self | None:
        """Return the summary of the finite ``values``, or None if there are none."""
        values = values[np.isfinite(values)]
        if not len(values):
            return None
        return cls(float(values.mean()), float(values.std()), -_round_up(-values.min()), _round_up(values.max()))

    @property
    def root_mean_square(self) -> float:
        return math.hypot(self.mean, self.std)


def summarize_targets(cohort: Cohort) -> dict[str, ValueRange]:
    """Return the mean, SD and bounds of each continuous task's target, by task title."""
    columns = zip(cohort.tasks, cohort.targets.T, strict=True)
    return summarize_columns({task.title: target for task, target in columns if not task.kind.is_classification})


def summarize_metadata(cohort: Cohort) -> dict[str, ValueRange]:
    """Return the ranges of age, motion and the numeric ``data.covariates``, where the cohort has them."""
    # The mean and SD of a covariate that few subjects have would disclose their values.
    keys = [
        key
        for key in cohort.metadata_columns
        if key.startswith(PREFIX) and cohort.subjects[key].count() >= MIN_VALUE_COUNT
    ]
    names = [*RANGE_MARGINS, *(key for key in keys if not is_categorical(cohort.subjects[key]))]
    columns = cohort.subjects.reindex(columns=names)
    return summarize_columns({name: columns[name].to_numpy(float) for name in names})


def summarize_columns(columns: dict[str, np.ndarray]) -> dict[str, ValueRange]:
    ranges = {name: ValueRange.from_values(values) for name, values in columns.items()}
    return {name: value_range for name, value_range in ranges.items() if value_range}


def check_unit(name: str, values: np.ndarray, trained: ValueRange | None, remedy: str, *, fits_intercept: bool) -> None:
    """Raise ``InputError`` if the size of ``values`` suggests another unit (months for years) than ``trained`` had.

    The message names the column ``name`` and offers ``remedy``. With ``fits_intercept``, a shifted mean is accepted.
    """
    current = ValueRange.from_values(values)
    if not (trained and current and trained.root_mean_square and current.root_mean_square):
        return
    is_within_range = trained.minimum <= np.nanmedian(values) <= trained.maximum
    if is_within_range and np.isfinite(values).sum() < MIN_VALUE_COUNT:
        return
    low, high = sorted((trained, current), key=lambda value_range: value_range.root_mean_square)
    max_ratio = UNIT_RATIO_WITHIN_RANGE if is_within_range and trained.minimum >= 0 else UNIT_RATIO
    if high.root_mean_square <= max_ratio * low.root_mean_square:
        return
    is_shift_possible = fits_intercept or min(trained.minimum, current.minimum) <= 0
    if is_shift_possible and high.std <= STD_RATIO * low.std:
        return
    raise InputError(
        f"{name} appears to be in another unit: it has mean {current.mean:.3g} and SD {current.std:.3g} here, "
        f"against mean {trained.mean:.3g} and SD {trained.std:.3g} for the trained model. Convert it to the "
        f"model's unit. If the unit is the same, {remedy}."
    )


def check_range(name: str, values: np.ndarray, subject_ids: np.ndarray, trained: ValueRange) -> None:
    """Raise ``InputError`` if ``values`` of the covariate ``name`` are far outside ``trained``; skip if SD is 0."""
    if not trained.std:
        return
    margin = RANGE_MARGINS.get(name, COVARIATE_MARGIN) * (trained.maximum - trained.minimum)
    lower, upper = trained.minimum - margin, trained.maximum + margin
    if trained.minimum >= 0 and name in RANGE_MARGINS:
        lower = max(lower, MIN_AGE_FRACTION * trained.minimum) if name == "age" else 0.0
    is_outlier = (values < lower) | (values > upper)
    if is_outlier.any():
        index = is_outlier.argmax()
        raise InputError(
            f"{subject_ids[index]}: {name}={values[index]:g} is far outside the model's training range of about "
            f"{trained.minimum:.3g} to {trained.maximum:.3g}; expected {lower:.3g} to {upper:.3g}. Correct the value "
            "or its unit, or set check_ranges=false to extrapolate."
        )


def _round_up(value: float) -> float:
    """Round toward positive infinity, to two significant digits."""
    if not value:
        return 0.0
    step = 10.0 ** (math.floor(math.log10(abs(value))) - 1)
    return float(f"{math.ceil(value / step) * step:.2g}")
