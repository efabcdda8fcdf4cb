import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from sklearn.metrics import roc_auc_score
from torch import nn

from neuromtl import load_model
from neuromtl.errors import InputError
from neuromtl.features.pretrained import Pretrained
from neuromtl.models.base import Model
from neuromtl.models.engine import TrainerSettings
from neuromtl.models.networks.finetuning import Finetune
from neuromtl.models.networks.torch_model import TorchModel
from neuromtl.models.probes import score_probes
from neuromtl.study.folds import KFold
from neuromtl.study.pretraining import OVERLAP_REASON, exclude_pretraining_subjects
from neuromtl.tasks import Task
from tests.studies import (
    compute_predictions,
    create_engine,
    create_random_problem,
    create_small_cohort,
    create_small_design,
    run_study,
)

SOURCE_COHORT = create_small_cohort(subjects=60, effect=3)
COHORT = create_small_cohort(subjects=60, effect=3, seed=1)
COHORT = replace(COHORT, tasks=(Task("new", "binary"), COHORT.tasks[1]))
TUNING = create_small_design(features=Pretrained(), model=Finetune(batch_size=16))


class Network(nn.Module):
    """Has batch statistics and dropout to freeze, and no submodule named ``head``."""

    def __init__(self, input_size, output_count):
        super().__init__()
        self.bottom = nn.Sequential(nn.Linear(input_size, 32), nn.BatchNorm1d(32), nn.Dropout(0.2))
        self.outputs = nn.ModuleList(nn.Linear(32, 1) for _ in range(output_count))

    def forward(self, x):
        embedding = self.bottom(x)
        return torch.cat([output(embedding) for output in self.outputs], 1)


def pretrain(model, directory):
    return run_study(SOURCE_COHORT, create_small_design(model=model, cv=KFold(folds=2)), directory).path


@pytest.fixture(scope="module")
def series_run(tmp_path_factory):
    return pretrain(Model.build({"name": "mean_mlp", "hidden": 8, "volumes": 25}), tmp_path_factory.mktemp("series"))


@pytest.fixture(scope="module")
def torch_run(tmp_path_factory):
    return pretrain(TorchModel(Network), tmp_path_factory.mktemp("torch"))


def create_problem(model):
    problem = create_random_problem(model)
    x = problem.matrices[0].base[:, :10].clone()
    return replace(problem, matrices=[replace(problem.matrices[0], base=x)] * 3), x


@pytest.mark.parametrize("name", ["brainnetcnn", "brain_transformer", "gcn", "ple"])
def test_tuning_starts_at_the_source_and_its_state_repeats_its_scores(name):
    source = Model.build({"name": name, "hidden": 4, "tower": (4,)})
    problem, x = create_problem(source)
    state = source.train(replace(problem, fits=problem.fits.take(torch.tensor([0]))), create_engine()).state(0)

    def tune(initial_state, learning_rate):
        model = Finetune(learning_rate=learning_rate)
        model = model.attach_source_network(initial_state, problem.tasks, problem.tasks, source)
        return model, model.train(create_problem(model)[0], create_engine())

    model, tuned = tune(state, 0.01)
    for fit in range(3):
        expected = model.predict(tuned.state(fit), x)[problem.get_prediction_indices(fit)]
        torch.testing.assert_close(tuned.scores[fit, : len(expected)], expected)
    torch.testing.assert_close(
        tuned.probe_scores, score_probes(model, problem, tuned, problem.membership), equal_nan=True
    )
    for initial_model, initial_state in ((source, state), (model, tuned.state(0))):
        expected = initial_model.predict(initial_state, x)
        actual = model.predict(tune(initial_state, 1e-14)[1].state(0), x)
        torch.testing.assert_close(actual[:, 0], expected[:, 0])
        train_mask = problem.fits.splits.train[0] & problem.membership[:, 1]
        shift = problem.targets[0, train_mask, 1].mean() - expected[train_mask, 1].mean()
        torch.testing.assert_close(actual[:, 1], expected[:, 1] + shift)


def test_a_users_network_stays_frozen_learns_a_new_task_and_is_tuned_again(torch_run, tmp_path):
    model = Finetune(network=f"{__name__}:Network", learning_rate=0.02, optimizer="adamw", scheduler="cosine")
    design = replace(TUNING, model=model, pretrained=torch_run, trainer=TrainerSettings(max_epochs=15))
    cohort = replace(create_small_cohort(subjects=160, effect=6, seed=1), tasks=COHORT.tasks)
    table = run_study(cohort, design, tmp_path / "first").table("predictions.tsv").query("task == 'new'")
    assert roc_auc_score(table["target"], table["prediction"]) > 0.7
    assert __name__ not in json.dumps(json.loads((tmp_path / "first/model/model.json").read_text())["model"])
    with pytest.raises(InputError, match="needs the code of its network"):
        load_model(tmp_path / "first").predict_cohort(cohort)
    first = load_model(tmp_path / "first", network=Network)
    run_study(create_small_cohort(subjects=40, seed=2), replace(TUNING, pretrained=first), tmp_path / "second")
    second = load_model(tmp_path / "second", network=Network)
    before = load_model(torch_run, network=Network).fits[0]["state"]["network"]
    torch.testing.assert_close(second.fits[0]["state"]["network"], before, rtol=0, atol=0)
    assert np.isfinite(second.predict_cohort(cohort)).all()
    assert second.find_training_subjects(SOURCE_COHORT).all()


def test_a_users_network_must_be_given_and_cannot_be_borrowed_from(torch_run, series_run, tmp_path):
    with pytest.raises(InputError, match=r"model\.network=my_file\.py:Network"):
        run_study(COHORT, replace(TUNING, pretrained=torch_run), tmp_path)
    with pytest.raises(InputError, match="is for a pretrained run of model=torch"):
        run_study(COHORT, replace(TUNING, model=Finetune(network=Network), pretrained=series_run), tmp_path)
    with pytest.raises(InputError, match="cannot borrow from a pretrained run of model=torch"):
        run_study(COHORT, create_small_design(model="centralized_ridge", pretrained=torch_run), tmp_path)


def test_the_saved_model_of_a_holdout_run_on_series_repeats_its_predictions(series_run, tmp_path):
    design = replace(TUNING, cv={"name": "holdout", "column": "fold", "test": "0"}, pretrained=series_run)
    table = run_study(COHORT, design, tmp_path).table("predictions.tsv")
    rows = COHORT.subjects.reset_index(drop=True).reset_index().set_index("subject").loc[table["subject"], "index"]
    predictions = load_model(tmp_path).predict_cohort(COHORT)[rows, (table["task"] != "new").astype(int)]
    np.testing.assert_allclose(predictions, table["prediction"], atol=1e-5)


def test_test_subjects_do_not_change_their_folds_other_predictions(series_run):
    rows = np.flatnonzero(COHORT.columns["fold"] == "0")[:6]
    series = COHORT.load_series()
    starts = series.starts.copy()
    starts[rows] = starts[-1]
    targets = COHORT.targets.copy()
    targets[rows] = 1 - targets[rows]
    changed = replace(COHORT.replace_input(series=replace(series, starts=starts)), targets=targets)
    before, after = (compute_predictions(item, replace(TUNING, pretrained=series_run)) for item in (COHORT, changed))
    peer_mask = (before["fold"] == "0") & ~before["subject"].isin(COHORT.subjects["subject"][rows])
    assert peer_mask.any()
    assert before[peer_mask].equals(after[peer_mask])
    assert not before[before["fold"] != "0"].equals(after[before["fold"] != "0"])


def test_pretraining_subjects_are_excluded(series_run):
    edges = COHORT.edges.copy()
    edges[:5] = SOURCE_COHORT.edges[10:15]
    cohort = COHORT.replace_input(edges=edges, series=COHORT.load_series())
    cohort = exclude_pretraining_subjects(cohort, replace(TUNING, pretrained=series_run))
    assert (cohort.inclusion_table["reason"] == OVERLAP_REASON).sum() == 5
    np.testing.assert_array_equal(cohort.load_series().starts, COHORT.load_series().starts[5:])


def test_ridge_borrows_from_a_network_on_series(series_run, tmp_path):
    source = replace(load_model(series_run), skill=torch.ones(2, 2, dtype=torch.float64))
    run_study(COHORT, create_small_design(model="centralized_ridge", cv=KFold(folds=2), pretrained=source), tmp_path)
    model = load_model(tmp_path)
    assert model.fits[0]["state"]["lent"].abs().max() > 0
    assert np.isfinite(model.predict_cohort(COHORT)).all()
