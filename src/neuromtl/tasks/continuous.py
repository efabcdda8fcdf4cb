"""Regression of a measurement, such as age."""

from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from neuromtl.tasks import metrics
from neuromtl.tasks.kind import HeldOutScores, Kind

if TYPE_CHECKING:
    import torchmetrics

METRICS = {"pearson_r": metrics.compute_pearson_r, "mae": metrics.compute_mae, "r2": metrics.compute_r2}
#: The number of quantile bins that folds are stratified on.
BIN_COUNT = 4


class Continuous(Kind):
    is_classification = False
    metrics = METRICS
    primary_metric = "pearson_r"
    chance = 0.0
    constant_metric = "mae"
    is_constant_metric_maximised = False
    constant_key = "mae_of_mean"
    constant_target_error = "has fewer than two different targets"

    def compute_loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return (outputs - targets).square()

    def apply_link(self, scores: Tensor) -> Tensor:
        return scores

    def compute_inner_score(self, parts: HeldOutScores) -> Tensor:
        """Return the ``[permutation, candidate]`` R squared of held-out scores, pooled over inner folds ``parts``."""
        error = sum((scores - targets[:, None]).norm(dim=-1).square() for scores, targets in parts)
        targets = torch.cat([targets for _, targets in parts], -1)
        return 1 - error / (targets.var(-1, keepdim=True, correction=0) * targets.shape[-1])

    def compute_strata(self, target: np.ndarray) -> np.ndarray:
        return np.ceil((metrics.count_below(target) + 0.5) / len(target) * BIN_COUNT)

    def get_required_groups(self, target: np.ndarray) -> dict[str, np.ndarray]:
        return {"subjects": ~np.isnan(target)}

    def describe(self, target: np.ndarray) -> dict[str, Any]:
        return {"mae_of_mean": float(np.abs(target - target.mean()).mean())}

    def describe_site(self, target: np.ndarray) -> dict[str, float]:
        return {"mean_target": target.mean()}

    def format_targets(self, target: np.ndarray) -> str:
        return f"from {target.min():.4g} to {target.max():.4g}"

    def create_running_metrics(self) -> dict[str, "torchmetrics.Metric"]:
        from torchmetrics.regression import MeanAbsoluteError, PearsonCorrCoef

        return {"pearson_r": PearsonCorrCoef(), "mae": MeanAbsoluteError()}
