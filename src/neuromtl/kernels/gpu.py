"""CUDA device checks, selection of fast paths (optimised GPU implementations), and CUDA graph replay."""

import os
import subprocess
import warnings
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from functools import cache

import torch
from torch import Tensor

from neuromtl.errors import InputError

OVERRIDE_VARIABLE = "NEUROMTL_GPU_KERNELS"
TRITON_PATHS = ("input_layer", "adam", "proximal")
UNAVAILABLE = "not available"

#: A stack of predicates. The last one, if any, selects the fast paths instead of their certification verdicts.
_path_selectors: list[Callable[[torch.device, str], bool]] = []


def use_kernels(values: Tensor, path: str) -> bool:
    """Return whether ``values`` is on a GPU where the optimised implementation ``path`` is enabled. May run a trial."""
    return values.is_cuda and (_path_selectors[-1] if _path_selectors else _is_path_enabled)(values.device, path)


def list_fast_paths(device: torch.device) -> list[str]:
    """Return the names of the optimised GPU implementations enabled on ``device``, testing any untested ones."""
    from neuromtl.kernels.certification import FAST_PATHS

    return [path for path in FAST_PATHS if _is_path_enabled(device, path)]


def _is_path_enabled(device: torch.device, path: str) -> bool:
    return is_enabling_verdict(get_verdict(device, path))


def is_enabling_verdict(verdict: str) -> bool:
    # Imported lazily, so that a CPU run does not pay the import time.
    from neuromtl.kernels.certification import USED

    return verdict.startswith(USED)


def read_override() -> str | None:
    """Return ``NEUROMTL_GPU_KERNELS``: "0" (optimised code off), "1" (on, untested) or None. Else raise InputError."""
    if (value := os.environ.get(OVERRIDE_VARIABLE) or None) not in (None, "0", "1"):
        raise InputError(f"{OVERRIDE_VARIABLE} is {value!r}. Set it to 0 or 1, or unset it.")
    return value


def get_verdict(
    device: torch.device, path: str, say: Callable[[str], None] | None = None, can_free_memory: bool = False
) -> str:
    """Return "used..." if the optimised GPU implementation named ``path`` is enabled, or else the reason why not."""
    from neuromtl.kernels import certification

    if value := read_override():
        result = f"{certification.USED if value == '1' else 'off'} ({OVERRIDE_VARIABLE}={value})"
    else:
        result = certification.get_verdict(device, path, say, can_free_memory)
    # The verdict may come from a machine that has the same GPU and cache directory, but also a compiler.
    return UNAVAILABLE if is_enabling_verdict(result) and not _is_available(device, path) else result


@contextmanager
def use_path_selector(select_path: Callable[[torch.device, str], bool]) -> Iterator[None]:
    _path_selectors.append(select_path)
    try:
        yield
    finally:
        _path_selectors.pop()


@contextmanager
def restrict_paths(paths: Collection[str]) -> Iterator[set[str]]:
    """Enable only the optimised GPU implementations in ``paths``, untested. Yield a set that collects those used."""
    used_paths: set[str] = set()

    def select_path(device: torch.device, path: str) -> bool:
        if path in paths and _is_available(device, path):
            used_paths.add(path)
        return path in used_paths

    with use_path_selector(select_path):
        yield used_paths


def _is_available(device: torch.device, path: str) -> bool:
    return path not in TRITON_PATHS or _supports_triton(device)


def detect_device_error(device: torch.device) -> str | None:
    """Return None if a small matrix product succeeds on ``device``, or else the first line of its error message."""
    try:
        ones = torch.ones(2, 2, device=device)
        (ones @ ones).sum().item()
    except (RuntimeError, torch.cuda.DeferredCudaCallError) as error:
        return str(error).strip().partition("\n")[0] or type(error).__name__
    return None


@cache
def _supports_triton(device: torch.device) -> bool:
    # Triton supports compute capability 8.0 and later. The kernels' tiles are sized for NVIDIA GPUs.
    if torch.version.hip or torch.cuda.get_device_capability(device) < (8, 0):
        return False
    try:
        from triton.runtime import driver

        # This builds a C extension, as every kernel's first launch will.
        driver.active.get_current_target()
    except (ImportError, RuntimeError, AssertionError, OSError, subprocess.CalledProcessError) as error:
        warnings.warn(
            f"Training without the fast GPU kernels, which need Triton, a C compiler and Python's headers: {error}",
            stacklevel=2,
        )
        return False
    return True


@contextmanager
def enable_tf32() -> Iterator[None]:
    """Allow float32 products to round their inputs to a 10-bit mantissa, so that they run on tensor cores."""
    matmul = torch.backends.cuda.matmul
    previous = matmul.fp32_precision
    matmul.fp32_precision = "tf32"
    try:
        yield
    finally:
        matmul.fp32_precision = previous


@cache
def _get_capture_stream(device: torch.device) -> torch.cuda.Stream:
    """Return the stream shared by all graph captures, because cuBLAS allocates a workspace for every stream."""
    return torch.cuda.Stream(device)


def detect_synchronization(step: Callable[[], None]) -> bool:
    """Run ``step``, and return whether it synchronised with the GPU, as ``item()`` and a copy from the host do."""
    previous = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(record=True) as records:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            step()
        finally:
            torch.cuda.set_sync_debug_mode(previous)
    return any("called a synchronizing CUDA operation" in str(record.message) for record in records)


class CudaGraphStep:
    """Runs ``step`` eagerly on the first call, captures it as a CUDA graph on the second, and replays the graph.

    The first call lets libraries allocate workspaces and Triton compile, which cannot be captured.
    ``step`` must read and write the same tensors on every call, and never synchronise with the GPU.
    """

    def __init__(self, step: Callable[[], None], device: torch.device) -> None:
        self.step, self.device, self.call_count, self.graph = step, device, 0, torch.cuda.CUDAGraph()

    def __call__(self) -> None:
        self.call_count += 1
        if self.call_count <= 2:
            current, side = torch.cuda.current_stream(self.device), _get_capture_stream(self.device)
            side.wait_stream(current)
            with torch.cuda.stream(side):
                self.step() if self.call_count == 1 else self._capture()
            current.wait_stream(side)
        # Capturing executes nothing, so the second call replays too.
        if self.call_count >= 2:
            self.graph.replay()

    def _capture(self) -> None:
        # torch.cuda.graph would also synchronise and empty the cache, which takes longer than a solver round.
        # But a capture cannot reuse cached memory, and the first call has cached about as much as the capture needs.
        cached = torch.cuda.memory_reserved(self.device) - torch.cuda.memory_allocated(self.device)
        if cached > torch.cuda.mem_get_info(self.device)[0]:
            torch.cuda.empty_cache()
        self.graph.capture_begin(capture_error_mode="thread_local")
        try:
            self.step()
        finally:
            self.graph.capture_end()


def wrap_in_cuda_graph(step: Callable[[], None], values: Tensor, path: str) -> Callable[[], None]:
    """Return ``step`` as a CUDA graph if the optimisation ``path`` is enabled on the GPU of ``values``, else as is."""
    return CudaGraphStep(step, values.device) if use_kernels(values, path) else step
