"""``model=svm``: LIBSVM's classifier or regressor, on the shared kernel."""

import warnings
from typing import ClassVar

import numpy as np
import torch
from pydantic import NonNegativeFloat, PositiveFloat
from torch import Tensor

from neuromtl.components import Choices
from neuromtl.configs import read_default
from neuromtl.models.linear.kernel_model import KernelModel, KernelName
from neuromtl.tasks import Task

MAX_ITERATIONS = 1_000_000


class SVM(KernelModel):
    """A support vector classifier or, for a continuous task, support vector regression on the standardised target.

    Attributes:
        C: the cost of an error, divided by the centred kernel's mean diagonal.
        gamma: ``exp(-gamma |a - b|^2 / s)`` is the RBF kernel, where ``s`` is the sum of the features' variances.
        epsilon: the largest regression error without a loss, in SDs of the training targets.
    """

    name: ClassVar[str] = "svm"
    tunable: ClassVar[tuple[str, ...]] = ("C", "gamma")

    C: Choices[PositiveFloat] = read_default("model/svm", "C")
    kernel: KernelName = read_default("model/svm", "kernel")
    gamma: Choices[PositiveFloat] = read_default("model/svm", "gamma")
    epsilon: NonNegativeFloat = read_default("model/svm", "epsilon")

    def solve(self, kernel: Tensor, y: Tensor, regularization: float, task: Task) -> tuple[Tensor, Tensor, bool]:
        # Prediction does not need scikit-learn, which is slow to import.
        from sklearn.exceptions import ConvergenceWarning
        from sklearn.svm import SVC, SVR

        parameters = {"kernel": "precomputed", "C": regularization, "max_iter": MAX_ITERATIONS}
        estimator = SVC(**parameters) if task.kind.is_classification else SVR(**parameters, epsilon=self.epsilon)
        gram = kernel.cpu().numpy()
        dual = np.zeros(y.shape)
        intercept = np.zeros(len(y))
        has_converged = True
        for index, target in enumerate(y.cpu().numpy()):
            # Permuted labels can leave an inner training set with one class.
            if not np.ptp(target):
                intercept[index] = target[0]
                continue
            offset, scale = (0.0, 1.0) if task.kind.is_classification else (target.mean(), target.std())
            with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
                estimator.fit(gram, (target - offset) / scale)
            dual[index, estimator.support_] = scale * estimator.dual_coef_[0]
            intercept[index] = scale * estimator.intercept_[0] + offset
            has_converged &= not estimator.fit_status_
        return torch.from_numpy(dual).to(y), torch.from_numpy(intercept).to(y), has_converged
