"""Paths that tests read, independent of the directory that a test file is in."""

from pathlib import Path

REPOSITORY = Path(__file__).parents[1]
FORMATS = REPOSITORY / "tests" / "formats"
#: Optional published data. Tests that read it are skipped where it is absent.
SHARED_DATA = REPOSITORY.parent / "shared" / "data"
