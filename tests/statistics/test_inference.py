"""Leave-one-site-out validation, permutations, ensembles, thresholds and attributions."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.stats import kstest
from sklearn.metrics import roc_auc_score

from neuromtl import load_model
from neuromtl.data.simulated import Simulated
from neuromtl.features.gbfs import GBFS
from neuromtl.features.tangent import Tangent
from neuromtl.features.tangent_views import TangentViews
from neuromtl.models.base import FeatureMatrix
from neuromtl.models.engine import Engine, TrainerSettings
from neuromtl.models.linear.ridge import Ridge
from neuromtl.models.linear.sparse import Lasso
from neuromtl.models.networks.mmoe import MMoE
from neuromtl.statistics.permutations import compute_permutation_tests, create_permuted_targets
from neuromtl.study.fitting.chunks import run_chunk
from neuromtl.study.folds import KFold, Site
from tests.studies import compute_predictions, create_small_cohort, create_small_design, run_study

NETWORK = MMoE(experts=3, hidden=24, tower=(16, 8), learning_rate=0.003)


def test_sites_are_held_out_in_inner_and_outer_folds_and_scored_separately(tmp_path):
    cohort, cv = create_small_cohort(subjects=160), Site()
    sites = cohort.subjects["site"].to_numpy()
    for fold in cv.split(cohort, 0)[1:]:
        assert set(sites[fold.test]) == {fold.name}
        assert [len(set(sites[test_mask])) for test_mask in cv.partition_training_set(cohort, fold.train, 5, 0)] == [
            1,
            1,
            1,
        ]
    run = run_study(cohort, create_small_design(cv=cv, model=Ridge(), permutations=9), tmp_path)
    rows = run.table("predictions.tsv").query("task == 'asd'")
    mean = np.mean([roc_auc_score(site["target"], site["prediction"]) for _, site in rows.groupby("site")])
    assert run.metrics()["tasks"]["asd"]["auroc"]["mean"] == pytest.approx(mean, abs=1e-6)
    assert run.metrics()["permutations"]["asd"]["observed"] == pytest.approx(mean)


def test_two_sites_are_enough():
    assert (
        compute_predictions(create_small_cohort(sites=2), create_small_design(cv=Site(), model=Ridge()))[
            "fold"
        ].nunique()
        == 2
    )


def test_a_permutation_keeps_sites_families_and_a_subjects_targets_together():
    cohort = create_small_cohort()
    row = np.arange(120.0)
    cohort = replace(
        cohort,
        targets=np.stack([row, np.where(row % 2, -row, np.nan)], 1),
        tasks=tuple(replace(task, kind="continuous") for task in cohort.tasks),
        subjects=cohort.subjects.assign(group=np.where(row < 60, row // 2, row).astype(str)),
    )
    permuted_targets = create_permuted_targets(cohort, KFold(folds=2).split(cohort, 0), 5, 0).numpy()
    source = permuted_targets[..., 0].astype(int)
    assert (source[0] == row).all()
    assert (source[1:] != row).mean() > 0.7
    assert (np.sort(source) == row).all()
    assert (source // 30 == row // 30).all()
    assert (source[:, 1:60:2] == source[:, :60:2] + 1).all()
    assert (np.isnan(permuted_targets[..., 1]) == (row % 2 == 0)).all()
    assert (np.sort(-permuted_targets[:, 1::2, 1]) == row[1::2]).all()
    # The second target comes from the same subject as the first, wherever that subject has one.
    has_both = (row % 2 == 1) & (source % 2 == 1)
    assert has_both[:, 1:60:2].all()
    np.testing.assert_array_equal(permuted_targets[..., 1][has_both], -source[has_both])


def test_a_permutation_repeats_every_step_that_uses_labels():
    cohort = create_small_cohort()
    design = create_small_design(features=GBFS(alpha=1.5, neighbours=0), model=Ridge(), permutations=2)
    folds, edges = design.cv.split(cohort, 0), FeatureMatrix(torch.tensor(cohort.edges).double())
    targets, engine = create_permuted_targets(cohort, folds, 2, 0), Engine.create(design.trainer)
    batched_scores = run_chunk(cohort, edges, targets, design, folds[1:3], engine).folds[0].decision_scores
    single_scores = run_chunk(cohort, edges, targets[2:], design, folds[1:3], engine).folds[0].decision_scores
    torch.testing.assert_close(batched_scores[2], single_scores[0])
    assert not torch.allclose(batched_scores[2], batched_scores[0], atol=0.05)


def test_p_values_are_uniform_when_only_the_site_predicts_the_label():
    design, null_p_values = (
        create_small_design(model=Ridge(alpha=(0.3, 3)), cv=KFold(folds=3, inner_folds=2), permutations=39),
        [],
    )
    for seed in range(50):
        cohort = create_small_cohort(subjects=96, regions=8, effect=0, site_effect=1, seed=seed)
        case_probability = np.repeat([0.3, 0.45, 0.55, 0.7], 24)[:, None]
        cohort = replace(cohort, targets=(np.random.default_rng(seed).random((96, 2)) < case_probability).astype(float))
        folds = design.cv.split(cohort, seed)[1:]
        targets = create_permuted_targets(cohort, folds, 39, seed)
        chunk = run_chunk(
            cohort,
            FeatureMatrix(torch.tensor(cohort.edges).double()),
            targets,
            design,
            folds,
            Engine.create(design.trainer),
        )
        null_p_values += [
            test_result.p
            for test_result in compute_permutation_tests(
                cohort, targets, folds, [f.decision_scores for f in chunk.folds], False
            ).values()
        ]
    assert kstest(np.array(null_p_values) - 1 / 80, "uniform").pvalue > 0.01
    assert np.mean(np.array(null_p_values) <= 0.05) <= 0.1


@pytest.mark.parametrize(
    "design_keys",
    [
        {"model": Ridge(), "permutations": 99},
        {"model": Lasso(gamma=0.2)},
        {"model": NETWORK},
        {"model": Ridge(), "features": TangentViews(span=True)},
    ],
    ids=["ridge", "lasso", "mmoe", "tangent"],
)
def test_attributions_recover_the_planted_edges(design_keys, tmp_path):
    source = Simulated(regions=20)
    design = create_small_design(
        cv=KFold(folds=2, inner_folds=2), trainer=TrainerSettings(), stability=True, **design_keys
    )
    run = run_study(source.load(), design, tmp_path)
    for task, planted in source.planted_edges().items():
        edges = run.table("edges.tsv").query("task == @task").reset_index()
        assert set(edges["pattern"].nlargest(len(planted)).index) == set(planted)
        assert edges["weight"].abs().idxmax() in planted
        assert run.metrics()["edges"][task]["stability"] > 0.3
        assert bool(run.metrics()["edges"][task]["caveats"]) == ("features" in design_keys)
        if "permutations" in design_keys:
            # Planting an edge rewrites a region's series, so that region's other edges differ in cases too.
            significant, ends = edges.query("p_corrected <= 0.05"), ["region_1", "region_2"]
            assert set(planted) <= set(significant.index)
            assert significant[ends].isin(edges.loc[planted, ends].to_numpy().ravel()).any(axis=1).all()
            assert run.metrics()["permutations"][task]["p"] == 0.01
    assert run.table("networks.tsv").query("task == 'asd'")["edges"].sum() == 190
    if design_keys["model"] is NETWORK:
        assert run.table("gates.tsv").groupby("task")["share"].sum().tolist() == pytest.approx([1, 1])


def test_a_map_from_a_model_at_chance_has_a_warning(tmp_path):
    run = run_study(create_small_cohort(effect=0), create_small_design(model=Ridge(), permutations=19), tmp_path)
    assert "may be noise" in run.metrics()["edges"]["asd"]["caveats"][0]
    assert run.table("edges.tsv")["p_corrected"].min() > 0.05


def test_an_ensemble_averages_the_logits_of_its_seeds(tmp_path):
    cohort = create_small_cohort()
    single, ensemble = (
        load_model(run_study(cohort, create_small_design(ensemble=n), tmp_path / str(n)).path) for n in (1, 3)
    )

    def predict_logits(model):
        return torch.tensor(model.predict_cohort(cohort)).logit()

    member_logits = [
        predict_logits(replace(ensemble, fits=[{**member, "share": member["share"] * 3}])) for member in ensemble.fits
    ]
    torch.testing.assert_close(member_logits[0], predict_logits(single))
    torch.testing.assert_close(sum(member_logits) / 3, predict_logits(ensemble))
    assert not torch.allclose(member_logits[1], member_logits[2])


@pytest.mark.parametrize("model", [Ridge(), NETWORK], ids=lambda model: model.name)
@pytest.mark.parametrize("balancing", [{"class_weight": "balanced"}, {"threshold": "balanced"}], ids=str)
def test_rare_cases_are_found_with_class_weights_or_a_balanced_threshold(model, balancing):
    cohort = create_small_cohort(subjects=500)
    cohort = cohort.take((np.nansum(cohort.targets, 1) == 0) | (np.arange(500) // 4 % 4 == 0))
    design = create_small_design(model=model, cv=KFold(folds=2), trainer=TrainerSettings(max_epochs=30))
    baseline, balanced = (
        compute_predictions(cohort, replace(design, **changes)).query("target == 1") for changes in ({}, balancing)
    )
    before, after = ((rows["prediction"] > rows["threshold"]).mean() for rows in (baseline, balanced))
    assert after > before + 0.1


def test_a_permutation_without_gbfs_seeds_does_not_end_the_run(tmp_path):
    design = create_small_design(features=GBFS(alpha=3), model=Ridge(alpha=1), cv=KFold(folds=3), permutations=20)
    metrics = run_study(Simulated(subjects=200, regions=20).load(), design, tmp_path).metrics()
    assert "had no GBFS seed" in metrics["warnings"][0]
    assert metrics["permutations"]["asd"]["p"] < 0.05


def test_a_pattern_is_on_the_selected_features_at_any_grid_index(tmp_path):
    first, second = (
        run_study(
            create_small_cohort(),
            create_small_design(features=Tangent(shrinkage=grid), model=Ridge()),
            tmp_path / str(grid[0]),
        )
        for grid in ((0.9, 0.0), (0.0, 0.9))
    )
    np.testing.assert_allclose(first.table("edges.tsv")["pattern"], second.table("edges.tsv")["pattern"])
