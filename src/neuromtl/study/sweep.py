"""Record and rank a sweep's jobs, and compute the headline: the nested cross-validated score of job selection."""

import json
import tempfile
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from neuromtl.errors import InputError
from neuromtl.files import write_text
from neuromtl.hashing import compute_digest, compute_file_checksum
from neuromtl.statistics.metrics import DECISION_COLUMN, summarise_metrics
from neuromtl.statistics.prediction_tables import create_scorer_from_table
from neuromtl.statistics.run_metrics import InnerScore
from neuromtl.statistics.serialization import to_json
from neuromtl.study.run_folder import DIFFERENT_RUN_MESSAGE, RunFolder, read_json

#: Jobs whose predictions agree in these columns are interchangeable in each fold.
LAYOUT_COLUMNS = ["subject", "task", "repeat", "fold", "target"]
SUMMARY_FILES = ("sweep.json", "sweep.tsv", "sweep.png", "headline.tsv")
HYDRA_FILES = ("multirun.yaml", "optimization_results.yaml")
CHECKSUMS_FILE = "summaries.json"


@dataclass(frozen=True)
class Job:
    """A job's record, stored under these field names. ``settings`` are its overrides; ``error`` is None on success."""

    number: int
    settings: dict[str, str]
    error: str | None


@dataclass(frozen=True)
class SweepDirectory:
    """The output directory of a sweep. It contains a run directory for each job, named by the job's number."""

    path: Path

    @property
    def _records_directory(self) -> Path:
        return self.path / ".jobs"

    def initialize(self, keep_jobs: bool = False) -> int:
        """Return the next job number, clearing job records unless ``keep_jobs``; raise if ``path`` is not a sweep's."""
        if self.path.is_file():
            raise InputError(f"out={self.path} is a file; expected a directory for the sweep.")
        if (self.path / "config.yaml").exists():
            raise InputError(f"out={self.path} holds a single run. Set out to another directory for the sweep.")
        self._check_overwrite(*SUMMARY_FILES, *(() if self._records_directory.is_dir() else HYDRA_FILES))
        self._records_directory.mkdir(parents=True, exist_ok=True)
        self._record_checksums(self.path)
        if not keep_jobs:
            for path in self._records_directory.glob("[0-9]*.json"):
                path.unlink()
        return max((job.number + 1 for job in self.read_jobs()), default=0)

    def _check_overwrite(self, *file_names: str) -> None:
        """Raise ``InputError`` if one of ``file_names`` exists without a checksum that this sweep recorded."""
        checksums_path = self._records_directory / CHECKSUMS_FILE
        # Format 1 recorded no checksums, and format 2 a single string for each file.
        if self._records_directory.is_dir() and not checksums_path.exists():
            return
        recorded = read_json(checksums_path) if checksums_path.exists() else {}
        checksums = {name: [value] if isinstance(value, str) else value for name, value in recorded.items()}
        for path in (self.path / name for name in file_names):
            if path.exists() and not (path.is_file() and compute_file_checksum(path) in checksums.get(path.name, ())):
                raise InputError(
                    f"The sweep would overwrite {path}, which it did not write or which was modified. "
                    "Move the file, or set out to another directory."
                )

    def _record_checksums(self, *directories: Path) -> None:
        checksums = {
            name: [compute_file_checksum(directory / name) for directory in directories if (directory / name).is_file()]
            for name in SUMMARY_FILES
        }
        write_text(self._records_directory / CHECKSUMS_FILE, json.dumps(checksums))

    @contextmanager
    def stage_summaries(self) -> Iterator[Path]:
        """Yield a temporary directory for summary files, and then move its files to the sweep directory.

        Both versions' checksums are recorded first, so that either is accepted if the move is interrupted.
        """
        with tempfile.TemporaryDirectory(dir=self._records_directory) as name:
            yield Path(name)
            self._record_checksums(self.path, Path(name))
            for path in list(Path(name).iterdir()):
                path.replace(self.path / path.name)

    def record_job(self, job: Job) -> None:
        write_text(self._records_directory / f"{job.number}.json", json.dumps(asdict(job)))

    def remove_job_record(self, job: Job) -> None:
        (self._records_directory / f"{job.number}.json").unlink()

    def read_jobs(self) -> list[Job]:
        jobs = (Job(**read_json(path)) for path in self._records_directory.glob("[0-9]*.json"))
        return sorted(jobs, key=lambda job: job.number)

    def get_run(self, number: int) -> RunFolder:
        return RunFolder(self.path / str(number))

    def read_summary(self) -> dict[str, Any]:
        return read_json(self.path / "sweep.json")

    def write_summaries(self, independent_job_count: int | None = None) -> bool:
        """Write ``sweep.json``, ``sweep.tsv`` and ``headline.tsv`` (nested CV of job selection); return whether it did.

        Nothing is written if no job finished or the directory holds another sweep. A search selects only among its
        first ``independent_job_count`` jobs, since later proposals depend on inner scores that involve every subject.
        """
        jobs = self.read_jobs()
        finished_jobs = [job for job in jobs if job.error is None and self.get_run(job.number).complete]
        # This error means that the directory belongs to another sweep, whose summary must be preserved.
        if not finished_jobs or any(DIFFERENT_RUN_MESSAGE in (job.error or "") for job in jobs):
            return False
        keys = dict.fromkeys(key for job in jobs for key in job.settings)
        varied_keys = [key for key in keys if len({job.settings.get(key) for job in jobs}) > 1]
        jobs_by_layout = defaultdict(list)
        for job in finished_jobs:
            jobs_by_layout[_compute_layout_digest(self.get_run(job.number))].append(job)
        job_limit = np.inf if independent_job_count is None else independent_job_count
        candidates = {job.number for job in finished_jobs if job.number < job_limit}
        groups = []
        headline_tables = []
        for number, group_jobs in enumerate(jobs_by_layout.values(), 1):
            group, predictions = self._compare_jobs(group_jobs, varied_keys, candidates)
            groups.append(group)
            if predictions is not None:
                headline_tables.append(predictions.assign(group=number))
        failed = [_describe_job(job, varied_keys) | {"error": job.error} for job in jobs if job.error is not None]
        is_adaptive = len(candidates) < len(finished_jobs)
        summary = {"adaptive": is_adaptive, "varied": varied_keys, "groups": groups, "failed": failed}
        self._check_overwrite(*SUMMARY_FILES)
        with self.stage_summaries() as staging_directory:
            files = RunFolder(staging_directory)
            files.write_table("sweep.tsv", _create_job_table(summary))
            if headline_tables:
                files.write_table("headline.tsv", pd.concat(headline_tables))
            files.write_json("sweep.json", summary)
        if not headline_tables:
            (self.path / "headline.tsv").unlink(missing_ok=True)
        return True

    def _compare_jobs(
        self, jobs: list[Job], varied_keys: list[str], candidates: set[int]
    ) -> tuple[dict[str, Any], pd.DataFrame | None]:
        """Rank ``jobs``, which share folds and targets, by inner score. Return a summary and nested-CV predictions.

        Each fold's predictions come from its best job among the numbers ``candidates``; None if there is no choice.
        """
        results = {job.number: self.get_run(job.number).read_results() for job in jobs}
        first_results = results[jobs[0].number]
        tasks = first_results.list_tasks()
        inner_scores = {
            number: job_results.inner_score
            for number, job_results in results.items()
            if self.get_run(number).config()["inner_score"] and job_results.inner_score
        }
        means = {number: scores.mean for number, scores in inner_scores.items() if scores.mean is not None}
        ranks = {number: rank for rank, number in enumerate(sorted(means, key=lambda number: -means[number]), 1)}
        rows = [
            _describe_job(job, varied_keys)
            | {
                "rank": ranks.get(job.number),
                "inner_score": means.get(job.number),
                "test": {task.name: to_json(results[job.number].tasks[task.name]) for task in tasks},
            }
            for job in sorted(jobs, key=lambda job: ranks.get(job.number, np.inf))
        ]
        group = {"metrics": {task.name: task.kind.primary_metric for task in tasks}, "jobs": rows, "headline": None}
        if len(inner_scores) < 2 or candidates.isdisjoint(inner_scores):
            return group, None
        inner_scores = {number: scores for number, scores in inner_scores.items() if number in candidates}
        best_jobs = _select_best_jobs(inner_scores)
        tables = []
        for number in sorted(set(best_jobs.values())):
            table = self.get_run(number).table("predictions.tsv")
            selected_mask = [best_jobs[fold] == number for fold in zip(table["repeat"], table["fold"], strict=True)]
            tables.append(table[selected_mask].assign(job=number))
        predictions = pd.concat(tables)
        if not all(DECISION_COLUMN in table for table in tables):
            predictions = predictions.drop(columns=DECISION_COLUMN, errors="ignore")
        subjects = self.get_run(jobs[0].number).table("subjects.tsv").query("used")
        # Intervals require the groups of related subjects, which runs of earlier releases do not record.
        grouped = predictions.merge(subjects[["subject", "group"]]) if "group" in subjects else None
        by_site = bool(first_results.mean_over_sites)
        headline = {
            "intervals": {
                task.name: dict.fromkeys(task.kind.metrics)
                if grouped is None
                else to_json(
                    create_scorer_from_table(task, grouped[grouped["task"] == task.name], by_site).compute_intervals()
                )
                for task in tasks
            },
            "tasks": {
                task.name: to_json(summarise_metrics(task, predictions[predictions["task"] == task.name], by_site))
                for task in tasks
            },
            "job_count": len(inner_scores),
            "folds_won": {str(number): count for number, count in Counter(best_jobs.values()).most_common()},
        }
        return {**group, "headline": headline}, predictions


def _select_best_jobs(inner_scores: dict[int, InnerScore]) -> dict[tuple[int, str], int]:
    """Return the number of the job with the best inner score for each ``(repeat, fold)``. Ties go to the first job.

    Selecting by the mean over folds would leak: a fold's test subjects contribute to the other folds' inner scores.
    """
    scores_by_fold: dict[tuple[int, str], dict[int, float]] = defaultdict(dict)
    for number, job_scores in inner_scores.items():
        for fold in job_scores.folds:
            scores_by_fold[fold.repeat, str(fold.fold)][number] = -np.inf if fold.score is None else fold.score
    return {fold: max(scores, key=scores.__getitem__) for fold, scores in scores_by_fold.items()}


def _compute_layout_digest(run: RunFolder) -> str:
    rows = run.table("predictions.tsv")[LAYOUT_COLUMNS].sort_values(LAYOUT_COLUMNS)
    return compute_digest(rows.to_csv(index=False).encode())


def _describe_job(job: Job, varied_keys: list[str]) -> dict[str, Any]:
    return {"job": job.number, "settings": {key: job.settings.get(key, "") for key in varied_keys}}


def _create_job_table(summary: dict[str, Any]) -> pd.DataFrame:
    """Return a row for each job. The columns of swept keys have a prefix, so that they cannot collide with others."""

    def get_setting_columns(job: dict[str, Any]) -> dict[str, str]:
        return {f"set:{key}": value for key, value in job["settings"].items()}

    rows = [
        {"group": number, "rank": job["rank"], "job": job["job"], **get_setting_columns(job)}
        | {"inner_score": job["inner_score"]}
        | {
            f"exploratory:{task}:{metric}": score["mean"]
            for task, scores in job["test"].items()
            for metric, score in scores.items()
        }
        for number, group in enumerate(summary["groups"], 1)
        for job in group["jobs"]
    ]
    rows += [{"job": job["job"], **get_setting_columns(job), "error": job["error"]} for job in summary["failed"]]
    return pd.DataFrame(rows).astype({"group": "Int64", "rank": "Int64"})
