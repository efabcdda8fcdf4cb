"""The section on training: loss curves, hyperparameter selection, and the gates of a mixture of experts."""

from collections.abc import Iterator
from itertools import islice

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from neuromtl.report.blocks import BatchMarker, Block, FigureBlock, Table
from neuromtl.report.drawing import BLUE, COLOURS, create_panels, label_rows, set_log_x_axis, shorten_label
from neuromtl.report.reading import SELECTION_RESULT_COLUMNS, Run
from neuromtl.tasks import Task

MAX_FOLDS = 50
MAX_SIZE_TICKS = 8


def build_training_section(run: Run) -> Iterator[Block]:
    if not run.batch_start and len(curves := run.read_table("curves.tsv")):
        yield _draw_curves(curves)
    if tables := run.read_task_tables("selection.tsv"):
        first = next(iter(tables.values()))
        if settings := [name for name in first if name not in SELECTION_RESULT_COLUMNS and first[name].nunique() > 1]:
            yield _draw_selection(tables, settings)
            yield _create_selection_table(tables, settings)
    yield BatchMarker()
    if not run.batch_start and len(gates := run.read_table("gates.tsv")):
        yield _draw_gates(gates)


def _draw_curves(curves: pd.DataFrame) -> FigureBlock:
    groups = list(curves.groupby("curve", sort=False))
    figure, grid = create_panels(len(groups), 2.1)
    for axes, (name, rows) in zip(grid, groups, strict=True):
        folds = islice(rows.groupby(["repeat", "fold"]), MAX_FOLDS)
        lines = [group[["step", "value"]].to_numpy(float) for _, group in folds]
        axes.add_collection(LineCollection(lines, colors=BLUE, linewidths=0.8, alpha=0.5))
        axes.plot(*zip(*(line[-1] for line in lines), strict=True), "o", color=BLUE, markersize=2)
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
        is_solver = name == "objective"
        axes.set(
            title="Convergence" if is_solver else "Learning",
            xlabel="Solver checkpoint" if is_solver else "Epoch",
            ylabel=str(name).replace("_", " ").capitalize(),
        )
    return FigureBlock("curves", figure, f"A line for each outer fold, up to {MAX_FOLDS}, with a point where it ended.")


def _draw_selection(tables: dict[Task, pd.DataFrame], settings: list[str]) -> FigureBlock:
    x_column = "gamma" if "gamma" in settings else settings[-1]
    others = [name for name in settings if name != x_column]
    outcomes = {"inner_score": "Inner score", "nonzero": "Non-zero weights"}
    plots = [(task, name) for task, rows in tables.items() for name in outcomes if name in rows]
    figure, grid = create_panels(len(plots), 2.1)
    for axes, (task, outcome) in zip(grid, plots, strict=True):
        rows = tables[task]
        lines = _plot_outcome(axes, rows[rows["fold"] != "final"], x_column, others, outcome)
        label = outcomes[outcome]
        if outcome == "inner_score":
            label += " (r with the label)" if task.kind.is_classification else " (R²)"
        axes.set(title=shorten_label(task.name), xlabel=x_column, ylabel=label)
    if others:
        figure.legend(lines.values(), lines, title=", ".join(others), loc="outside right upper")
    caption = f"The inner fits against {x_column}, as means over outer folds. These only select hyperparameters."
    if others and len(rows[others].drop_duplicates()) > len(COLOURS):
        caption += f" The first {len(COLOURS)} values of the other hyperparameters are drawn."
    return FigureBlock("selection", figure, caption)


def _plot_outcome(axes: Axes, rows: pd.DataFrame, x_column: str, others: list[str], outcome: str) -> dict[str, Line2D]:
    lines = {}
    for (values, group), colour in zip(rows.groupby(others) if others else [((), rows)], COLOURS, strict=False):
        means = group.groupby(x_column)[outcome].mean()
        (lines[", ".join(map(str, values))],) = axes.plot(means.index, means, "o-", color=colour, markersize=3)
    if pd.api.types.is_numeric_dtype(rows[x_column]) and rows[x_column].min() > 0 and rows[outcome].notna().any():
        set_log_x_axis(axes)
    if pd.api.types.is_integer_dtype(rows[x_column]) and len(sizes := rows[x_column].unique()) <= MAX_SIZE_TICKS:
        axes.set_xticks(sizes, list(map(str, sizes)))
        axes.set_xticks([], minor=True)
    return lines


def _create_selection_table(tables: dict[Task, pd.DataFrame], settings: list[str]) -> Table:
    cells = []
    for task, rows in tables.items():
        selected = rows[rows["chosen"]]
        final_mask = rows["fold"] == "final"
        for name in settings:
            counts = selected.loc[~final_mask, name].value_counts()
            final_values = ", ".join(map(str, selected.loc[final_mask, name]))
            cells.append([task.name, name, final_values, ", ".join(f"{v} ({n})" for v, n in counts.items())])
    return Table(["Task", "Hyperparameter", "Final model", "Outer folds (count)"], cells)


def _draw_gates(gates: pd.DataFrame) -> FigureBlock:
    tasks = gates["task"].unique()
    weights = gates.pivot(index="task", columns="expert", values="share").loc[tasks]
    figure, (axes,) = create_panels(1, 1.1 + 0.2 * len(weights))
    extent = (0.5, weights.shape[1] + 0.5, len(weights) - 0.5, -0.5)
    image = axes.imshow(weights, cmap="Blues", vmin=0, aspect="auto", extent=extent, interpolation="none")
    figure.colorbar(image, label="Gate weight", aspect=10)
    label_rows(axes, list(weights.index))
    axes.xaxis.set_major_locator(MaxNLocator(14, integer=True))
    axes.set(title="Gate use", xlabel="Expert")
    return FigureBlock("gates", figure, "Each task's mean gate weight for each expert, in the final model.")
