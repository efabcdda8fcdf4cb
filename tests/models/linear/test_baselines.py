from dataclasses import replace

import numpy as np
import pytest
import torch
from sklearn import linear_model as sk

from neuromtl.fits import Fits, Split
from neuromtl.models.base import FeatureMatrix, Problem
from neuromtl.models.linear.ridge import ConRegression, ConRidge, Regression, Ridge
from neuromtl.models.linear.sparse import MKL, Centralized, ConLasso, Lasso, MixLasso
from neuromtl.models.solvers.sparse_solver import FLOORED, UNCONVERGED
from neuromtl.tasks import Task
from tests.models.regressions import create_regression, split_targets_by_task
from tests.studies import create_engine

TASKS = (Task("a", "continuous"), Task("b", "continuous"))
EXACT_SOLVER = {"relative": False, "standardize": False, "tolerance": 1e-11, "max_steps": 50_000}


def cross_validate(model, x, targets, tasks=TASKS, **settings):
    """Train every grid point of ``model`` on each of two folds."""
    grid, test = model.grid(), torch.arange(len(x)) % 4 == torch.tensor([[0], [1]])
    fits = Fits.from_splits(Split(~test_mask, test_mask) for test_mask in test.numpy()).take(
        torch.arange(2).repeat_interleave(len(grid))
    )
    values = {name: torch.tensor([point[name] for point in grid] * 2, dtype=torch.float64) for name in grid[0]}
    runner = create_engine(**settings)
    batch_problem = Problem(
        [FeatureMatrix(torch.tensor(x).to(runner.dtype))], targets[None], tasks, replace(fits, settings=values)
    )
    return batch_problem, model.train(batch_problem, runner)


def create_lasso(x, settings):
    return sk.Lasso(settings["gamma"] / len(x), tol=1e-13, max_iter=100_000)


def create_ridge(x, settings):
    return sk.Ridge(settings["alpha"] * x.var(0).sum())


def create_least_squares(x, settings):
    return sk.LinearRegression()


@pytest.mark.parametrize("feature_count", [12, 90])
@pytest.mark.parametrize(
    ("model", "create_reference"),
    [
        (Lasso(gamma=(40, 15), **EXACT_SOLVER), create_lasso),
        (ConLasso(gamma=(80, 30), **EXACT_SOLVER), create_lasso),
        (MixLasso(gamma=(80, 30), **EXACT_SOLVER), create_lasso),
        (Ridge(alpha=(0.1, 3)), create_ridge),
        (ConRidge(alpha=1), create_ridge),
        (Regression(), create_least_squares),
        (ConRegression(), create_least_squares),
    ],
    ids=lambda value: getattr(value, "name", ""),
)
def test_baselines_match_scikit_learn(model, create_reference, feature_count):
    x, y, task = create_regression((40, 30), feature_count)
    batch_problem, trained = cross_validate(model, x, split_targets_by_task(y, task))
    inputs = np.c_[x, np.eye(2)[task]] if model.pooling == "mixed" else x
    for fit, split in enumerate(batch_problem.fits.split.tolist()):
        train, expected = batch_problem.fits.splits.train[split].numpy(), np.empty(len(y))
        for rows in (task == 0, task == 1) if model.pooling == "none" else (task >= 0,):
            estimator = create_reference(inputs[rows & train], model.grid()[fit % len(model.grid())])
            expected[rows] = estimator.fit(inputs[rows & train], y[rows & train]).predict(inputs[rows])
        np.testing.assert_allclose(trained.scores[fit, : (~train).sum()], expected[~train], atol=1e-6)
        predicted = model.predict(trained.state(fit), torch.tensor(x))
        np.testing.assert_allclose(predicted[np.arange(len(y)), task], expected, atol=1e-6)


def test_standardised_ridge_matches_scikit_learn():
    x, y, _ = create_regression((40,), 60)
    x *= np.geomspace(0.1, 10, 60)
    batch_problem, trained = cross_validate(Ridge(alpha=1, standardize=True), x, torch.tensor(y)[:, None], TASKS[:1])
    for fit, train in enumerate(batch_problem.fits.splits.train.numpy()):
        scale = x[train].std(0)
        reference = sk.Ridge(60).fit(x[train] / scale, y[train])
        np.testing.assert_allclose(trained.scores[fit], reference.predict(x[~train] / scale))
        np.testing.assert_allclose(trained.state(fit)["weights"][0], reference.coef_ / scale)
        np.testing.assert_allclose(trained.state(fit)["intercept"], reference.intercept_)


def test_mkl_matches_the_multi_task_lasso_when_tasks_share_their_subjects():
    x, y, _ = create_regression((60,), 25)
    targets = np.c_[y, y + 2 * x[:, 9]]
    batch_problem, trained = cross_validate(MKL(gamma=30, **EXACT_SOLVER), x, torch.tensor(targets))
    train = batch_problem.fits.splits.train[0].numpy()
    reference = sk.MultiTaskLasso(30 / train.sum(), tol=1e-13).fit(x[train], targets[train])
    np.testing.assert_allclose(trained.state(0)["weights"], reference.coef_, atol=1e-6)


@pytest.mark.parametrize("model", [Lasso, ConLasso, MixLasso, MKL, Centralized])
def test_relative_gamma_is_a_fraction_of_the_gamma_that_zeroes_all_weights(model):
    x, y, task = create_regression((40, 30), 20)
    _, trained = cross_validate(
        model(gamma=(1.0001, 0.97), tolerance=1e-8), x, split_targets_by_task(y - 10 * task, task)
    )
    assert not trained.state(0)["weights"].any()
    assert trained.state(len(trained.scores) // 2 - 1)["weights"].any()


def test_a_batch_of_centralized_fits_equals_individual_fits_and_single_precision_agrees():
    x, y, task = create_regression((40, 30), 50)
    model = Centralized(gamma=(0.6, 0.3), coupling=(0, 1), tolerance=1e-10)
    batch_problem, batched = cross_validate(model, x, split_targets_by_task(y, task))
    for fit in range(len(batch_problem.fits)):
        individual = model.train(
            replace(batch_problem, fits=batch_problem.fits.take(torch.tensor([fit]))), create_engine()
        )
        np.testing.assert_allclose(individual.scores[0], batched.scores[fit], atol=1e-6)
    _, single = cross_validate(model, x, split_targets_by_task(y, task), precision="bf16-mixed")
    np.testing.assert_allclose(single.scores, batched.scores, atol=1e-4)
    assert not single.warning_masks[UNCONVERGED].any()
    assert (
        cross_validate(model.model_copy(update={"max_steps": 2}), x, split_targets_by_task(y, task))[1]
        .warning_masks[UNCONVERGED]
        .all()
    )


@pytest.mark.parametrize("model", [Centralized(gamma=0.3, coupling=1), MKL(gamma=0.3), ConRidge(alpha=1)])
def test_the_unit_of_a_score_does_not_change_a_binary_task(model):
    x, y, _ = create_regression((60,), 20)
    tasks = (Task("case", "binary"), Task("score", "continuous"))
    first, second = (
        cross_validate(model, x, torch.tensor(np.c_[y > np.median(y), unit * y]), tasks)[1].scores.view(2, -1, 2)
        for unit in (1, 100)
    )
    np.testing.assert_allclose(second, first * torch.tensor([1, 100]), rtol=1e-8)


def test_a_path_ends_at_the_residual_floor():
    x, y, task = create_regression((20, 20), 150)
    model = Centralized(gamma=(0.8, 0.03, 0.001), coupling=0, path_end=0)
    _, trained = cross_validate(model, x, split_targets_by_task(y, task))
    assert trained.warning_masks[FLOORED][:3].tolist() == [False, True, True]
    assert torch.equal(trained.state(2)["gamma"], trained.state(1)["gamma"])
    np.testing.assert_allclose(trained.scores[2], trained.scores[1])
