"""The reader of the region files that ``data.atlas``, ``data.labels`` and ``data.network_labels`` name."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Self

from neuromtl.data.participants.table_keys import find_columns
from neuromtl.data.participants.tables import Table, normalise_id, normalise_name, parse_cell
from neuromtl.data.readers.cifti import is_image
from neuromtl.data.regions.headerless import NAME_COLUMN, NUMBER, parse_headerless, read_lines
from neuromtl.errors import InputError

_PREFIXES = ("ROI", "region", "parcel", "node", "label")
#: Column names in order of preference. Where one is in both lists, its cells decide.
LABEL_COLUMNS = (
    *("index", "id", "number", "ROI number", "ROI label", "label"),
    *(f"{prefix} {suffix}" for prefix in _PREFIXES for suffix in ("number", "label", "index", "id")),
    *("labels", "ROI", "region", "parcel", "node"),
)
NAME_COLUMNS = (
    *("name", "ROI name", "region", "label", NAME_COLUMN, "names", "labels", "regions"),
    *(f"{prefix} {suffix}" for suffix in ("name", "names", "label") for prefix in _PREFIXES),
    *("ROI", "parcel", "node", "structure"),
)
NETWORK_COLUMNS = ("network", "network_label", "network_name", "networks", "community", "system")
#: Columns with all three coordinates in each cell, as in ``(-39.6;-85.4;1.4)``.
POINT_COLUMNS = ("center of mass", "centre of mass", "centroid", "coordinates", "MNI")
POINT = re.compile(rf"[(\[]?\s*({NUMBER})[\s,;]+({NUMBER})[\s,;]+({NUMBER})\s*[)\]]?")
_AFFIX = r"(?:mni(?:152)?|coord(?:inate)?s?|centroid|cent(?:er|re)|cog|mm|[()\[\]])*"
AXIS = re.compile(rf"({_AFFIX})([xyzras])({_AFFIX})")
BACKGROUND = re.compile(r"(?i).*(background|medial.?wall).*|unknown|none|clear label|\?*")
#: How many lines are searched for a header, which can follow a title.
MAX_HEADER_LINE = 10


@dataclass(frozen=True)
class RegionTable:
    """A table of regions, with the names of its label (integer), name, network and x, y, z columns, if any."""

    table: Table
    has_header: bool
    label_column: str | None
    name_column: str | None
    network_column: str | None
    centre_columns: tuple[str, ...]

    @classmethod
    def read(cls, path: Path) -> Self:
        if is_image(path):
            raise InputError(f"{path} is an image; expected a text table with a region's number and name on each line.")
        lines = read_lines(path)
        has_standard_header = any(map(_is_header, islice(lines.values(), MAX_HEADER_LINE)))
        headerless = None if has_standard_header else parse_headerless(path, lines)
        table = headerless or _split_points(Table.read(path))
        label_columns = [name for name in find_columns(table, LABEL_COLUMNS) if _is_numeric(table, name)]
        name_columns = [name for name in find_columns(table, NAME_COLUMNS) if name not in label_columns]
        return cls(
            table,
            has_header=headerless is None,
            label_column=next(iter(label_columns), None),
            name_column=next(iter(name_columns), None),
            network_column=next(iter(find_columns(table, NETWORK_COLUMNS)), None),
            centre_columns=_find_axes(table.frame.columns),
        )

    def __len__(self) -> int:
        return len(self.table.frame)

    def take(self, rows: Sequence[int]) -> Self:
        return replace(self, table=self.table.take(rows))

    def get_labels(self) -> list[str]:
        """Return each row's integer label as text; ``[]`` without a label column. Raise InputError if invalid."""
        if self.label_column is None:
            return []
        labels = list(map(normalise_id, self.table.get_cells(self.label_column)))
        for location, label in zip(self.table.locations, labels, strict=True):
            if not re.fullmatch(r"-?[0-9]{1,18}", label):
                raise InputError(
                    f"{location}: {self.label_column} is {label!r}; expected an integer label. Correct it."
                )
        return labels

    def get_names(self) -> list[str]:
        cells = self.table.get_cells(self.name_column) if self.name_column else [""] * len(self)
        return ["" if parse_cell(cell) is None else cell for cell in cells]

    def get_networks(self, default: str) -> tuple[str, ...] | None:
        """Return each row's network, with ``default`` where it is missing; None if there is no network column."""
        if self.network_column is None:
            return None
        cells = zip(
            self.table.get_cells(self.network_column), self.table.parse_labels(self.network_column), strict=True
        )
        return tuple(default if parse_cell(cell) is None else network for cell, network in cells)

    def drop_background(self, expected_count: int | None = None) -> Self:
        """Return the table without its background row, which has label 0, or is first if there are no labels.

        Labels can also count regions from 0. The row is therefore kept if the table has ``expected_count`` rows,
        and is otherwise dropped only for its name, or for being the one row too many.
        """
        labels = self.get_labels()
        if len(self) == expected_count or (labels and "0" not in labels):
            return self
        row = labels.index("0") if labels else 0
        has_background_name = self.name_column and BACKGROUND.fullmatch(self.table.get_cells(self.name_column)[row])
        if has_background_name or (labels and len(self) - 1 == expected_count):
            return self.take([index for index in range(len(self)) if index != row])
        return self

    def create_column_error(self, key: str, expected: str) -> InputError:
        """Return the InputError that the file of config ``key`` lacks the columns that ``expected`` lists."""
        if not self.has_header:
            return InputError(f"{key}={self.table.title} has no header, and no column that holds {expected}. Add one.")
        return InputError(
            f"{key}={self.table.title} has no column called {expected}. Add a header, or rename one of: "
            f"{', '.join(self.table.frame.columns)}."
        )

    def create_notes(self, key: str, used_columns: Iterable[str | None], join: str) -> tuple[str, ...]:
        """Return notes that name the used and the unused columns. ``join`` says how rows were matched."""
        used = list(dict.fromkeys(filter(None, used_columns)))
        unused = [column for column in self.table.frame if column not in used]
        note = (
            f"{key}: {Path(self.table.title).name} {'has a' if self.has_header else 'has no'} header, and is "
            f"joined {join}. Columns used: {', '.join(used)}. Not used: {', '.join(unused) or 'none'}."
        )
        return (*self.table.notes, note)


def _is_header(line: str) -> bool:
    cells = re.split(r"[\t,;|]", line)
    words = re.split(r"[\s,;|]+", line)
    if any(re.fullmatch(NUMBER, cell.strip()) for cell in cells) or re.fullmatch(NUMBER, words[0]):
        return False
    standard_names = set(map(normalise_name, (*LABEL_COLUMNS, *NAME_COLUMNS, *NETWORK_COLUMNS)))
    # Between spaces, a word such as "network" or "region" can be part of a region's name.
    return bool(
        standard_names.intersection(map(normalise_name, cells))
        or {"name", "index"}.intersection(map(normalise_name, words))
        or _find_axes(words)
    )


def _is_numeric(table: Table, column: str) -> bool:
    return 2 * sum(normalise_id(cell).isdecimal() for cell in table.get_cells(column)) > len(table.frame)


def _find_axes(columns: Iterable[str]) -> tuple[str, ...]:
    """Return the names of the x, y and z (or else R, A and S) columns, preferring short names; empty if absent."""
    groups: dict[tuple[str, str], dict[str, str]] = {}
    for column in sorted(columns, key=len):
        if match := AXIS.fullmatch(normalise_name(column)):
            groups.setdefault((match[1], match[3]), {})[match[2]] = column
    for axes in ("xyz", "ras"):
        for group in groups.values():
            if group.keys() >= set(axes):
                return tuple(group[axis] for axis in axes)
    return ()


def _split_points(table: Table) -> Table:
    """Replace a column of points with the columns x, y and z, unless the table has coordinates already."""
    if _find_axes(table.frame.columns) or find_columns(table, "xyz"):
        return table
    for column in find_columns(table, POINT_COLUMNS):
        points = [match for cell in table.get_cells(column) if (match := POINT.fullmatch(cell))]
        if len(points) == len(table.frame):
            axes = {axis: [point[group] for point in points] for group, axis in enumerate("xyz", 1)}
            return replace(table, frame=table.frame.drop(columns=column).assign(**axes))
    return table
