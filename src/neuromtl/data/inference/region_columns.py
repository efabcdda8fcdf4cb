"""Selection of regions by ``data.region_columns``, as needed when DPABI writes several atlases to one file."""

import re
from dataclasses import replace

from neuromtl.data.readers.blocks import Block
from neuromtl.data.readers.scan_sources import ScanSource
from neuromtl.errors import InputError

RANGE = re.compile(r"\s*([0-9]{1,9})\s*(?:-\s*([0-9]{1,9})\s*)?")


def parse_region_indices(source: ScanSource, selection: str, region_count: int) -> list[int]:
    """Return the zero-based indices of ``selection``, such as ``1-90,109-116``, among ``region_count`` regions."""
    indices: list[int] = []
    for part in selection.split(","):
        span = RANGE.fullmatch(part)
        first, last = (int(span[1]), int(span[2] or span[1])) if span else (0, 0)
        if not 1 <= first <= last:
            raise InputError(f"data.region_columns={selection} is invalid; expected ranges from 1, such as 1-116.")
        if last > region_count:
            raise InputError(
                f"{source} has {region_count:,} regions, too few for data.region_columns={selection}; expected "
                f"at least {last:,}. Correct the ranges or the file."
            )
        indices += range(first - 1, last)
    if len(set(indices)) < len(indices):
        raise InputError(f"data.region_columns={selection} lists a column twice. List each once.")
    return indices


def select_region_columns(source: ScanSource, block: Block, selection: str, columns: bool, rows: bool) -> Block:
    """Return ``block`` with only the 1-based ranges ``selection``, such as ``1-90``, of its columns, rows or both."""
    if columns:
        indices = parse_region_indices(source, selection, block.values.shape[1])
        labels = block.columns and tuple(block.columns[index] for index in indices)
        block = replace(block, values=block.values[:, indices], columns=labels)
    if rows:
        indices = parse_region_indices(source, selection, len(block.values))
        labels = block.rows and tuple(block.rows[index] for index in indices)
        block = replace(block, values=block.values[indices], rows=labels)
    return block
