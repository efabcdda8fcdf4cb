"""The plug-in interface of ``logger``."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from neuromtl.components import Component
from neuromtl.study.run_folder import RunFolder
from neuromtl.tracking.privacy import MIN_GROUP_COUNT, Disclosure

if TYPE_CHECKING:
    from lightning.pytorch.loggers import Logger as LightningLogger


@dataclass
class Entry:
    """The description of a run that a logger receives.

    Attributes:
        directory: the subdirectory of the run directory in which the logger writes.
        identifier: the log's ID, which is the same when a run is resumed or divided among processes.
        sweep: the name of the sweep that it belongs to.
        kind: ``train``, or ``headline`` for a sweep's overall score.
        exit_code: the job's exit code, which is 0 unless it failed or was stopped.
        message: the location of the log, which the logger sets for display to the user.
    """

    directory: Path
    identifier: str
    name: str
    sweep: str | None = None
    kind: str = "train"
    exit_code: int = 1
    message: str = ""


class Logger(Component):
    """The base class of the ``logger`` options. A subclass implements ``create``, which returns a Lightning logger."""

    config_group: ClassVar[str] = "logger"

    def create(self, entry: Entry) -> "LightningLogger":
        raise NotImplementedError

    @contextmanager
    def open_logger(self, entry: Entry) -> Iterator["LightningLogger"]:
        logger = self.create(entry)
        entry.message = f"Logged to {entry.directory}"
        try:
            yield logger
        finally:
            logger.finalize("failed" if entry.exit_code else "success")

    def get_min_people_count(self) -> int:
        """Return the minimum number of unrelated people behind any score that this logger receives."""
        return MIN_GROUP_COUNT

    def log_files(self, logger: Any, run: RunFolder, disclosure: Disclosure) -> None:
        """Hook: send to the Lightning ``logger`` the files of the finished ``run`` that ``disclosure`` allows."""

    def describe_request(self) -> dict[str, Any]:
        """Return the logger's settings as a dict. A finished run is logged again only if this dict has changed."""
        return self.describe()


class Local(Logger):
    """Logs nothing, so that the run directory is the only record."""

    name: ClassVar[str] = "local"
