"""Sidecar files of a scan, which hold its head motion, censored volumes and repetition time."""

import json
import math
import os
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from neuromtl.data.discovery.filenames import COUNTER, DIRECTIONS
from neuromtl.data.participants.tables import Table, parse_cell
from neuromtl.data.readers.blocks import HASH
from neuromtl.data.readers.text import parse_numbers, read_text
from neuromtl.errors import InputError

DISPLACEMENT = "framewise_displacement"
# In order of precedence. XCP-D censors by the filtered displacement when it has filtered out breathing.
DISPLACEMENT_COLUMNS = (f"{DISPLACEMENT}_filtered", DISPLACEMENT, "Framewise displacement power")
OUTLIERS = "outliers.tsv"
# XCP-D's and C-PAC's present name, XCP-D's older one, and that in RBC's release of C-PAC.
MOTION = ("motion.tsv", "desc-filtered_motion.tsv", "desc-FDPower_motion.1D")
# fMRIPrep's table, under its name since release 20.2 or before.
CONFOUNDS = ("desc-confounds_timeseries.tsv", "desc-confounds_regressors.tsv")
DISABLE_CENSORING = "set data.censor_motion=none"
EXTENSION = re.compile(r"(\.(ptseries|pconn))?\.[^.]+(\.gz)?$", re.IGNORECASE)
ACQUISITION_LABEL = re.compile(r"(sub|ses|task|acq|ce|rec|dir|run|echo|part)-")
# HALFpipe and giga_connectome write one _timeseries.json for a run's series and matrices. Its name lacks one of
# these sets of keys: seg- in giga_connectome, and desc- in its older releases and in HALFpipe.
OMITTED_KEYS = (("meas-",), ("meas-", "seg-"), ("meas-", "desc-"))


@dataclass(frozen=True)
class ScanMetadata:
    """Values from a scan's JSON sidecars, NaN if absent. ``repetition_time`` is in s, and ``motion`` (FD) in mm."""

    repetition_time: float
    motion: float
    volume_count: float


def find_sidecar(scan: Path, *suffixes: str) -> Path | None:
    """Return the first file beside ``scan`` that is named for its run and ends in one of ``suffixes``; else None."""
    run_stem = _get_run_stem(scan)
    stems = [run_stem, *(run_stem + hash_label for hash_label in HASH.findall(scan.name) if hash_label not in run_stem)]
    stems = list(dict.fromkeys([*stems, EXTENSION.sub("", scan.name), _get_acquisition_stem(scan)]))
    paths = (scan.with_name(f"{stem}_{suffix}") for suffix in suffixes for stem in stems)
    # lexists, so that a link that DataLad has not fetched is reported instead of being treated as absent.
    return next(filter(os.path.lexists, paths), None)


def read_table(path: Path) -> Table:
    table = Table.read(path, "\t")
    if "_hash-" not in path.name:
        return table
    return replace(table, frame=table.frame.rename(columns=lambda name: HASH.sub("", name)))


def read_displacement(path: Path) -> np.ndarray:
    """Return each volume's framewise displacement in mm, from XCP-D's, C-PAC's or fMRIPrep's table."""
    if path.suffix == ".1D":
        return parse_numbers(path, read_text(path))[:, 0]
    table = read_table(path)
    return table.parse_numbers(next(filter(table.has_column, DISPLACEMENT_COLUMNS), DISPLACEMENT))


def select_low_motion_volumes(scan: Path, motion_path: Path | None, threshold: float, volume_count: int) -> np.ndarray:
    """Return the ``[volume]`` mask of displacement <= ``threshold`` mm. InputError if a volume's is unknown."""
    setting = f"data.censor_motion={threshold:g}"
    if motion_path is None:
        names = " or ".join(f"{_get_acquisition_stem(scan)}_{ending}" for ending in (MOTION[0], CONFOUNDS[0]))
        raise InputError(
            f"{setting} needs each volume's framewise displacement, but {scan} has no motion table. Put {names} "
            f"in its directory, or {DISABLE_CENSORING}."
        )
    displacement = read_displacement(motion_path)
    if len(displacement) != volume_count:
        raise InputError(
            f"{setting} needs one displacement for each volume, but {motion_path} has {len(displacement)} rows and the "
            f"run of {scan} has {volume_count} volumes. If volumes were already removed, {DISABLE_CENSORING}."
        )
    if (missing_mask := np.isnan(displacement[1:])).any():
        raise InputError(
            f"{setting} needs each volume's framewise displacement, but {motion_path} has none for volume "
            f"{missing_mask.argmax() + 2}. Replace the file, or {DISABLE_CENSORING}."
        )
    return ~(displacement > threshold)


def read_mean_displacement(path: Path | None) -> float:
    """Return the mean framewise displacement in mm in the table ``path``, with censored volumes; NaN if unknown."""
    if path is None:
        return math.nan
    values = read_displacement(path)
    # The first volume has no predecessor, so pipelines write 0 or n/a for it.
    observed_values = values[1:][~np.isnan(values[1:])]
    return float(observed_values.mean()) if len(observed_values) else math.nan


def find_json_sidecars(scan: Path) -> tuple[Path, ...]:
    """Return the existing JSON sidecars of ``scan`` itself, of its run's time series and of its run's images."""
    stem = EXTENSION.sub("", scan.name)
    *segments, suffix = stem.split("_")
    names = [f"{stem}.json"]
    if suffix in ("timeseries", "relmat", "matrix"):
        for keys in OMITTED_KEYS:
            names.append("_".join([*(part for part in segments if not part.startswith(keys)), "timeseries.json"]))
    # Only func/ is listed: listing a directory of all subjects once per scan would take quadratic time.
    image_sidecars = sorted(scan.parent.glob("*_bold.json")) if scan.parent.name == "func" else []
    run_stem = _get_run_stem(scan)
    paths = [*map(scan.with_name, names), *(path for path in image_sidecars if _get_run_stem(path) == run_stem)]
    return tuple(path for path in dict.fromkeys(paths) if path != scan and path.exists())


def _get_run_stem(path: Path) -> str:
    return re.split(r"_(?:space|seg|atlas|reg|res|desc)-", path.name)[0]


def _get_acquisition_stem(scan: Path) -> str:
    """Return the file name up to its last ``_``-separated part that identifies the subject or the acquisition."""
    segments = EXTENSION.sub("", scan.name).split("_")
    while len(segments) > 1:
        segment = segments[-1]
        may_be_id = not scan.name.startswith("sub-") and re.search(r"\d", segment)
        is_run_label = COUNTER.search(segment) or segment.casefold() in DIRECTIONS
        if may_be_id or is_run_label or ACQUISITION_LABEL.match(segment):
            break
        segments.pop()
    return "_".join(segments)


def read_metadata(scan: Path) -> ScanMetadata:
    """Return the repetition time, mean motion and volume count, each from the first JSON sidecar that has it."""
    documents = {path: _read_json(path) for path in find_json_sidecars(scan)}
    repetition_time = _get_number(documents, "RepetitionTime") or math.nan
    for path, document in documents.items():
        # BIDS also allows the text "TR" as this value.
        if math.isnan(repetition_time) and isinstance(document.get("SamplingFrequency"), int | float):
            frequency = _get_number({path: document}, "SamplingFrequency") or math.nan
            # HALFpipe stores the repetition time under this key; giga_connectome and BIDS store its inverse.
            is_halfpipe = document.keys() & {"FDMean", "Setting"} and "MeanFramewiseDisplacement" not in document
            repetition_time = frequency if is_halfpipe else 1 / frequency
    motion = _get_number(documents, "FDMean", "MeanFramewiseDisplacement")
    return ScanMetadata(repetition_time, motion, _get_number(documents, "NumberOfVolumes"))


def _read_json(path: Path) -> dict[str, Any]:
    text = read_text(path)
    try:
        document = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"The sidecar {path} is not valid JSON ({error}). Correct or remove it.") from None
    # An array, such as a list of region names, has no metadata.
    if not isinstance(document, dict):
        return {}
    # R's jsonlite writes a scalar as an array of one item.
    return {key: value[0] if isinstance(value, list) and len(value) == 1 else value for key, value in document.items()}


def _get_number(documents: dict[Path, dict[str, Any]], *keys: str) -> float:
    """Return the first value of ``keys`` in the JSON ``documents``, or NaN. Raise InputError unless it is >= 0."""
    for path, document in documents.items():
        for key in keys:
            number = None if document.get(key) is None else parse_cell(str(document[key]))
            if number is None:
                continue
            if isinstance(number, str) or not 0 <= number < math.inf:
                raise InputError(
                    f"Cannot read {key} from {path}: it is {document[key]!r}; expected a non-negative number. "
                    "Correct or remove it."
                )
            return number
    return math.nan
