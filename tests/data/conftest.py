import pytest

from neuromtl.data.cohort import Locations
from neuromtl.data.sources.table import TableCohort
from tests.cohorts import write_table_cohort


@pytest.fixture
def locations(tmp_path):
    return Locations(tmp_path / "data", tmp_path / "cache")


@pytest.fixture
def dataset(tmp_path):
    return write_table_cohort(tmp_path / "own")


@pytest.fixture
def source(dataset):
    """Return a factory of ``data=table`` sources for ``dataset``; its keywords override keys."""
    keys = {"table": str(dataset.table), "files": str(dataset.files[0].with_name("*"))}
    return lambda **overrides: TableCohort.parse({**keys, **overrides})
