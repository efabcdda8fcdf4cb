"""BIDS-style ``key-value`` entities (labels) in scan paths. One that varies suggests different preprocessing."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from itertools import combinations
from pathlib import Path

from neuromtl.data.discovery.filenames import COUNTER, RUN_ENTITIES, find_id_spans, parse_path_labels
from neuromtl.data.participants.tables import get_natural_key, normalise_id, normalise_text
from neuromtl.errors import InputError

# The value that stands for an absent label, in messages and in config keys.
UNNAMED = "none"
SCAN_ENTITIES = ("sub", "ses", *RUN_ENTITIES)
# More permissive than BIDS, so that it also matches Strategy-36P-gsr and smoothing-0.5.
SEPARATOR = re.compile(r"[_/\s]|\.(?=[^\W\d])")
LABEL = re.compile(r"([^\W\d_][^\W_]*)-(.+)")
# A numbered label is an identifier, such as job-17, if it has at least this many values, and values per subject.
MIN_IDENTIFIER_COUNT, MIN_IDENTIFIER_FRACTION = 3, 0.8
LONG_NUMBER = re.compile(r"\d{4,}")
MAX_LISTED_VALUES = 8

#: For each key, its values in each path that has it.
EntityValues = dict[str, dict[Path, tuple[str, ...]]]


def parse_entities(subject_by_path: Mapping[Path, str]) -> EntityValues:
    """Return ``{key: {path: values}}`` for the BIDS-style entities that are not subject, session or run labels."""
    root_depth = len(Path(os.path.commonpath([path.absolute().parent for path in subject_by_path])).parts)
    segments: dict[str, list[tuple[Path, str]]] = defaultdict(list)
    for path in subject_by_path:
        text = "/".join((*path.absolute().parts[root_depth:-1], path.stem))
        text = COUNTER.sub(lambda match: f"_echo-{match[2]}_" if match[1].casefold() == "echo" else "_", text)
        for segment in SEPARATOR.split(text):
            if (match := LABEL.fullmatch(segment)) and match[1].casefold() not in SCAN_ENTITIES:
                segments[_normalise_key(match[1])].append((path, segment))
    entity_values: EntityValues = defaultdict(dict)
    for key, occurrences in segments.items():
        # Every occurrence must contain the ID: smoothing-6 is still a label in the file of subject 6.
        is_id_key = all(_remove_id(segment, subject_by_path[path]) != segment for path, segment in occurrences)
        for path, segment in occurrences:
            label = _remove_id(segment, subject_by_path[path]) if is_id_key else segment
            value = label.partition("-")[2].strip("-.")
            values = entity_values.get(key, {}).get(path, ())
            if value and value not in values:
                entity_values[key][path] = (*values, value)
    return dict(entity_values)


def select_by_entity(root: str, subject_by_path: Mapping[Path, str], key: str, value: str) -> set[Path]:
    """Return the paths with the BIDS entity ``key-value`` (without ``key`` for "none"). Raise InputError if none do."""
    parsed = parse_entities(subject_by_path).get(_normalise_key(key), {})
    values = {path: parsed.get(path) or (parse_path_labels(path).get(key, UNNAMED),) for path in subject_by_path}
    selected = {path for path in subject_by_path if normalise_id(value) in map(normalise_id, values[path])}
    if not selected:
        raise InputError(
            f"No file in {root} matches data.entities={{{key}:{value}}}. The labels are: "
            f"{format_counts(key, Counter('/'.join(labels) for labels in values.values()))}."
        )
    return selected


def check_entities(
    root: str, subject_by_path: Mapping[Path, str], ignored_keys: Collection[str], reported_keys: Collection[str] = ()
) -> list[str]:
    """Raise InputError if a BIDS entity, such as ``task-``, differs between files, unless it is a per-subject ID.

    ``ignored_keys`` and ``reported_keys`` may differ between runs. Return a note per differing ignored or ID entity.
    """
    notes = []
    conflicts = {}
    for key, values_by_path in sorted(parse_entities(subject_by_path).items()):
        values = {path: "/".join(values_by_path.get(path, [UNNAMED])) for path in subject_by_path}
        if len({value.casefold() for value in values.values()}) == 1:
            continue
        counts = Counter(values.values())
        if key in reported_keys:
            _check_distinct_runs(key, values, subject_by_path)
        elif key in map(_normalise_key, ignored_keys):
            _check_distinct_runs(key, values, subject_by_path)
            notes.append(f"data.ignore_entities pools files whose labels differ: {format_counts(key, counts)}.")
        elif _is_identifier({path: values[path] for path in values_by_path}, subject_by_path):
            notes.append(f"The label {key}- is read as an identifier, since its number differs by subject.")
        else:
            conflicts[key] = counts
    if conflicts:
        listing = "; ".join(format_counts(key, counts) for key, counts in conflicts.items())
        key, counts = next(iter(conflicts.items()))
        example = counts.most_common(1)[0][0].partition("/")[0]
        raise InputError(
            f"File names in {root} differ in BIDS entities, so processing may differ: {listing}. Select one value, "
            f"as in 'data.entities={{{key}:{example}}}', or set 'data.ignore_entities=[{','.join(conflicts)}]' if "
            "the files may be pooled."
        )
    return notes


def check_cohort_entities(files_by_cohort: Mapping[str, Mapping[Path, str]], ignored_keys: Collection[str]) -> None:
    """Raise InputError if a BIDS entity, except ``atlas`` and ``ignored_keys``, differs between cohorts' files."""
    cohorts_by_value: dict[str, dict[str, str]] = defaultdict(dict)
    for cohort, subject_by_path in files_by_cohort.items():
        names = {Path(path.name): subject for path, subject in subject_by_path.items()}
        for key, values_by_path in parse_entities(names).items():
            values = {"/".join(values).casefold() for values in values_by_path.values()}
            if len(values) == 1 and key not in map(_normalise_key, ignored_keys):
                cohorts_by_value[key][values.pop()] = cohort
    for key, cohorts in cohorts_by_value.items():
        if len(cohorts) > 1 and key != "atlas":
            listing = ", ".join(f"{key}-{value} in {cohort}" for value, cohort in cohorts.items())
            raise InputError(
                f"The cohorts' file names differ in a BIDS entity, so their processing may differ: {listing}. Set "
                f"'data.ignore_entities=[{key}]' if they may be pooled."
            )


def format_counts(key: str, file_counts: Mapping[str, int]) -> str:
    """Return text such as ``feature-Basic (30 files), no feature- (1 file)``."""
    items = [
        f"{f'no {key}-' if value == UNNAMED else f'{key}-{value}'} "
        f"({file_counts[value]:,} {'file' if file_counts[value] == 1 else 'files'})"
        for value in sorted(file_counts, key=get_natural_key)
    ]
    if len(items) > MAX_LISTED_VALUES:
        items[MAX_LISTED_VALUES:] = [f"and {len(items) - MAX_LISTED_VALUES:,} more"]
    return ", ".join(items)


def _normalise_key(key: str) -> str:
    key = key.casefold().removesuffix("-")
    return "atlas" if key == "seg" else key


def _remove_id(segment: str, subject: str) -> str:
    """Return the ``key-value`` text ``segment``, truncated at the word where ``subject``'s ID starts, if it occurs."""
    # Where several tables share IDs, the subject has its cohort's name as a prefix.
    subject = subject.rpartition(":")[2]
    # Where an ID has a row for each session, the subject has its session as a suffix.
    subject = subject.partition("_ses-")[0]
    if normalise_text(segment) in SEPARATOR.split(normalise_text(subject)):
        return ""
    spans = find_id_spans(normalise_text(segment), subject)
    return re.sub(r"[^-.]*$", "", segment[: min(spans)[0]]) if spans else segment


def _is_identifier(values: Mapping[Path, str], subject_by_path: Mapping[Path, str]) -> bool:
    """Return whether a BIDS entity's ``values`` are per-subject numbers, such as ``job-17``, rather than categories."""
    distinct_values = set(values.values())
    assignment_count = len({(subject_by_path[path], value) for path, value in values.items()})
    if len(distinct_values) < MIN_IDENTIFIER_FRACTION * assignment_count:
        return False
    if len({subject_by_path[path] for path in values}) < MIN_IDENTIFIER_COUNT:
        return all(map(LONG_NUMBER.fullmatch, distinct_values))
    return all(re.search(r"\d", value) for value in distinct_values)


def _check_distinct_runs(key: str, values: Mapping[Path, str], subject_by_path: Mapping[Path, str]) -> None:
    """Raise InputError if the BIDS entity ``key`` differs between two files of one subject, session and run."""
    sessions = defaultdict(list)
    for path, subject in subject_by_path.items():
        labels = parse_path_labels(path)
        run_labels = {(name, labels[name]) for name in RUN_ENTITIES if name in labels}
        sessions[normalise_id(subject), labels.get("ses")].append((path, run_labels))
    for files in sessions.values():
        for (path, run), (other_path, other_run) in combinations(files, 2):
            if values[path].casefold() != values[other_path].casefold() and (run <= other_run or other_run <= run):
                raise InputError(
                    f"{path} and {other_path} belong to one subject and differ in the label {key}-, but not in "
                    f"session or run. Select one value, as in 'data.entities={{{key}:{values[path]}}}'."
                )
