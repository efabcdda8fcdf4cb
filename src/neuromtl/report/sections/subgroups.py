"""Scores within subgroups."""

from collections.abc import Iterator

from neuromtl.report.blocks import BatchMarker, Block, FigureBlock, Note, Table
from neuromtl.report.drawing import BLUE, SKY, create_panels, draw_intervals
from neuromtl.report.reading import Run
from neuromtl.report.sentences import describe_subgroups
from neuromtl.report.tables import METRIC_LABELS, create_subgroup_tables, format_interval, list_subgroups

MAX_PLOTTED_GROUPS = 30


def build_subgroups_section(run: Run) -> Iterator[Block]:
    if not run.metrics.subgroups:
        return
    groups_by_task = {task: list_subgroups(run.metrics, task.name)[:MAX_PLOTTED_GROUPS] for task in run.batch_tasks}
    groups_by_task = {task: groups for task, groups in groups_by_task.items() if groups}
    if groups_by_task:
        figure, grid = create_panels(len(groups_by_task), 0.8 + 0.17 * max(map(len, groups_by_task.values())))
        for axes, (task, groups) in zip(grid, groups_by_task.items(), strict=True):
            metric = task.kind.primary_metric
            rows = [(label, group.intervals[metric], SKY if group.differences else BLUE) for label, group in groups]
            draw_intervals(axes, rows, task.kind.chance, task.name, METRIC_LABELS[metric])
        caption = "Each subgroup's score with its 95% interval. Dark blue marks the largest of a column's groups."
        yield FigureBlock("subgroups", figure, caption)
    yield BatchMarker()
    yield from create_subgroup_tables(run.metrics)
    yield from map(Note, describe_subgroups(run.metrics))
    cells = []
    for name in run.metrics.subgroups:
        for label, group in list_subgroups(run.metrics, name):
            for metric, score in group.intervals.items():
                difference = format_interval((group.differences or {}).get(metric), "+")
                cells.append([name, label, METRIC_LABELS[metric], format_interval(score), difference])
    if cells:
        yield Table(["Task", "Subgroup", "Metric", "Score (95%)", "Difference (95%)"], cells, "Every metric")
