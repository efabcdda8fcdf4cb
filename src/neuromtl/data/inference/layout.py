"""Whether a scan's 2-D array is a time series or a connectivity matrix, which is called its layout."""

from collections.abc import Sequence

import numpy as np

from neuromtl.data.inference.result import Inference
from neuromtl.data.readers.blocks import Layout
from neuromtl.data.readers.formats import MIN_VOLUMES
from neuromtl.data.readers.scan_sources import ScanSource
from neuromtl.errors import InputError


def infer_layout(source: ScanSource, values: np.ndarray, stated: Layout, has_series: bool) -> Inference[Layout]:
    """Return ``stated``, or if auto "series" or "matrices". An asymmetric square raises unless ``has_series``."""
    if stated != "auto":
        return Inference(stated)
    if _is_matrix_like(values):
        return Inference("matrices")
    if not is_square(values):
        return Inference("series")
    if has_series:
        return Inference("series", "An asymmetric square is read as a series, since most of the scans are series.")
    raise InputError(
        f"{source} is square but not symmetric, so it could be a time series or a connectivity "
        "matrix. Set data.layout=series for a series, or data.symmetrize=true to average a matrix's two directions."
    )


def are_mostly_series(scans: Sequence[np.ndarray]) -> bool:
    # A matrix with an unrecognised header or index is one value longer on one axis.
    rectangles = [values for values in scans if abs(values.shape[0] - values.shape[1]) > 1 and not is_vector(values)]
    return 2 * sum(not _is_matrix_like(values) for values in rectangles) > len(scans)


def is_asymmetric_square(values: np.ndarray) -> bool:
    return is_square(values) and not is_symmetric(values)


def is_square(values: np.ndarray) -> bool:
    return values.shape[0] == values.shape[1]


def is_vector(values: np.ndarray) -> bool:
    return min(values.shape) == 1 < values.size


def is_symmetric(square: np.ndarray) -> bool:
    # No tolerance below exceeds this, so the first row alone rules out nearly every series.
    bound = 2e-3 * np.abs(square).max(initial=0)
    if np.isfinite(bound) and (np.abs(square[:1] - square.T[:1]) > bound).any():
        return False
    finite = square[np.isfinite(square)]
    scale = finite.std() if finite.size else 0.0
    return np.allclose(square, square.T, rtol=1e-3, atol=1e-3 * scale, equal_nan=True)


def _is_matrix_like(values: np.ndarray) -> bool:
    # Only the leading square is compared, so that a truncated matrix is not mistaken for a short series.
    square = values[: min(values.shape), : min(values.shape)]
    return is_symmetric(square) and (square.shape == values.shape or len(np.unique(square)) > MIN_VOLUMES)
