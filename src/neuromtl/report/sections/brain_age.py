"""Differences in the brain-age gap between groups."""

from collections.abc import Iterator

from neuromtl.report.blocks import Block, Note, Table
from neuromtl.report.reading import Run
from neuromtl.report.tables import format_interval


def build_brain_age_section(run: Run) -> Iterator[Block]:
    differences = [(task, item) for task, scores in run.metrics.assessment.items() for item in scores.brain_age]
    if run.metrics.overall:
        differences += [("All tasks", item) for item in run.metrics.overall.brain_age]
    if not differences:
        return
    rows = [
        [
            task,
            f"{item.group} ({item.subjects:,})",
            f"{item.reference} ({item.reference_subjects:,})",
            format_interval(item.difference, "+"),
            "-" if item.p_holm is None else f"{item.p_holm:.2g}",
            ", ".join(item.adjusted_for),
        ]
        for task, item in differences
    ]
    yield Table(["Task", "Group", "Reference", "Difference (95%)", "Corrected p", "Adjusted for"], rows)
    yield Note(
        "The gap is the predicted age minus the prediction expected at the subject's age, in the target's unit. That "
        "expectation is learned in each fold from held-out predictions for its training subjects. The gap uses the "
        "true age, so no score is computed from it. Intervals treat a person or family as the unit, and p is corrected "
        "for the task's comparisons (Holm). A dash marks a group with too few families, or one that the covariates "
        "determine."
    )
