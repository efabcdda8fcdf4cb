"""Reads and writes a run directory, and ensures that one run never overwrites another."""

import glob
import html
import json
import re
import secrets
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache
from importlib.metadata import version
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import yaml
from filelock import FileLock

from neuromtl.configs import load_yaml
from neuromtl.data.cohort import Cohort
from neuromtl.errors import InputError
from neuromtl.files import (
    create_damaged_file_error,
    remove_partial_files,
    verify_checksum,
    write_atomically,
    write_text,
)
from neuromtl.hashing import compute_digest, compute_file_checksum
from neuromtl.statistics.results import Interval
from neuromtl.statistics.run_metrics import RunMetrics
from neuromtl.statistics.serialization import from_json
from neuromtl.study.outputs.migrations import check_format_1_run, migrate_format_1_config
from neuromtl.study.result_settings import flatten_result_settings, list_changed_keys

FORMAT = 4
#: The first format with decision scores. Earlier formats pooled the folds' raw predictions.
DECISION_SCORE_FORMAT = 3
OUTDATED_FORMAT_WARNING = (
    "These figures were stored by an earlier release, whose cross-validated r and AUROC are biased low in small "
    "cohorts. Run the study again with another out to correct them."
)
_read_version = cache(version)
RECORDED_PACKAGES = (
    "neuromtl",
    "torch",
    "lightning",
    "torchmetrics",
    "numpy",
    "numba",
    "pandas",
    "scikit-learn",
    "nilearn",
)
TEXT_COLUMNS = (
    "subject",
    "covariate",
    "level",
    "cohort",
    "site",
    "task",
    "source",
    "class",
    "fold",
    "prediction_set",
    "reason",
    "by",
    "subgroup",
    "reference",
    "region",
    "region_1",
    "region_2",
    "network",
    "network_1",
    "network_2",
    "run",
    "features",
    "model",
    "device",
)
READ_CHUNK_ROW_COUNT = 200_000
#: A spreadsheet evaluates a cell that starts with one of these characters, unless an apostrophe precedes it.
FORMULA_PATTERN = re.compile(r"^(?='*[=+\-@\t\r])")
ESCAPE_PATTERN = re.compile(r"^'(?='*[=+\-@\t\r])")
DIFFERENT_RUN_MESSAGE = "holds a different run"
LOCK_FILE = ".lock"
#: Contains one token file for each logger that has a subdirectory in the run directory.
LOG_TOKEN_DIRECTORY = ".logs"


def compute_cohort_digest(cohort: Cohort, *arrays: np.ndarray) -> str:
    """Return the SHA-256 digest of the subjects, tasks, regions, edges and targets of ``cohort``, and ``arrays``."""
    subjects = cohort.subjects.drop(columns=["person", "family", "row"], errors="ignore").to_csv()
    description = json.dumps([repr(cohort.tasks), cohort.regions and cohort.regions.describe()])
    buffers = (np.ascontiguousarray(array).data for array in (cohort.edges, cohort.targets, *arrays))
    return compute_digest(chain([subjects.encode(), description.encode()], buffers))


def get_default_directory(config: Mapping[str, Any], input_digest: str, *labels: str) -> Path:
    """Return the path ``runs/<data name>-<labels>-<hash>``, hashing the result settings and ``input_digest``.

    A release with fewer keys gives the same run another hash. If that directory exists, it is returned instead.
    """
    digest = compute_digest(
        json.dumps([flatten_result_settings(config), input_digest, FORMAT], sort_keys=True).encode(), 8
    )
    prefix = "-".join([config.get("data", {}).get("name", "cohort"), *labels])
    directory = Path("runs", f"{prefix}-{digest}")
    if not directory.exists():
        for path in sorted(directory.parent.glob(f"{glob.escape(prefix)}-{'[0-9a-f]' * len(digest)}")):
            with suppress(InputError):
                recorded = RunFolder(path).config()
                is_same_data = {"inputs": input_digest, "format": FORMAT}.items() <= recorded["provenance"].items()
                if is_same_data and not list_changed_keys(recorded, config, FORMAT):
                    return path
    return directory


@dataclass(frozen=True)
class RunFolder:
    """A run directory, as ``run_study`` returns it. In a notebook it displays its scores and findings.

    Example:
        ``RunFolder("runs/my-study").scores``
    """

    path: Path
    _checksums: dict[str, str] = field(default_factory=dict, repr=False, compare=False)

    def __post_init__(self) -> None:
        vars(self).update(path=Path(self.path).expanduser())

    @property
    def predictions(self) -> pd.DataFrame:
        """Each subject's held-out ``prediction`` beside its ``target``, for every task and repeat."""
        return self._read_result_table("predictions.tsv")

    @property
    def edges(self) -> pd.DataFrame:
        """A row for each task and edge, with its ``weight`` in the final model and its Haufe ``pattern``."""
        return self._read_result_table("edges.tsv")

    @property
    def subjects(self) -> pd.DataFrame:
        """Every row of the participants table, whether it was ``used``, and the ``reason`` if not."""
        return self._read_result_table("subjects.tsv")

    @property
    def scores(self) -> pd.DataFrame:
        """A row for each task and metric: its ``mean`` and ``std`` over repeats, and its 95% interval."""
        results = self.read_results()
        rows = []
        for task, task_scores in results.tasks.items():
            intervals = results.assessment[task].intervals if task in results.assessment else {}
            for metric, score in task_scores.items():
                interval = intervals.get(metric, Interval(None, None, None))
                rows.append((task, metric, score.mean, score.std, interval.low, interval.high))
        dtypes = dict.fromkeys(("mean", "std", "low", "high"), float)
        return pd.DataFrame(rows, columns=["task", "metric", *dtypes]).astype(dtypes)

    def _read_result_table(self, name: str) -> pd.DataFrame:
        if name not in self.metrics().get("checksums", [name]):
            raise InputError(f"{self.path} has no {name}: this kind of run does not write it. Open a training run.")
        return self.table(name)

    def _repr_html_(self) -> str | None:
        if not self.complete:
            return None
        assessments = self.read_results().assessment
        lines = [f"{task}: {finding.text}" for task in assessments for finding in assessments[task].findings]
        table = self.scores.to_html(index=False, float_format="{:.3f}".format, na_rep="")
        items = "".join(f"<li>{html.escape(line)}</li>" for line in lines + self.list_warnings())
        return f"<p><code>{html.escape(str(self.path))}</code></p>{table}<ul>{items}</ul>"

    @property
    def complete(self) -> bool:
        """Whether the run has finished, which is when ``metrics.json`` exists."""
        return (self.path / "metrics.json").is_file()

    @property
    def progress(self) -> Path:
        """The directory of the work units' checkpoints."""
        return self.path / "progress"

    def get_checkpoint_path(self, index: int) -> Path:
        return self.progress / f"chunk-{index:05d}.safetensors"

    def config(self) -> dict[str, Any]:
        path = self.path / "config.yaml"
        try:
            config = load_yaml(path)
            is_newer = config["provenance"]["format"] > FORMAT
        except (OSError, yaml.YAMLError, KeyError, TypeError):
            if self.complete or self.progress.exists():
                raise create_damaged_file_error(path, "it is unreadable or lacks provenance.format") from None
            raise InputError(f"{self.path} is not a run directory: it has no config.yaml from neuromtl.") from None
        if is_newer:
            run_format = config["provenance"]["format"]
            raise InputError(f"{self.path} has format {run_format}; neuromtl reads up to {FORMAT}. Upgrade neuromtl.")
        return migrate_format_1_config(config) if config["provenance"]["format"] == 1 else config

    def metrics(self) -> dict[str, Any]:
        if not self.complete:
            raise InputError(f"{self.path} holds no finished run. Run its command again to finish it.")
        return read_json(self.path / "metrics.json")

    def read_results(self) -> RunMetrics:
        """Return the scores in ``metrics.json`` (no ``tasks`` for a comparison); ``InputError`` if unfinished."""
        return from_json(RunMetrics, {"tasks": {}, "targets": {}} | self.metrics())

    def list_warnings(self) -> list[str]:
        """Return the run's warnings, preceded by one on biased r and AUROC if an earlier release wrote the run."""
        config = self.config()
        warnings = self.read_results().warnings
        is_outdated = "cv" in config and config["provenance"]["format"] < DECISION_SCORE_FORMAT
        return [OUTDATED_FORMAT_WARNING, *warnings] if is_outdated else warnings

    def verify(self, *names: str) -> None:
        """Raise ``InputError`` if a table in ``names``, by default any table, does not match its stored checksum."""
        metrics = self.metrics()
        if "checksums" not in metrics:
            check_format_1_run(self.path, metrics)
        for name, expected in metrics.get("checksums", {}).items():
            if name in names or not names:
                verify_checksum(self.path / name, expected)

    def table(self, name: str) -> pd.DataFrame:
        if self.complete:
            self.verify(name)
        return pd.concat(self.read_table_chunks(name), ignore_index=True)

    def read_table_chunks(self, name: str, columns: Sequence[str] | None = None) -> Iterator[pd.DataFrame]:
        """Yield TSV file ``name`` in row batches, with only ``columns`` if given; ``InputError`` if unreadable."""
        try:
            with pd.read_csv(
                self.path / name,
                sep="\t",
                usecols=lambda column: columns is None or column in columns,
                dtype=dict.fromkeys(TEXT_COLUMNS, str),
                keep_default_na=False,
                na_values=[""],
                chunksize=READ_CHUNK_ROW_COUNT,
            ) as reader:
                for chunk in reader:
                    yield _replace_in_text_columns(chunk, ESCAPE_PATTERN, "")
        except (FileNotFoundError, ValueError) as error:
            raise create_damaged_file_error(self.path / name, error) from None

    def write_table(self, name: str, table: pd.DataFrame) -> None:
        with write_atomically(self.path / name) as temporary:
            table = _replace_in_text_columns(table, FORMULA_PATTERN, "'")
            if name != "edges.tsv" or not _write_unquoted_table(table, temporary):
                table.to_csv(temporary, sep="\t", index=False)
            self._checksums[name] = compute_file_checksum(temporary)

    def finish(self, metrics: Mapping[str, Any]) -> None:
        """Write ``metrics`` and the tables' checksums to ``metrics.json``, which marks the run as complete."""
        self.write_json("metrics.json", {**metrics, "checksums": self._checksums})

    def write_json(self, name: str, content: Mapping[str, Any]) -> None:
        write_text(self.path / name, json.dumps(content, indent=2, allow_nan=False) + "\n")

    def lock(self) -> FileLock:
        return FileLock(self.path / LOCK_FILE)

    @property
    def is_empty(self) -> bool:
        """Whether the directory is absent or contains only logs and hidden files."""
        return not self.path.is_file() and not self._list_contents()

    def get_log_token(self, name: str) -> str:
        """Reserve the subdirectory ``name`` for a logger, and return its random token, which is stored on first use."""
        path = self.path / LOG_TOKEN_DIRECTORY / name
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_name(LOCK_FILE)):
            if not path.exists():
                write_text(path, secrets.token_hex(16))
            return path.read_text(encoding="utf-8")

    @contextmanager
    def claim(self, config: Mapping[str, Any], input_digest: str, **provenance: Any) -> Iterator[None]:
        """Start or resume the run with this ``config`` and data hash; raise ``InputError`` if another is here.

        A new run that raises ``InputError`` before it saves anything is removed, apart from its logs. On exit, a
        complete run's checkpoints are removed.
        """
        if self.path.is_file():
            raise InputError(f"out={self.path} is a file; expected a directory.")
        config_path = self.path / "config.yaml"
        if self._list_contents() and not config_path.exists():
            raise InputError(f"out={self.path} already holds other files; expected a new or empty directory.")
        self.path.mkdir(parents=True, exist_ok=True)
        with self.lock():
            is_new = not config_path.exists()
            if not is_new:
                self._check_same_run(config, input_digest)
            if self.complete:
                self.verify()
            elif is_new or self.config()["provenance"]["format"] < FORMAT:
                # The checkpoints of an earlier format lack values that the results need.
                self._remove_checkpoints()
                versions = {package: _read_version(package) for package in RECORDED_PACKAGES}
                # The format is the last key, so that a truncated file lacks it.
                provenance = {"inputs": input_digest, "versions": versions, **provenance, "format": FORMAT}
                self._write_config({**config, "provenance": provenance})
        try:
            yield
        except InputError:
            if is_new and self._list_contents() == [config_path]:
                config_path.unlink()
                (self.path / LOCK_FILE).unlink(missing_ok=True)
                with suppress(OSError):
                    self.path.rmdir()
            raise
        if self.complete and self.progress.exists():
            with self.lock():
                # Only checkpoints and partial files are removed. Any other file belongs to the user.
                self._remove_checkpoints()
                for directory in (self.path, self.path / "model", self.progress):
                    remove_partial_files(directory)
                with suppress(OSError):
                    self.progress.rmdir()

    def _remove_checkpoints(self) -> None:
        for path in self.progress.glob(f"chunk-{'[0-9]' * 5}.safetensors"):
            path.unlink(missing_ok=True)

    def record_device(
        self, device_type: str, gpu: Mapping[str, str] | None = None, verdicts: Mapping[str, str] | None = None
    ) -> None:
        """Add ``device_type``, any ``gpu`` description and its fast paths' test ``verdicts`` to config.yaml."""
        with self.lock():
            config = load_yaml(self.path / "config.yaml")
            recorded = config["provenance"]
            device_types = dict.fromkeys([*recorded.get("device", device_type).split("+"), device_type])
            provenance = recorded | {"device": "+".join(device_types)}
            if gpu:
                provenance["gpus"] = _add_gpu_record(recorded.get("gpus", []), gpu, verdicts or {})
            if provenance != recorded:
                provenance["format"] = provenance.pop("format")
                self._write_config({**config, "provenance": provenance})

    def _write_config(self, config: Mapping[str, Any]) -> None:
        write_text(self.path / "config.yaml", yaml.safe_dump(config, sort_keys=False, allow_unicode=True))

    def _list_contents(self) -> list[Path]:
        visible = (path for path in self.path.glob("*") if not path.name.startswith("."))
        return [path for path in visible if not (self.path / LOG_TOKEN_DIRECTORY / path.name).exists()]

    def _check_same_run(self, config: Mapping[str, Any], input_digest: str) -> None:
        recorded = self.config()
        old = flatten_result_settings(recorded)
        new = flatten_result_settings(config)
        if changed := list_changed_keys(recorded, config, FORMAT):
            cause = f"{changed[0]} is {old.get(changed[0])} there and {new.get(changed[0])} here"
        elif recorded["provenance"]["inputs"] != input_digest:
            is_current = recorded["provenance"]["format"] == FORMAT
            cause = "its data differs" if is_current else "its data differs, or an earlier release made other folds"
            if "model.network" in new:
                cause = f"its data or the code of {new['model.network']} differs"
        else:
            return
        raise InputError(f"out={self.path} {DIFFERENT_RUN_MESSAGE} ({cause}). Change out, or remove that directory.")


def _add_gpu_record(records: list[Any], gpu: Mapping[str, str], verdicts: Mapping[str, str]) -> list[Any]:
    """Return ``records`` with fast-path test ``verdicts`` merged into ``gpu``'s record, or appended on conflict."""
    for index, record in enumerate(records):
        is_consistent = all(record["paths"].get(path, verdict) == verdict for path, verdict in verdicts.items())
        if gpu.items() <= record.items() and is_consistent:
            return [*records[:index], {**record, "paths": {**record["paths"], **verdicts}}, *records[index + 1 :]]
    return [*records, {**gpu, "paths": dict(verdicts)}]


def read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (FileNotFoundError, ValueError, TypeError) as error:
        raise create_damaged_file_error(path, error) from None


def _write_unquoted_table(table: pd.DataFrame, path: Path) -> bool:
    """Write TSV with Arrow, which formats numbers ten times faster than pandas. Return False if a text needs quotes."""
    from pyarrow import ArrowInvalid, Table, csv

    options = csv.WriteOptions(delimiter="\t", quoting_style="none", quoting_header="none")
    try:
        csv.write_csv(Table.from_pandas(table, preserve_index=False), str(path), options)
    except ArrowInvalid:
        return False
    return True


def _replace_in_text_columns(table: pd.DataFrame, pattern: re.Pattern[str], replacement: str) -> pd.DataFrame:
    edited = {}
    for name, values in table.items():
        if not pd.api.types.is_numeric_dtype(values):
            texts = (value for value in values.unique() if isinstance(value, str) and pattern.match(value))
            changes = {text: pattern.sub(replacement, text) for text in texts}
            # Series.replace raises an error for a categorical column.
            edited[str(name)] = values.astype(object).map(changes).fillna(values.astype(object)) if changes else values
    return table.assign(**edited)
