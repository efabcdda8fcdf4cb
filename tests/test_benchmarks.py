"""Smoke tests of the benchmarks. Timings are not checked."""

import importlib

import pytest

from benchmarks.__main__ import BENCHMARKS, MODULES


@pytest.mark.parametrize(
    "name", [name for name in BENCHMARKS if name not in (*MODULES["commands"], "default", "features", "adjustments")]
)
def test_a_quick_benchmark_compares_both_implementations(name, interpreted_skglm):
    rows = list(getattr(importlib.import_module(f"benchmarks.{BENCHMARKS[name]}"), name)(True))
    assert rows[0].quality
    assert all(row.format_cells()[0] and "nan" not in row.quality for row in rows)
