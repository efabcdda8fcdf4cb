"""The summary that a command prints in the terminal: the verdicts, one table of scores and the output path."""

from rich import box
from rich.cells import cell_len, set_cell_size
from rich.console import Console
from rich.padding import Padding
from rich.table import Column
from rich.table import Table as TerminalTable
from rich.text import Text

from neuromtl.data.participants.task_keys import format_values
from neuromtl.report.blocks import Table
from neuromtl.report.sentences import (
    HEADLINE_FINDING_KINDS,
    MAX_VERDICTS,
    describe_corrections,
    describe_verdict_counts,
)
from neuromtl.report.tables import create_overview_table
from neuromtl.statistics.findings import add_verdicts, format_verdict
from neuromtl.statistics.results import Finding
from neuromtl.statistics.run_metrics import RunMetrics
from neuromtl.statistics.serialization import from_json
from neuromtl.study.run_folder import RunFolder

MAX_TABLE_ROWS = 15
#: Task names are shortened to this length before a column with an interval is omitted.
MIN_NAME_LENGTH = 16
#: The sets of columns that are omitted, in this order, until the table fits the terminal.
OPTIONAL_COLUMNS = (
    ("Accuracy", "Majority", "MAE", "MAE of mean"),
    ("Covariates",),
    ("Imaging adds (95%)",),
    ("Subjects",),
)
COLUMN_GAP = 2


def print_summary(directory: RunFolder, console: Console) -> None:
    """Print whether each scored task in the run ``directory`` beats chance, a score table, warnings and the path."""
    metrics = add_verdicts(from_json(RunMetrics, directory.metrics()))
    has_many_tasks = len(metrics.assessment) > MAX_VERDICTS
    if has_many_tasks:
        _print_verdict_counts(metrics, console)
    elif metrics.assessment:
        _print_verdicts(metrics, console)
    if metrics.targets:
        _print_scores(metrics, create_overview_table(metrics, has_verdicts=has_many_tasks), console)
    for sentence in describe_corrections(metrics):
        console.print(Text(sentence, style="dim"))
    if metrics.mean_over_sites:
        console.print(Text("Scores are means over the held-out sites.", style="dim"))
    print_footer(directory, console, metrics.storage if metrics.storage in metrics.notes else None)


def _print_verdict_counts(metrics: RunMetrics, console: Console) -> None:
    console.print("", Text(describe_verdict_counts(metrics), style="bold"), sep="\n")
    tasks = [task for task, assessment in metrics.assessment.items() if any(map(_is_caveat, assessment.findings))]
    if tasks:
        console.print(Text(f"The report and metrics.json have caveats on {format_values(tasks)}.", style="yellow"))


def _is_caveat(finding: Finding) -> bool:
    return finding.warning and finding.kind not in HEADLINE_FINDING_KINDS


def _print_scores(metrics: RunMetrics, table: Table, console: Console) -> None:
    """Print ``table`` on one line per row. Of many tasks, only those with the smallest p-values are printed."""
    p_values = {task: item.p for task, item in metrics.assessment.items() if item.p is not None}
    rows = table.rows
    if len(rows) > MAX_TABLE_ROWS:
        rows = sorted(rows, key=lambda row: p_values.get(row[0], 1.0))[:MAX_TABLE_ROWS]
    console.print("", create_terminal_table(_fit_table(Table(table.headings, rows), console.width)))
    if len(rows) < len(table.rows):
        text = f"These are the {len(rows)} most significant of {len(metrics.targets)} tasks. metrics.json has all."
        console.print(Text(text, style="dim"))


def _fit_table(table: Table, width: int) -> Table:
    """Return ``table`` within ``width`` characters, by omitting ``OPTIONAL_COLUMNS`` and shortening task names."""
    columns = {heading: cells for heading, *cells in zip(table.headings, *table.rows, strict=True)}
    names = columns.pop("Task")

    def compute_name_width() -> int:
        return width - sum(COLUMN_GAP + max(map(len, [heading, *cells])) for heading, cells in columns.items())

    for headings in OPTIONAL_COLUMNS:
        if compute_name_width() < min(max(map(cell_len, ["Task", *names])), MIN_NAME_LENGTH):
            columns = {heading: cells for heading, cells in columns.items() if heading not in headings}
    names = [_shorten_name(name, max(compute_name_width(), MIN_NAME_LENGTH)) for name in names]
    return Table(["Task", *columns], list(zip(names, *columns.values(), strict=True)))


def _shorten_name(name: str, width: int) -> str:
    """Return ``name`` in ``width`` terminal cells. The middle is elided, as suffixes differ."""
    if cell_len(name) <= width:
        return name
    suffix = "…" + name[-6:]
    return set_cell_size(name, width - cell_len(suffix)) + suffix


def _print_verdicts(metrics: RunMetrics, console: Console) -> None:
    console.print()
    for task, assessment in metrics.assessment.items():
        style = "" if assessment.verdict == "beats" else "yellow"
        console.print(Text.assemble((f"{task}: ", "bold"), (format_verdict(metrics, task), style)))
        for finding in assessment.findings:
            if finding.kind in ("borrowing", "multi_task") or _is_caveat(finding):
                text = Text(finding.text, style="yellow" if finding.warning else "")
                console.print(Padding(text, (0, 0, 0, 2), expand=False))


def print_footer(directory: RunFolder, console: Console, note: str | None = None) -> None:
    """Print the warnings stored in ``directory``, any ``note``, and the directory's path."""
    console.print()
    for warning in directory.list_warnings():
        console.print(Text(f"Warning: {warning}", style="yellow"), soft_wrap=True)
    if note:
        console.print(Text(note), soft_wrap=True)
    console.print(Text(f"Results are in {directory.path}"), soft_wrap=True)


def create_terminal_table(table: Table) -> TerminalTable:
    """Convert ``table`` to a Rich table whose cells wrap instead of being truncated, and are not parsed as markup."""
    columns = (Column(Text(heading), overflow="fold") for heading in table.headings)
    result = TerminalTable(*columns, box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True, show_edge=False)
    for row in table.rows:
        result.add_row(*map(Text, row))
    return result
