"""``model=logistic``: logistic regression with an L2 penalty, by Newton's method."""

from typing import ClassVar

import torch
import torch.nn.functional as F
from pydantic import PositiveFloat
from torch import Tensor

from neuromtl.components import Choices
from neuromtl.configs import read_default
from neuromtl.data.cohort import Cohort
from neuromtl.errors import InapplicableMethodError
from neuromtl.models.linear.dual_ridge import solve_regularized
from neuromtl.models.linear.kernel_model import KernelModel
from neuromtl.tasks import Task

MAX_STEPS = 100
MAX_BACKTRACKS = 30
#: Newton's method stops after a step that changes no logit by more than this. The remaining error is about its square.
STEP_TOLERANCE = 1e-2
MIN_CURVATURE = 1e-10


class Logistic(KernelModel):
    """Minimises ``C/s`` times the summed log loss, plus ``|w|^2 / 2``, where ``s`` sums the features' variances."""

    name: ClassVar[str] = "logistic"
    tunable: ClassVar[tuple[str, ...]] = ("C",)

    C: Choices[PositiveFloat] = read_default("model/logistic", "C")

    def check(self, cohort: Cohort) -> None:
        if continuous := [task.name for task in cohort.tasks if not task.kind.is_classification]:
            raise InapplicableMethodError(
                f"model=logistic predicts classes, and task {continuous[0]} is continuous. "
                "Use model=ridge or model=svm."
            )

    def solve(self, kernel: Tensor, y: Tensor, regularization: float, task: Task) -> tuple[Tensor, Tensor, bool]:
        duals, intercepts, converged = zip(*(_run_newton(kernel, labels, regularization) for labels in y), strict=True)
        return torch.stack(duals), torch.stack(intercepts), all(converged)


def _run_newton(kernel: Tensor, y: Tensor, cost: float) -> tuple[Tensor, Tensor, bool]:
    """Return the dual coefficients and intercept of logistic regression on 0/1 ``y``, and whether it converged."""

    def compute_objective(dual: Tensor, logits: Tensor) -> Tensor:
        return cost * F.binary_cross_entropy_with_logits(logits, y, reduction="sum") + dual @ logits / 2

    dual = torch.zeros_like(y)
    logits = y.mean().logit(1e-6).expand_as(y)
    for _ in range(MAX_STEPS):
        p = logits.sigmoid()
        curvature = (p * (1 - p)).clamp(min=MIN_CURVATURE)
        rhs = torch.stack([logits + (y - p) / curvature, torch.ones_like(y)], 1)
        unconstrained, intercept_direction = solve_regularized(kernel, 1 / (cost * curvature), rhs).T
        intercept = unconstrained.sum() / intercept_direction.sum()
        proposed = unconstrained - intercept * intercept_direction
        dual_step = proposed - dual
        logit_step = kernel @ proposed + intercept - logits
        if logit_step.abs().max() < STEP_TOLERANCE:
            return proposed, intercept, True
        objective = compute_objective(dual, logits)
        for _ in range(MAX_BACKTRACKS):
            if compute_objective(dual + dual_step, logits + logit_step) <= objective:
                break
            dual_step /= 2
            logit_step /= 2
        dual = dual + dual_step
        logits = logits + logit_step
    return dual, logits.mean(), False
