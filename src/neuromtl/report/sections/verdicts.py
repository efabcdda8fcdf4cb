"""The section of verdicts, and the section on predictions that have no targets to be scored against."""

from collections.abc import Iterator

from neuromtl.report.blocks import Block, Note, Paragraph, Table, Verdict
from neuromtl.report.reading import Run
from neuromtl.report.sentences import MAX_VERDICTS, describe_corrections, describe_score, describe_verdict_counts
from neuromtl.report.tables import METRIC_LABELS, create_sortable_table
from neuromtl.statistics.findings import format_verdict
from neuromtl.statistics.run_metrics import RunMetrics
from neuromtl.tasks import Task

MIN_OVERVIEW_TASKS = 3


def build_result_section(run: Run) -> Iterator[Block]:
    if run.config.get("data", {}).get("name") in ("simulated", "synthetic"):
        yield Paragraph("These data are simulated, so the scores say nothing about real people.")
    if not run.tasks:
        yield Paragraph("Predictions were made, but none was scored: no new subject has a known target.")
    verdicts = [_create_verdict(run.metrics, task) for task in run.tasks]
    if len(run.metrics.assessment) > MAX_VERDICTS:
        yield Paragraph(describe_verdict_counts(run.metrics))
    if len(run.metrics.assessment) >= MIN_OVERVIEW_TASKS:
        yield create_sortable_table(run.metrics)
    if notes := list(describe_corrections(run.metrics)):
        yield Note(" ".join(notes))
    yield from verdicts[:MAX_VERDICTS]
    if remaining := verdicts[MAX_VERDICTS:]:
        rows = [[item.task, " ".join([item.text, *(line.text for line in item.findings)])] for item in remaining]
        yield Table(["Task", "Result"], rows, f"The other {len(remaining)} tasks")
    for warning in run.directory.list_warnings():
        yield Paragraph(warning, is_warning=True)


def _create_verdict(metrics: RunMetrics, task: Task) -> Verdict:
    if task.name in metrics.assessment:
        return Verdict(task.name, format_verdict(metrics, task.name), list(describe_score(metrics, task.name)))
    score = metrics.tasks[task.name][task.kind.primary_metric].mean
    value = "is undefined" if score is None else f"{score:.2f}"
    subject_count = metrics.targets[task.name].subjects
    return Verdict(task.name, f"{METRIC_LABELS[task.kind.primary_metric]} {value} in {subject_count:,} subjects.")


def build_unscored_section(run: Run) -> Iterator[Block]:
    rows = [
        [str(task), f"{len(values):,}", *(f"{value:.3g}" for value in values.quantile([0, 0.5, 1]))]
        for task, values in run.read_table("predictions.tsv", ["task", "prediction"]).groupby("task")["prediction"]
    ]
    yield Table(["Task", "Subjects", "Minimum", "Median", "Maximum"], rows)
