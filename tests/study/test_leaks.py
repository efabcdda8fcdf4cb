"""With the folds fixed, nothing about a test subject may change another prediction in its fold."""

import itertools
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.torch import load_file

from neuromtl import Cohort, TorchModel
from neuromtl.data.series import Series
from neuromtl.features.gbfs import GBFS
from neuromtl.features.log_views import LogViews
from neuromtl.features.pearson import Pearson
from neuromtl.features.tangent import Tangent
from neuromtl.features.tangent_views import TangentViews
from neuromtl.models.base import Model, PathModel
from neuromtl.models.linear.base import LinearModel
from neuromtl.models.linear.ridge import Ridge
from neuromtl.models.linear.sparse import Centralized
from neuromtl.models.networks.finetuning import MMoEFinetune
from neuromtl.models.networks.mmoe import MMoE, SharedBottom, SingleTask
from neuromtl.study.folds import Holdout
from tests.networks import INPUT_KINDS, SMALL_ARCHITECTURES, SmallNetwork
from tests.studies import (
    TINY_NETWORK,
    compute_final_predictions,
    compute_predictions,
    create_small_cohort,
    create_small_design,
    run_study,
)

ADJUSTED = {"combat": True, "confounds": ("motion",), "covariates": ("age", "site")}
PIPELINES = {
    "pearson": {},
    "gbfs": {"features": GBFS(alpha=1.5, neighbours=1)},
    "early stopping": {"features": GBFS(alpha=1.5, neighbours=0), "model": MMoE(experts=2, patience=1, **TINY_NETWORK)},
    "grid": {"features": GBFS(alpha=1.5), "model": SharedBottom(learning_rate=(0.001, 0.1), **TINY_NETWORK)},
    **{
        f"{kind} network, {batch_fits=}": {
            "features": Pearson(combat=kind == "matrix"),
            "model": TorchModel(
                SmallNetwork, input=kind, parameters={"dropout": 0.3}, standardize=True, batch_fits=batch_fits
            ),
        }
        for kind in INPUT_KINDS
        for batch_fits in (True, False)
    },
    **{name: {"model": {"name": name, **keys}} for name, keys in SMALL_ARCHITECTURES.items()},
    "single task": {"model": SingleTask(**TINY_NETWORK)},
    "gbfs and ridge": {"features": GBFS(alpha=1.5, neighbours=1), "model": Ridge(standardize=True)},
    "fine-tuning": {"features": GBFS(alpha=1.5, neighbours=1), "model": MMoEFinetune(experts=2, **TINY_NETWORK)},
    "tangent": {"features": Tangent(shrinkage=(0.2, 0.6), reference="geometric"), "model": Ridge()},
    "tangent views": {"features": TangentViews(**ADJUSTED), "model": Ridge()},
    "span ensemble": {
        "features": TangentViews(span=True),
        "ensemble": 2,
        "class_weight": "balanced",
        "calibrate": True,
    },
    "adjusted pearson": {"features": Pearson(**ADJUSTED), "model": Ridge(), "threshold": "balanced"},
    "adjusted gbfs": {"features": GBFS(alpha=1.5, neighbours=1, **ADJUSTED), "stability": True},
    "log views": {"features": "log_views", "model": "centralized_ridge", "permutations": 2},
    "adjusted log views": {"features": LogViews(**ADJUSTED), "model": "centralized_ridge"},
    "adjusted gram matrix": {"features": LogViews(confounds=("age", "motion")), "model": "centralized_ridge"},
    "adjusted site means": {"features": LogViews(combat=True, confounds=("motion",)), "model": "centralized_ridge"},
    "log span": {"features": "log_span"},
    "cpm grid": {"model": {"name": "cpm", "threshold": (0.05, 0.3)}, "permutations": 2},
    "logistic": {"model": {"name": "logistic", "C": (1, 100)}},
    "svm": {"model": {"name": "svm", "C": (0.1, 10)}},
    "rbf svm": {"model": {"name": "svm", "C": 1, "kernel": "rbf"}},
    "kernel ridge": {"model": {"name": "kernel_ridge", "alpha": 0.1}},
    "partial": {"features": "partial", "model": "centralized_ridge"},
    "paper": {"model": Centralized(penalty="paper", gamma=(0.6, 0.3))},
    **{
        name: {"model": model(gamma=(0.6, 0.3)) if issubclass(model, PathModel) else model()}
        for name, model in Model.get_options().items()
        if issubclass(model, LinearModel)
    },
}


@pytest.mark.parametrize("pipeline", PIPELINES)
def test_test_subjects_do_not_change_their_folds_other_predictions(pipeline):
    cohort, design = create_small_cohort(), create_small_design(**PIPELINES[pipeline])
    if pipeline == "log views":
        cohort = replace(cohort, tasks=tuple(replace(task, quantity="one") for task in cohort.tasks))
    # Half of the fold at once, so that even a median or a choice among settings would change.
    rows = np.flatnonzero(cohort.columns["fold"] == "0")[::2]
    rows[::2] += 1
    targets, edges, subjects = cohort.targets.copy(), cohort.edges.copy(), cohort.subjects.copy()
    targets[rows] = 1 - targets[rows]
    edges[rows] = np.roll(edges[rows], 1, axis=1) * 0.5
    subjects.loc[rows, ["age", "motion"]] *= 3
    changed = replace(cohort.replace_input(edges=edges), targets=targets, subjects=subjects)
    if design.model.reads_series:
        scans = list(cohort.load_series().read_subjects(np.arange(len(cohort))))
        for row, length in zip(rows, itertools.cycle((15, 20, 25, 150))):
            scans[row] = np.random.default_rng(row).normal(size=(length, scans[row].shape[1]))
        changed = changed.replace_input(series=Series.from_arrays(scans))
        # Standardising twice changes the rounding, so the unchanged series take the same route.
        cohort = cohort.replace_input(
            series=Series.from_arrays(cohort.load_series().read_subjects(np.arange(len(cohort))))
        )
    before = compute_final_predictions(cohort, design)
    after = compute_predictions(changed, design)
    columns = ["prediction", "threshold", "decision_score"]
    changed_mask = ~np.isclose(before[columns], after[columns], rtol=0, atol=1e-10).all(1)
    peer_mask = (before["fold"] == "0") & ~before["subject"].isin(subjects["subject"][rows])
    assert peer_mask.sum() == 12
    assert not changed_mask[peer_mask].any()
    assert changed_mask[before["fold"] != "0"].any()


def create_family_cohort():
    """Return 60 pairs of siblings at four sites, with three incomplete targets that follow one factor of the scans."""
    generator = np.random.default_rng(0)
    indices = np.arange(120)
    factor = generator.standard_normal(120)
    x = factor[:, None] * generator.standard_normal(15) + generator.standard_normal((120, 15))
    noisy = factor[:, None] + 0.4 * generator.standard_normal((120, 3))
    table = pd.DataFrame(
        {
            "subject": indices,
            "family": indices // 2,
            "site": indices // 30,
            "fold": indices // 2 % 3,
            "common": noisy[:, 0],
            "rare": np.where(indices % 5 < 2, noisy[:, 1], np.nan),
            "case": np.where(indices % 7 > 1, np.where(noisy[:, 2] > 0, "yes", "no"), None),
        }
    )
    tasks = [{"name": name, "column": name} for name in ("common", "rare")]
    cohort = Cohort.from_arrays(x, table, tasks=[*tasks, {"name": "case", "column": "case", "cases": ["yes"]}])
    cohort.subjects["group"] = (indices // 2).astype(str)
    # Subject 0 is tested in fold 0 and site 0, and this relative belongs to neither.
    cohort.subjects.loc[100, "group"] = "0"
    return cohort


@pytest.mark.parametrize("combat", [False, True])
@pytest.mark.parametrize("cv", [{"name": "column", "column": "fold", "inner_folds": 2}, "site"], ids=["folds", "sites"])
def test_transfer_learns_nothing_from_test_subjects_or_their_relatives(cv, combat):
    cohort = create_family_cohort()
    design = create_small_design(features=Pearson(combat=combat), model="centralized_ridge", cv=cv)
    test_rows = np.flatnonzero(cohort.columns["site" if cv == "site" else "fold"] == "0")
    targets = cohort.targets.copy()
    edges = cohort.edges.copy()
    # All targets change in the whole fold, but scans only in half of it, so that the rest keep their predictions.
    changed_rows = [*test_rows, 100]
    targets[changed_rows] = [5, 5, 1] + targets[changed_rows] * [-3, -3, -1]
    rescanned_rows = [*test_rows[::2], 100]
    edges[rescanned_rows] = np.roll(edges[rescanned_rows], 1, axis=1) * 0.5
    before = compute_predictions(cohort, design)
    after = compute_predictions(replace(cohort.replace_input(edges=edges), targets=targets), design)
    columns = ["prediction", "threshold", "decision_score", "single_task"]
    changed_mask = ~np.isclose(before[columns], after[columns], rtol=0, atol=1e-10, equal_nan=True).all(1)
    peer_mask = before["subject"].astype(str).isin(cohort.subjects["subject"][test_rows[1::2]])
    transfer_terms = (before["prediction"] - before["single_task"])[peer_mask].abs().groupby(before["task"]).max()
    assert len(transfer_terms) == 3 and (transfer_terms > 1e-3).all()
    assert not changed_mask[peer_mask].any()
    assert changed_mask[before["fold"].astype(str) != "0"].all()


@pytest.mark.parametrize("pipeline", ["pearson", "tangent views", "log views", "adjusted log views"])
def test_nothing_learns_from_a_locked_test_set_or_its_relatives(pipeline, tmp_path):
    cv = Holdout(column="fold", test=0, inner_folds=2)
    cohort, design = create_small_cohort(), create_small_design(**PIPELINES[pipeline] | {"cv": cv, "stability": True})
    test_rows, relatives = (np.flatnonzero(cohort.columns["fold"] == fold) for fold in "01")
    cohort.subjects.loc[relatives[:4], "group"] = cohort.subjects["group"][test_rows[:4]].to_numpy()
    rows = [*test_rows[:16], *relatives[:4]]
    targets, edges, subjects = cohort.targets.copy(), cohort.edges.copy(), cohort.subjects.copy()
    targets[rows] = 1 - targets[rows]
    edges[rows] = np.roll(edges[rows], 1, axis=1) * 0.5
    subjects.loc[rows, ["age", "motion"]] *= 3
    changed = replace(cohort.replace_input(edges=edges), targets=targets, subjects=subjects)
    before, after = (run_study(variant, design, tmp_path / name) for name, variant in (("a", cohort), ("b", changed)))
    assert {"weight", "pattern", "pattern_half_1", "pattern_half_2"} < set(before.edges)
    pd.testing.assert_frame_equal(before.edges, after.edges, atol=1e-6)
    changed_mask = ~np.isclose(before.predictions["prediction"], after.predictions["prediction"], rtol=0, atol=1e-10)
    assert set(before.predictions["subject"][changed_mask]) == set(subjects["subject"][test_rows[:16]])
    for name in ("weights", "training_scans"):
        saved = (load_file(run.path / "model" / f"{name}.safetensors") for run in (before, after))
        torch.testing.assert_close(*saved, rtol=0, atol=1e-9, equal_nan=True)
