"""``train.py``: from a composed config to a study."""

import time
from collections.abc import Callable
from dataclasses import replace
from typing import Annotated, Any

from pydantic import Field, NonNegativeInt, PositiveInt
from rich.console import Console
from rich.progress import Progress, TimeElapsedColumn
from rich.text import Text

from neuromtl.cli.gc_tuning import freeze_imported_objects
from neuromtl.cli.loading import CommonKeys
from neuromtl.data.cohort import Source
from neuromtl.models.base import NeuralModel
from neuromtl.models.callbacks import adapt_model, parse_callbacks
from neuromtl.models.engine import Engine
from neuromtl.report.summary import print_summary
from neuromtl.study.debugging import run_debug_fit
from neuromtl.study.design import Design
from neuromtl.study.preparation import prepare_study
from neuromtl.study.run_folder import RunFolder
from neuromtl.study.training_run import run_study
from neuromtl.tracking import JobLog, SweepJob


class TrainKeys(CommonKeys):
    """The config keys of ``train.py`` that set the cohort, paths, logging and resources. ``Design`` takes the rest."""

    data: dict[str, Any]
    memory_gb: Annotated[float, Field(gt=0, le=1e6)] | None
    # These stay out of the recorded config.
    dry_run: bool = Field(exclude=True)
    debug: bool = Field(exclude=True)
    logger: dict[str, Any] = Field(exclude=True)
    callbacks: dict[str, Any] = Field({}, exclude=True)
    report: bool = Field(exclude=True)
    compare_jobs: bool = Field(exclude=True)
    shards: PositiveInt = Field(exclude=True)
    shard: NonNegativeInt | None = Field(exclude=True)
    chunk_folds: PositiveInt | None = Field(exclude=True)


def run(config: dict[str, Any], job: SweepJob | None = None) -> float | None:
    """Run the study in ``config``. Return its mean inner-fold score; None if no run finished, or without a score."""
    freeze_imported_objects()
    console = Console(highlight=False)

    def print_line(line: str) -> None:
        console.print(Text(line), soft_wrap=True)

    keys = TrainKeys.parse({key: value for key, value in config.items() if key in TrainKeys.model_fields})
    study = {key: value for key, value in config.items() if key not in TrainKeys.model_fields}
    log = JobLog(keys.logger, keys.get_output_directory(), {"data": keys.data, **study}, print_line, job)
    if keys.dry_run or keys.debug:
        source = Source.build(keys.data, "data")
        design = Design(**study)
        design = replace(design, model=adapt_model(design.model, parse_callbacks(keys.callbacks), log.is_enabled))
        cohort, design, folds = prepare_study(keys.load(source, console, detailed=True), design, print_line)
        if not keys.dry_run:
            run_debug_fit(cohort, design, folds, Engine.create(design.trainer, keys.memory_gb), print_line)
            return None
        scored = sum(fold.role == "score" for fold in folds)
        print_line(f"The checks passed, for {scored} outer folds. Nothing was trained or written.")
        return None
    with log:
        run_directory = _train(keys, study, log, console, print_line)
        if not run_directory.complete:
            print_line(
                f"Shard {keys.shard} of {keys.shards} is done. The last to finish completes {run_directory.path}"
            )
            return None
        print_summary(run_directory, console)
    inner_score = run_directory.read_results().inner_score
    return inner_score.mean if inner_score else None


def _train(
    keys: TrainKeys, study: dict[str, Any], log: JobLog, console: Console, print_line: Callable[[str], None]
) -> RunFolder:
    start_time = time.perf_counter()
    source = Source.build(keys.data, "data")
    design = Design(**study)
    callbacks = parse_callbacks(keys.callbacks)
    cohort = keys.load(source, console, lightning=isinstance(design.model, NeuralModel))
    columns = (*Progress.get_default_columns(), TimeElapsedColumn())
    is_hidden = not (design.trainer.enable_progress_bar and console.is_terminal)
    with Progress(*columns, console=console, transient=True, disable=is_hidden) as progress:
        bar = progress.add_task("Training", total=1.0)
        return run_study(
            cohort,
            design,
            keys.get_output_directory(),
            logger=log,
            callbacks=callbacks,
            memory_gb=keys.memory_gb,
            chunk_folds=keys.chunk_folds,
            shard=keys.shard,
            shards=keys.shards,
            config=keys.describe_config(source) | {"pretrained": study["pretrained"]},
            report=keys.report,
            say=print_line,
            load_seconds=time.perf_counter() - start_time,
            progress=None if is_hidden else lambda fraction: progress.update(bar, completed=fraction),
        )
