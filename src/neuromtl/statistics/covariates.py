"""The covariates and diagnostic groups of a task's subjects: the predictors that need no connectome."""

import re
from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from neuromtl.data.checks.target_leakage import determines_target
from neuromtl.data.cohort import Cohort
from neuromtl.data.covariates import is_categorical, list_covariates
from neuromtl.data.participants.sex import encode_sex_codes, list_sex_codes, omit_reference_codes
from neuromtl.data.participants.tables import normalise_name
from neuromtl.tasks import Task, group_by_name

#: Each covariate's columns in ``Cohort.subjects``.
COLUMNS = {
    "site": ("site", "cohort"),
    "age": ("age",),
    "sex": ("sex",),
    "motion": ("motion",),
    "scan length": ("minutes", "volumes"),
    "dead regions": ("dead_regions",),
}
#: Patterns of the column names that tables use for them, in lower case and without punctuation.
NAME_PATTERNS = {
    "site": "site(id|name)?",
    "age": "(interview|scan)?age(atscan|group|(in)?(years|months))?",
    "sex": "(biological)?(sex|gender)(atbirth)?|(is)?((fe)?male|(wo)?man|boy|girl)",
    "motion": "motion|(func)?meanfd|fdmean",
    "scan length": "minutes|volumes",
    "dead regions": "deadregions",
}
#: A covariate with this many distinct values and this correlation with the target is the target in another unit.
MIN_DISTINCT_VALUES = 10
SAME_QUANTITY_CORRELATION = 0.995
SEX_LABELS = {"m", "f", "male", "female", "man", "woman", "men", "women", "boy", "girl"}
#: In millimetres. It keeps the logarithm of zero motion finite.
MOTION_OFFSET = 0.01

DIAGNOSIS_COLUMNS = ("dxgroup", "dx", "diagnosis", "diagnosticgroup", "group")
MAX_DIAGNOSIS_COUNT = 10
MIN_GROUP_SIZE = 5


@dataclass(frozen=True)
class Covariates:
    """``values`` has usable covariates as ``[subject, column]``, NaN if missing. Lists name the others, by reason.

    ``determining`` are those of ``target`` that are another column than the target's. ``categorical`` are the table's
    columns whose ``values`` are indicators.
    """

    values: dict[str, np.ndarray]
    unavailable: list[str]
    constant: list[str]
    target: list[str]
    determining: list[str] = field(default_factory=list)
    categorical: list[str] = field(default_factory=list)


def collect_covariates(cohort: Cohort, task: Task, rows: np.ndarray, target: np.ndarray) -> Covariates:
    """Return the non-imaging predictors, such as site and age, of the subjects at indices ``rows`` with ``target``."""
    covariates = Covariates({}, [], [], [])
    subjects = cohort.subjects.iloc[rows]
    source = target
    if task.kind.is_classification and task.quantity in cohort.columns:
        source = pd.to_numeric(cohort.columns[task.quantity].iloc[rows], errors="coerce").to_numpy(float)
    for name, columns in COLUMNS.items():
        values = {column: _mask_infinities(subjects[column]) for column in columns if column in subjects}
        if name == "sex":
            codes = list_sex_codes(subjects)
            indicators = encode_sex_codes(subjects, omit_reference_codes(codes) or codes)
            values |= {f"code {index}": column for index, column in enumerate(indicators.T)}
        level_counts = {key: len(pd.factorize(column)[1]) for key, column in values.items()}
        varying = [column for key, column in values.items() if level_counts[key] > 1]
        if not any(level_counts.values()) or (cohort.regions is None and name == "dead regions"):
            covariates.unavailable.append(name)
        elif not varying:
            covariates.constant.append(name)
        elif _is_target(name, varying, cohort, task, source):
            covariates.target.append(name)
        elif name == "site":
            # One site in two cohorts has been through two pipelines.
            covariates.values[name] = _encode_combinations(varying)
        elif name == "motion":
            covariates.values[name] = np.log(np.array(varying, float).T.clip(0) + MOTION_OFFSET)
        else:
            covariates.values[name] = np.array(varying, float).T
    for name, column in list_covariates(cohort).items():
        _add_column(covariates, name, column.iloc[rows], task, target, source)
    return covariates


def _add_column(
    covariates: Covariates, name: str, column: pd.Series, task: Task, target: np.ndarray, source: np.ndarray
) -> None:
    """Add the table's ``column`` to ``covariates``. ``source`` is the column that ``target`` is derived from."""
    if column.isna().all():
        covariates.unavailable.append(name)
    elif column.nunique() == 1:
        covariates.constant.append(name)
    elif normalise_name(name) == normalise_name(task.quantity):
        covariates.target.append(name)
    elif determines_target(column, target) or (
        not is_categorical(column) and _is_same_quantity(column.to_numpy(), source)
    ):
        covariates.target.append(name)
        covariates.determining.append(name)
    elif is_categorical(column):
        indicators = pd.get_dummies(column).to_numpy(float)
        covariates.values[name] = np.where(column.notna().to_numpy()[:, None], indicators, np.nan)
        covariates.categorical.append(name)
    else:
        covariates.values[name] = column.to_numpy()[:, None]


def _encode_combinations(columns: list[np.ndarray]) -> np.ndarray:
    """Return ``[subject, combination]`` indicators of the values in ``columns``; all 0 if a subject lacks one."""
    codes = np.array([pd.factorize(column, sort=True)[0] for column in columns])
    observed_mask = (codes >= 0).all(0)
    combinations = np.ravel_multi_index(tuple(codes.clip(0)), codes.max(1) + 1)
    return ((combinations[:, None] == np.unique(combinations[observed_mask])) & observed_mask[:, None]).astype(float)


def _mask_infinities(column: pd.Series) -> np.ndarray:
    values = column.to_numpy()
    return np.where(np.isinf(values), np.nan, values) if values.dtype.kind == "f" else values


def _is_target(name: str, covariate: list[np.ndarray], cohort: Cohort, task: Task, source: np.ndarray) -> bool:
    """Return whether ``covariate`` is the target, by its name or by nearly perfect correlation with ``source``.

    ``source`` is the target column's values. A covariate that merely separates cases from controls is not the target.
    """
    if (
        re.fullmatch(NAME_PATTERNS[name], _normalise_name(task.quantity))
        or cohort.metadata_columns.get(name) == task.quantity
    ):
        return True
    if name == "sex":
        return bool(task.cases) and set(map(_normalise_name, (*task.cases, *task.controls))) <= SEX_LABELS
    if name == "site":
        return False
    return any(_is_same_quantity(values, source) for values in np.array(covariate, float))


def _is_same_quantity(values: np.ndarray, source: np.ndarray) -> bool:
    finite_mask = np.isfinite(values) & np.isfinite(source)
    x = values[finite_mask]
    y = source[finite_mask]
    has_enough_values = min(len(pd.unique(x)), len(pd.unique(y))) >= MIN_DISTINCT_VALUES
    return has_enough_values and abs(np.corrcoef(x, y)[0, 1]) >= SAME_QUANTITY_CORRELATION


def find_diagnostic_groups(cohort: Cohort, task: Task, rows: np.ndarray) -> list[dict[str, np.ndarray]]:
    """Return a list with one ``{diagnosis: indices into rows}`` per classification task or diagnosis column.

    ``rows`` are cohort indices. Diagnoses of under 5 subjects are omitted, as are dicts left with under 2 diagnoses.
    """
    partitions = []
    for other, indices in group_by_name(cohort.tasks):
        labels = [cohort.tasks[index].label for index in indices]
        masks = other.kind.get_class_masks(cohort.targets[np.ix_(rows, indices)], labels)
        # "cases" and "controls" need the task's name; the labels of a multiclass task do not.
        partitions.append({name if name in labels else f"{other.name} {name}": mask for name, mask in masks.items()})
    task_columns = {
        _normalise_name(other.quantity) for other in cohort.tasks if other.kind.is_classification or other == task
    }
    for column in cohort.columns:
        if _normalise_name(column) in DIAGNOSIS_COLUMNS and _normalise_name(column) not in task_columns:
            cells = cohort.column(column, "diagnosis").iloc[rows]
            levels = sorted(cells.dropna().unique())
            if len(levels) <= MAX_DIAGNOSIS_COUNT:
                partitions.append({f"{column}={level}": cells.isin([level]).to_numpy() for level in levels})
    filtered = [
        {name: np.flatnonzero(mask) for name, mask in partition.items() if mask.sum() >= MIN_GROUP_SIZE}
        for partition in partitions
    ]
    return [partition for partition in filtered if len(partition) > 1]


def _normalise_name(name: str) -> str:
    return re.sub(r"[^a-z0-9]", "", name.casefold())
