"""The summary of a sweep, from ``sweep.json``: a table and a plot of its jobs, and the score after selection."""

from typing import Any

import numpy as np
from matplotlib import rc_context
from matplotlib.figure import Figure
from rich.console import Console
from rich.text import Text

from neuromtl.report.blocks import Table
from neuromtl.report.summary import create_terminal_table
from neuromtl.report.tables import format_score
from neuromtl.statistics.findings import METRIC_NAMES
from neuromtl.study.sweep import SweepDirectory

EXPLORATORY = "Exploratory: the test score of a job selected from these is optimistically biased."
ADAPTIVE = (
    "The headline chooses among the first {job_count} trials only. The search proposed the later ones from inner "
    "scores that depend on every subject, so their test scores can be optimistic."
)
#: With more tasks, only their mean score is shown. sweep.tsv has every task.
MAX_TASKS = 4
MAX_PLOTTED_JOBS = 60
JsonObject = dict[str, Any]


def report_sweep(sweep: SweepDirectory, console: Console) -> None:
    """Print the table of jobs and the scores after per-fold job selection from ``sweep.json``; write ``sweep.png``."""
    summary = sweep.read_summary()
    groups = summary["groups"]
    is_ranked = any(job["rank"] for group in groups for job in group["jobs"])
    table = create_terminal_table(_create_job_table(groups, is_ranked))
    console.print("", Text(EXPLORATORY, style="bold"), table, sep="\n")
    if len(groups) > 1:
        console.print("Only the jobs of one group have the same folds and targets.")
    for number, group in enumerate(groups, 1):
        if not group["headline"]:
            continue
        title = f"Headline of group {number}" if len(groups) > 1 else "Headline"
        line = f"\n{title}, with each fold predicted by the job that its own inner folds chose: "
        console.print(Text(line + _format_headline_scores(group), style="bold"), soft_wrap=True)
        if summary["adaptive"]:
            console.print(Text(ADAPTIVE.format(job_count=group["headline"]["job_count"]), style="dim"), soft_wrap=True)
    # A dollar sign in a setting or a task name must not start mathtext.
    with rc_context({"text.parse_math": False}), sweep.stage_summaries() as staging_directory:
        _plot_jobs(groups, is_ranked).savefig(staging_directory / "sweep.png", dpi=150)
    console.print(Text(f"\nThe sweep's table and plot are in {sweep.path}"), soft_wrap=True)


def _create_job_table(groups: list[JsonObject], is_ranked: bool) -> Table:
    rows = []
    for number, group in enumerate(groups, 1):
        for job in group["jobs"]:
            row = {"Group": str(number)} if len(groups) > 1 else {}
            if is_ranked:
                row["Rank"] = str(job["rank"] or "-")
            row |= {"Job": str(job["job"]), **job["settings"]}
            if is_ranked:
                row["Inner score"] = format_score(job["inner_score"])
            scores = _select_primary_metrics(group, job["test"])
            rows.append(row | {name: format_score(**score) for name, score in scores.items()})
    headings = list(dict.fromkeys(heading for row in rows for heading in row))
    return Table(headings, [[row.get(heading, "") for heading in headings] for row in rows])


def _format_headline_scores(group: JsonObject) -> str:
    headline = group["headline"]
    intervals = _select_primary_metrics(group, headline["intervals"]) if len(group["metrics"]) <= MAX_TASKS else {}
    phrases = []
    for name, score in _select_primary_metrics(group, headline["tasks"]).items():
        phrases.append(f"{name} {format_score(**score)}")
        interval = intervals.get(name)
        if interval and interval["low"] is not None:
            phrases[-1] += f" (95% interval {interval['low']:.2f} to {interval['high']:.2f})"
    return ", ".join(phrases)


def _select_primary_metrics(group: JsonObject, results: JsonObject) -> JsonObject:
    """Return the AUROC or r entry of ``results[task]`` by table heading or, for over 4 tasks, each metric's mean."""
    metrics = group["metrics"]
    if len(metrics) <= MAX_TASKS:
        return {f"{task} {METRIC_NAMES[metric]}": results[task][metric] for task, metric in metrics.items()}
    means = {}
    for metric in dict.fromkeys(metrics.values()):
        values = [results[task][metric]["mean"] for task in metrics if metrics[task] == metric]
        means[f"Mean {METRIC_NAMES[metric]}"] = {"mean": None if None in values else np.mean(values)}
    return means


def _plot_jobs(groups: list[JsonObject], is_ranked: bool) -> Figure:
    all_jobs = [(group, job) for group in groups for job in group["jobs"]]
    jobs = all_jobs[:MAX_PLOTTED_JOBS]
    positions = range(len(jobs))
    labels = [
        " ".join([f"{job['job']}:", *(f"{key}={_round_setting(value)}" for key, value in job["settings"].items())])[:90]
        for _, job in jobs
    ]
    figure = Figure((7 + 0.07 * max(map(len, labels)), 2 + 0.25 * len(jobs)), layout="constrained")
    panels = figure.subplots(1, 1 + is_ranked, sharey=True, squeeze=False)[0]
    if is_ranked:
        panels[0].plot(np.array([job["inner_score"] for _, job in jobs], float), positions, "ko")
        panels[0].set_xlabel("Inner score, which ranks the jobs")
    scores = [_select_primary_metrics(group, job["test"]) for group, job in jobs]
    headlines = [_select_primary_metrics(g, g["headline"]["tasks"]) if g["headline"] else {} for g, _ in jobs]
    for index, name in enumerate(dict.fromkeys(name for row in scores for name in row)):
        test_means = np.array([row.get(name, {}).get("mean") for row in scores], float)
        headline_means = np.array([row.get(name, {}).get("mean") for row in headlines], float)
        panels[-1].plot(test_means, positions, "o", color=f"C{index}", label=f" {name}")
        if np.isfinite(headline_means).any():
            panels[-1].plot(headline_means, positions, "|", ms=14, color=f"C{index}", label=" its headline")
    panels[-1].set_xlabel("Test score")
    panels[0].set_yticks(positions, labels, fontsize=8)
    panels[0].set_ylim(len(jobs) - 0.5, -0.5)
    for axes in panels:
        axes.grid(axis="y", alpha=0.3)
        axes.locator_params(axis="x", nbins=5)
    figure.legend(loc="outside lower center", ncols=4, frameon=False)
    figure.suptitle(EXPLORATORY + (f"\nThe first {len(jobs)} of {len(all_jobs)} jobs" if jobs != all_jobs else ""))
    return figure


def _round_setting(value: str) -> str:
    """Return ``value`` to 3 significant digits if it is a decimal number (a search proposes 17), or else unchanged."""
    try:
        return f"{float(value):.3g}" if "." in value else value
    except ValueError:
        return value
