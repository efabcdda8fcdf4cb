"""Discovery of the scan files of one or several cohorts, each with its own format settings."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path

from neuromtl.data.discovery.derivatives import ScanSelection
from neuromtl.data.discovery.entity_labels import check_cohort_entities
from neuromtl.data.discovery.filenames import match_subjects, parse_atlas_label
from neuromtl.data.discovery.scan_keys import ScanKeys, ensure_tuple, find_matching_files
from neuromtl.data.discovery.scan_matching import References, match_file_column, match_sessions, suggest_file_column
from neuromtl.data.participants.records import Participants
from neuromtl.data.participants.table_keys import has_shared_ids
from neuromtl.data.participants.tables import normalise_id
from neuromtl.data.readers import arrays, conn
from neuromtl.data.readers.formats import PerCohortFormat
from neuromtl.data.readers.scan_sources import FileSource, ScanFile
from neuromtl.errors import InputError

# For each table, in row order, the subject name of each normalised ID (the spelling used for matching).
IdMaps = Sequence[Mapping[str, str]]


def find_scans(
    keys: Mapping[str, ScanKeys],
    cohort_by_subject: Mapping[str, str],
    id_maps: IdMaps,
    tables: Sequence[Path],
    participants: Participants,
    file_column: str | None = None,
) -> ScanSelection:
    """Return the scan files, matched to subjects, and their reader. Only included ``participants``' files are opened.

    ``keys`` has the file settings by cohort name, and ``id_maps`` maps each table's normalised IDs to subject names.
    ``tables`` are never read as scans. ``file_column``, if set, is the table column that names each subject's files.
    """
    included = participants.get_required_ids()
    first_keys = next(iter(keys.values()))
    patterns = ensure_tuple(first_keys.files)
    if len(patterns) != len(id_maps):
        merged_id_map = {key: subject for id_map in id_maps for key, subject in id_map.items()}
        id_sets = [{participants.references[name].subject_id for name in id_map.values()} for id_map in id_maps]
        if has_shared_ids(id_sets) or has_shared_ids(id_maps):
            raise InputError(
                "The tables of data.table share IDs, so data.files needs one pattern for each table, in order; got "
                f"{len(patterns)} for {len(id_maps)} tables. If they "
                f"hold different columns for the same subjects, set data.table={tables[0]} and "
                f"'data.join=[{','.join(map(str, tables[1:]))}]' instead."
            )
        id_maps = [merged_id_map] * len(patterns)
    ignored_paths = {path.absolute() for path in (*tables, first_keys.get_region_file()) if path}
    matches = [
        find_matching_files(pattern, ignored_paths - {Path(pattern).expanduser().absolute()}) for pattern in patterns
    ]
    if file_column:
        return _find_listed_scans(keys, cohort_by_subject, id_maps, matches, participants, file_column)
    # Each cohort has its own container file, or all share one.
    containers = [("", first_keys, list(chain(*matches)), id_maps[0])]
    if len(keys) == len(matches):
        containers = list(zip(keys, keys.values(), matches, id_maps, strict=True))
    edge_tables = {
        name: cohort_keys.select_edge_table(paths, ids, included) for name, cohort_keys, paths, ids in containers
    }
    if selections := {name: selection for name, selection in edge_tables.items() if selection}:
        if len(selections) < len(matches):
            raise InputError(f"data.files={list(patterns)} mixes tables of edges with other scan files. Use one type.")
        return _merge_selections(selections, [])
    pattern_keys = list(keys.values()) if len(keys) == len(matches) else [first_keys] * len(matches)
    conn_numbers = [conn.parse_subject_numbers(paths) for paths in matches]
    if any(cohort_keys.stack_ids for cohort_keys in keys.values()) and not any(conn_numbers):
        stacks = {name: cohort_keys.select_stack(paths, ids, included) for name, cohort_keys, paths, ids in containers}
        return _merge_selections(stacks, []) if len(keys) == len(matches) else stacks[""]
    for paths in matches:
        if len(paths) == 1:
            first_keys.reject_stack(paths[0])
    subject_by_path: dict[Path, str] = {}
    notes = []
    for cohort_keys, paths, numbers, subjects in zip(pattern_keys, matches, conn_numbers, id_maps, strict=True):
        if numbers:
            ids = arrays.read_ids(cohort_keys.stack_ids, list(subjects), {}) if cohort_keys.stack_ids else None
            names, note = conn.match_subject_ids(numbers, ids, list(subjects))
            notes.append(note)
            names = [subjects.get(normalise_id(name), name) for name in names]
        else:
            references = {name: participants.references[name] for name in subjects.values()}
            ids = _find_ids(paths, references, participants)
            use_sessions = not any(cohort_keys.session or cohort_keys.combine_sessions for cohort_keys in keys.values())
            names, session_notes = match_sessions(paths, ids, references, use_sessions)
            notes += session_notes
        _assign_paths(subject_by_path, dict(zip(paths, names, strict=True)), participants.references)
    selection = _select_files(keys, cohort_by_subject, subject_by_path, included)
    return replace(selection, notes=(*dict.fromkeys(notes), *selection.notes))


def _assign_paths(subject_by_path: dict[Path, str], matches: Mapping[Path, str], references: References) -> None:
    """Add ``matches`` (subject by path) to ``subject_by_path``. Raise InputError if a path then has two table rows."""
    for path, name in matches.items():
        previous_name = subject_by_path.get(path)
        if previous_name not in references:
            subject_by_path[path] = name
        elif name in references and name != previous_name:
            raise InputError(
                f"{path} matches both {previous_name} and {name}. Give each table a pattern in data.files that matches "
                "only its own files, or a session column."
            )


def _find_ids(paths: Sequence[Path], references: References, participants: Participants) -> list[str]:
    try:
        return match_subjects(paths, list({reference.subject_id: None for reference in references.values()}))
    except InputError as error:
        raise InputError(f"{error} {suggest_file_column(participants.table, paths)}") from None


def _find_listed_scans(
    keys: Mapping[str, ScanKeys],
    cohort_of: Mapping[str, str],
    id_maps: IdMaps,
    matches: Sequence[Sequence[Path]],
    participants: Participants,
    file_column: str,
) -> ScanSelection:
    """Return the files in ``matches`` (a list per glob), assigned to the subjects whose ``file_column`` names them."""
    if any(cohort_keys.stack_ids for cohort_keys in keys.values()):
        raise InputError("data.file_column and data.stack_ids both assign scans to rows of data.table. Remove one.")
    subject_by_path: dict[Path, str] = {}
    unmatched: dict[tuple[str, ...], set[str]] = {}
    # The patterns of one table are searched together, so that a name cannot match a file of each.
    paths_by_table: dict[tuple[str, ...], list[Path]] = defaultdict(list)
    for paths, subjects in zip(matches, id_maps, strict=True):
        paths_by_table[tuple(subjects.values())] += paths
    for names, paths in paths_by_table.items():
        references = {name: participants.references[name] for name in names}
        matched, unmatched[names] = match_file_column(list(dict.fromkeys(paths)), references)
        subject_by_path |= matched
    missing = sorted(set().union(*unmatched.values()))
    if not subject_by_path:
        example = f", such as {missing[0]!r}," if missing else ""
        raise InputError(
            f"No value of data.file_column={file_column}{example} names a file "
            f"that data.files matches, such as {matches[0][0]}. Expected a file's path or base name."
        )
    notes = [f"Each row takes the files that its column {file_column} names."]
    if missing:
        notes.append(f"{len(missing):,} values of {file_column} name no file of data.files, such as {missing[0]}.")
    selection = _select_files(keys, cohort_of, subject_by_path, participants.get_required_ids())
    # The files of one row are its runs, regardless of their names.
    ordered = sorted(selection.files, key=lambda file: (file.session, file.run, file.path))
    files = [replace(file, session=1, run=run) for run, file in enumerate(ordered, 1)]
    unmatched_paths = [path for path in dict.fromkeys(chain(*matches)) if path not in subject_by_path]
    files += [ScanFile(FileSource(path), str(path)) for path in unmatched_paths]
    return replace(selection, files=files, notes=(*notes, *selection.notes))


def _select_files(
    keys: Mapping[str, ScanKeys], cohort_of: Mapping[str, str], subject_by_path: Mapping[Path, str], included: set[str]
) -> ScanSelection:
    parts = {}
    for name, cohort_keys in keys.items():
        if files := {path: subject for path, subject in subject_by_path.items() if cohort_of.get(subject) == name}:
            parts[name] = cohort_keys.select_scans(files, included)
    if len(parts) > 1:
        # A label that the config selects per cohort is allowed to differ.
        declared_keys: list[str] = []
        for cohort_keys in keys.values():
            declared_keys += [*(cohort_keys.ignore_entities or ()), *(cohort_keys.entities or ())]
            declared_keys += cohort_keys.model_dump(exclude_none=True)
        files_by_cohort = {name: {file.path: file.subject for file in part.files} for name, part in parts.items()}
        check_cohort_entities(files_by_cohort, declared_keys)
    if not parts:
        return next(iter(keys.values())).select_scans(subject_by_path, included)
    unmatched = {path: subject for path, subject in subject_by_path.items() if subject not in cohort_of}
    return _merge_selections(parts, [ScanFile(FileSource(path), subject) for path, subject in unmatched.items()])


def _merge_selections(parts: Mapping[str, ScanSelection], unmatched_files: list[ScanFile]) -> ScanSelection:
    files = [file for part in parts.values() for file in part.files]
    atlases = sorted({parse_atlas_label(file.path) or "" for file in files} - {""})
    if len(atlases) > 1:
        raise InputError(f"The cohorts' files name different atlases. Set data.atlas to one of {', '.join(atlases)}.")
    first = next(iter(parts.values()))
    if len(parts) == 1:
        return replace(first, files=[*files, *unmatched_files])
    cohort_indices = {file.source: index for index, part in enumerate(parts.values()) for file in part.files}
    file_format = PerCohortFormat(tuple(part.file_format for part in parts.values()), cohort_indices)
    notes = tuple(f"{name}: {note}" for name, part in parts.items() for note in part.notes)
    reasons = {subject: reason for part in parts.values() for subject, reason in part.exclusion_reasons.items()}
    return ScanSelection([*files, *unmatched_files], file_format, first.atlas, notes, reasons)
