"""Converts the events of a job, and the summary of a sweep, into calls to a logger."""

import signal
from collections.abc import Callable, Mapping
from contextlib import suppress
from os import PathLike
from pathlib import Path
from typing import Any, Self

from neuromtl.components import resolve_component
from neuromtl.study.result_settings import flatten_result_settings
from neuromtl.study.run_folder import RunFolder
from neuromtl.study.sweep import SweepDirectory
from neuromtl.tracking import scores
from neuromtl.tracking.base import Local, Logger
from neuromtl.tracking.events import ChunkFinished, RunStarted
from neuromtl.tracking.privacy import Disclosure, list_withheld_losses
from neuromtl.tracking.public import SweepJob, describe_sweep_job, filter_public_config
from neuromtl.tracking.session import LoggerSession, compute_json_digest

#: The minimum increase of the completed fraction between two logged values.
PROGRESS_STEP = 0.01


class JobLog:
    """A context manager that passes one run's events to a logger, and on exit its results or a failure's exit code.

    Args:
        logger: an option name such as ``wandb``, a config mapping or a ``Logger``.
        out: the run directory, or None if it is not determined yet.
        config: the run's settings, as the user requested them.
        say: called with each message for the user, such as the location of the log.
    """

    def __init__(
        self,
        logger: Any,
        out: str | PathLike[str] | None,
        config: Mapping[str, Any],
        say: Callable[[str], None] | None = None,
        job: SweepJob | None = None,
    ) -> None:
        self.logger: Logger = resolve_component("logger", logger)
        self.is_enabled = not isinstance(self.logger, Local)
        self._out = out
        self._config = config
        self._say = say
        self._job = job
        self._run: RunFolder | None = None
        self._session: LoggerSession | None = None
        self._logged_fraction = 0.0
        self._withheld_losses: tuple[str, ...] = ()
        self._withheld_curves: tuple[str, ...] = ()

    def __enter__(self) -> Self:
        # A directory with files may hold another run, which cannot be checked before the cohort is read.
        if self.is_enabled and self._out is not None and RunFolder(Path(self._out)).is_empty:
            self._open_session(RunFolder(Path(self._out)))
        return self

    def on_run_started(self, event: RunStarted) -> None:
        self._run = event.run
        limits = event.validation_fraction, self.logger.get_min_people_count()
        # Every fit logs its losses, but only the scored outer fits have stored curves.
        self._withheld_losses = list_withheld_losses(event.min_group_count, *limits)
        self._withheld_curves = list_withheld_losses(event.min_scored_group_count, *limits)
        if not event.run.complete:
            self._open_session(event.run)

    def log_metrics(self, metrics: Mapping[str, float], flush: bool = False) -> None:
        if self._session:
            allowed = {key: value for key, value in metrics.items() if not key.startswith(self._withheld_losses)}
            self._session.log_metrics(allowed, flush=flush)

    def on_progress(self, fraction: float) -> None:
        if fraction >= self._logged_fraction + PROGRESS_STEP or fraction == 1 > self._logged_fraction:
            self._logged_fraction = fraction
            self.log_metrics({"progress": fraction}, flush=True)

    def on_chunk_finished(self, event: ChunkFinished) -> None:
        metrics = scores.compute_chunk_scores(event.tasks, event.predictions, self.logger.get_min_people_count())
        self.log_metrics({"chunk/number": event.index, **metrics}, flush=True)

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        message = ""
        if self.is_enabled and error is not None:
            # An error in the logger must not replace the job's error.
            with suppress(Exception):
                message = self._log_failure(_get_exit_code(error))
        elif (run := self._run) and run.complete:
            session = self._get_session(run)
            message = session.log_once(lambda: self._log_results(session, run))
        elif self._session:
            message = self._session.close(0)
        if message and self._say:
            self._say(message)

    def _get_session(self, run: RunFolder) -> LoggerSession:
        if self._session is None:
            sweep_name = self._job.sweep.resolve().name if self._job else None
            settings = flatten_result_settings(self._config)
            if self._run:
                # A run of a release with fewer keys continues its log.
                recorded = flatten_result_settings(self._run.config())
                settings = {key: value for key, value in settings.items() if key in recorded}
            self._session = LoggerSession(self.logger, run, settings, sweep_name)
        return self._session

    def _get_public_settings(self) -> dict[str, Any]:
        config = self._run.config() if self._run else self._config
        return filter_public_config(config) | (describe_sweep_job(self._job, config) if self._job else {})

    def _open_session(self, run: RunFolder) -> LoggerSession:
        session = self._get_session(run)
        session.open()
        session.log_settings(self._get_public_settings())
        return session

    def _log_failure(self, exit_code: int) -> str:
        """Log only ``exit_code``, as an error's text can hold IDs and paths. Return the log's location, or ""."""
        if self._session is None and self._run:
            # The run was complete before this job, and its log stays successful.
            return ""
        failure_directory = Path("runs", f"failed-{compute_json_digest(filter_public_config(self._config))[:8]}")
        session = self._session or self._open_session(RunFolder(failure_directory))
        message = session.entry.message
        # A cluster scheduler terminates the logger's process too.
        with suppress(Exception):
            session.log_metrics({"exit_code": exit_code})
        with suppress(Exception):
            session.close(exit_code)
        return message

    def _log_results(self, session: LoggerSession, run: RunFolder) -> None:
        session.log_settings(self._get_public_settings())
        min_count = self.logger.get_min_people_count()
        disclosure = Disclosure.from_run(run, min_count, self._withheld_curves)
        for step, values in scores.iterate_curve_steps(run.table("curves.tsv"), disclosure):
            session.log_metrics(values, step)
        if disclosure.metrics:
            self.logger.log_files(session.writer, run, disclosure)
        if disclosure.withheld and self._say:
            task_names = ", ".join(disclosure.withheld)
            self._say(f"Not logged, since fewer than {min_count} unrelated people were tested: {task_names}")
        # These are logged as a step, since a W&B sweep reads the history instead of the summary.
        session.log_metrics({**scores.get_final_scores(run.read_results(), disclosure), "exit_code": 0})


def log_headline(sweep: SweepDirectory, logger: Any) -> str:
    """Log the sweep's scores, each fold using its best job by inner score. Return the log's location, "" if none."""
    logger = resolve_component("logger", logger)
    if isinstance(logger, Local):
        return ""
    summary = sweep.read_summary()
    headline = scores.get_headline_scores(
        summary, lambda job: Disclosure.from_run(sweep.get_run(job), logger.get_min_people_count())
    )
    if not headline:
        return ""
    session = LoggerSession(logger, RunFolder(sweep.path), None, sweep.path.resolve().name, "headline")

    def write_headline() -> None:
        session.log_settings({"varied": summary["varied"], "adaptive": summary["adaptive"]})
        session.log_metrics(headline)

    return session.log_once(write_headline, compute_json_digest(headline))


def _get_exit_code(error: BaseException) -> int:
    if isinstance(error, KeyboardInterrupt):
        return 128 + signal.SIGINT
    code = error.code if isinstance(error, SystemExit) else None
    return code if isinstance(code, int) and code > 0 else 1
