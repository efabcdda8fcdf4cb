"""Digests of bytes and files. Caches and saved runs store them, so their values must not change.

The command line imports this module at start-up, so it imports only the standard library.
"""

import hashlib
from collections.abc import Buffer, Iterable
from pathlib import Path
from typing import Literal


def compute_digest(content: Buffer | Iterable[Buffer], length: int | None = None) -> str:
    """Return ``length`` hexadecimal digits (None: all 64) of the SHA-256 of ``content`` or its concatenated parts."""
    digest = hashlib.sha256()
    for part in [content] if isinstance(content, Buffer) else content:
        digest.update(part)
    return digest.hexdigest()[:length]


def compute_integer_digest(content: Buffer, algorithm: Literal["blake2b", "sha256"] = "blake2b") -> int:
    """Return a 56-bit digest of ``content``, which fits in an int64 tensor."""
    digest = hashlib.blake2b(content, digest_size=7) if algorithm == "blake2b" else hashlib.sha256(content)
    return int.from_bytes(digest.digest()[:7])


def compute_file_checksum(path: Path) -> str:
    """Return the hexadecimal SHA-256 digest of the file at ``path``."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
