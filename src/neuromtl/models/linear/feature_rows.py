"""Centred rows of a feature matrix, and their Gram matrix."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from neuromtl.kernels.algebra import BLOCK_VALUES, compute_gram
from neuromtl.models.base import FeatureMatrix
from neuromtl.models.lazy_matrices import AdjustedMatrix, HarmonizedMatrix
from neuromtl.models.scaling import replace_constant_std

#: The ``block`` of a Gram matrix that has every subject.
ALL_SUBJECTS = -1
#: If an adjustment leaves less of the variance than this, the rounding error of the source's Gram matrix is too large.
MIN_REMAINING_VARIANCE_FRACTION = 0.05


@dataclass
class FeatureRows:
    """The rows ``subjects`` of ``matrix``, centred and optionally standardised on the rows in ``train_mask``."""

    matrix: FeatureMatrix
    subjects: Tensor
    train_mask: Tensor
    dtype: torch.dtype
    standardize: bool = False

    def iter_column_blocks(self) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """Yield per chunk of columns: centred, scaled ``[row, column]`` values, training means, and SDs (or ones)."""
        subjects = self.subjects.to(self.train_mask.device)
        row_weights = (self.train_mask / self.train_mask.sum(dtype=self.dtype)).to(self.dtype)
        block_size = max(2048, BLOCK_VALUES // len(subjects))
        for start in range(0, self.matrix.feature_count, block_size):
            columns = self.matrix.get_columns(slice(start, start + block_size))
            values = columns.index_select(0, subjects).to(self.dtype)
            mean = row_weights @ values
            values -= mean
            scale = torch.ones_like(mean)
            if self.standardize:
                scale = replace_constant_std((row_weights @ values.square()).sqrt(), mean)
                values /= scale
            yield values, mean, scale

    @cached_property
    def values(self) -> Tensor:
        return torch.cat([values for values, _, _ in self.iter_column_blocks()], 1)

    def get_gram(self, block: int) -> Tensor:
        """Return the ``[row, row]`` Gram matrix. ``block`` is a cache key that identifies the set of ``subjects``.

        A cached one may be centred on another training set. That does not affect a model with a free intercept.
        """
        cache = {} if self.standardize or self.matrix.columns is not None else self.matrix.derived_cache
        key = ("kernel", block, len(self.subjects), self.dtype)
        if key not in cache:
            cache[key] = self._compute_gram(block)
        return cache[key]

    def _compute_gram(self, block: int) -> Tensor:
        is_whole_matrix = block == ALL_SUBJECTS and not self.standardize
        if isinstance(self.matrix, HarmonizedMatrix) and is_whole_matrix:
            return self.matrix.compute_gram(self.dtype)
        if isinstance(self.matrix, AdjustedMatrix) and is_whole_matrix:
            source_gram = replace(self, matrix=self.matrix.source).get_gram(block)
            gram = self.matrix.adjustment.apply_to_gram(source_gram)
            averaging = self.train_mask.to(gram) / self.train_mask.sum()
            variance = averaging @ gram.diagonal() - averaging @ gram @ averaging
            if variance > MIN_REMAINING_VARIANCE_FRACTION * (averaging @ source_gram.diagonal()):
                return gram
        return compute_gram(values for values, _, _ in self.iter_column_blocks())
