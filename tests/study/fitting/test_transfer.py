"""Transfer between targets, against explicit refits and scikit-learn's Gaussian processes."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import ConstantKernel, DotProduct
from sklearn.linear_model import Ridge

from neuromtl import Cohort, Design, load_model
from neuromtl.fits import Fits, Split
from neuromtl.models.base import FeatureMatrix, Problem
from neuromtl.models.linear.centralized_ridge import CentralizedRidge
from neuromtl.models.linear.transfer import fit_transfer
from neuromtl.study.fitting.chunks import read_inputs, run_within_memory
from neuromtl.study.preparation import prepare_study
from neuromtl.study.work_units import Study
from neuromtl.tasks import Task
from tests.studies import EXACT_TRAINER, compute_predictions, create_engine, run_study


def create_related_cohort(seed=0, subject_count=200):
    """Return a cohort whose rare score, diagnosis and three stages follow the factor that ``common`` measures."""
    generator = np.random.default_rng(seed)
    x = generator.standard_normal((subject_count, 40))
    factor = x @ generator.standard_normal(40) / 40**0.5
    noisy = factor[:, None] + 0.4 * generator.standard_normal((subject_count, 4))
    indices = np.arange(subject_count)
    table = pd.DataFrame(
        {
            "subject": indices,
            "fold": indices // 2 % 4,
            "half": np.where(indices % 2, "a", "b"),
            "common": 100 + 15 * noisy[:, 0],
            "rare": np.where(indices % 5 == 0, 7 - noisy[:, 1], np.nan),
            "case": np.where(indices % 3 == 0, np.where(noisy[:, 2] > 0, "yes", "no"), None),
            "stage": np.where(indices % 3 == 1, np.array(list("xyz"))[np.digitize(noisy[:, 3], [-0.5, 0.5])], None),
        }
    )
    tasks = [
        {"name": "common", "column": "common"},
        {"name": "rare", "column": "rare"},
        {"name": "case", "column": "case", "cases": ["yes"]},
        {"name": "stage", "column": "stage", "classes": list("xyz")},
    ]
    return Cohort.from_arrays(x, table, tasks=tasks)


def create_design(**keys):
    cv = {"name": "column", "column": "fold"}
    return Design(**{"features": "pearson", "cv": cv, "trainer": EXACT_TRAINER, "stability": False, **keys})


def test_the_transfer_term_is_a_gaussian_process_averaged_by_its_evidence():
    generator = np.random.default_rng(0)
    sources = generator.standard_normal((30, 3))
    single_task = generator.standard_normal(30)
    y = 5 + single_task + 0.4 * sources[:, 0] + generator.standard_normal(30)
    arguments = [sources[None], [[1.0, 2.0, 0.0]], [[0.01] * 3, [0.3] * 3], [[True] * 3], y[None, :, None]]
    transfer = fit_transfer(
        *(torch.tensor(np.array(part)) for part in arguments),
        torch.tensor(single_task)[None, :, None],
        torch.arange(30),
    )
    x = (sources - sources.mean(0)) * [1, 2, 0]
    residuals = (y - single_task - (y - single_task).mean()) / y.std()
    processes = [
        GaussianProcessRegressor(
            ConstantKernel(variance) * DotProduct(0, "fixed"), alpha=residuals.var(), optimizer=None
        ).fit(x, residuals)
        for variance in (0.01, 0.3)
    ]
    evidence = np.exp([process.log_marginal_likelihood_value_ for process in processes])
    expected = y.std() * np.average([process.predict(x) for process in processes], 0, evidence)
    np.testing.assert_allclose(
        sources @ transfer.weights[0, 0].numpy() + float(transfer.intercept), expected, atol=1e-9
    )


def test_a_sources_scores_equal_refits_without_each_family():
    generator = np.random.default_rng(0)
    x = generator.standard_normal((24, 16))
    y = x[:, 0] + generator.standard_normal(24)
    y[[0, 1, 2]] = np.nan
    groups = np.arange(24) // 2
    train_mask = np.arange(24) < 20
    fits = Fits.from_splits([Split(train_mask, train_mask, role="inner")], {"alpha": 0.5, "coupling": 0})
    targets = torch.tensor(y)[None, :, None]
    problem = Problem(
        [FeatureMatrix(torch.tensor(x))], targets, (Task("y", "continuous"),), fits, groups=torch.tensor(groups)
    )
    scores = CentralizedRidge().score_sources(problem, torch.tensor([0]), create_engine())[0, :, 0]
    expected = np.zeros(24)
    # Subject 2 lacks the target, but has a relative who does not.
    for subject in (0, 1, *range(3, 20)):
        rows = train_mask & ~np.isnan(y) & (groups != groups[subject])
        expected[subject] = Ridge(0.5 * 16).fit(x[rows], y[rows]).predict(x[[subject]])[0] - y[rows].mean()
    np.testing.assert_allclose(scores, expected, atol=1e-9)


@pytest.mark.parametrize("cv", [{"name": "column", "column": "fold"}, {"name": "kfold", "folds": 4}])
def test_rare_targets_gain_and_single_task_is_the_model_without_sharing(cv):
    cohort = create_related_cohort()
    shared = compute_predictions(cohort, create_design(cv=cv))
    alone = compute_predictions(cohort, create_design(cv=cv, model=CentralizedRidge(sharing=0)))
    assert "single_task" not in alone
    np.testing.assert_allclose(shared["single_task"], alone["prediction"], atol=1e-9)
    np.testing.assert_allclose(shared["decision_score_single_task"], alone["decision_score"], atol=1e-9)
    errors = [(table["prediction"] - table["target"]).pow(2).groupby(table["task"]).mean() for table in (shared, alone)]
    ratios = errors[0] / errors[1]
    assert ratios["rare"] < 0.85 and (ratios[["case", "stage"]] < 1).all()


@pytest.mark.parametrize("is_coupled", [False, True])
def test_the_saved_model_repeats_the_test_predictions(is_coupled, tmp_path):
    cohort = create_related_cohort()
    if is_coupled:
        second = np.where(cohort.columns["half"] == "a", cohort.targets[:, 0] + 20, np.nan)
        targets = np.column_stack([cohort.targets, second])
        targets[~np.isnan(second), 0] = np.nan
        tasks = (*cohort.tasks, replace(cohort.tasks[0], name="second"))
        cohort = replace(cohort, tasks=tasks, targets=targets, eligible=None)
    run = run_study(cohort, create_design(cv={"name": "holdout", "column": "fold", "test": 0}), tmp_path)
    predicted = load_model(tmp_path).predict(cohort.edges).to_numpy()
    test_mask = (cohort.columns["fold"] == "0").to_numpy()
    table = run.predictions
    for index, task in enumerate(cohort.tasks):
        rows = table[(table["task"] == task.name) & (table["class"].fillna("") == task.label)]
        np.testing.assert_allclose(
            rows["prediction"], predicted[test_mask & ~np.isnan(cohort.targets[:, index]), index], atol=1e-8
        )
    assert not np.allclose(table["prediction"], table["single_task"])


@pytest.mark.parametrize("keys", [{"permutations": 2}, {"features": {"name": "pearson", "confounds": ["age"]}}])
def test_a_test_subjects_other_targets_do_not_change_its_predictions(keys):
    cohort = create_related_cohort()
    cohort.subjects["age"] = np.arange(len(cohort)) % 7 + 10.0
    test_mask = (cohort.columns["fold"] == "0").to_numpy()
    targets = cohort.targets.copy()
    targets[test_mask, 0] = targets[test_mask, 0][::-1] * 2
    targets[np.flatnonzero(test_mask)[::5], 2] = np.nan
    before, after = (
        compute_predictions(replace(cohort, targets=values), create_design(**keys)).query("task == 'rare'")
        for values in (cohort.targets, targets)
    )
    columns = ["prediction", "decision_score", "single_task"]
    changed_mask = ~np.isclose(before[columns], after[columns], rtol=0, atol=1e-9).all(1)
    assert changed_mask.tolist() == (before["fold"] != "0").tolist()


def test_batches_of_permutations_give_the_scores_of_one_batch():
    cohort, design, splits = prepare_study(create_related_cohort(), create_design(permutations=5), None)
    engine = create_engine()
    targets = Study(cohort, design, splits).targets
    arguments = cohort, read_inputs(cohort, design, engine), targets, design, splits[1:2]
    expected, batched = (run_within_memory(*arguments, replace(engine, memory=memory)) for memory in (1e9, 1e6))
    assert batched.fit_count == expected.fit_count
    torch.testing.assert_close(batched.folds[0].decision_scores, expected.folds[0].decision_scores)


def test_targets_with_few_missing_values_are_fitted_as_if_alone():
    generator = np.random.default_rng(0)
    x = generator.standard_normal((40, 16))
    y = x[:, :2] + generator.standard_normal((40, 2))
    y[:5, 0] = y[5:8, 1] = np.nan
    train_mask = np.arange(40) < 34
    fits = Fits.from_splits([Split(train_mask, ~train_mask)], {"alpha": 0.5, "coupling": 0})
    tasks = (Task("a", "continuous"), Task("b", "continuous"))
    problem = Problem([FeatureMatrix(torch.tensor(x), is_shared=True)], torch.tensor(y)[None], tasks, fits)
    scores = CentralizedRidge().train(problem, create_engine()).scores.view(6, 2)
    for target, task_scores in zip(y.T, scores.T, strict=True):
        rows = train_mask & ~np.isnan(target)
        expected = Ridge(0.5 * 16).fit(x[rows], target[rows]).predict(x[~train_mask])
        np.testing.assert_allclose(task_scores, expected, atol=1e-9)
