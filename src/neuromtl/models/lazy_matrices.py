"""Feature matrices that are transformations of another one, and are stored only if ``base`` is read."""

from functools import cached_property

import torch
from torch import Tensor

from neuromtl.features.adjustment import RowAdjustment
from neuromtl.features.combat import MIN_BLOCK_COLUMNS, Harmonizer
from neuromtl.kernels.algebra import BLOCK_VALUES, compute_gram
from neuromtl.models.base import FeatureMatrix


class LazyMatrix(FeatureMatrix):
    """A transformation of each column of ``source``. A subclass implements ``compute_columns``."""

    def __init__(self, source: FeatureMatrix) -> None:
        self.source = source
        object.__setattr__(self, "derived_cache", {})
        object.__setattr__(self, "is_span", source.is_span)

    def compute_columns(self, columns: Tensor | slice) -> Tensor:
        raise NotImplementedError

    @cached_property
    def base(self) -> Tensor:
        return self.compute_columns(slice(None))

    @property
    def feature_count(self) -> int:
        return self.source.feature_count

    @property
    def device(self) -> torch.device:
        return self.source.device

    @property
    def dtype(self) -> torch.dtype:
        return self.source.dtype

    def get_columns(self, columns: Tensor | slice | None) -> Tensor:
        return self.base if columns is None else self.compute_columns(columns)


class HarmonizedMatrix(LazyMatrix):
    """``source`` after ComBat, for a fold that trains or tests the subjects at the indices ``rows``."""

    def __init__(self, source: FeatureMatrix, harmonizer: Harmonizer, rows: Tensor) -> None:
        super().__init__(source)
        self.harmonizer = harmonizer
        self._rows = harmonizer.sort_rows(rows)

    def compute_gram(self, dtype: torch.dtype) -> Tensor:
        """Return the ``[subject, subject]`` Gram matrix about ComBat's grand mean; 0 for subjects outside the fold."""
        block_size = max(MIN_BLOCK_COLUMNS, BLOCK_VALUES // len(self._rows))
        slices = (slice(start, start + block_size) for start in range(0, self.feature_count, block_size))
        gram = compute_gram(
            self.harmonizer.compute_centred_rows(self.source.get_columns(columns).to(dtype), columns, self._rows)
            for columns in slices
        )
        subject_count = len(self.source.base)
        rows = self._rows.to(self.device)
        return gram.new_zeros(subject_count, subject_count).index_put_((rows[:, None], rows), gram)

    def compute_columns(self, columns: Tensor | slice) -> Tensor:
        return self.harmonizer.apply(self.source.get_columns(columns), columns)


class AdjustedMatrix(LazyMatrix):
    """``source`` after ``adjustment``. Its Gram matrix is a low-rank update of that of ``source``."""

    def __init__(self, source: FeatureMatrix, adjustment: RowAdjustment) -> None:
        super().__init__(source)
        self.adjustment = adjustment

    def compute_columns(self, columns: Tensor | slice) -> Tensor:
        return self.adjustment.apply(self.source.get_columns(columns))

    @cached_property
    def coefficients(self) -> Tensor:
        """The ``[term, feature]`` coefficients of the terms that ``adjustment`` removes."""
        return self.source.combine_rows(self.adjustment.estimator)

    def copy_rows(self, rows: Tensor) -> Tensor:
        values = self.source.copy_rows(rows)
        return values.addmm_(self.adjustment.design[rows.cpu()].to(values), self.coefficients, alpha=-1)

    def combine_rows(self, weights: Tensor) -> Tensor:
        return self.source.combine_rows(self.adjustment.multiply_left(weights))
