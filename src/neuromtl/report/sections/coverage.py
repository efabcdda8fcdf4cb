"""The coverage of prediction intervals and sets, and a saved model's recalibration."""

from collections.abc import Iterator

from neuromtl.report.blocks import Block, Note, Paragraph, Table
from neuromtl.report.reading import Run
from neuromtl.report.tables import format_interval
from neuromtl.statistics.findings import join_names
from neuromtl.statistics.run_metrics import CoverageScore

HEADINGS = ["Subjects", "Coverage (95%)", "Mean width"]


def build_coverage_section(run: Run) -> Iterator[Block]:
    coverage = run.metrics.coverage
    if coverage:
        nominal = next(iter(coverage.values())).nominal
        yield Paragraph(
            f"predictions.tsv gives each subject a conformal interval, or a set of classes, that should contain the "
            f"target for {nominal * 100:g}% of subjects. That holds on average, and not for every site or value of the "
            "target. Width is in the target's unit, or is the number of classes in a set."
        )
        yield Table(["Task", *HEADINGS], [[task, *_format_cells(item.overall)] for task, item in coverage.items()])
    sites = [
        [task, site, *_format_cells(score)]
        for task, item in coverage.items()
        for site, score in item.sites.items()
        if score.subjects < item.overall.subjects
    ]
    if sites:
        yield Table(["Task", "Site", *HEADINGS], sites, "Coverage by site")
    subgroups = [
        [task, f"{column}: {name}", *_format_cells(score)]
        for task, item in coverage.items()
        for column, scores in item.subgroups.items()
        for name, score in scores.items()
    ]
    if subgroups:
        yield Table(["Task", "Subgroup", *HEADINGS], subgroups, "Coverage by subgroup")
    missing = [task.name for task in run.tasks if task.name not in coverage]
    if missing and "coverage" in run.config:
        if run.metrics.inner_score is None:
            yield Note("These predictions have no intervals, which need inner folds. Set inner_score=true to add them.")
        else:
            yield Note(f"Too few unrelated training subjects for intervals: {join_names(missing)}. Lower coverage.")


def build_recalibration_section(run: Run) -> Iterator[Block]:
    if not run.metrics.recalibration:
        return
    yield Paragraph(
        "The model in this directory multiplies the original prediction, or its log odds, by the slope and adds the "
        "intercept. This report's scores are cross-validated, so their mean error is near zero by construction."
    )
    rows = [
        [task, f"{item.subjects:,}", f"{item.error_before:+.2f}", f"{item.slope:.2f}", f"{item.intercept:+.2f}"]
        for task, item in run.metrics.recalibration.items()
    ]
    yield Table(["Task", "Subjects", "Mean error before", "Slope", "Intercept"], rows)


def _format_cells(score: CoverageScore) -> list[str]:
    return [f"{score.subjects:,}", format_interval(score.coverage), f"{score.width:.2f}"]
