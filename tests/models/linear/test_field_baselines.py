"""CPM against a reference loop, and the other baselines against scikit-learn and NumPy."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy import stats
from sklearn.kernel_ridge import KernelRidge as SklearnKernelRidge
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.preprocessing import KernelCenterer
from sklearn.svm import SVC, SVR

from neuromtl.data.views.connectivity import to_edges, to_matrices
from neuromtl.errors import InputError
from neuromtl.features.partial import Partial
from neuromtl.models.linear import edge_screening
from neuromtl.models.linear.cpm import CPM
from neuromtl.models.linear.kernel_ridge import KernelRidge
from neuromtl.models.linear.logistic import Logistic
from neuromtl.models.linear.svm import SVM
from neuromtl.study.outputs.model_files import load_model
from neuromtl.tasks import Task
from tests.studies import create_engine, create_random_problem, create_small_cohort, create_small_design, run_study


def select_reference_networks(x, y, threshold):
    correlation = stats.pearsonr(x, y[:, None], axis=0)
    return np.stack([(correlation.pvalue < threshold) & (sign * correlation.statistic > 0) for sign in (1, -1)], 1)


def predict_cpm(model, x, y, new, task):
    masks = select_reference_networks(x, y, model.threshold)
    masks = masks[:, {"both": [0, 1], "positive": [0], "negative": [1]}[model.networks]]
    return LinearRegression().fit(x @ masks, y).predict(new @ masks)


def predict_logistic(model, x, y, new, task):
    return LogisticRegression(alpha=x.var(0).sum() / model.C, tol=1e-10).fit(x, y).decision_function(new)


def predict_svm(model, x, y, new, task):
    unit, gamma = x.var(0).sum(), model.gamma / x.var(0).sum()
    if model.kernel == "rbf":
        unit = 1 - rbf_kernel(x, gamma=gamma).mean()
    keys = {"kernel": model.kernel, "C": model.C / unit, "gamma": gamma, "tol": 1e-8}
    if task.kind.is_classification:
        return SVC(**keys).fit(x, y).decision_function(new)
    return SVR(**keys, epsilon=model.epsilon).fit(x, stats.zscore(y)).predict(new) * y.std() + y.mean()


def predict_kernel_ridge(model, x, y, new, task):
    train_kernel, test_kernel = (rbf_kernel(rows, x, gamma=model.gamma / x.var(0).sum()) for rows in (x, new))
    train_kernel, test_kernel = map(KernelCenterer().fit(train_kernel).transform, (train_kernel, test_kernel))
    ridge = SklearnKernelRidge(alpha=model.alpha * train_kernel.diagonal().mean(), kernel="precomputed")
    return ridge.fit(train_kernel, y - y.mean()).predict(test_kernel) + y.mean()


@pytest.mark.parametrize(
    ("model", "predict_reference", "tolerance"),
    [
        *((CPM(threshold=0.4, networks=networks), predict_cpm, 1e-9) for networks in ("both", "positive", "negative")),
        (CPM(threshold=1e-30), predict_cpm, 1e-9),
        (Logistic(C=3), predict_logistic, 1e-4),
        (Logistic(C=1000), predict_logistic, 1e-3),
        (SVM(C=2), predict_svm, 1e-2),
        (SVM(C=2, kernel="rbf"), predict_svm, 1e-2),
        (KernelRidge(alpha=0.1, gamma=0.5), predict_kernel_ridge, 1e-9),
    ],
)
@pytest.mark.parametrize("overlapping", [False, True])
def test_scores_and_saved_states_match_a_reference_fit(model, predict_reference, tolerance, overlapping, monkeypatch):
    monkeypatch.setattr(edge_screening, "EDGE_BLOCK_SIZE", 4)
    problem = create_random_problem(model)
    targets, tasks = problem.targets[0].clone(), problem.tasks
    if not overlapping:
        targets[35:, 1] = targets[:35, 0] = torch.nan
    else:
        targets[:20, 0] = torch.arange(20) % 2
    if isinstance(model, Logistic):
        targets[:, 1] = (targets[:, 1] - 50).sign().clamp(min=0).where(~targets[:, 1].isnan(), torch.nan)
        tasks = (tasks[0], Task("high", "binary"))
    permuted = targets.clone()
    for column in permuted.T:
        column[~column.isnan()] = column[~column.isnan()].flip(0)
    fits = replace(problem.fits.take(torch.arange(6) // 2), permutation_index=torch.arange(6) % 2)
    problem = replace(problem, targets=torch.stack([targets, permuted]), tasks=tasks, fits=fits)
    trained = model.train(problem, create_engine())
    for fit in range(6):
        x, (subject, task_indices) = problem.matrices[fit // 2].base, problem.get_prediction_indices(fit // 2)
        for index, task in enumerate(tasks):
            train, task_mask = fits.splits.train[fit // 2] & problem.membership[:, index], task_indices == index
            y, new = problem.targets[fit % 2, train, index].numpy(), x[subject[task_mask]]
            scores = trained.scores[fit, : len(task_mask)][task_mask]
            expected = predict_reference(model, x[train].numpy(), y, new.numpy(), task)
            np.testing.assert_allclose(scores, expected, atol=tolerance * max(1, y.std()), rtol=tolerance)
            if not fit % 2:
                np.testing.assert_allclose(model.predict(trained.state(fit), new)[:, index], scores, atol=1e-9)


def test_a_cpm_study_reports_the_networks_of_a_reference_loop(tmp_path):
    cohort = create_small_cohort(dead_fraction=0)
    run = run_study(cohort, create_small_design(model=CPM(threshold=0.1)), tmp_path, report=True)
    for task, y in zip(cohort.tasks, cohort.targets.T, strict=True):
        observed_mask, folds = ~np.isnan(y), np.asarray(cohort.columns["fold"])
        train_masks = [observed_mask & (folds != name) for name in np.unique(folds)]
        fold_networks = np.stack([select_reference_networks(cohort.edges[rows], y[rows], 0.1) for rows in train_masks])
        edges = run.edges[run.edges["task"] == task.name]
        np.testing.assert_array_equal(
            edges[["positive", "negative"]],
            select_reference_networks(cohort.edges[observed_mask], y[observed_mask], 0.1),
        )
        np.testing.assert_allclose(edges[["frequency_positive", "frequency_negative"]], fold_networks.mean(0))
        np.testing.assert_allclose(edges["frequency"], fold_networks.any(2).mean(0))
    assert "negative network" in (tmp_path / "report.html").read_text()


def test_partial_correlations_are_those_of_the_inverse():
    cohort = create_small_cohort()
    edges = torch.from_numpy(cohort.edges).double()
    inverse = torch.linalg.inv(to_matrices(edges.nan_to_num() * 0.8))
    scale = inverse.diagonal(dim1=1, dim2=2).sqrt()
    expected = -to_edges(inverse / scale[:, None] / scale[..., None]).where(~edges.isnan(), torch.nan)
    np.testing.assert_allclose(Partial(shrinkage=0.2).read(cohort), expected, atol=1e-4)


def test_only_an_rbf_model_is_saved_with_its_subjects(tmp_path):
    cohort = create_small_cohort()
    for kernel in ("linear", "rbf"):
        run = run_study(
            cohort, create_small_design(features="partial", model=SVM(C=1, kernel=kernel)), tmp_path / kernel
        )
        assert ("rows" in load_model(run.path).fits[0]["state"]) == (kernel == "rbf")
        assert any("RBF" in note for note in run.metrics()["notes"]) == (kernel == "rbf")
        assert np.isfinite(run.edges[["weight", "pattern"]]).all(axis=None)


def test_logistic_refuses_a_continuous_task():
    cohort = create_small_cohort()
    with pytest.raises(InputError, match="task age is continuous"):
        Logistic().check(replace(cohort, tasks=(cohort.tasks[0], Task("age", "continuous"))))
