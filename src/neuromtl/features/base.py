"""The base class of feature pipelines: unsupervised steps, then at most one supervised selection of columns."""

from dataclasses import dataclass
from typing import Any, ClassVar, Protocol, Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from neuromtl.components import Component
from neuromtl.configs import read_default
from neuromtl.data.cohort import Cohort
from neuromtl.data.regions.atlas import Regions
from neuromtl.errors import InputError
from neuromtl.features.combat import ComBat
from neuromtl.features.covariates import Confounds, Covariate, CovariateInputs, check_covariates, check_site
from neuromtl.features.imputation import Imputation
from neuromtl.fits import State


class Step(Protocol):
    """An unsupervised transformation of ``[subject, column]`` values ``x``; ``subjects`` has each row's metadata.

    A step is learned again in every inner fold, unless ``shared = True`` makes inner folds reuse their outer fold's.
    That is safe only if it treats held-out and training subjects alike. Subtracting group means does not: a group's
    training subjects then sum to zero, so predictions for held-out members correlate negatively with their targets.
    """

    @property
    def name(self) -> str: ...

    def learn(self, x: Tensor, subjects: pd.DataFrame) -> State:
        """Return the state that a saved model stores under ``name``. Receives training subjects only."""

    def apply(self, state: State, x: Tensor, subjects: pd.DataFrame) -> Tensor:
        """Return the transformed ``x``. To prevent leakage, no row of it may depend on another row of ``x``."""


@dataclass(frozen=True)
class Selection:
    """The indices of the selected columns, and a ``fallback`` message if the criterion was relaxed to select any."""

    columns: Tensor
    fallback: str | None = None


@dataclass(frozen=True)
class EdgeProperties:
    """How features relate to the connectome's edges.

    Attributes:
        is_one_to_one: whether omitting a feature omits exactly one edge.
        needs_same_regions: whether a cohort in another atlas must be matched region to region, not resampled.
        warning: a caveat to display with the per-edge results of these features.
    """

    is_one_to_one: bool
    needs_same_regions: bool = False
    warning: str | None = None


class Features(Component):
    """An option of the ``features`` config group. Every option supports harmonisation, confounds and covariates."""

    config_group: ClassVar[str] = "features"

    combat: bool = read_default("features/pearson", "combat")
    keep: tuple[Covariate, ...] = read_default("features/pearson", "keep")
    confounds: tuple[Covariate, ...] = read_default("features/pearson", "confounds")
    covariates: tuple[Covariate, ...] = read_default("features/pearson", "covariates")

    @property
    def is_selector(self) -> bool:
        """Whether columns are selected using the targets, which is true if ``select`` is overridden."""
        return type(self).select is not Features.select

    def read(self, cohort: Cohort) -> np.ndarray:
        """Return the first step's ``[subject, column]`` input. Each row must depend only on that subject's data."""
        return cohort.edges

    def adapt_to_cohort(self, cohort: Cohort) -> tuple["Features", list[str]]:
        """Return features adjusted to the data in ``cohort``, and a note to the user for each adjustment."""
        return self, []

    def get_extra_inputs(self, cohort: Cohort) -> list[np.ndarray]:
        """Return the ``[subject, ...]`` arrays that ``read`` uses besides the first input's edges."""
        return []

    def get_supported_mask(self, cohort: Cohort) -> np.ndarray:
        """Return the ``[subject]`` mask of the subjects who have every input that ``read`` uses."""
        return np.ones(len(cohort), bool)

    def get_variants(self) -> list[Self]:
        """Return the candidate pipelines that inner cross-validation selects from."""
        return [self]

    def estimate_feature_count(self, edge_count: int) -> int:
        """Return the approximate number of features for ``edge_count`` edges, to estimate memory use."""
        return edge_count

    def serialize(self) -> dict[str, Any]:
        """Return the JSON settings from which ``build`` recreates these features for a saved model."""
        return self.describe()

    def describe_edges(self) -> EdgeProperties:
        """Return whether each feature is exactly one edge, and any caveat to display with per-edge results."""
        return EdgeProperties(is_one_to_one=not self.last_steps())

    def get_view_columns(self) -> dict[str, Tensor]:
        """Return ``{view name, such as "amplitude": its column indices in the output of read}``; by default empty."""
        return {}

    def first_steps(self) -> list[Step]:
        """Return the steps that precede ComBat and confound regression. Their output has no missing values."""
        return [Imputation()]

    def last_steps(self) -> list[Step]:
        """Return the steps whose outputs are not edges. Edges get weights only if ``to_edges`` inverts these steps."""
        return []

    def get_steps(self) -> list[Step]:
        """Return ``first_steps()``, ComBat, confound regression, ``last_steps()`` and covariates, as configured."""
        steps = self.first_steps()
        if self.combat:
            steps.append(ComBat(self.keep))
        if self.confounds:
            steps.append(Confounds(self.confounds))
        steps += self.last_steps()
        return [*steps, CovariateInputs(self.covariates)] if self.covariates else steps

    def check(self, cohort: Cohort) -> None:
        """Raise ``InputError`` if these features cannot be computed for ``cohort``, or would leak its targets."""
        if self.combat:
            check_site(cohort, "features.combat")
            check_covariates(cohort, "keep", self.keep)
        check_covariates(cohort, "confounds", self.confounds)
        check_covariates(cohort, "covariates", self.covariates)

    def select(self, x: Tensor, targets: Tensor, regions: Regions | None) -> Selection | Tensor:
        """Return the selected columns of ``x`` (``[subject, feature]``), as a ``Selection``, indices or a mask.

        ``x`` includes test subjects: use only the rows that have a value in ``targets`` (``[subject, task]``), which is
        NaN outside the fit's training set. ``regions`` is the atlas, or None if the features are not connectomes.
        """
        raise NotImplementedError

    def select_columns(self, state: State, x: Tensor, targets: Tensor, regions: Regions | None) -> Selection:
        """Return the column indices from ``select``, then the covariates'. Raise ``InputError`` if it selects none."""
        feature_count = x.shape[1] - self._count_covariates(state)
        selection = self.select(x[:, :feature_count], targets, regions)
        if not isinstance(selection, Selection):
            selection = Selection(torch.as_tensor(selection))
        columns = torch.arange(feature_count)[selection.columns.cpu()] if len(selection.columns) else torch.arange(0)
        if not len(columns):
            raise InputError(
                f"features={self.name} selected 0 of {feature_count:,} features in a training set; expected at least 1."
                " Relax its selection criterion."
            )
        return Selection(torch.cat([columns, torch.arange(feature_count, x.shape[1])]), selection.fallback)

    def _count_covariates(self, state: State) -> int:
        return len(state[CovariateInputs.name]["mean"]) if self.covariates else 0

    def learn(
        self, x: Tensor, subjects: pd.DataFrame, train: Tensor, steps: slice = slice(None)
    ) -> tuple[State, Tensor]:
        """Learn the slice ``steps`` of ``get_steps()`` on the subjects in the ``[subject]`` mask ``train``.

        ``x`` is the first step's ``[subject, column]`` input, and ``subjects`` its metadata. Return ``{name: state}``
        and the last step's ``[subject, feature]`` output for all subjects. Duplicate step names raise ``InputError``.
        """
        state: State = {}
        rows = train.nonzero()[:, 0]
        names = [step.name for step in self.get_steps()]
        if len(set(names)) < len(names):
            raise InputError(f"Two steps of features={self.name} have the same name: {names}. Give each a unique name.")
        for step in self.get_steps()[steps]:
            if type(step) is Imputation:
                state[step.name] = step.learn_on_rows(x, rows.to(x.device))
            else:
                state[step.name] = step.learn(x.index_select(0, rows.to(x.device)), subjects.iloc[rows.numpy()])
            x = step.apply(state[step.name], x, subjects)
        return state, x

    def apply(self, state: State, edges: Tensor, subjects: pd.DataFrame) -> Tensor:
        """Return ``[subject, feature]``: the learned steps and selection in ``state``, applied to ``read`` output."""
        x = edges
        for step in self.get_steps():
            x = step.apply(state[step.name], x, subjects)
        return x if "columns" not in state else x[:, state["columns"]]

    def to_edges(self, state: State, values: Tensor, edges: int) -> Tensor:
        """Map ``[n, feature]`` ``values`` to ``[n, edges]``, 0 if unselected. Extend this to invert ``last_steps``."""
        covariate_count = self._count_covariates(state)
        values = values[:, : values.shape[1] - covariate_count]
        if "columns" not in state:
            return values
        columns = state["columns"][: values.shape[1]].to(values.device)
        feature_count = state.get("width", edges + covariate_count) - covariate_count
        return values.new_zeros(len(values), feature_count).index_copy_(1, columns, values)
