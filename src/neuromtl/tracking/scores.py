"""The scores that a logger receives, by logging key. Those computed over too few people are omitted."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from neuromtl.statistics.metrics import compute_metrics
from neuromtl.statistics.results import BaselineScore, CovariateBaselines, Interval, MultiTaskGain, VisitScores
from neuromtl.statistics.run_metrics import RunMetrics
from neuromtl.tasks import Task, group_by_name
from neuromtl.tracking.privacy import Disclosure

MAX_STEP_COUNT = 200


def compute_chunk_scores(tasks: Sequence[Task], predictions: pd.DataFrame, min_count: int) -> dict[str, float]:
    """Return AUROC or r by ``chunk/TASK/METRIC``, averaged over repeats that test at least ``min_count`` families."""
    # Other metrics are withheld, since one such as sensitivity uses only a subset of the subjects.
    scores = {}
    for task, _ in group_by_name(tasks):
        repeats = predictions[predictions["task"] == task.name].groupby("repeat")
        values = [
            compute_metrics(task, rows)[task.kind.primary_metric]
            for _, rows in repeats
            if rows["group"].nunique() >= min_count
        ]
        scores[f"chunk/{task.name}/{task.kind.primary_metric}"] = _compute_mean(values)
    return _drop_undefined(scores)


def get_final_scores(results: RunMetrics, disclosure: Disclosure) -> dict[str, float]:
    """Return by logging key the metrics and baselines that ``disclosure`` allows. ``test_score`` averages tasks."""
    primary = {task: results.assessment[task].metric for task in disclosure.metrics}
    scores = {
        "test_score": _compute_mean([results.tasks[task][metric].mean for task, metric in primary.items()]),
        "inner_score": results.inner_score.mean if primary and results.inner_score else None,
        "fits": results.fits,
        "warnings": len(results.warnings),
        **{f"seconds/{part}": seconds for part, seconds in results.seconds.items()},
        **{f"test/{task}/{metric}": results.tasks[task][metric].mean for task, metric in disclosure.list_scores()},
        **{f"test/{task}/p": test.p for task, test in results.permutations.items() if task in primary},
        **{f"test/{task}/p_holm": test.p_holm for task, test in results.permutations.items() if task in primary},
    }
    for task, allowed_metrics in disclosure.metrics.items():
        assessment = results.assessment[task]
        for metric in allowed_metrics:
            scores |= _flatten_interval(f"test/{task}/{metric}", replace(assessment.intervals[metric], value=None))
        scores |= _flatten_interval(f"test/{task}/{assessment.metric}_within_site", assessment.within_site)
        scores[f"baseline/{task}/constant/{assessment.constant.metric}"] = assessment.constant.score
        if assessment.visits:
            scores |= _flatten_visits(task, assessment.visits, disclosure)
        if assessment.multi_task:
            scores |= _flatten_multi_task(task, assessment.multi_task, disclosure)
        baselines: dict[str, BaselineScore | CovariateBaselines] = {"covariates": assessment.covariates}
        for name, baseline in (baselines | assessment.covariates.alone).items():
            prefix = f"baseline/{task}/{name.replace(' ', '_')}"
            scores |= _flatten_interval(f"{prefix}/{assessment.metric}", baseline.score)
            scores |= _flatten_interval(f"{prefix}/with_imaging", baseline.with_imaging)
            scores |= _flatten_interval(f"{prefix}/gain", baseline.gain)
    return _drop_undefined(scores)


def get_headline_scores(summary: Mapping[str, Any], get_disclosure: Callable[[int], Disclosure]) -> dict[str, float]:
    """Return by logging key the scores in ``summary`` (``sweep.json``) of using each fold's best job by inner score."""
    scores: dict[str, float | None] = {}
    for number, group in enumerate(summary["groups"], 1):
        # A group's jobs all test the same people.
        if (headline := group["headline"]) and (disclosure := get_disclosure(group["jobs"][0]["job"])).metrics:
            prefix = f"headline/group_{number}" if len(summary["groups"]) > 1 else "headline"
            tasks = headline["tasks"]
            primary = [tasks[task][group["metrics"][task]]["mean"] for task in disclosure.metrics]
            scores[f"{prefix}/test_score"] = _compute_mean(primary)
            scores[f"{prefix}/best_job"] = group["jobs"][0]["job"]
            for task, metric in disclosure.list_scores():
                scores[f"{prefix}/{task}/{metric}"] = tasks[task][metric]["mean"]
    return _drop_undefined(scores)


def iterate_curve_steps(curves: pd.DataFrame, disclosure: Disclosure) -> Iterator[tuple[int, dict[str, float]]]:
    """Yield ``(step, {"curves/LOSS/mean|min|max": value over folds})`` for up to 200 steps, for allowed losses."""
    if curves.empty or (curves := curves[~curves["curve"].str.startswith(disclosure.losses)]).empty:
        return
    summary = curves.groupby(["step", "curve"])["value"].agg(["mean", "min", "max"]).unstack("curve")
    summary.columns = [f"curves/{curve}/{statistic}" for statistic, curve in summary.columns]
    for step, values in summary.iloc[:: -(-len(summary) // MAX_STEP_COUNT)].iterrows():
        yield int(step), values.dropna().to_dict()


def _flatten_visits(task: str, visits: VisitScores, disclosure: Disclosure) -> dict[str, float]:
    scores: dict[str, float] = {}
    for name, interval in {"between": visits.between, "within": visits.within, "icc": visits.icc}.items():
        if interval and interval.scans >= disclosure.min_subjects[task]:
            scores |= _flatten_interval(f"visits/{task}/{name}", interval)
    return scores


def _flatten_multi_task(task: str, multi_task: MultiTaskGain, disclosure: Disclosure) -> dict[str, float]:
    intervals = {"single_task": multi_task.single_task, "gain": multi_task.gain}
    # A single group's gain is withheld, since its name is a value from the participants table.
    for number, gains in enumerate(multi_task.within_groups, 1):
        if all(group.subjects >= disclosure.min_subjects[task] for group in gains.groups.values()):
            intervals[f"gain_within_groups_{number}"] = gains.together
    scores = _drop_undefined({f"multi_task/{task}/p_holm": multi_task.p_holm})
    for name, interval in intervals.items():
        scores |= _flatten_interval(f"multi_task/{task}/{name}", interval)
    return scores


def _flatten_interval(key: str, interval: Interval | None) -> dict[str, float]:
    return _drop_undefined(interval.flatten(key)) if interval else {}


def _compute_mean(values: Sequence[float | None]) -> float | None:
    return float(np.array(values, float).mean()) if values else None


def _drop_undefined(scores: Mapping[str, float | None]) -> dict[str, float]:
    return {key: value for key, value in scores.items() if value is not None and np.isfinite(value)}
