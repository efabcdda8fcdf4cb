"""``run_study``: prepares a study, trains its chunks of folds, forwards events to the logger and writes the report."""

import time
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from neuromtl.data.cohort import Cohort
from neuromtl.errors import InputError
from neuromtl.models.base import NeuralModel
from neuromtl.models.callbacks import adapt_model, create_lightning_callbacks, parse_callbacks
from neuromtl.models.engine import Engine
from neuromtl.progress import ProgressPrinter
from neuromtl.study.design import Design
from neuromtl.study.fitting.results import filter_scored_folds
from neuromtl.study.fitting.selection import needs_inner_folds
from neuromtl.study.outputs.model_card import write_model_card
from neuromtl.study.outputs.scored_results import select_scored_results
from neuromtl.study.outputs.tables import create_predictions_table
from neuromtl.study.preparation import compute_study_digest, load_cohort, prepare_study
from neuromtl.study.run_folder import RunFolder, get_default_directory
from neuromtl.study.scheduler import Scheduler, create_plan
from neuromtl.study.work_units import FoldChunkUnit, Study, WorkUnit
from neuromtl.tracking.events import ChunkFinished, RunStarted
from neuromtl.tracking.job import JobLog

if TYPE_CHECKING:
    from neuromtl.data.modules import CohortDataModule


def run_study(
    cohort: "Cohort | CohortDataModule",
    design: Design | None = None,
    out: str | PathLike[str] | None = None,
    *,
    logger: Any = "local",
    callbacks: Any = (),
    report: bool = True,
    memory_gb: float | None = None,
    chunk_folds: int | None = None,
    shard: int | None = None,
    shards: int = 1,
    config: Mapping[str, Any] | None = None,
    load_seconds: float = 0.0,
    progress: Callable[[float], None] | None = None,
    say: Callable[[str], None] | None = None,
) -> RunFolder:
    """Cross-validate ``design``, train its final model and return the run directory. An identical run is resumed.

    Args:
        cohort: a cohort, or a DataModule that reads one. The features and the folds always come from ``design``.
        design: by default ``Design()``, the recommended design.
        out: the run directory. By default a directory under ``runs/`` that is named after the study and its data.
        logger: ``"wandb"``, ``"csv"`` or ``"tensorboard"``, a dictionary of its keys, or a ``Logger``.
        callbacks: a list of names such as ``"early_stopping"``, their keys, ``Callback`` objects or Lightning's.
        report: whether to write ``report.html`` and ``figures/``.
        memory_gb: the memory limit of one chunk of fits. By default 3 on a CPU, and 80% of a GPU's free memory.
        chunk_folds: the maximum number of folds in a chunk, which is the unit of checkpointing and of sharding.
        shard: run only this part of the work, from 0 to ``shards - 1``. The last part to finish completes the run.
        config: additional settings to record with the design, such as the source of the cohort.
        load_seconds: the time taken to read the cohort, which is recorded in ``metrics.json``.
        progress: called with the completed fraction of the work. By default, a study that trains for over 30 seconds
            prints occasional lines with the time left to stderr, unless ``trainer.enable_progress_bar`` is false.
        say: called with each note that the study adds to the cohort's notes, and with the location of the log.

    Example:
        ``run_study(Cohort.from_arrays(series, table, target="Age"), Design(permutations=100), "runs/age").scores``
    """
    start_time = time.perf_counter()
    design = design or Design()
    if not isinstance(design, Design):
        raise InputError(f"run_study(design={design!r}) is invalid; expected a Design, as in Design(features, model).")
    callbacks = parse_callbacks(callbacks)
    if shard is not None and shard not in range(shards):
        raise InputError(f"shard={shard} is invalid with shards={shards}; expected 0 to {shards - 1}, or more shards.")
    requested_config = {**(config or {}), **design.describe()}
    with nullcontext(logger) if isinstance(logger, JobLog) else JobLog(logger, out, requested_config, say) as log:
        design = replace(design, model=adapt_model(design.model, callbacks, log.is_enabled))
        cohort, design, splits = prepare_study(load_cohort(cohort), design, say)
        study = Study(cohort, design, splits)
        engine = Engine.create(design.trainer, memory_gb)
        config = {**({"data": cohort.origin} if cohort.origin else {}), **(config or {}), **design.describe()}
        digest = compute_study_digest(cohort, design, splits)
        run = RunFolder(Path(out or get_default_directory(config, digest, design.features.name, design.model.name)))
        plan = create_plan(study, engine, chunk_folds, shards)
        with run.claim(config, digest, device=engine.device.type, plan=plan):
            _send_run_started(log, study, run)
            if not run.complete:
                if progress is None and design.trainer.enable_progress_bar:
                    progress = ProgressPrinter("Training")
                uses_trainer = isinstance(design.model, NeuralModel)
                engine = _attach_observers(engine, log, progress, callbacks if uses_trainer else [])
                scheduler = Scheduler(study, run, shard, shards, partial(_send_chunk_finished, log), say)
                scheduler.run_shard(engine, start_time, load_seconds)
        if run.complete:
            with run.lock():
                write_model_card(run)
        if report and run.complete:
            from neuromtl.report.page import write_report

            # Several shards can find the run complete at the same time.
            with run.lock():
                write_report(run)
    return run


def _attach_observers(
    engine: Engine, log: JobLog, progress: Callable[[float], None] | None, callbacks: list[Any]
) -> Engine:
    def report_progress(fraction: float) -> None:
        log.on_progress(fraction)
        if progress:
            progress(fraction)

    log_metrics = log.log_metrics if log.is_enabled else None
    return replace(engine, progress=report_progress, log=log_metrics, callbacks=create_lightning_callbacks(callbacks))


def _send_run_started(log: JobLog, study: Study, run: RunFolder) -> None:
    if not log.is_enabled:
        return
    groups = study.cohort.subjects["group"]
    group_counts = [(split.role, groups[split.train].nunique()) for split in study.splits]
    inner_fraction = 1 - needs_inner_folds(study.design, study.cohort.tasks) / study.design.cv.inner_folds
    min_count = inner_fraction * min(count for _, count in group_counts)
    min_scored_count = min(count for role, count in group_counts if role == "score")
    log.on_run_started(RunStarted(run, min_count, min_scored_count, study.design.model.validation_share()))


def _send_chunk_finished(log: JobLog, unit: WorkUnit, result: Any) -> None:
    if log.is_enabled and isinstance(unit, FoldChunkUnit) and filter_scored_folds(result.folds):
        cohort = unit.study.cohort
        results = select_scored_results(cohort, filter_scored_folds(result.folds))
        cohort = cohort.select_tasks(cohort.scored_mask)
        predictions = create_predictions_table(cohort, results)
        predictions["group"] = cohort.subjects["group"].to_numpy()[predictions.index]
        log.on_chunk_finished(ChunkFinished(unit.index, cohort.tasks, predictions))
