"""The models that train on a frozen bottom: ``finetune`` and ``mmoe_finetune``."""

from dataclasses import replace
from typing import Any, ClassVar, Self

import torch
from pydantic import Field, PositiveInt, PrivateAttr
from torch import Tensor

from neuromtl.configs import read_default
from neuromtl.errors import InputError
from neuromtl.fits import State, derive_seed
from neuromtl.models.base import Model, Problem, Trained
from neuromtl.models.engine import Engine
from neuromtl.models.networks.frozen_experts import FrozenBottom, train_towers
from neuromtl.models.networks.frozen_module import FrozenModule, TunedModel
from neuromtl.models.networks.mmoe import ExpertModel, MMoE, infer_architecture
from neuromtl.models.networks.module_model import ModuleModel
from neuromtl.models.networks.torch_model import Reference, TorchModel
from neuromtl.tasks import Task


def get_module_model(model: Model) -> ModuleModel | None:
    """Return the model whose ``nn.Module`` is in the states of ``model``, or None if they hold none."""
    if isinstance(model, Finetune):
        return model._tuned_model and model._tuned_model.source
    return model if isinstance(model, ModuleModel) else None


class Finetune(ExpertModel):
    """Freezes the bottom of a saved network, trains its outputs further, and adds outputs for new tasks.

    Attributes:
        network: for a pretrained run of ``model=torch``, its class, or text such as ``my_file.py:MyNetwork``.
    """

    name: ClassVar[str] = "finetune"

    network: Reference = None
    #: In a saved model, the config of the ``ModuleModel`` that was frozen.
    source: dict[str, Any] | None = Field(None, exclude=True)

    _bottom: FrozenBottom | FrozenModule = PrivateAttr()
    #: None if the source is an MMoE, whose tuned state is again that of an MMoE.
    _tuned_model: TunedModel | None = PrivateAttr(None)

    def attach_source_network(
        self, state: State, source_tasks: tuple[Task, ...], tasks: tuple[Task, ...], source: ModuleModel | None = None
    ) -> Self:
        """Return a copy that trains ``tasks`` on the network ``state``, which was trained on ``source_tasks``.

        ``source`` is the model of that network, or None for an MMoE.
        """
        if self.network is not None:
            if not isinstance(source, TorchModel):
                raise InputError("model.network is for a pretrained run of model=torch, and this is not one. Omit it.")
            source = source.attach_network(self.network)
        if isinstance(source, TorchModel) and isinstance(source.network, str):
            name = source.network.rpartition(":")[2]
            raise InputError(
                f"The pretrained run needs the code of its network, {name}, which a run does not store. Set "
                f"model.network=my_file.py:{name}, or pass pretrained=load_model(run, network={name}) in Python."
            )
        model = self._attach_source_model(source)
        indices = tuple(source_tasks.index(task) if task in source_tasks else None for task in tasks)
        model._bottom = FrozenBottom(state, indices) if source is None else FrozenModule(source, state, indices)
        return model

    def _attach_source_model(self, source: ModuleModel | None) -> Self:
        model = self.model_copy()
        model._tuned_model = None if source is None else TunedModel(source=source, batch_size=source.batch_size)
        return model

    def attach_network(self, network: Any) -> Self:
        if self.source is None:
            return super().attach_network(network)
        return self._attach_source_model(ModuleModel.build(self.source, "model.source").attach_network(network))

    def describe_for_storage(self) -> dict[str, Any]:
        config = {key: value for key, value in self.describe().items() if key != "network"}
        source = get_module_model(self)
        return config if source is None else config | {"source": source.describe_for_storage()}

    def compute_code_digest(self) -> str | None:
        source = get_module_model(self)
        return super().compute_code_digest() if source is None else source.compute_code_digest()

    @property
    def reads_series(self) -> bool:
        return self._tuned_model is not None and self._tuned_model.reads_series

    def get_per_fit_keys(self) -> tuple[str, ...]:
        return super().get_per_fit_keys() if self._tuned_model is None else ()

    def estimate_variant_bytes(self, problem: Problem, feature_count: int, itemsize: int) -> float:
        subject_count, task_count = problem.membership.shape
        if isinstance(self._bottom, FrozenModule):
            # Two copies of the scaled embeddings, those of the probes in float64, and the weights with their moments.
            return self._bottom.embedding_size * ((2 * itemsize + 8) * subject_count + 6 * itemsize * task_count)
        architecture = infer_architecture(self._bottom.state)
        towers = 6 * task_count * (architecture.hidden_size + subject_count) * architecture.tower_sizes[0]
        gates = subject_count * feature_count + 4 * self.get_batch_size() * architecture.expert_unit_count
        return itemsize * (towers + gates if self._bottom.new_tasks else towers)

    def train_variant(self, problem: Problem, engine: Engine) -> Trained:
        if isinstance(self._bottom, FrozenModule):
            return self._bottom.train(self, problem, engine)
        return train_towers(self, [self._bottom], problem, engine)

    def predict(self, state: State, x: Tensor) -> Tensor:
        if self._tuned_model is None:
            return super().predict(state, x)
        return self._tuned_model.predict(state, x)

    def weights(self, state: State, x: Tensor, membership: Tensor) -> Tensor:
        if self._tuned_model is None:
            return super().weights(state, x, membership)
        return self._tuned_model.weights(state, x, membership)


class MMoEFinetune(MMoE):
    """Trains MMoE, freezes its experts and gates, then trains the per-task MLPs further on the same subjects."""

    name: ClassVar[str] = "mmoe_finetune"

    tuning_epochs: PositiveInt = read_default("model/mmoe_finetune", "tuning_epochs")

    def estimate_variant_bytes(self, problem: Problem, feature_count: int, itemsize: int) -> float:
        output_bytes = 2 * problem.membership.numel() * self.create_architecture(1).hidden_size * itemsize
        return super().estimate_variant_bytes(problem, feature_count, itemsize) + output_bytes

    def train_variant(self, problem: Problem, engine: Engine) -> Trained:
        full = super().train_variant(problem, engine.rescale_progress(0, 0.97))
        states = [full.state(fit) for fit in range(len(problem.fits))]
        tuned = self.retrain_towers(states, problem, engine.rescale_progress(0.97, 1))
        masks = {text: mask | full.warning_masks[text] for text, mask in tuned.warning_masks.items()}
        curves = full.curves | {f"tuning_{name}": curve for name, curve in tuned.curves.items()}
        return replace(tuned, warning_masks=masks, curves=curves)

    def retrain_towers(self, states: list[State], problem: Problem, engine: Engine) -> Trained:
        fits = replace(problem.fits, seed=torch.tensor([derive_seed(seed) for seed in problem.fits.seed.tolist()]))
        settings = engine.settings.model_copy(update={"max_epochs": self.tuning_epochs})
        bottoms = [FrozenBottom(state, tuple(range(len(problem.tasks)))) for state in states]
        return train_towers(self, bottoms, replace(problem, fits=fits), replace(engine, settings=settings))
