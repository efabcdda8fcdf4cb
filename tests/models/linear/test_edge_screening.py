"""Edge screening in overlapping training sets, against SciPy's correlations in each set."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy import stats

from neuromtl.fits import Fits, Split
from neuromtl.models.base import FeatureMatrix, Problem
from neuromtl.models.linear import cpm, edge_screening
from neuromtl.tasks import Task
from tests.studies import create_engine

LIMITS = torch.tensor([0.1, 0.2, 0.3, 0.15], dtype=torch.float64)


def create_inputs(dtype):
    """Return offset edges (edge 0 is constant), 5 target permutations and 4 overlapping masks without subject 0."""
    rng = np.random.default_rng(0)
    x = 20 + rng.normal(size=(60, 23))
    x[:, 0] = 0.7
    y = 1e4 + rng.normal(size=(5, 60)) * np.arange(1, 6)[:, None]
    y[:, 0] = np.nan
    masks = rng.random((4, 60)) < 0.7
    masks[:, 0] = False
    return torch.tensor(x, dtype=dtype), torch.tensor(y), torch.tensor(masks)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-10), (torch.float32, 1e-5)])
def test_candidates_include_every_correlation_above_the_limit(dtype, tolerance, monkeypatch):
    monkeypatch.setattr(edge_screening, "EDGE_BLOCK_SIZE", 8)
    x, y, masks = create_inputs(dtype)
    for candidates, mask, limit in zip(edge_screening.screen_edges(x, y, masks, LIMITS), masks, LIMITS, strict=True):
        expected = np.zeros((5, 23))
        expected[:, 1:] = stats.pearsonr(x[mask, 1:].double().T[None], y[:, None, mask], axis=-1).statistic
        actual = np.zeros((5, 23))
        actual[*candidates.indices] = candidates.r
        checked_mask = (np.abs(expected) > float(limit)) | (actual != 0)
        np.testing.assert_allclose(actual[checked_mask], expected[checked_mask], atol=tolerance)
        np.testing.assert_allclose(candidates.edge_means, x[mask].double().mean(0), rtol=tolerance)
        assert 0 not in candidates.indices[1]


def test_other_subjects_do_not_change_any_bit_of_a_training_set():
    x, y, masks = create_inputs(torch.float32)
    expected = edge_screening.screen_edges(x, y, masks, LIMITS)[0]
    x[~masks[0]] *= -1e3
    y[:, ~masks[0]] *= 1e6
    assert all(map(torch.equal, edge_screening.screen_edges(x, y, masks, LIMITS)[0], expected))


def test_a_constant_target_has_no_candidates():
    x, y, masks = create_inputs(torch.float64)
    screened = edge_screening.screen_edges(x, torch.full_like(y, 1e6 + 0.1), masks, LIMITS)
    assert not any(len(candidates.r) for candidates in screened)


def test_grouped_training_sets_score_as_separate_ones(monkeypatch):
    x, y, _ = create_inputs(torch.float64)
    masks = np.random.default_rng(1).random((7, 60)) < 0.7
    fits = Fits.from_splits(Split(mask, ~mask) for mask in masks).take(torch.arange(7).repeat_interleave(4))
    thresholds = torch.tensor([0.1, 0.4], dtype=torch.float64).repeat(14)
    fits = replace(fits, permutation_index=torch.arange(28) // 2 % 2, settings={"threshold": thresholds})
    problem = Problem([FeatureMatrix(x)], y[..., None], (Task("score", "continuous"),), fits.take(torch.arange(26)))
    grouped_scores = cpm.CPM().train(problem, create_engine()).scores
    monkeypatch.setattr(cpm, "MAX_SCREENED_SETS", 2)
    monkeypatch.setattr(cpm, "SUBJECT_BLOCK_SIZE", 16)
    monkeypatch.setattr(cpm, "CACHED_VALUES", 1)
    np.testing.assert_allclose(grouped_scores, cpm.CPM().train(problem, create_engine()).scores, rtol=1e-12)
