"""``model=kernel_ridge``, in closed form."""

from typing import ClassVar

from pydantic import PositiveFloat
from torch import Tensor

from neuromtl.components import Choices
from neuromtl.configs import read_default
from neuromtl.models.linear.dual_ridge import CholeskyRidge
from neuromtl.models.linear.kernel_model import KernelModel, KernelName
from neuromtl.tasks import Task


class KernelRidge(KernelModel):
    """Ridge regression on a kernel, with an intercept that is not penalised.

    Attributes:
        alpha: the penalty, as a multiple of the centred kernel's mean diagonal.
        gamma: ``exp(-gamma |a - b|^2 / s)`` is the RBF kernel, where ``s`` is the sum of the features' variances.
    """

    name: ClassVar[str] = "kernel_ridge"
    tunable: ClassVar[tuple[str, ...]] = ("alpha", "gamma")

    alpha: Choices[PositiveFloat] = read_default("model/kernel_ridge", "alpha")
    kernel: KernelName = read_default("model/kernel_ridge", "kernel")
    gamma: Choices[PositiveFloat] = read_default("model/kernel_ridge", "gamma")

    def solve(self, kernel: Tensor, y: Tensor, regularization: float, task: Task) -> tuple[Tensor, Tensor, bool]:
        return *CholeskyRidge(kernel).solve(regularization, y), True
