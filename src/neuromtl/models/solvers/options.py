"""The options and the convergence constants that both back ends share."""

from dataclasses import dataclass

import torch
from torch import Tensor

from neuromtl.kernels.gpu import use_kernels
from neuromtl.models.linear.base import Pooling
from neuromtl.models.solvers.objective import ObjectiveForm

#: A feature enters the working set at this KKT ratio, which is the magnitude of its gradient divided by gamma.
WORKING_SET_KKT_RATIO = 0.9
#: The smallest relative duality gap that float32 can certify.
FLOAT32_TOLERANCE = 5e-5
#: Multiplies the tolerance at the residual floor, where smoothing changes the objective by 1% and convergence is slow.
FLOOR_TOLERANCE_FACTOR = 20.0


@dataclass(frozen=True)
class SolverOptions:
    """The objective and the accuracy of a sparse model's fits.

    Attributes:
        relative, separable, path_end: whether gamma is a fraction of the value that zeroes all weights, whether that
            value is per regression, and the smallest such fraction for wide data; see ``path_driver.plan_paths``.
        tolerance: the duality gap, relative to the objective, at which a fit has converged.
        allow_float32: take steps in float32 where its precision is sufficient.
    """

    form: ObjectiveForm
    pooling: Pooling = "none"
    separable: bool = False
    standardize: bool = True
    relative: bool = False
    tolerance: float = 1e-6
    max_steps: int = 20_000
    allow_float32: bool = True
    path_end: float = 0.0

    def uses_concurrent_gammas(self, x: Tensor) -> bool:
        """Return whether the device of ``x`` solves all gammas at once, not in sequence. Never true in float64."""
        return self.allow_float32 and use_kernels(x, "side_by_side")

    def uses_coordinate_descent(self, device: torch.device) -> bool:
        """Return whether ``device`` uses the coordinate descent back end instead of the proximal one."""
        return device.type == "cpu"
