"""Tests by pair of networks, and virtual lesions."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats
from sklearn.metrics import roc_auc_score

from neuromtl.data.cohort import Cohort
from neuromtl.errors import InputError
from neuromtl.statistics.networks import find_network_pairs
from neuromtl.statistics.patterns import compute_edge_p_values
from neuromtl.study.design import Design
from neuromtl.study.fitting.lesions import Lesion, apply_lesion, run_lesion
from neuromtl.study.preparation import prepare_study
from tests.studies import create_engine, create_small_cohort, create_small_design, run_study

NETWORKS = np.tile(["Vis", "Cont", "Default"], 5)
NAMES = [f"7Networks_LH_{network}_{number}" for number, network in enumerate(NETWORKS, 1)]
DESIGN = Design(cv={"name": "kfold", "folds": 4}, stability=False, lesions=True)


def create_planted_cohort(subject_count=120, regions=slice(None), effect=0.4, seed=0):
    """Return a cohort of three networks. In cases, three of Default's five regions load more on its common signal."""
    rng, case = np.random.default_rng(seed), np.arange(subject_count) % 2
    series = rng.standard_normal((subject_count, 80, len(NAMES)))
    for network in np.unique(NETWORKS):
        gain = effect * np.outer(case, np.arange(5) < 3) * (network == "Default")
        strength = 0.5 + gain + 0.1 * rng.standard_normal((subject_count, 1))
        series[..., network == NETWORKS] += strength[:, None] * rng.standard_normal((subject_count, 80, 1))
    return Cohort.from_arrays(
        list(series[..., regions]),
        pd.DataFrame({"case": case}),
        region_names=np.array(NAMES)[regions].tolist(),
        target="case",
    )


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return run_study(create_planted_cohort(), replace(DESIGN, permutations=99), tmp_path_factory.mktemp("planted"))


def test_a_planted_network_is_found_by_the_test_and_by_its_lesion(run):
    pairs = run.table("networks.tsv").set_index(["network_1", "network_2"])
    assert pairs["mean_pattern"].idxmax() == ("Default", "Default")
    assert pairs["p_corrected"]["Default", "Default"] == pytest.approx(0.01)
    lesions = run.table("lesions.tsv").set_index(["lesion", "network"])
    assert (lesions["change_high"]["without"] < 0).to_dict() == {"Cont": False, "Default": True, "Vis": False}
    assert (lesions["score_low"]["alone"] > 0.5).to_dict() == {"Cont": False, "Default": True, "Vis": False}
    assert lesions["score_low"]["without", "Default"] < 0.5
    assert "falls without Default" in run.metrics()["assessment"]["case"]["findings"][-1]["text"]


def test_the_report_marks_the_pair_and_shows_the_lesions(run):
    from neuromtl.report.reading import Run
    from neuromtl.report.sections.networks import build_networks_section

    patterns, marked, _, lesions, *_ = build_networks_section(Run(run))
    assert [2, 2] in patterns.figure.axes[0].lines[0].get_xydata().tolist()
    assert "Default and Default" in [row[1] for row in marked.rows]
    assert [row[:2] for row in lesions.rows] == [["Cont", "5"], ["Default", "5"], ["Vis", "5"]]


def test_a_lesion_scores_as_a_study_of_scans_that_never_had_the_network(tmp_path):
    design = replace(DESIGN, features=DESIGN.features.model_copy(update={"scaled_volumes": False}))
    full_run = run_study(create_planted_cohort(60), design, tmp_path / "whole")
    reduced_run = run_study(
        create_planted_cohort(60, NETWORKS != "Vis"), replace(design, lesions=False), tmp_path / "rest"
    )
    score, full_score = (
        roc_auc_score(study_run.predictions["target"], study_run.predictions["decision_score"])
        for study_run in (reduced_run, full_run)
    )
    row = full_run.table("lesions.tsv").set_index(["lesion", "network"]).loc["without", "Vis"]
    assert [row["score"], row["change"]] == pytest.approx([score, score - full_score])


def test_a_multiclass_task_has_lesions_and_a_test_for_each_class(tmp_path):
    scans = create_planted_cohort(60)
    table = pd.DataFrame({"group": np.where(scans.targets[:, 0], "case", ["a", "a", "b", "b"] * 15)})
    cohort = Cohort.from_arrays(scans.edges, table, region_names=NAMES, target="group")
    run = run_study(cohort, replace(DESIGN, permutations=9), tmp_path)
    assert run.table("networks.tsv").groupby("task")["p_corrected"].count().tolist() == [6, 6, 6]
    lesions, full_score = run.table("lesions.tsv"), run.scores.set_index("metric")["mean"]["auroc"]
    assert (lesions["score"] - lesions["change"]).tolist() == pytest.approx([full_score] * 6)


def test_shards_share_the_lesions_and_a_run_waits_for_all_of_them(tmp_path):
    cohort = create_planted_cohort(40)
    assert not run_study(cohort, DESIGN, tmp_path / "parts", shard=0, shards=2).complete
    assert not run_study(cohort, DESIGN, tmp_path / "parts", shard=1, shards=4).complete
    resumed = run_study(cohort, DESIGN, tmp_path / "parts")
    full_run = run_study(cohort, DESIGN, tmp_path / "whole")
    pd.testing.assert_frame_equal(resumed.table("lesions.tsv"), full_run.table("lesions.tsv"))
    assert not resumed.progress.exists()


@pytest.mark.parametrize("features", ["log_views", "tangent"])
def test_neither_test_subjects_nor_the_removed_network_change_a_lesions_predictions(features):
    cohort, design = create_small_cohort(), create_small_design(features=features, model="centralized_ridge")
    cohort, design, folds = prepare_study(cohort, design)
    lesion, test_indices = Lesion("Visual", "without", 2), np.flatnonzero(folds[1].test)
    targets, edges = cohort.targets.copy(), cohort.edges.copy()
    targets[test_indices[::2]] = 1 - targets[test_indices[::2]]
    edges[test_indices[::2]] *= 0.5
    edges[:, (np.array(cohort.regions.networks)[np.array(cohort.regions.get_edge_endpoints())] == "Visual").any(0)] = (
        0.3
    )
    before, after = (
        run_lesion(variant, design, folds, lesion, create_engine())["decision_scores"]
        for variant in (cohort, replace(cohort.replace_input(edges=edges), targets=targets))
    )
    torch.testing.assert_close(before[0][0, 1::2], after[0][0, 1::2], rtol=0, atol=1e-10)
    assert not torch.allclose(before[1], after[1])
    assert len(apply_lesion(cohort, lesion).regions) == 12


def test_lesions_are_refused_without_networks_and_skip_a_network_that_is_too_small(tmp_path):
    cohort = create_planted_cohort(40, np.arange(8))
    with pytest.raises(InputError, match="lesions=true needs regions in two or more networks"):
        run_study(cohort.replace_input(regions=replace(cohort.regions, networks=None)), DESIGN, tmp_path)
    run = run_study(cohort, DESIGN, tmp_path)
    assert [text for text in run.metrics()["warnings"] if "lesion" in text] == [
        "Default alone: no score. The lesion leaves 2 regions in input 'scans'; expected at least 3."
    ]
    assert len(run.table("lesions.tsv")) == 5


def test_the_family_wise_error_of_pairs_is_five_percent_on_null_data():
    pair = torch.from_numpy(find_network_pairs(create_planted_cohort(20).regions).pair_indices)
    generator, error_count = torch.Generator().manual_seed(0), 0
    for _ in range(600):
        x = torch.randn(30, len(pair), generator=generator) + torch.randn(30, 6, generator=generator)[:, pair]
        labels = (torch.rand(40, 30, generator=generator).argsort(1) % 2).float()
        p_values = compute_edge_p_values(x, labels[None], torch.zeros(30), pair)["p_networks"]
        error_count += bool(p_values.min() < 0.051)
    low, high = stats.binom.interval(0.999, 600, 0.05)
    assert low <= error_count <= high
