"""Garbage-collector settings that skip the libraries' long-lived objects. They save a quarter of a short command."""

import atexit
import gc
import sys
from functools import cache

from neuromtl.components import has_external_components


@cache
def freeze_imported_objects() -> None:
    """Exclude all existing objects from later collections. It runs once, so that no job's objects are retained."""
    gc.freeze()
    gc.set_threshold(200_000)
    atexit.register(_skip_deallocation)


def _skip_deallocation() -> None:
    """Skip deallocation at exit, which takes up to a second, unless Triton or a user-defined component is loaded.

    Threads, exit handlers and standard streams finish as usual. Only unclosed files lose data; neuromtl has none.
    """
    # Triton's bindings would print every object that is left as a leak.
    if has_external_components() or "triton" in sys.modules:
        gc.unfreeze()
    else:
        gc.freeze()
