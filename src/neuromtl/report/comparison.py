"""The table of a comparison between runs, and its terminal summary."""

from collections.abc import Sequence
from pathlib import Path

import pandas as pd
from rich.console import Console
from rich.text import Text

from neuromtl.report.blocks import Table
from neuromtl.report.summary import create_terminal_table, print_footer
from neuromtl.report.tables import METRIC_LABELS
from neuromtl.statistics.multiplicity import SIGNIFICANCE_LEVEL
from neuromtl.statistics.run_metrics import Comparison, ComparisonMetrics
from neuromtl.statistics.serialization import from_json
from neuromtl.study.run_folder import RunFolder

LEGEND = (
    "p tests the paired difference over all held-out subjects, and determines the better run. Wilcoxon's test assumes "
    "independent folds, so it is anti-conservative. Both have Holm's correction over all rows; the intervals do not."
)


def record_runs(directory: RunFolder, runs: Sequence[Path]) -> None:
    """Write each run's model, features, device and duration to ``runs.tsv`` in ``directory``, unless it exists."""
    if (directory.path / "runs.tsv").exists():
        return
    rows: list[dict[str, object]] = []
    for path in runs:
        if path.is_file():
            rows.append({"run": str(path), "model": "another tool"})
            continue
        run = RunFolder(path)
        config = run.config()
        names = {group: config.get(group, {}).get("name") for group in ("features", "model")}
        seconds = run.metrics().get("seconds", {}).get("total")
        rows.append({"run": str(run.path), **names, "device": config["provenance"].get("device"), "seconds": seconds})
    directory.write_table("runs.tsv", pd.DataFrame(rows))


def print_comparison(directory: RunFolder, console: Console) -> None:
    """Print the comparison of runs stored in ``directory``: the runs, their differences, any warnings and the path."""
    comparisons = from_json(ComparisonMetrics, directory.metrics()).comparisons
    runs = directory.table("runs.tsv").set_index("run")
    for run, number in number_runs(comparisons).items():
        design = ", ".join(runs.loc[run, ["model", "features"]].dropna()) if run in runs.index else ""
        console.print(Text(f"Run {number}: {run}{f' ({design})' if design else ''}"), soft_wrap=True)
    console.print("", create_terminal_table(create_comparison_table(comparisons)), "")
    console.print(LEGEND, style="dim")
    print_footer(directory, console)


def number_runs(comparisons: list[Comparison]) -> dict[str, int]:
    """Return a number from 1 for each run path in ``comparisons``, in order of appearance, to label it in tables."""
    runs = dict.fromkeys(run for row in comparisons for run in (row.run_a, row.run_b))
    return {run: number for number, run in enumerate(runs, 1)}


def find_better_run(row: Comparison) -> str | None:
    """Return the path of the better of the two runs in ``row``, or None unless the Holm-adjusted p is below 0.05."""
    if row.difference is None or row.p_holm is None or row.p_holm >= SIGNIFICANCE_LEVEL:
        return None
    return row.run_a if (row.difference > 0) != (row.metric == "mae") else row.run_b


def create_comparison_table(comparisons: list[Comparison]) -> Table:
    numbers = number_runs(comparisons)
    rows = []
    for row in comparisons:
        pair = f"{numbers[row.run_a]} - {numbers[row.run_b]}"
        p_values = ["-" if p is None else f"{p:.2g}" for p in (row.p_holm, row.wilcoxon_p_holm)]
        better_run = find_better_run(row)
        outcome = "unclear" if better_run is None else f"run {numbers[better_run]}"
        rows.append([row.task, METRIC_LABELS[row.metric], pair, _format_difference(row), *p_values, outcome])
    return Table(["Task", "Metric", "Runs", "Difference (95%)", "p", "Wilcoxon p", "Better"], rows)


def _format_difference(row: Comparison) -> str:
    if row.difference is None:
        return "undefined"
    limits = "" if row.low is None else f" [{row.low:+.3f}, {row.high:+.3f}]"
    return f"{row.difference:+.3f}{limits}"
