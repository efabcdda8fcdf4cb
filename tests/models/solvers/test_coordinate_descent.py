"""Coordinate descent compared with the batched solver, and where a default path ends."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from numba.core.caching import CacheImpl, IndexDataCacheFile
from scipy.optimize import linprog
from sklearn import linear_model as sk

from neuromtl import CentralizedRegressor
from neuromtl.components import resolve_component
from neuromtl.kernels.numba_compilation import compiled
from neuromtl.models.base import FeatureMatrix, Problem
from neuromtl.models.linear.sparse import MKL, Centralized, ConLasso, Lasso, MixLasso
from neuromtl.models.solvers.coordinate_descent import descent
from neuromtl.models.solvers.coordinate_descent.backend import solve_path
from neuromtl.models.solvers.coordinate_descent.training_set import CentredTargets, TrainingSet
from neuromtl.models.solvers.options import SolverOptions
from neuromtl.models.solvers.path_driver import WIDE_FLOOR
from neuromtl.models.solvers.sparse_solver import FLOORED, UNCONVERGED, SparseSolver
from neuromtl.tasks import Task
from tests.models.linear.test_baselines import TASKS, cross_validate
from tests.models.regressions import compute_objective, create_regression, solve_with_cvxpy, split_targets_by_task
from tests.studies import create_engine

STRICT_CONVERGENCE = {"tolerance": 1e-10, "max_steps": 50_000}


@pytest.fixture
def use_batched_solver(monkeypatch):
    """Return a function that disables coordinate descent."""
    return lambda: monkeypatch.setattr(SolverOptions, "uses_coordinate_descent", lambda *_: False)


@pytest.mark.parametrize(
    ("model", "feature_count"),
    [
        (Centralized(gamma=(0.6, 0.2), coupling=(0, 0.3, 10), **STRICT_CONVERGENCE), 12),
        (Centralized(gamma=(0.6, 0.1, 0.02), coupling=(0, 1), **STRICT_CONVERGENCE), 60),
        (Centralized(gamma=(0.6, 0.1, 0.02), coupling=(0, 1), **STRICT_CONVERGENCE), 110),
        (Centralized(gamma=2, coupling=30, relative=False, standardize=False, **STRICT_CONVERGENCE), 60),
        (Centralized(gamma=(0.3, 0), coupling=(0, 1), **STRICT_CONVERGENCE), 8),
        (Centralized(gamma=(0.6, 0.2), penalty="paper", tolerance=1e-12, max_steps=50_000), 12),
        (MKL(gamma=(0.5, 0.1), **STRICT_CONVERGENCE), 60),
        (Lasso(gamma=(0.5, 0.1), **STRICT_CONVERGENCE), 60),
        (ConLasso(gamma=(0.5, 0.1), **STRICT_CONVERGENCE), 60),
        (MixLasso(gamma=(0.5, 0.1), **STRICT_CONVERGENCE), 60),
    ],
    ids=lambda value: getattr(value, "name", ""),
)
def test_coordinate_descent_equals_the_batched_solver(use_batched_solver, model, feature_count):
    x, y, task = create_regression((40, 24, 32), feature_count)
    x[:, 7] = 0.3
    tasks = (*TASKS, Task("c", "continuous"))
    cv_problem, trained = cross_validate(model, x, split_targets_by_task(y, task), tasks)
    use_batched_solver()
    reference = model.train(cv_problem, create_engine())
    torch.testing.assert_close(trained.scores, reference.scores, rtol=0, atol=1e-6, equal_nan=True)
    torch.testing.assert_close((trained.warning_masks, trained.nonzero), (reference.warning_masks, reference.nonzero))
    for fit in range(len(cv_problem.fits)):
        torch.testing.assert_close(trained.state(fit), reference.state(fit), rtol=1e-6, atol=1e-6)
        curve, reference_curve = (result.curves["objective"][fit] for result in (trained, reference))
        torch.testing.assert_close(curve[~curve.isnan()][-1], reference_curve[~reference_curve.isnan()][-1])


@pytest.mark.parametrize("coupling", [3, 300])
def test_the_batched_solver_reaches_the_optimum_of_cvxpy(use_batched_solver, coupling):
    use_batched_solver()
    data = create_regression((25, 30, 20), 30)
    model = CentralizedRegressor(2.0, coupling, standardize=False).fit(*data)
    assert compute_objective(model, *data) == pytest.approx(solve_with_cvxpy(*data, 2.0, coupling), rel=2e-6)


@pytest.mark.parametrize("tolerance", [1e-1, 1e-2, 1e-4])
def test_the_gap_bounds_the_distance_to_the_optimum(tolerance):
    data = create_regression((25, 30), 70)
    model = CentralizedRegressor(2.0, 20, standardize=False, tol=tolerance).fit(*data)
    assert model.dual_gap_ <= tolerance
    assert compute_objective(model, *data) * (1 - model.dual_gap_) <= solve_with_cvxpy(*data, 2.0, 20) * (1 + 1e-6)


def fit_reference_lasso(fraction, x, y):
    max_gamma = np.abs((y - y.mean()) @ x).max()
    return sk.Lasso(fraction * max_gamma / len(y), tol=1e-13, max_iter=100_000).fit(x, y).coef_


@pytest.mark.parametrize("solver", ["coordinates", "batched"])
def test_a_wide_path_ends_at_a_lasso_and_not_at_the_floor(use_batched_solver, solver):
    if solver == "batched":
        use_batched_solver()
    x, y, _ = create_regression((40,), 150, noise=4.0)
    model = Centralized(gamma=(0.8, 0.2, 0.001), coupling=0, standardize=False, **STRICT_CONVERGENCE)
    cv_problem, trained = cross_validate(model, x, torch.tensor(y)[:, None], TASKS[:1])
    assert not trained.warning_masks[FLOORED].any()
    train = cv_problem.fits.splits.train[0].numpy()
    for fit in (1, 2):
        expected = fit_reference_lasso(0.2 * WIDE_FLOOR, x[train], y[train])
        np.testing.assert_allclose(trained.state(fit)["weights"][0], expected, atol=1e-6)
    last = replace(cv_problem, fits=cv_problem.fits.take(torch.tensor([2])))
    torch.testing.assert_close(model.train(last, create_engine()).state(0), trained.state(2))
    single_fit = model.model_copy(update={"gamma": 0.001}).train(last, create_engine())
    expected = fit_reference_lasso(model.path_end, x[train], y[train])
    np.testing.assert_allclose(single_fit.state(0)["weights"][0], expected, atol=1e-6)


@pytest.mark.parametrize("solver", ["coordinates", "batched"])
def test_a_wide_path_continues_while_few_features_explain_the_target(use_batched_solver, solver):
    if solver == "batched":
        use_batched_solver()
    x = create_regression((120,), 150)[0]
    y = x[:, 0] - x[:, 1]
    model = Centralized(gamma=(0.5, 0.25, 0.06), coupling=0, standardize=False, **STRICT_CONVERGENCE)
    cv_problem, trained = cross_validate(model, x, torch.tensor(y)[:, None], TASKS[:1])
    train = cv_problem.fits.splits.train[0].numpy()
    for fit, fraction in enumerate([0.5 * WIDE_FLOOR, 0.25 * WIDE_FLOOR, model.path_end]):
        np.testing.assert_allclose(
            trained.state(fit)["weights"][0], fit_reference_lasso(fraction, x[train], y[train]), atol=1e-6
        )


def test_coupled_tasks_with_more_subjects_in_all_than_features_have_no_early_end():
    x, y, task = create_regression((40, 40), 45)
    truncated, full_path = (
        cross_validate(Centralized(gamma=0.01, coupling=(0, 1), path_end=end), x, split_targets_by_task(y, task))[1]
        for end in (0.03, 0)
    )
    assert not torch.equal(truncated.state(0)["weights"], full_path.state(0)["weights"])
    assert torch.equal(truncated.state(1)["weights"], full_path.state(1)["weights"])


@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("gamma", [0, 1e6])
@pytest.mark.parametrize("feature_count", [10, 200])
def test_the_estimator_refuses_non_finite_values(value, gamma, feature_count):
    x, y, task = create_regression((20, 20), feature_count)
    with pytest.raises(ValueError, match="Input y contains"):
        CentralizedRegressor().fit(x, np.r_[value, y[1:]], task)
    x[5, 4] = value
    with pytest.raises(ValueError, match="Input X contains"):
        CentralizedRegressor(gamma).fit(x, y, task)


def test_the_default_grid_raises_no_warning_on_wide_noise():
    x, _, task = create_regression((30, 16), 800)
    y = np.random.default_rng(0).normal(size=len(x))
    _, trained = cross_validate(Centralized(), x, split_targets_by_task(y, task), precision=32)
    assert not (trained.warning_masks[FLOORED] | trained.warning_masks[UNCONVERGED]).any()


def test_neither_threads_nor_test_subjects_change_a_fit_at_all():
    x, y, task = create_regression((40, 30), 90)
    model, thread_count = Centralized(), torch.get_num_threads()
    cv_problem, first = cross_validate(model, x, split_targets_by_task(y, task), precision=32)
    changed = cv_problem.matrices[0].base.clone()
    changed[cv_problem.fits.splits.test[0]] = 1e6
    torch.set_num_threads(3)
    try:
        second = model.train(replace(cv_problem, matrices=[FeatureMatrix(changed)]), create_engine(precision=32))
        assert torch.get_num_threads() == 3
    finally:
        torch.set_num_threads(thread_count)
    for fit in range(len(model.grid())):
        torch.testing.assert_close(first.state(fit), second.state(fit), rtol=0, atol=0)


def test_features_that_are_not_finite_never_pass_as_converged():
    x, y, task = create_regression((20, 20), 10)
    x[3, 4] = np.nan
    single_problem = Problem.create_single_fit(
        torch.tensor(x), split_targets_by_task(y, task), TASKS, {"gamma": 1.0, "coupling": 1.0}
    )
    solver = SparseSolver(single_problem, Centralized(relative=False).create_solver_options(allow_float32=False))
    solver.solve()
    assert not solver.results.converged.any()


def test_a_feature_that_is_constant_in_one_task_gets_no_weight_there():
    for seed in range(5):
        x, y, task = create_regression((30, 30), 6, seed)
        x[task == 1, 3] = 0.1
        assert CentralizedRegressor(0, 0).fit(x, y, task).coef_[1, 3] == 0


def test_a_constant_target_converges():
    x, y, task = create_regression((30, 30), 6)
    model = CentralizedRegressor().fit(x, np.full(len(y), 1234.567), task)
    assert model.converged_
    assert not model.coef_.any()


@pytest.mark.parametrize("names", [[0.0, np.nan], ["a", None]])
def test_missing_task_names_are_refused(names):
    x, y, task = create_regression((30, 30), 6)
    with pytest.raises(ValueError, match="task has missing values"):
        CentralizedRegressor().fit(x, y, np.array(names)[task])


@pytest.mark.parametrize("is_shared", [True, False])
def test_the_correlations_with_the_targets_equal_numpys(is_shared):
    x, y, task = create_regression((21, 14), 9)
    rows = [np.flatnonzero(task == index) for index in range(2)]
    targets = CentredTargets(TrainingSet(x, rows, True, is_shared), [y[indices] for indices in rows])
    expected = [np.abs((y[indices] - y[indices].mean()) @ x[indices]) / x.std(0) for indices in rows]
    np.testing.assert_allclose(targets.correlations, expected)


def test_a_stopped_path_abandons_its_fit():
    x, y, _ = create_regression((30,), 60)
    targets = CentredTargets(TrainingSet(x, [np.arange(30)], True), [y])
    (fit,) = solve_path(targets, Centralized().create_solver_options(True), [0.3], 0, is_cancelled=lambda: True)
    assert not fit.converged
    assert fit.step_count == 0


def test_a_full_disk_only_disables_the_cache(monkeypatch):
    def raise_disk_full(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(IndexDataCacheFile, "save", raise_disk_full)
    assert compiled(lambda number: number + 2)(2) == 4


def test_loops_compile_where_no_cache_can_be_written(monkeypatch):
    monkeypatch.setattr(CacheImpl, "_locator_classes", [])
    assert compiled(lambda number: number + 1)(2) == 3


@pytest.mark.parametrize(("sizes", "coupling"), [((30,), 0), ((25, 30), 0.01), ((25, 30), 3), ((20, 15, 25), 1)])
def test_newton_steps_reach_the_optimum_of_cvxpy(monkeypatch, sizes, coupling):
    monkeypatch.setattr(descent, "MIN_SWEEPS_BEFORE_NEWTON", 0)
    monkeypatch.setattr(descent, "SWEEPS_PER_ROW_BEFORE_NEWTON", 0)
    data = create_regression(sizes, 70)
    model = CentralizedRegressor(2.2, coupling, standardize=False, max_iter=1000).fit(*data)
    assert model.converged_
    assert (np.diff(model.objective_history_) <= 0).all()
    assert compute_objective(model, *data) == pytest.approx(solve_with_cvxpy(*data, 2.2, coupling), rel=2e-6)


def test_a_fit_that_interpolates_converges_to_basis_pursuit():
    x, y, _ = create_regression((40,), 300)
    model = CentralizedRegressor(0.001, standardize=False, tol=1e-8, max_iter=2000).fit(x, y)
    centred = x - x.mean(0)
    signed_parts = linprog(np.ones(600), A_eq=np.c_[centred, -centred][1:], b_eq=(y - y.mean())[1:]).x
    assert model.converged_
    np.testing.assert_allclose(model.coef_[0], signed_parts[:300] - signed_parts[300:], atol=1e-3)


def test_the_papers_grid_converges_with_more_features_than_subjects():
    x, y, task = create_regression((30, 24), 200)
    model = resolve_component("model", "centralized_paper")
    assert (
        not cross_validate(model, x, split_targets_by_task(y, task), precision=32)[1].warning_masks[UNCONVERGED].any()
    )
