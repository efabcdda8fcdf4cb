"""Parsing of the subject, session and run from the path of a scan."""

import os
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from functools import reduce
from itertools import permutations
from operator import and_
from pathlib import Path

from neuromtl.data.participants.tables import get_natural_key, normalise_id, normalise_text
from neuromtl.data.readers.scan_sources import FileSource, ScanFile
from neuromtl.errors import InputError

ENTITY = re.compile(r"(?:^|[_/])([a-z]+)-([^\W_]+(?:\+[^\W_]+)*)")
# The entities that distinguish the runs of one session. A file that concatenates the runs lacks them.
RUN_ENTITIES = ("dir", "run")
COUNTER = re.compile(r"(?<![a-z])(run|ses|session|visit|echo)[-_]?(\d+)", re.IGNORECASE)
# HCP's rfMRI_REST1_LR, rfMRI_REST3_7T_PA, REST2_RL and tfMRI_MOTOR_LR. REST1 and REST2 are different days.
HCP_RUN = re.compile(
    r"(?<![a-z])(?:[rt]fMRI_|(?=REST\d(?:_7T)?_(?:LR|RL|AP|PA)(?![a-z])))"
    r"(?:REST(?P<ses>\d)(?![a-z\d])|(?P<task>[a-z]+)(?=(?:_7T)?_(?:LR|RL|AP|PA)(?![a-z])))"
    r"(?:_7T)?(?:_(?P<dir>LR|RL|AP|PA)(?![a-z]))?",
    re.IGNORECASE,
)
CONCATENATED_REASON = "concatenates runs that are read one by one"
DIRECTIONS = ("ap", "pa", "lr", "rl")
# A number with at least this many digits does not occur in a file name by chance.
MIN_LONG_ID_LENGTH = 5
# If the first fraction of the files have one name pattern, a pattern rarer than the second is an outlier.
MIN_DOMINANT_FRACTION, MAX_OUTLIER_FRACTION = 0.8, 0.1


def parse_bids_entities(text: str) -> dict[str, str]:
    """Return ``{key: value}`` for the BIDS ``key-value`` pairs in a name or path. A repeated key has its last value."""
    return dict(ENTITY.findall(text))


def parse_path_labels(path: Path) -> dict[str, str]:
    """Return the BIDS entities of ``path`` by key, including those implied by ``visit2``, ``run_1`` or HCP's names."""
    tail = "/".join(path.parts[-2:])
    counters = {word.casefold(): number for word, number in COUNTER.findall(tail)}
    informal_labels = {"ses" if word in ("session", "visit") else word: number for word, number in counters.items()}
    hcp_labels: dict[str, str] = {}
    for match in HCP_RUN.finditer(tail):
        hcp_labels |= {key: label.upper() for key, label in match.groupdict().items() if label}
    return (hcp_labels and {"task": "REST"} | hcp_labels) | informal_labels | parse_bids_entities(path.as_posix())


def parse_atlas_label(path: Path) -> str | None:
    """Return the atlas- label of ``path``, or the seg- label that some XCP-D releases write instead."""
    labels = parse_bids_entities(path.as_posix())
    return labels.get("atlas", labels.get("seg"))


def match_subjects(paths: Sequence[Path], ids: Sequence[str]) -> list[str]:
    """Return for each path the normalised ID from ``ids`` in it, or else a display name. Raise InputError for several.

    ``sub-<ID>`` takes precedence. Otherwise an ID may be any substring, except a run or session number and text common
    to all paths, such as the 200 of ``cc200``. A file named unlike nearly all the others matches no subject.
    """
    normalised_ids = {normalise_id(subject) for subject in ids}
    root = os.path.commonpath([path.absolute().parent for path in paths])
    texts = [normalise_text(path.absolute().relative_to(root).with_suffix("").as_posix()) for path in paths]
    id_spans = [_locate_ids(text, normalised_ids) for text in texts]
    counts = [Counter(id_by_span.values()) for id_by_span in id_spans]
    common_counts = reduce(and_, counts) if len(paths) > 1 else Counter()
    subjects = []
    patterns = {}
    for index, (path, text, id_by_span, id_counts) in enumerate(zip(paths, texts, id_spans, counts, strict=True)):
        label = normalise_text(parse_bids_entities(unicodedata.normalize("NFC", path.as_posix())).get("sub", ""))
        if label:
            # An ID with punctuation extends beyond the label; any other number in the path is not the ID.
            spans = [span for span in id_by_span if _matches_sub_label(text, span, label)]
        else:
            spans = [span for span, subject in id_by_span.items() if id_counts[subject] > common_counts[subject]]
        # A directory name may hold only a part of the ID in the file name.
        nested = {inner for inner, outer in permutations(spans, 2) if outer[0] <= inner[0] and inner[1] <= outer[1]}
        spans = [span for span in spans if span not in nested]
        if label:
            spans = [span for span in spans if len(id_by_span[span]) == max(len(id_by_span[other]) for other in spans)]
        matched_ids = sorted({id_by_span[span] for span in spans})
        if len(matched_ids) > 1:
            raise InputError(
                f"The path {path} matches the IDs of several rows: {', '.join(matched_ids)}. Rename the files so "
                "that each has sub-<ID> in its file or directory name."
            )
        if matched_ids:
            subjects.append(matched_ids[0])
            patterns[index] = _get_name_pattern(text, max(spans), bool(label))
        else:
            subjects.append(f"sub-{label}" if label else text)
    for index, pattern in _find_pattern_outliers(patterns).items():
        subjects[index] = f"{paths[index].name} (named unlike {pattern})"
    return subjects


def _matches_sub_label(text: str, span: tuple[int, int], label: str) -> bool:
    return any(
        span[0] in (match.start(), match.start() + len("sub-")) and span[1] >= match.end()
        for match in re.finditer(f"sub-{re.escape(label)}", text)
    )


def _get_name_pattern(text: str, span: tuple[int, int], has_sub_label: bool) -> str:
    """Return a template such as ``<ID>_timeseries`` from the words around the ID at ``span`` of the path ``text``."""
    prefix = re.search(r"([^\W\d_]*)[-_ ]?$", text[: span[0]])
    is_short_number = not has_sub_label and text[slice(*span)].isdecimal() and span[1] - span[0] < MIN_LONG_ID_LENGTH
    suffix_words = parse_scan_type(text[span[1] :].rpartition("/")[2])
    return "_".join([f"{prefix[1] if prefix and is_short_number else ''}<ID>", *suffix_words])


def _find_pattern_outliers(patterns: Mapping[int, str]) -> dict[int, str]:
    """Return ``{file index: majority name template}`` for templates under 10% of ``patterns``, if one has 80%."""
    counts = Counter(patterns.values())
    dominant_pattern, dominant_count = counts.most_common(1)[0] if counts else ("", 0)
    if dominant_count < MIN_DOMINANT_FRACTION * len(patterns):
        return {}
    min_count = MAX_OUTLIER_FRACTION * len(patterns)
    return {index: dominant_pattern for index, pattern in patterns.items() if counts[pattern] < min_count}


def parse_scan_type(name: str) -> list[str]:
    """Return the words of a file ``name``, without its BIDS entities and its run and session labels."""
    words = re.findall(r"[^\W\d_]+", COUNTER.sub("_", ENTITY.sub("_", name.casefold())))
    return [word for word in words if word not in DIRECTIONS]


def create_scan_files(paths: Sequence[Path], subjects: Sequence[str]) -> list[ScanFile]:
    """Return a ScanFile per path, with session and run numbers; one that concatenates other runs is marked excluded."""
    path_entities = [parse_path_labels(path) for path in paths]
    sessions = _rank_labels([labels.get("ses", "") for labels in path_entities])
    runs = _rank_labels(["_".join(labels.get(key, "") for key in RUN_ENTITIES) for labels in path_entities])
    run_labels = [{(key, labels[key]) for key in RUN_ENTITIES if key in labels} for labels in path_entities]
    ids = list(map(normalise_id, subjects))
    ids_with_sessions = {key for key, labels in zip(ids, path_entities, strict=True) if "ses" in labels}
    runs_by_visit = defaultdict(list)
    for key, session, run in zip(ids, sessions, run_labels, strict=True):
        runs_by_visit[key, session].append(run)
    files = []
    for index, path in enumerate(paths):
        spans_runs = any(run_labels[index] < other for other in runs_by_visit[ids[index], sessions[index]])
        spans_sessions = "ses" not in path_entities[index] and ids[index] in ids_with_sessions
        exclusion_reason = CONCATENATED_REASON if spans_runs or spans_sessions else ""
        files.append(ScanFile(FileSource(path), subjects[index], sessions[index], runs[index], exclusion_reason))
    return files


def find_id_spans(text: str, subject: str) -> list[tuple[int, int]]:
    """Return ``(start, end)`` of each occurrence of the ID ``subject`` in case-folded ``text``."""
    return list(_locate_ids(text, {normalise_id(subject)}))


def _locate_ids(text: str, ids: set[str]) -> dict[tuple[int, int], str]:
    """Return ``{(start, end): ID}`` for the ``ids`` in ``text``. No match starts or ends inside a number or word."""
    # A counter is part of an ID only in a table of visits, whose IDs are like sub-01_ses-2.
    counters = [match.span() for match in COUNTER.finditer(text)]
    counters += [(match.start(), match.end("ses")) for match in HCP_RUN.finditer(text) if match["ses"]]
    tokens = list(re.finditer(r"\d+|[^\W\d_]+", text))
    spans = [(first.start(), last.end()) for index, first in enumerate(tokens) for last in tokens[index:]]
    spans = [
        (start, end)
        for start, end in spans
        if all(end <= left or start >= right or (start < left and end >= right) for left, right in counters)
    ]
    return {span: subject for span in spans if (subject := normalise_id(text[slice(*span)])) in ids}


def _rank_labels(labels: Sequence[str]) -> list[int]:
    rank = {label: number for number, label in enumerate(sorted(set(labels), key=get_natural_key), 1)}
    return [rank[label] for label in labels]
