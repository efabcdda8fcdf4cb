"""A SLURM cluster of one node on loopback, with its own authentication key, ports and state."""

import getpass
import os
import secrets
import shutil
import socket
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

import psutil
import pytest

from tests.slurm.polling import query_slurm, wait_until

PROGRAMS = ("munged", "slurmctld", "slurmd", "sbatch")
#: Debian keeps the daemons in /usr/sbin, which is not on every user's PATH.
SEARCH_PATH = os.pathsep.join([os.environ["PATH"], "/usr/sbin"])
#: A requeued job waits for ``cred_expire`` seconds. The node claims the resources of two default jobs.
CONFIGURATION = """
ClusterName=neuromtl
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={controller_port}
SlurmdPort={node_port}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser={user}
SlurmdUser={user}
AuthType=auth/munge
AuthInfo=socket={directory}/munge.socket,cred_expire=10
StateSaveLocation={directory}/state
SlurmdSpoolDir={directory}/spool
SlurmctldPidFile={directory}/slurmctld.pid
SlurmdPidFile={directory}/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_Core_Memory
SchedulerParameters=sched_interval=1,batch_sched_delay=0
SlurmdParameters=config_overrides
KillWait=3
ReturnToService=2
NodeName={host} NodeAddr=127.0.0.1 CPUs=8 RealMemory=32768
PartitionName=normal Nodes=ALL Default=YES
"""


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@contextmanager
def run_daemon(directory, program, *arguments):
    with (directory / f"{program}.log").open("wb") as log:
        command = [shutil.which(program, path=SEARCH_PATH), *arguments]
        daemon = subprocess.Popen(command, stdout=log, stderr=log)
    try:
        yield
    finally:
        daemon.terminate()
        if psutil.wait_procs([psutil.Process(daemon.pid)], timeout=20)[1]:
            daemon.kill()


def cancel_all_jobs():
    query_slurm("scancel", "--user", getpass.getuser())
    wait_until(lambda: not query_slurm("squeue", "--noheader"), "the queue is empty")


@pytest.fixture(scope="session", autouse=True)
def cluster():
    if missing := [program for program in PROGRAMS if not shutil.which(program, path=SEARCH_PATH)]:
        pytest.fail(f"{', '.join(missing)} not found. On Debian: apt-get install slurm-wlm", pytrace=False)
    with ExitStack() as stack:
        # A short path, since a Unix socket's path is limited to 107 bytes.
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="slurm-")))
        directory.chmod(0o755)
        (directory / "munge.key").touch(0o600)
        (directory / "munge.key").write_bytes(secrets.token_bytes(128))
        configuration = CONFIGURATION.format(
            host=socket.gethostname().partition(".")[0],
            user=getpass.getuser(),
            directory=directory,
            controller_port=find_free_port(),
            node_port=find_free_port(),
        )
        (directory / "slurm.conf").write_text(configuration)
        environment = stack.enter_context(pytest.MonkeyPatch.context())
        # These would direct the commands to the user's real cluster, partition or allocation.
        for name in list(os.environ):
            if name.startswith(("SLURM", "SBATCH_", "SCANCEL_", "SQUEUE_", "SACCT_", "SINFO_")):
                environment.delenv(name)
        environment.setenv("SLURM_CONF", str(directory / "slurm.conf"))
        environment.setenv("OMP_NUM_THREADS", "1")
        munge_files = {"socket": "socket", "key-file": "key", "pid-file": "pid", "seed-file": "seed"}
        munge_options = [f"--{option}={directory}/munge.{suffix}" for option, suffix in munge_files.items()]
        stack.enter_context(run_daemon(directory, "munged", "--foreground", *munge_options))
        wait_until((directory / "munge.socket").exists, "munged listens")
        stack.enter_context(run_daemon(directory, "slurmctld", "-D"))
        stack.enter_context(run_daemon(directory, "slurmd", "-D"))
        wait_until(lambda: query_slurm("sinfo", "--noheader", "--format=%T") == "idle", "the node is idle")
        stack.callback(cancel_all_jobs)
        yield
