"""Which input, and which of its edges, regions or tabular features, each column of a feature pipeline describes."""

from typing import NamedTuple

from neuromtl.data.views.connectivity import get_region_count
from neuromtl.data.views.series import SCALED_VOLUMES
from neuromtl.features.base import Features
from neuromtl.features.log_views import DIAGONAL, EDGES, MAGNITUDES, TABULAR, WEIGHTS, LogViews
from neuromtl.features.tangent_views import TangentViews

#: The ``term`` of a tabular input's columns.
FEATURES = "features"


class ColumnBlock(NamedTuple):
    """``size`` adjacent columns from the input at index ``input``.

    ``term`` is ``edges`` for a column per edge, ``features`` for tabular ones, or the name of a view by region.
    """

    input: int
    term: str
    size: int


def list_column_blocks(features: Features, edge_count: int, is_tabular: bool) -> list[ColumnBlock]:
    """Return the blocks of the columns that precede any projection on a span, covariates and selection.

    ``edge_count`` and ``is_tabular`` describe the first input.
    """
    if isinstance(features, LogViews):
        terms = dict.fromkeys((SCALED_VOLUMES, MAGNITUDES, WEIGHTS), EDGES) | {TABULAR: FEATURES}
        return [ColumnBlock(view.input, terms.get(view.name, view.name), view.size) for view in features.layout]
    edges = ColumnBlock(0, FEATURES if is_tabular else EDGES, edge_count)
    if isinstance(features, TangentViews):
        diagonal = ColumnBlock(0, DIAGONAL, get_region_count(edge_count))
        view_count = len(features.shrinkage)
        return [edges] * view_count + [diagonal] * view_count + [edges] * bool(features.magnitudes)
    return [edges]
