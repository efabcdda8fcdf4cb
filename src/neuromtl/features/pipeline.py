"""Operations derived from the interface of ``Features``, which subclasses do not override."""

from itertools import takewhile

import pandas as pd
from torch import Tensor

from neuromtl.data.cohort import Cohort
from neuromtl.data.covariates import add_covariates, get_metadata_key
from neuromtl.features.base import Features
from neuromtl.features.combat import ComBat
from neuromtl.features.covariates import Confounds, get_unknown_value_warnings
from neuromtl.fits import State


def get_required_metadata(features: Features) -> set[str]:
    """Return the ``Cohort.subjects`` columns that the confounds, covariates and ComBat of ``features`` require."""
    return set(map(get_metadata_key, list_covariate_entries(features)))


def list_covariate_entries(features: Features) -> list[str]:
    """Return the covariates that ``features`` uses, as they are spelled in its settings."""
    combat_entries = ("site", *features.keep) if features.combat else ()
    return [*features.confounds, *features.covariates, *combat_entries]


def add_feature_covariates(features: Features, cohort: Cohort) -> Cohort:
    """Return ``cohort`` with the columns of its table that ``features`` uses parsed as covariates."""
    for key in ("confounds", "covariates", *(["keep"] if features.combat else [])):
        cohort = add_covariates(cohort, getattr(features, key), f"features.{key}")
    return cohort


def get_prediction_warnings(features: Features, state: State, subjects: pd.DataFrame) -> list[str]:
    """Return warnings about new ``subjects``: imputed covariates, and sites that ComBat's ``state`` does not have."""
    warnings = get_unknown_value_warnings(state, get_required_metadata(features), subjects)
    count = ComBat.count_unharmonized_subjects(state[ComBat.name], subjects) if features.combat else 0
    if count:
        warnings.append(f"{count:,} subjects come from a site that ComBat has not learned, and are not harmonised.")
    return warnings


def count_shared_steps(features: Features) -> int:
    """Return the number of leading steps that an outer fold learns once for all its inner folds."""
    return len(list(takewhile(lambda step: getattr(step, "shared", False), features.get_steps())))


def has_inner_fold_steps(features: Features) -> bool:
    """Return whether any step is learned again in each inner fold, because it does not set ``shared = True``."""
    return count_shared_steps(features) < len(features.get_steps())


def supports_row_adjustment(features: Features) -> bool:
    """Return whether inner folds relearn only ComBat, confound regression or both, and no columns are selected."""
    step_types = [type(step) for step in features.get_steps()[count_shared_steps(features) :]]
    return step_types in ([ComBat], [Confounds], [ComBat, Confounds]) and not features.is_selector


def project_to_edges(features: Features, state: State, values: Tensor, edge_count: int) -> Tensor | None:
    """Map ``[n, feature]`` ``values``, such as model weights, to ``[n, edge]``; None if ``features`` has no inverse."""
    if features.last_steps() and type(features).to_edges is Features.to_edges:
        return None
    edge_values = features.to_edges(state, values, edge_count)
    return edge_values if edge_values.shape[1] == edge_count else None
