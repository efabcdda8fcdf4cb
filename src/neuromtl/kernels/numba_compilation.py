"""numba compilation with a disk cache. Import this module lazily: the import takes about 0.3 s."""

import ast
import sys
from collections.abc import Callable
from contextlib import suppress
from ctypes import addressof, c_char
from functools import cache, partial
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock
from numba import njit
from numba.core.caching import IndexDataCacheFile
from numpy.typing import DTypeLike

from neuromtl.hashing import compute_digest

#: Sums may be reordered for vectorisation. NaN and infinity keep their IEEE semantics.
_jit = partial(njit, nogil=True, error_model="numpy", fastmath={"reassoc", "contract", "nsz"})


@cache
def hash_sources(module_name: str) -> str:
    """Return a digest of the source of a loaded module and of its top-level imports from its package, recursively."""
    package_name = module_name.partition(".")[0]
    sources: dict[str, bytes] = {}
    pending = [module_name]
    while pending:
        name = pending.pop()
        file = getattr(sys.modules.get(name), "__file__", None)
        if name in sources or file is None or name.partition(".")[0] != package_name:
            continue
        sources[name] = Path(file).read_bytes()
        for statement in ast.parse(sources[name]).body:
            if isinstance(statement, ast.Import):
                pending += [alias.name for alias in statement.names]
            elif isinstance(statement, ast.ImportFrom) and statement.module:
                pending.append(statement.module)
                pending += [f"{statement.module}.{alias.name}" for alias in statement.names]
    return compute_digest(sources.values(), 16)


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return ``function`` JIT-compiled by numba, cached beside the source or per user if either is writable."""
    try:
        dispatcher: Any = _jit(cache=True)(function)
    except RuntimeError:
        # Neither cache directory is writable.
        return _jit()(function)
    # numba checks the function's own file only, but the machine code also holds imported constants and functions.
    file_prefix = f"{dispatcher._cache._impl.filename_base}.{hash_sources(function.__module__)}"
    dispatcher._cache._cache_file = IndexDataCacheFile(dispatcher.stats.cache_path, file_prefix, source_stamp=None)
    save = dispatcher._cache.save_overload

    def save_with_lock(*compilation: Any) -> None:
        # Concurrent jobs would write to the same file name. A failed write loses only the cache entry.
        with suppress(OSError, NotImplementedError), FileLock(Path(dispatcher.stats.cache_path, "numba.lock"), 60):
            save(*compilation)

    dispatcher._cache.save_overload = save_with_lock
    return dispatcher


#: The decorator for a helper of a compiled function. The helper must not allocate, because reference counting, which
#: would dominate its run time, is disabled.
inlined = _jit(forceinline=True, no_cpython_wrapper=True, no_cfunc_wrapper=True, _nrt=False)


def allocate_aligned(shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    """Return an uninitialised array that starts on a 64-byte cache line, so that no vector load spans two lines."""
    buffer = np.empty(prod(shape) * np.dtype(dtype).itemsize + 64, np.uint8)
    return np.ndarray(shape, dtype, buffer, -addressof(c_char.from_buffer(buffer.data)) % 64)
