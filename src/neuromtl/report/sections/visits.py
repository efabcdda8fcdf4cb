"""Scores between and within people who have several scans, and the reliability of their predictions."""

from collections.abc import Iterator

from neuromtl.report.blocks import Block, Note, Table
from neuromtl.report.reading import Run
from neuromtl.report.tables import format_interval
from neuromtl.statistics.findings import METRIC_NAMES


def build_visits_section(run: Run) -> Iterator[Block]:
    rows = []
    for task, assessment in run.metrics.assessment.items():
        if visits := assessment.visits:
            metric = METRIC_NAMES[assessment.metric]
            scores = {f"{metric} between people": visits.between, f"{metric} within people": visits.within}
            for name, score in (scores | {"ICC of predictions": visits.icc}).items():
                if score:
                    rows.append([task, name, format_interval(score), f"{score.people:,}", f"{score.scans:,}"])
    if rows:
        yield Table(["Task", "Measure", "Score (95%)", "People", "Scans"], rows)
        yield Note(
            "The score between people compares their means. The score within people compares each person's visits, "
            "and is omitted where the target changes in too few. The ICC is the fraction of the predictions' variance "
            "that lies between people, so true change lowers it too. Intervals treat a person or family as the unit."
        )
