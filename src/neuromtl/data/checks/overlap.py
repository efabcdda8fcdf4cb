"""Detection of subjects who overlap with a model's training set: by scan, by person or by family."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from neuromtl.data.checks import fingerprints, tabular
from neuromtl.data.checks.fingerprints import (
    Candidates,
    Fingerprints,
    compute_profiles,
    confirm_id_matches,
    search_cohort,
)
from neuromtl.data.cohort import Basis, Cohort
from neuromtl.data.participants.tables import normalise_id
from neuromtl.fits import State
from neuromtl.hashing import compute_integer_digest


@dataclass(frozen=True)
class TrainingScans:
    """The data that identifies a training cohort's people: about 8 kB a subject. Field names are stored keys.

    Attributes:
        cohorts: ``[subject]`` index of the source cohort.
        background: each scan's correlation with unrelated scans. With None, only near copies are detected.
        ids, groups: hashes of each subject's ID without its visit, and of its declared group; 0 if missing.
        units: for tabular features, the ``[2, feature]`` mean and inverse SD.
        copies: for too few tabular features to fingerprint, each row's hash; 0 if it could repeat by chance.
    """

    fingerprints: Fingerprints
    basis: Basis
    cohorts: Tensor
    background: Tensor | None
    ids: Tensor
    groups: Tensor
    units: Tensor | None = None
    copies: Tensor | None = None

    @classmethod
    def from_cohort(cls, cohort: Cohort) -> Self:
        edges = cohort.edges
        basis = cohort.primary_input.basis
        scaling = copies = background = None
        cohort_indices = pd.factorize(cohort.subjects["cohort"])[0]
        if cohort.regions is None:
            if edges.shape[1] < tabular.MIN_FINGERPRINT_FEATURES:
                copies = torch.from_numpy(tabular.hash_distinctive_rows(edges))
            scaling = tabular.compute_scaling(edges)
            sketched = Fingerprints.from_profiles(compute_profiles(tabular.standardise_features(edges, scaling), basis))
        else:
            sketched, _, candidates = search_cohort(edges, basis, cohort_indices, cohort.primary_input.cache)
            background = candidates.compute_background()
        if basis == "partial":
            sketched = replace(sketched, sketches=sketched.sketches.half())
        ids, groups = (_hash_ids(cohort, name) for name in ("person", "family"))
        return cls(sketched, basis, torch.from_numpy(cohort_indices), background, ids, groups, scaling, copies)

    def find_overlap(self, edges: np.ndarray, cohort: Cohort) -> np.ndarray:
        """Return the mask of ``cohort``'s subjects who match a training subject by scan or by family ID.

        ``edges`` is their ``[subject, edge]`` data in the training regions.
        """
        values = edges if self.units is None else tabular.standardise_features(edges, self.units)
        profiles = compute_profiles(values, self.basis)
        reference = self.fingerprints
        query = Fingerprints.from_profiles(profiles, reference, reference.mean)
        overlap_mask = Candidates.search(query, reference).find_matches(None).any(1).numpy()
        if len(query) >= fingerprints.MIN_GROUP_SIZE:
            query = Fingerprints.from_profiles(profiles, reference).remove_common_components(
                pd.factorize(cohort.subjects["cohort"])[0]
            )
        reference = reference.remove_common_components(self.cohorts.numpy())
        overlap_mask |= Candidates.search(query, reference).find_matches(self.background).any(1).numpy()
        if self.copies is not None:
            overlap_mask = np.isin(tabular.hash_rows(edges), self.copies.numpy())

        groups = _hash_ids(cohort, "family").numpy()
        overlap_mask |= (groups != 0) & np.isin(groups, self.groups.numpy())
        rows = {digest: row for row, digest in enumerate(self.ids.tolist()) if digest}
        subjects, people = (_hash_ids(cohort, name).tolist() for name in ("subject", "person"))
        matches = [rows.get(subject, rows.get(person, -1)) for subject, person in zip(subjects, people, strict=True)]
        id_pairs = np.array([pair for pair in enumerate(matches) if pair[1] >= 0], int).reshape(-1, 2)
        overlap_mask[id_pairs[:, 0]] |= confirm_id_matches(query, reference, id_pairs)
        return overlap_mask

    def describe(self) -> State:
        return {**vars(self), "fingerprints": vars(self.fingerprints)}

    @classmethod
    def restore(cls, state: State) -> Self:
        return cls(**{**state, "fingerprints": Fingerprints(**state["fingerprints"])})


def _hash_ids(cohort: Cohort, column: str) -> Tensor:
    def hash_id(name: str) -> int:
        return compute_integer_digest(normalise_id(name).encode())

    return torch.tensor([hash_id(name) if name else 0 for name in cohort.get_metadata_text(column)])
