"""Batches of permutations, against one batch of all permutations."""

from dataclasses import replace

import pytest
import torch

from neuromtl.study.fitting import chunks
from neuromtl.study.fitting.training import ChunkTrainer
from neuromtl.study.preparation import prepare_study
from neuromtl.study.work_units import Study
from tests.studies import create_engine, create_small_cohort, create_small_design

COHORT = create_small_cohort(subjects=60, regions=8)


@pytest.mark.parametrize(
    ("settings", "has_warnings"),
    [
        ({"model": {"name": "ridge", "alpha": [1, 10]}}, False),
        ({"model": {"name": "cpm", "threshold": 1e-9}}, True),
        ({"model": {"name": "lasso", "gamma": 0.1, "max_steps": 1}}, True),
        ({"model": {"name": "ridge", "alpha": 1}, "features": {"name": "gbfs", "alpha": 1e-12}}, True),
        ({"ensemble": 2}, False),
    ],
    ids=["ridge", "cpm", "lasso", "gbfs", "mmoe"],
)
def test_batches_of_permutations_give_equal_scores_and_counts(settings, has_warnings, monkeypatch):
    cohort, design, splits = prepare_study(COHORT, create_small_design(permutations=3, **settings))
    engine = create_engine()
    targets = Study(cohort, design, splits).targets
    arguments = cohort, chunks.read_inputs(cohort, design, engine), targets, design, splits[1:2]
    expected = chunks.run_within_memory(*arguments, engine)

    permutation_counts = set()
    train_candidates = ChunkTrainer.train_candidates

    def record_permutation_count(trainer, *arguments):
        permutation_counts.add(len(trainer.targets) - 1)
        return train_candidates(trainer, *arguments)

    monkeypatch.setattr(ChunkTrainer, "train_candidates", record_permutation_count)
    monkeypatch.setattr(chunks, "_estimate_permutation_bytes", lambda *_: 10**8)
    batched = chunks.run_within_memory(*arguments, replace(engine, memory=4e8))
    assert permutation_counts == {0, 1, 2}
    assert (batched.fit_count, batched.warning_counts) == (expected.fit_count, expected.warning_counts)
    assert bool(batched.warning_counts) == has_warnings
    torch.testing.assert_close(batched.folds[0].decision_scores, expected.folds[0].decision_scores)
    torch.testing.assert_close(batched.folds[0].predictions, expected.folds[0].predictions)
