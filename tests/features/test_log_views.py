import numpy as np
import pytest
import torch
from scipy.linalg import logm

from neuromtl import Cohort, Design, load_model
from neuromtl.data.views import logarithms
from neuromtl.data.views.series import compute_series_views
from neuromtl.features.log_views import VIEW_NORM, LogViews
from tests.series import compute_correlations, create_series_cohort, simulate_scans
from tests.studies import run_study

COHORT = create_series_cohort(simulated={"dead_fraction": 0})
DESIGN_KEYS = {"cv": {"name": "kfold", "folds": 3}, "stability": False}


def standardise_series(series):
    return (series - series.mean(0)) / series.std(0).clip(1e-9)


def test_the_views_equal_their_definitions():
    series, upper = simulate_scans(dead_fraction=0)[0][3], np.triu_indices(14, 1)
    z = standardise_series(series)
    lengths = np.linalg.norm(z, axis=1, keepdims=True)
    logarithm = logm(0.65 * compute_correlations(z / lengths.clip(np.sort(lengths, 0)[39] / 2)) + 0.35 * np.eye(14))
    edges = logarithm[upper] - logarithm[upper].mean()
    views = [edges, abs(edges), np.diag(logarithm), (z[1:] * z[:-1]).mean(0), np.log(series.std(0))]
    expected = [
        (view - view.mean()) / view.std() * (fraction / len(view)) ** 0.5
        for view, fraction in zip(views, (1, 0.3, 0.01, 0.01, 0.03), strict=True)
    ]
    features, notes = LogViews().adapt_to_cohort(COHORT)
    assert not notes
    np.testing.assert_allclose(features.read(COHORT)[3], VIEW_NORM * np.concatenate(expected), atol=2e-4)


def test_a_subjects_features_are_independent_of_other_subjects_and_of_the_unit():
    features = LogViews().adapt_to_cohort(COHORT)[0]
    np.testing.assert_allclose(features.read(COHORT.take([5])), features.read(COHORT)[[5]], atol=1e-5)
    other = create_series_cohort(form=lambda series: 1000 + 30 * series, simulated={"dead_fraction": 0})
    np.testing.assert_allclose(features.read(other), features.read(COHORT), atol=1e-4)


def test_a_dead_region_and_volumes_of_zeros_do_not_change_other_features():
    series = torch.tensor(simulate_scans(dead_fraction=0)[0][0])
    series -= series.mean(0)
    padded = torch.cat([series, torch.zeros(20, 14)])
    assert np.corrcoef(*(compute_series_views(scan)["scaled_volumes"] for scan in (series, padded)))[0, 1] > 0.995
    series[:, 2] = 7
    assert [int(view.isnan().sum()) for view in compute_series_views(series).values()] == [13, 1, 1]


@pytest.mark.parametrize(
    ("form", "message"),
    [(compute_correlations, "matrices cannot give them: scaled volumes"), (standardise_series, "them: amplitude.")],
)
def test_an_unavailable_view_is_omitted_with_a_note(form, message, tmp_path):
    run = run_study(create_series_cohort(form=form), Design(**DESIGN_KEYS), tmp_path)
    assert any(message in note for note in run.metrics()["notes"])


def test_a_model_of_series_predicts_from_matrices_as_one_trained_on_matrices_does(tmp_path):
    series_model, matrix_model = (
        load_model(run_study(cohort, Design(**DESIGN_KEYS), tmp_path / str(number)).path)
        for number, cohort in enumerate([create_series_cohort(), create_series_cohort(form=compute_correlations)])
    )
    new = simulate_scans(12, seed=1)[0]
    expected, from_series = matrix_model.predict(list(map(compute_correlations, new))), series_model.predict(new)
    assert not np.allclose(from_series, expected, atol=1e-3)
    for form in (compute_correlations, standardise_series):
        with pytest.warns(UserWarning, match="12 subjects lack a view"):
            np.testing.assert_allclose(series_model.predict(list(map(form, new))), expected, rtol=1e-4)
    with pytest.warns(UserWarning, match="1 subjects lack a view"):
        mixed = series_model.predict([new[0], standardise_series(new[1])], check_resemblance=False)
    np.testing.assert_allclose(mixed, [from_series.iloc[0], expected.iloc[1]], rtol=1e-4)
    names = [str(number) for number in range(14, 0, -1)]
    np.testing.assert_allclose(series_model.predict(new[..., ::-1], region_names=names), from_series, rtol=1e-4)


def test_logarithms_are_computed_once(tmp_path, monkeypatch):
    monkeypatch.setattr(logarithms, "MIN_CACHED_SIZE", 0)
    first = logarithms.compute_logarithms(COHORT.edges, (0.35,), tmp_path)
    assert not torch.equal(logarithms.compute_logarithms(COHORT.edges / 2, (0.35,), tmp_path), first)
    monkeypatch.delattr(torch.linalg, "eigh")
    assert torch.equal(logarithms.compute_logarithms(COHORT.edges, (0.35,), tmp_path), first)


def test_tabular_features_of_any_unit_and_weights_are_views_too(tmp_path):
    random, table = np.random.default_rng(0), simulate_scans()[1]
    values = random.standard_normal((80, 8)) + 0.2 * table["age"].to_numpy()[:, None]
    values[3, 2] = np.nan
    counts = np.exp(random.normal(3, 1, (80, 8, 8)))
    counts[:, :3, 3:] *= table["age"].to_numpy()[:, None, None]
    inputs = [values, values * np.logspace(-3, 3, 8), counts + counts.transpose(0, 2, 1)]
    first, scaled, weights = (
        run_study(
            Cohort.from_arrays(x, table, target="age", weights=x.ndim == 3 or None),
            Design(**DESIGN_KEYS),
            tmp_path / str(n),
        )
        for n, x in enumerate(inputs)
    )
    np.testing.assert_allclose(first.predictions["prediction"], scaled.predictions["prediction"], rtol=1e-4)
    assert min(run.scores.set_index("metric")["mean"]["pearson_r"] for run in (first, weights)) > 0.5
