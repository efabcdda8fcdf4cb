"""Subject metadata in the features: regressed out as confounds, or appended as columns."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from neuromtl.data.checks.target_leakage import determines_target, has_target_leakage
from neuromtl.data.cohort import Cohort
from neuromtl.data.covariates import PREFIX, encode_levels, get_metadata_key, is_categorical, list_levels
from neuromtl.data.participants.sex import encode_sex_codes, list_sex_codes, omit_reference_codes
from neuromtl.data.participants.tables import parse_label
from neuromtl.errors import InputError
from neuromtl.features.adjustment import RowAdjustment
from neuromtl.fits import State

#: One of ``STANDARD_COVARIATES``, or a column of the participants table.
Covariate = str

#: An input covariate's variance, as a fraction of the edges' summed variance. One edge's variance would be negligible.
INPUT_VARIANCE_FRACTION = 0.01
#: Singular values of the confounds' design matrix below this fraction of the largest are treated as 0.
COLLINEARITY_TOLERANCE = 1e-9


def check_covariates(cohort: Cohort, key: str, names: tuple[Covariate, ...]) -> None:
    """Raise ``InputError`` if a covariate reveals a target, is site (``key`` is keep) or is all NaN (other keys)."""
    for name in names:
        if get_metadata_key(name) == "site":
            if key == "keep":
                raise InputError("features.keep lists site, whose effect ComBat removes. Delete site from the list.")
            check_site(cohort, f"features.{key}")
            continue
        if get_metadata_key(name).startswith(PREFIX):
            _check_column(cohort, key, name)
            continue
        values = cohort.subjects[[get_metadata_key(name)]].to_numpy(float)
        if get_metadata_key(name) == "sex":
            values = np.hstack([values, encode_sex_codes(cohort.subjects, list_sex_codes(cohort.subjects))])
        if np.isnan(values).all() and key != "keep":
            raise InputError(f"features.{key} lists {name}, but no subject has a value for it. Remove that entry.")
        for task, target in zip(cohort.tasks, cohort.targets.T, strict=True):
            if any(has_target_leakage(column, target) for column in values.T):
                others = ",".join(other for other in names if other != name)
                raise InputError(
                    f"features.{key} names {name}, which determines the target of task {task.name}. "
                    f"That would leak test labels, so set 'features.{key}=[{others}]'."
                )


def _check_column(cohort: Cohort, key: str, name: str) -> None:
    """Raise ``InputError`` if the values of the table's column ``name``, or their absence, reveal a target."""
    metadata_key = get_metadata_key(name)
    if metadata_key not in cohort.subjects:
        return
    values = cohort.subjects[metadata_key]
    for task, target in zip(cohort.tasks, cohort.targets.T, strict=True):
        if get_metadata_key(task.quantity) == metadata_key or determines_target(values, target):
            reason = "which determines"
        elif determines_target(values.isna().astype(str), target):
            reason = "whose pattern of missing values determines"
        else:
            continue
        raise InputError(
            f"features.{key} names {name}, {reason} the target of task {task.name}. "
            f"That would leak test labels, so remove it from features.{key}."
        )


def check_pretrained_covariates(cohort: Cohort, names: Collection[Covariate]) -> None:
    """Raise ``InputError`` if one of ``names``, which a pretrained model's features read, reveals a target."""
    for name in sorted(set(names) - {"site"}):
        try:
            check_covariates(cohort, "keep", (name,))
        except InputError:
            raise InputError(
                f"The pretrained model's features read each subject's {name}, which determines a target of this "
                f"study. That would leak test labels, so set pretrained to a run that does not use {name}, or remove "
                "that target."
            ) from None


def check_site(cohort: Cohort, key: str) -> None:
    for task, target in zip(cohort.tasks, cohort.targets.T, strict=True):
        observed = ~np.isnan(target)
        values = pd.Series(target[observed]).groupby(cohort.subjects["site"].to_numpy()[observed]).nunique()
        if len(values) > 1 and values.max() == 1:
            raise InputError(
                f"{key} reads each subject's site, which determines the target of task {task.name}: it is "
                "constant within each site. That would leak test labels, so "
                + ("set features.combat=false." if key == "features.combat" else f"remove site from {key}.")
            )


def learn_design(names: tuple[Covariate, ...], subjects: pd.DataFrame) -> State:
    """Return the categories, means and 1/SD of the covariates ``names`` in ``subjects``, to standardise them with."""
    keys = list(map(get_metadata_key, names))
    state: State = {"sites": sorted(set(subjects["site"])) if "site" in keys else []}
    if columns := [key for key in keys if key.startswith(PREFIX)]:
        if absent := [name for name, key in zip(names, keys, strict=True) if key in columns and key not in subjects]:
            raise InputError(f"The features use {absent[0]}, which is not a covariate. List it in data.covariates.")
        state["levels"] = {key: list_levels(subjects[key]) for key in columns if is_categorical(subjects[key])}
    if "sex" in keys and (sex_codes := omit_reference_codes(list_sex_codes(subjects))):
        state |= {"sex_codes": sex_codes, "has_decoded_sex": bool(subjects["sex"].notna().any())}
    values = _encode_covariates(state, names, subjects)
    mean = values.nanmean(0).nan_to_num(0.0)
    std = (values - mean).square().nanmean(0).sqrt()
    return {**state, "mean": mean, "inverse_scale": (1 / std).where(std > 1e-9 * mean.abs(), 0.0)}


def build_design_matrix(state: State, names: tuple[Covariate, ...], subjects: pd.DataFrame) -> Tensor:
    """Return z-scored ``[subject, column]`` covariates, with one-hot categories. Missing or new values become 0."""
    return ((_encode_covariates(state, names, subjects) - state["mean"]) * state["inverse_scale"]).nan_to_num(0.0)


def _encode_covariates(state: State, names: tuple[Covariate, ...], subjects: pd.DataFrame) -> Tensor:
    levels = state.get("levels", {})
    keys = [key for key in map(get_metadata_key, names) if key != "site" and key not in levels]
    numbers = subjects.reindex(columns=keys).to_numpy(float)
    sites = subjects["site"].to_numpy(object)[:, None] == np.array(state["sites"], object)
    columns = [numbers, np.where(sites.any(1, keepdims=True), sites, np.nan)]
    if "sex_codes" in state:
        columns.append(encode_sex_codes(subjects, state["sex_codes"]))
    columns += [encode_levels(_get_labels(subjects, key), labels) for key, labels in sorted(levels.items())]
    return torch.tensor(np.hstack(columns))


def _get_labels(subjects: pd.DataFrame, key: str) -> pd.Series:
    values = subjects.reindex(columns=[key])[key]
    # A pretrained model's categories may be the numbers of the model that borrows from it.
    return values if is_categorical(values) else values.map(lambda value: parse_label(str(value)))


def list_learned_levels(state: State) -> dict[str, list[str]]:
    """Return the categories of each categorical column in the learned ``state`` of a feature pipeline."""
    steps = [state.get(name, {}) for name in ("combat", Confounds.name, CovariateInputs.name)]
    return {key: levels for step in steps for key, levels in step.get("levels", {}).items()}


def get_unknown_value_warnings(state: State, names: Collection[str], subjects: pd.DataFrame) -> list[str]:
    """Return a warning for each covariate in ``names`` that ``subjects`` lack or the learned ``state`` can't encode."""
    unknown = subjects.reindex(columns=sorted(set(names) - {"site"})).isna()
    reasons = dict.fromkeys(unknown.columns, "")
    for key, levels in list_learned_levels(state).items():
        if (is_unseen := ~unknown[key] & ~_get_labels(subjects, key).isin(levels)).any():
            unknown[key] |= is_unseen
            reasons[key] = f" The categories that it has learned are {', '.join(levels)}."
    if "sex" in names:
        if list_sex_codes(subjects):
            reasons["sex"] = " Set data.male to the code for male."
        designs = [step for step in state.values() if isinstance(step, dict) and "sex_codes" in step]
        if designs:
            is_unmatched = np.isnan(encode_sex_codes(subjects, designs[0]["sex_codes"])).all(1)
            unknown["sex"] = is_unmatched & (unknown["sex"] | (not designs[0]["has_decoded_sex"]))
            reasons["sex"] = (
                " The model was trained without data.male, so its sex codes hold only for its training table. "
                "Train it with data.male to use sex here."
            )
    return [
        f"The model uses {str(name).removeprefix(PREFIX)}, which is unknown for {count:,} subjects. "
        "They take the training mean." + reasons[str(name)]
        for name, count in unknown.sum().items()
        if count
    ]


@dataclass(frozen=True)
class Confounds:
    """Regresses the confounds ``names`` out of each edge, with training slopes. The edge's mean is preserved."""

    name: ClassVar[str] = "confounds"
    names: tuple[Covariate, ...]

    def learn(self, x: Tensor, subjects: pd.DataFrame) -> State:
        state = learn_design(self.names, subjects)
        inverse = torch.linalg.pinv(build_design_matrix(state, self.names, subjects), rtol=COLLINEARITY_TOLERANCE)
        return {**state, "slopes": inverse.to(x) @ x}

    def apply(self, state: State, x: Tensor, subjects: pd.DataFrame) -> Tensor:
        return torch.addmm(x, build_design_matrix(state, self.names, subjects).to(x), state["slopes"].to(x), alpha=-1)

    def learn_adjustment(self, subjects: pd.DataFrame, train: np.ndarray) -> tuple[State, RowAdjustment]:
        """Return the state without ``slopes`` and the equivalent adjustment, for the ``[subject]`` mask ``train``."""
        state = learn_design(self.names, subjects[train])
        design = build_design_matrix(state, self.names, subjects)
        estimator = design.new_zeros(design.T.shape)
        estimator[:, train] = torch.linalg.pinv(design[train], rtol=COLLINEARITY_TOLERANCE)
        return state, RowAdjustment(design, estimator)


@dataclass(frozen=True)
class CovariateInputs:
    """Appends covariates as columns. Each has 1% of the features' summed variance, or their mean one if larger."""

    name: ClassVar[str] = "covariates"
    shared: ClassVar[bool] = True
    names: tuple[Covariate, ...]

    def learn(self, x: Tensor, subjects: pd.DataFrame) -> State:
        variances = x.var(0, correction=0)
        gain = torch.maximum(INPUT_VARIANCE_FRACTION * variances.sum(), variances.mean()).sqrt()
        return {**learn_design(self.names, subjects), "gain": gain.cpu()}

    def apply(self, state: State, x: Tensor, subjects: pd.DataFrame) -> Tensor:
        return torch.cat([x, (build_design_matrix(state, self.names, subjects) * state["gain"]).to(x)], 1)
