"""The sections that plot predictions against targets, and the scores of each repeat."""

import math
from collections.abc import Iterator
from itertools import cycle

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection

from neuromtl.report.blocks import BatchMarker, Block, FigureBlock, Note
from neuromtl.report.drawing import BLUE, COLOURS, GREY, RED, create_panels, label_rows, shorten_label
from neuromtl.report.reading import Run
from neuromtl.report.sections.confusion import draw_confusion_matrices
from neuromtl.report.sections.scores import compute_scores_by, create_metrics_table
from neuromtl.report.tables import METRIC_LABELS, format_interval
from neuromtl.statistics.metrics import DECISION_COLUMN, compute_metrics
from neuromtl.statistics.results import Interval
from neuromtl.statistics.run_metrics import RunMetrics
from neuromtl.tasks import Task

MAX_POINTS = 3000
MAX_CURVES = 20
MAX_BINS = 10
MIN_BIN_SIZE = 15
LEGEND_ROW_INCHES = 0.16
MAX_LEGEND_NAME_LENGTH = 32


def build_predictions_section(run: Run) -> Iterator[Block]:
    finite = {task: rows[np.isfinite(rows["prediction"])] for task, rows in run.predictions.items()}
    for task in [task for task in finite if task.kind.is_multiclass]:
        classes = finite.pop(task).groupby("class", sort=False)
        finite |= {Task(f"{task.name}: {label}", "binary"): rows for label, rows in classes}
    binary = {
        task: rows for task, rows in finite.items() if task.kind.is_classification and rows["target"].nunique() == 2
    }
    continuous = {task: rows for task, rows in finite.items() if not task.kind.is_classification and len(rows)}
    if binary:
        yield _draw_roc_and_calibration(binary, _format_aurocs(run.metrics), bool(run.metrics.mean_over_sites))
    yield from draw_confusion_matrices(run)
    if continuous:
        yield _draw_scatter_plots(continuous, bool(run.metrics.mean_over_sites))
    yield BatchMarker()


def _draw_diagonal(axes: Axes, through: float = 0) -> None:
    axes.axline((through, through), slope=1, color=GREY, linewidth=0.7, linestyle=":")


def compute_roc_points(rows: pd.DataFrame) -> np.ndarray:
    """Return the ROC curve of the predictions table ``rows`` as ``[point, 2]``: false and true positive rates."""
    score_column = DECISION_COLUMN if DECISION_COLUMN in rows else "prediction"
    counts = rows.groupby(score_column)["target"].agg(["size", "sum"]).to_numpy(float)[::-1]
    steps = np.column_stack([counts[:, 0] - counts[:, 1], counts[:, 1]])
    # A point between two equal steps is collinear with its neighbours, so it is dropped.
    corner_mask = np.append(np.diff(steps, axis=0).any(1), True)
    return np.vstack([[0, 0], steps.cumsum(0)[corner_mask]]) / steps.sum(0)


def _format_aurocs(metrics: RunMetrics) -> dict[str, str]:
    """Return the reported AUROC with any interval, by the name of a task or by ``TASK: CLASS``."""
    intervals = {
        task: Interval(scores["auroc"].mean, None, None) for task, scores in metrics.tasks.items() if "auroc" in scores
    }
    for task, assessment in metrics.assessment.items():
        intervals[task] = assessment.primary_interval
        intervals |= {f"{task}: {label}": scores.auroc for label, scores in assessment.classes.items()}
    return {name: f", AUROC {format_interval(interval)}" for name, interval in intervals.items()}


def _draw_roc_and_calibration(tables: dict[Task, pd.DataFrame], aurocs: dict[str, str], by_site: bool) -> FigureBlock:
    figure, (roc, calibration) = create_panels(2, 3.1 + LEGEND_ROW_INCHES * math.ceil(len(tables) / 2))
    lines = []
    for rows, colour in zip(tables.values(), cycle(COLOURS)):
        by_repeat = rows[rows["repeat"] < MAX_CURVES].groupby("repeat")
        curves = [
            compute_roc_points(repeat_rows) for _, repeat_rows in by_repeat if repeat_rows["target"].nunique() == 2
        ]
        line_width, alpha = (0.7, 0.6) if len(curves) > 1 else (1.3, 1)
        roc.add_collection(LineCollection(curves, colors=colour, linewidths=line_width, alpha=alpha))
        bin_count = np.clip(len(rows) // rows["repeat"].nunique() // MIN_BIN_SIZE, 1, MAX_BINS)
        # Tied predictions go in the same bin, so that the proportions do not depend on the order of the rows.
        bins = (rows["prediction"].rank(method="min") - 1) * bin_count // len(rows)
        means = rows[["prediction", "target"]].groupby(bins).mean()
        lines += calibration.plot(means["prediction"], means["target"], "o-", color=colour)
    labels = [shorten_label(task.name, MAX_LEGEND_NAME_LENGTH) + aurocs.get(task.name, "") for task in tables]
    figure.legend(lines, labels, loc="outside lower left", ncols=2)
    roc.set(title="ROC", xlabel="1 - specificity", ylabel="Sensitivity")
    calibration.set(title="Calibration", xlabel="Predicted probability", ylabel="Observed proportion")
    for axes in (roc, calibration):
        _draw_diagonal(axes)
        axes.set(xlim=(-0.02, 1.02), ylim=(-0.02, 1.02))
    is_repeated = any(rows["repeat"].nunique() > 1 for rows in tables.values())
    left = f"a curve for each repeat, up to {MAX_CURVES}" if is_repeated else "the held-out ROC curve"
    caption = f"Left: {left}. Right: subjects binned by prediction; calibrated probabilities lie on the diagonal."
    caption += " The legend has the reported AUROCs and their 95% intervals."
    pooled = " These curves pool the sites, whereas the AUROCs are means over sites." if by_site else ""
    return FigureBlock("roc_calibration", figure, caption + pooled)


def _draw_scatter_plots(tables: dict[Task, pd.DataFrame], by_site: bool) -> FigureBlock:
    figure, grid = create_panels(len(tables), 2.9)
    caption = (
        "A point for each subject, with their r and least-squares line. Perfect predictions would lie on the dotted "
        "line."
    )
    if any(rows["repeat"].nunique() > 1 for rows in tables.values()):
        caption += " This is the first repeat, whereas the scores are means over repeats."
    if any(DECISION_COLUMN in rows for rows in tables.values()):
        caption += " r is that of the decision scores, from which each fold's intercept and scale are removed."
    if by_site:
        caption += " This r pools the sites, whereas the scores are means over sites."
    sampling_note = ""
    for axes, (task, rows) in zip(grid, tables.items(), strict=True):
        rows = rows[rows["repeat"] == rows["repeat"].min()]
        _draw_regression_line(axes, task, rows)
        if len(rows) > MAX_POINTS:
            rows = rows.sample(MAX_POINTS, random_state=0)
            sampling_note = f" At most {MAX_POINTS:,} are drawn."
        size = 4 if len(rows) < 300 else 2
        axes.plot(rows["target"], rows["prediction"], "o", color=BLUE, alpha=0.55, markersize=size, mew=0)
        _draw_diagonal(axes, rows["target"].mean())
        extremes = [rows["target"].min(), rows["target"].max()]
        axes.update_datalim(np.column_stack([extremes, extremes]))
        axes.set(title=shorten_label(task.name), xlabel="True", ylabel="Predicted")
    return FigureBlock("subjects_predicted", figure, caption + sampling_note)


def _draw_regression_line(axes: Axes, task: Task, rows: pd.DataFrame) -> None:
    true = rows["target"].to_numpy(float)
    predicted = rows["prediction"].to_numpy(float)
    if np.ptp(true) and np.ptp(predicted):
        r = compute_metrics(task, rows)["pearson_r"]
        extremes = np.array([true.min(), true.max()])
        axes.plot(extremes, np.polynomial.Polynomial.fit(true, predicted, 1)(extremes), color=RED, zorder=3)
        axes.text(0.04, 0.97, f"r = {r:.2f}, n = {len(true):,}", va="top", transform=axes.transAxes)


def build_repeats_section(run: Run) -> Iterator[Block]:
    ranked = {}
    for task, rows in run.predictions.items():
        if rows["repeat"].nunique() > 1:
            scores = compute_scores_by("repeat", task, rows).dropna(subset=task.kind.primary_metric)
            if len(scores) > 1:
                ranked[task] = scores.sort_values(task.kind.primary_metric, ascending=False)
    if not ranked:
        yield BatchMarker()
        return
    figure, (axes,) = create_panels(1, 0.9 + 0.25 * len(ranked))
    for index, (task, scores) in enumerate(ranked.items()):
        colours = [BLUE, *[GREY] * (len(scores) - 2), RED]
        axes.scatter(scores[task.kind.primary_metric], [index] * len(scores), c=colours, alpha=0.8)
    label_rows(axes, [task.name for task in ranked])
    axes.set_xlabel(" or ".join(dict.fromkeys(METRIC_LABELS[task.kind.primary_metric] for task in ranked)))
    yield FigureBlock("repeats", figure, "Each repeat's score. The best is blue and the worst orange.")
    for task, scores in ranked.items():
        extremes = scores.iloc[[0, -1]].assign(task=task.name, rank=["best", "worst"])
        yield create_metrics_table(task, extremes, ["task", "rank", "repeat"])
    yield Note("Repeats differ only in their random splits and initialisation. Report the mean, not the best.")
    yield BatchMarker()
