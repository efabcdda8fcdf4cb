"""Small, exact studies for the tests."""

import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path
from unittest.mock import patch

import pytest
import torch

from neuromtl.data.simulated import Simulated
from neuromtl.features.pearson import Pearson
from neuromtl.fits import Fits, Split
from neuromtl.models.base import FeatureMatrix, Problem
from neuromtl.models.engine import Engine, TrainerSettings
from neuromtl.models.networks.mmoe import MMoE
from neuromtl.study import training_run
from neuromtl.study.design import Design
from neuromtl.study.folds import Column
from neuromtl.study.outputs import result_writer
from neuromtl.study.run_folder import RunFolder
from neuromtl.tasks import Task

TINY_NETWORK = {"hidden": 6, "tower": (5, 3), "batch_size": 16}
EXACT_TRAINER = TrainerSettings(max_epochs=2, precision="64-true")
#: Command-line overrides for a similarly small study.
QUICK_OVERRIDES = (
    "data.subjects=80",
    "data.regions=14",
    "cv.folds=3",
    "features=pearson",
    "model.hidden=6",
    "trainer.max_epochs=2",
    "report=false",
)


run_study = partial(training_run.run_study, report=False)


def create_small_cohort(**settings):
    return Simulated(**{"subjects": 120, "regions": 14, "volumes": 60, "dead_fraction": 0.1, **settings}).load()


def create_small_design(**changes):
    return replace(
        Design(
            Pearson(),
            MMoE(experts=3, **TINY_NETWORK),
            Column(column="fold", inner_folds=2),
            EXACT_TRAINER,
            stability=False,
        ),
        **changes,
    )


def compute_final_predictions(cohort, design, **options):
    """Return the ``predictions.tsv`` of a complete study."""
    with tempfile.TemporaryDirectory() as directory:
        return run_study(cohort, design, Path(directory), **options).table("predictions.tsv")


class StudyStoppedError(Exception):
    """Stops a study before its statistics."""


def compute_predictions(cohort, design, **options):
    """Return ``predictions.tsv`` without the brain-age gap. The study's statistics and other tables are skipped."""
    with (
        tempfile.TemporaryDirectory() as directory,
        patch.object(result_writer, "assess_predictions", side_effect=StudyStoppedError) as assess_predictions,
    ):
        run = RunFolder(Path(directory))
        with pytest.raises(StudyStoppedError):
            run_study(cohort, design, run.path, **options)
        run.write_table("predictions.tsv", assess_predictions.call_args.args[2])
        return run.table("predictions.tsv")


def create_engine(**settings):
    return Engine.create(TrainerSettings(**{**EXACT_TRAINER.model_dump(), "accelerator": "cpu", **settings}))


def create_random_problem(model, dtype=torch.float64, validation=False):
    """Return three fits that differ in feature count and minibatch count, on a binary and a continuous task."""
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(70, 13, generator=generator, dtype=torch.float64)
    targets = torch.stack([(x[:, 0] > 0).double(), 50 + 10 * x[:, 1]], 1)
    targets[:20, 0] = targets[50:, 1] = torch.nan
    order = torch.rand(3, 70, generator=generator).argsort(1)
    train, test = order < torch.tensor([[60], [49], [30]]), order >= 60
    validation_mask = (order < 10) & validation
    fits = replace(
        Fits.from_splits(
            Split(train[n].numpy(), test[n].numpy(), seed, validation=validation_mask[n].numpy())
            for n, seed in enumerate([0, 5, 9])
        ),
        matrix=torch.arange(3),
        settings={name: torch.full((3,), value, dtype=torch.float64) for name, value in model.grid()[0].items()},
    )
    matrices = [FeatureMatrix(x[:, :feature_count].to(dtype).clone()) for feature_count in (13, 9, 5)]
    return Problem(matrices, targets[None], (Task("case", "binary"), Task("score", "continuous")), fits)
