from dataclasses import replace

import cvxpy as cp
import numpy as np
import pytest
import torch
from sklearn.linear_model import Ridge

from neuromtl import Design, load_model
from neuromtl.errors import InputError
from neuromtl.fits import Fits, Split
from neuromtl.models.base import FeatureMatrix, Problem
from neuromtl.models.linear import centralized_ridge, dual_ridge
from neuromtl.models.linear.centralized_ridge import CentralizedRidge
from neuromtl.models.linear.coupled_system import SourcePredictions
from neuromtl.tasks import Task
from tests.series import create_series_cohort
from tests.studies import create_engine, create_small_cohort, run_study

RANDOM = np.random.default_rng(0)
X, ROW_INDICES = RANDOM.standard_normal((48, 60)) + 3, np.arange(48)
TASKS = (Task("f", "continuous", "age"), Task("m", "continuous", "age"), Task("iq", "continuous", "iq"))
Y = X[:, :20] @ RANDOM.standard_normal((20, 3)) + [0, 5, 100]
# Subjects 20 to 23 are in both of the coupled tasks.
Y[24:, 0] = Y[:20, 1] = Y[::7, 2] = np.nan
TRAIN_MASK = ROW_INDICES % 4 > 0
#: The variance of the 60 features, rounded to a power of two.
PENALTY_UNIT = 64


@pytest.fixture(params=[0, 1.1], ids=["shared inverse", "per-fit inverse"])
def inverse_mode(request, monkeypatch):
    monkeypatch.setattr(dual_ridge, "MIN_DOWNDATE_FRACTION", request.param)


def solve_splits(splits, coupling=0.6, y=Y, tasks=TASKS, groups=None, source_predictions=None):
    fits = Fits.from_splits(splits, {"alpha": 0.3, "coupling": coupling})
    problem = Problem([FeatureMatrix(torch.tensor(X))], torch.tensor(y)[None], tasks, fits, groups=groups)
    trained, scores = (
        CentralizedRidge().attach_source_predictions(source_predictions).train(problem, create_engine()),
        np.full((len(fits), *y.shape), np.nan),
    )
    for fit in range(len(fits)):
        subject, task = problem.get_prediction_indices(fit)
        scores[fit, subject, task] = trained.scores[fit, : len(task)]
    return scores, trained


def test_the_solution_minimises_the_centralized_objective(inverse_mode):
    centre, deviation, intercept, (scores, trained) = (
        cp.Variable(60),
        cp.Variable((2, 60)),
        cp.Variable(2),
        solve_splits([Split(TRAIN_MASK, ~TRAIN_MASK)]),
    )
    rows = [TRAIN_MASK & ~np.isnan(Y[:, task]) for task in range(3)]
    errors = sum(cp.sum_squares(Y[rows[t], t] - X[rows[t]] @ (centre + deviation[t]) - intercept[t]) for t in range(2))
    cp.Problem(
        cp.Minimize(errors + 0.3 * PENALTY_UNIT * (cp.sum_squares(centre) / 0.6 + cp.sum_squares(deviation) / 0.4))
    ).solve()
    uncoupled = Ridge(0.3 * PENALTY_UNIT).fit(X[rows[2]], Y[rows[2], 2])
    state = trained.state(0)
    np.testing.assert_allclose(state["weights"], [*(centre.value + deviation.value), uncoupled.coef_], atol=1e-6)
    np.testing.assert_allclose(state["intercept"], [*intercept.value, uncoupled.intercept_], atol=1e-5)
    test_mask = ~np.isnan(scores[0])
    np.testing.assert_allclose(scores[0][test_mask], CentralizedRidge().predict(state, torch.tensor(X))[test_mask])


@pytest.mark.parametrize("groups", [ROW_INDICES, ROW_INDICES // 3, np.minimum(ROW_INDICES % 23, 17)])
def test_closed_form_held_out_errors_equal_explicit_refits(groups, inverse_mode):
    (closed_form,), _ = solve_splits([Split(TRAIN_MASK, TRAIN_MASK, role="inner")], groups=torch.tensor(groups))
    refits, _ = solve_splits(
        [
            Split(TRAIN_MASK & (groups != group), TRAIN_MASK & (groups == group))
            for group in np.unique(groups[TRAIN_MASK])
        ]
    )
    np.testing.assert_allclose(closed_form, np.fmax.reduce(refits), atol=1e-9)


def test_a_held_out_class_is_scored_against_one_mean():
    y, tasks = (Y[:, 2:] > np.nanmedian(Y[:, 2])) + 0 * Y[:, 2:], (Task("case", "binary"),)
    observed_mask = TRAIN_MASK & ~np.isnan(y[:, 0])
    (closed_form,), _ = solve_splits([Split(TRAIN_MASK, TRAIN_MASK, role="inner")], y=y, tasks=tasks)
    for row in ROW_INDICES[observed_mask][:5]:
        refit_mask = observed_mask & (row != ROW_INDICES)
        refit = Ridge(0.3 * PENALTY_UNIT).fit(X[refit_mask], y[refit_mask, 0]).predict(X[[row]])[0]
        assert closed_form[row, 0] == pytest.approx(refit - y[refit_mask].mean() + y[observed_mask].mean())


def test_borrowed_scores_are_a_prior_for_the_matching_task(inverse_mode):
    scores = torch.tensor(np.nan_to_num(Y[:, [2, 0]], nan=100) + RANDOM.standard_normal((48, 2)))
    prior = torch.tensor([[0, 0], [0, 0], [0.9, 0]], dtype=torch.float64)
    source_predictions = SourcePredictions(scores, prior, torch.tensor([0.1, 0.05]).double(), prior == 0)
    (actual,), trained = solve_splits(
        [Split(TRAIN_MASK, ~TRAIN_MASK)], coupling=0.0, source_predictions=source_predictions
    )
    state, test_mask = trained.state(0), ~np.isnan(actual)
    predicted = CentralizedRidge().predict(state, torch.tensor(X)) + scores @ state["lent"].T
    np.testing.assert_allclose(actual[test_mask], predicted[test_mask])
    assert 0.5 < state["lent"][2, 0] <= 0.9 and state["lent"][2, 1] == 0
    rows, prior = TRAIN_MASK & ~np.isnan(Y[:, 2]), (scores[:, 0] * state["lent"][2, 0]).numpy()
    np.testing.assert_allclose(
        Ridge(0.3 * PENALTY_UNIT).fit(X[rows], (Y[:, 2] - prior)[rows]).predict(X) + prior, predicted[:, 2]
    )


@pytest.mark.parametrize(("sign", "low", "high"), [(1, 0.8, 1), (-1, 0, 0.1)])
def test_coupling_is_selected_only_where_tasks_agree(sign, low, high, tmp_path):
    cohort = create_small_cohort(subjects=120, dead_fraction=0)
    signal = cohort.edges[:, ::3].sum(1) - cohort.edges[:, 1::3].sum(1)
    targets = np.where(np.arange(120)[:, None] % 2 == [0, 1], signal[:, None] * [1, sign], np.nan)
    design = Design("pearson", cv={"name": "kfold", "folds": 4}, stability=False)
    selection = run_study(replace(cohort, tasks=TASKS[:2], targets=targets), design, tmp_path).table("selection.tsv")
    selected = selection[selection["chosen"]]
    assert low <= selected["coupling"].mean() <= high
    assert selected.groupby("fold")[["alpha", "coupling"]].nunique().max(axis=None) == 1


@pytest.mark.parametrize(
    ("keys", "is_closed_form"),
    [
        ({}, True),
        ({"cv": "site"}, False),
        ({"features": {"name": "log_views", "combat": True, "keep": [], "confounds": ["motion"]}}, False),
    ],
)
def test_a_study_recovers_the_signal_and_saves_no_subjects_features(keys, is_closed_form, tmp_path):
    design = Design(**{"cv": {"name": "kfold", "folds": 3}, **keys}, permutations=19)
    run = run_study(create_series_cohort(160, target="case"), design, tmp_path)
    metrics = run.metrics()
    assert metrics["inner_score"]["leaves_out"] == is_closed_form
    assert metrics["permutations"]["case"]["p"] == 0.05
    assert metrics["assessment"]["case"]["covariates"]["imaging_adds"]
    assert run.edges["p_corrected"].min() == 0.05 and len(run.edges) == 91
    assert [fit["state"]["weights"].shape[0] for fit in load_model(tmp_path).fits] == [1]


def test_a_cohort_whose_gram_matrix_exceeds_memory_is_refused_before_training(monkeypatch, tmp_path):
    monkeypatch.setattr(centralized_ridge, "get_physical_memory", lambda: 1e5)
    with pytest.raises(InputError, match="for 120 subjects, and this machine has"):
        run_study(create_small_cohort(), Design(), tmp_path / "run")
    assert not (tmp_path / "run").exists()
