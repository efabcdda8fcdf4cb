"""``model=centralized``, and the sparse baselines that share its solver."""

from dataclasses import replace
from typing import Annotated, Any, ClassVar

import numpy as np
import pandas as pd
import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from neuromtl.components import Choices
from neuromtl.configs import read_default
from neuromtl.fits import Fits
from neuromtl.models.base import PathModel, Problem, Trained
from neuromtl.models.engine import Engine
from neuromtl.models.linear.base import LinearModel, Pooling
from neuromtl.models.solvers.objective import ObjectiveForm, Penalty
from neuromtl.models.solvers.options import SolverOptions
from neuromtl.models.solvers.sparse_solver import SparseSolver


class SparseModel(LinearModel, PathModel):
    tunable: ClassVar[tuple[str, ...]] = ("gamma",)

    gamma: Choices[NonNegativeFloat] = read_default("model/lasso", "gamma")
    relative: bool = read_default("model/lasso", "relative")
    standardize: bool = read_default("model/lasso", "standardize")
    tolerance: PositiveFloat = read_default("model/lasso", "tolerance")
    max_steps: PositiveInt = read_default("model/lasso", "max_steps")

    def get_objective_form(self) -> ObjectiveForm:
        return ObjectiveForm(root=False)

    def bytes_per_fit(self, problem: Problem, width: int, itemsize: int) -> float:
        row_counts = problem.membership.sum(0)
        block_count = len(row_counts) if self.pooling == "none" else 1
        row_count = int(row_counts.max() if self.pooling == "none" else row_counts.sum())
        if self.create_solver_options(itemsize < 8).uses_coordinate_descent(problem.device):
            return 8 * block_count * (width + row_count)
        return 8 * block_count * (width + 12 * (width + row_count))

    def create_solver_options(self, allow_float32: bool) -> SolverOptions:
        settings = self.model_dump(include={"standardize", "relative", "tolerance", "max_steps", "path_end"})
        return SolverOptions(
            self.get_objective_form(), self.pooling, self.separable, allow_float32=allow_float32, **settings
        )

    def train(self, problem: Problem, engine: Engine) -> Trained:
        options = self.create_solver_options(allow_float32=engine.dtype.itemsize < 8)
        solver = SparseSolver(replace(problem, fits=self._complete_paths(problem.fits)), options)
        solver.solve(progress=engine.progress)
        return solver.create_trained(len(problem.fits))

    def _complete_paths(self, fits: Fits) -> Fits:
        """Return ``fits``; for a square-root loss, append a copy of each fit at every larger grid gamma that it lacks.

        The descent through gammas can end early, so a refit must repeat that of the inner folds that chose its gamma.
        """
        gamma = fits.settings["gamma"]
        grid = gamma.new_tensor(self.gamma).flatten()
        if not self.get_objective_form().root or len(grid) == 1:
            return fits
        fit_index, grid_index = (grid > gamma[:, None]).nonzero().T
        all_fits = fits.take(torch.cat([torch.arange(len(fits)), fit_index]))
        all_fits.settings["gamma"][len(fits) :] = grid[grid_index]
        keys = {"matrix": all_fits.matrix, "split": all_fits.split, "permutation": all_fits.permutation_index}
        table = pd.DataFrame({name: values.numpy() for name, values in (keys | all_fits.settings).items()})
        added = len(fits) + np.flatnonzero(~table.duplicated().to_numpy()[len(fits) :])
        return all_fits.take(torch.from_numpy(np.r_[: len(fits), added]))


class Centralized(SparseModel):
    """Square-root Lasso regressions, one for each task, whose weights ``coupling`` shrinks towards their mean."""

    name: ClassVar[str] = "centralized"
    tunable: ClassVar[tuple[str, ...]] = ("gamma", "coupling")

    gamma: Choices[NonNegativeFloat] = read_default("model/centralized", "gamma")
    penalty: Penalty = read_default("model/centralized", "penalty")
    coupling: Choices[NonNegativeFloat] = (0.0, 0.1, 1.0, 10.0)
    path_end: Annotated[float, Field(ge=0, lt=1)] = read_default("model/centralized", "path_end")

    @model_validator(mode="before")
    @classmethod
    def _set_default_coupling(cls, settings: dict[str, Any]) -> dict[str, Any]:
        if settings.get("coupling") is not None:
            return settings
        other_settings = {key: value for key, value in settings.items() if key != "coupling"}
        return {**other_settings, "coupling": 1.0} if settings.get("penalty") == "paper" else other_settings

    def get_objective_form(self) -> ObjectiveForm:
        return ObjectiveForm(root=True, penalty=self.penalty)


class Lasso(SparseModel):
    """Minimises ``|y - X w - b|^2 / 2 + gamma |w|_1`` for each task separately."""

    name: ClassVar[str] = "lasso"
    separable: ClassVar[bool] = True


class ConLasso(SparseModel):
    """One Lasso on the subjects of all tasks."""

    name: ClassVar[str] = "con_lasso"
    pooling: ClassVar[Pooling] = "pooled"


class MixLasso(SparseModel):
    """One Lasso on the subjects of all tasks, with the task as a feature."""

    name: ClassVar[str] = "mix_lasso"
    pooling: ClassVar[Pooling] = "mixed"


class MKL(SparseModel):
    """The multi-task Lasso: an L2,1 penalty makes the tasks select the same features."""

    name: ClassVar[str] = "mkl"

    def get_objective_form(self) -> ObjectiveForm:
        return ObjectiveForm(root=False, grouped=True)
