"""Figures of per-edge values: glass brains, region-by-region matrices, and stem plots of tabular features."""

from functools import cache
from importlib.util import find_spec, module_from_spec, spec_from_file_location
from pathlib import PurePath
from typing import Any

import numpy as np
import pandas as pd
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.collections import LineCollection, PathCollection
from matplotlib.colors import LinearSegmentedColormap, Normalize
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.path import Path
from matplotlib.transforms import Affine2D, Transform

from neuromtl.report.drawing import BLUE, DPI, FIGURE_INCHES, GREY, ORANGE, RED, SKY, create_panels, shorten_label
from neuromtl.statistics.multiplicity import SIGNIFICANCE_LEVEL

#: For each of nilearn's directions, the indices of the horizontal and the vertical coordinate.
VIEW_PLANES = {"x": [1, 2], "y": [0, 2], "z": [0, 1]}
GAP_MM = 14
TITLE_INCHES = 0.3
#: The fraction of the figure's width that the brains occupy. The colour bar has the remainder.
BRAIN_FRACTION = 0.9
#: Grey at zero, where white would hide an edge.
EDGE_COLORMAP = LinearSegmentedColormap.from_list("signed", ["#003f66", SKY, "#e3e5e8", ORANGE, "#9c2a00"])

#: By title, a table with the columns ``value`` and either ``region_1`` and ``region_2``, or ``feature``.
#: Figures mark the rows that are significant by the optional column ``p_corrected``.
EdgeMaps = dict[str, pd.DataFrame]


def get_significant_mask(rows: pd.DataFrame) -> np.ndarray:
    """Return the ``[row]`` mask of ``p_corrected`` at or below the significance level; False if untested."""
    if "p_corrected" not in rows:
        return np.zeros(len(rows), bool)
    # The tolerance allows for p-values that were stored as float32.
    return rows["p_corrected"].to_numpy(float) <= SIGNIFICANCE_LEVEL + 1e-8


@cache
def _load_schematics_function() -> Any:
    """Load nilearn's ``plot_brain_schematics`` from its file, since importing its package can take over a second."""
    package = find_spec("nilearn")
    assert package and package.origin
    spec = spec_from_file_location("glass_brain", PurePath(package.origin).parent / "plotting/glass_brain.py")
    assert spec and spec.loader
    module = module_from_spec(spec)
    spec.loader.exec_module(module)
    return module.plot_brain_schematics


@cache
def _load_outline(direction: str) -> tuple[list[Path], Any]:
    """Return nilearn's brain outline along the axis ``direction``: its paths, and its x and y limits, in MNI mm."""

    class PathRecorder(Axes):
        """Collects the patches' paths without the costly update of the data limits."""

        def add_patch(self, p: Patch) -> Patch:
            paths.append(p.get_path().transformed(p.get_transform() - self.transData))
            return p

    paths: list[Path] = []
    bounds = _load_schematics_function()(PathRecorder(Figure(), (0, 0, 1, 1)), direction)
    return paths, bounds


def draw_glass_brains(maps: EdgeMaps, centres: pd.DataFrame, label: str = "Pattern") -> Figure:
    """Return a figure of three brain projections per titled edge table in ``maps``. ``centres``: MNI xyz by region."""
    bounds = np.array([_load_outline(direction)[1] for direction in VIEW_PLANES])
    spans_mm = bounds[:, 1] - bounds[:, 0] + GAP_MM
    shifts = np.column_stack([spans_mm.cumsum() - spans_mm / 2 - bounds[:, :2].mean(1), -bounds[:, 2:].mean(1)])
    height_mm = (bounds[:, 3] - bounds[:, 2]).max() + GAP_MM / 2
    brain_inches = BRAIN_FRACTION * FIGURE_INCHES * height_mm / spans_mm.sum()
    height = len(maps) * (brain_inches + TITLE_INCHES)
    row_height = brain_inches / height
    figure = Figure((FIGURE_INCHES, height), DPI)
    for row, (title, edges) in enumerate(maps.items(), 1):
        bottom = 1 - row / len(maps)
        axes = figure.add_axes((0, bottom, BRAIN_FRACTION, row_height))
        limit = edges["value"].abs().max() or 1
        scale = ScalarMappable(Normalize(-limit, limit), EDGE_COLORMAP)
        colour_bar = figure.add_axes((BRAIN_FRACTION + 0.005, bottom + 0.2 * row_height, 0.012, 0.6 * row_height))
        figure.colorbar(scale, colour_bar, ticks=[-limit, 0, limit], format="%.2g")
        colour_bar.set_title(label, size=8, y=1.03)
        axes.set(xlim=(0, spans_mm.sum()), ylim=(-height_mm / 2, height_mm / 2))
        axes.set_axis_off()
        axes.set_title(title, x=0.01)
        endpoints = np.stack([centres.loc[edges[end]].to_numpy(float) for end in ("region_1", "region_2")], 1)
        for (direction, plane), shift, (left, right, _, top) in zip(VIEW_PLANES.items(), shifts, bounds, strict=True):
            transform = Affine2D().translate(*shift) + axes.transData
            _draw_view(axes, direction, endpoints[..., plane], edges, scale, transform)
            if direction != "x":
                for x, side in ((left + 6, "L"), (right - 12, "R")):
                    axes.text(x, top - 10, side, color=GREY, transform=transform)
    return figure


def _draw_view(
    axes: Axes, direction: str, endpoints: np.ndarray, edges: pd.DataFrame, scale: ScalarMappable, transform: Transform
) -> None:
    """Draw the brain outline along ``direction``, and edges with ``[edge, 2, 2]`` ``endpoints`` in millimetres."""
    outline = PathCollection(_load_outline(direction)[0], facecolors="none", edgecolors="#cbd0d6", linewidths=0.5)
    values = edges["value"].to_numpy(float)
    line_widths = 0.4 + 1.6 * np.abs(values) / (np.abs(values).max() or 1)
    # The edges are sorted by decreasing strength, so reversing them draws the strongest on top.
    lines = LineCollection(list(endpoints[::-1]), colors=scale.to_rgba(values[::-1]), linewidths=line_widths[::-1])
    if "p_corrected" in edges:
        significant_mask = get_significant_mask(edges)[::-1]
        lines.set_linestyle(["solid" if is_significant else (0, (2, 1.5)) for is_significant in significant_mask])
    for collection in (outline, lines):
        collection.set_transform(transform)
        axes.add_collection(collection, autolim=False)
    axes.plot(*endpoints.reshape(-1, 2).T, "o", color="#333333", markersize=2, transform=transform)


def draw_signed_matrix(axes: Axes, matrix: np.ndarray, label: str) -> None:
    """Draw ``matrix`` with a colour scale that is symmetric about 0, and NaN in grey. Rows are numbered from 1."""
    limit = np.abs(np.nan_to_num(matrix)).max() or 1
    extent = (0.5, len(matrix) + 0.5, len(matrix) + 0.5, 0.5)
    colormap = colormaps["RdBu_r"].with_extremes(bad="#b8bcc2")
    image = axes.imshow(matrix, cmap=colormap, vmin=-limit, vmax=limit, extent=extent, interpolation="none")
    axes.figure.colorbar(image, label=label, shrink=0.7, ticks=[-limit, 0, limit], format="%.2g")


def create_symmetric_matrix(names: pd.Index, first: pd.Series, second: pd.Series, values: pd.Series) -> np.ndarray:
    matrix = np.zeros((len(names), len(names)), np.float32)
    rows = names.get_indexer(first)
    columns = names.get_indexer(second)
    matrix[rows, columns] = matrix[columns, rows] = values
    return matrix


def draw_matrices(maps: EdgeMaps, regions: pd.Index, label: str) -> Figure:
    figure, grid = create_panels(len(maps), 2.9)
    for axes, (title, edges) in zip(grid, maps.items(), strict=True):
        matrix = create_symmetric_matrix(regions, edges["region_1"], edges["region_2"], edges["value"])
        draw_signed_matrix(axes, matrix, label)
        significant = edges[get_significant_mask(edges)]
        indices = np.array([regions.get_indexer(significant[end]) for end in ("region_1", "region_2")])
        # Only the upper triangle is marked, so the lower one shows the colours that the dots cover.
        axes.plot(indices.max(0) + 1, indices.min(0) + 1, "o", color="black", markersize=1.5, markeredgewidth=0)
        axes.locator_params(integer=True)
        axes.set(title=shorten_label(title, 40), xlabel="Region", ylabel="Region")
    return figure


def draw_stems(maps: EdgeMaps, label: str) -> Figure:
    figure, grid = create_panels(len(maps), 1.9)
    for axes, (title, edges) in zip(grid, maps.items(), strict=True):
        axes.vlines(edges["feature"], 0, edges["value"], [RED if value > 0 else BLUE for value in edges["value"]])
        significant = edges[get_significant_mask(edges)]
        axes.plot(significant["feature"], significant["value"], "o", color="black", markersize=3)
        axes.axhline(0, color=GREY, linewidth=0.6)
        axes.set(title=shorten_label(title, 40), xlabel="Feature", ylabel=label)
    return figure
