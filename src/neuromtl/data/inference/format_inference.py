"""Inference of how a cohort's scans are stored: edge order, series or matrix, time axis, and r, z or weights.

Each is inferred once, from a sample of the scans, so that all subjects are read alike. An ambiguity is an error.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from neuromtl.data.inference.block_format import BlockFormat
from neuromtl.data.inference.edge_order import EdgeOrder, infer_edge_order
from neuromtl.data.inference.layout import are_mostly_series, infer_layout, is_asymmetric_square, is_vector
from neuromtl.data.inference.orientation import Orientation, infer_orientation
from neuromtl.data.inference.result import Inference
from neuromtl.data.inference.scale import Scale, infer_scale
from neuromtl.data.inference.triangle import Triangle
from neuromtl.data.readers.blocks import Block, Layout
from neuromtl.data.readers.formats import MIN_VOLUMES
from neuromtl.data.readers.scan_sources import MemorySource, ScanSource

SAMPLED_SCANS = 12
SAMPLED_ROWS = 100
SAMPLED_EDGES = 100_000

type Sample = dict[ScanSource, Block]


@dataclass(frozen=True)
class FormatSettings:
    """The ``data.*`` keys that describe how scans are stored. ``auto`` or None is generally inferred from the files."""

    layout: Layout = "auto"
    orientation: Orientation = "auto"
    fisher_z: bool | None = None
    weights: bool | None = None
    triangle: Triangle | None = None
    region_columns: str | None = None
    keep_columns: tuple[str, ...] = ()
    symmetrize: bool = False

    @property
    def scale(self) -> Scale | None:
        if self.weights:
            return "weights"
        if self.fisher_z is None:
            return None
        return "z" if self.fisher_z else "r"


DEFAULT_FORMAT_SETTINGS = FormatSettings()


def infer_scan_format(
    sources: Sequence[ScanSource],
    variable: str | None,
    stated: FormatSettings,
    trained: FormatSettings,
    region_count: int | None,
) -> tuple[BlockFormat, tuple[str, ...]]:
    """Return a reader configured for the scans ``sources``, and sentences that explain what was inferred.

    ``variable`` selects the array in a file that has several, and ``region_count`` is the atlas size, if known. The
    user's ``stated`` settings take precedence; those of a model's training files, ``trained``, resolve ambiguities.
    """
    sample = _read_sample(sources, variable, SAMPLED_SCANS)
    in_memory = all(isinstance(source, MemorySource) for source in sources)
    order = infer_edge_order(sample, stated.triangle or (None if in_memory else trained.triangle), guess=in_memory)
    region_columns = _infer_region_columns(sample, order.value, stated, trained, region_count)
    scan_format = BlockFormat(
        stated.layout,
        variable=variable,
        order=order.value,
        region_columns=region_columns.value,
        keep_columns=(*stated.keep_columns, *trained.keep_columns),
        symmetrize=stated.symmetrize or trained.symmetrize,
        has_series=are_mostly_series([block.values for block in sample.values()]),
    )
    are_edge_rows = all(is_vector(block.values) for block in sample.values())
    if are_edge_rows and stated.scale is None:
        # Without a diagonal, distinguishing r from z takes many values.
        edge_count = max(block.values.size for block in sample.values())
        sample |= _read_sample(sources, variable, min(SAMPLED_ROWS, SAMPLED_EDGES // edge_count))
    layout, series, matrices = _group_by_layout(sample, scan_format, trained.layout)

    orientation = Inference(stated.orientation)
    if stated.orientation == "auto" and not stated.region_columns:
        orientation = Inference(trained.orientation)
        if not region_columns.value:
            orientation = infer_orientation(series, region_count, trained.orientation)
    scale = infer_scale(matrices, stated.scale, trained.scale, stated.weights is not False, are_edge_rows)
    reasons = (order.reason, region_columns.reason, orientation.reason, scale.reason)
    transposed = orientation.value == "region_by_time"
    return replace(scan_format, layout=layout, transposed=transposed, scale=scale.value), tuple(filter(None, reasons))


def _read_sample(sources: Sequence[ScanSource], variable: str | None, count: int) -> Sample:
    indices = np.unique(np.linspace(0, len(sources) - 1, count).astype(int))
    return {sources[index]: sources[index].read_block(variable) for index in indices}


def _infer_region_columns(
    sample: Sample, order: EdgeOrder | None, stated: FormatSettings, trained: FormatSettings, region_count: int | None
) -> Inference[str | None]:
    """Return the columns to read, as ``1-90``: ``stated``'s, else ``trained``'s unless a scan has the atlas size."""
    columns = stated.region_columns
    if not columns and trained.region_columns:
        has_atlas_size = any(region_count in block.values.shape for block in sample.values())
        if not has_atlas_size:
            columns = None if order and order.region_count == region_count else trained.region_columns
    return Inference(columns, f"Only the regions at data.region_columns={columns} are read." if columns else "")


def _group_by_layout(sample: Sample, scan_format: BlockFormat, trained: Layout) -> tuple[Layout, Sample, Sample]:
    """Return the layout (series, matrices or auto), ``sample``'s series with an unknown time axis, and its matrices."""
    layout = scan_format.layout
    series = {}
    matrices = {}
    for source, raw_block in sample.items():
        block, is_matrix = scan_format.complete_block(source, raw_block)
        if layout == "auto" and not scan_format.has_series and is_asymmetric_square(block.values):
            layout = trained
        stated = "matrices" if is_matrix else block.layout or layout
        if infer_layout(source, block.values, stated, scan_format.has_series).value == "matrices":
            matrices[source] = scan_format.select_regions(source, block, is_matrix=True)
        elif not block.layout and min(block.values.shape) >= MIN_VOLUMES:
            series[source] = block
    return layout, series, matrices
