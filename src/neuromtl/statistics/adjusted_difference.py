"""The difference between two groups' means after linear adjustment for covariates, with families as the unit."""

import numpy as np
import pandas as pd

from neuromtl.statistics.results import Interval

#: Each group needs this many families.
MIN_FAMILY_COUNT = 5
#: A smaller relative singular value or eigenvalue is rounding error.
RANK_TOLERANCE = 1e-8


def estimate_adjusted_difference(
    values: np.ndarray, group_mask: np.ndarray, covariates: np.ndarray, families: np.ndarray
) -> tuple[Interval, float | None]:
    """Return the least-squares coefficient of ``group_mask`` with its 95% interval, and its two-sided p-value.

    The variance is the bias-reduced cluster-robust one (CR2), with the degrees of freedom of Bell and McCaffrey (2002).
    All are None if a group has too few families, or if the covariates determine the group.

    Args:
        values, group_mask, families: ``[subject]``. Relatives and one person's scans share a code in ``families``.
        covariates: ``[subject, column]``, without an intercept. Columns may be collinear.
    """
    from scipy.linalg import orth
    from scipy.special import stdtr, stdtrit

    undefined = Interval(None, None, None), None
    if min(len(set(families[mask])) for mask in (group_mask, ~group_mask)) < MIN_FAMILY_COUNT:
        return undefined
    basis = orth(np.column_stack([np.ones(len(values)), covariates]), RANK_TOLERANCE)
    contrast = group_mask - basis @ (basis.T @ group_mask)
    if contrast @ contrast < RANK_TOLERANCE or basis.shape[1] + 1 >= len(values):
        return undefined
    weights = contrast / (contrast @ contrast)
    basis = np.column_stack([basis, contrast / np.linalg.norm(contrast)])
    residuals = values - basis @ (basis.T @ values)
    families = pd.factorize(families)[0]
    adjusted = _adjust_for_leverage(weights, basis, families)
    standard_error = np.linalg.norm(np.bincount(families, adjusted * residuals))
    difference = float(weights @ values)
    if not standard_error > 0:
        return Interval(difference, None, None), None
    # Satterthwaite's approximation, from the traces of diag(norms) - projections @ projections.T and of its square.
    norms = np.bincount(families, adjusted**2)
    projections = np.column_stack([np.bincount(families, adjusted * column) for column in basis.T])
    projected_norms = (projections**2).sum(1)
    square_trace = (norms * (norms - 2 * projected_norms)).sum() + ((projections.T @ projections) ** 2).sum()
    degrees_of_freedom = (norms - projected_norms).sum() ** 2 / square_trace
    margin = float(stdtrit(degrees_of_freedom, 0.975) * standard_error)
    p = float(2 * stdtr(degrees_of_freedom, -abs(difference) / standard_error))
    return Interval(difference, difference - margin, difference + margin), p


def _adjust_for_leverage(weights: np.ndarray, basis: np.ndarray, families: np.ndarray) -> np.ndarray:
    """Return each family's ``weights`` times the inverse square root of its block of I - ``basis`` ``basis``'."""
    adjusted = np.empty(len(weights))
    order = families.argsort(kind="stable")
    sizes = np.bincount(families)[families[order]]
    for size in np.unique(sizes):
        rows = order[sizes == size].reshape(-1, size)
        eigenvalues, vectors = np.linalg.eigh(np.eye(size) - basis[rows] @ basis[rows].swapaxes(1, 2))
        scales = np.where(eigenvalues > RANK_TOLERANCE, eigenvalues, np.inf) ** -0.5
        coordinates = np.einsum("fik,fi->fk", vectors, weights[rows])
        adjusted[rows] = np.einsum("fik,fk->fi", vectors, scales * coordinates)
    return adjusted
