"""The settings with which any network is optimised, in a study or under the user's Trainer."""

import math
from collections.abc import Iterable, Sequence
from typing import Annotated, Any, Literal, Self

import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat, model_validator
from torch import Tensor

from neuromtl.components import Choices, Settings
from neuromtl.configs import read_default
from neuromtl.errors import InputError
from neuromtl.tasks import Task

DEFAULTS = "model/_network"
#: The fraction of the epochs over which ``warmup_cosine`` raises the learning rate.
WARMUP_FRACTION = 0.1


class TrainingControls(Settings):
    """The optimizer, its schedule, mixup and the weighting of tasks. The methods need one value for each key."""

    optimizer: Literal["adam", "adamw", "sgd"] = read_default(DEFAULTS, "optimizer")
    learning_rate: Choices[PositiveFloat] = read_default(DEFAULTS, "learning_rate")
    weight_decay: Choices[NonNegativeFloat] = read_default(DEFAULTS, "weight_decay")
    momentum: Annotated[float, Field(ge=0, lt=1)] = read_default(DEFAULTS, "momentum")
    scheduler: Literal["none", "cosine", "linear", "step", "warmup_cosine"] = read_default(DEFAULTS, "scheduler")
    mixup: Choices[NonNegativeFloat] = read_default(DEFAULTS, "mixup")
    task_weighting: Literal["equal", "fixed", "uncertainty", "upgrad"] = read_default(DEFAULTS, "task_weighting")
    task_weights: dict[str, PositiveFloat] | None = None

    @model_validator(mode="after")
    def _check_task_weights(self) -> Self:
        if self.task_weighting == "fixed" and not self.task_weights:
            raise ValueError("task_weighting=fixed needs task_weights, as in 'model.task_weights={asd:2}'")
        return self

    def get_task_weights(self, tasks: Sequence[Task]) -> Tensor:
        """Return the ``[task]`` factors of the losses; raise ``InputError`` if ``task_weights`` names another task."""
        weights = self.task_weights or {}
        names = dict.fromkeys(task.name for task in tasks)
        if unknown := [name for name in weights if name not in names]:
            raise InputError(f"model.task_weights names {unknown[0]!r}; expected one of the tasks: {', '.join(names)}.")
        return torch.tensor([weights.get(task.name, 1.0) for task in tasks], dtype=torch.float64)

    def create_optimizer(
        self, weights: Iterable[Tensor], undecayed_weights: Iterable[Tensor], **options: Any
    ) -> torch.optim.Optimizer:
        """Return the optimizer of ``weights`` and ``undecayed_weights``. ``options`` go to its constructor."""
        groups: list[dict[str, Any]] = [{"params": list(weights)}]
        if undecayed := list(undecayed_weights):
            groups.append({"params": undecayed, "weight_decay": 0.0})
        options = {"lr": self.learning_rate, "weight_decay": self.weight_decay, **options}
        if self.optimizer == "sgd":
            options.pop("capturable", None)
            return torch.optim.SGD(groups, momentum=self.momentum, **options)
        return (torch.optim.AdamW if self.optimizer == "adamw" else torch.optim.Adam)(groups, **options)

    def compute_rate_factor(self, epoch: int, epoch_count: int) -> float:
        """Return the multiple of ``learning_rate`` that ``scheduler`` gives the zero-based ``epoch``."""
        if self.scheduler == "none":
            return 1.0
        if self.scheduler == "linear":
            return 1 - epoch / epoch_count
        if self.scheduler == "step":
            return 0.1 ** (epoch // math.ceil(epoch_count / 3))
        warmup_count = math.ceil(WARMUP_FRACTION * epoch_count) if self.scheduler == "warmup_cosine" else 0
        if epoch < warmup_count:
            return (epoch + 1) / (warmup_count + 1)
        return (1 + math.cos(math.pi * (epoch - warmup_count) / max(1, epoch_count - warmup_count))) / 2
