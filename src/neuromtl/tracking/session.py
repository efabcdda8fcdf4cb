"""Exclusive access to the log of one run directory, and the record that its results have been logged."""

import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

from filelock import FileLock, Timeout

from neuromtl.files import write_text
from neuromtl.hashing import compute_digest
from neuromtl.study.run_folder import RunFolder, read_json
from neuromtl.tracking.base import Entry, Logger

if TYPE_CHECKING:
    from lightning.pytorch.loggers import Logger as LightningLogger


class LoggerSession:
    """The log of ``run`` with ``settings``. One process at a time can open it, and writes by others are ignored."""

    def __init__(
        self, logger: Logger, run: RunFolder, settings: Any, sweep: str | None = None, kind: str = "train"
    ) -> None:
        path = run.path.resolve()
        identifier = compute_json_digest([run.get_log_token(logger.name), settings])
        name = path.name if kind == "train" else kind
        self.logger = logger
        self.entry = Entry(path / logger.name, identifier, f"{sweep}/{name}" if sweep else path.name, sweep, kind)
        self.entry.directory.mkdir(exist_ok=True)
        self.writer: LightningLogger | None = None
        self._lock = FileLock(self.entry.directory / ".lock")
        self._exit_stack = ExitStack()
        self._step = 0

    def open(self) -> None:
        """Open the log, unless another process has it open."""
        if self.writer is None:
            with ExitStack() as stack:
                try:
                    stack.enter_context(self._lock.acquire(blocking=False))
                except Timeout:
                    return
                stack.enter_context(_force_rank_zero())
                self.writer = stack.enter_context(self.logger.open_logger(self.entry))
                self._exit_stack = stack.pop_all()

    def log_settings(self, config: dict[str, Any]) -> None:
        if self.writer:
            self.writer.log_hyperparams(config)

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None, flush: bool = False) -> None:
        if self.writer:
            self.writer.log_metrics(dict(metrics), self._step if step is None else step)
            self._step += step is None
            if flush:
                self.writer.save()

    def close(self, exit_code: int) -> str:
        """Close the log with ``exit_code``, and return a message with its location, or "" if it was not open."""
        self.entry.exit_code = exit_code
        self.writer = None
        self._exit_stack.close()
        message = self.entry.message
        self.entry.message = ""
        return message

    def log_once(self, write: Callable[[], None], content: Any = None) -> str:
        """Call ``write`` unless ``content`` was logged with the same logger settings. Return the log's location."""
        record_path = self.entry.directory / "logged.json"
        request = {**self.logger.describe_request(), "content": content}
        with self._lock:
            record = read_json(record_path) if self.writer is None and record_path.exists() else {}
            if record.get("asked") == request:
                return str(record["message"])
            try:
                self.open()
                write()
            except BaseException:
                self.close(1)
                raise
            message = self.close(0)
            write_text(record_path, json.dumps({"asked": request, "message": message}))
            return message


def compute_json_digest(content: Any) -> str:
    return compute_digest(json.dumps(content, sort_keys=True, default=str).encode(), 16)


@contextmanager
def _force_rank_zero() -> Iterator[None]:
    """Log as rank 0. Lightning reads the rank from ``RANK`` or ``SLURM_PROCID``, but jobs are independent."""
    from lightning.pytorch.utilities import rank_zero_only

    decorator: Any = rank_zero_only
    rank = decorator.rank
    decorator.rank = 0
    try:
        yield
    finally:
        decorator.rank = rank
