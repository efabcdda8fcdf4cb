"""CPM's positive and negative networks."""

from collections.abc import Iterator

from neuromtl.report import brains
from neuromtl.report.blocks import Block, FigureBlock, Note, Table
from neuromtl.report.reading import Run
from neuromtl.report.sections.edges import EDGE_LABEL_COLUMNS, MAX_LISTED_EDGES, create_edge_table, describe_line_styles
from neuromtl.study.outputs.edges import TOP_EDGE_COUNT

SIGNS = {"positive": 1, "negative": -1}
COLUMNS = [*EDGE_LABEL_COLUMNS, "pattern", "p_corrected", *SIGNS, *(f"frequency_{name}" for name in SIGNS)]


def build_cpm_section(run: Run) -> Iterator[Block]:
    if run.config.get("model", {}).get("name") != "cpm":
        return
    sizes = []
    maps = {}
    for task, edges in run.read_task_tables("edges.tsv", COLUMNS, is_sorted_by_task=True).items():
        if "positive" not in edges:
            continue
        for name, sign in SIGNS.items():
            frequency = edges[f"frequency_{name}"]
            counts = (edges[name].sum(), frequency.sum(), (frequency >= 0.5).sum(), (frequency == 1).sum())
            sizes.append([task.name, name, *(f"{count:,.0f}" for count in counts)])
            selected = edges.assign(frequency=frequency, value=sign * frequency, size=edges["pattern"].abs())
            selected = selected[frequency > 0].sort_values(["frequency", "size"], ascending=False)
            if len(selected):
                maps[f"{task.name}: {name} network"] = selected
    if not sizes:
        return
    headings = ["Task", "Network", "Final model", "Mean fold", "In half the folds", "In every fold"]
    yield Table(headings, sizes, "The number of edges in each network")
    yield Note(
        "The positive network has the edges that correlate positively with the target, and the negative network "
        "those that correlate negatively. Folds share most of their training subjects, so an edge in every fold may "
        "still not replicate. model.networks=positive or negative scores one network alone."
    )
    regions = run.read_table("regions.tsv")
    if maps and "x" in regions and regions["x"].notna().all():
        top_maps = {title: edges.head(TOP_EDGE_COUNT) for title, edges in maps.items()}
        figure = brains.draw_glass_brains(top_maps, regions.set_index("region")[["x", "y", "z"]])
        caption = f"Up to {TOP_EDGE_COUNT} of each network's most often selected edges; ties go by pattern size."
        yield FigureBlock("cpm_networks", figure, caption + describe_line_styles(top_maps))
    elif maps and len(regions):
        figure = brains.draw_matrices(maps, regions.set_index("region").index, "Signed proportion of folds")
        dots = " Dots mark significance." if "p_corrected" in edges else ""
        yield FigureBlock(
            "cpm_networks", figure, f"How often each edge was selected, in the order of regions.tsv.{dots}"
        )
    for title, edges in maps.items():
        caption = f"{title}, the {min(len(edges), MAX_LISTED_EDGES)} edges selected most often"
        yield create_edge_table(edges, {"frequency": "Folds"}, ".0%", caption)
