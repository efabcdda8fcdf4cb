"""Confound regression and ComBat on the Gram matrix, against the same steps on the features."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.linear_model import Ridge
from torch.testing import assert_close

from neuromtl.features.log_views import LogViews
from neuromtl.features.pearson import Pearson
from neuromtl.fits import Split
from neuromtl.models.base import FeatureMatrix
from neuromtl.models.lazy_matrices import LazyMatrix
from neuromtl.models.linear import feature_operator
from neuromtl.models.linear.centralized_ridge import CentralizedRidge
from neuromtl.models.linear.factored_ridge import FactoredRidge
from neuromtl.models.linear.feature_rows import ALL_SUBJECTS, FeatureRows
from neuromtl.study.fitting import chunks
from neuromtl.study.fitting.features import AdjustedFoldFeatures, FoldFeatures
from tests.studies import create_engine, create_small_cohort, create_small_design

INDICES = np.arange(120)
OUTER = Split(INDICES < 100, INDICES >= 100, 0)
INNER = Split(INDICES < 80, (INDICES >= 80) & OUTER.train, 0, "inner")


def create_fold_features(features_class, x, pipeline, fold=OUTER):
    """Return the features of ``fold`` for four sites, which take turns in the rows of ``x``."""
    generator = np.random.default_rng(0)
    columns = {"site": (INDICES % 4).astype(str), "cohort": "a", "sex": INDICES // 4 % 2 * 1.0}
    subjects = pd.DataFrame({**columns, "age": generator.normal(size=120), "motion": generator.normal(size=120)})
    return features_class(None, subjects, FeatureMatrix(x, is_shared=True), pipeline, fold)


def compute_centred_gram(matrix, split, dtype=torch.float64):
    gram = FeatureRows(matrix, torch.arange(120), torch.from_numpy(split.train), dtype).get_gram(ALL_SUBJECTS).double()
    centring = torch.eye(120, dtype=torch.float64) - torch.from_numpy(split.train / split.train.sum())
    return centring @ gram @ centring.T


def create_site_features(feature_count, site_effect):
    values = np.random.default_rng(1).normal(size=(124, feature_count))
    return torch.from_numpy(3 + values[:120] + site_effect * values[120 + INDICES % 4])


@pytest.mark.parametrize(
    ("settings", "solver"),
    [
        ({"confounds": ("site", "sex", "motion")}, "exact"),
        ({"confounds": ("motion",)}, "iterative"),
        ({"confounds": ("motion",), "combat": True}, "exact"),
    ],
)
def test_results_equal_those_from_adjusted_features(settings, solver, monkeypatch):
    cohort = create_small_cohort(target="age", split_by="sex")
    cohort.subjects.loc[::9, "motion"] = np.nan
    features = LogViews(keep=("sex",), **settings).adapt_to_cohort(cohort)[0]
    view_columns = dict(zip("ab", torch.arange(features.estimate_feature_count(0)).tensor_split([30]), strict=True))
    monkeypatch.setattr(LogViews, "get_view_columns", lambda _: view_columns)
    # ComBat's inner folds are an approximation, so its results are equal for a given candidate.
    grid = {"alpha": 0.25, "coupling": 0.5} if features.combat else {"alpha": (0.06, 4), "coupling": (0.5, 1)}
    design = create_small_design(features=features, model=CentralizedRidge(solver=solver, **grid))
    engine = create_engine()
    targets = torch.from_numpy(cohort.targets)[None]
    folds = design.cv.split(cohort, 0)[:2]
    arguments = cohort, chunks.read_inputs(cohort, design, engine), targets, design, folds, engine
    with monkeypatch.context() as patch:
        if solver == "iterative":
            patch.setattr(LazyMatrix, "base", property(lambda _: pytest.fail("The adjusted features were copied.")))
        final, scored = chunks.run_chunk(*arguments).folds
    monkeypatch.setattr(chunks, "select_features_class", lambda *_: FoldFeatures)
    expected_final, expected = chunks.run_chunk(*arguments).folds
    assert len(expected.views) > 1 and {"weight", "pattern"} <= set(expected_final.maps)
    names = ["predictions"] if features.combat else ["predictions", "decision_scores", "quality"]
    for name in names:
        assert_close(getattr(scored, name), getattr(expected, name))
    assert_close(*(result.views["a"] / result.views["b"] for result in (scored, expected)), rtol=1e-6, atol=1e-6)
    assert_close(final.maps, expected_final.maps)
    assert_close(*(result.fits[0]["learned"]["confounds"]["slopes"] for result in (final, expected_final)))


@pytest.mark.parametrize("combat", [False, True])
def test_gram_matrices_need_no_copy_of_the_features(combat):
    pipeline = Pearson(combat=combat, confounds=("motion",))
    matrix = create_fold_features(AdjustedFoldFeatures, create_site_features(50, 1), pipeline).learn_for_split(INNER)[1]
    gram = compute_centred_gram(matrix, INNER)
    assert "base" not in vars(matrix) and ("base" in vars(matrix.source)) != combat
    centred = matrix.values() - matrix.values()[INNER.train].mean(0)
    assert_close(gram, centred @ centred.T)


def test_a_dominant_confound_does_not_leave_only_rounding_error():
    x = create_site_features(50, 1000)
    pipeline = Pearson(confounds=("site",))
    expected = compute_centred_gram(create_fold_features(FoldFeatures, x, pipeline).matrix, OUTER)
    matrix = create_fold_features(AdjustedFoldFeatures, x.float(), pipeline).matrix
    assert_close(compute_centred_gram(matrix, OUTER, torch.float32), expected, rtol=0, atol=0.05)


@pytest.mark.parametrize("site_effect", [1, 1000])
def test_products_with_adjusted_features_equal_those_with_a_copy(site_effect, monkeypatch):
    monkeypatch.setattr(feature_operator, "BLOCK_VALUES", 50 * 50)
    x = create_site_features(50, site_effect).float()
    pipeline = Pearson(confounds=("site", "motion"))
    values = create_fold_features(FoldFeatures, x.double(), pipeline).matrix.base
    matrix = create_fold_features(AdjustedFoldFeatures, x, pipeline).matrix
    operator = feature_operator.FeatureOperator(matrix)
    # Differences between rows do not depend on the operator's shift.
    contrasts = torch.eye(120, dtype=torch.float64).diff(dim=0)
    differences = contrasts @ values
    assert_close(operator.multiply_left(contrasts).double(), differences, rtol=0, atol=2e-3)
    assert_close(contrasts @ operator.multiply_right(torch.eye(50)).T.double(), differences, rtol=0, atol=2e-3)
    (variance,) = operator.compute_variances(torch.from_numpy(INNER.train)[None])
    assert_close(variance, values[INNER.train].var(0, correction=0).sum(), rtol=1e-3, atol=0)
    assert "base" not in vars(matrix)


def test_a_harmonized_gram_matrix_reads_only_the_subjects_of_its_fold(monkeypatch):
    monkeypatch.setattr("neuromtl.models.lazy_matrices.BLOCK_VALUES", 0)
    monkeypatch.setattr("neuromtl.features.combat.CACHED_VALUES", 0)
    x = create_site_features(2100, 1)
    pipeline = Pearson(combat=True)
    gram = compute_centred_gram(create_fold_features(AdjustedFoldFeatures, x, pipeline, INNER).matrix, INNER)
    monkeypatch.undo()
    values = create_fold_features(FoldFeatures, x, pipeline, INNER).matrix.base
    centred = values[:100] - values[INNER.train].mean(0)
    assert_close(gram[:100, :100], centred @ centred.T)
    assert_close(gram[100:], gram[100].expand(20, -1))


@pytest.mark.parametrize("penalty", [1e-6, 0.1])
def test_a_float32_factor_is_used_only_where_it_is_accurate(penalty):
    x = create_site_features(6, 0) - 3
    x, y = x[:, :5], x[:, 5:] + 1000
    solver = FactoredRidge(x @ x[:100].T, penalty, torch.zeros(120).long(), torch.tensor(OUTER.train), torch.float32)
    expected = Ridge(alpha=penalty).fit(x[:100].numpy(), y[:100, 0].numpy()).predict(x[100:].numpy())
    np.testing.assert_allclose(solver.solve(y)[1][:, 0], expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize("site_effect", [0, 1])
def test_held_out_subjects_are_not_anticorrelated_with_their_site(site_effect):
    def compute_site_similarity(matrix):
        gram = compute_centred_gram(matrix, INNER)
        is_same_site = INDICES[:, None] % 4 == INDICES % 4
        return float(gram[is_same_site & INNER.test[:, None] & INNER.train].mean())

    x = create_site_features(2000, site_effect)
    plain = create_fold_features(FoldFeatures, x, Pearson(combat=True))
    adjusted = create_fold_features(AdjustedFoldFeatures, x, Pearson(combat=True))
    expected = compute_site_similarity(plain.learn_for_split(INNER)[1])
    reuse_error = compute_site_similarity(plain.matrix) - expected
    assert reuse_error < 0
    assert compute_site_similarity(adjusted.learn_for_split(INNER)[1]) == pytest.approx(expected, abs=-reuse_error / 4)


def test_a_site_that_an_inner_fold_holds_out_is_not_harmonized():
    x = create_site_features(20, 1)
    is_held_out = INDICES % 4 == 0
    split = replace(INNER, train=OUTER.train & ~is_held_out, test=OUTER.train & is_held_out)
    matrix = create_fold_features(AdjustedFoldFeatures, x, Pearson(combat=True)).learn_for_split(split)[1]
    assert matrix.values()[is_held_out].equal(x[is_held_out])
    assert not matrix.values()[~is_held_out].equal(x[~is_held_out])
