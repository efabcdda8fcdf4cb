"""Significance marks and colour scales of the brain figures."""

import numpy as np
import pandas as pd
from matplotlib.collections import LineCollection

from neuromtl.report import brains
from neuromtl.report.sections import edges as edges_section
from neuromtl.report.sections import networks

EDGES = pd.DataFrame(
    {"region_1": list("aab"), "region_2": list("bcc"), "value": [3.0, -2, 1], "p_corrected": [0.05, 0.051, 1]}
)


def test_only_significant_edges_are_solid():
    centres = pd.DataFrame(10 * np.eye(3), list("abc"))
    axes = brains.draw_glass_brains({"task": EDGES}, centres).axes[0]
    lines = next(collection for collection in axes.collections if isinstance(collection, LineCollection))
    solid_widths = [
        width for width, (_, dashes) in zip(lines.get_linewidth(), lines.get_linestyle(), strict=True) if not dashes
    ]
    assert solid_widths == [max(lines.get_linewidth())]


def test_a_matrix_and_a_table_mark_significant_edges():
    axes = brains.draw_matrices({"task": EDGES}, pd.Index(list("abc")), "Pattern").axes[0]
    assert axes.lines[0].get_xydata().tolist() == [[2, 1]]
    assert [row[-1] for row in edges_section.create_edge_table(EDGES, {}, "", "task").rows] == ["yes", "no", "no"]


def test_a_caption_says_that_there_was_no_test():
    assert "not tested" in edges_section.describe_line_styles({"task": EDGES.drop(columns="p_corrected")})


def test_unassigned_regions_do_not_set_the_colour_scale():
    rows = pd.DataFrame(
        {
            "network_1": ["a", "a", "a", "unassigned"],
            "network_2": ["a", "b", "unassigned", "unassigned"],
            "mean_pattern": [1.0, -2, 50, 90],
        }
    )
    block = next(networks._build_pattern_blocks({"task": rows}))
    assert block.figure.axes[0].images[0].get_clim() == (-2, 2)
