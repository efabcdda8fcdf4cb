"""The base class of linear models, the rows of their regressions, and the scaling of their targets."""

from collections.abc import Iterator
from typing import ClassVar, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from neuromtl.data.cohort import Cohort
from neuromtl.errors import InputError
from neuromtl.fits import State
from neuromtl.models.base import FeatureMatrix, Model, Problem
from neuromtl.models.engine import Engine
from neuromtl.models.scaling import compute_target_scales

#: One regression per task, one for all tasks, or one for all tasks with a task indicator among the features.
Pooling = Literal["none", "pooled", "mixed"]


class RegressionBlocks:
    """Divides a problem into regressions ("blocks"): one per task, or a single one if ``pooling`` joins the tasks.

    ``pairs[block]`` is two ``[row]`` tensors: the subject index and the task index of each row of that regression.
    """

    def __init__(self, problem: Problem, pooling: Pooling) -> None:
        self.problem = problem
        self.pooling = pooling
        task, subject = problem.membership.T.nonzero().T
        sizes = problem.membership.sum(0).tolist() if pooling == "none" else [len(task)]
        self.pairs = list(zip(subject.split(sizes), task.split(sizes), strict=True))
        quantities = [(task.kind, task.quantity) for task in problem.tasks]
        self.quantity_index = torch.tensor([quantities.index(quantity) for quantity in quantities])

    def get_inputs(self, x: Tensor, block: int) -> Tensor:
        """Return the ``[row, feature]`` design matrix of regression ``block`` from ``x``, with any task indicators."""
        subject, task = self.pairs[block]
        rows = x.index_select(0, subject.to(x.device))
        if self.pooling != "mixed":
            return rows
        return torch.cat([rows, F.one_hot(task, len(self.problem.tasks)).to(rows)], 1)

    def compute_target_scales(self, splits: Tensor | int, permutations: Tensor) -> tuple[Tensor, Tensor]:
        """Return the targets' ``[permutation, task]`` training means and SDs, on one split or on one per permutation.

        Tasks that measure one quantity, such as age in males and in females, are standardised together.
        If all tasks measure one quantity, the means are 0 and the SDs 1, so the targets keep their original unit.
        """
        offset = torch.zeros(len(permutations), len(self.quantity_index), dtype=torch.float64)
        scale = torch.ones_like(offset)
        for quantity in self.quantity_index.unique() if self.quantity_index.any() else ():
            tasks = self.quantity_index == quantity
            values = self.problem.targets[..., tasks][permutations]
            train_mask = self.problem.fits.splits.train[splits][..., None].expand_as(values)
            offset[:, tasks], scale[:, tasks] = compute_target_scales(
                values.flatten(1)[..., None], train_mask.flatten(1)
            )
        return offset, scale

    def get_scaled_targets(self, block: int, permutations: Tensor, offset: Tensor, scale: Tensor) -> Tensor:
        """Return the ``[permutation, row]`` targets of ``block``, minus ``offset`` and divided by ``scale``."""
        subject, task = self.pairs[block]
        return (self.problem.targets[permutations[:, None], subject, task] - offset[:, task]) / scale[:, task]

    def get_prediction_indices(self, splits: Tensor) -> list[Tensor]:
        """Return a ``[split, row]`` tensor per regression: each row's column in ``Trained.scores``, -1 if untested."""
        test_mask = self.problem.membership & self.problem.fits.splits.test[splits, :, None]
        prediction_index = (test_mask.flatten(1).cumsum(1).view_as(test_mask) * test_mask) - 1
        return [prediction_index[:, subject, task] for subject, task in self.pairs]

    def create_state(self, weights: Tensor, intercept: Tensor, offset: Tensor, scale: Tensor) -> State:
        """Return per-task ``weights`` and ``intercept`` from per-regression ones, undoing the targets' scaling."""
        task_count = len(self.quantity_index)
        weights = weights.double().cpu()
        intercept = intercept.double().cpu()
        if self.pooling == "mixed":
            intercept = intercept + weights[0, -task_count:]
            weights = weights[:, :-task_count]
        return {"weights": weights * scale[:, None], "intercept": intercept * scale + offset}


def iter_training_sets(problem: Problem, engine: Engine) -> Iterator[tuple[FeatureMatrix, int, Tensor]]:
    """Yield ``(feature matrix, split index, indices of the fits that use both)``, and report progress."""
    fits = problem.fits
    pairs, pair_index = (fits.matrix * len(fits.splits) + fits.split).unique(return_inverse=True)
    for count, fit_indices in enumerate(pair_index.argsort(stable=True).split(pair_index.bincount().tolist()), 1):
        yield problem.matrices[int(fits.matrix[fit_indices[0]])], int(fits.split[fit_indices[0]]), fit_indices
        engine.progress(count / len(pairs))


def estimate_score_bytes(problem: Problem) -> int:
    """Return the bytes per fit of a model that solves training sets sequentially and keeps only their scores."""
    return 16 * int((problem.fits.splits.test * problem.membership.sum(1)).sum(1).max() + 1)


class LinearModel(Model):
    """A model whose scores are ``x @ weights.T + intercept``. Inner folds calibrate the scores of a 0/1 target.

    To add one, define a subclass in a new file of this package, where it is discovered automatically:

    1. Set the class variable ``name``. Declare settings as pydantic fields, and list in ``tunable`` the numeric ones
       that inner folds select, typed ``Choices[float]``. Set ``separable = True`` if tasks are fitted independently.
    2. Implement ``train``. Start with ``scores = problem.create_empty_scores()``, which is ``[fit, prediction]``, and
       loop ``for matrix, split, fit_indices in iter_training_sets(problem, engine)``. ``matrix.values()`` is the
       ``[subject, feature]`` tensor of all subjects, on ``engine.device``.
    3. For each ``i`` in ``fit_indices.tolist()`` and each task index ``task``, learn from the ``[subject]`` targets
       ``problem.targets[problem.fits.permutation_index[i], :, task]``, using only the subjects in the mask
       ``problem.fits.splits.train[split] & problem.membership[:, task]``. Fit an unpenalised intercept for each task,
       or set ``pooling``. A tunable setting, ``problem.fits.settings[key][i]``, is a tensor: cast integers by ``int``.
    4. With ``subjects, tasks = problem.get_prediction_indices(split)``, set ``scores[i, k]`` to the score of subject
       ``subjects[k]`` in task ``tasks[k]``. Any remaining columns stay NaN.
    5. Return ``Trained(scores, get_state)``, leaving ``probe_scores`` None. ``get_state(i)`` returns a dictionary of
       float64 CPU tensors in the targets' units: ``weights`` ``[task, feature]`` and ``intercept`` ``[task]``.

    ``CPM.train`` in ``cpm.py`` follows these steps, vectorised over fits. If fits cannot share work, it is simpler to
    subclass ``PerTaskModel`` and implement ``fit``, ``score`` and ``slopes``.
    """

    pooling: ClassVar[Pooling] = "none"

    def check(self, cohort: Cohort) -> None:
        if self.pooling != "none" and (names := [task.name for task in cohort.tasks if task.kind.is_multiclass]):
            raise InputError(f"model={self.name} would pool the classes of the task {names[0]}. Use model=ridge.")

    def get_probe_mask(self, membership: Tensor) -> Tensor | None:
        # Pooled tasks share one intercept.
        return None if self.pooling == "none" else membership.any(1, keepdim=True).expand_as(membership)

    def predict(self, state: State, x: Tensor) -> Tensor:
        return x.double() @ state["weights"].to(x.device).T + state["intercept"].to(x.device)

    def weights(self, state: State, x: Tensor, membership: Tensor) -> Tensor:
        return state["weights"]
