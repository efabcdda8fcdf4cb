"""Size limits of inputs, checked before the memory is allocated."""

import os
from pathlib import Path

from neuromtl.errors import InputError

MAX_REGIONS = 2_000
MAX_SUBJECTS = 100_000
# A table, or one scan as text.
MAX_TEXT_BYTES = 2**29
# Anything that is loaded whole: a .mat or .npz file, an image, or one scan's array.
MAX_ARRAY_BYTES = 2**33

SPLIT_REMEDY = "Save a stack as .npy, which is read one scan at a time, or save one file per subject."


def get_physical_memory() -> float:
    """Return the physical memory in bytes, or infinity if the system does not report it."""
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") if hasattr(os, "sysconf") else float("inf")


def check_bytes(path: Path | str, size: int, limit: int, remedy: str) -> None:
    if size > limit:
        raise InputError(f"{path} holds {size / 2**20:,.0f} MiB, above the limit of {limit // 2**20:,} MiB. {remedy}")


def check_subject_count(origin: str, subject_count: int) -> None:
    if subject_count > MAX_SUBJECTS:
        raise InputError(f"{origin} has {subject_count:,} subjects, above the limit of {MAX_SUBJECTS:,}. Split it.")


def check_connectome_size(origin: str, subject_count: int, region_count: int, is_in_memory: bool = True) -> None:
    check_subject_count(f"The cohort of {origin}", subject_count)
    if region_count > MAX_REGIONS:
        raise InputError(
            f"{origin} has {region_count:,} regions, above the limit of {MAX_REGIONS:,}. Use a coarser atlas or, "
            "if that is its number of volumes, correct data.orientation."
        )
    # A time series yields two sets of float32 edges.
    required_bytes = 8 * subject_count * region_count * (region_count - 1) // 2
    if is_in_memory and required_bytes > (memory := get_physical_memory()):
        raise InputError(
            f"{subject_count:,} connectomes of {region_count:,} regions take {required_bytes / 2**30:,.1f} GiB, and "
            f"this machine has {memory / 2**30:,.1f} GiB. Use more RAM, a coarser atlas or fewer rows (data.query)."
        )
