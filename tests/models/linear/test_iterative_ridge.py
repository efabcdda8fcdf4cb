from dataclasses import replace

import numpy as np
import pytest
import torch
from sklearn.linear_model import Ridge

from neuromtl import Design, load_model
from neuromtl.errors import InputError
from neuromtl.fits import Fits, Split, Splits
from neuromtl.models.base import FeatureMatrix, Problem
from neuromtl.models.engine import Engine
from neuromtl.models.linear import feature_operator, iterative_system, lanczos
from neuromtl.models.linear.centralized_ridge import UNCONVERGED_WARNING, CentralizedRidge
from neuromtl.models.linear.coupled_system import SourcePredictions
from neuromtl.models.linear.solver_cost import SystemSize, Workload, choose_solver
from neuromtl.study.fitting import selection
from neuromtl.tasks import Task
from tests.series import create_series_cohort
from tests.studies import create_engine, create_small_cohort, run_study

RANDOM = np.random.default_rng(0)
ROW_INDICES = np.arange(120)
X = RANDOM.standard_normal((120, 150)) / np.arange(1, 151) ** 0.5
TASKS = (Task("f", "continuous", "age"), Task("iq", "continuous", "iq"), Task("m", "continuous", "age"))
Y = X[:, :20] @ RANDOM.standard_normal((20, 3)) + RANDOM.standard_normal((120, 3)) + [0, 100, 5]
Y[70:, 0] = Y[::7, 1] = Y[:60, 2] = np.nan
SPLITS = [Split(index != ROW_INDICES % 4, ROW_INDICES >= 0) for index in range(2)]
ITERATIVE = CentralizedRidge(solver="iterative")


def create_problem(x=X, y=Y):
    """Return a fit for each split, permutation, alpha and coupling. Permutation 1 is unrelated to the features."""
    axes = [0.0, 1], [0.0, 1], [0.015, 4], [0, 0.6]
    split, permutation, alpha, coupling = torch.cartesian_prod(*map(torch.tensor, axes)).double().T
    zeros = torch.zeros(len(split), dtype=torch.long)
    settings = {"alpha": alpha, "coupling": coupling}
    fits = Fits(Fits.from_splits(SPLITS).splits, split.long(), zeros, permutation.long(), zeros, settings)
    targets = torch.tensor(np.stack([y, 2 * np.sin(y)]))
    return Problem([FeatureMatrix(torch.from_numpy(x))], targets, TASKS, fits)


@pytest.mark.parametrize(("offset", "feature_count"), [(1, 150), (1000, 150), (0, 5)])
def test_the_iterative_solver_equals_the_exact_one_on_memory_mapped_features(
    offset, feature_count, monkeypatch, tmp_path
):
    monkeypatch.setattr(feature_operator, "BLOCK_VALUES", 3 * feature_count)
    x = (X[:, :feature_count] + offset).astype(np.float32)
    np.save(tmp_path / "x.npy", x)
    problem = create_problem(np.load(tmp_path / "x.npy", mmap_mode="c"))
    reference_problem = create_problem(x.astype(float))
    actual = ITERATIVE.train(problem, Engine(memory=1e6))
    expected = CentralizedRidge().train(reference_problem, create_engine())
    tolerance = {"rtol": 0, "atol": 1e-3 * np.nanstd(Y, 0).min()}
    torch.testing.assert_close(actual.scores, expected.scores, **tolerance)
    assert not actual.warning_masks[UNCONVERGED_WARNING].any()
    for fit in (1, 13):
        predictions = [ITERATIVE.predict(trained.state(fit), torch.tensor(x)) for trained in (actual, expected)]
        torch.testing.assert_close(*predictions, **tolerance)
    torch.testing.assert_close(actual.column_weights(1, torch.tensor([1, 3])), actual.state(1)["weights"][:, [1, 3]])
    indices = torch.arange(len(problem.fits))
    torch.testing.assert_close(
        ITERATIVE.score_sources(problem, indices, Engine()),
        CentralizedRidge().score_sources(reference_problem, indices, create_engine()),
        **tolerance,
    )


def test_float32_rounding_is_refined_away_with_many_more_subjects_than_features():
    rng = np.random.default_rng(1)
    x = rng.standard_normal((4000, 4), dtype=np.float32)
    y = x.sum(1) + 2 * rng.standard_normal(len(x))
    problem = Problem.create_single_fit(
        torch.tensor(x), torch.tensor(y[:, None]), TASKS[:1], {"alpha": 1e-3, "coupling": 0}
    )
    trained = ITERATIVE.train(problem, Engine())
    # The summed variance of the features rounds to 4.
    expected = Ridge(4e-3).fit(x.astype(float), y).coef_
    np.testing.assert_allclose(trained.state(0)["weights"][0], expected, atol=1e-5)
    assert not trained.warning_masks[UNCONVERGED_WARNING].any()


def test_a_fit_ignores_its_test_subjects_that_other_fits_train_on():
    test_mask = ~SPLITS[0].train[:, None]
    problems = create_problem(), create_problem(np.where(test_mask, 3 * X + 1, X), np.where(test_mask, -50 * Y, Y))
    original, changed = (ITERATIVE.train(problem, create_engine()) for problem in problems)
    for fit in range(4):
        torch.testing.assert_close(changed.state(fit), original.state(fit), rtol=0, atol=1e-9)
    assert not torch.allclose(changed.state(8)["weights"], original.state(8)["weights"], atol=0.1)


def test_inner_fits_stop_earlier_within_a_fraction_of_the_targets_sd():
    problem = create_problem()
    splits = Splits(replace(split, test=~split.train, role="inner") for split in SPLITS)
    problem = replace(problem, fits=replace(problem.fits, splits=splits))
    scores = [model.train(problem, create_engine()).scores for model in (ITERATIVE, CentralizedRidge())]
    assert 1e-4 < (scores[0] - scores[1]).nan_to_num().abs().max() / np.nanstd(Y, 0).min() < 0.05


def test_a_constant_target_is_predicted_by_its_value():
    trained = ITERATIVE.train(create_problem(y=0 * Y), create_engine())
    assert not trained.scores.any() and not trained.warning_masks[UNCONVERGED_WARNING].any()


def test_fits_that_reach_the_iteration_limit_are_flagged(monkeypatch):
    monkeypatch.setattr(lanczos, "MAX_ITERATIONS", 2)
    assert ITERATIVE.train(create_problem(), create_engine()).warning_masks[UNCONVERGED_WARNING].all()


@pytest.mark.parametrize(
    ("subject_count", "permutation_count", "expected"),
    [(1000, 1, "exact"), (10_000, 1, "iterative"), (10_000, 1001, "exact"), (50_000, 1001, "iterative")],
)
def test_the_solver_is_chosen_by_the_size_of_the_study(subject_count, permutation_count, expected):
    workload = Workload(subject_count, 19_900, 11, 1, permutation_count, shares_features=True)
    assert choose_solver(workload, [SystemSize(subject_count, 1, 1, 7, 1)]) == expected


def test_pretrained_offsets_require_the_exact_solver():
    cohort = create_small_cohort()
    prior = torch.ones(len(cohort.tasks), 1)
    source = SourcePredictions(torch.zeros(len(cohort), 1), prior, torch.ones(1), prior == 0)
    workload = Workload(50_000, 19_900, 11, 1, 1, shares_features=True)
    assert CentralizedRidge().adapt_to_workload(cohort, workload).is_iterative
    assert not CentralizedRidge().attach_source_predictions(source).adapt_to_workload(cohort, workload).is_iterative
    with pytest.raises(InputError, match="cannot use a pretrained run"):
        ITERATIVE.attach_source_predictions(source).check(cohort)


def test_one_inner_split_keeps_families_whole_and_needs_enough_of_them(monkeypatch):
    cohort = create_small_cohort()
    cohort = replace(cohort, subjects=cohort.subjects.assign(group=ROW_INDICES // 2))
    design = Design(model=ITERATIVE)
    fold = design.cv.split(cohort, 0)[1]
    assert len(selection.create_inner_splits(cohort, design, fold)) == design.cv.inner_folds
    monkeypatch.setattr(selection, "MIN_HELD_OUT_GROUP_COUNT", 1)
    (split,) = selection.create_inner_splits(cohort, design, fold)
    assert ((split.train | split.test) == fold.train).all()
    assert not set(ROW_INDICES[split.train] // 2) & set(ROW_INDICES[split.test] // 2)


def test_a_study_with_one_inner_split_equals_the_exact_solver_on_that_split(monkeypatch, tmp_path):
    monkeypatch.setattr(selection, "MIN_HELD_OUT_GROUP_COUNT", 1)
    monkeypatch.setattr(iterative_system, "INNER_TOLERANCE_FACTOR", 1)
    cohort = create_series_cohort(200, target="case")
    signal = cohort.targets[:, 0] + np.random.default_rng(0).normal(0, 0.3, len(cohort))
    tasks = (*cohort.tasks, Task("score", "continuous"))
    cohort = replace(cohort, tasks=tasks, targets=np.column_stack([cohort.targets, signal]))
    keys = {"cv": {"name": "kfold", "folds": 2}, "stability": False, "permutations": 1}
    actual = run_study(cohort, Design(model=ITERATIVE, **keys), tmp_path / "iterative")
    monkeypatch.setattr(selection, "uses_iterative_solver", lambda design: True)
    expected = run_study(cohort, Design(**keys), tmp_path / "exact")
    predictions = [run.predictions.select_dtypes(float) for run in (actual, expected)]
    np.testing.assert_allclose(*predictions, atol=1e-3)
    assert actual.metrics()["inner_score"]["has_one_fold"]
    assert predictions[0]["upper"].count() == len(cohort)
    assert actual.metrics()["assessment"]["case"]["covariates"]["imaging_adds"]
    states = [load_model(run.path).fits[0]["state"] for run in (actual, expected)]
    torch.testing.assert_close(*states, rtol=0, atol=1e-3)
