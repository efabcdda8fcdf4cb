"""Duplicate detection for tabular features, whose columns have different units."""

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from neuromtl.hashing import compute_integer_digest

#: With fewer features, different people can be very similar, so only exact copies count as duplicates.
MIN_FINGERPRINT_FEATURES = 50
#: Without this clipping, one outlying feature would make two subjects similar.
MAX_Z_SCORE = 3.0
#: Equal rows are copies only if the expected number of equal pairs by chance is below this.
MAX_CHANCE_PAIRS = 0.05


def compute_scaling(values: np.ndarray) -> Tensor:
    """Return ``[2, feature]``: the mean and the inverse SD (0 if constant) of ``[subject, feature]`` ``values``."""
    columns = torch.from_numpy(values).double()
    mean = columns.nanmean(0)
    std = (columns - mean).square().nanmean(0).sqrt()
    return torch.stack([mean.nan_to_num(0.0), (1 / std).where(std > 1e-6 * mean.abs(), 0.0)]).float()


def standardise_features(values: np.ndarray, scaling: Tensor) -> np.ndarray:
    return ((torch.from_numpy(values) - scaling[0]) * scaling[1]).clamp_(-MAX_Z_SCORE, MAX_Z_SCORE).numpy()


def hash_rows(values: np.ndarray) -> np.ndarray:
    """Return a positive integer hash of each row of ``values``."""
    rows = np.where(np.isnan(values), np.inf, values + 0.0).astype(np.float32)
    return np.array([1 + compute_integer_digest(row.tobytes()) for row in rows])


def hash_distinctive_rows(values: np.ndarray) -> np.ndarray:
    """Return an integer hash of each row of ``values``, or 0 if its values are common enough to repeat by chance."""
    frame = pd.DataFrame(values).fillna(np.inf)
    frequencies = frame.apply(lambda column: column.map(column.value_counts(normalize=True)))
    return np.where(frequencies.prod(axis=1) * len(values) ** 2 < MAX_CHANCE_PAIRS, hash_rows(values), 0)


def find_copies(values: np.ndarray) -> np.ndarray:
    """Return ``[pair, 3]``: the indices of two rows that are equal, and not by chance, and a similarity of 1."""
    first_rows: dict[int, int] = {}
    digests = hash_distinctive_rows(values)
    pairs = [(first_rows.setdefault(digest, row), row, 1) for row, digest in enumerate(digests) if digest]
    return np.array([pair for pair in pairs if pair[0] != pair[1]], float).reshape(-1, 3)
