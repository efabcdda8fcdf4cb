"""The scores beside their baselines and at each site."""

from collections.abc import Iterator
from dataclasses import replace

import pandas as pd

from neuromtl.report import drawing
from neuromtl.report.blocks import BatchMarker, Block, FigureBlock, Note, Table
from neuromtl.report.drawing import BLUE, GREY, SKY, create_panels
from neuromtl.report.reading import Run
from neuromtl.report.sentences import describe_covariates
from neuromtl.report.tables import METRIC_LABELS, create_score_tables, format_interval
from neuromtl.statistics.metrics import compute_metrics
from neuromtl.statistics.results import Interval, TaskAssessment
from neuromtl.tasks import Task

MAX_PLOTTED_SITES = 30
MAX_LISTED_SITES = 60
MAX_OPEN_ROWS = 12


def build_scores_section(run: Run) -> Iterator[Block]:
    assessments = run.metrics.assessment
    if assessments:
        yield _draw_baselines(run)
        yield BatchMarker()
    for table in create_score_tables(run.metrics):
        title = f"{', '.join(table.headings[1:])}: {len(table.rows)} rows"
        yield replace(table, collapsed_title=title) if len(table.rows) > MAX_OPEN_ROWS else table
    if not assessments:
        return
    sentences = []
    if run.config.get("cv", {}).get("repeats", 1) > 1:
        sentences.append("± is the SD over repeats, not an uncertainty.")
    if run.metrics.mean_over_sites:
        sentences.append("Scores are means over the held-out sites, ± their SD. sites.tsv has each site's.")
    sentences += describe_covariates({task: assessment.covariates for task, assessment in assessments.items()})
    yield Note(" ".join(sentences))
    rows = [
        [task, METRIC_LABELS[metric], format_interval(interval)]
        for task, assessment in assessments.items()
        for metric, interval in assessment.intervals.items()
    ]
    yield Table(["Task", "Metric", "Score (95%)"], rows, "Every metric with its interval")


def _draw_baselines(run: Run) -> FigureBlock:
    rows_by_task = {task.name: _list_baselines(run.metrics.assessment[task.name]) for task in run.batch_tasks}
    figure, grid = create_panels(len(rows_by_task), 0.8 + 0.17 * max(map(len, rows_by_task.values())))
    for axes, (task, rows) in zip(grid, rows_by_task.items(), strict=True):
        assessment = run.metrics.assessment[task]
        drawing.draw_intervals(axes, rows, assessment.chance, task, METRIC_LABELS[assessment.metric])
    caption = "Held-out scores with 95% intervals. Grey baselines use no imaging, and the dotted line is chance."
    return FigureBlock("scores", figure, caption)


def _list_baselines(assessment: TaskAssessment) -> list[tuple[str, Interval, str]]:
    covariates = assessment.covariates
    rows = [("Model", assessment.primary_interval, BLUE), ("Within site", assessment.within_site, SKY)]
    if assessment.borrowing:
        rows.append(("Without borrowing", assessment.borrowing.alone, SKY))
    if assessment.multi_task:
        rows.append(("Single-task", assessment.multi_task.single_task, SKY))
    if covariates.used:
        label = "Ridge + covariates" if covariates.stand_in else "Model + covariates"
        rows += [(label, covariates.with_imaging, SKY), ("All covariates", covariates.score, GREY)]
        rows += [(f"Only {name}", baseline.score, GREY) for name, baseline in covariates.alone.items()]
    return [(label, interval, colour) for label, interval, colour in rows if interval]


def build_sites_section(run: Run) -> Iterator[Block]:
    if run.metrics.assessment:
        tables = run.read_task_tables("sites.tsv")
    else:
        # An evaluation by an earlier release has no sites.tsv.
        tables = {task: compute_scores_by("site", task, rows) for task, rows in run.predictions.items()}
    tables = {task: rows for task, rows in tables.items() if len(rows) > 1}
    tables = {task: rows.sort_values("subjects", ascending=False, kind="stable") for task, rows in tables.items()}
    if not tables:
        yield BatchMarker()
        return
    site_count = max(map(len, tables.values()))
    figure, grid = create_panels(len(tables), 0.85 + 0.15 * min(site_count, MAX_PLOTTED_SITES))
    for axes, (task, rows) in zip(grid, tables.items(), strict=True):
        metric = task.kind.primary_metric
        rows = rows.head(MAX_PLOTTED_SITES)
        axes.plot(rows[metric].to_numpy(float), range(len(rows)), "o", color=BLUE)
        drawing.label_rows(axes, [f"{site} ({n:,})" for site, n in zip(rows["site"], rows["subjects"], strict=True)])
        drawing.draw_reference_line(axes, task.kind.chance)
        if (overall := run.metrics.tasks[task.name][metric].mean) is not None:
            axes.axvline(overall, color=BLUE, linewidth=0.7)
        axes.grid(axis="y", linewidth=0.3)
        axes.set(title=drawing.shorten_label(task.name), xlabel=METRIC_LABELS[metric])
    caption = (
        "Each site's score, with its number of subjects; small sites have high sampling variance. The solid line is "
        "the overall score, and the dotted one chance. A site without a point has no defined score."
    )
    if site_count > MAX_PLOTTED_SITES:
        caption += f" The largest {MAX_PLOTTED_SITES} of {site_count} sites are drawn."
    yield FigureBlock("sites", figure, caption)
    for task, rows in tables.items():
        suffix = f" (the largest {MAX_LISTED_SITES})" if len(rows) > MAX_LISTED_SITES else ""
        title = f"{task.name}: each site{suffix}"
        yield create_metrics_table(task, rows.head(MAX_LISTED_SITES), ["site", "subjects"], title)
    yield BatchMarker()


def compute_scores_by(column: str, task: Task, rows: pd.DataFrame) -> pd.DataFrame:
    """Return a table with the row count and metrics of the predictions table ``rows`` for each value of ``column``."""
    groups = rows.groupby(column)
    return pd.DataFrame({column: key, "subjects": len(group), **compute_metrics(task, group)} for key, group in groups)


def create_metrics_table(task: Task, rows: pd.DataFrame, label_columns: list[str], collapsed_title: str = "") -> Table:
    headings = [*map(str.capitalize, label_columns), *(METRIC_LABELS[key] for key in task.kind.metrics)]
    cells = []
    for row in rows.to_dict("records"):
        scores = ["-" if pd.isna(row[key]) else f"{row[key]:.3f}" for key in task.kind.metrics]
        cells.append([*(str(row[key]) for key in label_columns), *scores])
    return Table(headings, cells, collapsed_title)
