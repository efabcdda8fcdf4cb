"""The elements (blocks) of the HTML report. Their text is unescaped; ``kind`` selects markup in ``page.jinja``."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True)
class Paragraph:
    kind: ClassVar[str] = "paragraph"
    text: str
    is_warning: bool = False


@dataclass(frozen=True)
class Note:
    """A paragraph in a smaller font."""

    kind: ClassVar[str] = "note"
    text: str


@dataclass(frozen=True)
class Verdict:
    """A report element: a sentence on whether ``task`` beats chance, or which run is better, and its caveats."""

    kind: ClassVar[str] = "verdict"
    task: str
    text: str
    findings: Sequence[Paragraph] = ()


@dataclass(frozen=True)
class Table:
    """A table of text cells in the report. It is initially collapsed if it has a ``collapsed_title``."""

    kind: ClassVar[str] = "table"
    headings: Sequence[str]
    rows: Sequence[Sequence[str]]
    collapsed_title: str = ""
    is_sortable: bool = False


@dataclass(frozen=True)
class ChecklistRow:
    """A checklist item: the run's ``answer``, the headings of its ``sections``, and the task of the ``authors``."""

    number: str
    topic: str
    answer: str
    sections: Sequence[str]
    authors: str


@dataclass(frozen=True)
class Checklist:
    """A reporting checklist, initially collapsed under ``title``."""

    kind: ClassVar[str] = "checklist"
    title: str
    rows: Sequence[ChecklistRow]


@dataclass(frozen=True)
class FigureBlock:
    """A captioned figure in the report. ``name`` is its file stem, starting ``subjects_`` if it shows individuals."""

    kind: ClassVar[str] = "figure"
    name: str
    figure: "Figure"
    caption: str


@dataclass(frozen=True)
class ImageBlock:
    """A ``FigureBlock`` after it is saved. ``width`` is in inches."""

    kind: ClassVar[str] = "image"
    name: str
    base64_png: str
    width: float
    caption: str


@dataclass(frozen=True)
class BatchMarker:
    """A placeholder in a report section, replaced by the section's output for the tasks after the first four."""

    kind: ClassVar[str] = "batch_marker"


@dataclass(frozen=True)
class CollapsibleGroup:
    kind: ClassVar[str] = "group"
    title: str
    blocks: Sequence["Block"]
    is_open: bool = False


Block = Paragraph | Note | Verdict | Table | Checklist | FigureBlock | ImageBlock | BatchMarker | CollapsibleGroup
