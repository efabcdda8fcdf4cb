"""The readers of scan files and tables, by file suffix. A file without a reader is parsed as delimited text.

Every module of this package is imported at the first lookup, so a reader imports slow libraries inside its function.
"""

import importlib
import pkgutil
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path

from neuromtl.data.readers.blocks import Block
from neuromtl.data.readers.cells import Sheet


class ReaderRegistry[Reader]:
    def __init__(self) -> None:
        self.readers: dict[str, Reader] = {}

    def register(self, *suffixes: str) -> Callable[[Reader], Reader]:
        """Return a decorator that registers a reader for the files whose names end in one of ``suffixes``."""

        def add_reader(reader: Reader) -> Reader:
            for suffix in map(str.casefold, suffixes):
                other = self.readers.get(suffix, reader)
                if other.__module__ != reader.__module__:
                    raise ValueError(f"{other.__module__} and {reader.__module__} both register {suffix}. Remove one.")
                self.readers[suffix] = reader
            return reader

        return add_reader

    def find_reader(self, path: Path) -> Reader | None:
        """Return the reader of the longest suffix of ``path`` that has one, ignoring case."""
        _import_readers()
        return self.readers.get(max(filter(path.name.casefold().endswith, self.readers), key=len, default=""))


#: A reader takes the file and the value of ``data.variable``.
SCAN_READERS = ReaderRegistry[Callable[[Path, str | None], Block]]()
#: A reader takes the file and the value of ``data.sheet``.
TABLE_READERS = ReaderRegistry[Callable[[Path, str | Sequence[str] | None], list[Sheet]]]()


@cache
def _import_readers() -> None:
    for module in pkgutil.iter_modules(importlib.import_module(__package__).__path__):
        importlib.import_module(f"{__package__}.{module.name}")
