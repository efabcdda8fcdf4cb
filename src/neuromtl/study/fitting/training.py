"""Trains a table of fits and returns their test scores."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from neuromtl.data.cohort import Cohort
from neuromtl.fits import Fits, Split, Splits
from neuromtl.models.base import FeatureMatrix, Problem, Trained, encode_grid, train_in_chunks
from neuromtl.models.engine import Engine
from neuromtl.models.probes import score_probes
from neuromtl.study.design import Design
from neuromtl.study.fitting.features import FoldFeatures
from neuromtl.study.fitting.table import count_seeds, create_fit_table

#: Receives a fit's fold index, candidate, features, trained batch and index in that batch, before the batch is freed.
FitCallback = Callable[[int, int, FeatureMatrix, Trained, int], None]


class CandidateOutputs(NamedTuple):
    """The results of k candidates on each split, averaged over an ensemble's seeds.

    Attributes:
        scores: ``[split, permutation, k, prediction]`` test outputs.
        nonzero: a sparse model's ``[split, k, task]`` nonzero weight counts on the true labels.
        probe_scores: like ``scores``, for shuffled training features; None for inner fits and if not needed.
        single_task_scores: ``scores`` without the transfer from other targets; None without transfer.
    """

    scores: Tensor
    nonzero: Tensor
    probe_scores: Tensor | None
    single_task_scores: Tensor | None


@dataclass
class ChunkTrainer:
    """Trains and counts fits. ``targets`` is ``[permutation, subject, task]``; ``features`` is ``[fold][variant]``."""

    cohort: Cohort
    design: Design
    targets: Tensor
    features: list[list[FoldFeatures]]
    warning_counts: Counter[str] = field(default_factory=Counter)
    fit_count: int = 0

    def train_candidates(
        self,
        splits: list[list[Split]],
        candidates: Tensor,
        engine: Engine,
        on_fit: FitCallback | None = None,
        settings: Mapping[str, Tensor] | None = None,
    ) -> CandidateOutputs:
        """Train k ``candidates``, ``[split, permutation, k]`` hyperparameter indices, on each fold's ``splits``.

        ``settings``, each ``[split, permutation, ...]``, are those of a model that transfers between targets.
        """
        table, ensembles = create_fit_table(self.design, splits, candidates)
        problem = self._create_problem(table, splits, settings or {})
        single_task_scores = problem.create_empty_scores() if settings else None
        scores = problem.create_empty_scores()
        nonzero = torch.zeros(len(table), len(problem.tasks))
        probe_mask = None if splits[0][0].role == "inner" else self.design.model.get_probe_mask(problem.membership)
        probe_scores = None if probe_mask is None else problem.create_empty_scores()
        self.fit_count += len(table)
        for indices, trained in train_in_chunks(self.design.model, problem, engine):
            scores[indices] = trained.scores
            if single_task_scores is not None and trained.single_task_scores is not None:
                single_task_scores[indices] = trained.single_task_scores
            if probe_scores is not None and trained.probe_scores is not None:
                probe_scores[indices] = trained.probe_scores
            elif probe_scores is not None and probe_mask is not None:
                batch = replace(problem, fits=problem.fits.take(indices))
                probe_scores[indices] = score_probes(self.design.model, batch, trained, probe_mask)
            if trained.nonzero is not None:
                nonzero[indices] = trained.nonzero.float()
            self.warning_counts.update(
                {text: int(mask.sum()) for text, mask in trained.warning_masks.items() if mask.any()}
            )
            if on_fit is not None:
                rows = table.iloc[indices.numpy()].reset_index(drop=True)
                rows = rows.loc[rows["permutation_index"] == 0, ["fold", "candidate", "matrix"]]
                for fit_index, fold, candidate, matrix in rows.itertuples():
                    on_fit(fold, candidate, problem.matrices[matrix], trained, fit_index)
            # Otherwise this batch's weights would stay in memory while the next one trains.
            del trained
        seed_count = count_seeds(self.design)

        def average_ensembles(values: Tensor) -> Tensor:
            return (values if seed_count == 1 else values.unflatten(0, (-1, seed_count)).mean(1))[ensembles]

        return CandidateOutputs(
            average_ensembles(scores),
            nonzero[::seed_count][ensembles[:, 0]],
            *(None if values is None else average_ensembles(values) for values in (probe_scores, single_task_scores)),
        )

    def create_problem(self, splits: list[list[Split]], candidates: Tensor, settings: Mapping[str, Tensor]) -> Problem:
        """Return the problem that ``train_candidates`` trains for these arguments."""
        return self._create_problem(create_fit_table(self.design, splits, candidates)[0], splits, settings)

    def _create_problem(
        self, table: pd.DataFrame, fold_splits: list[list[Split]], settings: Mapping[str, Tensor]
    ) -> Problem:
        """Return the data and settings of the fits in ``table``, adding each fit's feature ``matrix`` index to it."""
        model = self.design.model
        splits = [
            self.design.cv.add_validation_mask(self.cohort, split, model.validation_share())
            for part in fold_splits
            for split in part
        ]
        matrices: dict[FeatureMatrix, int] = {}
        matrix_indices = np.empty(len(table), int)
        permutations = table["permutation_index"].to_numpy()
        for (fold, split, variant), rows in table.groupby(["fold", "split", "variant"]).indices.items():
            features = self.features[fold][variant]
            state, full_matrix = features.learn_for_split(splits[split])
            if not self.design.features.is_selector:
                matrix_indices[rows] = matrices.setdefault(full_matrix, len(matrices))
                continue
            # Feature selection reads the labels, so it is repeated for every permutation.
            for permutation in np.unique(permutations[rows]):
                is_final = splits[split].role == "final" and permutation == 0
                matrix = features.select_columns(state, full_matrix, splits[split], self.targets[permutation], is_final)
                matrix_indices[rows[permutations[rows] == permutation]] = matrices.setdefault(matrix, len(matrices))
        table["matrix"] = matrix_indices
        grid = model.grid()
        point_indices = torch.tensor(table["candidate"].to_numpy()) % len(grid)
        fits = Fits(
            Splits(splits),
            split=torch.tensor(table["split"].to_numpy()),
            matrix=torch.tensor(matrix_indices),
            permutation_index=torch.tensor(permutations),
            seed=torch.tensor(table["seed"].to_numpy()),
            settings={name: values[point_indices] for name, values in encode_grid(grid).items()},
        )
        fits.settings.update({name: values[fits.split, fits.permutation_index] for name, values in settings.items()})
        groups = torch.from_numpy(self.cohort.subjects["group"].factorize()[0])
        is_balanced = self.design.class_weight == "balanced"
        series = self.cohort.load_series() if model.reads_series else None
        return Problem(list(matrices), self.targets, self.cohort.tasks, fits, is_balanced, groups, series)
