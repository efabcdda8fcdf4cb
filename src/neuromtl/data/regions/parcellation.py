"""The voxels of each region of an atlas."""

import zlib
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

OUTSIDE = -1
_LABEL_DTYPE = "<i4"


@dataclass(frozen=True)
class Parcellation:
    """A compressed label image. Field names are stored keys of a saved model.

    Attributes:
        packed: the compressed bytes of the image.
        affine: ``[4, 4]``, from voxels to millimetres.
        labels: ``[region]``, each region's value in the image.
    """

    packed: np.ndarray
    shape: tuple[int, ...]
    affine: np.ndarray
    labels: np.ndarray

    @classmethod
    def from_volume(cls, volume: np.ndarray, affine: np.ndarray) -> Self:
        """Create a parcellation with every non-zero label of ``volume``, in ascending order."""
        packed = np.frombuffer(zlib.compress(volume.astype(_LABEL_DTYPE).tobytes()), np.uint8)
        return cls(packed, volume.shape, np.array(affine, float), np.unique(volume[volume != 0]))

    @classmethod
    def restore(cls, state: dict[str, Any]) -> Self:
        return cls(**{**state, "shape": tuple(state["shape"])})

    def __len__(self) -> int:
        return len(self.labels)

    def take(self, order: np.ndarray) -> Self:
        return replace(self, labels=self.labels[order])

    def compute_centres(self) -> np.ndarray:
        """Return the ``[region, 3]`` centres of mass, in millimetres."""
        voxels, regions = self._get_voxels()
        sums = np.stack([np.bincount(regions, axis, len(self)) for axis in voxels.T], 1)
        # One at a time: a larger product rounds differently, and a run's digest holds these numbers.
        return np.concatenate(
            [_apply_affine(centre[None], self.affine) for centre in sums / np.bincount(regions)[:, None]]
        )

    def sample_points(self, max_count: int) -> tuple[np.ndarray, np.ndarray]:
        """Return ``[point, 3]`` millimetres of up to ``max_count`` voxels of each region, and their region indices."""
        voxels, regions = self._get_voxels()
        # A regular stride could alias with the grid. The stream of RandomState is the same in every NumPy version.
        order = np.random.RandomState(0).permutation(len(voxels))
        order = order[np.argsort(regions[order], kind="stable")]
        ranks = np.arange(len(order)) - np.searchsorted(regions[order], regions[order])
        selected = order[ranks < max_count]
        return _apply_affine(voxels[selected], self.affine), regions[selected]

    def count_overlaps(self, other: Self) -> np.ndarray:
        """Return ``[region, region of other]``: the number of voxels of the finer grid that lie in both."""
        if abs(np.linalg.det(self.affine)) > abs(np.linalg.det(other.affine)):
            return other.count_overlaps(self).T
        voxels, regions = self._get_voxels()
        nearest = np.floor(_apply_affine(voxels, np.linalg.solve(other.affine, self.affine)) + 0.5).astype(int)
        inside_mask = ((nearest >= 0) & (nearest < other.shape)).all(1)
        other_regions = other._decode_volume()[tuple(nearest[inside_mask].T)]
        pairs = (regions[inside_mask] * len(other) + other_regions)[other_regions != OUTSIDE]
        return np.bincount(pairs, minlength=len(self) * len(other)).reshape(len(self), len(other))

    def find_nearest_regions(self, points: np.ndarray, max_distance: float) -> np.ndarray:
        """Return the nearest region's index for ``[point, 3]`` mm ``points``; ``OUTSIDE`` beyond ``max_distance``."""
        from scipy.spatial import KDTree

        voxels, regions = self._get_voxels()
        half_diagonal = np.linalg.norm(self.affine[:3, :3]) / 2
        tree = KDTree(_apply_affine(voxels, self.affine))
        return np.append(regions, OUTSIDE)[tree.query(points, distance_upper_bound=max_distance + half_diagonal)[1]]

    def _decode_volume(self) -> np.ndarray:
        image = np.frombuffer(zlib.decompress(self.packed.tobytes()), _LABEL_DTYPE).reshape(self.shape)
        order = self.labels.argsort()
        indices = order[np.searchsorted(self.labels[order], image).clip(max=len(self) - 1)]
        return np.where(self.labels[indices] == image, indices, OUTSIDE)

    def _get_voxels(self) -> tuple[np.ndarray, np.ndarray]:
        volume = self._decode_volume()
        return np.argwhere(volume != OUTSIDE), volume[volume != OUTSIDE]


def _apply_affine(points: np.ndarray, affine: np.ndarray) -> np.ndarray:
    return points @ affine[:3, :3].T + affine[:3, 3]
