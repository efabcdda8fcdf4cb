"""The Philadelphia Neurodevelopmental Cohort as Reproducible Brain Charts (RBC) publishes it."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import ClassVar

from neuromtl.configs import read_default
from neuromtl.data.assembly.cohort_reader import read_cohort
from neuromtl.data.cohort import Cohort, Locations
from neuromtl.data.discovery.derivatives import DerivativeKeys, ScanSelection, walk_files
from neuromtl.data.discovery.rbc_qc import apply_qc_table
from neuromtl.data.participants.grouping import is_none
from neuromtl.data.participants.table_keys import TableKeys
from neuromtl.data.regions.atlas_files import create_regions
from neuromtl.data.sources.inputs import MultiInputSource
from neuromtl.errors import InputError

DIRECTORY_NAME = "PNC"
TABLE = "study-PNC_desc-participants.tsv"
QC_TABLE = "study-PNC_desc-functional_qc.tsv"


class Pnc(MultiInputSource, DerivativeKeys):
    """Age in each sex (tasks ``Female`` and ``Male``), from XCP-D's or C-PAC's outputs.

    Attributes:
        qc_table: the path of RBC's functional QC table, or ``none`` to read none.
        qc_exclude: whether to exclude the runs that it flags with ``fmriExclude``.
    """

    name: ClassVar[str] = "pnc"
    scan_keys: ClassVar[tuple[str, ...]] = tuple(DerivativeKeys.model_fields)

    target: str = read_default("data/pnc", "target")
    split_by: str | None = read_default("data/pnc", "split_by")
    table: str | None = None
    qc_table: str | None = None
    qc_exclude: bool = read_default("data/pnc", "qc_exclude")
    query: str | None = None
    site: str | None = None
    group: str | None = None
    person: str | None = None

    def load_input(self, locations: Locations, predicting: bool) -> Cohort:
        root = locations.data_root / DIRECTORY_NAME
        outputs = self.find_outputs(root)
        paths = walk_files(root)
        outputs = self._apply_qc(outputs, root, paths)
        keys = self.model_dump(include={"query", "missing", "extremes", "site", "group", "person"})
        table = _find_table(paths, TABLE, "table", self.table)
        if table is None:
            raise InputError(f"No {TABLE} below {root}. Put it there, or set data.table to its path.")
        participants, _ = TableKeys(**keys).read_participants([table], [self.target])
        participants = self.create_tasks(participants, predicting)
        describe = partial(create_regions, atlas=outputs.atlas)
        return read_cohort(self.name, self, participants, outputs, describe, locations.cache_dir)

    def _apply_qc(self, outputs: ScanSelection, root: Path, paths: Sequence[Path]) -> ScanSelection:
        if is_none(self.qc_table):
            return outputs
        if path := _find_table(paths, QC_TABLE, "qc_table", self.qc_table):
            return apply_qc_table(outputs, path, self.qc_exclude)
        note = (
            f"No {QC_TABLE} is below {root}, so RBC's recommended exclusions are not applied. Put it there, or set "
            "data.qc_table to its path."
        )
        return replace(outputs, notes=(*outputs.notes, note))


def _find_table(paths: Sequence[Path], name: str, key: str, value: str | None) -> Path | None:
    """Return ``value`` (config key ``data.<key>``) as a path if set, else the one path called ``name``, else None."""
    if value:
        return Path(value).expanduser()
    matches = [path for path in paths if path.name == name]
    if len(matches) > 1:
        raise InputError(f"Found two tables, {matches[0]} and {matches[1]}. Set data.{key} to the one to use.")
    return matches[0] if matches else None
