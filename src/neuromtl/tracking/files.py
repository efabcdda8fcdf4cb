"""Loggers that write into the run directory. Each attempt at a study has its own ``version_N`` subdirectory."""

from typing import TYPE_CHECKING, ClassVar

from neuromtl.errors import InputError
from neuromtl.tracking.base import Entry, Logger

if TYPE_CHECKING:
    from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger


class Csv(Logger):
    name: ClassVar[str] = "csv"

    def create(self, entry: Entry) -> "CSVLogger":
        from lightning.pytorch.loggers import CSVLogger

        return CSVLogger(entry.directory.parent, entry.directory.name)


class TensorBoard(Logger):
    name: ClassVar[str] = "tensorboard"

    def create(self, entry: Entry) -> "TensorBoardLogger":
        from lightning.pytorch.loggers import TensorBoardLogger

        try:
            return TensorBoardLogger(
                entry.directory.parent, entry.directory.name, default_hp_metric=False, flush_secs=10
            )
        except ModuleNotFoundError:
            raise InputError(
                "logger=tensorboard cannot import tensorboard. Run pip install tensorboard, or use logger=csv."
            ) from None
