"""The reader that converts a file's raw 2-D array (a ``Block``) to a ``Scan``, with its cohort's inferred settings."""

from dataclasses import dataclass, replace

import numpy as np

from neuromtl.data.inference.edge_order import EdgeOrder, unpack_edges
from neuromtl.data.inference.layout import infer_layout, is_square, is_symmetric, is_vector
from neuromtl.data.inference.non_regions import exclude_non_regions
from neuromtl.data.inference.region_columns import select_region_columns
from neuromtl.data.inference.scale import Scale, check_fisher_z
from neuromtl.data.inference.triangle import infer_triangle, mirror_triangle
from neuromtl.data.readers.blocks import REPEAT_SUFFIX, Block, Layout
from neuromtl.data.readers.formats import Scan, create_matrix_scan, create_series_scan, create_truncation_error
from neuromtl.data.readers.scan_sources import ScanSource
from neuromtl.errors import InputError


@dataclass(frozen=True)
class BlockFormat:
    """Reader of a time series or matrix from any numeric file. Fields named like ``data.*`` keys hold their values.

    ``transposed`` means a series is ``[region, volume]``. ``scale`` is Pearson r, Fisher z or other weights. ``order``
    unpacks headerless edge vectors. With ``has_series``, an asymmetric square array is a time series.
    """

    layout: Layout = "auto"
    transposed: bool = False
    scale: Scale = "r"
    variable: str | None = None
    order: EdgeOrder | None = None
    region_columns: str | None = None
    keep_columns: tuple[str, ...] = ()
    symmetrize: bool = False
    has_series: bool = False

    def complete_block(self, source: ScanSource, block: Block) -> tuple[Block, bool]:
        """Return (``block``, whether it was an edge vector, triangle or directed matrix, now made a symmetric matrix).

        Columns such as ``csf`` are dropped unless ``region_columns`` is set. Raise InputError if ``layout`` conflicts.
        """
        if is_vector(block.values):
            if block.truncated_line:
                raise create_truncation_error(source, block.truncated_line)
            kind = "a row of edges"
            block = unpack_edges(source, block, self.order)
        elif (triangle := infer_triangle(source, block.values)).value:
            kind = "one triangle of a matrix"
            values = mirror_triangle(block.values, triangle.value)
            block = replace(block, values=values, notes=(*block.notes, triangle.reason))
        elif self.symmetrize and is_square(block.values):
            kind = "a matrix by data.symmetrize"
            values = _align_rows(block)
            notes = (*block.notes, "Matrices are averaged with their transposes.")
            block = replace(block, values=(values + values.T) / 2, rows=block.columns or block.rows, notes=notes)
        else:
            is_matrix = is_square(block.values) and is_symmetric(block.values)
            return self._exclude_before_selection(block, is_matrix), False
        if self.layout == "series":
            raise InputError(f"{source} is {kind}, but data.layout=series expects a time series. Remove data.layout.")
        return self._exclude_before_selection(block, is_matrix=True), True

    def _exclude_before_selection(self, block: Block, is_matrix: bool) -> Block:
        # ``region_columns`` counts the file's columns, so ``select_regions`` excludes non-regions after applying it.
        return block if self.region_columns else exclude_non_regions(block, self.keep_columns, is_matrix)

    def select_regions(self, source: ScanSource, block: Block, is_matrix: bool) -> Block:
        if is_matrix:
            block = replace(block, values=_align_rows(block), rows=None if block.columns else block.rows)
        if not self.region_columns or (is_matrix and not is_square(block.values)):
            return block
        has_columns = is_matrix or not self.transposed
        block = select_region_columns(source, block, self.region_columns, has_columns, is_matrix or self.transposed)
        return exclude_non_regions(block, self.keep_columns, is_matrix)

    def read(self, source: ScanSource) -> Scan:
        block, is_matrix = self.complete_block(source, source.read_block(self.variable))
        layout = "matrices" if is_matrix else block.layout or self.layout
        is_matrix = infer_layout(source, block.values, layout, self.has_series).value == "matrices"
        block = self.select_regions(source, block, is_matrix)
        scan = self._create_scan(source, block, is_matrix)
        notes = (*block.notes, *scan.notes)
        labels = scan.labels or ()
        repeated = [name for name in labels if REPEAT_SUFFIX.search(name) and REPEAT_SUFFIX.sub("", name) in labels]
        if repeated:
            notes += (f"Regions with a repeated name are distinguished by position: {', '.join(repeated)}.",)
        return replace(scan, notes=notes)

    def _create_scan(self, source: ScanSource, block: Block, is_matrix: bool) -> Scan:
        if is_matrix:
            labels = block.columns or block.rows
            if self.scale == "z":
                check_fisher_z(source, block.values)
                return create_matrix_scan(source, np.tanh(block.values), labels)
            if self.scale == "weights":
                return create_matrix_scan(source, block.values, labels, weights=True)
            remedy = "For Fisher z set data.fisher_z=true, and for other weights data.weights=true."
            return create_matrix_scan(source, block.values, labels, remedy)
        if block.truncated_line:
            raise create_truncation_error(source, block.truncated_line)
        if block.layout:
            scan = create_series_scan(source, block.values, block.columns)
            return replace(scan, minutes=len(scan.values) * block.repetition_time / 60)
        if self.transposed:
            return create_series_scan(source, np.ascontiguousarray(block.values.T), block.rows)
        return create_series_scan(source, block.values, block.columns)


def _align_rows(block: Block) -> np.ndarray:
    if block.rows and block.columns and block.rows != block.columns and sorted(block.rows) == sorted(block.columns):
        index_by_label = {label: row for row, label in enumerate(block.rows)}
        return block.values[[index_by_label[label] for label in block.columns]]
    return block.values
