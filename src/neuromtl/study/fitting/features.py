"""The features of a chunk's folds, each learned once from that fold's training subjects."""

from collections import Counter
from collections.abc import Iterator, Mapping

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from neuromtl.data.cohort import Cohort
from neuromtl.errors import InputError
from neuromtl.features.base import Features
from neuromtl.features.combat import ComBat, Harmonizer
from neuromtl.features.covariates import Confounds
from neuromtl.features.pipeline import count_shared_steps, has_inner_fold_steps, supports_row_adjustment
from neuromtl.features.tangent import Span
from neuromtl.fits import Split, State
from neuromtl.models.base import FeatureMatrix, Model
from neuromtl.models.lazy_matrices import AdjustedMatrix, HarmonizedMatrix
from neuromtl.models.linear.centralized_ridge import CentralizedRidge

NO_SEED_WARNING = "had no GBFS seed at features.alpha and used the largest alpha that gave one"


class FoldFeatures:
    """One outer fold's features from one pipeline.

    The shared steps are learned on the fold's training subjects, and the remaining steps again for each inner fold.
    """

    def __init__(
        self, cohort: Cohort, subjects: pd.DataFrame, inputs: FeatureMatrix, pipeline: Features, fold: Split
    ) -> None:
        self.cohort = cohort
        self.subjects = subjects
        self.inputs = inputs
        self.pipeline = pipeline
        self.fold = fold
        self.warning_counts = Counter[str]()
        shared_steps = slice(count_shared_steps(pipeline))
        self._shared = pipeline.learn(inputs.base, subjects, torch.from_numpy(fold.train), shared_steps)
        self.state, self.matrix = self._learn_outer_fold()

    def _learn_outer_fold(self) -> tuple[State, FeatureMatrix]:
        return self._learn_remaining_steps(self.fold.train)

    def _learn_remaining_steps(self, train: np.ndarray) -> tuple[State, FeatureMatrix]:
        shared_state, x = self._shared
        steps = slice(count_shared_steps(self.pipeline), None)
        state, x = self.pipeline.learn(x, self.subjects, torch.from_numpy(train), steps)
        state = shared_state | state
        # If no step changed the inputs, all folds read one matrix and reuse what a model derives from it.
        return state, self.inputs if x is self.inputs.base else FeatureMatrix(x, is_span=Span.name in state)

    def learn_for_split(self, split: Split) -> tuple[State, FeatureMatrix]:
        """Return the unsupervised steps' fitted state and all subjects' features, for this fold or an inner one."""
        if has_inner_fold_steps(self.pipeline) and (split.train != self.fold.train).any():
            return self._learn_remaining_steps(split.train)
        return self.state, self.matrix

    def select_columns(
        self, state: State, matrix: FeatureMatrix, split: Split, targets: Tensor, is_final: bool
    ) -> FeatureMatrix:
        """Return ``matrix`` with the columns selected on ``split``'s training ``targets``, ``[subject, task]``."""
        training_targets = targets.where(torch.from_numpy(split.train_without_validation)[:, None], torch.nan)
        selection = self.pipeline.select_columns(state, matrix.base, training_targets, self.cohort.regions)
        if selection.fallback:
            if is_final:
                raise InputError(selection.fallback)
            self.warning_counts[NO_SEED_WARNING] += 1
        return FeatureMatrix(matrix.base, selection.columns, is_span=matrix.is_span)

    def isolate_views(self, view_columns: Mapping[str, Tensor]) -> Iterator[Tensor]:
        """Yield ``[test subject, feature]`` features: all at training means, then one column set restored at a time."""
        steps = self.pipeline.get_steps()
        x = self.matrix.base
        # The views have separate columns until the first of the pipeline's last steps.
        mixing_names = {step.name for step in self.pipeline.last_steps()}
        boundary = next((index for index, step in enumerate(steps) if step.name in mixing_names), len(steps))
        if mixing_names:
            x = self.inputs.base
            for step in steps[:boundary]:
                x = step.apply(self.state[step.name], x, self.subjects)
        mean = torch.from_numpy(self.fold.train / self.fold.train.sum()).to(x) @ x
        x = x[torch.from_numpy(self.fold.test)]
        subjects = self.subjects[self.fold.test]
        for columns in (torch.arange(0), *view_columns.values()):
            isolated = mean.repeat(len(x), 1)
            isolated[:, columns] = x[:, columns]
            for step in steps[boundary:]:
                isolated = step.apply(self.state[step.name], isolated, subjects)
            yield isolated

    def get_state(self, matrix: FeatureMatrix) -> State:
        """Return the fitted feature state, plus selected ``columns`` and full ``width`` if ``matrix`` is a subset."""
        if matrix.columns is None:
            return self.state
        return {**self.state, "columns": matrix.columns, "width": matrix.base.shape[1]}


class AdjustedFoldFeatures(FoldFeatures):
    """Features whose confound regression, and ComBat in inner folds, are row adjustments of one matrix.

    A model that reads only Gram matrices or products then needs no copy of the features for each training set. Only
    the final model's ``state`` has the confounds' slopes.
    """

    def _learn_outer_fold(self) -> tuple[State, FeatureMatrix]:
        state, x = self._shared
        self._steps = {step.name: step for step in self.pipeline.get_steps()[count_shared_steps(self.pipeline) :]}
        self._source = self.inputs if x is self.inputs.base else FeatureMatrix(x, is_span=Span.name in state)
        combat = self._steps.get(ComBat.name)
        if isinstance(combat, ComBat):
            state = state | {combat.name: combat.learn_on_mask(x, self.subjects, self.fold.train)}
            if state[combat.name]["batches"]:
                harmonizer = Harmonizer(combat.keep, state[combat.name], self.subjects)
                rows = torch.from_numpy(np.flatnonzero(self.fold.train | self.fold.test))
                self._source = HarmonizedMatrix(self._source, harmonizer, rows)
        confounds = self._steps.get(Confounds.name)
        if not isinstance(confounds, Confounds):
            return state, self._source
        confounds_state, adjustment = confounds.learn_adjustment(self.subjects, self.fold.train)
        matrix = AdjustedMatrix(self._source, adjustment)
        if self.fold.role == "final":
            confounds_state["slopes"] = matrix.coefficients
        return state | {Confounds.name: confounds_state}, matrix

    def learn_for_split(self, split: Split) -> tuple[State, FeatureMatrix]:
        """Return the outer fold's state, which only column selection would read, and the features for ``split``."""
        if (split.train == self.fold.train).all():
            return self.state, self.matrix
        adjustment = None
        for step in self._steps.values():
            if isinstance(step, ComBat):
                adjustment = step.create_inner_adjustment(
                    self.state[step.name], self.subjects, self.fold.train, split.train
                )
                if adjustment is None:
                    break
            elif isinstance(step, Confounds):
                regression = step.learn_adjustment(self.subjects, split.train)[1]
                adjustment = regression if adjustment is None else regression.compose_after(adjustment)
        if adjustment is None:
            return super().learn_for_split(split)
        return self.state, AdjustedMatrix(self._source, adjustment)


def select_features_class(pipeline: Features, model: Model) -> type[FoldFeatures]:
    """Return ``AdjustedFoldFeatures`` if ``model`` trains on Gram matrices and ``pipeline`` supports it."""
    return (
        AdjustedFoldFeatures
        if isinstance(model, CentralizedRidge) and supports_row_adjustment(pipeline)
        else FoldFeatures
    )
