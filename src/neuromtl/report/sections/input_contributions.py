"""The report section on each input's contribution, and on the strongest edges of the inputs after the first."""

from collections.abc import Iterator

from neuromtl.report.blocks import BatchMarker, Block, Note, Table
from neuromtl.report.reading import Run
from neuromtl.report.sections.edges import EDGE_LABEL_COLUMNS, MAX_LISTED_EDGES, create_edge_table
from neuromtl.report.sections.scores import MAX_OPEN_ROWS
from neuromtl.report.tables import format_interval
from neuromtl.statistics.findings import METRIC_NAMES


def build_inputs_section(run: Run) -> Iterator[Block]:
    rows = [
        [
            task,
            _describe_input(run, item.input),
            f"{METRIC_NAMES[assessment.metric]} {format_interval(item.score)}",
            format_interval(item.gain, "+"),
            "-" if item.variance_fraction is None else f"{item.variance_fraction:.0%}",
        ]
        for task, assessment in run.metrics.assessment.items()
        for item in assessment.inputs
    ]
    if rows:
        title = f"Each input's contribution: {len(rows)} rows" if len(rows) > MAX_OPEN_ROWS else ""
        yield Table(["Task", "Input", "Its part alone (95%)", "Gain (95%)", "Variance"], rows, title)
        yield Note(
            "An input's part is what it adds to the held-out scores of the first repeat, with the other inputs at "
            "their training means. The gain is the score of all parts minus that of the others, and the variance is "
            "its fraction of their sum's. The model is not retrained, so a study without an input may lose less."
        )
    tables = run.read_task_tables("input_edges.tsv", ["input", *EDGE_LABEL_COLUMNS, "pattern"], is_sorted_by_task=True)
    if not tables:
        return
    yield Note(
        "These are the strongest patterns of each input after the first, whose own are under Edges. They are not "
        "tested, and may be noise if that input's part does not beat chance. input_edges.tsv has all of them."
    )
    for task, table in tables.items():
        for number, edges in table.groupby("input"):
            edges = edges.sort_values("pattern", key=abs, ascending=False).head(MAX_LISTED_EDGES)
            edges = edges.replace("", None).dropna(axis="columns", how="all")
            if "pattern" in edges and edges["pattern"].any():
                noun = "features" if "feature" in edges else "edges"
                title = f"{task.name}, input {_describe_input(run, int(str(number)))}: the top {len(edges)} {noun}"
                yield create_edge_table(edges, {"pattern": "Pattern"}, ".3g", title)
    yield BatchMarker()


def _describe_input(run: Run, number: int) -> str:
    assert run.metrics.methods is not None
    summary = run.metrics.methods.inputs[number - 1]
    size = f"{summary.size:,} {'features' if summary.measure == 'plain' else 'regions'}"
    return f"{number} ({summary.atlas}, {size})" if summary.atlas else f"{number} ({size})"
