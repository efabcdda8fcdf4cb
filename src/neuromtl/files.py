"""Atomic file writes, which a killed process or a full disk cannot leave incomplete, and checksum verification."""

import re
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from neuromtl.errors import InputError
from neuromtl.hashing import compute_file_checksum

PARTIAL_NAME_PATTERN = re.compile(r"\.partial-[0-9a-f]{32}(-.*)?")


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path to write, which is renamed to ``path`` if the ``with`` body raises no exception."""
    # A directory also collects the temporary files of the library that does the writing.
    directory = path.with_name(f".partial-{uuid.uuid4().hex}")
    directory.mkdir(parents=True)
    try:
        yield directory / path.name
        (directory / path.name).replace(path)
    finally:
        shutil.rmtree(directory, ignore_errors=True)


def remove_partial_files(directory: Path) -> None:
    """Remove the temporary files that an interrupted atomic write left in ``directory``."""
    for path in directory.glob(".partial-*"):
        if not PARTIAL_NAME_PATTERN.fullmatch(path.name):
            continue
        if path.is_dir():
            shutil.rmtree(path, ignore_errors=True)
        else:
            path.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with write_atomically(path) as temporary:
        temporary.write_text(text, encoding="utf-8")


def verify_checksum(path: Path, expected: str) -> None:
    """Raise ``InputError`` unless ``path`` is a file whose hexadecimal SHA-256 digest is ``expected``."""
    if not path.is_file():
        raise create_damaged_file_error(path, "no such file")
    if (checksum := compute_file_checksum(path)) != expected:
        raise create_damaged_file_error(path, f"checksum mismatch: SHA-256 {checksum}; expected {expected}")


def create_damaged_file_error(path: Path, reason: object) -> InputError:
    return InputError(
        f"{path} is missing or damaged ({reason}). Restore it from a copy, or repeat the run in another directory."
    )
