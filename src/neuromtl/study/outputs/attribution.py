"""Splits the scores of one saved fit into the contributions of its feature columns.

A column contributes its difference from the mean training subject, times the model's mean gradient on the line between
the two subjects: integrated gradients (Sundararajan, Taly and Yan, 2017, equation 1). For a linear model that gradient
is its weight, and the contributions add up exactly.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from neuromtl.data.cohort import Cohort
from neuromtl.data.covariates import get_metadata_key, split_kind
from neuromtl.errors import InputError
from neuromtl.features.base import Features
from neuromtl.features.column_blocks import list_column_blocks
from neuromtl.features.covariates import CovariateInputs
from neuromtl.features.imputation import Imputation
from neuromtl.features.tangent import CohortCentring, Span
from neuromtl.fits import State
from neuromtl.models.base import Model
from neuromtl.models.linear.base import LinearModel
from neuromtl.models.linear.kernel_model import KernelModel
from neuromtl.models.per_task import PerTaskModel

INTEGRATION_STEP_COUNT = 64
NO_MEAN_ERROR = (
    "explain compares scans with the mean training subject, whose {} this model's earlier format does not store. "
    "Run its study again with another out."
)


class Term(NamedTuple):
    """A named part of a score, from the input at index ``input``; None for a covariate or a pretrained model."""

    input: int | None
    name: str


class Attribution(NamedTuple):
    """``[subject, task]`` ``scores`` and the ``[task]`` ``baseline`` of all tasks, and the explained tasks' ``terms``.

    Each term has ``[subject, explained task, column]`` contributions.
    """

    scores: Tensor
    baseline: Tensor
    terms: dict[Term, Tensor]


class FitExplainer:
    """Explains the fits that share one learned feature state, for the subjects of ``cohort``."""

    def __init__(self, model: Model, fit: State, cohort: Cohort) -> None:
        self.model = model
        self.features = Features.build(fit["features"], "features")
        self.learned = fit["learned"]
        if model.reads_series:
            raise InputError(
                f"explain needs a model of edges or tabular features, but model={model.name} reads time series. "
                "See the patterns in its run's edges.tsv."
            )
        self.blocks = list_column_blocks(self.features, cohort.edges.shape[1], cohort.regions is None)
        self.column_count = sum(block.size for block in self.blocks)
        self.basis = self.learned[Span.name]["basis"].double() if Span.name in self.learned else None
        self.covariates = _list_covariate_columns(self.features, self.learned)
        x = torch.tensor(self.features.read(cohort), dtype=torch.float64)
        for step in self.features.get_steps():
            # The span is linear, so ``_project`` applies it, and contributions stay with the columns before it.
            if not isinstance(step, Span):
                x = step.apply(self.learned[step.name], x, cohort.subjects)
        mixes_columns = any(not isinstance(step, CohortCentring | Span) for step in self.features.last_steps())
        if mixes_columns or x.shape[1] != self.column_count + len(self.covariates):
            raise InputError(
                f"explain needs features that belong to single edges or regions, but features={self.features.name} "
                "transforms them into others. Use features=log_views, pearson, partial or tangent, or a selector."
            )
        self.values = x

    def attribute_scores(self, fit: State, task_indices: Tensor) -> Attribution:
        """Return the uncalibrated scores of ``fit``, and their parts for the tasks at ``task_indices``."""
        reference = self._get_reference(fit)
        x = self._project(self.values)
        origin = self._project(reference)
        gradients = self._compute_gradients(fit, origin, x, task_indices).double()
        if gradients.isnan().any():
            raise InputError(
                f"explain needs a linear or differentiable model, and model={self.model.name} gives neither weights "
                "nor gradients. See the patterns in its run's edges.tsv."
            )
        contributions = self._project_back(gradients) * (self.values - reference)[:, None]
        keys = [Term(block.input, block.term) for block in self.blocks]
        keys += [Term(None, f"covariate {name}") for name in self.covariates]
        sizes = [block.size for block in self.blocks] + [1] * len(self.covariates)
        terms: dict[Term, Tensor] = {}
        for key, part in zip(keys, contributions.split(sizes, -1), strict=True):
            terms[key] = terms[key].add_(part) if key in terms else part
        scores, baseline = (self.model.predict(fit["state"], rows) for rows in (x, origin))
        return Attribution(scores, baseline[0], terms)

    def _get_reference(self, fit: State) -> Tensor:
        """Return the mean training subject's ``[1, column]`` values."""
        if "feature_mean" in fit:
            # The mean lies in the span of the training subjects, so the basis recovers it.
            return self._project_back(fit["feature_mean"].double()[None])
        reference = torch.zeros_like(self.values[:1])
        if Imputation.name in self.learned:
            reference[0, : self.column_count] = self.learned[Imputation.name]["mean"]
        elif CohortCentring.name not in self.learned:
            raise InputError(NO_MEAN_ERROR.format(f"features (features={self.features.name})"))
        return reference

    def _project(self, values: Tensor) -> Tensor:
        """Return the model's ``[subject, feature]`` inputs for ``[subject, column]`` ``values``."""
        if self.basis is not None:
            values = torch.cat([values[:, : self.column_count] @ self.basis.T, values[:, self.column_count :]], 1)
        return values[:, self.learned["columns"]] if "columns" in self.learned else values

    def _project_back(self, values: Tensor) -> Tensor:
        """Apply the transpose of ``_project`` to ``[..., feature]`` ``values``."""
        count = self.column_count if self.basis is None else len(self.basis)
        if "columns" in self.learned:
            zeros = values.new_zeros(*values.shape[:-1], count + len(self.covariates))
            values = zeros.index_copy_(-1, self.learned["columns"], values)
        return values if self.basis is None else torch.cat([values[..., :count] @ self.basis, values[..., count:]], -1)

    def _compute_gradients(self, fit: State, origin: Tensor, x: Tensor, task_indices: Tensor) -> Tensor:
        """Return ``[subject, task, feature]`` mean gradients from ``origin`` to each row of ``x``; 1 row if linear."""
        model = self.model
        membership = torch.ones(INTEGRATION_STEP_COUNT, len(fit["share"]), dtype=torch.bool)
        if isinstance(model, LinearModel | PerTaskModel) or (isinstance(model, KernelModel) and model.is_linear):
            return model.weights(fit["state"], origin, membership[:1])[None, task_indices]
        midpoints = (torch.arange(INTEGRATION_STEP_COUNT, dtype=x.dtype)[:, None] + 0.5) / INTEGRATION_STEP_COUNT
        paths = (origin.lerp(row, midpoints) for row in x)
        return torch.stack([model.weights(fit["state"], path, membership)[task_indices] for path in paths])


def attribute_sources(fit: State, predictions: Tensor, names: list[str], task_indices: Tensor) -> Attribution:
    """Return the part of ``fit``'s scores from the ``[subject, source]`` ``predictions`` of pretrained models."""
    if "lent_mean" not in fit["state"]:
        raise InputError(NO_MEAN_ERROR.format("predictions by the pretrained model"))
    weights = fit["state"]["lent"].double()
    mean = fit["state"]["lent_mean"].double()
    parts = (weights[task_indices] * (predictions - mean)[:, None]).split(1, -1)
    terms = {Term(None, name): part for name, part in zip(names, parts, strict=True)}
    return Attribution(predictions @ weights.T, weights @ mean, terms)


def _list_covariate_columns(features: Features, learned: State) -> list[str]:
    """Return the name of the covariate that each appended column encodes."""
    if not features.covariates:
        return []
    state = learned[CovariateInputs.name]
    names = {get_metadata_key(entry): split_kind(entry)[0] for entry in features.covariates}
    levels = state.get("levels", {})
    numeric = [names[key] for key in map(get_metadata_key, features.covariates) if key != "site" and key not in levels]
    standard = [*numeric, *["site"] * len(state["sites"])]
    categorical = [names[key] for key in sorted(levels) for _ in levels[key]]
    return [*standard, *["sex"] * (len(state["mean"]) - len(standard) - len(categorical)), *categorical]
