"""What a user sees in the terminal is short, and the report has the details."""

import json
import shutil
from pathlib import Path

import pytest
from rich.console import Console

from neuromtl import RunFolder, load_model
from neuromtl.report import reading
from neuromtl.report.page import write_report
from neuromtl.report.summary import print_summary
from neuromtl.statistics.findings import add_verdicts, format_verdict
from neuromtl.statistics.run_metrics import RunMetrics
from neuromtl.statistics.serialization import from_json

pytestmark = pytest.mark.usefixtures("no_figure_rendering")

FORMATS_DIRECTORY = Path(__file__).parents[1] / "formats"
RUNS = ["1/centralized", "2/borrowed", "3/default", "3/mmoe"]


@pytest.mark.parametrize("name", RUNS)
def test_summary_has_verdicts_first_and_exactly_one_table(name):
    run = RunFolder(FORMATS_DIRECTORY / name)
    console = Console(width=1000, record=True)
    print_summary(run, console)
    lines = console.export_text().strip().splitlines()
    (table_index,) = [index for index, line in enumerate(lines) if line.startswith("─")]
    metrics = add_verdicts(from_json(RunMetrics, run.metrics()))
    verdicts = [f"{task}: {format_verdict(metrics, task)}" for task in metrics.targets]
    assert lines[0] == verdicts[0]
    assert set(verdicts) <= set(lines[:table_index])


@pytest.mark.parametrize("name", RUNS)
def test_saved_model_repr_has_at_most_five_lines(name):
    lines = repr(load_model(FORMATS_DIRECTORY / name)).splitlines()
    assert len(lines) <= 5
    assert max(map(len, lines)) < 200


def test_report_has_edge_warnings_of_tasks_after_the_first_batch(tmp_path, monkeypatch):
    monkeypatch.setattr(reading, "MAX_TASKS_PER_FIGURE", 1)
    run = RunFolder(shutil.copytree(FORMATS_DIRECTORY / "3/mmoe", tmp_path / "run"))
    metrics = run.metrics()
    last_task = list(metrics["targets"])[-1]
    metrics["edges"][last_task]["caveats"].append("A warning about the last task.")
    (run.path / "metrics.json").write_text(json.dumps(metrics))
    write_report(run)
    page = (run.path / "report.html").read_text()
    assert page.index(f"Task 2: {last_task}</summary>") < page.index("A warning about the last task.")
