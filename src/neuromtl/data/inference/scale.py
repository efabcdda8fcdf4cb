"""Inference of the scale of a cohort's matrices: Pearson r, Fisher z, or other weights."""

from collections.abc import Mapping
from typing import Literal

import numpy as np

from neuromtl.data.inference.layout import is_square
from neuromtl.data.inference.result import Inference
from neuromtl.data.readers.blocks import Block
from neuromtl.data.readers.formats import TOLERANCE
from neuromtl.data.readers.scan_sources import ScanSource
from neuromtl.errors import InputError

Scale = Literal["r", "z", "weights"]

TITLES = {"r": "Pearson r", "z": "Fisher z", "weights": "weights, which are used as they are"}
SCALE_REMEDY = "Set data.fisher_z=false for r, data.fisher_z=true for Fisher z, or data.weights=true for other weights."
# This many values just below 1, with none above, are implausible for Fisher z and typical of r.
HIGH_R, MIN_HIGH_R_COUNT = 0.8, 50
# Rows of edges are r if at least this many rows and values all lie between -1 and 1.
MIN_ROW_COUNT, MIN_EDGE_COUNT = 10, 5_000
# After rounding, the z of two identical regions is about 19.
MAX_Z = 20.0
# A z of 3 is an r of 0.995. If more than the first fraction of edges exceed it, the scale is ambiguous; if more than
# the second, it is not Fisher z.
HIGH_Z, AMBIGUOUS_HIGH_Z_FRACTION, MAX_HIGH_Z_FRACTION = 3.0, 0.002, 0.02


def infer_scale(
    sample: Mapping[ScanSource, Block],
    stated: Scale | None,
    trained: Scale | None,
    may_be_weights: bool,
    are_edge_rows: bool,
) -> Inference[Scale]:
    """Return whether ``sample``'s matrices hold Pearson r, Fisher z or other weights; the user's ``stated`` if set.

    If ambiguous, return ``trained``, that of a model's training files, or raise InputError if it is None.
    ``are_edge_rows`` is whether the matrices were stored as edge vectors, which usually have no diagonal.
    """
    if not stated and sample and all(block.fisher_z for block in sample.values()):
        return Inference("z", "The matrices are read as Fisher z, which CONN writes.")
    matrices = {source: block.values for source, block in sample.items() if is_square(block.values)}
    if stated or not matrices:
        return Inference(stated or "r")
    scale, reason = _classify_scale(matrices, trained, may_be_weights, are_edge_rows)
    if scale is None and trained is None and are_edge_rows and len(matrices) >= MIN_ROW_COUNT:
        edges = np.concatenate([_get_finite_nonzero_edges(values) for values in matrices.values()])
        if len(edges) >= MIN_EDGE_COUNT and -1 <= edges.min() < 0 and edges.max() <= 1:
            scale = "r"
            reason = f"none of {len(edges):,} values exceeds 1"
    if scale is None:
        if trained is None:
            raise InputError(f"{reason}, so it could be Pearson r or Fisher z, or neither. {SCALE_REMEDY}")
        scale = trained
        reason = "the training files were"
    key = "data.weights" if scale == "weights" else "data.fisher_z"
    return Inference(
        scale, reason and f"The matrices are read as {TITLES[scale]}, since {reason}. {key} overrides this."
    )


def check_fisher_z(source: ScanSource, matrix: np.ndarray) -> None:
    if is_square(matrix) and _exceeds_z_range(edges := _get_finite_nonzero_edges(matrix)):
        raise InputError(
            f"{source} holds values that are too large for Fisher z (up to {np.abs(edges).max():g}; expected most "
            f"below {HIGH_Z:g} and all below {MAX_Z:g}), as z statistics and streamline counts are. Set "
            "data.weights=true instead of data.fisher_z to use them as they are."
        )


def _classify_scale(
    matrices: Mapping[ScanSource, np.ndarray], trained: Scale | None, may_be_weights: bool, are_edge_rows: bool
) -> tuple[Scale | None, str]:
    source = next(iter(matrices))
    edges = [_get_finite_nonzero_edges(values) for values in matrices.values()]
    all_edges = np.concatenate(edges)
    has_negative_edges = (all_edges < 0).any()
    exceeds_unit = [bool((np.abs(scan_edges) > 1 + TOLERANCE).any()) for scan_edges in edges]
    diagonal = np.concatenate([np.diagonal(values) for values in matrices.values()])
    diagonal = diagonal[np.abs(diagonal) > TOLERANCE]
    has_varying_diagonal = are_edge_rows and len(diagonal) and np.ptp(diagonal.clip(max=MAX_Z / 4))
    if has_varying_diagonal and not _is_covariance(matrices[source]):
        # Named edges may include a value for each region with itself, such as its mean over voxels.
        diagonal = diagonal[:0]
    if may_be_weights and not has_negative_edges and len(all_edges) and (all_edges % 1 == 0).all():
        return "weights", "they are counts" if all_edges.max() > 1 else "they hold only 0 and 1"
    # Partial correlations that are computed as a scaled, negated inverse have -1 on the diagonal.
    diagonal = -diagonal if (np.abs(diagonal + 1) < TOLERANCE).all() else diagonal
    has_z_diagonal = _is_fisher_z_diagonal(diagonal)
    if not has_z_diagonal and (np.abs(diagonal - 1) > TOLERANCE).any():
        if trained == "weights" or (may_be_weights and not has_negative_edges and not _is_covariance(matrices[source])):
            return "weights", "their diagonal is not that of a correlation matrix"
        raise InputError(
            f"Matrices such as {source} have diagonal values other than 0, 1 or infinity, as covariances do. Convert "
            f"them to correlations, or declare their scale. {SCALE_REMEDY}"
        )
    if _exceeds_z_range(all_edges):
        return ("weights", "they are too large for r or Fisher z") if may_be_weights else ("z", "")
    if has_z_diagonal:
        return "z", "their diagonal is the z of a correlation of 1"
    if not any(exceeds_unit) and len(diagonal):
        return "r", "their diagonal is 1 and no value exceeds it" if trained == "z" else ""
    if may_be_weights and not has_negative_edges:
        return None, f"{source} has no negative value"
    if 2 * sum(exceeds_unit) > len(exceeds_unit):
        if trained == "weights" or (may_be_weights and _compute_high_z_fraction(all_edges) > AMBIGUOUS_HIGH_Z_FRACTION):
            return None, f"{source} has many values beyond {HIGH_Z:g}"
        return "z", "they hold values beyond 1"
    if any(exceeds_unit):
        if trained == "r":
            return "z", "they hold values beyond 1"
        return None, f"{list(matrices)[exceeds_unit.index(True)]} holds values beyond 1 and most matrices do not"
    if (np.abs(all_edges) > HIGH_R).sum() >= MIN_HIGH_R_COUNT:
        return "r", "their values come close to 1 and never exceed it"
    return None, f"{source} has an empty diagonal and no value beyond 1"


def _is_fisher_z_diagonal(diagonal: np.ndarray) -> bool:
    """Return whether a nonzero ``diagonal`` holds the Fisher z of 1: infinite, rounded, or capped as AFNI's is at 4."""
    if not len(diagonal):
        return False
    is_capped = diagonal[0] > HIGH_Z and (diagonal == diagonal[0]).all()
    return bool(is_capped or ((diagonal > MAX_Z / 4).all() and np.ptp(diagonal.clip(max=MAX_Z - 3)) < 1))


def _get_finite_nonzero_edges(matrix: np.ndarray) -> np.ndarray:
    edges = matrix[np.triu_indices(len(matrix), 1)]
    return edges[np.isfinite(edges) & (edges != 0)]


def _compute_high_z_fraction(edges: np.ndarray) -> float:
    # One pair of regions may be nearly the same signal, even in a small atlas.
    return max(0, int((np.abs(edges) > HIGH_Z).sum()) - 1) / max(1, len(edges))


def _exceeds_z_range(edges: np.ndarray) -> bool:
    return _compute_high_z_fraction(edges) > MAX_HIGH_Z_FRACTION or bool((np.abs(edges) > MAX_Z).any())


def _is_covariance(matrix: np.ndarray) -> bool:
    eigenvalues = np.linalg.eigvalsh(np.nan_to_num(matrix, posinf=0, neginf=0))
    return bool(eigenvalues[0] > -1e-3 * eigenvalues[-1])
