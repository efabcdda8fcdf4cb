"""``features=partial``: each pair's correlation, given all other regions."""

from typing import Annotated, ClassVar

import numpy as np
from pydantic import Field

from neuromtl.configs import read_default
from neuromtl.data.cohort import Cohort
from neuromtl.data.views.logarithms import compute_partial_correlations
from neuromtl.errors import InapplicableMethodError
from neuromtl.features.base import EdgeProperties, Features


class Partial(Features):
    """Partial correlations, from the inverse of each subject's shrunk correlation matrix."""

    name: ClassVar[str] = "partial"

    shrinkage: Annotated[float, Field(gt=0, lt=1)] = read_default("features/partial", "shrinkage")

    def check(self, cohort: Cohort) -> None:
        super().check(cohort)
        if cohort.regions is None or cohort.weights:
            raise InapplicableMethodError(
                "features=partial needs correlations, but the input is "
                f"{'edge weights, such as streamline counts' if cohort.weights else 'tabular'}. Use features=pearson."
            )

    def read(self, cohort: Cohort) -> np.ndarray:
        return compute_partial_correlations(cohort.edges, self.shrinkage, cohort.primary_input.cache).numpy()

    def describe_edges(self) -> EdgeProperties:
        warning = "An edge here is a partial correlation, and is not that pair's Pearson r."
        return EdgeProperties(is_one_to_one=not self.last_steps(), warning=warning)
