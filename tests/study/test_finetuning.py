from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.metrics import roc_auc_score

from neuromtl import load_model
from neuromtl.errors import InputError
from neuromtl.features.gbfs import GBFS
from neuromtl.features.pretrained import Pretrained
from neuromtl.models.engine import TrainerSettings
from neuromtl.models.linear.ridge import Ridge
from neuromtl.models.networks.finetuning import Finetune, MMoEFinetune
from neuromtl.models.networks.mmoe import MMoE, SharedBottom
from neuromtl.study.folds import KFold
from neuromtl.study.pretraining import OVERLAP_REASON, exclude_pretraining_subjects
from neuromtl.tasks import Task
from tests.studies import (
    QUICK_OVERRIDES,
    TINY_NETWORK,
    compute_predictions,
    create_engine,
    create_random_problem,
    create_small_cohort,
    create_small_design,
    run_study,
)

SIZES = {"hidden": 24, "tower": (16, 8), "learning_rate": 0.01, "dropout": 0.1}
TRAINER = TrainerSettings(max_epochs=25, precision="64-true")
TUNING = create_small_design(
    features=Pretrained(), model=Finetune(learning_rate=0.01, dropout=0.1), cv=KFold(folds=3), trainer=TRAINER
)
SOURCE_COHORT = create_small_cohort(subjects=300, effect=3)


@pytest.fixture(scope="module", params=[MMoE(experts=3, **SIZES), SharedBottom(**SIZES)], ids=lambda model: model.name)
def pretrained(request, tmp_path_factory):
    design = create_small_design(
        features=GBFS(alpha=2, neighbours=0), model=request.param, cv=KFold(folds=2), trainer=TRAINER
    )
    return load_model(run_study(SOURCE_COHORT, design, tmp_path_factory.mktemp("pretrained")).path)


def test_old_and_new_tasks_learn_on_bit_identical_experts(pretrained, tmp_path):
    cohort = create_small_cohort(subjects=96, effect=3, seed=1)
    cohort = replace(cohort, tasks=(Task("new", "binary"), cohort.tasks[1]))
    table = run_study(cohort, replace(TUNING, pretrained=pretrained), tmp_path).table("predictions.tsv")
    tuned = load_model(tmp_path)
    before, after = pretrained.fits[0]["state"], tuned.fits[0]["state"]
    expert_unit_count = before["expert_bias"].numel()
    assert torch.equal(after["input"][:, :expert_unit_count], before["input"][:, :expert_unit_count])
    assert torch.equal(after["expert_bias"], before["expert_bias"])
    assert not torch.equal(after["tower0_weight"][1], before["tower0_weight"][1])
    if pretrained.model.name == "mmoe":
        assert torch.equal(after["input"][:, -3:], before["input"][:, -3:])
        assert after["input"][:, -6:-3].abs().min() > 0
    third = create_small_cohort(subjects=200, effect=3, seed=2)
    predicted = tuned.predict_cohort(third)
    for index, task in enumerate(("new", "adhd")):
        rows, observed_mask = table[table["task"] == task], ~np.isnan(third.targets[:, index])
        assert roc_auc_score(rows["target"], rows["prediction"]) > 0.8
        assert roc_auc_score(third.targets[observed_mask, index], predicted[observed_mask, index]) > 0.8
    assert tuned.find_training_subjects(SOURCE_COHORT).all()


@pytest.mark.parametrize("pretrained_indices", [(0, 1), (1,), ()])
def test_cached_outputs_equal_those_of_the_full_network(pretrained_indices):
    model = MMoE(experts=3, standardize=True, **TINY_NETWORK)
    problem = create_random_problem(model)
    state = model.train(problem, create_engine()).state(0)
    problem = replace(problem, fits=replace(problem.fits, matrix=torch.zeros(3, dtype=torch.long)))
    source_tasks = tuple(
        task if index in pretrained_indices else Task("other", "binary") for index, task in enumerate(problem.tasks)
    )
    tuning = Finetune(batch_size=16).attach_source_network(state, source_tasks, problem.tasks)
    tuned = tuning.train(problem, create_engine())
    for fit in range(3):
        expected = tuning.predict(tuned.state(fit), problem.matrices[0].base)[problem.get_prediction_indices(fit)]
        torch.testing.assert_close(tuned.scores[fit, : len(expected)], expected)


def test_each_fold_of_the_papers_experiment_keeps_its_pretrained_bottom():
    problem = create_random_problem(MMoE())
    full = MMoE(experts=3, **TINY_NETWORK).train(problem, create_engine())
    tuned = MMoEFinetune(experts=3, **TINY_NETWORK).train(problem, create_engine())
    for fit in range(3):
        assert torch.equal(tuned.state(fit)["input"], full.state(fit)["input"])
        assert not torch.equal(tuned.state(fit)["tower1_weight"], full.state(fit)["tower1_weight"])


def test_pretraining_subjects_are_recognised_under_new_names_and_not_scored(pretrained, tmp_path):
    cohort = create_small_cohort(subjects=60, seed=1)
    cohort.edges[:5] = SOURCE_COHORT.edges[10:15]
    cohort.subjects.loc[7, "group"] = cohort.subjects.loc[0, "group"]
    run = run_study(cohort, replace(TUNING, pretrained=pretrained), tmp_path)
    excluded = set(cohort.subjects["subject"][[0, 1, 2, 3, 4, 7]])
    inclusion_table = run.table("subjects.tsv")
    assert set(inclusion_table[inclusion_table["reason"] == OVERLAP_REASON]["subject"]) == excluded
    assert set(run.table("predictions.tsv")["subject"]) == set(cohort.subjects["subject"]) - excluded


def test_fine_tuning_with_possible_leakage_or_without_a_network_is_refused(pretrained, tmp_path):
    new = create_small_cohort(seed=1)
    with pytest.raises(InputError, match="experiment=mmoe_finetune"):
        exclude_pretraining_subjects(SOURCE_COHORT, replace(TUNING, pretrained=pretrained))
    with pytest.raises(InputError, match="no record of its training scans"):
        exclude_pretraining_subjects(new, replace(TUNING, pretrained=replace(pretrained, fingerprints=None)))
    with pytest.raises(InputError, match="no shared layers to freeze"):
        exclude_pretraining_subjects(
            new, replace(TUNING, pretrained=run_study(SOURCE_COHORT, create_small_design(model=Ridge()), tmp_path).path)
        )


def test_fine_tuning_from_the_command_line(command, refusal):
    command("train", *QUICK_OVERRIDES, "out=base")
    tuning = ("train", "experiment=finetune", "data.regions=14", "data.subjects=40", "data.seed=1", "cv.folds=3")
    assert "pretrained=RUN" in refusal(*tuning)
    assert "Retraining the tower of asd" in command(*tuning, "pretrained=base", "out=tuned")
    assert len(pd.read_csv("tuned/predictions.tsv", sep="\t")) == 40
    command("train", *QUICK_OVERRIDES, "seed=1", "out=other")
    assert "holds a different run" in refusal(*tuning, "pretrained=other", "out=tuned")


def test_test_subjects_do_not_change_their_folds_other_fine_tuned_predictions(pretrained):
    cohort = create_small_cohort(seed=1)
    cohort = replace(cohort, tasks=(Task("new", "binary"), cohort.tasks[1]))
    design = create_small_design(features=Pretrained(), model=Finetune(batch_size=16))
    rows = np.flatnonzero(cohort.columns["fold"] == "0")[:12]
    targets, edges = cohort.targets.copy(), cohort.edges.copy()
    targets[rows], edges[rows] = 1 - targets[rows], np.roll(edges[rows], 1, axis=1) * 0.5
    before, after = (
        compute_predictions(variant, replace(design, pretrained=pretrained))
        for variant in (cohort, replace(cohort.replace_input(edges=edges), targets=targets))
    )
    changed_mask = ~np.isclose(before["prediction"], after["prediction"], rtol=0, atol=1e-10)
    peer_mask = (before["fold"] == "0") & ~before["subject"].isin(cohort.subjects["subject"][rows])
    assert peer_mask.sum() == 12
    assert not changed_mask[peer_mask].any()
    assert changed_mask[before["fold"] != "0"].any()


@pytest.mark.parametrize("pretrained_indices", [(0, 1), (1,)])
def test_towers_follow_the_training_controls(pretrained_indices):
    model = MMoE(experts=3, standardize=True, **TINY_NETWORK)
    problem = create_random_problem(model)
    state = model.train(problem, create_engine()).state(0)
    problem = replace(problem, fits=problem.fits.take(torch.tensor([0])))
    x = problem.matrices[0].base
    source_tasks = tuple(
        task if index in pretrained_indices else Task("other", "binary") for index, task in enumerate(problem.tasks)
    )
    tuning = Finetune(optimizer="sgd", weight_decay=0.5, dropout=0.0).attach_source_network(
        state, source_tasks, problem.tasks
    )
    settings = {name: torch.tensor([value], dtype=torch.float64) for name, value in tuning.grid()[0].items()}
    problem = replace(problem, fits=replace(problem.fits, settings=settings))
    trained = tuning.train(problem, create_engine(max_epochs=1))
    tuned = trained.state(0)
    expected_scores = tuning.predict(tuned, x)[problem.get_prediction_indices(0)]
    torch.testing.assert_close(trained.scores[0, : len(expected_scores)], expected_scores)
    assert torch.equal(tuned["input"][:, :18], state["input"][:, :18])
    # One full-batch step of SGD on the continuous task's squared error.
    train_mask = problem.fits.splits.train[0]
    weight = state["tower0_weight"].clone().requires_grad_()
    with torch.enable_grad():
        errors = model.predict(state | {"tower0_weight": weight}, x)[:, 1] - problem.targets[0, :, 1].nan_to_num()
        errors = errors[train_mask & problem.membership[:, 1]] / state["target_scale"][1]
        (errors.square().sum() / train_mask.sum()).backward()
    expected = (weight - 0.001 * (weight.grad + 0.5 * weight)).detach()
    torch.testing.assert_close(tuned["tower0_weight"][1], expected[1], rtol=0, atol=1e-9)


def test_the_tuning_stage_of_each_fold_follows_the_training_controls():
    keys = {"experts": 3, "optimizer": "sgd", "learning_rate": 1e-9, **TINY_NETWORK}
    problem = create_random_problem(MMoE(**keys))
    full = MMoE(**keys).train(problem, create_engine())
    model = MMoEFinetune(**keys, weight_decay=1e6, tuning_epochs=2)
    tuned = model.retrain_towers([full.state(fit) for fit in range(3)], problem, create_engine())
    for fit in range(3):
        assert torch.equal(tuned.state(fit)["input"], full.state(fit)["input"])
        ratios = tuned.state(fit)["tower1_weight"] / full.state(fit)["tower1_weight"]
        assert ratios.max() < 0.999
        assert ratios.std() < 1e-4
