"""Selection of scans from XCP-D or C-PAC output directories, which hold many tasks, runs and atlases."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

from pydantic import PositiveFloat

from neuromtl.components import Settings
from neuromtl.configs import read_default
from neuromtl.data.discovery import sidecars
from neuromtl.data.discovery.entity_labels import UNNAMED, check_entities, format_counts, select_by_entity
from neuromtl.data.discovery.filenames import (
    create_scan_files,
    parse_atlas_label,
    parse_bids_entities,
    parse_path_labels,
    parse_scan_type,
)
from neuromtl.data.discovery.sidecar_format import SidecarFormat
from neuromtl.data.inference.block_format import BlockFormat
from neuromtl.data.participants.tables import get_natural_key, normalise_id
from neuromtl.data.participants.task_keys import Cells
from neuromtl.data.readers.blocks import Layout
from neuromtl.data.readers.formats import Format
from neuromtl.data.readers.scan_sources import ScanFile
from neuromtl.errors import InputError

# XCP-D's matrices from a fixed number of volumes have a ``desc`` before the suffix, and so do not match.
OUTPUT_SUFFIXES = {
    "_stat-mean_timeseries.tsv": ("xcpd", "series"),
    "_stat-pearsoncorrelation_relmat.tsv": ("xcpd", "matrices"),
    "_desc-Mean_timeseries.1D": ("cpac", "series"),
    "_desc-PearsonNilearn_correlations.tsv": ("cpac", "matrices"),
}
# XCP-D up to 0.6. Other programs' series have the same suffix, so these must be in a func directory.
OLD_XCPD = re.compile(
    r"_task-.*_space-.*_atlas-[^_]+(?:_(?:cohort|res|den)-[^_]+)*"
    r"_(?:timeseries|(?P<matrices>measure-pearsoncorrelation_conmat))\.tsv$"
)
# The keys that must have a single value. Runs are combined, and a subject's first session is used.
EXCLUSIVE_KEYS = ("task", "acq", "atlas", "space", "reg")
# CuBIDS appends this to the acq- label of a scan whose parameters differ from the usual ones.
VARIANT = re.compile(r"VARIANT.*")

LabelsByPath = dict[Path, dict[str, str]]


@dataclass(frozen=True)
class ScanSelection:
    """The selected scan files and their reader. ``exclusion_reasons`` says, by subject, why no file is left."""

    files: list[ScanFile]
    file_format: Format = field(default_factory=BlockFormat)
    atlas: str = ""
    notes: tuple[str, ...] = ()
    exclusion_reasons: Mapping[str, str] = field(default_factory=dict)


class DerivativeKeys(Settings):
    """The config keys that select scan files by BIDS entity, such as ``task-rest``; optional if only one value occurs.

    Attributes:
        acq: also selects the values that CuBIDS derives from it by appending ``VARIANT...``.
        entities: the exact value to select for any entity, such as ``{"desc": "denoised"}``.
        ignore_entities: the entities whose values may differ between the files.
        censor_motion: volumes with a higher framewise displacement, in mm, are dropped. ``none`` overrides a
            threshold that would be inherited from a training run.
    """

    pipeline: Literal["xcpd", "cpac"] | None = None
    atlas: str | None = None
    task: str | None = read_default("data/pnc", "task")
    acq: str | None = None
    space: str | None = None
    reg: str | None = None
    session: str | None = None
    run: str | None = None
    entities: dict[str, str] | None = None
    ignore_entities: Cells = None
    censor_motion: PositiveFloat | Literal["none"] | None = None
    layout: Layout = read_default("data/pnc", "layout")
    combine_sessions: bool = read_default("data/pnc", "combine_sessions")

    def find_outputs(self, root: Path) -> ScanSelection:
        subject_by_path = {
            path: f"sub-{parse_bids_entities(path.name)['sub']}" for path in walk_files(root) if is_output(path)
        }
        if not subject_by_path:
            raise InputError(
                f"No XCP-D or C-PAC outputs below {root}: expected files such as "
                f"sub-*{', sub-*'.join(OUTPUT_SUFFIXES)}. Put them there, or set data_root."
            )
        return self.select_outputs(str(root), subject_by_path)

    def get_motion_threshold(self) -> float | None:
        return None if self.censor_motion == "none" else self.censor_motion

    def describe_censoring(self) -> tuple[str, ...]:
        if threshold := self.get_motion_threshold():
            return (f"Volumes with a framewise displacement above {threshold:g} mm are dropped.",)
        return ()

    def select_runs(self, root: str, subject_by_path: Mapping[Path, str]) -> ScanSelection:
        keys = (*EXCLUSIVE_KEYS, "session", "run")
        candidates, reasons = self._select_files(root, _parse_labels(subject_by_path), subject_by_path, keys)
        return self._create_runs(root, {path: subject_by_path[path] for path in candidates}, reasons)

    def select_outputs(
        self, root: str, subject_by_path: Mapping[Path, str], keep_columns: tuple[str, ...] = ()
    ) -> ScanSelection:
        """Return the XCP-D or C-PAC files that match the configured BIDS entities, preferring series to matrices."""
        candidates = {path: labels for path in subject_by_path if (labels := _parse_output_labels(path))}
        keys = ("pipeline", "atlas", "task", "acq", "space", "reg", "session", "run", "layout")
        candidates, reasons = self._select_files(root, candidates, subject_by_path, keys)
        # The pipeline is checked first, since the labels of the other keys depend on it.
        _check_single_values(root, candidates, ["pipeline"])
        _check_single_values(root, candidates, self._get_exclusive_keys())
        layout: Layout = "series" if "series" in _list_labels(candidates, "layout") else "matrices"
        selected = _filter_by_label(root, candidates, "layout", layout)
        reasons |= _explain_exclusions(candidates, selected, subject_by_path, f"data.layout={layout}")

        first_labels = next(iter(selected.values()))
        runs = self._create_runs(root, {path: subject_by_path[path] for path in selected}, reasons)
        file_format = SidecarFormat(BlockFormat(layout, keep_columns=keep_columns), True, self.get_motion_threshold())
        files = [replace(file, sidecars=file_format.find_sidecars(file.path)) for file in runs.files]
        uniform_keys = [key for key in EXCLUSIVE_KEYS if key in first_labels and len(_list_labels(selected, key)) == 1]
        label_list = ", ".join(f"{key}-{first_labels[key]}" for key in uniform_keys)
        pipeline = first_labels["pipeline"]
        notes = [f"Reading the {pipeline} {layout} of {label_list}.", *runs.notes, *self.describe_censoring()]
        uncensored_count = sum(
            not file.exclusion_reason and not sidecars.find_sidecar(file.path, sidecars.OUTLIERS) for file in files
        )
        if uncensored_count and (pipeline, layout) == ("xcpd", "series") and not file_format.censor_motion:
            notes.append(
                f"{uncensored_count:,} series have no _outliers.tsv, so no volume is censored here. XCP-D's linc mode "
                "censors none by default either. To drop volumes, set data.censor_motion to a displacement in mm."
            )
        return ScanSelection(files, file_format, f"{pipeline}-{first_labels['atlas']}", tuple(notes), reasons)

    def _select_files(
        self, root: str, candidates: LabelsByPath, subject_by_path: Mapping[Path, str], keys: Sequence[str]
    ) -> tuple[LabelsByPath, dict[str, str]]:
        """Return the candidates that match the config ``keys`` and ``entities``, and by subject why none is left."""
        reasons: dict[str, str] = {}
        for key in keys:
            if (value := getattr(self, key)) not in (None, "auto"):
                selected = _filter_by_label(root, candidates, key, value)
                reasons |= _explain_exclusions(candidates, selected, subject_by_path, f"data.{key}={value}")
                candidates = selected
        for key, value in (self.entities or {}).items():
            paths = select_by_entity(root, {path: subject_by_path[path] for path in candidates}, key, value)
            selected = {path: labels for path, labels in candidates.items() if path in paths}
            reasons |= _explain_exclusions(candidates, selected, subject_by_path, f"data.entities={{{key}:{value}}}")
            candidates = selected
        return candidates, reasons

    def _get_exclusive_keys(self) -> list[str]:
        exempt_keys = {key.casefold() for key in self.ignore_entities or ()} | ({"acq"} if self.acq else set())
        return [key for key in EXCLUSIVE_KEYS if key not in exempt_keys]

    def _create_runs(self, root: str, subject_by_path: Mapping[Path, str], reasons: Mapping[str, str]) -> ScanSelection:
        """Return the files with session and run numbers. Raise InputError if they differ in scan type or processing."""
        candidates = _parse_labels(subject_by_path)
        by_subject: dict[str, LabelsByPath] = defaultdict(dict)
        for path, labels in candidates.items():
            by_subject[normalise_id(subject_by_path[path])][path] = labels
        _check_single_values(root, candidates, self._get_exclusive_keys())
        acq_counts = _count_labels(candidates, "acq")
        has_variants = self.acq is not None and any(_is_variant(label, self.acq) for label in acq_counts)
        notes = check_entities(root, subject_by_path, self.ignore_entities or (), ["acq"] if has_variants else [])
        if has_variants:
            notes.append(
                f"data.acq={self.acq} includes its CuBIDS variants: {format_counts('acq', acq_counts)}. "
                f"'data.entities={{acq:{self.acq}}}' excludes them."
            )
        _check_single_scan_type(by_subject.values())
        if not self.combine_sessions:
            _check_session_order(root, candidates, by_subject.values())
        files = create_scan_files(list(candidates), list(subject_by_path.values()))
        if self.combine_sessions:
            max_run = max(file.run for file in files)
            files = [replace(file, session=1, run=file.session * max_run + file.run) for file in files]
        return ScanSelection(files, notes=tuple(notes), exclusion_reasons=reasons)


def remove_variant(label: str) -> str:
    """Return an ``acq`` label without the suffix that CuBIDS appends."""
    return VARIANT.sub("", label)


def _is_variant(label: str, acq: str) -> bool:
    return bool(VARIANT.search(label)) and normalise_id(remove_variant(label) or UNNAMED) == normalise_id(acq)


def is_output(path: Path) -> bool:
    return bool(_parse_output_labels(path))


def walk_files(root: Path) -> list[Path]:
    """Return the .tsv and .1D files below ``root``, including dangling links, outside hidden directories."""
    paths = []
    for directory, subdirectories, names in os.walk(root, followlinks=True):
        subdirectories[:] = sorted(name for name in subdirectories if not name.startswith("."))
        paths += [Path(directory, name) for name in sorted(names) if name.endswith((".tsv", ".1D"))]
    return paths


def _parse_labels(paths: Iterable[Path]) -> LabelsByPath:
    labels_by_path = {path: parse_path_labels(path) for path in paths}
    for path, labels in labels_by_path.items():
        labels.update(session=labels.get("ses", UNNAMED), atlas=parse_atlas_label(path) or UNNAMED)
    return labels_by_path


def _explain_exclusions(
    candidates: LabelsByPath, selected: LabelsByPath, subject_by_path: Mapping[Path, str], setting: str
) -> dict[str, str]:
    subjects = {subject_by_path[path] for path in candidates} - {subject_by_path[path] for path in selected}
    return dict.fromkeys(subjects, f"no scan file matches {setting}")


def _parse_output_labels(path: Path) -> dict[str, str]:
    """Return the BIDS entities, pipeline and layout (series or matrices) of an XCP-D or C-PAC file; else empty."""
    name = sidecars.HASH.sub("", path.name)
    kind = next((kind for suffix, kind in OUTPUT_SUFFIXES.items() if name.endswith(suffix)), None)
    legacy_match = None if kind else OLD_XCPD.search(name)
    if legacy_match and (legacy_match["matrices"] or path.parent.name == "func"):
        kind = "xcpd", "matrices" if legacy_match["matrices"] else "series"
    labels = parse_bids_entities(path.name)
    if not (kind and name.startswith("sub-") and "sub" in labels and (atlas := parse_atlas_label(path))):
        return {}
    return labels | {"pipeline": kind[0], "layout": kind[1], "atlas": atlas, "session": labels.get("ses", UNNAMED)}


def _count_labels(candidates: LabelsByPath, key: str) -> Counter[str]:
    return Counter(labels.get(key, UNNAMED) for labels in candidates.values())


def _list_labels(candidates: LabelsByPath, key: str) -> Sequence[str]:
    return sorted(_count_labels(candidates, key), key=get_natural_key)


def _check_single_values(root: str, candidates: LabelsByPath, keys: Sequence[str]) -> None:
    ambiguous_keys = [key for key in keys if len(set(map(str.casefold, _list_labels(candidates, key)))) > 1]
    if not ambiguous_keys:
        return
    choices = "; ".join(f"data.{key} to one of {', '.join(_list_labels(candidates, key))}" for key in ambiguous_keys)
    counts = "; ".join(format_counts(key, _count_labels(candidates, key)) for key in ambiguous_keys)
    message = f"{root} holds several kinds of output: {counts}. Set {choices}."
    if {"pipeline", "atlas"}.isdisjoint(ambiguous_keys):
        message += f" If the files may be pooled, set 'data.ignore_entities=[{','.join(ambiguous_keys)}]'."
    raise InputError(message)


def _check_single_scan_type(subjects: Iterable[LabelsByPath]) -> None:
    """Raise InputError if one subject's file names differ outside their BIDS entities, as in the suffix."""
    for subject_files in subjects:
        session_paths = {path for path, labels in subject_files.items() if labels["session"] != UNNAMED}
        # A file without a session is ignored if the other file names have no words besides their labels.
        uses_sessions = session_paths and not any(parse_scan_type(path.stem) for path in session_paths)
        paths = sorted(session_paths if uses_sessions else subject_files)
        first, *others = {tuple(parse_scan_type(path.stem)): path for path in paths}.values()
        if others:
            raise InputError(
                f"{first} and {others[0]} belong to one subject, but are named as different kinds of scan. Restrict "
                "data.files to one kind."
            )


def _check_session_order(root: str, candidates: LabelsByPath, subjects: Iterable[LabelsByPath]) -> None:
    """Raise InputError unless each subject's session labels differ only by a number, so that they can be ordered."""
    for subject_files in subjects:
        sessions = set(_list_labels(subject_files, "session")) - {UNNAMED}
        if len({re.sub(r"\d+", "0", label.casefold()) for label in sessions}) > 1:
            raise InputError(
                f"The order of the sessions in {root} cannot be inferred from their names. Set data.session to one of "
                f"{', '.join(_list_labels(candidates, 'session'))}, or data.combine_sessions=true."
            )


def _filter_by_label(root: str, candidates: LabelsByPath, key: str, value: str) -> LabelsByPath:
    available = _list_labels(candidates, key)
    matching_labels = {label for label in available if normalise_id(label) == normalise_id(value)}
    if key == "acq":
        matching_labels |= {label for label in available if _is_variant(label, value)}
    if not matching_labels:
        raise InputError(f"No scan file in {root} has data.{key}={value}. Choose from: {', '.join(available)}.")
    return {path: labels for path, labels in candidates.items() if labels.get(key, UNNAMED) in matching_labels}
