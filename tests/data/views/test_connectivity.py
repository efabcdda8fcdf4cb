import numpy as np
import torch
from nilearn.connectome import ConnectivityMeasure
from sklearn.covariance import EmpiricalCovariance

from neuromtl.data.views.connectivity import (
    combine_runs,
    compute_pearson_edges,
    count_dead_regions,
    to_edges,
    to_matrices,
)
from tests.cohorts import compute_edges


def test_pearson_equals_nilearn_without_shrinkage():
    series = 1e4 + np.random.default_rng(0).standard_normal((3, 30, 6))
    measure = ConnectivityMeasure(EmpiricalCovariance(), kind="correlation")
    np.testing.assert_allclose(
        to_matrices(compute_pearson_edges(torch.from_numpy(series))), measure.fit_transform(list(series)), atol=1e-10
    )


def test_a_constant_region_is_missing_and_a_low_amplitude_region_is_not():
    series = np.random.default_rng(0).standard_normal((30, 5))
    series[:, 1], series[:, 3] = 0.1, series[:, 3] * 1e-12
    edges = compute_pearson_edges(torch.from_numpy(series))
    matrix = to_matrices(edges, torch.nan).numpy()
    assert np.isnan(matrix[1]).all()
    np.testing.assert_allclose(edges[~edges.isnan()], compute_edges(np.delete(series, 1, axis=1)))
    assert count_dead_regions(edges.numpy()[None]).tolist() == [1]


def test_edges_are_the_upper_triangle_row_by_row():
    edges = torch.tensor([[1.0, 2, 3]])
    assert to_matrices(edges, 9).tolist() == [[[9, 1, 2], [1, 9, 3], [2, 3, 9]]]
    assert torch.equal(to_edges(to_matrices(edges)), edges)


def test_a_region_dead_in_one_run_comes_from_the_other():
    combined = combine_runs(torch.tensor([[0.2, np.nan, np.nan], [0.6, 0.5, np.nan]]), torch.tensor([30, 10]))
    np.testing.assert_allclose(combined, [0.3, 0.5, np.nan], rtol=1e-6)
