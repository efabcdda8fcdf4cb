"""The section on brain networks: the mean pattern of each pair of networks, and virtual lesions."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from neuromtl.data.regions.atlas import UNASSIGNED
from neuromtl.report import brains
from neuromtl.report.blocks import BatchMarker, Block, FigureBlock, Note, Table
from neuromtl.report.drawing import BLUE, ORANGE, create_panels, draw_intervals, shorten_label
from neuromtl.report.reading import Run
from neuromtl.report.sections.anatomy import describe_network_source
from neuromtl.report.tables import format_interval
from neuromtl.statistics.findings import METRIC_NAMES
from neuromtl.statistics.multiplicity import SIGNIFICANCE_LEVEL
from neuromtl.statistics.results import Interval, TaskAssessment

MAX_NETWORKS = 20
LESION_STYLES = {"without": ("without it", BLUE), "alone": ("with it alone", ORANGE)}


def build_networks_section(run: Run) -> Iterator[Block]:
    if tables := run.read_task_tables("networks.tsv", is_sorted_by_task=True):
        yield from _build_pattern_blocks({task.name: rows for task, rows in tables.items()})
        yield from map(Note, describe_network_source(run))
    has_lesions = False
    for number, task in enumerate(run.batch_tasks, run.batch_start + 1):
        assessment = run.metrics.assessment.get(task.name)
        if assessment and assessment.lesions:
            has_lesions = True
            yield from _build_lesion_blocks(task.name, assessment, f"lesions_{number}")
    if has_lesions:
        centring_note = " These features drop each scan's mean edge, so a network alone lacks its overall strength."
        yield Note(
            "Each lesion removes regions from every connectome, and trains again on the same folds. A change is the "
            "lesion's score minus the whole connectome's. Its interval is paired, and is not corrected for the number "
            "of networks. Removing a larger network can change the score more, and removing a redundant one does not."
            + (centring_note if run.config["features"]["name"] == "log_views" else "")
        )
    if tables:
        yield BatchMarker()


def _build_pattern_blocks(tables: dict[str, pd.DataFrame]) -> Iterator[Block]:
    first = next(iter(tables.values()))
    names = pd.Index(sorted({*first["network_1"], *first["network_2"]}))
    has_labels = len(names) <= MAX_NETWORKS
    is_tested = "p_corrected" in first
    significant_rows = []
    figure, grid = create_panels(len(tables), 3)
    for axes, (task, rows) in zip(grid, tables.items(), strict=True):
        matrix = brains.create_symmetric_matrix(names, rows["network_1"], rows["network_2"], rows["mean_pattern"])
        matrix[names == UNASSIGNED] = matrix[:, names == UNASSIGNED] = np.nan
        brains.draw_signed_matrix(axes, matrix, "Mean pattern")
        if is_tested:
            rows = rows[brains.get_significant_mask(rows)].sort_values("p_corrected")
            marks = brains.create_symmetric_matrix(names, rows["network_1"], rows["network_2"], rows["edges"])
            axes.plot(*np.argwhere(marks).T + 1, "o", color="black", markeredgecolor="white", markersize=5)
            for row in rows.to_dict("records"):
                pair = f"{row['network_1']} and {row['network_2']}"
                significant_rows.append([task, pair, f"{row['mean_pattern']:.2g}", f"{row['p_corrected']:.2g}"])
        if has_labels:
            positions = range(1, len(names) + 1)
            labels = [shorten_label(name, 18) for name in names]
            size = 8 if len(names) <= 10 else 5.5
            axes.set_xticks(positions, labels, rotation=90, size=size)
            axes.set_yticks(positions, labels, size=size)
        axes.set_title(shorten_label(task))
    order = "" if has_labels else " Networks are numbered in alphabetical order."
    if UNASSIGNED in names:
        order += " Unassigned regions are not a network, so they are grey; networks.tsv has their values."
    test = "It is not tested, which requires permutations."
    if is_tested:
        test = (
            f"{'A dot marks' if significant_rows else 'No pair has'} p ≤ {SIGNIFICANCE_LEVEL} for the association of "
            f"its mean edge with the {'target' if 'target_r' in first else 'model output'}, corrected for "
            "all of a task's pairs."
        )
    yield FigureBlock("networks", figure, f"The mean pattern of the edges within and between networks. {test}{order}")
    if significant_rows:
        yield Table(["Task", "Networks", "Mean pattern", "Corrected p"], significant_rows, "The marked pairs")


def _build_lesion_blocks(task: str, assessment: TaskAssessment, name: str) -> Iterator[Block]:
    metric = METRIC_NAMES[assessment.metric]
    region_counts = {item.network: item.regions for item in assessment.lesions}
    scores = {(item.lesion, item.network): item.score for item in assessment.lesions}
    changes = {(item.lesion, item.network): item.change for item in assessment.lesions}
    undefined = Interval(None, None, None)
    figure, grid = create_panels(2, 0.9 + 0.2 * len(region_counts))
    for axes, (kind, (title, colour)) in zip(grid, LESION_STYLES.items(), strict=True):
        intervals = [(network, changes.get((kind, network), undefined), colour) for network in region_counts]
        draw_intervals(axes, intervals, 0, task, f"Change in {metric} {title}")
    yield FigureBlock(name, figure, "Virtual lesions: the change from the whole connectome, with its 95% interval.")
    rows = []
    for network, region_count in region_counts.items():
        rows.append([network, f"{region_count:,}"])
        for kind in LESION_STYLES:
            rows[-1].append(format_interval(scores.get((kind, network)), show_limits=False))
            rows[-1].append(format_interval(changes.get((kind, network)), "+"))
    headings = ["Network", "Regions", f"{metric} without", "Change (95%)", f"{metric} alone", "Change (95%)"]
    yield Table(headings, rows, f"{task}: each lesion's score")
