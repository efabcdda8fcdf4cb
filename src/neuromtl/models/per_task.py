"""The base class of models that train on one task and one training set at a time."""

from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from neuromtl.fits import State
from neuromtl.models.base import Model, Problem, Trained
from neuromtl.models.engine import Engine
from neuromtl.models.probes import PROBED_ROLES, create_probes
from neuromtl.tasks import Task


class PerTaskModel(Model):
    """A model trained per task. A subclass implements ``fit`` and ``score``, in which each setting has one value."""

    separable: ClassVar[bool] = True

    def fit(self, x: np.ndarray, y: np.ndarray, task: Task, seed: int) -> State:
        """Train on one ``task``, and return the state to save: a dictionary of arrays and JSON values.

        ``x`` is float64 ``[subject, feature]``, of the task's training subjects. A binary ``y`` is 1 for a case, or 0.
        """
        raise NotImplementedError

    def score(self, state: State, x: np.ndarray) -> np.ndarray:
        """Return ``[subject]`` scores for ``x`` ``[subject, feature]``: the target, or higher values for cases."""
        raise NotImplementedError

    def slopes(self, state: State) -> np.ndarray | None:
        """Return the ``[feature]`` weights in the ``state`` from ``fit``, or None if the model is not linear."""
        return None

    def train(self, problem: Problem, engine: Engine) -> Trained:
        fits = problem.fits
        scores = problem.create_empty_scores()
        probe_scores = problem.create_empty_scores()
        states: list[State] = []
        candidates = {tuple(map(float, settings.values())): settings for settings in self.grid()}
        for fit, (split_index, seed) in enumerate(zip(fits.split.tolist(), fits.seed.tolist(), strict=True)):
            split = fits.splits[split_index]
            matrix = problem.matrices[int(fits.matrix[fit])]
            x = matrix.values().cpu().numpy()
            settings = candidates[tuple(float(fits.settings[name][fit]) for name in self.tunable)]
            model = self.model_copy(update=settings)
            targets = problem.targets[fits.permutation_index[fit]].numpy()
            subject_indices, task_indices = problem.get_prediction_indices(split_index)
            task_states = []
            for task_index, task in enumerate(problem.tasks):
                train_mask = (fits.splits.train[split_index] & problem.membership[:, task_index]).numpy()
                state = model.fit(x[train_mask].astype(float), targets[train_mask, task_index], task, seed)
                task_states.append(state)
                predictions = (task_indices == task_index).nonzero()[:, 0]
                test_rows = subject_indices[predictions]
                if len(predictions):
                    scores[fit, predictions] = _to_vector(model.score(state, x[test_rows.numpy()].astype(float)))
                is_train = torch.from_numpy(train_mask)[test_rows]
                if split.role in PROBED_ROLES and is_train.any():
                    probes = create_probes(matrix, split, torch.from_numpy(x[train_mask]), seed)
                    probe_scores[fit, predictions[is_train]] = _to_vector(model.score(state, probes.double().numpy()))
            # A state can be as large as its training set, and those of inner and permuted fits are never requested.
            is_needed = split.role != "inner" and not fits.permutation_index[fit]
            states.append({"tasks": task_states, "settings": settings} if is_needed else {})
            engine.progress((fit + 1) / len(fits))
        return Trained(scores, states.__getitem__, probe_scores=probe_scores)

    def predict(self, state: State, x: Tensor) -> Tensor:
        model = self.model_copy(update=state["settings"])
        values = x.cpu().numpy()
        return torch.stack([_to_vector(model.score(item, values.astype(float))) for item in state["tasks"]], 1)

    def weights(self, state: State, x: Tensor, membership: Tensor) -> Tensor:
        weights = torch.full((len(state["tasks"]), x.shape[1]), torch.nan, dtype=torch.float64)
        for task, slopes in enumerate(map(self.model_copy(update=state["settings"]).slopes, state["tasks"])):
            if slopes is not None and slopes.size == x.shape[1]:
                weights[task] = _to_vector(slopes)
        return weights


def _to_vector(values: np.ndarray) -> Tensor:
    return torch.tensor(np.asarray(values, float).ravel())
