"""Time and memory measurement, and the result row of a benchmark."""

import importlib.util
import os
import resource
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, field

import torch

HAS_GPU = torch.cuda.is_available()


def is_installed(module: str) -> bool:
    return importlib.util.find_spec(module) is not None


def get_peak_gb() -> float:
    """Return this process's peak GPU memory if it has used a GPU, and otherwise its peak resident memory."""
    if HAS_GPU and torch.cuda.max_memory_allocated():
        return torch.cuda.max_memory_allocated() / 1e9
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e9 if sys.platform == "darwin" else 1e9 / 1024)


@dataclass(frozen=True)
class Row:
    work: str
    peer: str
    seconds: float
    peer_seconds: float | None = None
    quality: str = ""
    notes: str = ""
    peak_gb: float = field(default_factory=get_peak_gb)

    def format_cells(self) -> list[str]:
        peer = ["", ""]
        if self.peer_seconds is not None:
            peer = [f"{self.peer_seconds:.3g}", f"{self.peer_seconds / self.seconds:,.1f}x"]
        return [self.work, self.peer, f"{self.seconds:.3g}", *peer, f"{self.peak_gb:.1f}", self.quality, self.notes]


def time_call[T](function: Callable[[], T]) -> tuple[float, T]:
    start_time = time.perf_counter()
    result = function()
    if HAS_GPU:
        torch.cuda.synchronize()
    return time.perf_counter() - start_time, result


def measure_min_seconds(function: Callable[[], object]) -> float:
    """Return the minimum duration of ``function``, over at least 3 calls and at least 0.1 seconds in total."""
    seconds: list[float] = []
    while len(seconds) < 3 or sum(seconds) < 0.1:
        seconds.append(time_call(function)[0])
    return min(seconds)


def run_benchmark(module: str, name: str, quick: bool) -> list[Row]:
    # With an empty cache, the time of a first run includes kernel compilation.
    with tempfile.TemporaryDirectory() as os.environ["TRITON_CACHE_DIR"]:
        return list(getattr(importlib.import_module(f"benchmarks.{module}"), name)(quick))
