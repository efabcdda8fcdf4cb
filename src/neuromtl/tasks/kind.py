"""The interface of a task kind: binary, continuous or multiclass."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from torch import Tensor

from neuromtl.tasks.metrics import Metric, Sample

if TYPE_CHECKING:
    import torchmetrics

#: For each inner fold, held-out ``[permutation, candidate, subject]`` scores and ``[permutation, subject]`` targets.
HeldOutScores = list[tuple[Tensor, Tensor]]


class Kind(str):
    """How the tasks of one kind are trained and scored. Its string value is its name in files and configs."""

    #: Whether the target is a class, so that a model's score is calibrated into a probability.
    is_classification: ClassVar[bool]
    #: Whether a task has a target column for each class, with predictions that sum to 1.
    is_multiclass: ClassVar[bool] = False
    #: Whether the predicted class follows from comparing one probability with one threshold.
    has_single_threshold: ClassVar[bool] = False
    #: The columns of ``predictions.tsv`` that distinguish the rows of one subject, task and repeat.
    identity_columns: ClassVar[tuple[str, ...]] = ()
    metrics: ClassVar[Mapping[str, Metric]]
    #: The metric that verdicts use, which depends on no threshold and no unit, and its value under the null.
    primary_metric: ClassVar[str]
    chance: ClassVar[float]
    #: The metric in which a model is compared with a constant prediction, and whether a higher value is better.
    constant_metric: ClassVar[str]
    is_constant_metric_maximised: ClassVar[bool]
    #: The key under which ``metrics.json`` stores the score of the constant prediction.
    constant_key: ClassVar[str]
    #: The predicate of an error message about a training set whose targets are all equal.
    constant_target_error: ClassVar[str]

    def compute_loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Return the elementwise loss of ``[..., task]`` ``outputs`` (logits for classes) against ``targets``."""
        raise NotImplementedError

    def apply_link(self, scores: Tensor) -> Tensor:
        """Return probabilities for calibrated ``[..., task]`` logits, or ``scores`` unchanged for a continuous task."""
        raise NotImplementedError

    def create_sample(
        self, targets: np.ndarray, predictions: np.ndarray, thresholds: Any = 0.5, decisions: np.ndarray | None = None
    ) -> Sample:
        """Return the metrics' input from ``[..., subject, class]`` arrays, with one column unless multiclass.

        ``thresholds`` turn ``predictions`` into classes. ``decisions``, the decision scores, serve AUROC and r.
        """
        decision = None if decisions is None else decisions[..., 0]
        return Sample(targets[..., 0], predictions[..., 0], (predictions > thresholds)[..., 0], decision=decision)

    def compute_inner_score(self, parts: HeldOutScores) -> Tensor:
        """Return the ``[permutation, candidate]`` score to maximise, from the inner folds' test scores and targets."""
        raise NotImplementedError

    def compute_strata(self, target: np.ndarray) -> np.ndarray:
        """Return each subject's stratum for stratified folds (class or quartile), for a ``target`` without NaN."""
        raise NotImplementedError

    def get_required_groups(self, target: np.ndarray) -> dict[str, np.ndarray]:
        """Return ``{name: [subject] mask}`` of the sets needed in every fold: cases and controls, or ``subjects``."""
        raise NotImplementedError

    def get_class_masks(self, targets: np.ndarray, labels: Sequence[str]) -> dict[str, np.ndarray]:
        """Return ``{class name: subject mask}`` from ``[subject, column]`` ``targets``; empty for a continuous task."""
        return {}

    def describe(self, target: np.ndarray) -> dict[str, Any]:
        """Return the summary statistics of a ``target`` without NaN, such as ``majority_rate``, by field name."""
        raise NotImplementedError

    def describe_site(self, target: np.ndarray) -> dict[str, float]:
        """Return ``{column of sites.tsv: value}`` for a site: case count or mean ``target``; none if multiclass."""
        return {}

    def format_targets(self, target: np.ndarray) -> str:
        """Return a one-line summary of a ``target`` without missing values."""
        raise NotImplementedError

    def create_running_metrics(self) -> dict[str, "torchmetrics.Metric"]:
        """Return new instances of the metrics that a LightningModule logs."""
        raise NotImplementedError
