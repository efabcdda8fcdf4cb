"""Detection of a covariate that leaks the target of test subjects."""

import numpy as np
import pandas as pd

from neuromtl.data.covariates import is_categorical, list_levels

#: With fewer subjects, a monotonic relation can occur by chance.
MIN_SUBJECT_COUNT = 12
#: Categories that leave less of the target's variance determine it, as a subtype with a few miscoded subjects does.
MAX_RESIDUAL_FRACTION = 0.1


def has_target_leakage(values: np.ndarray, target: np.ndarray) -> bool:
    """Return whether ``target`` is monotonic or nearly linear in ``values``; False if constant or under 12 pairs."""
    observed_mask = ~np.isnan(values + target)
    values = values[observed_mask]
    target = target[observed_mask]
    if len(values) < MIN_SUBJECT_COUNT or np.ptp(values) == 0 or np.ptp(target) == 0:
        return False
    if abs(np.corrcoef(values, target)[0, 1]) > 0.999:
        return True
    # Ties in ``values`` are sorted in the opposite direction, so they pass only if their targets are equal.
    return any((np.diff(signed[np.lexsort([-signed, values])]) >= 0).all() for signed in (target, -target))


def determines_target(covariate: pd.Series, target: np.ndarray) -> bool:
    """Return whether ``covariate``, which holds floats or labels, is a recoding of ``target`` or determines it.

    Categories do if ``target`` is nearly constant in each, or if they divide it into disjoint ranges, as bands do.
    """
    if not is_categorical(covariate):
        return has_target_leakage(covariate.to_numpy(), target)
    labels = covariate.where(~np.isnan(target))
    used_mask = labels.isin(list_levels(labels)).to_numpy()
    target = target[used_mask]
    if len(target) < MIN_SUBJECT_COUNT or np.ptp(target) == 0 or labels[used_mask].nunique() < 2:
        return False
    groups = pd.Series(target).groupby(labels.to_numpy()[used_mask])
    low, high, variances, sizes = groups.agg(["min", "max", "var", "size"]).sort_values("min").to_numpy().T
    residual_variance = np.average(variances, weights=sizes - 1)
    return bool(residual_variance <= MAX_RESIDUAL_FRACTION * target.var(ddof=1) or (high[:-1] < low[1:]).all())
