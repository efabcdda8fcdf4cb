"""The score against the number of training subjects."""

from collections.abc import Iterator

import numpy as np

from neuromtl.report.blocks import BatchMarker, Block, FigureBlock
from neuromtl.report.drawing import BLUE, GREY, create_panels, set_log_x_axis, shorten_label
from neuromtl.report.reading import Run
from neuromtl.report.tables import METRIC_LABELS, create_learning_curve_table


def build_learning_curve_section(run: Run) -> Iterator[Block]:
    if not run.metrics.learning_curve:
        return
    figure, grid = create_panels(len(run.batch_tasks), 2.4)
    for axes, task in zip(grid, run.batch_tasks, strict=True):
        curve = run.metrics.learning_curve[task.name]
        points = [(point.train_size, point.score, point.without_borrowing) for point in curve]
        sizes, scores, scores_without_borrowing = np.array(points, float).T
        axes.plot(sizes, scores, "o-", color=BLUE, label="With borrowing")
        if np.isfinite(scores_without_borrowing).any():
            axes.plot(sizes, scores_without_borrowing, "o-", color=GREY, label="Without")
            axes.legend()
        axes.axhline(task.kind.chance, color=GREY, linewidth=0.7, linestyle=":")
        axes.set(
            title=shorten_label(task.name), xlabel="Training subjects", ylabel=METRIC_LABELS[task.kind.primary_metric]
        )
        if np.isfinite(scores).any():
            set_log_x_axis(axes)
    caption = "The score with fewer training subjects, on the same test subjects. The dotted line is chance."
    if len(run.tasks) > 1:
        caption += " A size counts the subjects of all tasks together."
    yield FigureBlock("learning_curve", figure, caption)
    yield create_learning_curve_table(run.metrics)
    yield BatchMarker()
