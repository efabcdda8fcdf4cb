import numpy as np
import pytest
import torch
from sklearn.exceptions import ConvergenceWarning

from neuromtl import CentralizedRegressor, centralized_objective
from neuromtl.models.solvers.proximal.proximal_steps import _solve_common_update
from tests.models.regressions import (
    compute_objective,
    create_regression,
    run_algorithm_1,
    solve_with_cvxpy,
    split_targets_by_task,
)
from tests.paths import SHARED_DATA

pytestmark = pytest.mark.filterwarnings("error::sklearn.exceptions.ConvergenceWarning")


def fit_regressor(data, **settings):
    return CentralizedRegressor(**{"standardize": False, **settings}).fit(*data)


@pytest.mark.parametrize("coupling", [0, 3, 300])
@pytest.mark.parametrize(
    ("sizes", "feature_count", "gamma"),
    [((60, 45), 15, 0.7), ((25, 30), 70, 2.2), ((30, 40, 35, 50, 25), 12, 1), ((22,) * 5, 40, 2)],
)
def test_squared_reaches_the_optimum_of_cvxpy(sizes, feature_count, gamma, coupling):
    data = create_regression(sizes, feature_count, seed=feature_count)
    model = fit_regressor(data, gamma=gamma, coupling=coupling)
    optimum = solve_with_cvxpy(*data, gamma, coupling)
    assert not model.at_residual_floor_
    assert compute_objective(model, *data) == pytest.approx(optimum, rel=2e-6)
    assert model.objective_history_[-1] * (1 - model.dual_gap_) <= optimum * (1 + 1e-7)
    assert 0 < np.count_nonzero(model.coef_) < model.coef_.size


@pytest.mark.skipif(not SHARED_DATA.exists(), reason="needs the real cohorts")
def test_squared_reaches_the_optimum_on_real_connectomes():
    archive = np.load(SHARED_DATA / "ds000228_basc064.npz")
    scans = np.split(archive["series"].astype(float), np.cumsum(archive["lengths"])[:-1])
    x = np.array([np.corrcoef(scan[:, :24].T)[np.triu_indices(24, 1)] for scan in scans])
    rows = {
        row[0]: row for row in np.loadtxt(SHARED_DATA / "phenotypes/ds000228_participants.tsv", str, delimiter="\t")
    }
    age, sex = np.array([rows[name][[1, 4]] for name in archive["names"]]).T
    data = (x - x.mean(0)) / x.std(0), age.astype(float), (sex == "M").astype(int)
    assert compute_objective(fit_regressor(data, gamma=1.5, coupling=70), *data) == pytest.approx(
        solve_with_cvxpy(*data, 1.5, 70), rel=2e-6
    )


def test_without_coupling_each_task_is_skglms_square_root_lasso(interpreted_skglm):
    from skglm.experimental import SqrtLasso

    x, y, task = data = create_regression((70, 50), 30)
    model = fit_regressor(data, gamma=1.5, coupling=0, tol=1e-10)
    for t in range(2):
        task_x = x[task == t]
        peer = SqrtLasso(alpha=1.5, tol=1e-10).fit(task_x - task_x.mean(0), y[task == t])
        np.testing.assert_allclose(model.coef_[t], peer.coef_, atol=1e-6)


@pytest.mark.parametrize(("penalty", "coupling"), [("squared", 1e7), ("squared", 1e10), ("paper", 1e5)])
@pytest.mark.parametrize("sizes", [(40, 50), (30,) * 5])
def test_huge_coupling_gives_equal_weights(sizes, penalty, coupling):
    model = fit_regressor(create_regression(sizes, 12), gamma=1, coupling=coupling, penalty=penalty, tol=1e-4)
    assert np.abs(model.common_coef_).max() > 0.5
    assert np.abs(model.specific_coef_).max() < 1e-4


def test_the_common_update_solves_its_equation():
    generator = torch.Generator().manual_seed(0)
    point, target = torch.randn(2, 5, 7, 50, generator=generator, dtype=torch.float64)
    threshold, fraction = torch.rand(2, 5, 7, 1, generator=generator, dtype=torch.float64)
    update = _solve_common_update(point, target, threshold, fraction)
    updated = target + fraction * update
    torch.testing.assert_close((updated - updated.clamp(-threshold, threshold) - point).mean(0, keepdim=True), update)


def test_gamma_above_its_maximum_gives_zeros():
    x, y, task = data = create_regression((40, 50), 60)
    centred = [y[task == t] - y[task == t].mean() for t in range(2)]
    max_gamma = max(np.abs(x[task == t].T @ r).max() / np.linalg.norm(r) for t, r in enumerate(centred))
    zero_model = fit_regressor(data, gamma=max_gamma * 1.0001, coupling=50)
    assert not zero_model.coef_.any()
    np.testing.assert_allclose(zero_model.intercept_, [y[task == t].mean() for t in range(2)])
    assert fit_regressor(data, gamma=max_gamma * 0.99, coupling=50).coef_.any()


@pytest.mark.parametrize("unit", [1e-6, 365.25])
def test_rescaling_y_rescales_the_solution(unit):
    x, y, task = create_regression((40, 50), 60)
    first, second = (fit_regressor((x, y * scale, task), gamma=1.5, coupling=40, tol=1e-10) for scale in (1, unit))
    np.testing.assert_allclose(second.coef_ / unit, first.coef_, atol=1e-7)


def test_standardising_equals_fitting_scaled_features_and_ignores_a_constant_one():
    x, y, task = create_regression((40, 50), 20)
    x *= np.geomspace(1e-3, 1e3, 20)
    scaled = fit_regressor((x / x.std(0), y, task), coupling=40, tol=1e-10)
    model = fit_regressor((np.c_[x, np.full(90, 0.1)], y, task), coupling=40, tol=1e-10, standardize=True)
    np.testing.assert_allclose(model.coef_[:, :-1] * x.std(0), scaled.coef_, atol=1e-7)
    assert not model.coef_[:, -1].any()


@pytest.mark.parametrize("penalty", ["squared", "paper"])
def test_gradients_reach_every_argument(penalty):
    x, y, task = create_regression((6, 5, 4), 3)
    train = torch.arange(15) % 5 != torch.tensor([[0], [1]])
    weights = torch.tensor(np.random.default_rng(0).normal(size=(2, 3, 3)))
    inputs = [
        t.double().requires_grad_() for t in (weights, torch.tensor(x), torch.tensor([0.5, 2]), torch.tensor([3.0, 1]))
    ]

    def evaluate_objective(w, x, gamma, coupling):
        return centralized_objective(w, x, split_targets_by_task(y, task), gamma, coupling, penalty, train=train)

    assert torch.autograd.gradcheck(evaluate_objective, inputs)
    single_fit = centralized_objective(
        weights[1], torch.tensor(x)[train[1]], split_targets_by_task(y, task)[train[1]], 2, 1, penalty
    )
    torch.testing.assert_close(evaluate_objective(*inputs)[1], single_fit)


@pytest.mark.parametrize("penalty", ["squared", "paper"])
def test_gradients_are_finite_at_zero_residual_and_zero_distance(penalty):
    x = torch.eye(4, dtype=torch.float64, requires_grad=True)
    weights = torch.arange(4.0, dtype=torch.float64).repeat(2, 1).requires_grad_()
    centralized_objective(weights, x, weights.detach().T, 1.0, 1.0, penalty).backward()
    assert weights.grad.isfinite().all()
    assert x.grad.isfinite().all()


@pytest.mark.parametrize(("sizes", "unit"), [((60, 45), 1), ((40, 50, 45), 1), ((60, 45), 0.03)])
def test_paper_reaches_the_objective_of_algorithm_1(sizes, unit):
    x, y, task = create_regression(sizes, 10, seed=3)
    model = fit_regressor((x, unit * y, task), gamma=0.8, penalty="paper", tol=1e-7)
    assert (np.diff(model.objective_history_) <= 1e-13 * model.objective_history_[0]).all()
    expected = run_algorithm_1(x, unit * y, task, 0.8, np.zeros_like(model.coef_))
    assert compute_objective(model, x, unit * y, task) == pytest.approx(expected, rel=1e-5)
    distance = np.linalg.norm(model.specific_coef_, axis=1)
    errors = np.bincount(task, (unit * y - model.predict(x, task)) ** 2)
    np.testing.assert_allclose(model.alpha_, 0.5 / np.sqrt(errors + distance), rtol=1e-5)
    np.testing.assert_allclose(model.beta_, 0.5 / distance)


@pytest.mark.parametrize("penalty", ["squared", "paper"])
def test_zero_residuals_and_identical_tasks_stay_stable(penalty):
    x, y, _ = create_regression((20,), 60)
    model = fit_regressor((np.r_[x, x], np.r_[y, y], np.repeat([0, 1], 20)), gamma=0.3, penalty=penalty, tol=1e-4)
    assert model.at_residual_floor_
    np.testing.assert_allclose(model.coef_[0], model.coef_[1], atol=1e-6)
    assert model.score(x, y, np.zeros(20, int)) > 0.999


def test_without_a_penalty_it_is_least_squares():
    x, y, _ = create_regression((50,), 8)
    expected = np.linalg.lstsq(np.c_[x, np.ones(50)], y, rcond=None)[0]
    np.testing.assert_allclose(fit_regressor((x, y), gamma=0, tol=1e-9).coef_[0], expected[:-1], atol=1e-6)


def test_an_unconverged_fit_warns():
    with pytest.warns(ConvergenceWarning, match="relative gap"):
        assert not fit_regressor(create_regression((25, 30), 70), max_iter=3).converged_


def test_working_sets_reach_the_optimum_with_many_features():
    data = create_regression((20, 16), 2100)
    model = fit_regressor((data[0].astype(np.float32), *data[1:]), gamma=3.0, coupling=20)
    assert compute_objective(model, *data) == pytest.approx(solve_with_cvxpy(*data, 3.0, 20), rel=1e-5)
    assert model.coef_.any()
