import numpy as np
import pandas as pd
import pytest
import scipy.linalg
import torch
from nilearn.connectome import ConnectivityMeasure
from sklearn.covariance import ShrunkCovariance

from neuromtl.data.simulated import Simulated
from neuromtl.data.views.connectivity import compute_pearson_edges, to_matrices
from neuromtl.features.tangent import Tangent, TangentMap
from neuromtl.features.tangent_views import TangentViews
from neuromtl.kernels import algebra

SERIES = Simulated(subjects=60, regions=10, volumes=40, dead_fraction=0).series().astype(float)
EDGES = compute_pearson_edges(torch.tensor(SERIES))
SUBJECTS = pd.DataFrame({"cohort": ["a"] * 60, "site": "s"})
TRAIN_MASK = torch.arange(60) < 50
UPPER = np.triu_indices(10, 1)


def test_the_geometric_tangent_matches_nilearn(monkeypatch):
    monkeypatch.setattr(algebra, "CPU_BLOCK_ENTRIES", 700)
    series = (SERIES - SERIES.mean(1, keepdims=True)) / SERIES.std(1, keepdims=True)
    reference = ConnectivityMeasure(ShrunkCovariance(shrinkage=0.3), kind="tangent").fit(list(series[:50]))
    step = TangentMap(0.3, geometric=True)
    actual = step.apply(step.learn(EDGES[:50], SUBJECTS[:50]), EDGES, SUBJECTS)
    np.testing.assert_allclose(actual, reference.transform(list(series))[:, *UPPER], atol=1e-5)


def test_each_cohort_has_an_arithmetic_reference_and_an_unknown_cohort_uses_the_pooled_reference():
    subjects = SUBJECTS.assign(cohort=["a"] * 25 + ["b"] * 25 + ["a", "b"] * 4 + ["new"] * 2, apart=True)
    x = Tangent().learn(EDGES, subjects, TRAIN_MASK)[1].numpy()
    shrunk = (0.5 * to_matrices(EDGES) + 0.5 * torch.eye(10)).numpy()
    for cohort in "ab":
        cohort_mask = (subjects["cohort"] == cohort).to_numpy()
        whitening = scipy.linalg.fractional_matrix_power(shrunk[cohort_mask & TRAIN_MASK.numpy()].mean(0), -0.5)
        logs = np.array([scipy.linalg.logm(whitening @ matrix @ whitening)[UPPER] for matrix in shrunk[cohort_mask]])
        np.testing.assert_allclose(x[cohort_mask], logs - logs[:25].mean(0), atol=1e-9)
    np.testing.assert_allclose(x[-2:], Tangent().learn(EDGES, SUBJECTS, TRAIN_MASK)[1][-2:], atol=0.02)


@pytest.mark.parametrize("features", [Tangent(shrinkage=0), TangentViews(), TangentViews(span=True, combat=True)])
def test_dead_regions_and_rounded_indefinite_matrices_give_finite_features_one_subject_at_a_time(features):
    rank_deficient = compute_pearson_edges(
        torch.tensor(SERIES[:, :6] * (np.arange(10) != np.arange(60)[:, None, None]))
    )
    edges = (rank_deficient * 127).round() / 127
    assert torch.linalg.eigvalsh(to_matrices(edges[20:])).min() < 0
    state, x = features.learn(edges, SUBJECTS, TRAIN_MASK)
    assert x.isfinite().all()
    for row in (3, 55):
        torch.testing.assert_close(features.apply(state, edges[[row]], SUBJECTS[:1]), x[[row]])
    if features.name == "tangent":
        assert not x[edges.isnan()].any()


def test_the_span_keeps_every_product_with_a_training_subject():
    subjects, train = SUBJECTS[:30], TRAIN_MASK[25:55]
    full = Tangent().learn(EDGES[:30], subjects, train)[1]
    state, projected = Tangent(span=True).learn(EDGES[:30], subjects, train)
    assert projected.shape == (30, 24)
    torch.testing.assert_close(projected @ projected[train].T, full @ full[train].T)
    torch.testing.assert_close(Tangent(span=True).to_edges(state, projected[train], 45), full[train])


def test_each_view_gets_its_fraction_of_the_variance():
    x = TangentViews(diagonal=0.1, magnitudes=0.4).learn(EDGES, SUBJECTS, TRAIN_MASK)[1][TRAIN_MASK]
    variances = np.array([float(part.var(0).sum()) for part in x.split([45, 45, 10, 10, 45], 1)])
    np.testing.assert_allclose(variances / variances[:2].sum(), [0.5, 0.5, 0.05, 0.05, 0.4])
    assert np.corrcoef(x[:, 0], Tangent(shrinkage=0.25).learn(EDGES, SUBJECTS, TRAIN_MASK)[1][TRAIN_MASK, 0])[
        0, 1
    ] == pytest.approx(1)
