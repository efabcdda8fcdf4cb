"""The cache of compiled loops."""

import importlib
import sys

from neuromtl.kernels import numba_compilation

KERNEL_SOURCE = """
from neuromtl.kernels.numba_compilation import compiled
from cached_package.helpers import add_offset

@compiled
def shift_value(value):
    return add_offset(value)
"""
HELPER_SOURCE = """
from neuromtl.kernels.numba_compilation import inlined
from cached_package import constants

OFFSET = constants.OFFSET

@inlined
def add_offset(value):
    return value + OFFSET
"""


def test_machine_code_is_reused_until_an_indirectly_imported_constant_changes(tmp_path, monkeypatch):
    package = tmp_path / "cached_package"
    package.mkdir()
    (package / "kernel.py").write_text(KERNEL_SOURCE)
    (package / "helpers.py").write_text(HELPER_SOURCE)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def run_with_offset(offset):
        (package / "constants.py").write_text(f"OFFSET = {offset}")
        for name in [name for name in sys.modules if name.startswith(package.name)]:
            del sys.modules[name]
        numba_compilation.hash_sources.cache_clear()
        kernel = importlib.import_module("cached_package.kernel").shift_value
        return kernel(10), sum(kernel.stats.cache_hits.values())

    assert run_with_offset(1) == (11, 0)
    assert run_with_offset(1) == (11, 1)
    assert run_with_offset(2) == (12, 0)
