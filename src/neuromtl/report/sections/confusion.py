"""The confusion matrices of multiclass tasks."""

from collections.abc import Iterator

import numpy as np

from neuromtl.report.blocks import FigureBlock
from neuromtl.report.drawing import create_panels, shorten_label
from neuromtl.report.reading import Run

MAX_ANNOTATED_CLASSES = 8


def draw_confusion_matrices(run: Run) -> Iterator[FigureBlock]:
    tasks = [task for task in run.batch_tasks if task.kind.is_multiclass and task.name in run.metrics.assessment]
    if not tasks:
        return
    figure, grid = create_panels(len(tasks), 2.8)
    for axes, task in zip(grid, tasks, strict=True):
        assessment = run.metrics.assessment[task.name]
        counts = np.array(assessment.confusion)
        labels = [shorten_label(label, 16) for label in assessment.classes]
        proportions = counts / counts.sum(1, keepdims=True).clip(min=1e-9)
        figure.colorbar(axes.imshow(proportions, cmap="Blues", vmin=0, vmax=1), label="Proportion of the true class")
        if len(labels) <= MAX_ANNOTATED_CLASSES:
            for (row, column), count in np.ndenumerate(counts):
                colour = "white" if proportions[row, column] > 0.6 else "black"
                axes.text(column, row, f"{count:.0f}", ha="center", va="center", color=colour)
        axes.set_xticks(range(len(labels)), labels, rotation=45, ha="right")
        axes.set_yticks(range(len(labels)), labels)
        axes.set(title=shorten_label(task.name), xlabel="Predicted", ylabel="True")
    yield FigureBlock("confusion", figure, "Subject counts by true and predicted class, averaged over any repeats.")
