"""``train.py -m``: output directories, the score that the sweeper receives, and the final summary.

Jobs may run on other machines, so they report through the sweep's directory.
"""

import gc
import json
import re
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.experimental.callback import Callback
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from neuromtl.cli.jobs import USER_ERRORS, convert_config, format_error
from neuromtl.errors import InapplicableMethodError, InputError
from neuromtl.files import write_text
from neuromtl.hashing import compute_digest

#: Each extra's plugin, and the arguments that need it.
EXTRAS = {
    "slurm": ("hydra-submitit-launcher", ("hydra/launcher=slurm", "hydra/launcher=submitit")),
    "parallel": ("hydra-joblib-launcher", ("hydra/launcher=parallel", "hydra/launcher=gpus", "hydra/launcher=joblib")),
    "optuna": ("hydra-optuna-sweeper", ("hydra/sweeper=bayesian", "hydra/sweeper=optuna", "sweep=mmoe_search")),
}
#: These arguments do not change a sweep's default directory.
RESOURCE_ARGUMENTS = (
    "-m",
    "--multirun",
    "hydra/launcher",
    "hydra.launcher",
    "hydra.sweeper.n_trials",
    "logger",
    "report=",
    "memory_gb=",
)
#: Nor do callbacks that only monitor. Any other callback may change the model.
MONITORING_CALLBACKS = re.compile(r"callbacks=\[?(none|device_stats)?\]?")
#: Nor does a single device setting. Several values would add jobs.
DEVICE_ARGUMENTS = re.compile(r"\+*(trainer\.(accelerator|devices|enable_progress_bar)|cache_dir|chunk_folds)=[^,(]*")
#: Lists the swept keys in a sweep's directory, because Hydra gives a job only its values.
SWEPT_KEYS_FILE = ".varied.json"
#: Optuna's samplers that never look at a score.
INDEPENDENT_SAMPLERS = ("RandomSampler", "GridSampler", "QMCSampler", "BruteForceSampler")
#: What submitit and joblib raise for a job whose process is gone. Both libraries are optional.
LOST_JOB_ERRORS = ("UncompletedJobError", "TerminatedWorkerError")


@dataclass(frozen=True)
class Launch:
    """The jobs that one ``train.py -m`` command starts.

    Attributes:
        first_job_number: the number of its first job, which is above 0 when it adds to a stored search.
        independent_job_count: how many jobs the sweeper proposes before it uses their scores; None if it never does.
        logger: the config of the logger that receives the score of choosing each fold's job by its inner score.
        has_comparison: whether it ends with paired tests against its first job.
        report: whether the paired tests get a report.
    """

    directory: Path
    first_job_number: int
    is_sharded: bool
    independent_job_count: int | None
    logger: dict[str, Any]
    has_comparison: bool
    report: bool


#: Hydra instantiates the callback and returns nothing from a sweep, so the callback records its launch here.
_launches: list[Launch] = []


def check_extras(arguments: list[str]) -> None:
    for extra, (plugin, prefixes) in EXTRAS.items():
        if dependent_arguments := [argument for argument in arguments if argument.startswith(prefixes)]:
            try:
                version(plugin)
            except PackageNotFoundError:
                raise InputError(
                    f"{dependent_arguments[0]} needs {plugin}. Install neuromtl with its extra [{extra}], "
                    f"in a checkout by pip install -e '.[{extra}]'."
                ) from None


def add_multirun_mode(arguments: list[str]) -> list[str]:
    """Return ``arguments``, plus ``hydra.mode=MULTIRUN`` if they set ``sweep=NAME`` but not ``hydra.mode``."""
    overrides = dict(argument.lstrip("+").partition("=")[::2] for argument in arguments)
    if overrides.get("sweep", "null") == "null" or "hydra.mode" in overrides:
        return arguments
    return [*arguments, "hydra.mode=MULTIRUN"]


@contextmanager
def manage_sweep(arguments: list[str]) -> Iterator[None]:
    """Derive a sweep's default directory from ``arguments``. After a sweep, summarise it; exit 1 if a job failed."""
    identifying_arguments = sorted(
        argument
        for argument in arguments
        if not (
            argument.lstrip("+").startswith(RESOURCE_ARGUMENTS)
            or MONITORING_CALLBACKS.fullmatch(argument)
            or DEVICE_ARGUMENTS.fullmatch(argument)
        )
    )
    digest = compute_digest(repr(identifying_arguments).encode(), 8)

    # Launchers pickle the resolvers for their workers, which have a different command line.
    def resolve_sweep_directory(out: object, shards: object) -> str:
        if shards == 1:
            return f"runs/sweep-{digest}" if out is None else str(Path(str(out)).expanduser())
        # Shards write one run directory, in which the launcher's files must be hidden.
        return f"runs/.shards-{digest}" if out is None else str(Path(str(out)).expanduser() / ".shards")

    OmegaConf.register_resolver("sweep_folder", resolve_sweep_directory, replace=True)
    _number_jobs_from(0)
    failure = None
    try:
        yield
    finally:
        if _launches and (failure := _finish(_launches.pop())):
            print(f"Error: {failure}", file=sys.stderr)
    if failure:
        sys.exit(1)


class SweepStart(Callback):
    def on_multirun_start(self, config: DictConfig, **kwargs: Any) -> None:
        # Hydra would turn an exception in a callback into a warning, and go on.
        try:
            _launches.append(_start(config))
        except USER_ERRORS as error:
            sys.exit(f"Error: {format_error(error)}")

    def on_multirun_end(self, config: DictConfig, **kwargs: Any) -> None:
        # Hydra calls this while a launcher's exception propagates, and would then print its traceback.
        if type(sys.exception()).__name__ in LOST_JOB_ERRORS:
            sys.exit(
                "Error: A job ended without a result: it was cancelled, or exceeded its memory or time limit. "
                "Once any other jobs have ended, run the same command to resume."
            )


def run_job(config: DictConfig) -> float | None:
    """Run a sweep job, recording any exception. Return its mean inner-fold score; None on failure or without one."""
    from neuromtl.cli.training import run
    from neuromtl.study.sweep import Job, SweepDirectory
    from neuromtl.tracking import SweepJob

    # Free the objects of earlier jobs, such as figures.
    gc.collect()
    hydra = HydraConfig.get()
    out = Path(hydra.runtime.output_dir)
    sweep = SweepDirectory(Path(hydra.sweep.dir))
    pairs = (override.partition("=") for override in hydra.overrides.task)
    job = Job(int(out.name), {key.lstrip("+"): value for key, _, value in pairs}, "It did not finish.")
    sweep.record_job(job)
    score = None
    try:
        keys = convert_config(config)
        if keys["shards"] == 1:
            inner = True if keys["inner_score"] is None else keys["inner_score"]
            varied = json.loads((sweep.path / SWEPT_KEYS_FILE).read_bytes())
            swept = {key: value for key, value in job.settings.items() if key in varied}
            keys |= {"out": str(out), "inner_score": inner}
            score = run(keys, SweepJob(sweep.path, job.number, swept))
        else:
            # Hydra composes its launcher before the trainer, so the launcher's file cannot set this.
            if hydra.runtime.choices["hydra/launcher"] == "gpus" and keys["shard"] is not None:
                keys["trainer"]["devices"] = [keys["shard"]]
            run(keys)
        sweep.record_job(replace(job, error=None))
    except Exception as error:
        if isinstance(error, InapplicableMethodError) and config.compare_jobs and job.number:
            print(f"Job {job.number} is skipped: {error}")
            sweep.remove_job_record(job)
            return None
        # An exception would stop the sweeper before its remaining batches.
        if not isinstance(error, USER_ERRORS):
            traceback.print_exc()
        print(f"Job {job.number} failed: {format_error(error)}", file=sys.stderr)
        sweep.record_job(replace(job, error=format_error(error)))
    # Optuna's sweeper takes None for a failed trial, and crashes on NaN.
    return score


def _number_jobs_from(first: int) -> None:
    OmegaConf.register_resolver("job_folder", lambda number: str(first + int(number)), replace=True)


def _start(config: DictConfig) -> Launch:
    from neuromtl.study.sweep import SweepDirectory

    sweeper = config.hydra.sweeper
    sweeper_overrides = [f"{key}={value}" for key, value in (sweeper.get("params") or {}).items()]
    # Unresolved, since an argument may refer to what only a job has.
    task_overrides: Any = OmegaConf.to_container(config.hydra.overrides.task)
    overrides = OverridesParser.create().parse_overrides([*sweeper_overrides, *task_overrides])
    # A later value of a key replaces an earlier one.
    swept = {override.key_or_group: override.is_sweep_override() for override in overrides}
    varied = {key for key, varies in swept.items() if varies}
    sharded = config.shards != 1
    is_search = not sweeper._target_.endswith("BasicSweeper")
    if varied & {"shard", "shards"} and not sharded:
        problem = "shards is swept" if "shards" in varied else "shard is swept with shards=1"
        raise InputError(f"{problem}; expected one fixed shards above 1, as in -m shards=4 'shard=range(4)'.")
    if sharded and (others := varied - {"shard"}):
        raise InputError(f"shards splits one study, but {min(others)} varies too. Omit shards, or fix {min(others)}.")
    if is_search and config.inner_score is False:
        raise InputError("A search optimises the inner score, but inner_score=false. Remove that setting.")
    if config.hydra.launcher._target_.endswith("SlurmLauncher"):
        from neuromtl.cli.slurm import select_job_watcher

        select_job_watcher()
    sweep = SweepDirectory(Path(config.hydra.sweep.dir))
    # A stored search goes on with new trials, though Hydra counts its jobs from 0 again.
    first = sweep.initialize(keep_jobs=sweeper.get("storage") is not None)
    _number_jobs_from(first)
    write_text(sweep.path / SWEPT_KEYS_FILE, json.dumps(sorted(varied)))
    return Launch(
        sweep.path,
        first,
        sharded,
        _count_independent_jobs(sweeper) if is_search else None,
        _resolve_config(config.logger),
        config.compare_jobs and not (config.dry_run or config.debug),
        config.report,
    )


def _count_independent_jobs(sweeper: DictConfig) -> int | None:
    """Return how many trials Optuna samples before it uses scores: None if it never does, 1 for an unknown sampler."""
    sampler = sweeper.get("sampler") or {}
    if str(sampler.get("_target_")).endswith(INDEPENDENT_SAMPLERS):
        return None
    return max(1, int(sampler.get("n_startup_trials") or sampler.get("population_size") or 1))


def _resolve_config(config: DictConfig) -> dict[str, Any]:
    keys = {}
    for key in config:
        with suppress(OmegaConfBaseException):
            value = config[key]
            keys[str(key)] = OmegaConf.to_object(value) if OmegaConf.is_config(value) else value
    return keys


def _finish(launch: Launch) -> str | None:
    """Write and print the sweep's summary. Return an error message if that or any job failed, and otherwise None."""
    from rich.console import Console

    from neuromtl.cli.comparing import CompareKeys, compare
    from neuromtl.report.sweep import report_sweep
    from neuromtl.study.run_folder import RunFolder
    from neuromtl.study.sweep import SweepDirectory
    from neuromtl.tracking.job import log_headline

    sweep = SweepDirectory(launch.directory)
    try:
        if not launch.is_sharded and sweep.write_summaries(launch.independent_job_count):
            report_sweep(sweep, Console(highlight=False))
            if message := log_headline(sweep, launch.logger):
                print(message)
        jobs = [job for job in sweep.read_jobs() if job.number >= launch.first_job_number]
        if launch.has_comparison and not launch.is_sharded and all(job.error is None for job in jobs):
            runs = [str(sweep.get_run(job.number).path) for job in jobs]
            keys = CompareKeys(compare=runs, metric=None, against_first=True)
            print()
            compare(keys, sweep.path / "comparison", Console(highlight=False), launch.report)
    except USER_ERRORS as error:
        return format_error(error)
    failed = [job for job in jobs if job.error is not None]
    if not failed:
        if launch.is_sharded and RunFolder(launch.directory.parent).complete:
            # A cluster keeps what the shards printed in its logs.
            print(f"The shards are merged in {launch.directory.parent}")
        return None
    reasons = "".join(f"\n  Job {job.number}: {job.error}" for job in failed)
    return f"{len(failed)} of {len(jobs)} jobs failed. Run the same command to retry them.{reasons}"
