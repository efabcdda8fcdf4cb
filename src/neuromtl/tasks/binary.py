"""Binary classification: cases against controls."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from neuromtl.tasks import metrics
from neuromtl.tasks.kind import HeldOutScores, Kind

if TYPE_CHECKING:
    import torchmetrics

METRICS = {
    "accuracy": metrics.compute_accuracy,
    "balanced_accuracy": metrics.compute_balanced_accuracy,
    "sensitivity": metrics.compute_sensitivity,
    "specificity": metrics.compute_specificity,
    "auroc": metrics.compute_auroc,
}


class Binary(Kind):
    is_classification = True
    metrics = METRICS
    has_single_threshold = True
    primary_metric = "auroc"
    chance = 0.5
    constant_metric = "accuracy"
    is_constant_metric_maximised = True
    constant_key = "majority_rate"
    constant_target_error = "lacks cases or controls"

    def compute_loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return F.binary_cross_entropy_with_logits(outputs, targets, reduction="none")

    def apply_link(self, scores: Tensor) -> Tensor:
        return scores.sigmoid()

    def compute_inner_score(self, parts: HeldOutScores) -> Tensor:
        """Return the ``[permutation, candidate]`` correlation of held-out scores and targets, centred per inner fold.

        It tracks AUROC and, like it, ignores the scores' scale and offset, but it is smooth and needs no sort.
        """
        products = score_scatter = target_scatter = torch.zeros((), dtype=torch.float64)
        for scores, targets in parts:
            scores = scores - scores.mean(-1, keepdim=True)
            targets = targets - targets.mean(-1, keepdim=True)
            products = products + (scores @ targets[..., None])[..., 0]
            score_scatter = score_scatter + scores.norm(dim=-1).square()
            target_scatter = target_scatter + targets.square().sum(-1, keepdim=True)
        return products / (score_scatter * target_scatter).sqrt().clamp(min=1e-9)

    def compute_strata(self, target: np.ndarray) -> np.ndarray:
        return target

    def get_required_groups(self, target: np.ndarray) -> dict[str, np.ndarray]:
        return {"cases": target == 1, "controls": target == 0}

    def get_class_masks(self, targets: np.ndarray, labels: Sequence[str]) -> dict[str, np.ndarray]:
        return self.get_required_groups(targets[:, 0])

    def describe(self, target: np.ndarray) -> dict[str, Any]:
        return {"cases": int(target.sum()), "majority_rate": float(max(target.mean(), 1 - target.mean()))}

    def describe_site(self, target: np.ndarray) -> dict[str, float]:
        return {"cases": target.sum()}

    def format_targets(self, target: np.ndarray) -> str:
        return f"{(target == 1).sum():,} cases and {(target == 0).sum():,} controls"

    def create_running_metrics(self) -> dict[str, "torchmetrics.Metric"]:
        from torchmetrics.classification import BinaryAccuracy, BinaryAUROC

        return {"auroc": BinaryAUROC(), "accuracy": BinaryAccuracy()}
