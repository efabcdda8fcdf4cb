"""Random multi-task regressions, and independent solvers for them."""

import cvxpy as cp
import numpy as np
import torch

from neuromtl import centralized_objective


def create_regression(sizes, feature_count, seed=0, noise=2.0):
    rng = np.random.default_rng(seed)
    task = rng.permutation(np.repeat(np.arange(len(sizes)), sizes))
    x = rng.normal(size=(len(task), feature_count)) + 0.5 * rng.normal(size=(len(task), 1)) + 3
    common = rng.normal(size=feature_count) * (np.arange(feature_count) < 6)
    weights = common + 0.5 * rng.normal(size=(len(sizes), feature_count)) * (np.arange(feature_count) < 9)
    return x, (x * weights[task]).sum(1) + 10 * task + noise * rng.normal(size=len(task)), task


def split_targets_by_task(y, task):
    return torch.tensor(np.where(task[:, None] == np.unique(task), y[:, None], np.nan))


def compute_objective(model, x, y, task):
    """Return the objective at a fitted estimator's weights and intercepts."""
    arguments = (
        torch.tensor(model.coef_),
        torch.tensor(x),
        split_targets_by_task(y, task),
        model.gamma,
        model.coupling,
        model.penalty,
    )
    return float(centralized_objective(*arguments, intercept=torch.tensor(model.intercept_)))


def solve_with_cvxpy(x, y, task, gamma, coupling):
    task_count = task.max() + 1
    w, b = cp.Variable((task_count, x.shape[1])), cp.Variable(task_count)
    centre = cp.sum(w, axis=0) / task_count
    roots = (
        cp.norm(cp.hstack([y[task == t] - x[task == t] @ w[t] - b[t], np.sqrt(coupling) * (w[t] - centre)]))
        for t in range(task_count)
    )
    return cp.Problem(cp.Minimize(sum(roots) + gamma * cp.sum(cp.abs(w)))).solve(solver="CLARABEL")


def run_algorithm_1(x, y, task, gamma, start):
    """Run Zhu, Li and Fan's Algorithm 1: alternate Eqs. 5b and 6b with an exact solve of Eq. 6a."""
    xs, ys = ([values[task == t] - values[task == t].mean(0) for t in range(len(start))] for values in (x, y))
    w, previous_objective = start, np.inf
    for _ in range(500):
        distance = np.maximum(np.linalg.norm(w - w.mean(0), axis=1), 1e-3 if previous_objective == np.inf else 1e-12)
        roots = np.sqrt([np.sum((ys[t] - xs[t] @ w[t]) ** 2) for t in range(len(w))] + distance)
        if previous_objective - (objective := roots.sum() + gamma * np.abs(w).sum()) < 1e-9 * objective:
            return objective
        alpha, beta, previous_objective = 1 / (2 * roots), 1 / (2 * distance), objective
        v = cp.Variable(w.shape)
        losses = (
            alpha[t] * (cp.sum_squares(ys[t] - xs[t] @ v[t]) + beta[t] * cp.sum_squares(v[t] - cp.mean(v, axis=0)))
            for t in range(len(w))
        )
        cp.Problem(cp.Minimize(sum(losses) + gamma * cp.sum(cp.abs(v)))).solve(solver="CLARABEL")
        w = v.value
    raise AssertionError("Algorithm 1 did not converge")
