"""The LightningModules, under a standard Lightning Trainer."""

import lightning as L
import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from sklearn.metrics import roc_auc_score
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader

from neuromtl import (
    CentralizedModule,
    CentralizedRegressor,
    Cohort,
    CohortDataModule,
    InputError,
    MMoEModule,
    centralized_objective,
)
from neuromtl.data.simulated import Simulated
from neuromtl.fits import draw_epoch
from neuromtl.models.linear.sparse import Centralized
from neuromtl.models.networks.mmoe import MMoE
from tests.studies import compute_predictions, create_small_design

NETWORK = {"experts": 3, "hidden": 6, "tower": (5, 3), "learning_rate": 0.01, "standardize": True}
SOURCE = Simulated(subjects=120, regions=10, volumes=60, dead_fraction=0, effect=3)


def create_trainer(**keys):
    quiet = dict.fromkeys(("logger", "enable_progress_bar", "enable_model_summary"), False)
    return L.Trainer(accelerator="cpu", enable_checkpointing="callbacks" in keys, **quiet, **keys)


def create_backbone():
    return nn.Sequential(nn.Linear(45, 8), nn.Tanh(), nn.Dropout(0.1))


@pytest.fixture(scope="module")
def cohort():
    """A binary task and a continuous task, observed in different subsets of the subjects."""
    table = SOURCE.table()
    table = table.assign(score=(50 + 10 * table["case"] + table["age"]).where(table.index % 5 > 0))
    table["case"] = table["case"].where(table.index % 7 > 0)
    return Cohort.from_arrays(SOURCE.series(), table, tasks=[{"column": "case"}, {"column": "score"}])


@pytest.fixture
def data(cohort):
    torch.manual_seed(0)
    return CohortDataModule(cohort, batch_size=16, validation=0.25)


class KeyedDropout(MMoEModule):
    """Uses the same dropout masks as a study."""

    def on_train_epoch_start(self):
        shape, subject_count = (len(self.tasks), self.hparams["tower"][0]), len(self.data.dataset("train"))
        draws = draw_epoch(self.data.split.seed, self.current_epoch, subject_count, shape, self.device)[1]
        rate = self.hparams["dropout"]
        self.factors = iter(((draws >= rate).double() / (1 - rate)).split(self.data.batch_size))
        self.network.dropout.forward = lambda ones: next(self.factors) if self.training else ones


@pytest.mark.parametrize(("module_class", "dropout"), [(MMoEModule, 0.0), (KeyedDropout, 0.25)])
def test_mmoe_equals_the_fit_of_a_study(cohort, module_class, dropout):
    design = create_small_design(model=MMoE(**NETWORK, dropout=dropout, batch_size=16))
    expected = compute_predictions(cohort, design).query("fold == '1'")
    data = CohortDataModule(cohort, batch_size=16, cv=design.cv, fold=1, validation=0)
    module, trainer = module_class(**NETWORK, dropout=dropout), create_trainer(max_epochs=2, precision="64-true")
    trainer.fit(module, data)
    predicted = torch.cat(trainer.predict(module, data)).numpy()
    rows = data.subjects("predict").reset_index().set_index("subject")["index"][expected["subject"]]
    difference = predicted[rows, (expected["task"] == "score").astype(int)] - expected["prediction"]
    assert len(expected) > 30 and difference.abs().max() < 1e-9


@pytest.mark.parametrize("penalty", ["squared", "paper"])
@pytest.mark.parametrize("batch_size", [None, 16])
def test_centralized_reaches_the_objective_of_the_solver(penalty, batch_size):
    table = SOURCE.table().eval("y = age / 5 + 4 * case")
    cohort = Cohort.from_arrays(SOURCE.series(), table, target="y", split_by="study")
    data = CohortDataModule(cohort, batch_size=batch_size, validation=0)
    keys = {"gamma": 0.2, "coupling": 3.0, "penalty": penalty}
    module = CentralizedModule(**keys, standardize=False, steps=20)
    create_trainer(max_epochs=10).fit(module, data)
    x, targets = (part.double() for part in data.dataset("train").tensors)
    solved = CentralizedRegressor(**keys, standardize=False, tol=1e-9).fit(
        x.numpy(), targets.nansum(1).numpy(), task=targets.isnan()[:, 0].numpy()
    )
    best = centralized_objective(torch.tensor(solved.coef_), x, targets, **keys)
    reached = centralized_objective(
        module.weights.double(), x, targets, **keys, intercept=module.intercept.detach().double()
    )
    assert module.weights.count_nonzero() > 4
    assert abs(reached / best - 1) < 1e-3


def test_centralized_equals_the_fit_of_a_study_on_tasks_in_different_units(cohort):
    model = Centralized(gamma=0.5, coupling=3.0, relative=False, tolerance=1e-10)
    design = create_small_design(model=model)
    expected = compute_predictions(cohort, design).query("fold == '1' and task == 'score'")["prediction"]
    data = CohortDataModule(cohort, batch_size=16, cv=design.cv, fold=1, validation=0)
    module, trainer = CentralizedModule(0.5, 3.0, tolerance=1e-10), create_trainer(max_epochs=3, precision="64-true")
    trainer.fit(module, data)
    x, targets = data.dataset("test").tensors
    np.testing.assert_allclose(module(x).detach()[~targets[:, 1].isnan(), 1], expected, rtol=1e-5)


def test_centralized_trains_a_backbone(data):
    def compute_objective(learning_rate):
        torch.manual_seed(0)
        trainer = create_trainer(max_epochs=8)
        trainer.fit(CentralizedModule(gamma=0.5, backbone=create_backbone(), learning_rate=learning_rate), data)
        return trainer.callback_metrics["train/objective"]

    assert compute_objective(0.01) < 0.9 * compute_objective(0.0)


def test_centralized_learns_when_stopped_within_an_epoch(data):
    module = CentralizedModule(gamma=0.5)
    create_trainer(max_steps=3).fit(module, data)
    assert module.weights.any()


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed", "64-true"])
@pytest.mark.parametrize("name", ["mmoe", "centralized", "backbone"])
def test_a_checkpoint_holds_every_weight_and_tests_as_it_predicts(data, tmp_path, name, precision):
    def create_arguments():
        return {"backbone": create_backbone()} if name == "backbone" else {}

    module = (
        MMoEModule(**NETWORK, dropout=np.float64(0.1))
        if name == "mmoe"
        else CentralizedModule(gamma=np.float64(0.5), steps=20, **create_arguments())
    )
    checkpoint = ModelCheckpoint(tmp_path, monitor="val/case/auroc", mode="max", save_top_k=-1)
    trainer = create_trainer(max_epochs=2, precision=precision, callbacks=[checkpoint])
    trainer.fit(module, data)
    assert {"train/loss", "val/loss", "val/score/pearson_r"} <= trainer.callback_metrics.keys()
    last_path = max(checkpoint.best_k_models)
    loaded = type(module).load_from_checkpoint(last_path, weights_only=True, **create_arguments())
    assert_close(loaded.state_dict(), module.state_dict(), rtol=0, atol=0)

    (scores,) = trainer.test(loaded, data, verbose=False)
    predicted = torch.cat(trainer.predict(module, data.test_dataloader())).numpy()
    case, score = data.dataset("test").tensors[1].numpy().T
    observed_mask = ~np.isnan(case)
    assert scores["test/case/auroc"] == pytest.approx(roc_auc_score(case[observed_mask], predicted[observed_mask, 0]))
    assert scores["test/score/mae"] == pytest.approx(np.nanmean(abs(predicted[:, 1] - score)), rel=1e-5)
    assert scores["test/score/mae"] < 12
    if name == "backbone":
        with pytest.raises(InputError, match="backbone="):
            CentralizedModule.load_from_checkpoint(last_path)


def test_a_resumed_fit_is_identical_to_an_uninterrupted_fit(data, tmp_path):
    uninterrupted, resumed, first = (MMoEModule(**NETWORK, dropout=0) for _ in range(3))
    create_trainer(max_epochs=2).fit(uninterrupted, data)
    (trainer := create_trainer(max_epochs=1)).fit(first, data)
    trainer.save_checkpoint(tmp_path / "first.ckpt")
    create_trainer(max_epochs=2).fit(resumed, data, ckpt_path=tmp_path / "first.ckpt")
    assert_close(resumed.state_dict(), uninterrupted.state_dict())


def test_a_module_refuses_another_fold_and_other_features(cohort, data, tmp_path):
    module, trainer, path = MMoEModule(**NETWORK), create_trainer(max_epochs=1), tmp_path / "fold0.ckpt"
    trainer.fit(module, data)
    trainer.save_checkpoint(path)
    other = CohortDataModule(cohort, fold=1)
    for attempt in (
        lambda: create_trainer().test(MMoEModule.load_from_checkpoint(path), other),
        lambda: create_trainer().test(MMoEModule(**NETWORK), other, ckpt_path=path),
        lambda: create_trainer(max_epochs=1).fit(module, other),
    ):
        with pytest.raises(InputError, match="has trained on"):
            attempt()
    with pytest.raises(InputError, match="other features"):
        create_trainer().predict(module, CohortDataModule(cohort, features="tangent", validation=0.25))


def test_loaders_without_a_data_module_require_width_and_tasks(data):
    loader = DataLoader(data.dataset("train"), 16)
    with pytest.raises(InputError, match="width= and tasks="):
        create_trainer(max_epochs=1).fit(MMoEModule(), loader)
    module = MMoEModule(**NETWORK, width=data.width, tasks=data.tasks)
    (trainer := create_trainer(max_epochs=5)).fit(module, loader)
    predicted = torch.cat(trainer.predict(module, loader))
    assert abs(predicted[:, 1].mean() - loader.dataset.tensors[1][:, 1].nanmean()) < 5
