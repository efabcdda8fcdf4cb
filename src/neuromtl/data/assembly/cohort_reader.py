"""The general cohort reader, which joins a table's rows (``Participants``) with files (``ScanFile``) by ID."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

from neuromtl.data.assembly.connectomes import MEASURES, ExpectedRegions, contribute_connectomes, read_connectomes
from neuromtl.data.assembly.filtering import drop_empty_tasks, drop_rare_tasks
from neuromtl.data.assembly.scan_series import defer_series
from neuromtl.data.cache import Arrays, CacheKey, load_or_compute
from neuromtl.data.checks.duplicates import find_duplicates, mark_duplicates
from neuromtl.data.checks.quality import Quality
from neuromtl.data.cohort import NO_FILE, NO_ROW, NO_TARGET, SCANS, USED, Cohort, Input
from neuromtl.data.discovery.derivatives import ScanSelection
from neuromtl.data.participants.records import Participants
from neuromtl.data.participants.tables import normalise_id
from neuromtl.data.readers.formats import Format
from neuromtl.data.readers.scan_sources import ScanFile, ScanSource
from neuromtl.data.regions.atlas import Regions
from neuromtl.data.views.connectivity import count_dead_regions
from neuromtl.errors import InputError

#: The prefix of the views' keys in the cache.
VIEW_PREFIX = "view_"


def list_files(directory: Path, pattern: str) -> list[Path]:
    """Return the sorted matches of ``pattern``, with dangling links but without the hidden files that macOS adds."""
    return sorted((path for path in directory.glob(pattern) if not path.name.startswith(".")), key=str)


def read_cohort(
    name: str,
    quality: Quality,
    participants: Participants,
    outputs: ScanSelection,
    create_regions: Callable[[tuple[str, ...]], Regions],
    cache_dir: Path | None,
    expected: ExpectedRegions | None = None,
) -> Cohort:
    """Return the cohort of subjects with a table row, a usable scan and (unless predicting) a target, in row order.

    ``create_regions`` receives the scans' region labels. ``expected`` holds the labels if an atlas file defines them.
    Subjects that fail ``quality`` are excluded. Raise InputError if no subject remains.
    """
    participants = participants.exclude_subjects(outputs.exclusion_reasons)
    inclusion_table, sessions = join_files(name, participants, outputs.files)

    subjects = create_subjects(name, participants.ids).assign(**participants.metadata)
    inclusion_table["cohort"] = subjects["cohort"].reindex(inclusion_table.index, fill_value=name)
    inclusion_table.insert(2, "site", subjects["site"].reindex(inclusion_table.index, fill_value=""))
    subjects = subjects.iloc[np.flatnonzero(inclusion_table["used"])]
    identities = subjects["cohort"].tolist(), subjects.get("person", subjects["subject"]).tolist()
    sources = [[file.source for file in runs] for runs in sessions]
    cache_key = (
        None if cache_dir is None else _create_cache_key(sessions, outputs.file_format, expected, cache_dir, identities)
    )
    arrays, cache_notes = _load_connectome_arrays(sources, outputs.file_format, expected, cache_key, identities)
    measured = pd.DataFrame(arrays["measures"], subjects.index, MEASURES)
    subjects = subjects.assign(
        # Motion from the files takes precedence: it belongs to the runs that were read, and the table's may not.
        motion=measured["motion"].fillna(subjects["motion"]),
        minutes=measured["minutes"].fillna(measured["volumes"] * (quality.repetition_time or np.nan) / 60),
        volumes=measured["volumes"],
        dead_regions=arrays["dead"],
    )
    for column in ("volumes", "dead_regions"):
        inclusion_table[column] = subjects[column].astype("Int64")
    for column in ("motion", "minutes"):
        if subjects[column].notna().any():
            inclusion_table[column] = subjects[column]

    reasons = np.where(arrays["faults"] != "", arrays["faults"], quality.get_exclusion_reasons(subjects))
    keep_mask = reasons == ""
    inclusion_table.loc[subjects.index[~keep_mask], "used"] = False
    inclusion_table.loc[subjects.index[~keep_mask], "reason"] = reasons[~keep_mask]
    _require_subjects(participants, inclusion_table)
    subjects = subjects[keep_mask]
    views = {name.removeprefix(VIEW_PREFIX): view for name, view in arrays.items() if name.startswith(VIEW_PREFIX)}
    labels = tuple(arrays["labels"].tolist())
    regions = create_regions(labels)
    aligned = expected or ExpectedRegions(labels, "the cohort", is_strict=False)
    series = defer_series(sources, outputs.file_format, aligned, arrays["measures"], views, cache_key)
    scans = Input(arrays["edges"], regions, bool(arrays["weights"]), views, cache_dir, series=series)
    notes = [*create_summary_notes(name, inclusion_table, subjects), *outputs.notes, *participants.notes]
    notes += arrays["notes"].tolist()
    if len(dropped := arrays["dropped"]):
        notes.append(f"{len(dropped):,} runs were left out beside others that were used, such as {dropped[0]}")
    cohort = create_cohort(participants, subjects, scans if keep_mask.all() else scans.take(keep_mask), inclusion_table)
    cohort = mark_duplicates(cohort.add_notes(*notes, *cache_notes), _filter_pairs(arrays["pairs"], keep_mask))
    if participants.predicting:
        return cohort
    # A value of ``split_by`` that occurs only in rows without scans yields an empty task.
    return drop_empty_tasks(drop_rare_tasks(cohort, participants.optional_tasks))


def create_cohort(
    participants: Participants, subjects: pd.DataFrame, values: Input, inclusion_table: pd.DataFrame
) -> Cohort:
    """Return the cohort of ``subjects``, whose index holds their row indices in ``participants``."""
    rows = subjects.index.to_numpy()
    eligible = participants.stack_eligible_masks()
    return Cohort(
        subjects=subjects.reset_index(drop=True),
        columns=participants.table.frame.iloc[rows].reset_index(drop=True),
        inputs={SCANS: values},
        tasks=tuple(participants.targets),
        targets=participants.stack_targets()[rows],
        eligible=None if eligible is None else eligible[rows],
        inclusion_table=inclusion_table,
        metadata_columns=dict(participants.columns),
    )


def create_subjects(name: str, ids: Sequence[str]) -> pd.DataFrame:
    """Return a default ``Cohort.subjects`` for ``ids``: site ``name``, a group for each ID, and NaN covariates."""
    missing = dict.fromkeys(("age", "sex", "motion", "minutes"), np.nan)
    return pd.DataFrame({"subject": ids, "cohort": name, "site": name, "group": ids, **missing})


def create_inclusion_table(subjects: pd.DataFrame) -> pd.DataFrame:
    """Return a table of subject, cohort, site, ``used`` and ``reason`` that marks all ``subjects`` as used."""
    return subjects[["subject", "cohort", "site"]].assign(used=True, reason=USED)


def _filter_pairs(pairs: np.ndarray, keep_mask: np.ndarray) -> np.ndarray:
    """Return the ``find_duplicates`` ``pairs`` whose two subjects are in ``keep_mask``, reindexed to those kept."""
    rows = pairs[:, :2].astype(int)
    return np.column_stack([keep_mask.cumsum()[rows] - 1, pairs[:, 2]])[keep_mask[rows].all(axis=1)]


def _create_cache_key(
    sessions: Sequence[Sequence[ScanFile]],
    file_format: Format,
    expected: ExpectedRegions | None,
    cache_dir: Path,
    identities: tuple[list[str], list[str]],
) -> CacheKey:
    names = [[file.source.name for file in runs] for runs in sessions]
    files = [path for runs in sessions for file in runs for path in (file.path, *file.sidecars)]
    return CacheKey(cache_dir, repr((file_format, expected and expected.labels, identities, names)), files)


def _load_connectome_arrays(
    sources: Sequence[Sequence[ScanSource]],
    file_format: Format,
    expected: ExpectedRegions | None,
    cache_key: CacheKey | None,
    identities: tuple[list[str], list[str]],
) -> tuple[Arrays, tuple[str, ...]]:
    """Return the connectome arrays by name, and cache notes. ``identities`` is each subject's cohort and person."""
    cache_dir = None if cache_key is None else cache_key.directory

    def compute_arrays() -> Arrays:
        result = read_connectomes(sources, file_format, expected, cache_key)
        fields = ("edges", "measures", "labels", "weights", "dropped", "notes")
        return {
            **{name: np.asarray(getattr(result, name)) for name in fields},
            **{f"{VIEW_PREFIX}{name}": view for name, view in result.views.items()},
            "faults": np.asarray(result.errors),
            "dead": count_dead_regions(result.edges),
            "pairs": find_duplicates(
                result.edges, "logarithm" if result.weights else "partial", *identities, cache_dir
            ),
        }

    if cache_key is None:
        return compute_arrays(), ()
    contribute = partial(contribute_connectomes, sources, file_format, expected, cache_key)
    return load_or_compute(cache_key.directory, cache_key.name, cache_key.files, compute_arrays, contribute)


def _require_subjects(participants: Participants, inclusion_table: pd.DataFrame) -> None:
    if not inclusion_table["used"].any():
        raise InputError(
            f"No row of {participants.table.title} can be used ({_format_exclusions(inclusion_table)}). Check that "
            "the table belongs with the scans, and that its IDs are in their paths."
        )


def create_summary_notes(name: str, inclusion_table: pd.DataFrame, subjects: pd.DataFrame) -> tuple[str, ...]:
    """Return notes on the included and excluded subjects, unused files, scan lengths and dead regions."""
    exclusions = "" if inclusion_table["used"].all() else f"; left out: {_format_exclusions(inclusion_table)}"
    notes = [f"{name}: {len(subjects):,} subjects used{exclusions}."]
    if count := (inclusion_table["used"] & (inclusion_table.get("unused_files", "") != "")).sum():
        notes.append(f"{name}: {count:,} subjects have files that were not used, such as a later session's.")
    volumes = subjects["volumes"]
    dead = subjects["dead_regions"]
    if volumes.nunique() > 1:
        notes.append(f"{name}: scans have {volumes.min():.0f} to {volumes.max():.0f} volumes.")
    if dead.any():
        notes.append(
            f"{name}: {(dead > 0).sum():,} subjects have dead regions (up to {dead.max():.0f}), "
            "whose edges are missing values."
        )
    return tuple(notes)


def _format_exclusions(inclusion_table: pd.DataFrame) -> str:
    reasons = Counter(inclusion_table["reason"][~inclusion_table["used"]])
    return ", ".join(f"{count:,} {reason}" for reason, count in reasons.most_common())


def join_files(
    name: str, participants: Participants, files: Sequence[ScanFile]
) -> tuple[pd.DataFrame, list[list[ScanFile]]]:
    """Match ``files`` to rows by ID. Return a table of who is used or why not, and ``[used row][run]`` files.

    Only a row's first session is used. Raise InputError if no row is usable, or two files are the same run.
    """
    lacks_target = np.isnan(participants.stack_targets()).all(axis=1) & (not participants.predicting)
    by_subject = defaultdict(list)
    for file in files:
        by_subject[normalise_id(file.subject)].append(file)
    entries = []
    sessions = []
    for row, subject in enumerate(participants.ids):
        subject_files = by_subject.pop(normalise_id(subject), [])
        runs = _select_first_session(subject, subject_files)
        reason = NO_TARGET if lacks_target[row] else USED
        reason = participants.excluded.get(row) or (reason if runs else NO_FILE)
        if reason == USED:
            sessions.append(runs)
        else:
            runs = []
        unused_files = [file for file in subject_files if file not in runs]
        entries.append((subject, name, reason == USED, reason, _format_files(runs), _format_files(unused_files)))
    entries += [(unused[0].subject, name, False, NO_ROW, "", _format_files(unused)) for unused in by_subject.values()]
    inclusion_table = pd.DataFrame(entries, columns=["subject", "cohort", "used", "reason", "files", "unused_files"])
    _require_subjects(participants, inclusion_table)
    return inclusion_table, sessions


def _select_first_session(subject: str, files: Sequence[ScanFile]) -> list[ScanFile]:
    runs: dict[tuple[int, int], ScanFile] = {}
    for file in files:
        if not file.exclusion_reason and (other := runs.setdefault((file.session, file.run), file)) is not file:
            raise InputError(f"{other.source} and {file.source} are both the scan of subject {subject}. Remove one.")
    return [runs[key] for key in sorted(runs) if key[0] == min(runs)[0]]


def _format_files(files: Sequence[ScanFile]) -> str:
    return "; ".join(
        f"{file.source.name} ({file.exclusion_reason})" if file.exclusion_reason else file.source.name for file in files
    )
