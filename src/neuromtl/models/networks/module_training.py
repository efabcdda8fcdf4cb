"""Training of a problem's fits for any ``nn.Module``: their inputs, and their division into stacks."""

import warnings
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import cache

import torch
from torch import Tensor, nn

from neuromtl.data.series_windows import select_window_length
from neuromtl.data.views.connectivity import get_region_count
from neuromtl.errors import InputError
from neuromtl.fits import State
from neuromtl.models.base import FeatureMatrix, Problem, Trained
from neuromtl.models.engine import Engine
from neuromtl.models.networks.base import NetworkModel
from neuromtl.models.networks.batched_training import TrainingTargets
from neuromtl.models.networks.fit_groups import Member, ModuleFits, SingleFit, StackedFits, TrainingContext
from neuromtl.models.networks.inputs import FeatureInputs, Inputs, SeriesInputs
from neuromtl.models.networks.profiling import NetworkProfile, find_batching_error, profile_network
from neuromtl.models.networks.specification import NetworkSpecification, use_default_dtype
from neuromtl.models.probes import score_probe_outputs
from neuromtl.models.scaling import compute_column_scales

#: On a CPU, stacking saves Python's overhead, which matters only below this many bytes of weights and activations.
MAX_CPU_FIT_BYTES = 4 << 20
#: A larger stack leaves a CPU's cache, and one of fewer fits does not repay the overhead of ``vmap``.
MAX_CPU_STACK_BYTES = 24 << 20
MIN_CPU_STACK_SIZE = 3
#: The peak memory of a step, as a multiple of the activations that its backward pass keeps.
ACTIVATION_FACTOR = 2
DIVERGENCE_WARNING = "diverged in inner folds, and were scored as constant"


def get_input_shape(specification: NetworkSpecification, problem: Problem, fit: int) -> tuple[int, ...]:
    """Return the shape of one subject's input in ``fit``."""
    fits = problem.fits
    matrix = problem.matrices[int(fits.matrix[fit])]
    if specification.input == "vector":
        return (matrix.feature_count,)
    if specification.input == "matrix":
        return (get_region_count(matrix.base.shape[1]),) * 2
    assert problem.series is not None
    lengths = problem.series.lengths[fits.splits.train[fits.split[fit]].numpy()]
    return specification.volumes or select_window_length(lengths), problem.series.region_count


def estimate_module_bytes(
    model: NetworkModel, specification: NetworkSpecification, problem: Problem, itemsize: int
) -> float:
    """Return the memory of one fit of the variant ``model``, as if all fits were in one stack.

    Unstacked fits hold activations one at a time, but they gain no speed from a larger batch of fits.
    """
    shape = max(get_input_shape(specification, problem, fit) for fit in problem.fits.find_distinct_inputs())
    profile = profile_network(specification, shape, len(problem.tasks), problem.matrices[0].base.dtype)
    feature_bytes = 0
    if specification.input != "series" and (len(problem.matrices) > 1 or problem.matrices[0].columns is not None):
        feature_bytes = 2 * len(problem.membership) * itemsize * (shape[0] if len(shape) == 1 else shape[0] ** 2 // 2)
    return _estimate_training_bytes(model, profile, problem) + feature_bytes


def _estimate_training_bytes(model: NetworkModel, profile: NetworkProfile, problem: Problem) -> int:
    subject_count, task_count = problem.membership.shape
    # Weights, two moments and a gradient; the best epoch's weights; and for UPGrad, a float64 Jacobian.
    copy_count = 4 + (model.patience is not None) + 4 * task_count * (model.task_weighting == "upgrad")
    activation_bytes = ACTIVATION_FACTOR * min(model.get_batch_size(), subject_count) * profile.subject_bytes
    return copy_count * profile.weight_bytes + activation_bytes + 32 * subject_count * task_count


@cache
def _warn_once(message: str) -> None:
    """Python would repeat the warning for each batch of fits, since every Trainer resets the warning filters."""
    warnings.warn(message, stacklevel=2)


def train_modules(
    model: NetworkModel, specification: NetworkSpecification, problem: Problem, engine: Engine
) -> Trained:
    """Train the variant ``model`` with the network ``specification`` on each fit of ``problem``."""
    module = model.create_module()
    module.prepare_for_study(problem.tasks)
    module.to(engine.device)
    targets = TrainingTargets.from_problem(problem, model.get_task_weights(problem.tasks), engine)
    context = TrainingContext(model, model.get_batch_size(), module.compute_subject_losses, targets, engine)
    planner = _GroupPlanner(model, specification, problem, context)
    if (fit_bytes := _estimate_training_bytes(model, planner.profile, problem)) > engine.total_memory:
        _warn_once(
            f"One fit of {specification.name} with model.batch_size={context.batch_size} needs about "
            f"{fit_bytes / 1e9:.2g} GB, so the study may exceed memory_gb={engine.total_memory / 1e9:.3g}. "
            "Lower model.batch_size, use a smaller network, or raise memory_gb."
        )
    groups = planner.create_groups()
    scores, curves = model.train_groups(module, groups, targets, problem, engine)
    diverged_mask = _replace_diverged_scores(scores, specification, problem, targets)
    networks = {
        fit: group.get_network(position) for group in groups for position, fit in enumerate(group.fit_indices.tolist())
    }
    probe_scores = planner.score_series_probes(networks) if specification.input == "series" else None
    states = planner.input_states
    shapes = planner.shapes

    def get_state(fit: int) -> State:
        state = specification.save(networks[fit], shapes[fit], int(problem.fits.seed[fit]), engine.dtype)
        state["network"] = {name: tensor.clone() for name, tensor in state["network"].items()}
        return {**state, **states[fit], "target_mean": targets.mean[fit], "target_scale": targets.scale[fit]}

    # This raises if a test subject's output is random, or depends on the others in its batch.
    specification.restore(get_state(int((~diverged_mask).int().argmax())))
    return Trained(scores, get_state, {DIVERGENCE_WARNING: diverged_mask}, curves, probe_scores=probe_scores)


def _replace_diverged_scores(
    scores: Tensor, specification: NetworkSpecification, problem: Problem, targets: TrainingTargets
) -> Tensor:
    """Make the ``scores`` of diverged inner fits constant, and return their mask. Raise for any other such fit."""
    fits = problem.fits
    counts = (fits.splits.test * problem.membership.sum(1)).sum(1)[fits.split]
    diverged_mask = scores.isfinite().sum(1) < counts
    for fit in diverged_mask.nonzero()[:, 0].tolist():
        split_index = int(fits.split[fit])
        if fits.splits[split_index].role != "inner":
            raise InputError(
                f"{specification.name} has outputs that are not finite after training. Lower model.learning_rate, or "
                "set model.standardize=true or trainer.gradient_clip_val=1."
            )
        scores[fit, : counts[fit]] = targets.mean[fit, problem.get_prediction_indices(split_index)[1]]
    return diverged_mask


class _GroupPlanner:
    """Creates the networks and inputs of a problem's fits, stacked where that is possible and faster."""

    def __init__(
        self, model: NetworkModel, specification: NetworkSpecification, problem: Problem, context: TrainingContext
    ) -> None:
        self.model = model
        self.specification = specification
        self.problem = problem
        self.context = context
        self.engine = context.engine
        fits = problem.fits
        self.shapes = [get_input_shape(specification, problem, fit) for fit in range(len(fits))]
        self.profile = profile_network(specification, max(self.shapes), len(problem.tasks), self.engine.dtype)
        self.get_features = cache(lambda index: _read_features(problem.matrices[index], specification))
        self.input_states = self._learn_input_states()
        self.series_inputs: dict[int, SeriesInputs] = {}
        self.members = []
        for fit, seed in enumerate(fits.seed.tolist()):
            rows = fits.splits.train[fits.split[fit]].nonzero()[:, 0]
            skipped_count = self.profile.has_batch_norm and len(rows) % context.batch_size == 1
            self.members.append(Member(fit, seed, rows, len(rows) - skipped_count))

    def _learn_input_states(self) -> list[State]:
        fits = self.problem.fits
        kind = self.specification.input

        @cache
        def learn_state(matrix_index: int, split_index: int) -> State:
            state: State = {}
            matrix = self.problem.matrices[matrix_index]
            if kind == "matrix" and matrix.columns is not None:
                state["columns"] = matrix.columns
            if kind != "series" and self.specification.standardize:
                x = self.get_features(matrix_index)
                state["mean"], state["scale"] = compute_column_scales(x[fits.splits.train[split_index].to(x.device)])
            return state

        return list(map(learn_state, fits.matrix.tolist(), fits.split.tolist()))

    def _create_network(self, fit: int, seed: int) -> nn.Module:
        return self.specification.create(self.shapes[fit], len(self.problem.tasks), seed, self.engine.dtype)

    def _create_inputs(self, fit_indices: list[int]) -> Inputs:
        if self.specification.input == "series":
            return self._get_series_inputs(fit_indices[0])
        matrices = [self.get_features(int(self.problem.fits.matrix[fit])) for fit in fit_indices]
        return FeatureInputs(matrices, [self.input_states[fit] for fit in fit_indices], self.specification.input)

    def _get_series_inputs(self, fit: int) -> SeriesInputs:
        assert self.problem.series is not None
        length = self.shapes[fit][0]
        if length not in self.series_inputs:
            max_bytes = self.engine.memory / 2 / len(set(self.shapes))
            like = self.problem.matrices[0].base
            self.series_inputs[length] = SeriesInputs(self.problem.series, length, like, max_bytes)
        return self.series_inputs[length]

    def _create_stack(self, members: list[Member], context: TrainingContext) -> StackedFits:
        networks = [self._create_network(member.index, member.seed) for member in members]
        return StackedFits(networks, members, self._create_inputs([member.index for member in members]), context)

    def _find_batching_error(self) -> str | None:
        """Return why the fits cannot be stacked, from one step of two trial networks, or None."""
        if self.model.task_weighting == "upgrad" or self.engine.settings.precision == "16-mixed":
            return "task_weighting=upgrad and precision=16-mixed train one fit at a time"
        members = [replace(self.members[0], seed=seed, epoch_size=2) for seed in range(2)]
        stack = self._create_stack(members, replace(self.context, batch_size=2))

        def run_trial() -> None:
            stack.train_epoch(0, torch.ones(2))
            with torch.no_grad():
                stack.predict(members[0].rows[:2].expand(2, -1).to(self.engine.device))

        return find_batching_error(stack.networks, run_trial)

    def _select_stack_sizes(self) -> tuple[int, int]:
        """Return the smallest and largest number of fits in a stack."""
        fit_count = len(self.members)
        min_size, max_size = 2, fit_count
        if self.model.batch_fits is False:
            return min_size, 1
        if self.engine.device.type == "cuda":
            # Even a stack of one gains from a CUDA graph.
            min_size = 1
        elif self.model.batch_fits == "auto":
            batch_size = min(self.context.batch_size, len(self.members[0].rows))
            fit_bytes = self.profile.weight_bytes + batch_size * self.profile.subject_bytes
            min_size = MIN_CPU_STACK_SIZE
            max_size = min(fit_count, MAX_CPU_STACK_BYTES // fit_bytes) if fit_bytes <= MAX_CPU_FIT_BYTES else 1
        if max_size < min_size:
            return min_size, 1
        if (reason := self._find_batching_error()) is None:
            return min_size, max_size
        if self.model.batch_fits is True:
            raise InputError(f"model.batch_fits=true, but {self.specification.name} cannot be batched: {reason}.")
        return 2, 1

    def create_groups(self) -> list[ModuleFits]:
        min_size, max_size = self._select_stack_sizes()
        compatible = defaultdict(list)
        for member in sorted(self.members, key=lambda member: member.epoch_size):
            compatible[self.shapes[member.index], -(-member.epoch_size // self.context.batch_size)].append(member)
        groups: list[ModuleFits] = []
        for members in compatible.values():
            for indices in torch.arange(len(members)).tensor_split(-(-len(members) // max_size)):
                part = [members[index] for index in indices]
                if len(part) >= min_size:
                    stack = self._create_stack(part, self.context)
                    stack.enable_cuda_graphs()
                    groups.append(stack)
                    continue
                for member in part:
                    network = self._create_network(member.index, member.seed)
                    groups.append(SingleFit(network, member, self._create_inputs([member.index]), self.context))
        self.get_features.cache_clear()
        return groups

    @torch.no_grad()
    def score_series_probes(self, networks: dict[int, nn.Module]) -> Tensor:
        """Return ``Trained.probe_scores`` from surrogate series, since series have no columns to shuffle."""
        targets = self.context.targets

        def create_scorer(fit: int) -> Callable[[Tensor], Tensor]:
            inputs = self._get_series_inputs(fit)
            generator = torch.Generator().manual_seed(self.members[fit].seed)

            def score_rows(rows: Tensor) -> Tensor:
                block_count = min(-(-len(rows) // self.context.batch_size), len(rows) // 2)
                blocks = rows.tensor_split(max(1, block_count))
                outputs = torch.cat(
                    [networks[fit].eval()(inputs.create_probes(part, rows, generator)) for part in blocks]
                )
                return outputs.double().cpu() * targets.scale[fit] + targets.mean[fit]

            return score_rows

        with use_default_dtype(self.engine.dtype):
            return score_probe_outputs(self.problem, self.problem.membership, create_scorer)


def _read_features(matrix: FeatureMatrix, specification: NetworkSpecification) -> Tensor:
    """Return the ``[subject, feature]`` values; for matrices, with a column of zeros for each unselected edge."""
    if specification.input == "vector" or matrix.columns is None:
        return matrix.values()
    return scatter_columns(matrix.values(), matrix.columns, matrix.base.shape[1])


def scatter_columns(x: Tensor, columns: Tensor, column_count: int) -> Tensor:
    return x.new_zeros(len(x), column_count).index_copy(1, columns.to(x.device), x)
