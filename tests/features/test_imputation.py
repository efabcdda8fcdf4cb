"""Training means in blocks of rows, against NumPy."""

import numpy as np
import torch

from neuromtl.features import imputation


def test_means_in_blocks_ignore_missing_values_and_other_rows(monkeypatch):
    monkeypatch.setattr(imputation, "CACHED_VALUES", 1)
    x = np.random.default_rng(0).normal(size=(90, 5))
    x[[2, 4, 70], 1] = np.nan
    x[1::2] = np.inf
    state = imputation.Imputation().learn_on_rows(torch.tensor(x), torch.arange(0, 90, 2))
    np.testing.assert_allclose(state["mean"], np.nanmean(x[::2], 0))
