"""Querying and polling the state of SLURM."""

import subprocess
import time


def query_slurm(*command):
    return subprocess.run(command, capture_output=True, text=True, timeout=60).stdout.strip()


def wait_until(predicate, description, timeout=120):
    deadline = time.monotonic() + timeout
    while not predicate():
        assert time.monotonic() < deadline, f"Timed out after {timeout} s, waiting until {description}."
        time.sleep(0.2)
