"""Tables of the results in ``metrics.json``, and the formatting of their numbers."""

from collections.abc import Iterator
from dataclasses import replace

from neuromtl.report.blocks import Table
from neuromtl.statistics.findings import METRIC_NAMES, format_p_value
from neuromtl.statistics.results import Interval, MetricSummary, SubgroupScore, TargetSummary, TaskAssessment
from neuromtl.statistics.run_metrics import RunMetrics

CLASS_HEADINGS = {"accuracy": "Accuracy", "majority_rate": "Majority rate", "balanced_accuracy": "Balanced accuracy"}
#: The columns of the report's score table, by task kind.
SCORE_HEADINGS = {
    "binary": CLASS_HEADINGS | {"auroc": "AUROC"},
    "multiclass": CLASS_HEADINGS | {"auroc": "Mean AUROC"},
    "continuous": {"pearson_r": "r", "r2": "R²", "mae": "MAE", "mae_of_mean": "MAE of the mean"},
}
METRIC_LABELS = SCORE_HEADINGS["binary"] | SCORE_HEADINGS["continuous"]
METRIC_LABELS |= {"sensitivity": "Sensitivity", "specificity": "Specificity"}
#: The score columns of the terminal's table.
OVERVIEW_HEADINGS = {"auroc": "AUROC", "accuracy": "Accuracy", "majority_rate": "Majority"}
OVERVIEW_HEADINGS |= {"pearson_r": "r", "mae": "MAE", "mae_of_mean": "MAE of mean"}
EFFECT_LABELS = {"helps": "help", "harms": "harm", "unclear": "unclear"}


def format_score(mean: float | None, std: float | None = None) -> str:
    """Return ``mean ± std`` to 3 decimals: only ``mean`` if ``std`` is 0 or None, "undefined" if ``mean`` is None."""
    if mean is None:
        return "undefined"
    return f"{mean:.3f} ± {std:.3f}" if std else f"{mean:.3f}"


def format_interval(interval: Interval | None, sign: str = "", show_limits: bool = True) -> str:
    """Return ``value [low, high]``, ``value`` if limits are absent or hidden, or "-". ``sign="+"`` forces a sign."""
    if interval is None or interval.value is None:
        return "-"
    value = f"{interval.value:{sign}.2f}"
    if not show_limits or interval.low is None:
        return value
    return f"{value} [{interval.low:{sign}.2f}, {interval.high:{sign}.2f}]"


def _format_count(target: TargetSummary) -> str:
    if target.people in (None, target.subjects):
        return f"{target.subjects:,}"
    return f"{target.people:,} ({target.subjects:,} scans)"


def _iter_scores(metrics: RunMetrics) -> Iterator[tuple[str, TargetSummary, dict[str, MetricSummary]]]:
    """Yield the name, target summary and metrics (with a constant prediction's) of each task, and of any pooled row."""
    rows = [(task, target, metrics.tasks[task]) for task, target in metrics.targets.items()]
    if metrics.overall:
        rows.append(("all together", metrics.overall.target, metrics.overall.metrics))
    for task, target, scores in rows:
        baselines = {"majority_rate": target.majority_rate, "mae_of_mean": target.mae_of_mean}
        yield task, target, scores | {key: MetricSummary(value, None) for key, value in baselines.items()}


def _create_table_without_empty_columns(rows: list[dict[str, str]]) -> Table:
    headings = [heading for heading in rows[0] if any(row[heading] != "-" for row in rows)]
    return Table(headings, [[row[heading] for heading in headings] for row in rows])


def _format_covariate_cells(assessment: TaskAssessment | None) -> dict[str, str]:
    return {
        "Covariates": format_interval(assessment.covariates.score if assessment else None, show_limits=False),
        "Imaging adds (95%)": format_interval(assessment.covariates.gain if assessment else None, "+"),
    }


def _format_gain_cell(assessment: TaskAssessment | None) -> dict[str, str]:
    multi_task = assessment.multi_task if assessment else None
    return {"Gain (95%)": format_interval(multi_task.gain if multi_task else None, "+")}


def create_sortable_table(metrics: RunMetrics) -> Table:
    """Return the report's overview: a row for each task, with its verdict, primary metric and multi-task gain."""
    rows = []
    for task, assessment in metrics.assessment.items():
        row = {"Task": task, "Verdict": assessment.verdict or "-", "Metric": METRIC_NAMES[assessment.metric]}
        row["Score (95%)"] = format_interval(assessment.primary_interval)
        row["Corrected p"] = (
            "-" if assessment.p_holm is None else format_p_value(assessment.p_holm).removeprefix("p = ")
        )
        row |= _format_gain_cell(assessment)
        row["Other targets"] = EFFECT_LABELS[assessment.multi_task.effect] if assessment.multi_task else "-"
        rows.append(row | {"Subjects": _format_count(metrics.targets[task])})
    return replace(_create_table_without_empty_columns(rows), is_sortable=True)


def create_overview_table(metrics: RunMetrics, has_verdicts: bool = False) -> Table:
    """Return the terminal's table: a row for each task, with its main metrics, baselines and multi-task gain."""
    rows = []
    for task, target, scores in _iter_scores(metrics):
        assessment = metrics.assessment.get(task)
        row = {"Task": task, "Subjects": _format_count(target)}
        row["Verdict"] = assessment.verdict if has_verdicts and assessment and assessment.verdict else "-"
        for key, heading in OVERVIEW_HEADINGS.items():
            row[heading] = format_score(scores[key].mean) if key in SCORE_HEADINGS[target.kind] else "-"
        rows.append(row | _format_covariate_cells(assessment) | _format_gain_cell(assessment))
    return _create_table_without_empty_columns(rows)


def create_score_tables(metrics: RunMetrics) -> Iterator[Table]:
    """Yield a score table for each task kind present, then any tables of baselines, classes and calibration."""
    for kind, headings in SCORE_HEADINGS.items():
        rows = [
            [task, _format_count(target), *(format_score(scores[key].mean, scores[key].std) for key in headings)]
            for task, target, scores in _iter_scores(metrics)
            if target.kind == kind
        ]
        if rows:
            yield Table(["Task", "Subjects", *headings.values()], rows)
    yield from _create_baseline_tables(metrics.assessment)
    for task, assessment in metrics.assessment.items():
        if assessment.classes:
            yield _create_class_table(task, assessment)
        if assessment.class_pairs:
            rows = [
                [f"{pair.first} against {pair.second}", f"{pair.subjects:,}", format_interval(pair.auroc)]
                for pair in assessment.class_pairs
            ]
            yield Table([task, "Subjects", "Pairwise AUROC (95%)"], rows)
    yield from _create_calibration_table(metrics.assessment)


def _create_baseline_tables(assessments: dict[str, TaskAssessment]) -> Iterator[Table]:
    for metric, name in METRIC_NAMES.items():
        rows = [
            {
                "Task": task,
                f"{name} (95%)": format_interval(item.primary_interval),
                "Within site": format_interval(item.within_site, show_limits=False),
                **_format_covariate_cells(item),
                "Borrowing adds (95%)": format_interval(item.borrowing.gain if item.borrowing else None, "+"),
            }
            for task, item in assessments.items()
            if item.metric == metric
        ]
        if rows:
            yield _create_table_without_empty_columns(rows)


def _create_class_table(task: str, assessment: TaskAssessment) -> Table:
    rows = []
    for (label, scores), counts in zip(assessment.classes.items(), assessment.confusion, strict=True):
        count_cells = [f"{count:,.1f}".removesuffix(".0") for count in counts]
        rows.append([label, f"{scores.subjects:,}", format_interval(scores.auroc), *count_cells])
    return Table([task, "Subjects", "AUROC (95%)", *(f"Predicted {label}" for label in assessment.classes)], rows)


def _create_calibration_table(assessments: dict[str, TaskAssessment]) -> Iterator[Table]:
    calibrations = []
    for task, assessment in assessments.items():
        calibrations.append((task, assessment.calibration))
        calibrations += [(f"{task}: {label}", scores.calibration) for label, scores in assessment.classes.items()]
    rows = [
        [name, format_interval(calibration.level or calibration.bias, "+"), format_interval(calibration.slope)]
        for name, calibration in calibrations
        if calibration
    ]
    if rows:
        yield Table(["Task", "Mean error, ideally 0 (95%)", "Calibration slope, ideally 1 (95%)"], rows)


def list_subgroups(metrics: RunMetrics, task: str) -> list[tuple[str, SubgroupScore]]:
    """Return a ``("COLUMN: VALUE", scores)`` pair for each subgroup of ``task`` that is large enough to be scored."""
    columns = metrics.subgroups[task].items()
    return [(f"{column}: {name}", group) for column, scores in columns for name, group in scores.groups.items()]


def create_subgroup_tables(metrics: RunMetrics) -> Iterator[Table]:
    """Yield a table for AUROC and one for r, if used: each subgroup's score and its difference from the largest's."""
    for metric, name in METRIC_NAMES.items():
        rows = []
        for task in metrics.subgroups:
            if metrics.assessment[task].metric != metric:
                continue
            for label, group in list_subgroups(metrics, task):
                difference = format_interval(group.differences[metric], "+") if group.differences else "reference"
                rows.append([task, label, f"{group.subjects:,}", format_interval(group.intervals[metric]), difference])
        if rows:
            yield Table(["Task", "Subgroup", "Subjects", f"{name} (95%)", "Difference (95%)"], rows)


def create_learning_curve_table(metrics: RunMetrics) -> Table:
    """Return a table of scores with a row per task and a column per training size. ``metrics`` must have a curve."""
    rows = []
    for task, points in metrics.learning_curve.items():
        rows.append([task, *(format_score(point.score) for point in points)])
        if any(point.without_borrowing is not None for point in points):
            rows.append([f"{task}, without borrowing", *(format_score(point.without_borrowing) for point in points)])
    return Table(["Training subjects", *(f"{point.train_size:,}" for point in points)], rows)
