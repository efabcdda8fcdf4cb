"""A disk cache of arrays computed from files. An entry is invalidated when any of its files changes."""

import contextlib
import math
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from tokenize import TokenError
from typing import IO, Any

import numpy as np
from filelock import FileLock, Timeout

from neuromtl.data.large_arrays import is_large, register_map
from neuromtl.data.readers.text import create_read_error
from neuromtl.errors import InputError
from neuromtl.files import write_atomically
from neuromtl.hashing import compute_digest

# Increment whenever the same files would produce different arrays.
VERSION = 7
#: The prefix of an entry's key that holds the checksum of a large array, which has a separate file.
CHECKSUM_PREFIX = "checksum_"
LOCK_POLL_SECONDS = 1.0

Arrays = dict[str, Any]


@dataclass(frozen=True)
class CacheKey:
    """The entry in ``directory`` that the computation ``name`` derives from ``files``.

    The entry is invalidated when one of ``files`` or ``stamp`` changes.
    """

    directory: Path
    name: str
    files: Sequence[Path]
    stamp: str = ""

    def get_parts_directory(self, variant: object = None) -> Path:
        """Return the path for ``SharedParts`` of this entry. It differs with ``variant`` and if a file changes."""
        return self.directory / f"{_compute_digest([self._digest, variant])}.parts"

    @cached_property
    def _digest(self) -> str:
        # Computed once, because a waiting job looks for parts every second.
        files = [(str(file.absolute()), _get_file_stamp(file)) for file in self.files]
        return _compute_digest([VERSION, self.name, self.stamp, files])


def load_or_compute(
    directory: Path,
    key: str,
    files: Sequence[Path],
    compute: Callable[[], Arrays],
    on_wait: Callable[[], None] | None = None,
) -> tuple[Arrays, tuple[str, ...]]:
    """Return the arrays by name that ``compute`` derives from ``files``, and notes (one if the cache write failed).

    They are cached in ``directory``. ``key`` identifies the computation. Concurrent processes wait for the first,
    and call ``on_wait`` meanwhile. Large arrays are returned as copy-on-write memory maps of the cache.
    """
    entry = _get_entry_path(directory, key, files, ".npz")
    # Computed before the files are read, so a file that changes meanwhile invalidates the entry.
    stamp = _compute_digest([_get_file_stamp(file) for file in files])
    if arrays := _read_entry(entry, stamp):
        return arrays, ()
    with _lock_entry(entry, on_wait):
        if arrays := _read_entry(entry, stamp):
            return arrays, ()
        arrays = compute()
        try:
            _write_entry(entry, stamp, arrays)
        except OSError as error:
            return arrays, (f"Connectomes were not cached in {directory} ({error.strerror}): set cache_dir.",)
    return arrays, ()


def map_or_write(
    key: CacheKey | None,
    shape: tuple[int, int],
    read_blocks: Callable[[], Iterable[np.ndarray]],
    on_wait: Callable[[], None] | None = None,
) -> np.memmap:
    """Return a copy-on-write memory map of the float32 array of ``shape`` whose rows ``read_blocks`` yields in blocks.

    The file is the cache entry ``key``, or a temporary file if ``key`` is None or the entry cannot be written. It
    holds the values followed by their stamp. Concurrent processes wait for the first, and call ``on_wait``.
    """
    if key is not None:
        entry = _get_entry_path(key.directory, f"{key.name} float32", key.files, ".f32")
        stamp = _compute_digest([key.stamp, shape, *map(_get_file_stamp, key.files)]).encode()
        if (values := _map_entry(entry, shape, stamp)) is not None:
            return values
        with _lock_entry(entry, on_wait), contextlib.suppress(OSError):
            if (values := _map_entry(entry, shape, stamp)) is not None:
                return values
            with write_atomically(entry) as temporary, temporary.open("wb") as file:
                _write_blocks(file, read_blocks())
                file.write(stamp)
            if (values := _map_entry(entry, shape, stamp)) is not None:
                return values
    try:
        # The map keeps the unnamed file until the array is freed.
        with tempfile.TemporaryFile() as temporary_file:
            _write_blocks(temporary_file, read_blocks())
            return np.memmap(temporary_file, np.float32, "c", shape=shape)
    except OSError as error:
        raise InputError(
            f"{4 * math.prod(shape) / 1e6:,.0f} MB of series or features cannot be written to a temporary file "
            f"({error.strerror}). Set the environment variable TMPDIR to a writable directory with that much space."
        ) from None


def _write_blocks(file: IO[bytes], blocks: Iterable[np.ndarray]) -> None:
    file.writelines(block.tobytes() for block in blocks)
    file.flush()


def _map_entry(entry: Path, shape: tuple[int, int], stamp: bytes) -> np.memmap | None:
    """Return the map of the cache file ``entry``; None if it is absent, truncated or saved with another ``stamp``."""
    with contextlib.suppress(OSError), entry.open("rb") as file:
        file.seek(4 * math.prod(shape))
        if file.read(len(stamp) + 1) == stamp:
            return np.memmap(file, np.float32, "c", shape=shape)
    return None


def _get_entry_path(directory: Path, key: str, files: Sequence[Path], suffix: str) -> Path:
    return directory / f"{_compute_digest([VERSION, key, *(str(file.absolute()) for file in files)])}{suffix}"


@contextlib.contextmanager
def _lock_entry(entry: Path, on_wait: Callable[[], None] | None) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        # The lock only avoids duplicate work: writes are atomic, and the writer handles an unwritable directory.
        with contextlib.suppress(OSError, NotImplementedError):
            entry.parent.mkdir(parents=True, exist_ok=True)
            lock = FileLock(entry.with_suffix(".lock"))
            while not lock.is_locked:
                try:
                    stack.enter_context(lock.acquire(LOCK_POLL_SECONDS))
                except Timeout:
                    if on_wait:
                        on_wait()
        yield


def _compute_digest(parts: Sequence[object]) -> str:
    return compute_digest(repr(parts).encode(), 32)


def _get_file_stamp(file: Path) -> tuple[int, int, int]:
    try:
        status = file.stat()
    except OSError as error:
        raise create_read_error(file, error) from None
    # Copying tools can restore the modification time, but not the change time.
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _write_entry(entry: Path, stamp: str, arrays: Arrays) -> None:
    """Save ``arrays`` as the cache file ``entry``, and replace each large one by a map of its separate file."""
    members = dict(arrays)
    for name, values in members.copy().items():
        if is_large(np.asarray(values).nbytes):
            path = entry.with_suffix(f".{name}.npy")
            with write_atomically(path) as temporary:
                np.save(temporary, np.ascontiguousarray(members.pop(name)))
                arrays[name] = _map_array(temporary)
            members[CHECKSUM_PREFIX + name] = zlib.crc32(np.ascontiguousarray(values).data)
    with write_atomically(entry) as temporary:
        np.savez(temporary, stamp=stamp, **members)


def _map_array(path: Path) -> np.ndarray:
    return register_map(np.load(path, mmap_mode="c", allow_pickle=False))


def _read_entry(entry: Path, stamp: str) -> Arrays | None:
    """Return the arrays in the cache file ``entry``; None if it is absent, corrupt or saved with another ``stamp``."""
    try:
        with entry.open("rb") as file, np.load(file, allow_pickle=False) as archive:
            if archive["stamp"] != stamp:
                return None
            arrays = {name: archive[name] for name in archive.files if name != "stamp"}
        for key in [key for key in arrays if key.startswith(CHECKSUM_PREFIX)]:
            name = key.removeprefix(CHECKSUM_PREFIX)
            arrays[name] = _map_array(entry.with_suffix(f".{name}.npy"))
            if zlib.crc32(arrays[name].data) != arrays.pop(key):
                return None
    except (OSError, ValueError, KeyError, EOFError, RuntimeError, SyntaxError, TokenError, zipfile.BadZipFile):
        return None
    return arrays
