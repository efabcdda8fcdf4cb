"""The report section on the edges with the largest weights or Haufe patterns, and their split-half stability."""

from collections.abc import Iterator

import pandas as pd

from neuromtl.report import brains
from neuromtl.report.blocks import BatchMarker, Block, FigureBlock, Note, Paragraph, Table
from neuromtl.report.drawing import shorten_label
from neuromtl.report.reading import Run
from neuromtl.report.sections.anatomy import describe_name_source
from neuromtl.report.sentences import describe_edge_map, find_common_edge_warnings
from neuromtl.statistics.multiplicity import SIGNIFICANCE_LEVEL
from neuromtl.study.outputs.edges import TOP_EDGE_COUNT

MAX_LISTED_EDGES = 15
EDGE_LABEL_COLUMNS = ["region_1", "region_2", "feature"]
TEST_COLUMNS = ["target_r", "p_corrected"]
TEST_HEADINGS = {"value": "Pattern", "target_r": "r with the target"}


def build_edges_section(run: Run) -> Iterator[Block]:
    summaries = run.metrics.edges
    if not summaries:
        return
    common_warnings = find_common_edge_warnings(run.metrics)
    for task in run.batch_tasks:
        is_warning = run.metrics.assessment[task.name].verdict != "beats"
        for column in run.expand_classes(task):
            if column.name in summaries and (text := describe_edge_map(summaries[column.name], common_warnings)):
                yield Paragraph(f"{column.name}: {text}", is_warning)
    yield from map(Paragraph, common_warnings)
    if any(summary.stability is not None for summary in summaries.values()):
        yield Note(
            "Stability is the correlation between the patterns of two models trained on separate halves of the "
            "subjects. Models of noise can agree too, so it is better than chance only if each half's pattern also "
            "matches the other half's true labels more closely than permuted ones."
        )
    is_sparse = (run.directory.path / "top_edges.tsv").is_file()
    patterns = _read_patterns(run)
    maps = _read_selected_edges(run, patterns) if is_sparse else patterns
    maps = {title: edges[edges["value"].abs() > 0] for title, edges in maps.items()}
    if empty := [title for title, edges in maps.items() if edges.empty]:
        yield Note(f"No edge to draw for: {'; '.join(empty)}.")
    if maps := {title: edges for title, edges in maps.items() if len(edges)}:
        label = "Weight" if is_sparse else "Pattern"
        yield _draw_edge_maps(maps, run.read_table("regions.tsv"), label)
        yield Note(_describe_edge_tests(patterns))
        yield from map(Note, describe_name_source(run))
        for title, edges in maps.items():
            caption = f"{title}: the top {min(len(edges), MAX_LISTED_EDGES)} edges"
            yield create_edge_table(edges, {"value": label, "frequency": "Frequency"}, ".3g", caption)
        for title, edges in patterns.items():
            if count := brains.get_significant_mask(edges).sum():
                caption = f"{title}: {min(count, MAX_LISTED_EDGES)} of the {count:,} significant edges"
                yield create_edge_table(_sort_significant_edges(edges), TEST_HEADINGS, ".3g", caption)
    yield BatchMarker()


def _describe_edge_tests(patterns: brains.EdgeMaps) -> str:
    """Return what was tested and each task's number of significant edges, or that there was no test."""
    first = next(iter(patterns.values()))
    if "p_corrected" not in first:
        return "Single edges are not tested, which requires permutations, so none is shown to be significant."
    counts = "; ".join(
        f"{title}: {brains.get_significant_mask(edges).sum():,} of {len(edges):,}" for title, edges in patterns.items()
    )
    return (
        f"An edge is significant if its association with the {'target' if 'target_r' in first else 'model output'} "
        f"has p ≤ {SIGNIFICANCE_LEVEL}, corrected for all of a task's edges. Significant edges, drawn or not: {counts}."
    )


def describe_line_styles(maps: brains.EdgeMaps) -> str:
    """Return a glass brain caption's sentence on significance, with a leading space."""
    if not any("p_corrected" in edges for edges in maps.values()):
        return " The edges are not tested."
    untested = "".join(f" {title}: not tested." for title, edges in maps.items() if "p_corrected" not in edges)
    return f" Solid edges are significant (corrected p ≤ {SIGNIFICANCE_LEVEL}), and dashed ones are not.{untested}"


def _sort_significant_edges(edges: pd.DataFrame) -> pd.DataFrame:
    # Many edges share the smallest p-value that the permutations allow.
    columns = [name for name in ("p_corrected", "target_r") if name in edges]
    significant = edges[brains.get_significant_mask(edges)]
    return significant.sort_values(columns, key=abs, ascending=[name == "p_corrected" for name in columns])


def _read_selected_edges(run: Run, patterns: brains.EdgeMaps) -> brains.EdgeMaps:
    """Return ``top_edges.tsv`` by figure title: each current task's edges and, in the first batch, the shared ones."""
    top = run.read_table("top_edges.tsv").rename(columns={"weight": "value"})
    columns = [column for task in run.tasks for column in run.expand_classes(task)]
    if len(columns) == 1:
        return {columns[0].name: _attach_p_values(top, patterns[columns[0].name])}
    maps = {} if run.batch_start else {"Common to all tasks": top[top["pattern"] == "common"]}
    for task in (column for parent in run.batch_tasks for column in run.expand_classes(parent)):
        others = [shorten_label(other.name) for other in columns if other != task]
        title = f"{task.name} over {others[0] if len(others) == 1 else 'the other tasks'}"
        maps[title] = _attach_p_values(top[top["task"] == task.name], patterns[task.name])
    return maps


def _attach_p_values(edges: pd.DataFrame, task_edges: pd.DataFrame) -> pd.DataFrame:
    if "p_corrected" not in task_edges or edges.empty:
        return edges
    keys = [name for name in EDGE_LABEL_COLUMNS if name in edges]
    return edges.merge(task_edges[[*keys, "p_corrected"]], on=keys, how="left")


def _read_patterns(run: Run) -> brains.EdgeMaps:
    tables = run.read_task_tables("edges.tsv", [*EDGE_LABEL_COLUMNS, "pattern", *TEST_COLUMNS], is_sorted_by_task=True)
    return {
        task.name: rows.rename(columns={"pattern": "value"}).sort_values("value", key=abs, ascending=False)
        for task, rows in tables.items()
    }


def _draw_edge_maps(maps: brains.EdgeMaps, regions: pd.DataFrame, label: str) -> FigureBlock:
    explanation = (
        "A pattern is an edge's change for one SD of the model's output: a positive one is higher in those "
        "predicted to be cases, or to have a high target."
    )
    selection = f"The strongest patterns, up to {TOP_EDGE_COUNT}."
    if label == "Weight":
        explanation = (
            "Common edges are those that every task selects most often, with their mean weight. One task over "
            "another has those that it selects more often, with its weight minus that mean. A weight can serve "
            "only to cancel noise, and a difference between tasks is not tested."
        )
        selection = f"Of the {TOP_EDGE_COUNT} edges selected in the most folds, those with a weight in the final model."
    strongest = {title: edges.head(TOP_EDGE_COUNT) for title, edges in maps.items()}
    dots = " Dots mark significance." if any("p_corrected" in edges for edges in maps.values()) else ""
    if regions.empty:
        return FigureBlock("features", brains.draw_stems(strongest, label), f"{selection}{dots} {explanation}")
    regions = regions.set_index("region")
    if "x" not in regions or regions["x"].isna().any():
        caption = f"The regions have no coordinates, so they are in the order of regions.tsv.{dots} {explanation}"
        return FigureBlock("edge_matrix", brains.draw_matrices(maps, regions.index, label), caption)
    caption = f"{selection} Colour and width show the value.{describe_line_styles(strongest)} {explanation}"
    return FigureBlock("connectome", brains.draw_glass_brains(strongest, regions[["x", "y", "z"]], label), caption)


def create_edge_table(edges: pd.DataFrame, headings: dict[str, str], format_spec: str, title: str) -> Table:
    """Return a collapsed table of the first 15 ``edges``: their regions, the ``headings`` columns, and any test."""
    label_columns = [name for name in EDGE_LABEL_COLUMNS if name in edges]
    value_columns = [name for name in headings if name in edges]
    rows = [
        [*(str(row[name]) for name in label_columns), *(format(row[name], format_spec) for name in value_columns)]
        for row in edges.head(MAX_LISTED_EDGES).to_dict("records")
    ]
    labels = [name.replace("_", " ").capitalize() for name in label_columns]
    labels += [headings[name] for name in value_columns]
    if "p_corrected" in edges:
        labels += ["Corrected p", "Significant"]
        for row, p_value, is_significant in zip(
            rows, edges["p_corrected"], brains.get_significant_mask(edges), strict=False
        ):
            row += [f"{p_value:.2g}", "yes" if is_significant else "no"]
    return Table(labels, rows, title)
