"""The models as scikit-learn estimators. The argument ``task`` holds the task label of each row of ``X``.

``fit``, ``predict`` and ``score`` request ``task`` through scikit-learn's metadata routing, so inside a
Pipeline or GridSearchCV it is enough to call ``sklearn.set_config(enable_metadata_routing=True)``.
"""

import warnings
from dataclasses import replace
from functools import cache, lru_cache
from itertools import pairwise
from math import isfinite
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
import torch
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics import accuracy_score, r2_score
from sklearn.utils import assert_all_finite, check_random_state, check_X_y
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_consistent_length, check_is_fitted, column_or_1d, validate_data

from neuromtl.models.base import Problem
from neuromtl.models.engine import Engine, TrainerSettings
from neuromtl.models.linear import single_fit
from neuromtl.models.linear.sparse import Centralized
from neuromtl.models.networks.mmoe import MMoE
from neuromtl.models.solvers.options import SolverOptions
from neuromtl.tasks import Task, apply_link

CPU = torch.device("cpu")
DEFAULT_TRAINER = TrainerSettings()
DEFAULT_SETTINGS = MMoE().model_dump()


class _MultiTaskEstimator(BaseEstimator):
    __metadata_request__fit: ClassVar = {"task": True}
    __metadata_request__predict: ClassVar = {"task": True}
    __metadata_request__score: ClassVar = {"task": True}

    def _fit_tasks(self, y: np.ndarray, task: ArrayLike | None) -> list[np.ndarray]:
        """Set ``tasks_`` to the sorted unique labels in ``task`` (one if None); return each task's sample indices."""
        names = np.zeros(len(y), int) if task is None else task
        if not (type(names) is np.ndarray and names.shape == y.shape):
            names = column_or_1d(names)
            check_consistent_length(y, names)
        if names.dtype.kind not in "biuU" and pd.isna(names).any():
            raise ValueError(f"In fit(task=...), task has missing values in {pd.isna(names).sum()} rows. Label them.")
        # np.unique takes several times as long as sorting a few hundred labels.
        order = names.argsort(kind="stable")
        ordered = names[order]
        starts = [0, *(index + 1 for index in (ordered[1:] != ordered[:-1]).nonzero()[0].tolist())]
        self.tasks_ = ordered.take(starts)
        return [order[start:stop] for start, stop in pairwise([*starts, len(y)])]

    def _create_problem(
        self, x: torch.Tensor, y: np.ndarray, rows: list[np.ndarray], kind: str, settings: dict[str, float], seed: int
    ) -> Problem:
        targets = np.full((len(y), len(self.tasks_)), np.nan)
        for index, task_rows in enumerate(rows):
            targets[task_rows, index] = y[task_rows]
        tasks = [Task(str(name), kind) for name in self.tasks_]
        return Problem.create_single_fit(x, torch.from_numpy(targets), tasks, settings, seed)

    def _get_task_indices(self, rows: np.ndarray, task: ArrayLike | None) -> np.ndarray:
        if task is None:
            if len(self.tasks_) > 1:
                raise ValueError(
                    f"This model has {len(self.tasks_)} tasks, so it needs task=, a label per row: predict(X, task=...)"
                    ". In a Pipeline or a search, first call sklearn.set_config(enable_metadata_routing=True)."
                )
            return np.zeros(len(rows), int)
        names = column_or_1d(task).tolist()
        check_consistent_length(rows, names)
        index_by_name = {name: index for index, name in enumerate(self.tasks_.tolist())}
        if unknown := set(names) - set(index_by_name):
            raise ValueError(f"predict(task=...) got {unknown.pop()!r}; the fitted tasks are {list(index_by_name)}.")
        return np.array([index_by_name[name] for name in names])


class CentralizedRegressor(RegressorMixin, _MultiTaskEstimator):
    """Minimises ``sum_t sqrt(|y_t - X_t w_t - b_t|^2 + coupling * P(w_t - m)) + gamma * sum_t |w_t|_1``.

    A linear regression per task ``t``, with weights ``w_t`` and intercept ``b_t``. ``m`` is the mean of the ``w_t``.

    Args:
        gamma: the L1 penalty strength. On standardised features, useful values lie near 1 to 3.
        coupling: the penalty on differences between tasks. For ``squared``, try 0 to 10 times a task's row count.
        penalty: ``P`` is the ``"squared"`` Euclidean norm, or for ``"paper"`` the norm itself.
        standardize: penalise the weights of features scaled to unit variance, pooled over tasks.
        tol: the duality gap at which to stop, relative to the objective.
        max_iter: the maximum number of coordinate-descent sweeps, or of proximal steps on a GPU.

    Attributes:
        coef_, intercept_: ``[task, feature]`` and ``[task]``, for unstandardised ``X``, in the order of ``tasks_``.
        common_coef_, specific_coef_: the mean of ``coef_`` over tasks, and each task's difference from it.
        alpha_, beta_: ``[task]`` reweighting factors of the loss and of ``P`` (Zhu, Li and Fan, Eqs. 5b and 6b).
        objective_history_: the objective at the start and after each round of steps.
    """

    def __init__(
        self,
        gamma: float = 1.0,
        coupling: float = 1.0,
        penalty: str = "squared",
        standardize: bool = True,
        tol: float = 1e-6,
        max_iter: int = 20_000,
        accelerator: str = DEFAULT_TRAINER.accelerator,
    ) -> None:
        self.gamma = gamma
        self.coupling = coupling
        self.penalty = penalty
        self.standardize = standardize
        self.tol = tol
        self.max_iter = max_iter
        self.accelerator = accelerator

    def fit(self, X: ArrayLike, y: ArrayLike, task: ArrayLike | None = None) -> Self:
        """Fit on ``X`` ``[sample, feature]``, ``y`` ``[sample]`` and each sample's ``task`` label (None: one task)."""
        x, target = self._validate_training_data(X, y)
        settings = (
            self.gamma,
            self.coupling,
            self.penalty,
            self.standardize,
            self.tol,
            self.max_iter,
            self.accelerator,
        )
        try:
            method, point, trainer = _parse_centralized_cached(*settings)
        except TypeError:
            # A list or an array is not hashable.
            method, point, trainer = _parse_centralized(*settings)
        device = CPU if self.accelerator == "auto" and not _has_gpu() else trainer.select_device()
        rows = self._fit_tasks(target, task)
        if method.uses_coordinate_descent(device):
            x = x if x.flags.carray else np.array(x, order="C")
            fit = single_fit.solve_on_cpu(x, target, rows, method, **point)
        else:
            # A problem would treat NaN as a missing target.
            assert_all_finite(target, input_name="y")
            problem = self._create_problem(_to_tensor(x).to(device), target, rows, "continuous", point, 0)
            fit = single_fit.solve_on_device(problem, method)
        # Any value of X or y that is not finite reaches the gap, which saves a pass to check them.
        if not isfinite(fit.gap):
            check_X_y(x, target, estimator=self)
        self.coef_, self.intercept_, self.alpha_, self.beta_, self.objective_history_ = fit[:5]
        self.dual_gap_, self.n_iter_, self.converged_, self.at_residual_floor_ = fit[5:]
        if not self.converged_:
            gap = f"The relative gap is {self.dual_gap_:.1e} after {self.n_iter_} steps."
            warnings.warn(f"{gap} Raise max_iter or gamma.", ConvergenceWarning, stacklevel=2)
        return self

    @property
    def common_coef_(self) -> np.ndarray:
        return self.coef_.mean(0)

    @property
    def specific_coef_(self) -> np.ndarray:
        return self.coef_ - self.common_coef_

    def _validate_training_data(self, X: Any, y: Any) -> tuple[np.ndarray, np.ndarray]:
        # scikit-learn's checks take longer than a small fit, and would not change valid float arrays.
        if not _are_valid_arrays(X, y):
            return validate_data(self, X, y, dtype=[np.float64, np.float32], y_numeric=True)
        self.n_features_in_ = X.shape[1]
        self.__dict__.pop("feature_names_in_", None)
        return X, y

    def predict(self, X: ArrayLike, task: ArrayLike | None = None) -> np.ndarray:
        check_is_fitted(self)
        x = validate_data(self, X, reset=False, dtype=np.float64)
        return (x @ self.coef_.T + self.intercept_)[np.arange(len(x)), self._get_task_indices(x, task)]

    def score(self, X: ArrayLike, y: ArrayLike, task: ArrayLike | None = None, sample_weight: Any = None) -> float:
        """Return one R squared over all samples. ``task`` is a label per row, optional if one task was fitted."""
        return r2_score(y, self.predict(X, task), sample_weight=sample_weight)


class MMoEClassifier(ClassifierMixin, _MultiTaskEstimator):
    """Multi-gate mixture of experts classifier, with the layer sizes of Huang, Liu and Tan by default.

    The parameters are the keys of ``model=mmoe`` and ``trainer``, with ``random_state`` as the seed.

    Attributes:
        classes_: the class labels. With two, the second is the positive class; with more, training is one-vs-rest.
        loss_curve_: the training loss of each epoch.
    """

    __metadata_request__predict_proba: ClassVar = {"task": True}
    __metadata_request__decision_function: ClassVar = {"task": True}

    def __init__(
        self,
        experts: int = DEFAULT_SETTINGS["experts"],
        hidden: int = DEFAULT_SETTINGS["hidden"],
        tower: tuple[int, ...] = DEFAULT_SETTINGS["tower"],
        dropout: float = DEFAULT_SETTINGS["dropout"],
        learning_rate: float = DEFAULT_SETTINGS["learning_rate"],
        batch_size: int = DEFAULT_SETTINGS["batch_size"],
        max_epochs: int = DEFAULT_TRAINER.max_epochs,
        standardize: bool = DEFAULT_SETTINGS["standardize"],
        precision: int | str = DEFAULT_TRAINER.precision,
        accelerator: str = DEFAULT_TRAINER.accelerator,
        random_state: int | np.random.RandomState | None = None,
    ) -> None:
        self.experts = experts
        self.hidden = hidden
        self.tower = tower
        self.dropout = dropout
        self.learning_rate = learning_rate
        self.batch_size = batch_size
        self.max_epochs = max_epochs
        self.standardize = standardize
        self.precision = precision
        self.accelerator = accelerator
        self.random_state = random_state

    def fit(self, X: ArrayLike, y: ArrayLike, task: ArrayLike | None = None) -> Self:
        """Fit on ``X`` ``[sample, feature]``, classes ``y`` and each sample's ``task`` label (None: one task)."""
        x, labels = validate_data(self, X, y, dtype=[np.float64, np.float32])
        check_classification_targets(labels)
        self.classes_, codes = np.unique(labels, return_inverse=True)
        if len(self.classes_) < 2:
            raise ValueError(f"MMoEClassifier.fit(y=...) got only one class, {self.classes_[0]}; pass at least 2.")
        settings = self.get_params()
        trainer = {name: settings.pop(name) for name in ("max_epochs", "precision", "accelerator")}
        seed = int(check_random_state(settings.pop("random_state")).randint(2**31 - 1))
        self.model_ = MMoE.parse(settings)
        engine = Engine.create(TrainerSettings.parse(trainer))
        inputs = _to_tensor(x).to(engine.device, engine.dtype)
        rows = self._fit_tasks(codes, task)
        problem = self._create_problem(inputs, codes, rows, "binary", self.model_.grid()[0], seed)
        if (count := len(self.classes_)) > 2:
            # One-hot targets. Adding 0 * targets keeps NaN for the rows outside each task.
            targets = (problem.targets[..., None] == torch.arange(count)) + 0 * problem.targets[..., None]
            tasks = tuple(Task(base.name, "multiclass", label=str(n)) for base in problem.tasks for n in range(count))
            problem = replace(problem, targets=targets.flatten(2), tasks=tasks)
        trained = self.model_.train(problem, engine)
        self.state_ = {name: value.cpu() for name, value in trained.state(0).items()}
        self.loss_curve_ = trained.curves["train_loss"][0].numpy()
        for message in (message for message, mask in trained.warning_masks.items() if mask[0]):
            warnings.warn(f"Training {message}.", ConvergenceWarning, stacklevel=2)
        return self

    def decision_function(self, X: ArrayLike, task: ArrayLike | None = None) -> np.ndarray:
        check_is_fitted(self)
        x = validate_data(self, X, reset=False, dtype=np.float64)
        scores = self.model_.predict(self.state_, _to_tensor(x)).unflatten(1, (len(self.tasks_), -1)).squeeze(2)
        return scores.numpy()[np.arange(len(x)), self._get_task_indices(x, task)]

    def predict_proba(self, X: ArrayLike, task: ArrayLike | None = None) -> np.ndarray:
        scores = torch.from_numpy(self.decision_function(X, task))
        scores = torch.stack([-scores, scores], 1) if scores.ndim == 1 else scores
        return apply_link(scores, [Task("", "multiclass", label=str(n)) for n in range(scores.shape[1])]).numpy()

    def predict(self, X: ArrayLike, task: ArrayLike | None = None) -> np.ndarray:
        class_indices = self.predict_proba(X, task).argmax(1)
        return self.classes_[class_indices]

    def score(self, X: ArrayLike, y: ArrayLike, task: ArrayLike | None = None, sample_weight: Any = None) -> float:
        """Return one accuracy over all samples. ``task`` is a label per row, optional if one task was fitted."""
        return accuracy_score(y, self.predict(X, task), sample_weight=sample_weight)


def _parse_centralized(
    gamma: float, coupling: float, penalty: str, standardize: bool, tol: float, max_iter: int, accelerator: str
) -> tuple[SolverOptions, dict[str, float], TrainerSettings]:
    """Return the validated solver options, gamma and coupling, and trainer of a ``CentralizedRegressor``."""
    settings = {"gamma": gamma, "coupling": coupling, "penalty": penalty, "standardize": standardize}
    model = Centralized.parse({**settings, "relative": False, "tolerance": tol, "max_steps": max_iter})
    grid = model.grid()
    if len(grid) > 1:
        raise ValueError(
            f"CentralizedRegressor(gamma={gamma}, coupling={coupling}): these parameters take one value each. "
            "Use GridSearchCV to choose among several."
        )
    # The objective of `paper` must decrease monotonically, which float32 rounding would violate.
    options = model.create_solver_options(allow_float32=penalty == "squared")
    return options, grid[0], TrainerSettings.parse({"accelerator": accelerator})


#: Validation takes a fifth of a small fit, and cross-validation fits the same parameters repeatedly.
_parse_centralized_cached = lru_cache(typed=True)(_parse_centralized)


@cache
def _has_gpu() -> bool:
    """Return whether CUDA is available. Cached, because the query takes 5% of a small fit."""
    return torch.cuda.is_available()


def _are_valid_arrays(x: Any, y: Any) -> bool:
    return (
        type(x) is type(y) is np.ndarray
        and x.dtype in (np.float64, np.float32)
        and y.dtype == np.float64
        and x.ndim == 2
        and x.size > 0
        and y.shape == x.shape[:1]
    )


def _to_tensor(x: np.ndarray) -> torch.Tensor:
    return torch.from_numpy(np.require(x, requirements=["C", "W"]))
