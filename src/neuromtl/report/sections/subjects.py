"""The section on included and excluded subjects, and the run's notes."""

from collections.abc import Iterator

from neuromtl.report.blocks import Block, Note, Paragraph, Table
from neuromtl.report.reading import Run

MAX_LISTED_SUBJECTS = 200
MAX_LINES = 20


def build_subjects_section(run: Run) -> Iterator[Block]:
    subjects = run.read_table("subjects.tsv", ["subject", "site", "used", "reason"])
    excluded = subjects[~subjects["used"]]
    yield Paragraph(f"Subjects used: {subjects['used'].sum():,} of {len(subjects):,}. Excluded: {len(excluded):,}.")
    if len(excluded):
        reasons = excluded["reason"].value_counts()
        rows = [[str(reason), f"{count:,}"] for reason, count in reasons.head(MAX_LINES).items()]
        if len(other_reasons := reasons.iloc[MAX_LINES:]):
            rows.append([f"{len(other_reasons):,} other reasons", f"{other_reasons.sum():,}"])
        yield Table(["Reason", "Subjects"], rows)
        excluded_rows = excluded.head(MAX_LISTED_SUBJECTS)[["subject", "site", "reason"]].to_numpy().tolist()
        suffix = (
            f": the first {MAX_LISTED_SUBJECTS}; subjects.tsv has all" if len(excluded) > MAX_LISTED_SUBJECTS else ""
        )
        yield Table(["Subject", "Site", "Reason"], excluded_rows, f"Excluded subjects{suffix}")
    notes = run.metrics.notes
    yield from map(Note, notes[:MAX_LINES])
    if len(notes) > MAX_LINES:
        yield Note(f"metrics.json has {len(notes) - MAX_LINES:,} more notes.")
