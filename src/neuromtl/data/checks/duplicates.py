"""Detection of duplicate people in a cohort, and grouping that keeps each person on one side of every split."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import torch

from neuromtl.data.checks.fingerprints import Candidates, confirm_id_matches, search_cohort
from neuromtl.data.checks.tabular import MIN_FINGERPRINT_FEATURES, compute_scaling, find_copies, standardise_features
from neuromtl.data.cohort import Basis, Cohort
from neuromtl.data.participants.person_ids import merge_groups

#: The maximum absolute difference between the edges of identical scans: float32 rounding, with a margin.
IDENTITY_TOLERANCE = 1e-5
MAX_REPORTED_PAIRS = 10


def find_duplicates(
    edges: np.ndarray,
    basis: Basis = "partial",
    cohorts: Sequence[str] | None = None,
    people: Sequence[str] | None = None,
    cache_dir: Path | None = None,
) -> np.ndarray:
    """Return ``[pair, 3]``: two ascending indices of scans of one person, and their fingerprints' correlation.

    ``edges`` is ``[scan, edge]`` correlations (``basis=partial``), weights (``logarithm``) or tabular data (``plain``).
    ``cohorts`` and ``people`` hold each scan's cohort and ID. Equal IDs in two cohorts lower the similarity threshold.
    """
    if basis == "plain":
        if edges.shape[1] < MIN_FINGERPRINT_FEATURES:
            return find_copies(edges)
        edges = standardise_features(edges, compute_scaling(edges))
    cohort_indices = np.zeros(len(edges), int) if cohorts is None else pd.factorize(np.asarray(cohorts))[0]
    uncentred, centred, candidates = search_cohort(edges, basis, cohort_indices, cache_dir)
    is_same_cohort = torch.from_numpy(cohort_indices[:, None] == cohort_indices[candidates.indices.numpy()])
    pairs = [candidates.get_pairs(candidates.find_matches(candidates.compute_background(), is_same_cohort))]
    if cohort_indices.any():
        # Copies in two cohorts differ after each cohort's mean is subtracted.
        copies = Candidates.search(uncentred, uncentred)
        pairs.append(copies.get_pairs(copies.find_matches(None)))
        id_pairs = _find_equal_ids(cohort_indices, () if people is None else people)
        pairs.append(id_pairs[confirm_id_matches(centred, centred, id_pairs)])
    rows = np.unique(np.sort(np.concatenate(pairs), axis=1), axis=0)
    first, second = (centred.normalise_sketches(torch.from_numpy(side)) for side in rows.T)
    return np.column_stack([rows, (first * second).sum(1).numpy()])


def _find_equal_ids(cohort_indices: np.ndarray, ids: Sequence[str]) -> np.ndarray:
    first_rows: dict[str, int] = {}
    pairs = np.array([(first_rows.setdefault(person, row), row) for row, person in enumerate(ids)], int).reshape(-1, 2)
    return pairs[cohort_indices[pairs[:, 0]] != cohort_indices[pairs[:, 1]]]


def mark_duplicates(cohort: Cohort, pairs: np.ndarray) -> Cohort:
    """Return ``cohort`` with each of ``pairs`` (``[pair, 3]``: two subject indices, correlation) in one group.

    The notes and the inclusion table name each pair, unless it already shared a group and its scans differ.
    """
    names = cohort.subjects["subject"].tolist()
    table = (
        cohort.inclusion_table
        if "duplicate_of" in cohort.inclusion_table
        else cohort.inclusion_table.assign(duplicate_of="")
    )
    used = table[table["used"]]
    duplicates = {name: set(text.split("; ")) - {""} for name, text in used[["subject", "duplicate_of"]].to_numpy()}
    groups = cohort.subjects["group"].tolist()
    notes = []
    for (first, second), correlation in zip(pairs[:, :2].astype(int), pairs[:, 2], strict=True):
        is_identical = np.allclose(cohort.edges[first], cohort.edges[second], 0, IDENTITY_TOLERANCE, equal_nan=True)
        # Visits and relatives are expected to be similar.
        if names[first] in duplicates[names[second]] or (groups[first] == groups[second] and not is_identical):
            continue
        duplicates[names[first]].add(names[second])
        duplicates[names[second]].add(names[first])
        finding = "have identical scans" if is_identical else f"look like one person (r = {correlation:.2f})"
        if is_identical and np.nansum(np.abs(cohort.targets[first] - cohort.targets[second])) > 0:
            finding += " but different targets"
        notes.append(f"Subjects {names[first]} and {names[second]} {finding}; they stay in one fold.")
    if len(notes) > MAX_REPORTED_PAIRS:
        notes[MAX_REPORTED_PAIRS:] = [
            f"{len(notes) - MAX_REPORTED_PAIRS:,} more pairs of scans look like one person, and stay in one fold each. "
            "subjects.tsv names them under duplicate_of."
        ]
    duplicate_of = pd.Series(["; ".join(sorted(ids)) for ids in duplicates.values()], used.index, dtype=str)
    subjects = cohort.subjects.assign(group=merge_groups(groups, pairs[:, :2].astype(int).tolist()))
    table = table.assign(duplicate_of=duplicate_of.reindex(table.index, fill_value=""))
    return replace(cohort, subjects=subjects, inclusion_table=table).add_notes(*notes)
