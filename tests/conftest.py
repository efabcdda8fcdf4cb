# ruff: noqa: E402
import gc
import importlib
import ipaddress
import os
import socket
import sys
from functools import cache

# Without bytecode files, each worker and subprocess compiles the package again.
sys.dont_write_bytecode = False
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
# Imports and collection create a million long-lived objects, which the default threshold would scan repeatedly.
gc.set_threshold(200_000)
if "PYTEST_XDIST_WORKER" in os.environ:
    # OpenMP and OpenBLAS read this once, when torch and NumPy are first imported.
    os.environ["OMP_NUM_THREADS"] = "1"

import pytest
import torch

from neuromtl import cli

if not torch.cuda.is_available():
    # Triton reads this once, when Lightning first imports it.
    os.environ["TRITON_INTERPRET"] = "1"


def pytest_collection_finish():
    # Each Trainer would otherwise read the entry points of every installed distribution.
    if registry := sys.modules.get("lightning.fabric.utilities.registry"):
        registry.entry_points = cache(registry.entry_points)
    gc.freeze()


@pytest.fixture(autouse=True, scope="module")
def frozen_heap():
    """Exclude the objects that outlive earlier modules from garbage collection, which every sweep job runs."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def loopback_only(monkeypatch):
    connect = socket.socket.connect

    def connect_to_loopback(self, address):
        if self.family in (socket.AF_INET, socket.AF_INET6) and address[0] != "localhost":
            assert ipaddress.ip_address(address[0]).is_loopback, "tests must not reach the network"
        return connect(self, address)

    monkeypatch.setattr(socket.socket, "connect", connect_to_loopback)


@pytest.fixture
def no_figure_rendering(monkeypatch):
    """Build a report's figures, but neither lay them out nor save them, for tests that read no figure."""
    monkeypatch.setattr("neuromtl.report.drawing.save_figure", lambda figure, stem: b"")


@pytest.fixture
def interpreted_skglm(monkeypatch):
    """Run skglm as plain Python, because its uncached compilation takes longer than the tests' problems do."""
    with monkeypatch.context() as patch:
        patch.setattr("numba.config.DISABLE_JIT", True)
        importlib.import_module("skglm.experimental")
    monkeypatch.setattr("skglm.utils.jit_compilation.jitclass", lambda spec: lambda klass: klass)


@pytest.fixture
def command(monkeypatch, tmp_path, capsys):
    """Run ``train`` or ``evaluate`` with a command line, in an empty directory, and return its standard output."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("COLUMNS", "200")

    def run_command(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        capsys.readouterr()
        getattr(cli, name)()
        return capsys.readouterr().out

    return run_command


@pytest.fixture
def refusal(command, capsys):
    """Run a command that must fail without a traceback, and return its error message."""

    def run_failing_command(*arguments):
        with pytest.raises(SystemExit) as exit_info:
            command(*arguments)
        assert exit_info.value.code not in (0, None)
        message = f"{capsys.readouterr().err}{exit_info.value.code}"
        assert "Traceback" not in message
        return message

    return run_failing_command
