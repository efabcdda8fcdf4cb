"""Commands in separate processes, forked from one server so that the libraries are imported only once."""

import multiprocessing
import os
import sys
from contextlib import redirect_stdout
from io import StringIO

from neuromtl import cli

PRELOADED_MODULES = [__name__, "neuromtl.cli.training", "neuromtl.models.networks.lightning_module"]


def start_training(working_directory, *arguments):
    """Return the started ``multiprocessing.Process`` that runs ``neuromtl-train`` with ``arguments``."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(PRELOADED_MODULES)
    process = context.Process(target=_run_training, args=(working_directory, dict(os.environ), arguments), daemon=True)
    process.start()
    return process


def _run_training(working_directory, environment, arguments):
    os.chdir(working_directory)
    os.environ.clear()
    os.environ.update(environment)
    sys.argv = ["train", *arguments]
    with redirect_stdout(StringIO()):
        cli.train()
