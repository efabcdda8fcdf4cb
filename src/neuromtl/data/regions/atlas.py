"""The regions of an atlas."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from neuromtl.data.regions.anatomy import UNASSIGNED as UNASSIGNED
from neuromtl.data.regions.anatomy import Anatomy, infer_anatomy
from neuromtl.data.regions.parcellation import Parcellation

NUMBERED = "numbered"
#: The number of each region's voxels from which its anatomy is inferred.
MAX_SAMPLED_VOXELS = 50


@dataclass(frozen=True)
class Regions:
    """The regions of an atlas, in the order of the connectomes' rows, with unique ``names`` and optional ``networks``.

    Attributes:
        centres: ``[region, 3]`` in MNI millimetres, if available.
        atlas: the name of the parcellation; empty if the files do not specify it.
        aliases: after cohorts have been aligned, each atlas's ``keys`` for these regions.
        labels: the atlas's number for each region, if available.
        parcellation: each region's voxels, if an image was read.
        mapped: after cohorts have been joined by mapping, each atlas that was resampled to these regions.
        titles: unique display names from a label table. They are not used to match regions.
        notes: messages on how the region file was read, which ``RegionKeys`` moves to the cohort.
    """

    names: tuple[str, ...]
    centres: np.ndarray | None = None
    networks: tuple[str, ...] | None = None
    atlas: str = ""
    aliases: dict[str, tuple[str, ...]] = field(default_factory=dict)
    labels: tuple[str, ...] | None = None
    parcellation: Parcellation | None = None
    mapped: dict[str, "Regions"] = field(default_factory=dict)
    titles: tuple[str, ...] | None = None
    notes: tuple[str, ...] = field(default=(), compare=False)

    @classmethod
    def from_labels(
        cls, atlas: str, labels: Sequence[str], anatomy: Sequence[str] | None = None, centres: np.ndarray | None = None
    ) -> Self:
        """Create regions named ``<anatomy> <label>`` (``<atlas> <label>`` by default), as anatomical names repeat."""
        prefixes = anatomy or [""] * len(labels)
        names = tuple(f"{prefix or atlas} {label}" for prefix, label in zip(prefixes, labels, strict=True))
        return cls(names, centres, atlas=atlas, labels=tuple(labels))

    @property
    def keys(self) -> tuple[str, ...]:
        """Each region's identifier within its atlas: its number in the atlas if available, or else its name."""
        return self.labels or self.names

    @property
    def display_names(self) -> tuple[str, ...]:
        """The names in results. Unlike ``names``, they never identify a region."""
        return self.titles or self.inferred_names or self.names

    @property
    def display_networks(self) -> tuple[str, ...] | None:
        return self.networks or self.inferred_networks

    @property
    def inferred_names(self) -> tuple[str, ...] | None:
        """Names such as ``Left frontal 42``, if the regions are only numbered and are in MNI space."""
        pattern = rf"(?i)(?:region|roi|parcel|node|{re.escape(self.atlas)})[ _-]?\d+"
        if self.titles or not all(re.fullmatch(pattern, name) for name in self.names) or not self._anatomy:
            return None
        return tuple(f"{location} {key}" for location, key in zip(self._anatomy.locations, self.keys, strict=True))

    @property
    def inferred_networks(self) -> tuple[str, ...] | None:
        """Seitzman's networks, if the regions have no ``networks`` and are in MNI space."""
        return None if self.networks or not self._anatomy else self._anatomy.networks

    @cached_property
    def _anatomy(self) -> Anatomy | None:
        # Not a field, so that it affects no digest, saved model or comparison of atlases.
        if self.parcellation:
            return infer_anatomy(*self.parcellation.sample_points(MAX_SAMPLED_VOXELS))
        return None if self.centres is None else infer_anatomy(self.centres, np.arange(len(self)))

    @property
    def is_anonymous(self) -> bool:
        """Whether the files only number the regions, so that they could be any atlas of this size."""
        return self.atlas == f"{NUMBERED}{len(self)}"

    @property
    def title(self) -> str:
        return f"{self.atlas or 'an unnamed atlas'} ({len(self)} regions)"

    def __len__(self) -> int:
        return len(self.names)

    def get_edge_endpoints(self) -> tuple[np.ndarray, np.ndarray]:
        """Return two ``[edge]`` arrays: each edge's row and column index in the upper triangle, in row-major order."""
        first, second = np.triu_indices(len(self), 1)
        return first, second

    def take(self, order: np.ndarray) -> Self:
        return replace(
            self,
            names=tuple(self.names[index] for index in order),
            centres=None if self.centres is None else self.centres[order],
            networks=self.networks and tuple(self.networks[index] for index in order),
            labels=self.labels and tuple(self.labels[index] for index in order),
            aliases={atlas: tuple(names[index] for index in order) for atlas, names in self.aliases.items()},
            parcellation=self.parcellation and self.parcellation.take(order),
            titles=self.titles and tuple(self.titles[index] for index in order),
        )

    def describe(self) -> dict[str, Any]:
        """Return the fields that identify the regions, in JSON types."""
        return {
            "names": list(self.names),
            "centres": None if self.centres is None else self.centres.tolist(),
            "networks": None if self.networks is None else list(self.networks),
            "labels": None if self.labels is None else list(self.labels),
            "atlas": self.atlas,
            "aliases": {atlas: list(names) for atlas, names in self.aliases.items()},
            **({"titles": list(self.titles)} if self.titles else {}),
        }

    def get_state(self) -> dict[str, Any]:
        """Return the regions' names, centres, networks, voxels and atlases in a dict of JSON types and arrays."""
        return {
            **self.describe(),
            "parcellation": self.parcellation and vars(self.parcellation),
            "mapped": {atlas: regions.get_state() for atlas, regions in self.mapped.items()},
        }

    @classmethod
    def restore(cls, description: dict[str, Any]) -> Self:
        """Return the regions stored in ``description``, a ``get_state`` dictionary. Older models omit the voxels."""
        parcellation = description.get("parcellation")
        centres, networks, labels = (description[key] for key in ("centres", "networks", "labels"))
        return cls(
            names=tuple(description["names"]),
            centres=None if centres is None else np.array(centres, dtype=float),
            networks=None if networks is None else tuple(networks),
            labels=None if labels is None else tuple(labels),
            atlas=description["atlas"],
            aliases={atlas: tuple(names) for atlas, names in description["aliases"].items()},
            parcellation=parcellation and Parcellation.restore(parcellation),
            mapped={atlas: cls.restore(state) for atlas, state in description.get("mapped", {}).items()},
            titles=tuple(description.get("titles", ())) or None,
        )
