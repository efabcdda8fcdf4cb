"""Conversion of an edge vector (a "row of edges": a flattened triangle or whole matrix) to a matrix."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal

import numpy as np

from neuromtl.data.inference.layout import is_vector
from neuromtl.data.inference.result import Inference
from neuromtl.data.inference.triangle import Triangle
from neuromtl.data.readers.blocks import Block, parse_axis_labels
from neuromtl.data.readers.edge_names import infer_region_count, parse_edge_names
from neuromtl.data.readers.limits import check_connectome_size
from neuromtl.data.readers.scan_sources import ScanSource
from neuromtl.errors import InputError

#: Correlations in the wrong order give a matrix with an eigenvalue below minus this value.
EIGENVALUE_TOLERANCE = 0.05
#: Equal values at the diagonal positions are a diagonal if their probability by chance is below this.
MAX_CHANCE_PROBABILITY = 1e-6
# nilearn divides the diagonal by sqrt(2).
NILEARN_UNIT_DIAGONAL = math.sqrt(0.5)


@dataclass(frozen=True)
class EdgeOrder:
    """How an edge vector fills a matrix, row by row: its upper triangle, its lower triangle or the whole matrix."""

    region_count: int
    part: Triangle | Literal["whole"]
    has_diagonal: bool = False

    def __str__(self) -> str:
        part = "the whole" if self.part == "whole" else f"the {self.part} triangle"
        diagonal = ", with its diagonal" if self.has_diagonal else ""
        return f"{part} of a matrix of {self.region_count:,} regions{diagonal}, row by row"


def has_edge_names(block: Block) -> bool:
    return parse_edge_names(_get_edge_labels(block)) is not None


def _get_edge_labels(block: Block) -> tuple[str, ...]:
    return (block.rows if block.values.shape[1] == 1 else block.columns) or ()


def is_flattened_matrix(row: np.ndarray) -> bool:
    """Return whether ``row`` is a flattened symmetric matrix, as FSLNets writes it."""
    side = math.isqrt(row.size)
    if side < 3 or side * side != row.size:
        return False
    square = row.reshape(side, side)
    return np.allclose(square, square.T, rtol=1e-3, atol=1e-3, equal_nan=True)


def infer_edge_order(
    sample: Mapping[ScanSource, Block], stated: Triangle | None, guess: bool
) -> Inference[EdgeOrder | None]:
    """Return the region count and order (upper, lower or whole matrix) of headerless edge vectors; None if none exist.

    If ambiguous, use the user's ``stated`` triangle, else the likelier (default upper) if ``guess``, else raise.
    """
    vectors = {source: block for source, block in sample.items() if is_vector(block.values)}
    rows = {source: block.values.ravel() for source, block in vectors.items() if not has_edge_names(block)}
    if not rows:
        return Inference(None, "Each row is read as the edges that its header names." if vectors else "")
    modal_length = Counter(map(len, rows.values())).most_common(1)[0][0]
    rows = {source: row for source, row in rows.items() if len(row) == modal_length}
    order, warning = _find_order(next(iter(rows)), np.array(list(rows.values())), stated, guess)
    return Inference(order, f"Each row is read as {order}.{warning}")


def _find_order(source: ScanSource, rows: np.ndarray, stated: Triangle | None, guess: bool) -> tuple[EdgeOrder, str]:
    if all(map(is_flattened_matrix, rows)):
        return EdgeOrder(math.isqrt(rows.shape[1]), "whole"), ""
    region_count = infer_region_count(rows.shape[1])
    if not region_count:
        raise InputError(
            f"{source} is one row or column of {rows.shape[1]:,} values, which are neither a triangle nor the whole of "
            "a symmetric matrix. Expected a two-dimensional series or matrix, or all edges and no other values. For "
            f"other measures, list their table as {{features:FILE}} in data.inputs."
        )
    check_connectome_size(str(source), 1, region_count - 1)
    for order in (EdgeOrder(region_count - 1, "upper", True), EdgeOrder(region_count - 1, "lower", True)):
        if _has_diagonal(rows, order):
            return order, ""
    likely = _find_likely_triangle(rows, region_count)
    hint = f" Only {likely} gives correlation matrices." if likely not in (None, stated) else ""
    if stated:
        return EdgeOrder(region_count, stated), hint and f"{hint} Check data.triangle."
    if guess:
        return EdgeOrder(region_count, likely or "upper"), ""
    raise InputError(
        f"{source} holds {rows.shape[1]:,} edges, a triangle of a matrix of {region_count:,} regions, and no header "
        "gives their order. Set data.triangle=upper if they run (1,2), (1,3), (1,4), as from NumPy's triu_indices, or "
        f"data.triangle=lower for (1,2), (1,3), (2,3), as from nilearn, UK Biobank, or triu in MATLAB.{hint}"
    )


def unpack_edges(source: ScanSource, block: Block, order: EdgeOrder | None) -> Block:
    """Return the edge vector ``block`` as ``[region, region]``, by its edge names, else by ``order``, else raise."""
    row = block.values.ravel()
    if pairs := parse_edge_names(_get_edge_labels(block)):
        names, first, second = pairs
        return Block(_fill_matrix(row, len(names), first, second), parse_axis_labels(names))
    if order is None or len(_get_edge_indices(order)[0]) != len(row):
        raise InputError(
            f"{source} is one row or column of {len(row):,} values, unlike the other scans; expected "
            f"{order or 'a time series or a matrix'}. Replace the file, or exclude it from data.files."
        )
    matrix = _fill_matrix(row, order.region_count, *_get_edge_indices(order))
    if order.has_diagonal and np.isclose(matrix.diagonal(), NILEARN_UNIT_DIAGONAL, atol=1e-3).any():
        np.fill_diagonal(matrix, 1)
    return Block(matrix)


def _fill_matrix(row: np.ndarray, region_count: int, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    matrix = np.zeros((region_count, region_count))
    # In this order, a row with both triangles keeps both, so that the symmetry check can compare them.
    matrix[second, first] = row
    matrix[first, second] = row
    return matrix


@lru_cache(maxsize=8)
def _get_edge_indices(order: EdgeOrder) -> tuple[np.ndarray, ...]:
    if order.part == "whole":
        return tuple(np.indices((order.region_count, order.region_count)).reshape(2, -1))
    offset = int(not order.has_diagonal)
    if order.part == "upper":
        return np.triu_indices(order.region_count, offset)
    return np.tril_indices(order.region_count, -offset)


def _has_diagonal(rows: np.ndarray, order: EdgeOrder) -> bool:
    """Return whether the ``[scan, value]`` edge vectors include the diagonal, which their length cannot show."""
    diagonal_mask = np.equal(*_get_edge_indices(order))
    edges = rows[:, ~diagonal_mask]
    if order.region_count < 3:
        return False
    diagonal = rows[diagonal_mask & ~np.isnan(rows)]
    if not len(diagonal):
        return bool(np.isnan(edges).mean() ** order.region_count < MAX_CHANCE_PROBABILITY)
    # A region without signal may have 0 where the others have 1.
    diagonal = diagonal[diagonal != 0] if np.mean(diagonal != 0) > 0.5 else diagonal
    if (diagonal > 5).all() and np.nanmax(np.abs(edges), initial=0) < 5:
        # Depending on rounding, the Fisher z of r = 1 lies between about 8 and infinity.
        return True
    probability = np.isclose(edges, diagonal[0]).mean() ** order.region_count
    return bool(len(diagonal) > 2 and np.allclose(diagonal, diagonal[0]) and probability < MAX_CHANCE_PROBABILITY)


def _find_likely_triangle(rows: np.ndarray, region_count: int) -> Triangle | None:
    """Return the only triangle that unpacks ``[scan, edge]`` to nearly positive semidefinite matrices; else None."""
    rows = np.nan_to_num(rows, posinf=0, neginf=0)
    rows = np.tanh(rows) if np.abs(rows).max() > 1 else rows
    upper, lower = (
        np.median([1 + np.linalg.eigvalsh(_fill_matrix(row, region_count, *indices))[0] for row in rows])
        for indices in (np.triu_indices(region_count, 1), np.tril_indices(region_count, -1))
    )
    if upper < -EIGENVALUE_TOLERANCE and lower > upper / 4:
        return "lower"
    return "upper" if lower < -EIGENVALUE_TOLERANCE and upper > lower / 4 else None
