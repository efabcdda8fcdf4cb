"""Blocked and multithreaded matrix operations."""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import torch
from threadpoolctl import ThreadpoolController
from torch import Tensor

#: Below this many multiplications, preparing a oneDNN kernel costs more than it saves.
MIN_ONEDNN_MULTIPLICATIONS = 1 << 20
#: The number of values of a large matrix to copy at a time, in general and when the copy is read only once.
BLOCK_VALUES = 1 << 22
CACHED_VALUES = 1 << 19
#: The minimum row count at which a product still runs at full speed.
MIN_GRAM_ROWS = 192
#: Up to this many rows, a temporary Gram matrix for each block of columns is small.
MAX_SYRK_ROWS = 2000
#: The number of square-matrix entries in each block of ``map_blocks``.
CPU_BLOCK_ENTRIES = 1 << 19
GPU_BLOCK_ENTRIES = 1 << 24
HAS_AVX512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
_HAS_ONEDNN = HAS_AVX512 and torch.backends.mkldnn.is_available()
_HAS_THIN_ONEDNN = (
    torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512") and torch.backends.mkldnn.is_available()
)

_get_threadpool_controller = cache(ThreadpoolController)


def multiply_matrices(left: Tensor, right: Tensor, is_thin: bool = False) -> Tensor:
    """Return ``left @ right`` for two matrices, without autograd support.

    Large float32 products on AVX-512 use oneDNN, twice as fast on AMD as PyTorch's MKL, whose AVX-512 is Intel-only.
    With ``is_thin``, for a few rows of ``left`` and a large ``right``, it is faster on AVX2 too, from three rows.
    """
    if right.dtype.itemsize < left.dtype.itemsize and not torch.is_autocast_enabled(left.device.type):
        # Upcasting block by block avoids a higher-precision copy of a whole cohort.
        size = max(1, CACHED_VALUES // max(1, min(right.shape)))
        if right.shape[1] > len(right):
            return torch.cat([left @ block.to(left.dtype) for block in right.split(size, 1)], 1)
        total = left.new_zeros(len(left), right.shape[1])
        for part, block in zip(left.split(size, 1), right.split(size), strict=True):
            total.addmm_(part, block.to(left.dtype))
        return total
    if (
        (_HAS_THIN_ONEDNN and len(left) > 2 if is_thin else _HAS_ONEDNN)
        and left.is_cpu
        and left.dtype == right.dtype == torch.float32
        and left.numel() * right.shape[1] >= MIN_ONEDNN_MULTIPLICATIONS
        and (right.is_contiguous() or right.T.is_contiguous())
        and not torch.is_autocast_enabled("cpu")
    ):
        return torch.ops.mkldnn._linear_pointwise(left, right.T, None, "none", [], "")
    return left @ right


def compute_gram(blocks: Iterable[Tensor]) -> Tensor:
    """Return ``x @ x.T`` for ``x = torch.cat(blocks, 1)``, without forming ``x``. ``blocks`` must not be empty."""
    total = None
    for block in blocks:
        total = block.new_zeros(len(block), len(block)) if total is None else total
        step = max(MIN_GRAM_ROWS, len(block) // 8) if block.is_cpu else len(block)
        if block.is_cpu and not _HAS_ONEDNN and torch.get_num_threads() == 1 and step < len(block) <= MAX_SYRK_ROWS:
            # NumPy calls BLAS's syrk, which computes no entry above the diagonal. PyTorch does not expose it.
            with _get_threadpool_controller().limit(limits=1, user_api="blas"):
                total += torch.from_numpy(block.numpy() @ block.numpy().T)
            continue
        for start in range(0, len(block), step):
            total[start:, start : start + step] += multiply_matrices(block[start:], block[start : start + step].T)
    assert total is not None
    for start in range(step, len(total), step):
        total[:start, start : start + step] = total[start : start + step, :start].T
    return total


def map_blocks[T](function: Callable[[Tensor], T], rows: Tensor, region_count: int) -> Iterable[T]:
    """Yield ``function(block)`` for consecutive slices of ``rows``, sized for a ``region_count``² matrix per row.

    On a CPU, blocks run in parallel with one thread each, because LAPACK scales poorly on a matrix of this size.
    """
    thread_count = torch.get_num_threads()
    blocks = rows.split(max(1, (CPU_BLOCK_ENTRIES if rows.is_cpu else GPU_BLOCK_ENTRIES) // region_count**2))
    if not rows.is_cpu or thread_count == 1 or len(blocks) == 1:
        yield from map(function, blocks)
        return
    try:
        with ThreadPoolExecutor(thread_count, initializer=torch.set_num_threads, initargs=(1,)) as pool:
            yield from pool.map(function, blocks)
    finally:
        torch.set_num_threads(thread_count)
