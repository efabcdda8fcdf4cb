"""``debug=true``: one short fit that exercises the data, the features and the model, and writes nothing."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch

from neuromtl.data.cohort import Cohort
from neuromtl.errors import InputError
from neuromtl.fits import Split
from neuromtl.models.base import FeatureMatrix, Trained
from neuromtl.models.engine import Engine
from neuromtl.models.networks.base import NetworkModel
from neuromtl.study.design import Design
from neuromtl.study.fitting.chunks import read_inputs
from neuromtl.study.fitting.features import FoldFeatures
from neuromtl.study.fitting.training import ChunkTrainer

STEP_COUNT = 2
TEST_SUBJECT_COUNT = 8


def run_debug_fit(
    cohort: Cohort, design: Design, splits: list[Split], engine: Engine, say: Callable[[str], None]
) -> None:
    """Train the first candidate on the first outer fold, and pass its shapes and loss to ``say``.

    A network takes two steps, and any other model is fitted in full. Raise ``InputError`` for a non-finite output.
    """
    fold = next(split for split in splits if split.role == "score")
    split = replace(fold, test=_sample_subjects(cohort, fold.test, TEST_SUBJECT_COUNT, fold.seed))
    model = design.model
    epoch_count = 1
    duration = ""
    if isinstance(model, NetworkModel):
        batch_size = model.list_variants()[0].get_batch_size()
        split = replace(split, train=_sample_subjects(cohort, fold.train, STEP_COUNT * batch_size, fold.seed))
        # Subjects that fill only one minibatch need an epoch for each step.
        epoch_count = STEP_COUNT if split.train.sum() <= batch_size else 1
        duration = f", for {STEP_COUNT} minibatches"
        shortened = {"patience": None, "tuning_epochs": 1}
        model = model.model_copy(update={key: value for key, value in shortened.items() if hasattr(model, key)})
    engine = replace(engine, settings=engine.settings.model_copy(update={"max_epochs": epoch_count}))
    design = replace(design, model=model, ensemble=1)
    inputs = read_inputs(cohort, design, engine)
    features = FoldFeatures(cohort, cohort.get_feature_metadata(), inputs, design.features.get_variants()[0], fold)

    def describe_fit(fold_index: int, candidate: int, matrix: FeatureMatrix, trained: Trained, fit_index: int) -> None:
        say(f"Trained model={model.name} on {split.train.sum():,} subjects of one fold{duration}.")
        shape = trained.state(fit_index).get("shape", [matrix.feature_count])
        test_count = int(split.test.sum())
        say(f"Test input: {[test_count, *shape]}. Output: {[test_count, len(cohort.tasks)]}.")
        if "train_loss" in trained.curves:
            say(f"Training loss: {trained.curves['train_loss'][fit_index].nanmean():.4g}")

    trainer = ChunkTrainer(cohort, design, torch.tensor(cohort.targets, dtype=torch.float64)[None], [[features]])
    scores = trainer.train_candidates([[split]], torch.zeros(1, 1, 1, dtype=torch.long), engine, describe_fit)[0]
    if not scores.isfinite().all():
        raise InputError(
            f"model={model.name} predicted NaN or infinity; expected finite outputs. Check the inputs and the network."
        )
    say("The debug run passed. Nothing was scored or written.")


def _sample_subjects(cohort: Cohort, mask: np.ndarray, count: int, seed: int) -> np.ndarray:
    """Return the mask of up to ``count`` random subjects in ``mask``, taken from each task and class in turn."""
    indices = np.random.default_rng(seed).permutation(np.flatnonzero(mask))
    ranks = np.full(len(indices), np.inf)
    for task, target in zip(cohort.tasks, cohort.targets[indices].T, strict=True):
        for stratum_mask in (target == 0, target == 1) if task.kind.is_classification else (~np.isnan(target),):
            ranks[stratum_mask] = np.minimum(ranks[stratum_mask], np.arange(stratum_mask.sum()))
    return np.isin(np.arange(len(mask)), indices[np.argsort(ranks, kind="stable")[:count]])
