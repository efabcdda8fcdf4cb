"""Weights & Biases: starts its client, and uploads tables, figures and the model."""

import json
import os
import shlex
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal

import pandas as pd

from neuromtl.configs import read_default
from neuromtl.errors import InputError
from neuromtl.statistics.serialization import to_json
from neuromtl.study.outputs.path_removal import remove_data_paths
from neuromtl.study.run_folder import RunFolder
from neuromtl.tracking.base import Entry, Logger
from neuromtl.tracking.privacy import Disclosure

if TYPE_CHECKING:
    from lightning.pytorch.loggers import WandbLogger

Mode = Literal["online", "offline", "disabled"]
TABLE_NAMES = ("networks", "gates", "transfer")
MAX_EDGE_COUNT = 100
#: The key under which Lightning logs a step.
STEP_KEY = "trainer/global_step"
#: By default the client also sends the console, the command line, paths, the host's name and the git remote.
PRIVACY_SETTINGS: dict[str, Any] = {
    "console": "off",
    "host": "neuromtl",
    "disable_code": True,
    "disable_git": True,
    "disable_job_creation": True,
    "save_code": False,
    "x_disable_machine_info": True,
    "x_disable_meta": True,
    "x_disable_stats": True,
    "x_save_requirements": False,
}
#: The flush interval of the offline log, which limits what a killed job loses.
FLUSH_SECONDS = 2.0


class Wandb(Logger):
    """The settings of ``logger=wandb``, which logs to Weights & Biases. ``model`` also uploads the trained model.

    ``subjects`` also logs predictions with subject IDs, figures that show individuals, and scores of few people.
    """

    name: ClassVar[str] = "wandb"

    project: str = read_default("logger/wandb", "project")
    entity: str | None = read_default("logger/wandb", "entity")
    group: str | None = read_default("logger/wandb", "group")
    tags: tuple[str, ...] = read_default("logger/wandb", "tags")
    offline: bool = read_default("logger/wandb", "offline")
    model: bool = read_default("logger/wandb", "model")
    subjects: bool = read_default("logger/wandb", "subjects")

    def get_min_people_count(self) -> int:
        return 0 if self.subjects else super().get_min_people_count()

    def describe_request(self) -> dict[str, Any]:
        # A sweep agent creates a run for each trial, and waits for its score even if the study is already complete.
        is_disabled = os.environ.get("WANDB_MODE") == "disabled"
        return {**self.describe(), "trial": os.environ.get("WANDB_RUN_ID"), "disabled": is_disabled}

    @contextmanager
    def open_logger(self, entry: Entry) -> Iterator["WandbLogger"]:
        with _set_client_environment(entry.directory), ExitStack() as stack:
            import wandb

            if wandb.run is not None:
                raise InputError(
                    f"logger=wandb starts its own W&B run, but run {wandb.run.id} is active. Call wandb.finish() first."
                )
            # The client caches its directories and the run's ID until it is restarted.
            wandb.teardown()
            stack.callback(wandb.teardown)
            offline_reason = ""
            try:
                try:
                    logger = self._start_run(entry, self._select_mode())
                except wandb.errors.CommError:
                    # Many compute nodes have no internet access.
                    wandb.teardown()
                    offline_reason = "W&B refused the run or is unreachable. "
                    logger = self._start_run(entry, "offline")
            except (wandb.Error, ValueError) as error:
                raise InputError(
                    f"W&B could not start a run with logger.project={self.project} and logger.entity={self.entity}. "
                    f"Check these and any WANDB_* environment variables, or use logger=csv. W&B reported: {error}"
                ) from None
            stack.callback(lambda: logger.experiment.finish(entry.exit_code))
            entry.message = offline_reason + _describe_location(logger.experiment)
            yield logger

    def _select_mode(self) -> Mode:
        import wandb

        configured_mode = wandb.setup().settings.mode
        if configured_mode == "disabled":
            return "disabled"
        if self.offline or configured_mode in ("offline", "dryrun"):
            return "offline"
        return "online" if wandb.login(prompt=False, verify=False) else "offline"

    def _start_run(self, entry: Entry, mode: Mode) -> "WandbLogger":
        import wandb
        from lightning.pytorch.loggers import WandbLogger

        run = wandb.init(
            name=entry.name,
            dir=entry.directory.parent,
            id=entry.identifier,
            project=self.project,
            entity=self.entity,
            group=self.group or entry.sweep,
            tags=self.tags,
            job_type=entry.kind,
            mode=mode,
            # Offline too, each attempt or shard is synced separately, and must append to the earlier ones.
            resume="allow",
            settings=wandb.Settings(**PRIVACY_SETTINGS, silent=True, x_transaction_log_flush_interval=FLUSH_SECONDS),
        )
        run.define_metric(STEP_KEY)
        run.define_metric("*", step_metric=STEP_KEY, step_sync=True)
        return WandbLogger(experiment=run)

    def log_files(self, logger: "WandbLogger", run: RunFolder, disclosure: Disclosure) -> None:
        import wandb

        try:
            for name, table in _collect_tables(run, disclosure, self.subjects).items():
                logger.log_table(f"tables/{name}", dataframe=table)
            for figure in sorted(run.path.glob("figures/[!.]*.png")):
                shows_individuals = figure.name.startswith(("subjects_", "subgroups"))
                if self.subjects or (not shows_individuals and disclosure.allows_figure(figure.name)):
                    logger.log_image(f"figures/{figure.stem}", [str(figure)])
            if self.model and (run.path / "model" / "weights.safetensors").exists():
                logger.experiment.log_artifact(
                    _create_model_artifact(run.path / "model", f"model-{logger.experiment.id}")
                )
        except wandb.Error as error:
            raise OSError(
                f"The results are in {run.path}, but logging them to W&B failed: {error}. Repeat the command to retry."
            ) from None


@contextmanager
def _set_client_environment(directory: Path) -> Iterator[None]:
    """Temporarily default W&B's data, cache and (without user settings) config paths to under ``directory``."""
    variables = {
        # This also governs the client's usage analytics. The paths are set because a container may have no home.
        "WANDB_ERROR_REPORTING": "false",
        "WANDB_DATA_DIR": str(directory / "data"),
        "WANDB_CACHE_DIR": str(directory / "cache"),
    }
    # A user's settings can name the server to log to, so they must stay readable.
    if not os.access(os.path.expanduser("~/.config/wandb/settings"), os.R_OK):  # noqa: PTH111
        variables["WANDB_CONFIG_DIR"] = str(directory / "config")
    added = {name: value for name, value in variables.items() if name not in os.environ}
    os.environ.update(added)
    try:
        yield
    finally:
        for name in added:
            os.environ.pop(name, None)


def _describe_location(run: Any) -> str:
    if run.disabled:
        return "W&B is disabled, so nothing was logged."
    if not run.offline:
        return f"Logged to W&B: {run.url}"
    # Each attempt at a study leaves a part of its run.
    parts = sorted(Path(run.dir).parents[1].glob(f"offline-run-*-{run.id}*"))
    return f"Logged to W&B offline. To upload it: wandb login && wandb sync {shlex.join(map(str, parts))}"


def _collect_tables(run: RunFolder, disclosure: Disclosure, subjects: bool) -> dict[str, pd.DataFrame]:
    results = run.read_results()
    # The mean and SD over two sites reveal each site's score.
    hidden = {"std": None} if disclosure.small_site and results.mean_over_sites else {}
    scores = [
        {"task": task, "metric": metric, **to_json(results.tasks[task][metric]), **hidden}
        for task, metric in disclosure.list_scores()
    ]
    tables = {"scores": pd.DataFrame(scores)}
    for name in (*TABLE_NAMES, "edges", *(["predictions"] if subjects else [])):
        if (run.path / f"{name}.tsv").exists():
            tables[name] = disclosure.filter_rows(run.table(f"{name}.tsv"))
    if "edges" in tables:
        # A network that reads time series has no edge weights.
        column = "weight" if tables["edges"]["weight"].notna().any() else "pattern"
        strongest = tables["edges"].sort_values(column, key=abs, ascending=False)
        tables["edges"] = strongest.groupby("task").head(MAX_EDGE_COUNT)
    # A W&B column has one type, which accepts None, but not NaN in a text column.
    return {name: table.astype(object).where(table.notna(), None) for name, table in tables.items()}


def _create_model_artifact(directory: Path, name: str) -> Any:
    """Return a W&B artifact of the model in ``directory``, without scan fingerprints, data paths or filters."""
    import wandb

    artifact = wandb.Artifact(name, type="model")
    artifact.add_file(str(directory / "weights.safetensors"))
    description = json.loads((directory / "model.json").read_bytes())
    # A model of an earlier format can hold paths and filters.
    description["data"] = remove_data_paths(description["data"])
    with artifact.new_file("model.json", encoding="utf-8") as file:
        json.dump(description, file, indent=1)
    return artifact
