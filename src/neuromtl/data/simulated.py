"""A simulated study of two related disorders, with a known ground truth and no download."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import groupby
from typing import ClassVar

import numpy as np
import pandas as pd
import torch
from pydantic import Field

from neuromtl.configs import read_default
from neuromtl.data.assembly.cohort_reader import create_cohort, create_inclusion_table, create_summary_notes
from neuromtl.data.assembly.filtering import filter_cohort
from neuromtl.data.assembly.targets import TargetedSource
from neuromtl.data.checks.duplicates import find_duplicates, mark_duplicates
from neuromtl.data.checks.quality import Quality
from neuromtl.data.cohort import Cohort, Input, Locations
from neuromtl.data.lazy_series import LazySeries, SeriesReader
from neuromtl.data.participants.records import Participants
from neuromtl.data.participants.tables import Table
from neuromtl.data.regions.atlas import Regions
from neuromtl.data.series import standardise_run
from neuromtl.data.views.connectivity import compute_pearson_edges, count_dead_regions
from neuromtl.tasks import Task

DISORDERS = ("asd", "adhd")

# A point of each network in the right hemisphere, in MNI millimetres.
NETWORKS = {
    "Visual": (20, -82, 4),
    "Somatomotor": (38, -20, 50),
    "DorsalAttention": (28, -58, 48),
    "Salience": (42, 8, 4),
    "Limbic": (26, 8, -26),
    "Control": (38, 36, 24),
    "Default": (14, 50, 8),
}

# Subjects are drawn in blocks so that a large cohort's time series are never all in memory.
BLOCK_SIZE = 100


@dataclass(frozen=True)
class _Population:
    """What all subjects share. ``pairs`` holds the ``[pair, 2]`` regions of the edges that each disorder affects."""

    regions: Regions
    network_indices: np.ndarray
    pairs: dict[str, np.ndarray]
    unplanted_regions: np.ndarray


class Simulated(TargetedSource, Quality):
    """Two case-control studies, ``asd`` and ``adhd``, scanned at the same sites.

    A region's series is noise plus a network signal, a site signal and a global signal that grows with motion.
    Each disorder strengthens a few specific edges and a few common ones. A subject's planted edges increase with
    one liability, standard normal in controls and higher by ``effect`` in cases, so no model can exceed an
    AUROC of Phi(effect / sqrt(2)). Age, sex, site and motion are independent of the diagnosis.
    """

    name: ClassVar[str] = "simulated"
    reads_files: ClassVar[bool] = False

    subjects: int = Field(read_default("data/simulated", "subjects"), ge=4)
    regions: int = Field(read_default("data/simulated", "regions"), ge=8)
    volumes: int = Field(read_default("data/simulated", "volumes"), ge=10)
    sites: int = Field(read_default("data/simulated", "sites"), ge=1)
    effect: float = Field(read_default("data/simulated", "effect"), ge=0, allow_inf_nan=False)
    site_effect: float = Field(read_default("data/simulated", "site_effect"), ge=0, allow_inf_nan=False)
    dead_fraction: float = Field(read_default("data/simulated", "dead_fraction"), ge=0, le=1)
    seed: int = Field(read_default("data/simulated", "seed"), ge=0)
    query: str | None = None

    def load(self, locations: Locations | None = None, predicting: bool = False) -> Cohort:
        table = self.table()
        participants = self.create_tasks(self._create_participants(table), predicting)
        edges = np.empty((self.subjects, self.regions * (self.regions - 1) // 2), np.float32)
        for start in range(0, self.subjects, BLOCK_SIZE):
            edges[start : start + BLOCK_SIZE] = compute_pearson_edges(
                torch.from_numpy(self._simulate_series(table, start))
            ).numpy()
        subjects = table[["subject", "site", "age", "sex", "motion"]].assign(
            cohort=self.name,
            group=table["subject"],
            volumes=float(self.volumes),
            minutes=self.volumes * (self.repetition_time or np.nan) / 60,
            dead_regions=count_dead_regions(edges),
        )
        inclusion_table = create_inclusion_table(subjects).assign(dead_regions=subjects["dead_regions"].astype(int))
        reader = _SimulatedReader(np.full(self.subjects, self.volumes), self.regions, self.model_copy())
        scans = Input(edges, self.atlas(), series=LazySeries.from_reader(reader))
        cohort = create_cohort(participants, subjects, scans, inclusion_table)
        notes = (*create_summary_notes(self.name, inclusion_table, subjects), *participants.notes)
        cohort = replace(cohort, origin=self.describe(), notes=notes)
        cohort = filter_cohort(mark_duplicates(cohort, find_duplicates(edges)), self.query, self, predicting)
        return self.add_covariates(cohort, predicting)

    def atlas(self) -> Regions:
        return self._create_population().regions

    def planted_edges(self) -> dict[str, np.ndarray]:
        """Return, for each task, the indices of the edges that are stronger in cases, including those of both tasks."""
        population = self._create_population()
        edge_indices = np.zeros((self.regions, self.regions), int)
        edge_indices[population.regions.get_edge_endpoints()] = np.arange(self.regions * (self.regions - 1) // 2)
        pairs = {name: np.concatenate([population.pairs[name], population.pairs["shared"]]) for name in DISORDERS}
        return {name: np.sort(edge_indices[ends.min(1), ends.max(1)]) for name, ends in pairs.items()}

    def table(self) -> pd.DataFrame:
        """Return the participants table. Its column ``fold`` is a balanced five-fold split, for ``cv=column``."""
        random = self._create_generator(1)
        row = np.arange(self.subjects)
        return pd.DataFrame(
            {
                "subject": [f"sim{self.seed}-{number + 1:04d}" for number in row],
                "study": np.array(DISORDERS)[row % 2],
                "case": row // 2 % 2,
                "site": [f"site{number + 1}" for number in self._get_site_indices(row)],
                "age": random.uniform(7, 30, self.subjects).round(2),
                "sex": (random.random(self.subjects) < 0.7).astype(float),
                "motion": random.lognormal(np.log(0.1), 0.5, self.subjects).round(4),
                "fold": row // 4 % 5,
            }
        )

    def series(self) -> np.ndarray:
        """Return all time series, ``[subject, volume, region]``."""
        table = self.table()
        return np.concatenate([self._simulate_series(table, start) for start in range(0, self.subjects, BLOCK_SIZE)])

    def _create_participants(self, table: pd.DataFrame) -> Participants:
        ids = table["subject"].tolist()
        return Participants(
            Table(table.astype(str), tuple(f"Subject {subject}" for subject in ids), "The simulated table"),
            ids,
            {Task(name, "binary", name): np.where(table["study"] == name, table["case"], np.nan) for name in DISORDERS},
            {"sex": table["sex"].to_numpy()},
        )

    def _create_generator(self, *stream: int) -> np.random.Generator:
        return np.random.default_rng([self.seed, *stream])

    def _get_site_indices(self, rows: np.ndarray) -> np.ndarray:
        return rows * self.sites // self.subjects

    def _create_population(self) -> _Population:
        # Independent of ``seed``: another seed is a new sample of the same population, for external validation.
        random = np.random.default_rng(self.regions)
        indices = np.arange(self.regions)
        network_indices = indices // 2 % len(NETWORKS)
        networks = tuple(list(NETWORKS)[index] for index in network_indices)
        centres = np.array(list(NETWORKS.values()))[network_indices] + random.uniform(-12, 12, (self.regions, 3))
        centres[indices % 2 == 0, 0] *= -1
        names = tuple(f"{'LR'[i % 2]} {networks[i]} {i // (2 * len(NETWORKS)) + 1}" for i in indices)
        # No region is in two planted edges, so each edge can be set independently. Each edge joins two networks,
        # so it is weak in controls.
        unused = list(random.permutation(indices))

        def draw_pair() -> tuple[int, int]:
            first = unused.pop()
            return first, unused.pop(int(np.argmax(network_indices[unused] != network_indices[first])))

        pair_counts = {**dict.fromkeys(DISORDERS, max(1, self.regions // 13)), "shared": max(1, self.regions // 20)}
        pairs = {name: np.array([draw_pair() for _ in range(count)]) for name, count in pair_counts.items()}
        regions = Regions(names, centres.round(1), networks, atlas=f"simulated{self.regions}")
        return _Population(regions, network_indices, pairs, np.array(unused))

    def _simulate_series(self, table: pd.DataFrame, start: int) -> np.ndarray:
        population = self._create_population()
        random = self._create_generator(2, start)
        rows = table.iloc[start : start + BLOCK_SIZE]
        count = len(rows)
        age, motion = (rows[column].to_numpy(np.float32)[:, None, None] for column in ("age", "motion"))

        def draw_signals(channel_count: int) -> np.ndarray:
            return random.standard_normal((count, self.volumes, channel_count), np.float32)

        site_pattern = self._create_generator(3).standard_normal((self.sites, 1, self.regions), np.float32)
        series = draw_signals(self.regions)
        series += draw_signals(len(NETWORKS))[..., population.network_indices] * (0.35 + 0.008 * age)
        series += draw_signals(1) * self.site_effect * site_pattern[self._get_site_indices(rows.index.to_numpy())]
        series += draw_signals(1) * (0.15 + motion)
        series /= series.std(axis=1, keepdims=True)

        shift = self.effect * rows["case"].to_numpy()
        liability = {
            name: random.standard_normal(count) + shift * (rows["study"] == name).to_numpy() for name in DISORDERS
        }
        liability["shared"] = np.where(rows["study"] == DISORDERS[0], *liability.values())
        for name, pairs in population.pairs.items():
            coupling = np.tanh(0.15 + 0.35 * liability[name])[:, None, None]
            first, second = pairs.T
            series[..., second] = coupling * series[..., first] + np.sqrt(1 - coupling**2) * series[..., second]

        # Subjects with a dead region are evenly spaced, so their count is exact and independent of the block size.
        cumulative_counts = np.floor(np.arange(start, start + count + 1) * self.dead_fraction)
        for row in np.flatnonzero(np.diff(cumulative_counts)):
            series[row, :, random.choice(population.unplanted_regions)] = 0
        return series


@dataclass(frozen=True, eq=False, repr=False)
class _SimulatedReader(SeriesReader):
    source: Simulated

    def read_subjects(self, rows: np.ndarray) -> Iterator[np.ndarray]:
        table = self.source.table()
        for start, block_rows in groupby(rows.tolist(), key=lambda row: row - row % BLOCK_SIZE):
            block = self.source._simulate_series(table, start)
            yield from (standardise_run(block[row - start]) for row in block_rows)
