"""Fine-tuning of any ``nn.Module``: a linear correction to its outputs, learned from the input of its head.

A tuned state is the source's, plus ``head``: one affine map of the embedding, which is the head's input followed by the
source's outputs. Tuning again changes only that map.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial

import torch
from torch import Tensor, nn

from neuromtl.data.series import Series
from neuromtl.errors import InputError
from neuromtl.fits import State
from neuromtl.models.base import FeatureMatrix, Problem, Trained
from neuromtl.models.engine import Engine
from neuromtl.models.networks.inputs import InputKind, SeriesInputs
from neuromtl.models.networks.mmoe import ExpertModel
from neuromtl.models.networks.module_model import ModuleModel
from neuromtl.models.networks.module_training import train_modules
from neuromtl.models.networks.specification import CPU, NetworkSpecification, use_default_dtype
from neuromtl.models.probes import create_probes, score_probe_outputs

#: Centred inputs cannot shift the mean output, so the bias has this factor to follow a new prevalence in few steps.
BIAS_FACTOR = 10


def find_head(network: nn.Module) -> nn.Module:
    """Return the submodule ``head``, else the last child with parameters, else ``network`` itself."""
    children = {name: child for name, child in network.named_children() if list(child.parameters())}
    return children.get("head", [network, *children.values()][-1])


class Embedder(nn.Module):
    """Returns the flattened input of the head of ``network``, followed by the outputs of ``network``, in float64."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, x: Tensor) -> Tensor:
        head_inputs: list[Tensor] = []

        def record_input(module: nn.Module, arguments: tuple[object, ...]) -> None:
            if not head_inputs:
                # A copy, since the head may change its input in place.
                head_inputs.extend(value.clone() for value in arguments if isinstance(value, Tensor))

        # A container such as ModuleList is never called, but its members are.
        handles = [part.register_forward_pre_hook(record_input) for part in find_head(self.network).modules()]
        try:
            outputs = self.network(x)
        finally:
            for handle in handles:
                handle.remove()
        if not head_inputs or any(value.shape[:1] != x.shape[:1] for value in head_inputs):
            raise InputError(
                f"The head of {type(self.network).__name__} got positional inputs of shapes "
                f"{[list(value.shape) for value in head_inputs]} for {len(x)} subjects; fine-tuning expects "
                "[subject, ...]. Name the submodule that maps each subject's embedding to the outputs self.head."
            )
        return torch.cat([value.reshape(len(x), -1).double() for value in (*head_inputs, outputs)], 1)


class TunedNetwork(nn.Module):
    def __init__(self, network: nn.Module, head: State) -> None:
        super().__init__()
        self.embedder = Embedder(network)
        self.head = head

    def forward(self, x: Tensor) -> Tensor:
        return apply_head(self.head, self.embedder(x))


def apply_head(head: State, embeddings: Tensor) -> Tensor:
    return embeddings @ head["weight"].to(embeddings).T + head["bias"].to(embeddings)


class TunedModel(ModuleModel):
    """Gives ``predict`` and ``weights`` for the tuned states of the model ``source``."""

    source: ModuleModel

    @property
    def input_kind(self) -> InputKind:
        return self.source.input_kind

    def restore_network(self, state: State, device: torch.device) -> nn.Module:
        return TunedNetwork(self.source.restore_network(state, device), state["head"])


class Correction(nn.Module):
    """Maps a scaled embedding, followed by each task's initial output, to that output plus a linear term from zero."""

    def __init__(self, input_size: int, output_count: int, dropout: float) -> None:
        super().__init__()
        self.sizes = [input_size - output_count, output_count]
        self.dropout = nn.Dropout(dropout)
        self.weight = nn.Parameter(torch.zeros(output_count, self.sizes[0]))
        self.bias = nn.Parameter(torch.zeros(output_count))

    def forward(self, x: Tensor) -> Tensor:
        embeddings, initial_outputs = x.split(self.sizes, 1)
        return initial_outputs + self.dropout(embeddings) @ self.weight.T + BIAS_FACTOR * self.bias


class FrozenModule:
    """The network ``state`` of the model ``source``, and each task's index in it, or None for a new task."""

    def __init__(self, source: ModuleModel, state: State, source_indices: tuple[int | None, ...]) -> None:
        self.source = source
        self.state = state
        self.embedder = Embedder(source.restore_network(state, CPU))
        self._cached_pair: tuple[Tensor | Series, Tensor] | None = None
        like = state["check_outputs"]
        example = source.create_specification(state["parameters"]).create_example(tuple(state["shape"]), 3, like.dtype)
        with use_default_dtype(like.dtype):
            self.embedding_size = self.embedder(example).shape[1]
        output_count = like.shape[1]
        self.input_size = self.embedding_size - output_count
        selection = nn.functional.pad(torch.eye(output_count, dtype=torch.float64), (self.input_size, 0))
        head = state.get("head", {"weight": selection, "bias": selection.new_zeros(output_count)})
        self.initial_head = {
            name: torch.stack([values[0] * 0 if index is None else values[index] for index in source_indices])
            for name, values in head.items()
        }

    def compute_embeddings(self, x: Tensor | Series) -> Tensor:
        """Return ``[subject, embedding]`` values on the CPU."""
        device = CPU if isinstance(x, Series) else x.device
        return self.source.apply_network(self.embedder.to(device), self.state, x).cpu()

    def _get_cohort_embeddings(self, problem: Problem, matrix_index: int) -> Tensor:
        x = problem.series if problem.series is not None else problem.matrices[matrix_index].values()
        if self._cached_pair is None or self._cached_pair[0] is not x:
            self._cached_pair = x, self.compute_embeddings(x)
        return self._cached_pair[1]

    def _learn_inputs(self, problem: Problem, matrix_index: int, split_index: int) -> tuple[Tensor, State]:
        """Return the input of ``Correction``, and the ``mean``, ``scale`` and initial ``bias`` that it results from."""
        embeddings = self._get_cohort_embeddings(problem, matrix_index)
        train_mask = problem.fits.splits.train[split_index]
        x = embeddings[:, : self.input_size]
        mean = x[train_mask].mean(0)
        # One scale for all units, since a unit that is rarely active in training has an SD near zero.
        scale = float((x[train_mask] - mean).square().mean().sqrt()) or 1.0
        outputs = apply_head(self.initial_head, embeddings)
        # A continuous output is a z-score, and the new training set has another mean than the source's.
        is_continuous = torch.tensor([not task.kind.is_classification for task in problem.tasks])
        observed_mask = problem.membership & train_mask[:, None] & is_continuous
        shift = outputs.where(observed_mask, torch.nan).nanmean(0).nan_to_num(0)
        scaling = {"mean": mean, "scale": scale, "bias": self.initial_head["bias"] - shift}
        return torch.cat([(x - mean) / scale, outputs - shift], 1), scaling

    def train(self, model: ExpertModel, problem: Problem, engine: Engine) -> Trained:
        """Train a ``Correction`` for each fit of ``problem``, with the settings of the variant ``model``."""
        fits = problem.fits
        pairs, input_indices = torch.stack([fits.matrix, fits.split], 1).unique(dim=0, return_inverse=True)
        matrices = []
        scalings = []
        for matrix_index, split_index in pairs.tolist():
            x, scaling = self._learn_inputs(problem, matrix_index, split_index)
            matrices.append(FeatureMatrix(x.to(engine.device, engine.dtype)))
            scalings.append(scaling)
        specification = NetworkSpecification(model.name, partial(Correction, dropout=model.dropout))  # type: ignore[arg-type]
        embedded = replace(problem, matrices=matrices, fits=replace(fits, matrix=input_indices), series=None)
        trained = train_modules(model, specification, embedded, engine)

        def get_state(fit: int) -> State:
            tuned = trained.state(fit)
            scaling = scalings[int(input_indices[fit])]
            weight = tuned["network"]["weight"].double() / scaling["scale"]
            padded_weight = nn.functional.pad(weight, (0, self.embedding_size - self.input_size))
            bias = scaling["bias"] + BIAS_FACTOR * tuned["network"]["bias"].double() - weight @ scaling["mean"]
            head = {"weight": self.initial_head["weight"] + padded_weight, "bias": bias}
            return self.state | {"head": head} | {name: tuned[name] for name in ("target_mean", "target_scale")}

        return replace(trained, state=get_state, probe_scores=self._score_probes(problem, get_state))

    def _score_probes(self, problem: Problem, get_state: Callable[[int], State]) -> Tensor:
        """Return ``Trained.probe_scores``. Probes are made from the network's inputs, not from its embeddings."""
        fits = problem.fits

        @cache
        def embed_probes(matrix_index: int, split_index: int, subject_indices: tuple[int, ...]) -> Tensor:
            split = fits.splits[split_index]
            rows = torch.tensor(subject_indices, dtype=torch.long)
            if problem.series is None:
                matrix = problem.matrices[matrix_index]
                x = matrix.values()
                return self.compute_embeddings(create_probes(matrix, split, x[rows.to(x.device)], split.seed))
            like = self.state["check_outputs"]
            inputs = SeriesInputs(problem.series, self.state["shape"][0], like)
            generator = torch.Generator().manual_seed(split.seed)
            blocks = rows.tensor_split(max(1, len(rows) // max(2, self.source.get_batch_size())))
            with use_default_dtype(like.dtype):
                return torch.cat([self.embedder(inputs.create_probes(block, rows, generator)) for block in blocks])

        def create_scorer(fit: int) -> Callable[[Tensor], Tensor]:
            state = get_state(fit)

            def score_rows(rows: Tensor) -> Tensor:
                embeddings = embed_probes(int(fits.matrix[fit]), int(fits.split[fit]), tuple(rows.tolist()))
                return apply_head(state["head"], embeddings) * state["target_scale"] + state["target_mean"]

            return score_rows

        return score_probe_outputs(problem, problem.membership, create_scorer)
