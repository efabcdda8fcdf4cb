"""Multiclass classification. Each class has a target column, which a model learns one-vs-rest."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from neuromtl.tasks.binary import METRICS, Binary
from neuromtl.tasks.metrics import Sample


class Multiclass(Binary):
    """The kind of a task with over two classes. Its ``Sample`` has class indices, and a probability for each class."""

    is_multiclass = True
    has_single_threshold = False
    identity_columns = ("class",)
    metrics = {name: METRICS[name] for name in ("accuracy", "balanced_accuracy", "auroc")}  # noqa: RUF012
    constant_target_error = "lacks a class"

    def create_sample(
        self, targets: np.ndarray, predictions: np.ndarray, thresholds: Any = 0.5, decisions: np.ndarray | None = None
    ) -> Sample:
        return Sample(targets.argmax(-1), predictions, (predictions / thresholds).argmax(-1), decision=decisions)

    def get_required_groups(self, target: np.ndarray) -> dict[str, np.ndarray]:
        return {"subjects": target == 1}

    def get_class_masks(self, targets: np.ndarray, labels: Sequence[str]) -> dict[str, np.ndarray]:
        return dict(zip(labels, targets.T == 1, strict=True))

    def describe(self, target: np.ndarray) -> dict[str, Any]:
        return {"majority_rate": float(np.bincount(target.astype(int)).max() / len(target))}

    def describe_site(self, target: np.ndarray) -> dict[str, float]:
        return {}

    def format_targets(self, target: np.ndarray) -> str:
        return f"{(target == 1).sum():,} in this class"
