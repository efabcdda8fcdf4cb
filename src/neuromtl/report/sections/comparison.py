"""The sections of a comparison between runs."""

from collections.abc import Iterator

import pandas as pd
from matplotlib.lines import Line2D

from neuromtl.report.blocks import Block, FigureBlock, Note, Paragraph, Table, Verdict
from neuromtl.report.comparison import LEGEND, create_comparison_table, find_better_run, number_runs
from neuromtl.report.drawing import BLUE, COLOURS, GREY, create_panels, draw_intervals, set_log_x_axis, shorten_label
from neuromtl.report.reading import MAX_TASKS_PER_FIGURE, Run
from neuromtl.report.sentences import MAX_VERDICTS
from neuromtl.report.tables import METRIC_LABELS
from neuromtl.statistics.results import Interval
from neuromtl.statistics.run_metrics import Comparison

MAX_PAIRS = 21
MARKERS = "os^Dv"


def _group_by_task(run: Run, max_count: int) -> tuple[dict[str, list[Comparison]], list[Note]]:
    """Return the comparisons by task name, for the first ``max_count`` tasks, and ``[note]`` if more, else ``[]``."""
    tasks: dict[str, list[Comparison]] = {}
    for row in run.comparisons:
        tasks.setdefault(row.task, []).append(row)
    note = Note(f"The first {max_count} of {len(tasks)} tasks are shown here. The table of differences has them all.")
    return dict(list(tasks.items())[:max_count]), [note] if len(tasks) > max_count else []


def build_result_section(run: Run) -> Iterator[Block]:
    numbers = number_runs(run.comparisons)
    tasks, notes = _group_by_task(run, MAX_VERDICTS)
    for task, rows in tasks.items():
        metric = METRIC_LABELS[rows[0].metric]
        clauses = []
        for row in rows:
            if better := find_better_run(row):
                worse = row.run_b if better == row.run_a else row.run_a
                clauses.append(f"run {numbers[better]} beats run {numbers[worse]} by {abs(row.difference or 0):.3f}")
        text = f"no run is shown to be better in {metric}, which does not show that they are equal."
        if clauses:
            suffix = f", and {len(clauses) - 3} more pairs differ" if len(clauses) > 3 else ""
            text = f"in {metric}, {'; '.join(clauses[:3])}{suffix}."
        yield Verdict(task, text)
    yield from notes
    for warning in run.directory.list_warnings():
        yield Paragraph(warning, is_warning=True)
    cells = []
    for record in run.read_table("runs.tsv").to_dict("records"):
        labels = [record[key] for key in ("run", "features", "model", "device")]
        seconds = f"{record['seconds']:,.1f}" if record["seconds"] > 0 else "-"
        cells.append([str(numbers[record["run"]]), *labels, seconds])
    if cells:
        yield Table(["Run", "Directory", "Features", "Model", "Device", "Seconds"], cells)
    else:
        yield Table(["Run", "Directory"], [[str(number), path] for path, number in numbers.items()])


def build_differences_section(run: Run) -> Iterator[Block]:
    for suffix, tasks in _split_into_batches(run):
        yield _draw_differences(run, tasks, suffix)
    yield create_comparison_table(run.comparisons)
    yield Note(LEGEND)


def _split_into_batches(run: Run) -> Iterator[tuple[str, dict[str, list[Comparison]]]]:
    """Yield the suffix of a figure's name, and the comparisons by task that the figure holds."""
    items = list(_group_by_task(run, len(run.comparisons))[0].items())
    for start in range(0, len(items), MAX_TASKS_PER_FIGURE):
        batch = dict(items[start : start + MAX_TASKS_PER_FIGURE])
        yield (f"_tasks_{start + 1}_to_{start + len(batch)}" if start else ""), batch


def _draw_differences(run: Run, tasks: dict[str, list[Comparison]], suffix: str) -> FigureBlock:
    numbers = number_runs(run.comparisons)
    pair_count = max(map(len, tasks.values()))
    figure, grid = create_panels(len(tasks), 0.9 + 0.2 * min(pair_count, MAX_PAIRS))
    for axes, (task, rows) in zip(grid, tasks.items(), strict=True):
        intervals = []
        for row in rows[:MAX_PAIRS]:
            label = f"Run {numbers[row.run_a]} - run {numbers[row.run_b]}"
            colour = BLUE if find_better_run(row) else GREY
            intervals.append((label, Interval(row.difference, row.low, row.high), colour))
        draw_intervals(axes, intervals, 0, task, f"Difference in {METRIC_LABELS[rows[0].metric]}")
    caption = "Paired differences with 95% intervals. Those with p below 0.05 are blue."
    if pair_count > MAX_PAIRS:
        caption += f" The first {MAX_PAIRS} of {pair_count} pairs are drawn."
    return FigureBlock(f"differences{suffix}", figure, caption)


def build_time_section(run: Run) -> Iterator[Block]:
    runs = run.read_table("runs.tsv")
    if runs.empty or not (runs["seconds"] > 0).any():
        return
    for suffix, tasks in _split_into_batches(run):
        yield _draw_times(run, runs[runs["seconds"] > 0], tasks, suffix)


def _draw_times(run: Run, runs: pd.DataFrame, tasks: dict[str, list[Comparison]], suffix: str) -> FigureBlock:
    numbers = number_runs(run.comparisons)
    records = runs.head(len(COLOURS) * len(MARKERS)).to_dict("records")
    figure, grid = create_panels(len(tasks), 2.6 + 0.08 * len(records))
    points: dict[str, Line2D] = {}
    for axes, (task, rows) in zip(grid, tasks.items(), strict=True):
        means = {path: mean for row in rows for path, mean in ((row.run_a, row.mean_a), (row.run_b, row.mean_b))}
        for index, record in enumerate(records):
            if (mean := means[record["run"]]) is not None:
                label = shorten_label(f"{numbers[record['run']]}: {record['model']}, {record['features']}", 32)
                (points[label],) = axes.plot(record["seconds"], mean, MARKERS[index % len(MARKERS)], markersize=6)
                points[label].set_color(COLOURS[index % len(COLOURS)])
        axes.margins(0.15)
        if axes.lines:
            set_log_x_axis(axes)
        axes.set(title=shorten_label(task), xlabel="Seconds for the whole study", ylabel=METRIC_LABELS[rows[0].metric])
    if points:
        figure.legend(points.values(), points, loc="outside lower center", ncols=2)
    caption = "Each run's score against its run time. Times are comparable only on the same idle machine."
    if len(runs) > len(records):
        caption += f" The first {len(records)} runs are drawn."
    return FigureBlock(f"score_against_time{suffix}", figure, caption)
