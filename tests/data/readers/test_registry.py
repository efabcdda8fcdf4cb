import json
import subprocess
import sys

import numpy as np
import pytest

from neuromtl.data import readers
from neuromtl.data.discovery.sidecars import find_json_sidecars
from neuromtl.data.readers import registry
from neuromtl.data.readers.blocks import Block
from neuromtl.data.sources.arrays import from_scans
from neuromtl.data.sources.table import TableCohort
from neuromtl.errors import InputError
from tests.cohorts import compute_edges

SERIES = np.random.default_rng(0).standard_normal((6, 40, 5))
READER_MODULE = """
import json

import numpy as np

from neuromtl.data.readers.blocks import Block
from neuromtl.data.readers.cells import Sheet
from neuromtl.data.readers.registry import SCAN_READERS, TABLE_READERS


@SCAN_READERS.register(".h5", ".npy.gz")
def read_scan(path, variable):
    return Block(np.fromfile(path).reshape(-1, 5), layout="series")


@TABLE_READERS.register(".rows")
def read_table(path, sheet):
    return [Sheet(dict(enumerate(json.loads(path.read_text()), 1)), f"{path}, row")]
"""


@pytest.fixture
def add_reader_module(tmp_path, monkeypatch):
    """Return a function that adds one source file to the readers package, until the test ends."""
    registry.SCAN_READERS.find_reader(tmp_path)
    for reader_registry in (registry.SCAN_READERS, registry.TABLE_READERS):
        monkeypatch.setattr(reader_registry, "readers", dict(reader_registry.readers))

    def add_module():
        (tmp_path / "readers").mkdir()
        (tmp_path / "readers" / "example.py").write_text(READER_MODULE)
        monkeypatch.setattr(readers, "__path__", [*readers.__path__, str(tmp_path / "readers")])
        registry._import_readers.cache_clear()

    yield add_module
    sys.modules.pop(f"{readers.__name__}.example", None)


@pytest.mark.parametrize("suffix", [".H5", ".npy.gz"])
def test_a_new_scan_reader_is_discovered_and_overrides_a_refusal(tmp_path, add_reader_module, suffix):
    path = tmp_path / f"scan{suffix}"
    SERIES[0].tofile(path)
    with pytest.raises(InputError, match="cannot be read as a scan"):
        from_scans(path)
    add_reader_module()
    np.testing.assert_allclose(from_scans(path).edges[0], compute_edges(SERIES[0]), atol=1e-6)


def test_new_readers_load_a_cohort(tmp_path, add_reader_module, locations):
    add_reader_module()
    rows = [["id", "score"], *([f"s{index}", f"{index}.5"] for index in range(len(SERIES)))]
    table_path = tmp_path / "participants.rows"
    table_path.write_text(json.dumps(rows))
    for index, series in enumerate(SERIES):
        series.tofile(tmp_path / f"s{index}.h5")
    cohort = TableCohort(table=str(table_path), files=str(tmp_path / "*.h5"), target="score").load(locations)
    np.testing.assert_allclose(cohort.edges, list(map(compute_edges, SERIES)), atol=1e-6)
    np.testing.assert_array_equal(cohort.targets[:, 0], np.arange(len(SERIES)) + 0.5)


def test_two_modules_cannot_register_one_suffix(add_reader_module):
    with pytest.raises(ValueError, match=r"both register \.npy"):
        registry.SCAN_READERS.register(".npy")(lambda path, variable: None)


def test_discovery_imports_no_slow_library():
    code = "import sys; from neuromtl.data.readers import registry; registry._import_readers(); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "neuromtl.data.readers.workbooks" in modules
    assert {"torch", "scipy", "nibabel", "nilearn", "h5py", "pyreadstat", "python_calamine"}.isdisjoint(modules)


@pytest.mark.parametrize(
    ("block", "message"),
    [(Block(SERIES), r"shape \(6, 40, 5\)"), (Block(SERIES[0], tuple("abcd")), "4 labels for 5 columns")],
)
def test_an_invalid_block_from_a_reader_is_refused(tmp_path, add_reader_module, block, message):
    registry.SCAN_READERS.register(".invalid")(lambda path, variable: block)
    with pytest.raises(InputError, match=message):
        from_scans(tmp_path / "scan.invalid")


def test_a_json_scan_is_not_its_own_sidecar(tmp_path):
    (tmp_path / "sub-01.json").write_text("[[1, 2, 3]]")
    assert find_json_sidecars(tmp_path / "sub-01.json") == ()
