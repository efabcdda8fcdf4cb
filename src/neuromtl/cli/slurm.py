"""How a sweep learns that a SLURM job has ended without a result, on a cluster that keeps no accounts."""

import shutil
import subprocess

from submitit.slurm.slurm import SlurmInfoWatcher, SlurmJob

from neuromtl.errors import InputError

#: The longest interval between two calls of ``squeue``, in seconds.
POLL_INTERVAL = 60


class QueueWatcher(SlurmInfoWatcher):
    """Takes a job's state from ``squeue``. A job that the queue no longer lists has ended."""

    def _make_command(self) -> list[str]:
        return ["squeue", "--me", "--all", "--array", "--noheader", "--format=%i"]

    def read_info(self, string: bytes | str) -> dict[str, dict[str, str]]:
        queued_ids = (string.decode() if isinstance(string, bytes) else string).split()
        # submitit takes every state that it does not know, such as SUSPENDED, for the end of the job.
        return {job_id: {"State": "RUNNING" if job_id in queued_ids else "ENDED"} for job_id in self._registered}


def select_job_watcher() -> None:
    """Raise InputError without ``sbatch``. Poll ``squeue`` if ``sacct`` fails, or submitit would miss killed jobs."""
    if not shutil.which("sbatch"):
        raise InputError("The SLURM launcher needs sbatch, which is not on PATH. Use hydra/launcher=submitit_local.")
    if not shutil.which("sacct") or subprocess.run(["sacct", "--starttime=now"], capture_output=True).returncode:
        SlurmJob.watcher = QueueWatcher(delay_s=POLL_INTERVAL)
