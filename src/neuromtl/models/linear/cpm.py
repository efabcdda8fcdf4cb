"""``model=cpm``: connectome-based predictive modelling (Shen et al., 2017)."""

from collections.abc import Iterator
from typing import Annotated, ClassVar, Literal, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor

from neuromtl.components import Choices
from neuromtl.configs import read_default
from neuromtl.fits import State
from neuromtl.kernels.algebra import CACHED_VALUES
from neuromtl.models.base import FeatureMatrix, FeatureSetModel, Problem, Trained
from neuromtl.models.engine import Engine
from neuromtl.models.linear.base import LinearModel, iter_training_sets
from neuromtl.models.linear.edge_screening import Candidates, assign_cells, screen_edges

NO_EDGES_WARNING = "found no edge below model.threshold in some task, and predicted its training mean"
#: The maximum number of training sets that are screened together, and of the cells into which they divide the subjects.
MAX_SCREENED_SETS = 16
#: Edges are summed for this many subjects at a time on a CPU, so that their values stay in the cache.
SUBJECT_BLOCK_SIZE = 128


def compute_critical_correlation(threshold: float, subject_count: int) -> float:
    """Return the absolute Pearson r whose two-sided p-value is ``threshold``; infinity for fewer than 3 subjects."""
    if subject_count < 3:
        return np.inf
    from scipy.special import stdtrit

    t = -stdtrit(subject_count - 2, threshold / 2)
    return float(t / np.hypot(t, (subject_count - 2) ** 0.5))


def _regress_on_strengths(strengths: Tensor, train: Tensor, test: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """Return the ``[threshold, permutation, 2]`` least squares slopes, and the centred outputs at the indices ``test``.

    ``strengths`` is ``[threshold, permutation, 2, subject]``, and ``y`` the centred targets at the indices ``train``.
    """
    slopes = y.new_empty(strengths.shape[:3])
    outputs = y.new_empty(*strengths.shape[:2], len(test))
    batch_size = max(1, CACHED_VALUES // strengths[:, 0].numel()) if y.is_cpu else len(y)
    for start in range(0, len(y), batch_size):
        batch = slice(start, start + batch_size)
        values = strengths[:, batch]
        train_values, test_values = (
            values.gather(3, rows.expand(*values.shape[:3], -1)).double() for rows in (train, test)
        )
        means = train_values.mean(3, keepdim=True)
        train_values -= means
        # The pseudoinverse gives an empty network a slope of 0.
        inverse = torch.linalg.pinv(train_values @ train_values.mT, hermitian=True, rtol=1e-10)
        slopes[:, batch] = (inverse @ (train_values @ y[batch, :, None]))[..., 0]
        outputs[:, batch] = test_values.sub_(means).mul_(slopes[:, batch, :, None]).sum(2)
    return slopes, outputs


class NetworkFits:
    """One task's CPM fits at all critical correlations ``limits``, on ``train`` with ``[permutation, train]`` ``y``.

    Attributes:
        signs: ``[threshold, edge]``, for the first permutation: the sign of r for a selected edge, otherwise 0.
        scores: ``[threshold, permutation, test]`` predictions for the subject indices ``test``.
        slopes: ``[threshold, permutation, 2]`` coefficients of the summed positive and the summed negative edges.
    """

    def __init__(
        self,
        matrix: FeatureMatrix,
        train: Tensor,
        test: Tensor,
        y: Tensor,
        candidates: Candidates,
        limits: list[float],
        networks: str,
    ) -> None:
        device = matrix.base.device
        self.target_means = y.mean(1)
        y = (y - self.target_means[:, None]).to(device)
        self.edge_means, (permutation, edge), r = candidates
        self.signs = self.edge_means.new_zeros(len(limits), matrix.feature_count)
        # Any centring keeps the sums precise, and they are centred again, so all training sets can reuse the first's.
        cache = matrix.derived_cache if matrix.is_shared else {}
        blocks = []
        x = matrix.values()
        for index, block in enumerate(x.split(SUBJECT_BLOCK_SIZE if x.is_cpu else len(x))):
            if ("by edge", index) not in cache:
                cache["by edge", index] = (block - self.edge_means).T.contiguous()
            blocks.append(cache["by edge", index])
        # Few edges are selected, so summing them by index is faster than a product with masks.
        bag, order = (2 * permutation + (r < 0)).sort(stable=True)
        edge = edge[order]
        r = r[order]
        magnitude = {"both": r.abs(), "positive": r, "negative": -r}[networks]
        edges = []
        bags = []
        for index, (signs, limit) in enumerate(zip(self.signs, limits, strict=True)):
            keep_mask = magnitude > limit
            edges.append(edge[keep_mask])
            bags.append(bag[keep_mask] + 2 * len(y) * index)
            first_permutation_mask = keep_mask & (bag < 2)
            signs[edge[first_permutation_mask]] = r[first_permutation_mask].sign()
        edge = torch.cat(edges)
        starts = torch.searchsorted(torch.cat(bags), torch.arange(2 * len(y) * len(limits), device=device).int())
        strengths = torch.cat([F.embedding_bag(edge, block, starts, mode="sum") for block in blocks], 1)
        strengths = strengths.view(len(limits), len(y), 2, -1)
        self.slopes, scores = _regress_on_strengths(strengths, train.to(device), test.to(device), y)
        self.scores = scores.cpu().add_(self.target_means[:, None])

    def get_state(self, threshold_index: int) -> State:
        """Return the first permutation's ``weights`` and ``signs`` (both ``[edge]``) and its ``intercept``."""
        signs = self.signs[threshold_index].cpu()
        weights = self.slopes[threshold_index, 0].cpu() @ torch.stack([signs > 0, signs < 0]).double()
        intercept = self.target_means[0] - weights @ self.edge_means.double().cpu()
        return {"weights": weights, "intercept": intercept, "signs": signs.to(torch.int8)}


class TrainingSetFits(NamedTuple):
    """The fits on one split and feature matrix. Each fit has an index into ``permutations`` and ``thresholds``."""

    matrix: FeatureMatrix
    split: int
    fit_indices: Tensor
    permutations: Tensor
    permutation_index: Tensor
    thresholds: Tensor
    threshold_index: Tensor


def _group_training_sets(problem: Problem, engine: Engine) -> list[list[TrainingSetFits]]:
    """Return runs of training sets that have the same feature matrix and permutations, to be screened together."""
    groups: list[list[TrainingSetFits]] = []
    for matrix, split, fit_indices in iter_training_sets(problem, engine.rescale_progress(0, 0)):
        permutations, permutation_index = problem.fits.permutation_index[fit_indices].unique(return_inverse=True)
        if not groups or groups[-1][0].matrix is not matrix or not groups[-1][0].permutations.equal(permutations):
            groups.append([])
        train_masks = problem.fits.splits.train[[split, *(other.split for other in groups[-1])]]
        if max(len(train_masks), len(assign_cells(train_masks).unique())) > MAX_SCREENED_SETS:
            groups.append([])
        thresholds = problem.fits.settings["threshold"][fit_indices].unique(return_inverse=True)
        groups[-1].append(TrainingSetFits(matrix, split, fit_indices, permutations, permutation_index, *thresholds))
    return groups


class CPM(LinearModel, FeatureSetModel):
    """Least squares on the summed edges that correlate positively, and negatively, with the training targets.

    Attributes:
        threshold: an edge joins a network if its correlation's two-sided p-value is below this.
        networks: ``both`` fits a slope for each, and ``positive`` or ``negative`` uses only that network.
    """

    name: ClassVar[str] = "cpm"
    separable: ClassVar[bool] = True
    tunable: ClassVar[tuple[str, ...]] = ("threshold",)

    threshold: Choices[Annotated[float, Field(gt=0, le=1)]] = read_default("model/cpm", "threshold")
    networks: Literal["both", "positive", "negative"] = read_default("model/cpm", "networks")

    def bytes_per_fit(self, problem: Problem, width: int, itemsize: int) -> float:
        # Scores, plus the network strengths and edge indices of the current training set.
        edge_fraction = max(point["threshold"] for point in self.grid())
        return 16 * int(problem.membership.sum()) + 32 * len(problem.membership) + 64 * width * edge_fraction

    def train(self, problem: Problem, engine: Engine) -> Trained:
        fits = problem.fits
        scores = problem.create_empty_scores()
        empty_mask = torch.zeros(len(fits), dtype=torch.bool)
        task_states: dict[int, list[State]] = {}
        groups = _group_training_sets(problem, engine)
        for group_index, group in enumerate(groups):
            for task in range(len(problem.tasks)):
                for training_set, prediction_indices, result in self._fit_group(problem, group, task):
                    fit_indices = training_set.fit_indices
                    threshold_index = training_set.threshold_index
                    is_unpermuted = fits.permutation_index[fit_indices] == 0
                    fit_scores = result.scores[threshold_index, training_set.permutation_index]
                    scores[fit_indices[:, None], prediction_indices] = fit_scores
                    empty_mask[fit_indices] |= is_unpermuted & ~result.signs.any(1).cpu()[threshold_index]
                    # A study never requests the state of an inner or a permuted fit.
                    if fits.splits[training_set.split].role != "inner":
                        for fit, index in zip(fit_indices[is_unpermuted], threshold_index[is_unpermuted], strict=True):
                            task_states.setdefault(int(fit), []).append(result.get_state(int(index)))
            engine.progress((group_index + 1) / len(groups))

        def get_state(fit: int) -> State:
            return {key: torch.stack([state[key] for state in task_states[fit]]) for key in task_states[fit][0]}

        return Trained(scores, get_state, {NO_EDGES_WARNING: empty_mask})

    def _fit_group(
        self, problem: Problem, group: list[TrainingSetFits], task: int
    ) -> Iterator[tuple[TrainingSetFits, Tensor, NetworkFits]]:
        """Yield each training set of ``group``, the indices of its predictions for ``task``, and its fits."""
        matrix = group[0].matrix
        y = problem.targets[group[0].permutations, :, task]
        train_masks = problem.fits.splits.train[[item.split for item in group]] & problem.membership[:, task]
        limits = [
            [compute_critical_correlation(threshold, int(mask.sum())) for threshold in item.thresholds.tolist()]
            for item, mask in zip(group, train_masks, strict=True)
        ]
        screened = screen_edges(matrix.values(), y, train_masks, torch.tensor(list(map(min, limits)), dtype=y.dtype))
        for training_set, mask, candidates, set_limits in zip(group, train_masks, screened, limits, strict=True):
            test_subject, test_task = problem.get_prediction_indices(training_set.split)
            indices = (test_task == task).nonzero()[:, 0]
            train = mask.nonzero()[:, 0]
            result = NetworkFits(
                matrix, train, test_subject[indices], y[:, train], candidates, set_limits, self.networks
            )
            yield training_set, indices, result

    def get_feature_sets(self, state: State) -> dict[str, Tensor]:
        return {"positive": state["signs"] > 0, "negative": state["signs"] < 0}
