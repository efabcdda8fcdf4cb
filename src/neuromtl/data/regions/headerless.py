"""Region files without a header: lists of names or coordinates, and look-up tables."""

import re
from collections import Counter
from pathlib import Path

import pandas as pd

from neuromtl.data.participants.tables import Table
from neuromtl.data.readers.registry import TABLE_READERS
from neuromtl.data.readers.sheets import normalise_unicode
from neuromtl.data.readers.text import read_text
from neuromtl.errors import InputError

NAME_COLUMN = "region name"
#: In millimetres. No MNI coordinate inside the brain is larger.
MAX_COORDINATE = 110
COMMENT = re.compile(r"(?:^|[\s,;])#.*|^sep=.$")
NUMBER = r"[-+\u2212]?(?:\d+(?:\.\d*)?|\.\d+)(?:[eE][-+]?\d+)?"
SEPARATOR = r"[\s,;|]+"
FIELDS = {
    "label": r"(?P<label>\d+(?:\.0*)?(?:e\+\d+)?)",
    # Its first word contains a letter and is no number, or it is Workbench's name for the background.
    "name": rf"(?!{NUMBER}(?:{SEPARATOR}|$))(?P<name>(?=[^\s,;|]*(?:[^\W\d]|\?))[^\t\0]+?)",
    "coordinates": SEPARATOR.join(f"(?P<{axis}>{NUMBER})" for axis in "xyz"),
    "colour": SEPARATOR.join([r"[\d.]+"] * 4),
    "code": r"(?<=[\t,;|])(?P<code>\d+)",
}
#: A name can end in numbers, so the layouts with the most fields come first.
LAYOUTS = {
    layout: re.compile(SEPARATOR.join(FIELDS[field] for field in layout.split(", ")))
    for layout in (
        "label, name, colour",
        "label, name, coordinates",
        "label, coordinates, name",
        "label, coordinates",
        "name, coordinates",
        "coordinates, name",
        "coordinates",
        "label, name, code",
        "label, name",
        "name, code",
        "name",
    )
}
WORKBENCH_LINE = re.compile(r"\d+(\s+\d+){4}")


def read_lines(path: Path) -> dict[str, str]:
    """Return the lines other than blanks and comments, keyed by file and line; none if the format stores a header."""
    if reader := TABLE_READERS.find_reader(path):
        sheet = reader(path, None)[0]
        if sheet.header is not None:
            return {}
        lines = ["\t".join(row) for row in sheet.rows.values()]
    else:
        lines = read_text(path).splitlines()
    return {
        f"{path}, line {number}": text
        for number, line in enumerate(lines, 1)
        if (text := normalise_unicode(COMMENT.sub("", line)).replace('"', "").strip(" \t,;|\x1a"))
    }


def parse_headerless(path: Path, lines: dict[str, str]) -> Table | None:
    """Return ``lines`` as a table, parsed by their most common entry of ``LAYOUTS``, such as ``label, name``.

    Return None if the first line is a header or the fields are ambiguous. Raise InputError if a later line differs.
    """
    texts = list(lines.values())
    if len(texts) % 2 == 0 and all(map(WORKBENCH_LINE.fullmatch, texts[1::2])):
        pairs = zip(list(lines)[::2], texts[::2], texts[1::2], strict=True)
        rows = {location: (numbers.split()[0], name) for location, name, numbers in pairs}
        frame = pd.DataFrame(list(rows.values()), columns=["index", NAME_COLUMN], dtype=str)
        return Table(frame, tuple(rows), str(path)) if rows else None
    texts = [_convert_decimal_commas(text) for text in texts]
    layout_counts = Counter(
        next((layout for layout, pattern in LAYOUTS.items() if pattern.fullmatch(text)), None) for text in texts
    )
    layout = layout_counts.most_common(1)[0][0]
    if layout is None or not LAYOUTS[layout].fullmatch(texts[0]):
        return None
    fields = []
    for location, text in zip(lines, texts, strict=True):
        if not (match := LAYOUTS[layout].fullmatch(text)):
            raise InputError(
                f"{location} is {text[:40]!r}; expected the fields of the other lines ({layout}). Correct it, "
                "or add a header."
            )
        fields.append(match.groupdict())
    frame = pd.DataFrame(fields, dtype=str)
    if "name" in frame and _has_extra_columns(frame):
        return None
    if "label" in frame:
        frame["label"] = [f"{float(label):.0f}" for label in frame["label"]]
    table = Table(frame.rename(columns={"label": "index", "name": NAME_COLUMN}), tuple(lines), str(path))
    if "x" in frame and _is_colour(table):
        return Table(table.frame.drop(columns=list("xyz")), table.locations, table.title)
    return table


def _convert_decimal_commas(text: str) -> str:
    return re.sub(r"(?<=\d),(?=\d)", ".", text) if re.search(r"[\t;|]", text) else text


def _has_extra_columns(frame: pd.DataFrame) -> bool:
    """Return whether the ``name`` field has absorbed an unparsed column, judging by delimiters in its cells."""
    names = frame["name"]
    max_delimited_fraction = 0 if "x" in frame else 0.5
    return bool(
        names.str.contains(r"[,;|]").all()
        or names.str.contains(r"[,;|]\S").mean() > max_delimited_fraction
        or names.str.contains(r"\s-[0-9]").any()
    )


def _is_colour(table: Table) -> bool:
    """Return whether the columns x, y and z hold RGB values, since a brain's MNI coordinates include negatives."""
    values = pd.DataFrame([table.parse_numbers(axis) for axis in "xyz"])
    if values.min(axis=None) < 0:
        return False
    return table.has_column("index") or bool(values.max(axis=None) > MAX_COORDINATE)
