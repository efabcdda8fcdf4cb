"""Arrays that are too large to hold in memory. They are mapped from files, whose pages the system can evict."""

import contextlib
import math
import mmap
import os
import tempfile
import weakref
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.typing import DTypeLike

from neuromtl.data.readers.limits import get_physical_memory
from neuromtl.errors import InputError

#: A smaller array stays in memory.
MIN_MAPPED_BYTES = 1 << 28
#: The number of values to copy at a time.
BLOCK_VALUES = 1 << 24
#: The highest bits of an entry of Linux's page map (present, swapped, file-backed) for a page that was not copied.
UNMODIFIED_PAGE_FLAGS = (0b000, 0b001, 0b101)

#: The address of each live map.
_addresses: weakref.WeakKeyDictionary[mmap.mmap, int] = weakref.WeakKeyDictionary()


def is_large(byte_count: int) -> bool:
    return byte_count >= MIN_MAPPED_BYTES


def split_rows(row_count: int, column_count: int) -> Iterator[slice]:
    """Yield consecutive slices of ``row_count`` rows, each of at most ``BLOCK_VALUES`` values or a single row."""
    step = max(1, BLOCK_VALUES // max(1, column_count))
    return (slice(start, start + step) for start in range(0, row_count, step))


def allocate_array(shape: tuple[int, ...], dtype: DTypeLike, directory: Path | None) -> np.ndarray:
    """Return an uninitialised array. A large one maps an unnamed file in ``directory``, if that has space for it.

    Raise InputError if it fits neither there nor in physical memory.
    """
    byte_count = math.prod(shape) * np.dtype(dtype).itemsize
    if directory is not None and is_large(byte_count):
        with contextlib.suppress(OSError):
            directory.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryFile(dir=directory) as file:
                # Without reserved space, a full disk would kill the process with SIGBUS. macOS lacks this call.
                if hasattr(os, "posix_fallocate"):
                    os.posix_fallocate(file.fileno(), 0, byte_count)
                return register_map(np.memmap(file, dtype, "r+", shape=shape))
        if byte_count > get_physical_memory():
            raise InputError(
                f"An array of {byte_count / 2**30:,.1f} GiB fits neither in memory nor in cache_dir={directory}. "
                "Set cache_dir to a writable directory with more free space."
            )
    return np.empty(shape, dtype)


def register_map(values: np.memmap) -> np.ndarray:
    """Return ``values`` as a plain array, whose pages ``release_mapped_pages`` releases."""
    mapping = values.base
    assert isinstance(mapping, mmap.mmap)
    _addresses[mapping] = np.frombuffer(mapping, np.uint8).ctypes.data
    return np.asarray(values)


def release_mapped_pages() -> None:
    """On Linux, remove the registered maps from this process's resident memory, which job monitors may limit.

    The pages stay in the system's file cache. A modified copy-on-write map is skipped, as it would lose its changes.
    """
    for mapping, address in list(_addresses.items()):
        with contextlib.suppress(OSError), Path("/proc/self/pagemap").open("rb") as file:
            page_count = -(-len(mapping) // mmap.PAGESIZE)
            file.seek(8 * (address // mmap.PAGESIZE))
            flags = np.frombuffer(file.read(8 * page_count), np.uint64) >> 61
            if len(flags) == page_count and flags.any() and np.isin(flags, UNMODIFIED_PAGE_FLAGS).all():
                mapping.madvise(mmap.MADV_DONTNEED)


def take_rows(values: np.ndarray, rows: np.ndarray, directory: Path | None) -> np.ndarray:
    """Return ``values[rows]`` for a mask or indices. A large copy is mapped from a file in ``directory``."""
    if not is_large(values.nbytes):
        return values[rows]
    indices = np.arange(len(values))[rows]
    result = allocate_array((len(indices), *values.shape[1:]), values.dtype, directory)
    for block in split_rows(len(indices), values[0].size):
        result[block] = values[indices[block]]
    return result
