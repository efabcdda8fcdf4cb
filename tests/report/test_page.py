import re
import shutil
import subprocess
import sys
from dataclasses import replace
from html.parser import HTMLParser

import numpy as np
import pandas as pd
import pytest
from matplotlib.text import Text

from neuromtl.data.sources.synthetic import Synthetic
from neuromtl.models.base import Model
from neuromtl.report import drawing, reading
from neuromtl.report.brains import draw_glass_brains
from neuromtl.report.page import write_report
from neuromtl.study import run_folder
from neuromtl.study.folds import KFold
from neuromtl.study.outputs.model_files import load_model
from neuromtl.study.predict import evaluate_model
from neuromtl.study.run_folder import RunFolder
from tests.studies import create_small_cohort, create_small_design, run_study

SPECIAL_NAMES = ("<script>", "$x^$", "=1+1", "007")


class Page(HTMLParser):
    """A run's report as a browser would parse it."""

    def __init__(self, run):
        super().__init__()
        self.tags, self.attributes, self.text = set(), [], ""
        write_report(run)
        self.source = (run.path / "report.html").read_text("utf-8")
        self.feed(self.source)
        self.sections = [value for name, value in self.attributes if name == "id"]
        self.figures = {path.stem for path in run.path.glob("figures/*.png")}

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        self.attributes += attrs

    def handle_data(self, data):
        self.text += data


def create_linear_design(name, **settings):
    return create_small_design(model=Model.build({"name": name, **settings}, "model"), cv=KFold(folds=3, inner_folds=2))


def copy_run(run, tmp_path):
    ignore = shutil.ignore_patterns("report.html", "figures")
    return RunFolder(shutil.copytree(run.path, tmp_path / "copy", ignore=ignore))


@pytest.fixture(scope="module")
def network_run(tmp_path_factory):
    design = create_small_design(cv=KFold(folds=3, repeats=2, inner_folds=2), stability=True)
    return run_study(create_small_cohort(), design, tmp_path_factory.mktemp("network"))


@pytest.fixture(scope="module")
def sparse_run(tmp_path_factory):
    design = create_linear_design("centralized", gamma=[0.6, 0.3], coupling=[0, 0.1])
    cohort = create_small_cohort(target="age", split_by="sex")
    return run_study(cohort, design, tmp_path_factory.mktemp("sparse"))


def test_a_network_has_every_section_and_starts_with_its_result(network_run):
    page = Page(network_run)
    headings = "result demographics scores confounding predictions prediction-intervals sites repeats training edges"
    assert page.sections == [*headings.split(), "networks", "subjects", "methods", "checklist"]
    figures = "scores roc_calibration sites repeats curves gates connectome networks"
    assert page.figures == set(figures.split())
    assert all((network_run.path / f"figures/{name}.pdf").read_bytes()[:4] == b"%PDF" for name in page.figures)
    summary = page.text[: page.text.index("Held-out scores")]
    for assessment in network_run.metrics()["assessment"].values():
        assert f"AUROC {assessment['intervals']['auroc']['value']:.2f}" in summary
        assert all(finding["text"] in summary for finding in assessment["findings"] if finding["kind"] != "chance")
    assert "not a diagnostic device" in summary
    assert "3-fold cross-validation, repeated 2 times" in page.text
    assert "KDD 2018" in page.text
    assert "AAAI 2018" not in page.text


def test_the_page_loads_no_external_resource(network_run):
    page = Page(network_run)
    addresses = [value for name, value in page.attributes if name in ("src", "href", "srcset")]
    assert sum(address.startswith("data:image/png") for address in addresses) == len(page.figures)
    assert all(address.startswith(("data:", "#")) for address in addresses)
    assert not re.search(r"https?:|url\(|@import", page.source)


def test_a_sparse_model_shows_its_common_and_specific_edges(sparse_run):
    page = Page(sparse_run)
    assert {"subjects_predicted", "selection", "curves", "connectome"} <= page.figures
    first, second = sparse_run.metrics()["tasks"]
    for title in ("Common to all tasks", f"{first} over {second}", f"{second} over {first}", "AAAI 2018"):
        assert title in page.text


def test_names_are_escaped_in_the_page_and_the_figures(tmp_path, monkeypatch):
    cohort = create_small_cohort()
    sites = dict(zip(cohort.subjects["site"].unique(), SPECIAL_NAMES, strict=True))
    excluded = pd.DataFrame([{"subject": "<img src=x>", "site": "=1+1", "used": False, "reason": "<b>no scan"}])
    cohort = replace(
        cohort,
        subjects=cohort.subjects.assign(site=cohort.subjects["site"].map(sites)),
        inclusion_table=pd.concat([cohort.inclusion_table, excluded]),
        tasks=tuple(replace(task, name=name) for task, name in zip(cohort.tasks, SPECIAL_NAMES, strict=False)),
    )
    labels, save = [], drawing.save_figure

    def record_figure(figure, stem):
        png = save(figure, stem)
        labels.extend(figure.findobj(Text))
        return png

    monkeypatch.setattr(drawing, "save_figure", record_figure)
    page = Page(run_study(cohort, create_linear_design("ridge", alpha=1), tmp_path))
    assert not page.tags & {"script", "b"}
    assert ("src", "x") not in page.attributes
    assert all(text in page.text for text in (*SPECIAL_NAMES, "<img src=x>", "<b>no scan", "Excluded: 1."))
    assert "'=1+1" not in page.text
    for name in SPECIAL_NAMES:
        drawn = [label for label in labels if label.get_text().startswith(name)]
        assert drawn
        assert not any(label.get_parse_math() for label in drawn)


def test_regions_without_coordinates_get_a_matrix(sparse_run, tmp_path):
    run = copy_run(sparse_run, tmp_path)
    run.write_table("regions.tsv", run.table("regions.tsv")[["region"]])
    run.finish(run.metrics())
    assert Page(run).figures & {"edge_matrix", "connectome"} == {"edge_matrix"}


def test_an_edge_is_drawn_on_the_correct_hemisphere():
    centres = pd.DataFrame([[-50, 30, 10], [-40, -70, 20]], ["a", "b"], list("xyz"))
    edges = pd.DataFrame({"region_1": ["a"], "region_2": ["b"], "value": [1.0]})
    axes, scale = draw_glass_brains({"left": edges}, centres).axes
    assert scale.get_ylim() == (-1, 1)
    points = axes.lines[-1].get_transform().transform(axes.lines[-1].get_xydata())
    left, right = (text.get_transform().transform(text.get_position())[0] for text in axes.texts[-2:])
    assert [text.get_text() for text in axes.texts[-2:]] == ["L", "R"]
    assert (abs(points[:, 0] - left) < abs(points[:, 0] - right)).all()


def test_every_task_of_many_has_its_figures_at_the_linked_paths(tmp_path, monkeypatch):
    monkeypatch.setattr(reading, "MAX_TASKS_PER_FIGURE", 1)
    monkeypatch.setattr(run_folder, "READ_CHUNK_ROW_COUNT", 4)
    drawn, save = {}, drawing.save_pdf

    def record_figure(figure, stem):
        drawn[stem.name] = figure.axes[0]
        save(figure, stem)

    monkeypatch.setattr(drawing, "save_pdf", record_figure)
    run = run_study(
        Synthetic(tasks=3, subjects=30, features=6).load(), create_linear_design("ridge", alpha=1), tmp_path
    )
    page = Page(run)
    kinds, suffixes = ("scores", "subjects_predicted", "features"), ("", "_task_2", "_task_3")
    assert page.figures == {kind + suffix for kind in kinds for suffix in suffixes}
    assert set(re.findall(r"figures/(\w+)\.pdf", page.text)) == {kind + suffix for kind in kinds for suffix in suffixes}
    for task, suffix in zip(run.metrics()["tasks"], suffixes, strict=True):
        assert all(drawn[kind + suffix].get_title("left") == task for kind in kinds)
        assert all((tmp_path / f"figures/{kind}{suffix}.pdf").is_file() for kind in kinds)
        stems = [segment[1, 1] for segment in drawn["features" + suffix].collections[0].get_segments()]
        assert sorted(stems) == pytest.approx(sorted(run.edges.query("task == @task")["pattern"]))
        rows, scatter = run.predictions.query("task == @task"), drawn["subjects_predicted" + suffix]
        assert scatter.texts[0].get_text() == f"r = {rows['target'].corr(rows['decision_score']):.2f}, n = {len(rows)}"
        x, y = scatter.lines[0].get_data()
        assert y == pytest.approx(np.polyval(np.polyfit(rows["target"], rows["prediction"], 1), x))


def test_a_model_without_weights_has_a_page_and_no_map(tmp_path):
    page = Page(run_study(create_small_cohort(), create_linear_design("lasso", gamma=1e9, relative=False), tmp_path))
    assert "No edge to draw" in page.text
    assert "connectome" not in page.figures


def test_predictions_that_diverged_are_not_drawn(network_run, tmp_path):
    run = copy_run(network_run, tmp_path)
    run.write_table("predictions.tsv", run.table("predictions.tsv").assign(prediction=np.nan))
    run.finish(run.metrics())
    assert not {"predictions", "repeats"} & set(Page(run).sections)


@pytest.mark.parametrize("has_targets", [True, False])
def test_an_evaluation_shows_what_its_targets_allow(network_run, tmp_path, has_targets):
    cohort = create_small_cohort(seed=1)
    cohort = cohort if has_targets else replace(cohort, targets=cohort.targets * np.nan)
    page = Page(evaluate_model(load_model(network_run.path), cohort, tmp_path))
    assert page.figures == ({"scores", "roc_calibration", "sites"} if has_targets else set())
    assert ("none was scored" in page.text) != has_targets
    assert "predictions" in page.sections
    assert ("demographics" in page.sections) == has_targets
    assert "14 regions" in page.text


def test_the_command_writes_a_comparison_that_needs_only_its_output_directory(network_run, command, tmp_path):
    other = copy_run(network_run, tmp_path)
    command("evaluate", f"compare=[{network_run.path},{other.path}]", "out=both")
    page = tmp_path / "both/report.html"
    first = page.read_text("utf-8")
    page.unlink()
    shutil.rmtree(other.path)
    regenerated = Page(RunFolder(page.parent))
    assert regenerated.source == first
    assert regenerated.figures == {"differences", "score_against_time"}
    assert "no run is shown to be better" in regenerated.text


def test_an_existing_page_is_not_overwritten(tmp_path):
    (tmp_path / "report.html").write_text("mine")
    write_report(RunFolder(tmp_path))
    assert (tmp_path / "report.html").read_text() == "mine"


def test_importing_the_page_imports_no_drawing_library():
    code = "import sys, neuromtl.report.page; print({'matplotlib', 'nilearn'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
