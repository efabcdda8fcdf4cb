"""The report's replacements for slow library code, compared with those libraries."""

import matplotlib
import numpy as np
import pandas as pd
import pytest
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from scipy import stats
from sklearn.metrics import roc_auc_score, roc_curve

from neuromtl.report import drawing, font
from neuromtl.report.sections.predictions import compute_roc_points
from neuromtl.study.outputs.demographics import _test_means, _test_proportions


@pytest.mark.parametrize("decimals", [0, 1, 9])
def test_the_roc_curve_matches_scikit_learn(decimals):
    random = np.random.default_rng(0)
    target = random.integers(0, 2, 80)
    prediction = (target + random.normal(size=80)).round(decimals)
    points = compute_roc_points(pd.DataFrame({"target": target, "prediction": prediction}))
    expected = np.column_stack(roc_curve(target, prediction, drop_intermediate=False)[:2])
    assert set(map(tuple, points)) <= set(map(tuple, expected))
    assert np.trapezoid(points[:, 1], points[:, 0]) == pytest.approx(roc_auc_score(target, prediction))


@pytest.mark.parametrize("sizes", [(3, 4), (10, 10), (40, 7), (6000, 6000), (5, 9, 30), (20, 20, 20, 20)])
def test_the_tests_between_classes_match_scipy(sizes):
    random = np.random.default_rng(0)
    for _ in range(10):
        ages = [random.normal(50 + 0.1 * n, 1 + n, size) for n, size in enumerate(sizes)]
        sexes = [np.append([0, 1], random.random(size - 2) < 0.5) for size in sizes]
        counts = [[sample.sum(), len(sample) - sample.sum()] for sample in sexes]
        if len(sizes) == 2:
            expected = stats.ttest_ind(*ages, equal_var=False), stats.fisher_exact(counts)
        else:
            expected = stats.f_oneway(*ages), stats.chi2_contingency(counts)
        assert [_test_means(ages), _test_proportions(sexes)] == pytest.approx(
            [result.pvalue for result in expected], rel=1e-8
        )


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(matplotlib, "get_cachedir", lambda: str(tmp_path))
    font.load_font_families.cache_clear()
    yield tmp_path
    font.load_font_families.cache_clear()


def test_the_subset_font_renders_the_same_pixels_as_the_full_font():
    def render_text(**keys):
        figure = Figure((4, 0.4), drawing.DPI)
        figure.text(0, 0.4, "AVERAGE To fit office R² 0.25 … Größe Возраст", **keys)
        FigureCanvasAgg(figure).draw()
        return np.array(figure.canvas.buffer_rgba())

    with drawing.use_figure_style():
        assert matplotlib.rcParams["font.family"] == [font.SUBSET_FAMILY, font.FULL_FAMILY]
        assert np.array_equal(render_text(), render_text(family=font.FULL_FAMILY))


def test_a_saved_figure_has_the_layout_that_matplotlib_computes(tmp_path):
    def create_figure():
        figure, (labelled, unlabelled) = drawing.create_panels(2, 1.5)
        labelled.set(title="Title", xlabel="True", ylabel="Predicted")
        drawing.label_rows(unlabelled, ["Model", "All covariates"])
        return figure

    with drawing.use_figure_style():
        saved = create_figure()
        drawing.save_figure(saved, tmp_path / "figure")
        expected = create_figure()
        FigureCanvasAgg(expected).draw()
    np.testing.assert_allclose(*([axes.get_position().bounds for axes in item.axes] for item in (saved, expected)))


def test_a_damaged_subset_font_is_skipped(empty_cache):
    (empty_cache / f"neuromtl-basic-{matplotlib.__version__}.ttf").write_bytes(b"no font")
    assert font.load_font_families() == [font.FULL_FAMILY]
