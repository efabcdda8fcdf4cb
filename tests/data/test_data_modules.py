"""Every DataModule under a Trainer, and which subjects its features are fitted on."""

from dataclasses import replace

import lightning as L
import numpy as np
import pytest
import torch
from sklearn.decomposition import PCA
from sklearn.feature_selection import SelectKBest

import neuromtl
from neuromtl import CohortDataModule, InputError
from tests.cohorts import edit_table, write_abide, write_adhd200_matrices, write_pnc
from tests.studies import create_small_cohort

SPLIT_NAMES = ("train", "validation", "test")
COLUMN_CV = {"name": "column", "column": "fold"}


@pytest.mark.parametrize("name", ["Cohort", "Abide", "Adhd200", "AbideAdhd200", "Pnc"])
def test_a_trainer_fits_tests_and_predicts(name, locations, request):
    keys = {"batch_size": 8, "features": "tangent", "cv": {"name": "kfold", "folds": 3}, "validation": 0.3}
    if "Abide" in name:
        write_abide(locations.data_root)
    if "Adhd200" in name:
        write_adhd200_matrices(locations.data_root)
    if name == "Pnc":
        write_pnc(locations.data_root, "xcpd")
    source = [request.getfixturevalue("source")(target="Age")] if name == "Cohort" else []
    data = getattr(neuromtl, f"{name}DataModule")(*source, locations, **keys)
    disabled_outputs = dict.fromkeys(("logger", "enable_progress_bar", "enable_checkpointing"), False)
    trainer, module = L.Trainer(max_epochs=1, accelerator="cpu", **disabled_outputs), neuromtl.MMoEModule(2, 4)
    trainer.fit(module, data)
    (scores,) = trainer.test(module, data, verbose=False)
    assert all(np.isfinite(scores[f"test/{task.name}/{task.kind.primary_metric}"]) for task in data.tasks)

    all_subjects = data.subjects("predict")["subject"]
    assert sorted(subject for split_name in SPLIT_NAMES for subject in data.subjects(split_name)["subject"]) == sorted(
        all_subjects
    )
    test_mask = torch.tensor(all_subjects.isin(data.subjects("test")["subject"]).to_numpy())
    torch.testing.assert_close(
        torch.cat(trainer.predict(module, data))[test_mask],
        torch.cat(trainer.predict(module, data.test_dataloader())),
        # The network runs in float32, and its sums differ with the batch.
        rtol=1e-5,
        atol=1e-6,
    )


@pytest.mark.parametrize(
    "features",
    [
        {"name": "tangent", "combat": True, "confounds": ["motion"]},
        {"name": "gbfs", "alpha": 1.5, "neighbours": 1},
        PCA(5),
        SelectKBest(k=5),
    ],
)
@pytest.mark.parametrize("split_name", ["validation", "test"])
def test_a_held_out_subject_changes_nothing_else(features, split_name):
    cohort = create_small_cohort()
    before = CohortDataModule(cohort, features=features, cv=COLUMN_CV)
    changed_mask = cohort.subjects["subject"].isin(before.subjects(split_name)["subject"][::2]).to_numpy()
    edges, targets = cohort.edges.copy(), cohort.targets.copy()
    edges[changed_mask] = np.roll(edges[changed_mask], 1, axis=1) / 2
    if split_name == "test":
        targets[changed_mask] = 1 - targets[changed_mask]
    after = CohortDataModule(
        replace(cohort.replace_input(edges=edges), targets=targets), features=features, cv=COLUMN_CV
    )
    x, y = (data.dataset("predict").tensors[0].numpy() for data in (before, after))
    np.testing.assert_array_equal(x[~changed_mask], y[~changed_mask])
    assert (x[changed_mask] != y[changed_mask]).any()


def test_new_subjects_get_the_folds_features():
    cohort = create_small_cohort()
    data = CohortDataModule(cohort, features="tangent")
    (batch,) = data.loader(cohort.take(np.arange(5)))
    torch.testing.assert_close(tuple(batch), data.dataset("predict")[:5], equal_nan=True)


def test_subjects_without_a_target_are_predicted(source, dataset, locations):
    edit_table(dataset.table, 0, {"Age": "n/a"})
    data = CohortDataModule(source(target="Age"), locations, fold=None, validation=0)
    assert len(data.dataset("train")) == len(data.dataset("predict")) - 1 == len(dataset.ids) - 1


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"fold": 99}, "not among"),
        ({"fold": None}, "no test set"),
        ({"validation": 0.9}, "validation must"),
        ({"features": {"name": "tangent", "shrinkage": [0.1, 0.5]}}, "one value"),
    ],
)
def test_invalid_keys_are_refused(keys, message):
    with pytest.raises(InputError, match=message):
        CohortDataModule(create_small_cohort(), **keys).test_dataloader()
