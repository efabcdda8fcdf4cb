"""Where a scan is stored: in a file, in a part of a container file, or in memory.

``str(source)`` identifies a scan in messages, ``name`` in the inclusion table and the cache key, and ``path`` is
its file. ``read_block`` returns its raw 2-D values and labels; ``variable`` selects an array in a file with several.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from neuromtl.data.readers.blocks import (
    Block,
    convert_to_matrix,
    parse_axis_labels,
    read_text_block,
    stack_rows,
    strip_index,
)
from neuromtl.data.readers.registry import SCAN_READERS
from neuromtl.data.readers.unsupported_files import reject_edge_list, reject_unsupported_file
from neuromtl.errors import InputError


@dataclass(frozen=True)
class FileSource:
    path: Path

    def __str__(self) -> str:
        return str(self.path)

    @property
    def name(self) -> str:
        return self.path.name

    def read_block(self, variable: str | None = None) -> Block:
        if reader := SCAN_READERS.find_reader(self.path):
            return _check_block(self.path, reader(self.path, variable))
        reject_unsupported_file(self.path)
        block = read_text_block(self.path)
        reject_edge_list(self.path, block.values)
        return block


@dataclass(frozen=True, eq=False)
class PartSource:
    """Scan ``index`` of the multi-scan file ``path``. ``convert``, if set, turns ``content`` into a 2-D ``Block``.

    ``reopen``, if set, reads the file again and returns the subject ID and source of each of its scans.
    """

    path: Path
    index: int
    content: Any
    convert: Callable[[str, Any], Block] | None = None
    reopen: "Callable[[], Sequence[tuple[str, ScanSource]]] | None" = None

    def __str__(self) -> str:
        return f"{self.path}[{self.index}]"

    @property
    def name(self) -> str:
        return f"{self.path.name}[{self.index}]"

    def read_block(self, variable: str | None = None) -> Block:
        return self.convert(str(self), self.content) if self.convert else self.content


@dataclass(frozen=True, eq=False)
class MemorySource:
    """A scan passed from Python: ``content`` is an array, a DataFrame or a file path, called ``name`` in messages."""

    name: str
    content: Any

    def __str__(self) -> str:
        return self.name

    @property
    def path(self) -> Path:
        raise TypeError(f"{self.name} is in memory; expected a scan file.")

    def read_block(self, variable: str | None = None) -> Block:
        content = self.content
        if isinstance(content, str | PathLike):
            return FileSource(Path(content).expanduser()).read_block(variable)
        if np.ndim(content) == 1:
            return Block(stack_rows([content]))
        if isinstance(content, pd.DataFrame):
            values = convert_to_matrix(self.name, content.to_numpy())
            return Block(values, parse_axis_labels(content.columns), parse_axis_labels(content.index))
        return strip_index(convert_to_matrix(self.name, np.asarray(content)))


type ScanSource = FileSource | PartSource | MemorySource


@dataclass(frozen=True)
class ScanFile:
    """One fMRI run of ``subject``. Only the lowest ``session`` is used; a run with an ``exclusion_reason`` is not read.

    ``sidecars`` are the other files read with it, such as motion tables, listed so that the cache detects changes.
    """

    source: ScanSource
    subject: str
    session: int = 1
    run: int = 1
    exclusion_reason: str = ""
    sidecars: tuple[Path, ...] = ()

    @property
    def path(self) -> Path:
        return self.source.path


def _check_block(path: Path, block: Block) -> Block:
    if block.values.ndim != 2:
        raise InputError(f"{path} has shape {block.values.shape}; expected two dimensions. Save it as a 2-D array.")
    for axis, labels, size in zip(("rows", "columns"), (block.rows, block.columns), block.values.shape, strict=True):
        if labels and len(labels) != size:
            raise InputError(f"{path} has {len(labels)} labels for {size} {axis}; expected {size}. Correct its labels.")
    return block
