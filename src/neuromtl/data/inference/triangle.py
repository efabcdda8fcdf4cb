"""Matrices with one triangle filled, as MRtrix and MNE write them."""

from typing import Literal

import numpy as np

from neuromtl.data.inference.result import Inference
from neuromtl.data.readers.scan_sources import ScanSource
from neuromtl.errors import InputError

#: Row by row. One triangle column by column is the other row by row.
Triangle = Literal["upper", "lower"]

MIN_SIZE = 3


def infer_triangle(source: ScanSource, values: np.ndarray) -> Inference[Triangle | None]:
    """Return the only triangle with values besides 0 and NaN, else None. InputError if one exists in a non-square."""
    size = min(values.shape)
    # The two values beside the corner rule out nearly every other file.
    if size < MIN_SIZE or (_is_nonzero(values[0, 1]) and _is_nonzero(values[1, 0])):
        return Inference(None)
    nonzero_mask = _is_nonzero(values[:size, :size])
    has_upper = np.triu(nonzero_mask, 1).any()
    if has_upper == np.tril(nonzero_mask, -1).any():
        return Inference(None)
    if values.shape != (size, size):
        raise InputError(
            f"{source} starts as one triangle of a matrix, but has {len(values)} rows of {values.shape[1]} values. "
            "Replace it with the complete square matrix."
        )
    return Inference("upper" if has_upper else "lower", "Matrices with one triangle filled are mirrored.")


def mirror_triangle(values: np.ndarray, triangle: Triangle) -> np.ndarray:
    upper_mask = ~np.tri(len(values), dtype=bool)
    return np.where(upper_mask if triangle == "upper" else upper_mask.T, values, values.T)


def _is_nonzero(values: np.ndarray) -> np.ndarray:
    return np.abs(values) > 0
