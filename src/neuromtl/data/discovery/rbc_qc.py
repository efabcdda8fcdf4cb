"""The functional quality control table of Reproducible Brain Charts, which has a row for each run."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from neuromtl.data.discovery.derivatives import ScanSelection, remove_variant
from neuromtl.data.discovery.entity_labels import UNNAMED
from neuromtl.data.discovery.filenames import parse_bids_entities
from neuromtl.data.participants.tables import Table, normalise_id, parse_cell
from neuromtl.data.readers.formats import Format, Scan
from neuromtl.data.readers.scan_sources import ScanFile, ScanSource
from neuromtl.errors import InputError

QC_EXCLUDED = "fmriExclude=1 in the functional QC table"
ENTITY_COLUMNS = {"ses": "session_id", "task": "task", "acq": "acq", "run": "run"}


@dataclass(frozen=True)
class FallbackMotionFormat:
    """Reader that wraps ``scan_format``, and fills a missing mean framewise displacement by the scan's file name."""

    scan_format: Format
    motion_by_name: Mapping[str, float]

    def read(self, source: ScanSource) -> Scan:
        scan = self.scan_format.read(source)
        if math.isnan(scan.motion):
            return replace(scan, motion=self.motion_by_name.get(source.name, math.nan))
        return scan


def apply_qc_table(selection: ScanSelection, path: Path, exclude: bool) -> ScanSelection:
    """Return ``selection`` with unknown motion taken from ``meanFD`` in the quality control table ``path``.

    If ``exclude``, fMRI runs with ``fmriExclude=1`` are marked excluded. Raise InputError if no row matches a file.
    """
    table = Table.read(path, "\t")
    displacements = table.parse_numbers("meanFD")
    flag_mask = table.decode_column("fmriExclude", {"0": 0, "1": 1}) == 1
    candidates = [file for file in selection.files if not file.exclusion_reason]
    row_indices = _match_rows(table, candidates)
    if not row_indices:
        raise InputError(
            f"No row of {path} matches a selected run, such as {candidates[0].path.name}. Set data.qc_table to "
            f"this cohort's table, or to {UNNAMED}."
        )
    motion_by_name = {scan.name: float(displacements[indices].mean()) for scan, indices in row_indices.items()}
    flagged_paths = {scan for scan, indices in row_indices.items() if flag_mask[indices].any()}
    summary = f"{path.name} flags {len(flagged_paths):,} of {len(candidates):,} runs with fmriExclude=1"
    if exclude:
        notes = [f"{summary}, which are excluded. data.qc_exclude=false keeps them."]
    else:
        notes = [f"{summary}, which data.qc_exclude=false keeps."]
    notes.append(f"A run without a motion file takes its motion from meanFD in {path.name}.")
    if unlisted_count := len(candidates) - len(row_indices):
        notes.append(f"{unlisted_count:,} runs have no row in {path.name}, and are kept.")
    excluded_paths = flagged_paths if exclude else set()
    files = [
        replace(file, exclusion_reason=QC_EXCLUDED) if file.path in excluded_paths else file for file in selection.files
    ]
    excluded_subjects = {file.subject for file in files if file.path in excluded_paths}
    excluded_subjects -= {file.subject for file in files if not file.exclusion_reason}
    reasons = {**selection.exclusion_reasons, **dict.fromkeys(excluded_subjects, QC_EXCLUDED)}
    file_format = FallbackMotionFormat(selection.file_format, motion_by_name)
    return ScanSelection(files, file_format, selection.atlas, (*selection.notes, *notes), reasons)


def _match_rows(table: Table, files: Sequence[ScanFile]) -> dict[Path, np.ndarray]:
    """Return the QC ``table``'s row indices by scan path, omitting unmatched files. Concatenated runs have several."""
    indices_by_subject = defaultdict(list)
    for index, subject in enumerate(table.get_cells("participant_id")):
        indices_by_subject[normalise_id(subject)].append(index)
    columns = {
        key: [_normalise_label(key, cell) for cell in table.get_cells(column)]
        for key, column in ENTITY_COLUMNS.items()
        if table.has_column(column)
    }
    row_indices = {}
    for file in files:
        labels = parse_bids_entities(file.path.name)
        indices = indices_by_subject[normalise_id(file.subject)]
        for key, cells in columns.items():
            label = _normalise_label(key, labels.get(key, ""))
            # An absent acq- is a distinct value, whereas an absent session or run matches any.
            if label or key == "acq":
                indices = [i for i in indices if cells[i] == label or (key != "acq" and not cells[i])]
        if indices:
            row_indices[file.path] = np.array(indices)
    return row_indices


def _normalise_label(key: str, text: str) -> str:
    return "" if parse_cell(text) is None else normalise_id(remove_variant(text.removeprefix(f"{key}-")))
