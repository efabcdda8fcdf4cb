"""Any nn.Module, and the built-in architectures, in a whole study."""

import lightning as L
import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.metrics import roc_auc_score

from neuromtl import Cohort, CohortDataModule, Design, InputError, MMoEModule, NetworkModule, TorchModel, load_model
from neuromtl.data.simulated import Simulated
from neuromtl.features.gbfs import GBFS
from neuromtl.features.pearson import Pearson
from neuromtl.models.networks.mmoe import MMoE
from tests.networks import SMALL_ARCHITECTURES, SmallNetwork, create_mixed_cohort, create_scans_and_table
from tests.studies import EXACT_TRAINER, compute_predictions, create_small_cohort, run_study

FOLDS = {"name": "kfold", "folds": 2, "inner_folds": 2}
SCANS, COHORT = create_mixed_cohort()


def create_design(model, features="pearson", trainer=EXACT_TRAINER, **keys):
    return Design(features, model, FOLDS, trainer, **{"stability": False, **keys})


def create_trainer():
    return L.Trainer(
        max_epochs=2,
        precision="64-true",
        accelerator="cpu",
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )


class AbsoluteLoss(NetworkModule):
    def compute_subject_losses(self, outputs, targets, observed_mask):
        return (outputs - targets).abs()


@pytest.mark.parametrize("name", SMALL_ARCHITECTURES)
def test_an_architecture_finds_a_planted_effect_and_none_in_shuffled_labels(name):
    source = Simulated(subjects=160, regions=8, volumes=60, effect=4, sites=1, dead_fraction=0)
    table = source.table()
    table["shuffled"] = np.random.default_rng(0).permutation(table["case"])
    cohort = Cohort.from_arrays(source.series(), table, tasks=[{"column": "case"}, {"column": "shuffled"}])
    model = {"name": name, **SMALL_ARCHITECTURES[name], "learning_rate": 0.01, "batch_size": 20}
    predictions = compute_predictions(cohort, create_design(model, trainer={"max_epochs": 12}))
    scores = {task: roc_auc_score(table[task], part["decision_score"]) for task, part in predictions.groupby("task")}
    assert scores["case"] > 0.8
    assert scores["shuffled"] == pytest.approx(0.5, abs=0.13)


@pytest.mark.parametrize("features", [Pearson(combat=True, confounds=("motion",)), GBFS(alpha=1, neighbours=0)])
def test_a_matrix_holds_the_folds_features(features, tmp_path):
    inputs = []

    class Recording(SmallNetwork):
        def forward(self, x):
            inputs.append(x.detach())
            return super().forward(x)

    cohort = create_small_cohort(effect=5)
    model = TorchModel(Recording, input="matrix", batch_fits=False)
    run = run_study(cohort, create_design(model, features), tmp_path)
    data = CohortDataModule(cohort, features=features, cv=FOLDS, validation=0)
    matrices = torch.cat([x for x in inputs if x.shape[1:] == (14, 14)])
    assert torch.equal(matrices, matrices.mT) and not matrices.diagonal(0, 1, 2).any()
    edges = matrices[:, *np.triu_indices(14, 1)]
    expected = data.dataset("test").tensors[0].double()
    if features.is_selector:
        columns = data._fitted_features[0]["columns"]
        assert 0 < len(columns) < 91
        expected = expected.new_zeros(len(expected), 91).index_copy(1, columns, expected)
    assert torch.cdist(expected, edges.double(), torch.inf).amin(1).max() < 1e-4
    assert np.isfinite(load_model(run.path, network=Recording).predict_cohort(cohort)).all()


@pytest.mark.parametrize(
    ("kind", "module_class"), [("vector", AbsoluteLoss), ("matrix", NetworkModule), ("series", NetworkModule)]
)
def test_the_users_trainer_its_checkpoint_and_the_saved_model_give_the_same_final_fit(kind, module_class, tmp_path):
    keys = {"optimizer": "adamw", "weight_decay": 0.1, "scheduler": "cosine", "task_weighting": "uncertainty"}
    module = module_class(SmallNetwork, kind, {"hidden": 4}, standardize=True, learning_rate=0.01, **keys)
    design = create_design(module)
    saved = load_model(run_study(COHORT, design, tmp_path / "run").path, network=SmallNetwork)
    expected = saved.predict(SCANS).to_numpy()
    np.testing.assert_allclose(saved.predict(SCANS[6]).to_numpy(), expected[6:7], atol=1e-8)

    batch_size = design.model.get_batch_size()
    data = CohortDataModule(COHORT, None, batch_size, fold=None, cv=FOLDS, validation=0, series=kind == "series")
    trainer = create_trainer()
    trainer.fit(module, data)
    trainer.save_checkpoint(tmp_path / "module.ckpt")
    loaded = module_class.load_from_checkpoint(tmp_path / "module.ckpt", network=SmallNetwork)
    for candidate in (module, loaded):
        np.testing.assert_allclose(torch.cat(trainer.predict(candidate, data)), expected, atol=1e-5)


def test_a_series_module_validates_and_tests_and_refuses_features():
    data = CohortDataModule(COHORT, batch_size=16, cv=FOLDS, validation=0.2, series=True, volumes=25)
    module, trainer = NetworkModule(SmallNetwork, "series", mixup=0.2), create_trainer()
    trainer.fit(module, data)
    assert np.isfinite(trainer.test(module, data, verbose=False)[0]["test/loss"])
    with pytest.raises(InputError, match="expects series=True"):
        trainer.predict(module, CohortDataModule(COHORT))


@pytest.mark.parametrize("kind", ["matrix", "series"])
def test_shards_resume_to_the_single_run_with_a_grid_early_stopping_and_permutations(kind, tmp_path):
    model = TorchModel(SmallNetwork, input=kind, parameters={"hidden": [2, 5]}, patience=1, validation=0.2)
    design = create_design(model, permutations=1, calibrate=True, stability=True)
    single = run_study(COHORT, design, tmp_path / "single")
    assert not run_study(COHORT, design, tmp_path / "sharded", shard=1, shards=2).complete
    resumed = run_study(COHORT, design, tmp_path / "sharded")
    pd.testing.assert_frame_equal(resumed.predictions, single.predictions, atol=1e-7)
    pd.testing.assert_frame_equal(resumed.edges, single.edges, atol=1e-6)
    null_means = [run.metrics()["permutations"]["score"]["null_mean"] for run in (resumed, single)]
    assert null_means[0] == pytest.approx(null_means[1])
    assert np.isfinite(single.edges["pattern"]).all()


def test_inner_folds_select_a_parameter_and_callbacks_see_the_curves(tmp_path):
    class Scaled(SmallNetwork):
        def __init__(self, input_size, output_count, gain):
            super().__init__(input_size, output_count)
            self.gain = gain

        def forward(self, x):
            return super().forward(self.gain * x)

    losses = []
    callback = L.pytorch.callbacks.LambdaCallback(
        on_train_epoch_end=lambda trainer, module: losses.append(float(trainer.callback_metrics["train/loss"]))
    )
    cohort = Cohort.from_arrays(*create_scans_and_table(subjects=120, volumes=100, effect=5), target="case")
    model = TorchModel(Scaled, parameters={"gain": [0, 1]}, learning_rate=0.03)
    run = run_study(cohort, create_design(model, trainer={"max_epochs": 10}), tmp_path, callbacks=[callback])
    assert load_model(run.path, network=Scaled).fits[0]["state"]["parameters"] == {"gain": 1}
    assert losses[-1] < 0.5 * losses[-10]


@pytest.mark.parametrize("kind", ["matrix", "series"])
def test_lesions_train_networks_on_fewer_regions(kind, tmp_path):
    names = [f"7Networks_LH_{network}_{index}" for index, network in enumerate(["Vis", "Default"] * 7, 1)]
    cohort = Cohort.from_arrays(*create_scans_and_table(), target="case", region_names=names)
    sizes = set()

    def create_network(input_size, output_count):
        sizes.add(input_size)
        return SmallNetwork(input_size, output_count)

    assert run_study(cohort, create_design(TorchModel(create_network, input=kind), lesions=True), tmp_path).complete
    assert sizes == {7, 14}


def test_design_takes_classes_instances_and_lightning_modules():
    def predict(model):
        return compute_predictions(COHORT, create_design(model))["prediction"]

    expected = predict(SmallNetwork)
    np.testing.assert_allclose(predict(NetworkModule(SmallNetwork)), expected, atol=1e-8)
    assert np.isfinite(predict(SmallNetwork(91, len(COHORT.tasks)))).all()
    assert not np.allclose(predict(AbsoluteLoss(SmallNetwork)), expected, atol=1e-5)
    assert Design(model=MMoEModule(experts=2, hidden=5)).model.describe() == MMoE(experts=2, hidden=5).describe()
