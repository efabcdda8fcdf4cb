"""The execution environment of training: device, precision and memory budget."""

import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from math import inf
from typing import TYPE_CHECKING, Literal, Self

import torch
from pydantic import PositiveFloat, PositiveInt

from neuromtl.components import Settings
from neuromtl.configs import read_default
from neuromtl.errors import InputError
from neuromtl.kernels.gpu import detect_device_error

if TYPE_CHECKING:
    import lightning.pytorch as pl

CPU_MEMORY_GB = 3.0
GPU_MEMORY_FRACTION = 0.8


class TrainerSettings(Settings):
    """The arguments of Lightning's Trainer that apply to independent fits."""

    max_epochs: PositiveInt = read_default("trainer/default", "max_epochs")
    precision: Literal[64, "64", "64-true", 32, "32", "32-true", "bf16-mixed", "16-mixed"] = read_default(
        "trainer/default", "precision"
    )
    accelerator: Literal["auto", "cpu", "gpu", "cuda"] = read_default("trainer/default", "accelerator")
    devices: PositiveInt | tuple[int, ...] | Literal["auto"] = read_default("trainer/default", "devices")
    gradient_clip_val: PositiveFloat | None = None
    enable_progress_bar: bool = read_default("trainer/default", "enable_progress_bar")

    def select_device(self) -> torch.device:
        """Return the training device; ``auto`` falls back to the CPU. Raise InputError for unusable or several GPUs."""
        requested = 1 if self.devices == "auto" else self.devices
        indices = requested if isinstance(requested, tuple) else range(requested)
        if len(indices) != 1:
            count = len(indices) or "N"
            raise InputError(
                f"trainer.devices must be 1, not {self.devices}, because fits are independent. To distribute them over "
                f"several GPUs, add: -m hydra/launcher=gpus shards={count} 'shard=range({count})'"
            )
        if self.accelerator == "cpu" or (self.accelerator == "auto" and not torch.cuda.is_available()):
            return torch.device("cpu")
        if indices[0] not in range(torch.cuda.device_count()):
            raise InputError(
                f"trainer.accelerator={self.accelerator} requests CUDA device {indices[0]}, but PyTorch detects "
                f"{torch.cuda.device_count()} devices. Use trainer.accelerator=cpu."
            )
        if self.accelerator == "auto" and not isinstance(self.devices, tuple):
            indices = range(torch.cuda.device_count())
        for device in (torch.device("cuda", index) for index in indices):
            if (reason := detect_device_error(device)) is None:
                return device
            message = f"PyTorch {torch.__version__} cannot compute on {device} ({reason})."
            if self.accelerator != "auto":
                raise InputError(f"{message} Install a build for that GPU, or use trainer.accelerator=cpu.")
            warnings.warn(f"{message} Skipping this device.", stacklevel=2)
        return torch.device("cpu")


@dataclass(frozen=True)
class Engine:
    """The device, precision and reporting hooks with which a model trains.

    Attributes:
        memory: the maximum bytes for the fits that are trained together.
        progress: called with the completed fraction of the work, from 0 to 1.
        log: called with the metrics that LightningModules log. None disables logging.
        callbacks: Lightning callbacks to add to every Trainer.
        total_memory: the study's ``memory_gb`` in bytes, of which ``memory`` is a part.
    """

    settings: TrainerSettings = field(default_factory=TrainerSettings)
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    memory: float = CPU_MEMORY_GB * 1e9
    progress: Callable[[float], None] = field(default=lambda fraction: None)
    log: Callable[[Mapping[str, float]], None] | None = None
    callbacks: tuple["pl.Callback", ...] = ()
    total_memory: float = inf

    @classmethod
    def create(cls, settings: TrainerSettings, memory_gb: float | None = None) -> Self:
        device = settings.select_device()
        if memory_gb is not None:
            memory = memory_gb * 1e9
        elif device.type == "cuda":
            cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
            memory = GPU_MEMORY_FRACTION * (torch.cuda.mem_get_info(device)[0] + cached)
        else:
            memory = CPU_MEMORY_GB * 1e9
        return cls(settings, device, memory, total_memory=memory)

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of data and weights. Mixed precision affects only matrix products."""
        return torch.float64 if str(self.settings.precision).startswith("64") else torch.float32

    def rescale_progress(self, start: float, stop: float) -> Self:
        """Return a copy for a subtask, whose progress from 0 to 1 is reported as ``start`` to ``stop`` overall."""
        return replace(self, progress=lambda fraction: self.progress(start + fraction * (stop - start)))
