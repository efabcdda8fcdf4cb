"""The checklist as a section of the report, and as a file for the authors to complete."""

from collections.abc import Collection

import pandas as pd

from neuromtl.report.blocks import Block, Checklist, ChecklistRow, Note, Paragraph
from neuromtl.report.checklist.answers import Answer, collect_answers
from neuromtl.report.checklist.items import ITEMS
from neuromtl.report.reading import Run

CHECKLIST_FILE = "tripod_ai.tsv"
REFERENCE = (
    "G. S. Collins et al. TRIPOD+AI statement: updated guidance for reporting clinical prediction models that use "
    "regression or machine learning methods. BMJ 385, e078378, 2024."
)


def create_checklist_rows(run: Run, headings: Collection[str]) -> list[ChecklistRow]:
    """Return a row for each part of the checklist, with links to those of its sections that are in ``headings``."""
    answers = collect_answers(run)
    rows = []
    for item in ITEMS:
        answer = answers.get(item.number, Answer(item.number, ""))
        authors = item.authors
        if item.scope == "development" and "cv" not in run.config:
            authors = "Only if the paper also reports the model's development: see the training run's checklist."
        sections = [heading for heading in answer.sections if heading in headings]
        rows.append(ChecklistRow(item.number, item.topic, answer.text, sections, authors))
    return rows


def write_checklist(run: Run, rows: list[ChecklistRow]) -> None:
    """Write ``rows`` to ``tripod_ai.tsv``, unless it exists, since the authors may have edited it."""
    if not (run.directory.path / CHECKLIST_FILE).exists():
        cells = [[row.number, row.topic, row.answer, ", ".join(row.sections), row.authors, ""] for row in rows]
        columns = ["item", "topic", "from_this_run", "report_sections", "left_for_authors", "manuscript_page"]
        run.directory.write_table(CHECKLIST_FILE, pd.DataFrame(cells, columns=columns))


def build_checklist_section(rows: list[ChecklistRow]) -> list[Block]:
    answered_count = sum(bool(row.answer) for row in rows)
    return [
        Paragraph(
            f"The TRIPOD+AI reporting guideline has 27 items, in {len(rows)} parts. This run has something to report "
            f"on {answered_count} parts, and the rest are for the authors alone. {CHECKLIST_FILE} is a copy to edit."
        ),
        Checklist(f"The {len(rows)} parts", rows),
        Note(f"The items are paraphrased, so submit the guideline's own form. {REFERENCE}"),
    ]
