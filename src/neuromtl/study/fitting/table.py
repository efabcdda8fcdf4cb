"""The table of fits, with one row for each model that a study trains."""

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from neuromtl.fits import Split, derive_seed
from neuromtl.models.base import NeuralModel
from neuromtl.study.design import Design


def count_seeds(design: Design) -> int:
    return design.ensemble if isinstance(design.model, NeuralModel) else 1


def create_candidate_table(design: Design) -> pd.DataFrame:
    """Return a row for each candidate: the index ``variant`` of a feature setting, and the model's hyperparameters."""
    variants = range(len(design.features.get_variants()))
    return pd.DataFrame([{"variant": variant, **point} for variant in variants for point in design.model.grid()])


def create_fit_table(design: Design, splits: list[list[Split]], candidates: Tensor) -> tuple[pd.DataFrame, Tensor]:
    """Return ``(table with a row per fit, ensemble indices shaped like candidates)``.

    Ensemble ``i`` is the ``i``-th run of consecutive rows that differ only in seed. Hyperparameters are columns too.

    Args:
        splits: for each outer fold, the splits to train on: the fold itself, or its inner folds.
        candidates: ``[split, permutation, k]`` indices into the candidate table. A repeated candidate is trained once.
    """
    ordered, order = candidates.sort(-1)
    is_distinct = ordered.diff(dim=-1, prepend=ordered[..., :1] - 1) != 0
    ensembles = torch.empty_like(order).scatter_(-1, order, is_distinct.flatten().cumsum(0).view_as(order) - 1)
    seed_count = count_seeds(design)
    split_index, permutation_index, _ = is_distinct.nonzero().repeat_interleave(seed_count, 0).T.numpy()
    ensemble_index, seed_index = np.divmod(np.arange(len(split_index)), seed_count)
    split_seeds = [split.seed for fold_splits in splits for split in fold_splits]
    seeds = np.array([[seed, *(derive_seed(seed, 3, index) for index in range(1, seed_count))] for seed in split_seeds])
    columns = {
        "fold": np.repeat(np.arange(len(splits)), list(map(len, splits)))[split_index],
        "split": split_index,
        "permutation_index": permutation_index,
        "candidate": ordered[is_distinct].numpy()[ensemble_index],
        "seed": seeds[split_index, seed_index],
    }
    return pd.DataFrame(columns).join(create_candidate_table(design), on="candidate"), ensembles
