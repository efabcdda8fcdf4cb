"""A Lightning Trainer configured for the many short training runs of a study."""

import logging
import signal
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import lightning.pytorch as pl
import torch
from lightning.pytorch.accelerators import CUDAAccelerator
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.loggers import Logger
from lightning.pytorch.plugins import DoublePrecision, MixedPrecision, Precision
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.utilities.warnings import PossibleUserWarning

from neuromtl.models.engine import Engine


def run_trainer(engine: Engine, module: pl.LightningModule, data: Any, epochs: int) -> None:
    device = engine.device
    requested = engine.settings.precision
    precision = DoublePrecision() if engine.dtype == torch.float64 else Precision()
    if requested == "bf16-mixed" or requested == "16-mixed":
        precision = MixedPrecision(requested, device.type)
        # With a shared gradient scaler, an overflow in one fit would skip the step of every fit.
        precision.scaler = None
    # Each Trainer would log the available hardware again.
    for name in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", PossibleUserWarning)
        warnings.filterwarnings("ignore", ".*LeafSpec.*|.*with no optimizer|.*no `val_dataloader`")
        trainer = pl.Trainer(
            accelerator=_CachePreservingAccelerator() if device.type == "cuda" else "cpu",
            devices=[device.index] if device.type == "cuda" else 1,
            # Under SLURM, Lightning would otherwise treat the job's tasks as one distributed run.
            plugins=[precision, LightningEnvironment()],
            max_epochs=epochs,
            callbacks=[_ProgressCallback(engine.progress), *engine.callbacks],
            logger=_ForwardingLogger(engine.log) if engine.log else False,
            log_every_n_steps=1,
            enable_checkpointing=any(isinstance(callback, Checkpoint) for callback in engine.callbacks),
            enable_progress_bar=False,
            enable_model_summary=False,
        )
        # Lightning would exit with status 0 on SIGTERM, overriding the process's handler.
        trainer._signal_connector.register_signal_handlers = lambda: None  # type: ignore[method-assign]
        sigint_handler = signal.getsignal(signal.SIGINT)
        try:
            trainer.fit(module, data)
        except SystemExit as error:
            if not isinstance(error.__context__, KeyboardInterrupt):
                raise
            # Lightning converts KeyboardInterrupt to SystemExit, and then ignores SIGINT.
            signal.signal(signal.SIGINT, sigint_handler)
            raise error.__context__ from None


class _CachePreservingAccelerator(CUDAAccelerator):
    """Skips emptying PyTorch's CUDA cache before and after a Trainer, which takes longer than a short run."""

    def setup(self, trainer: pl.Trainer) -> None:
        pass

    def teardown(self) -> None:
        pass


class _ProgressCallback(pl.Callback):
    def __init__(self, progress: Callable[[float], None]) -> None:
        self.progress = progress

    def on_train_epoch_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self.progress((trainer.current_epoch + 1) / (trainer.max_epochs or 1))


class _ForwardingLogger(Logger):
    name = version = ""

    def __init__(self, log: Callable[[Mapping[str, float]], None]) -> None:
        super().__init__()
        self.log = log

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        self.log(metrics)

    def log_hyperparams(self, *args: Any, **kwargs: Any) -> None:
        pass
