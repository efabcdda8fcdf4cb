import numpy as np
import pytest

from neuromtl.data.sources.synthetic import Synthetic


def test_the_weights_are_as_sparse_as_the_paper_says():
    weights = Synthetic(dataset=1).weights()
    assert weights.shape == (30, 400)
    assert (~weights.any(axis=0)).sum() == 80
    assert (np.count_nonzero(weights, axis=1) == 128).all()
    assert 4.9 < np.abs(weights).max() <= 5


@pytest.mark.parametrize("relatedness", [0, 0.3, 0.7, 1])
def test_relatedness_is_the_correlation_between_tasks(relatedness):
    weights = Synthetic(dataset=2, relatedness=relatedness).weights()
    assert np.corrcoef(weights)[np.triu_indices(50, 1)].mean() == pytest.approx(relatedness, abs=0.03)
    assert np.count_nonzero(weights) / weights.size == pytest.approx(0.32, abs=0.01)
    assert (weights == weights[0]).all() == (relatedness == 1)


def test_each_subject_has_one_target_from_its_tasks_weights():
    source = Synthetic(tasks=3, features=30)
    cohort = source.load()
    assert (cohort.edges.shape, cohort.edges.dtype, cohort.regions) == ((3000, 30), np.float32, None)
    assert [task.name for task in cohort.tasks] == ["task1", "task2", "task3"]
    assert (np.isfinite(cohort.targets).sum(axis=1) == 1).all()
    noise = cohort.targets - cohort.edges @ source.weights().T
    np.testing.assert_allclose(np.nanvar(noise, axis=0), 10, rtol=0.15)


def test_the_seed_determines_the_data():
    first, repeated, other = (Synthetic(subjects=5, features=10, seed=seed).load() for seed in (0, 0, 1))
    np.testing.assert_array_equal(first.targets, repeated.targets)
    assert not np.array_equal(first.edges, other.edges)
