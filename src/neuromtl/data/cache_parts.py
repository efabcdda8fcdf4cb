"""Division of a cache entry's computation between the jobs that need it, such as the shards of a study.

The job that holds the entry's lock computes the parts from the first. Jobs that wait for the lock compute parts from
the last, and save them. No job waits for a part, so one that starts late or is killed only costs time.
"""

import contextlib
import shutil
import uuid
import zipfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from neuromtl.data.cache import Arrays
from neuromtl.progress import ProgressPrinter


@dataclass(frozen=True)
class SharedParts:
    """The results of ``compute`` for each of ``row_slices``. The name of ``directory`` must identify all its inputs."""

    directory: Path
    row_slices: Sequence[slice]
    compute: Callable[[slice], Arrays]

    def iter_parts(self, progress_label: str) -> Iterator[Arrays]:
        """Yield every part in order, computing those that no other job has saved. Call it with the entry's lock."""
        with contextlib.suppress(OSError):
            self.directory.mkdir(exist_ok=True)
        print_progress = ProgressPrinter(progress_label)
        try:
            for index, rows in enumerate(self.row_slices):
                print_progress(index / len(self.row_slices))
                self._claim_part(rows)
                yield self._load_part(rows) or self.compute(rows)
        finally:
            # Renaming stops the other jobs at once. They would claim parts again as their files were removed.
            with contextlib.suppress(OSError):
                shutil.rmtree(self.directory.rename(self.directory.with_name(f".partial-{uuid.uuid4().hex}")))

    def contribute_parts(self) -> None:
        """Compute and save unclaimed parts while another job is in ``iter_parts``."""
        with contextlib.suppress(OSError):
            for rows in filter(self._claim_part, reversed(self.row_slices)):
                temporary = self._get_path(rows, "partial.npz")
                np.savez(temporary, **self.compute(rows))
                temporary.replace(self._get_path(rows, "npz"))

    def _get_path(self, rows: slice, suffix: str) -> Path:
        return self.directory / f"{rows.start}-{rows.stop}.{suffix}"

    def _claim_part(self, rows: slice) -> bool:
        try:
            self._get_path(rows, "claim").touch(exist_ok=False)
        except OSError:
            return False
        return True

    def _load_part(self, rows: slice) -> Arrays | None:
        path = self._get_path(rows, "npz")
        try:
            with path.open("rb") as file, np.load(file, allow_pickle=False) as archive:
                arrays = dict(archive)
            path.unlink()
        except (OSError, ValueError, EOFError, zipfile.BadZipFile):
            return None
        return arrays
