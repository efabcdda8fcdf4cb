"""Each task's gain from the other targets, and a heat map of which targets informed which."""

from collections.abc import Iterator

import pandas as pd
from matplotlib import colormaps
from matplotlib.figure import Figure

from neuromtl.report.blocks import Block, FigureBlock, Note, Table
from neuromtl.report.drawing import DPI, FIGURE_INCHES, label_rows, shorten_label
from neuromtl.report.reading import Run
from neuromtl.report.sections.scores import MAX_OPEN_ROWS
from neuromtl.report.tables import format_interval
from neuromtl.statistics.findings import METRIC_NAMES

#: More column labels than this would overlap.
MAX_SOURCES = 40
#: The colour scale reaches at least this contribution, so that negligible ones stay pale.
MIN_COLOUR_LIMIT = 0.1


def build_transfer_section(run: Run) -> Iterator[Block]:
    rows = []
    group_rows = []
    for task, assessment in run.metrics.assessment.items():
        if multi_task := assessment.multi_task:
            scores = map(format_interval, (assessment.primary_interval, multi_task.single_task))
            rows.append([task, METRIC_NAMES[assessment.metric], format_interval(multi_task.gain, "+"), *scores])
            for gains in multi_task.within_groups:
                intervals = {f"Within {', '.join(gains.groups)}": gains.together, **gains.groups}
                group_rows += [[task, name, format_interval(gain, "+")] for name, gain in intervals.items()]
    if not rows:
        return
    if len(table := run.read_table("transfer.tsv")):
        yield _draw_contributions(table) if table["contribution"].any() else Note("No fold used another target.")
    title = f"Each task's gain: {len(rows)} rows" if len(rows) > MAX_OPEN_ROWS else ""
    yield Table(["Task", "Metric", "Gain (95%)", "Multi-task (95%)", "Single-task (95%)"], rows, title)
    if group_rows:
        yield Table(["Task", "Group", "Gain in r (95%)"], group_rows, "Gains within diagnostic groups")
    yield Note(
        "The gain is the score minus that of the task learned without the other targets, on the same folds. Its "
        "interval is paired, and is not corrected for the number of tasks."
    )


def _draw_contributions(table: pd.DataFrame) -> FigureBlock:
    strengths = table["contribution"].abs().groupby(table["source"], sort=False).max()
    used = strengths[strengths > 0]
    tasks = list(table["task"].unique())
    # Sources that are tasks keep the order of the rows, so that a task's own cell lies on the diagonal.
    sources = used.nlargest(MAX_SOURCES).index
    columns = [name for name in dict.fromkeys([*tasks, *used.index]) if name in sources]
    matrix = table.pivot_table("contribution", "task", "source").reindex(index=tasks, columns=columns)
    labels = [shorten_label(name) for name in columns]
    size = (
        min(FIGURE_INCHES, 3.6 + 0.22 * len(columns)),
        1.3 + 0.05 * max(map(len, labels)) + 0.17 * max(len(tasks), 5),
    )
    figure = Figure(size, DPI, layout="constrained")
    axes = figure.add_subplot()
    limit = max(used.max(), MIN_COLOUR_LIMIT)
    colours = colormaps["RdBu_r"].with_extremes(bad="#b8bec6")
    image = axes.imshow(matrix, cmap=colours, vmin=-limit, vmax=limit, aspect="auto", interpolation="none")
    figure.colorbar(image, label="Contribution (target SDs)")
    label_rows(axes, tasks)
    axes.set_xticks(range(len(columns)), labels, rotation=90)
    axes.set(title="Which targets informed which", xlabel="Source", ylabel="Task")
    caption = (
        "The SD of each source's part in a task's score, with the sign of its weight, averaged over the outer folds. "
        "A source is another target's score from the scan. Grey pairs are not allowed, and sources that no fold used "
        "are omitted. Correlated sources share their weight, so a contribution is not evidence of a cause."
    )
    if len(used) > len(columns):
        caption += f" The strongest {len(columns)} of {len(used)} sources are drawn; transfer.tsv has all."
    return FigureBlock("transfer", figure, caption)
