"""Inference of each region's hemisphere, lobe or structure, and network from its position in MNI space."""

from collections import Counter
from typing import NamedTuple

import numpy as np

from neuromtl.data.regions import reference_atlases
from neuromtl.data.regions.reference_atlases import CEREBELLUM, CORTEX, ReferencePoints

UNASSIGNED = "unassigned"
#: In millimetres, the maximum distance to a reference point whose label is used.
MAX_NETWORK_DISTANCE = 12.0
MAX_LOBE_DISTANCE = 20.0
MAX_SUBCORTEX_DISTANCE = 8.0
MAX_CEREBELLUM_DISTANCE = 15.0
#: In millimetres, how much farther the nearest reference point with another label must be.
NETWORK_MARGIN = 3.0
STRUCTURE_MARGIN = 4.0
LOBE_MARGIN = 6.0
#: In millimetres from the plane x = 0.
MIDLINE_DISTANCE = 3.0
MEDIAL_DISTANCE = 12.0
#: A region's label needs these fractions of its labelled points, and of all its points.
MIN_AGREEMENT = 2 / 3
MIN_COVERAGE = 1 / 4
#: A smaller network has at most one edge, and cannot be analysed alone.
MIN_NETWORK_SIZE = 3
#: The limits of ``is_mni_space``, relative to Seitzman's points: millimetres, and ratios of standard deviations.
MAX_MEAN_OFFSETS = (6.0, 10.0, 14.0)
MIN_STD_RATIOS = (0.85, 0.78, 0.7)
MAX_STD_RATIO = 1.25


class Anatomy(NamedTuple):
    """Each region's location, such as ``Left frontal``, and its network; None with fewer than two networks."""

    locations: tuple[str, ...]
    networks: tuple[str, ...] | None


def infer_anatomy(points: np.ndarray, region_indices: np.ndarray) -> Anatomy | None:
    """Return the anatomy of regions, or None if they are not in MNI space.

    Args:
        points: ``[point, 3]`` in millimetres: each region's centre, or a sample of its voxels.
        region_indices: ``[point]``, the region of each point. Every region has at least one.
    """
    if not is_mni_space(points):
        return None
    structures = _label_structures(points)
    networks = _label_points(points, reference_atlases.load_networks(), MAX_NETWORK_DISTANCE, NETWORK_MARGIN)
    masks = [region_indices == index for index in range(region_indices.max() + 1)]
    locations = tuple(_format_location(points[mask, 0], _select_label(structures[mask])) for mask in masks)
    region_networks = [_select_label(networks[mask]) for mask in masks]
    valid_networks = {name for name, size in Counter(region_networks).items() if size >= MIN_NETWORK_SIZE}
    if len(valid_networks - {UNASSIGNED}) < 2:
        return Anatomy(locations, None)
    return Anatomy(locations, tuple(name if name in valid_networks else UNASSIGNED for name in region_networks))


def is_mni_space(points: np.ndarray) -> bool:
    """Return whether ``[point, 3]`` ``points`` have the mean and the size of a whole brain in MNI millimetres.

    A left-right flip, or another adult human template such as Talairach's, cannot be detected.
    """
    reference = reference_atlases.load_networks().coordinates
    std_ratios = points.std(0) / reference.std(0)
    return bool(
        (np.abs(points.mean(0) - reference.mean(0)) <= MAX_MEAN_OFFSETS).all()
        and ((std_ratios >= MIN_STD_RATIOS) & (std_ratios <= MAX_STD_RATIO)).all()
    )


def _label_structures(points: np.ndarray) -> np.ndarray:
    """Return the ``[point]`` subcortical structures and, in the cortex, lobes."""
    reference = reference_atlases.load_structures()
    structures = _label_points(points, reference, np.inf, STRUCTURE_MARGIN)
    lobes = _label_points(points, reference_atlases.load_lobes(), MAX_LOBE_DISTANCE, LOBE_MARGIN)
    # The brainstem has no reference point, and must not get the name of a neighbour.
    max_distances = np.where(structures == CEREBELLUM, MAX_CEREBELLUM_DISTANCE, MAX_SUBCORTEX_DISTANCE)
    is_near = _compute_min_distances(points, reference.coordinates[reference.labels != CORTEX]) <= max_distances
    return np.where(structures == CORTEX, lobes, np.where(is_near, structures, UNASSIGNED))


def _label_points(points: np.ndarray, reference: ReferencePoints, max_distance: float, margin: float) -> np.ndarray:
    """Return each point's nearest label; ``UNASSIGNED`` beyond ``max_distance`` or with another within ``margin``."""
    labels = np.unique(reference.labels)
    distances = np.column_stack(
        [_compute_min_distances(points, reference.coordinates[reference.labels == label]) for label in labels]
    )
    nearest, second = np.sort(distances, axis=1)[:, :2].T
    is_certain = (nearest <= max_distance) & (second - nearest >= margin)
    return np.where(is_certain, labels[distances.argmin(1)], UNASSIGNED)


def _compute_min_distances(points: np.ndarray, reference: np.ndarray) -> np.ndarray:
    squares = ((reference**2).sum(1)[:, None] - 2 * reference @ points.T).min(0) + (points**2).sum(1)
    # Rounding makes the comparisons with the limits independent of the last bits of a coordinate.
    return np.sqrt(squares.clip(min=0)).round(4)


def _select_label(labels: np.ndarray) -> str:
    """Return the majority of one region's ``[point]`` ``labels``, or ``UNASSIGNED`` if it is too small."""
    counts = Counter(labels[labels != UNASSIGNED].tolist())
    label, count = max(counts.items(), key=lambda item: item[1], default=(UNASSIGNED, 0))
    return label if count >= max(MIN_AGREEMENT * counts.total(), MIN_COVERAGE * len(labels)) else UNASSIGNED


def _format_location(x: np.ndarray, structure: str) -> str:
    """Return the hemisphere and ``structure`` of a region whose points have the ``[point]`` coordinates ``x``."""
    distance = np.abs(x).mean()
    if abs(x.mean()) >= max(MIDLINE_DISTANCE, 0.8 * distance):
        hemisphere = "Left" if x.mean() < 0 else "Right"
    else:
        hemisphere = "Midline" if distance <= MEDIAL_DISTANCE else "Bilateral"
    if structure in ("frontal", "parietal", "occipital") and distance <= MEDIAL_DISTANCE and hemisphere != "Midline":
        structure = f"medial {structure}"
    return f"{hemisphere} {'region' if structure == UNASSIGNED else structure}"
