"""Products with a feature matrix that is read in blocks of rows, so that it can be a memory-mapped array."""

from collections.abc import Iterator

import torch
from torch import Tensor

from neuromtl.kernels.algebra import BLOCK_VALUES, multiply_matrices
from neuromtl.models.base import FeatureMatrix
from neuromtl.models.lazy_matrices import AdjustedMatrix

#: Above this ratio of the rows' removed squared norm to their variance, float32 products lose too many digits, unless
#: the mean and any adjustment are subtracted from each block first.
MAX_UNCENTRED_RATIO = 100.0
#: A block that is not copied can be this much larger, which makes its products faster.
VIEW_BLOCK_FACTOR = 16


class FeatureOperator:
    """The ``[subject, feature]`` matrix ``X`` of ``matrix``, up to a shift of all rows, which an intercept absorbs.

    Products are computed and returned in the dtype of the features. Those of an ``AdjustedMatrix`` read its source, and
    apply the adjustment to the ``[vector, subject]`` factor.
    """

    def __init__(self, matrix: FeatureMatrix) -> None:
        source = matrix.source if isinstance(matrix, AdjustedMatrix) else matrix
        self._matrix = matrix
        self._values = source.values()
        self._adjustment = matrix.adjustment if isinstance(matrix, AdjustedMatrix) else None
        self._cache = matrix.derived_cache
        self._block_size = max(1, BLOCK_VALUES // max(1, matrix.feature_count))
        self._shift: Tensor | None = None
        if "row_mean" not in self._cache:
            (mean,) = self.multiply_left(self._values.new_full((1, len(self._values)), 1 / len(self._values)))
            self._cache["row_mean"] = mean
            # Small results that were allocated between the blocks would keep the allocator from reusing their memory.
            norms = self._values.new_empty(len(self._values))
            for rows, block in self._iter_blocks(mean):
                norms[rows] = block.norm(dim=1)
            self._cache["squared_distances"] = norms.double().square()
        variance = self._cache["squared_distances"].mean()
        source_cache = self._cache if source is matrix else FeatureOperator(source)._cache
        squared_norm = source_cache["row_mean"].square().sum() + source_cache["squared_distances"].mean()
        if squared_norm - variance > MAX_UNCENTRED_RATIO * variance:
            self._shift = self._cache["row_mean"]
            self._adjustment = None

    def _iter_blocks(self, shift: Tensor | None) -> Iterator[tuple[slice, Tensor]]:
        """Yield views of the unadjusted rows if ``shift`` is None, or else the adjusted rows minus ``shift``."""
        block_size = self._block_size * (VIEW_BLOCK_FACTOR if shift is None else 1)
        for start in range(0, len(self._values), block_size):
            rows = slice(start, start + block_size)
            if shift is None:
                yield rows, self._values[rows]
            elif isinstance(self._matrix, AdjustedMatrix):
                yield rows, self._matrix.copy_rows(torch.arange(len(self._values))[rows]).sub_(shift)
            else:
                yield rows, self._values[rows] - shift

    def multiply_left(self, coefficients: Tensor) -> Tensor:
        """Return the ``[vector, feature]`` product ``coefficients @ X``."""
        if self._adjustment is not None:
            coefficients = self._adjustment.multiply_left(coefficients)
        coefficients = coefficients.to(self._values)
        total = coefficients.new_zeros(len(coefficients), self._values.shape[1])
        for rows, block in self._iter_blocks(self._shift):
            total += multiply_matrices(coefficients[:, rows].contiguous(), block, is_thin=True)
        return total

    def multiply_right(self, weights: Tensor) -> Tensor:
        """Return the ``[vector, subject]`` product ``weights @ X.T``."""
        weights = weights.to(self._values)
        products = weights.new_empty(len(weights), len(self._values))
        for rows, block in self._iter_blocks(self._shift):
            products[:, rows] = multiply_matrices(weights, block.T, is_thin=True)
        if self._adjustment is None:
            return products
        return self._adjustment.apply(products.T.double()).T.to(products)

    def compute_means(self, masks: Tensor) -> Tensor:
        """Return the ``[mask, feature]`` unshifted means of the rows in ``[mask, subject]`` ``masks``, in float64."""
        means = self.multiply_left(masks.double() / masks.sum(1, keepdim=True)).double()
        return means if self._shift is None else means + self._shift

    def compute_variances(self, masks: Tensor) -> Tensor:
        """Return the ``[mask]`` summed variance of the features over the rows in ``[mask, subject]`` ``masks``."""
        distances = self._cache["squared_distances"]
        offsets = self.compute_means(masks) - self._cache["row_mean"]
        return (masks.to(distances) @ distances).cpu() / masks.sum(1) - offsets.square().sum(1).cpu()
