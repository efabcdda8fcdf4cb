"""Imputation of missing edges, such as those of a region without signal, with their training means."""

import pandas as pd
import torch
from torch import Tensor

from neuromtl.fits import State
from neuromtl.kernels.algebra import CACHED_VALUES, GPU_BLOCK_ENTRIES

#: With fewer rows in a block, accumulating its sums takes longer than computing them.
MIN_BLOCK_ROWS = 16


class Imputation:
    name = "imputation"
    shared = True

    def learn(self, x: Tensor, subjects: pd.DataFrame) -> State:
        return self.learn_on_rows(x, torch.arange(len(x), device=x.device))

    def learn_on_rows(self, x: Tensor, rows: Tensor) -> State:
        """Return ``learn`` of the row indices ``rows``, without copying them all at once."""
        total = x.new_zeros(x.shape[1], dtype=torch.float64)
        count = torch.full_like(total, len(rows))
        block_values = CACHED_VALUES if x.is_cpu else GPU_BLOCK_ENTRIES
        for block_rows in rows.split(max(MIN_BLOCK_ROWS, block_values // max(1, x.shape[1]))):
            block = x.index_select(0, block_rows)
            sums = block.sum(0)
            if sums.sum().isnan():
                count -= block[block.sum(1).isnan()].isnan().sum(0)
                sums = block.nansum(0)
            total += sums
        # An edge that no training subject has is constant, so no model can use it.
        return {"mean": (total / count.clamp(min=1)).to(x.dtype)}

    def apply(self, state: State, x: Tensor, subjects: pd.DataFrame) -> Tensor:
        # Returning x itself lets every fold of a complete cohort share one matrix.
        incomplete_mask = x.sum(1).isnan()
        if not incomplete_mask.any():
            return x
        rows = x[incomplete_mask]
        return x.index_put((incomplete_mask,), torch.where(rows.isnan(), state["mean"].to(x), rows))
