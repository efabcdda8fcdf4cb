"""Reads finished runs, checks that they have the same folds, and writes the comparison of their scores."""

from collections.abc import Mapping, Sequence
from itertools import combinations
from pathlib import Path
from typing import Any

import pandas as pd

from neuromtl.errors import InputError
from neuromtl.hashing import compute_digest
from neuromtl.statistics.comparison import compare_predictions, compute_wilcoxon_p
from neuromtl.statistics.estimates import METRICS
from neuromtl.statistics.metrics import DECISION_COLUMN, compute_metrics
from neuromtl.statistics.multiplicity import adjust_holm
from neuromtl.statistics.results import nan_to_none
from neuromtl.statistics.run_metrics import Comparison, ComparisonMetrics
from neuromtl.statistics.serialization import from_json, to_json
from neuromtl.study.assessment.other_tools import read_predictions
from neuromtl.study.run_folder import RunFolder, get_default_directory
from neuromtl.tasks import Task

OTHER_TOOL_WARNING = "has the run's subjects, targets and test folds. Its training sets cannot be checked."
WITHIN_FOLDS_WARNING = "has no decision_score, so its comparisons compute AUROC and r within folds."


def compare_runs(
    runs: Sequence[Path],
    out: Path | None = None,
    *,
    metric: str | None = None,
    against_first: bool = False,
    config: Mapping[str, Any] | None = None,
) -> RunFolder:
    """Test the score difference of each pair of ``runs`` on each shared task, Holm-corrected. Return directory ``out``.

    Args:
        runs: two or more paths: at least one run directory, and any TSV files of other tools' predictions.
        metric: used for the tasks that have it. By default AUROC or r.
        against_first: pair only the first run with each other one.
    """
    if len(runs) < 2 or len({run.resolve() for run in runs}) < len(runs):
        raise InputError(f"compare=[{','.join(map(str, runs))}] is invalid; expected two or more different runs.")
    tables, tasks, by_site = _read_runs(runs)
    allowed = [name for name in METRICS if any(name in task.kind.metrics for task in tasks)]
    if metric is not None and metric not in allowed:
        raise InputError(f"metric={metric} is not a metric of these runs. Use one of {', '.join(allowed)}.")
    pairs = [pair for pair in combinations(runs, 2) if pair[0] == runs[0] or not against_first]
    rows = []
    for task in tasks:
        name = metric if metric is not None and metric in task.kind.metrics else task.kind.primary_metric
        _check_probabilities(task, name, tables)
        task_tables = _align_tables(task, tables)
        fold_scores = _score_folds(task, name, task_tables)
        for pair in pairs:
            differences = fold_scores[list(pair)].dropna().to_numpy() @ [1, -1]
            test = compare_predictions(task, name, [task_tables[run] for run in pair], by_site)
            keys = {"task": task.name, "metric": name, "run_a": str(pair[0]), "run_b": str(pair[1])}
            wilcoxon_p = compute_wilcoxon_p(differences)
            rows.append({**keys, "folds": len(differences), **test._asdict(), "wilcoxon_p": wilcoxon_p})
    table = pd.DataFrame(rows)
    for column in ("p", "wilcoxon_p"):
        table[f"{column}_holm"] = adjust_holm(table[column].to_numpy())
    config = dict(config or {})
    files = (run if run.is_file() else run / "predictions.tsv" for run in runs)
    digest = compute_digest(map(Path.read_bytes, files))
    directory = RunFolder(out or get_default_directory(config, digest, "comparison"))
    with directory.claim(config, digest):
        if not directory.complete:
            directory.write_table("comparison.tsv", table)
            comparisons = [_convert_row(row) for row in table.to_dict("records")]
            directory.finish(to_json(ComparisonMetrics(comparisons, _list_warnings(runs, tables, tasks, by_site))))
    return directory


def _convert_row(row: Mapping[Any, Any]) -> Comparison:
    values = {key: nan_to_none(value) if isinstance(value, float) else value for key, value in row.items()}
    return from_json(Comparison, values)


def _list_warnings(
    runs: Sequence[Path], tables: Mapping[Path, pd.DataFrame], tasks: list[Task], by_site: bool
) -> list[str]:
    names = {name for table in tables.values() for name in table["task"].unique()}
    skipped = ", ".join(sorted(names - {task.name for task in tasks}))
    warnings = [f"Tasks that some runs lack were not compared: {skipped}."] if skipped else []
    warnings += [f"{run} {OTHER_TOOL_WARNING}" for run in runs if run.is_file()]
    return warnings + [
        f"{run} {WITHIN_FOLDS_WARNING}" for run in runs if DECISION_COLUMN not in tables[run] and not by_site
    ]


def _read_runs(runs: Sequence[Path]) -> tuple[dict[Path, pd.DataFrame], list[Task], bool]:
    """Return ``(predictions by run, tasks that all runs have, whether any run's scores are means over sites)``."""
    if absent := [run for run in runs if not run.exists()]:
        raise InputError(f"{absent[0]} does not exist; expected a run directory or a TSV file of predictions.")
    directories = [run for run in runs if not run.is_file()]
    if not directories:
        raise InputError(f"compare lists only files ({len(runs)}); add the run directory whose folds they used.")
    tables = {}
    task_lists = []
    by_site = False
    for run in directories:
        directory = RunFolder(run)
        if "cv" not in directory.config():
            raise InputError(f"{run} is not a cross-validated run. Compare directories that train.py wrote.")
        results = directory.read_results()
        by_site |= bool(results.mean_over_sites)
        task_lists.append(results.list_tasks())
        tables[run] = directory.table("predictions.tsv")
    for file in (run for run in runs if run not in directories):
        tables[file] = read_predictions(file, directories[0], tables[directories[0]])
        names = set(tables[file]["task"])
        task_lists.append([task for task in task_lists[0] if task.name in names])
    common_tasks = [task for task in task_lists[0] if all(task in tasks for tasks in task_lists)]
    if not common_tasks:
        raise InputError(f"{' and '.join(map(str, runs))} have no task in common. Compare runs of the same target.")
    groups = _read_groups([RunFolder(run) for run in directories])
    tables = {run: table.assign(group=table["subject"].map(groups)) for run, table in tables.items()}
    return tables, common_tasks, by_site


def _read_groups(runs: list[RunFolder]) -> pd.Series:
    """Return each subject's group (family), indexed by subject ID. Without recorded groups, it is the ID itself."""
    subjects = max((run.subjects.query("used") for run in runs), key=lambda table: "group" in table)
    return subjects.get("group", subjects["subject"]).set_axis(subjects["subject"])


def _check_probabilities(task: Task, metric: str, tables: Mapping[Path, pd.DataFrame]) -> None:
    if not task.kind.is_classification or metric == task.kind.primary_metric:
        return
    for run, table in tables.items():
        if not table.loc[table["task"] == task.name, "prediction"].dropna().between(0, 1).all():
            raise InputError(f"metric={metric} needs probabilities, but {run} has values outside [0, 1]. Omit metric.")


def _align_tables(task: Task, tables: Mapping[Path, pd.DataFrame]) -> dict[Path, pd.DataFrame]:
    """Return each run's predictions for ``task``, sorted alike; ``InputError`` if subjects, folds or targets differ."""
    aligned = {}
    sort_columns = ["repeat", "subject", *task.kind.identity_columns]
    for run, table in tables.items():
        rows = table[table["task"] == task.name].sort_values(sort_columns, ignore_index=True)
        # Each fold is renamed after its first subject, so that equal partitions compare equal.
        aligned[run] = rows.assign(fold=rows.groupby(["repeat", "fold"], dropna=False)["subject"].transform("first"))
    (first, reference), *others = aligned.items()
    for run, rows in others:
        if set(rows["subject"]) != set(reference["subject"]):
            difference = "subjects"
        elif not rows[["repeat", "fold"]].equals(reference[["repeat", "fold"]]):
            difference = "folds"
        elif not rows["target"].equals(reference["target"]):
            difference = "targets"
        else:
            continue
        raise InputError(
            f"{first} and {run} have different {difference} for task {task.name}. A paired test needs the "
            "same folds: train both with the same data, cv and seed, or with cv=column."
        )
    return aligned


def _score_folds(task: Task, metric: str, tables: Mapping[Path, pd.DataFrame]) -> pd.DataFrame:
    return pd.DataFrame(
        {
            run: pd.Series({key: compute_metrics(task, fold)[metric] for key, fold in rows.groupby(["repeat", "fold"])})
            for run, rows in tables.items()
        }
    ).rename_axis(["repeat", "fold"])
