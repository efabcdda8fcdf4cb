"""The partial confounding test of each task and covariate."""

from collections.abc import Iterator

from neuromtl.report.blocks import Block, Note, Table
from neuromtl.report.reading import Run

MAX_OPEN_ROWS = 16


def build_confounding_section(run: Run) -> Iterator[Block]:
    rows = [
        [task, name, f"{test.p_holm:.3f}", f"{test.partial_r2:.1%}", f"{test.null_r2:.1%}", f"{test.subjects:,}"]
        for task, assessment in run.metrics.assessment.items()
        for name, test in assessment.confounding.items()
    ]
    if not rows:
        return
    title = f"Confounding tests: {len(rows):,} rows" if len(rows) > MAX_OPEN_ROWS else ""
    yield Table(["Task", "Covariate", "Corrected p", "Explained", "By chance", "Subjects"], rows, title)
    yield Note(
        "Explained is the variance of the predictions that a covariate explains among subjects with the same target. "
        "A small p means that the model partly predicts the covariate; a large one does not rule that out. p is from "
        "conditional permutations of one subject per family, with Holm's correction for the task's covariates."
    )
