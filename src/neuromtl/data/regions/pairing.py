"""One-to-one pairing of regions. An ``order`` holds, for each ``target`` region, its index in ``source``."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from neuromtl.data.readers.blocks import create_numeric_labels, is_nearly_complete_subset
from neuromtl.data.regions.atlas import Regions
from neuromtl.errors import InputError

#: In an order, marks a region that ``source`` lacks.
ABSENT = -1
#: In millimetres: how far resampling an atlas may move its centres.
CENTRE_TOLERANCE = 4.0
OTHER_ATLAS_WARNING = "The model was trained in another atlas, so its predictions may all be too high or too low."


class AlignmentPlan(NamedTuple):
    """Region indices to select (``order``; -1 if absent), notes, and the atlas to resample from afterwards, if any."""

    order: np.ndarray
    notes: tuple[str, ...] = ()
    source: Regions | None = None


def plan_alignment(source: Regions, target: Regions, by_position: bool, one_to_one: bool) -> AlignmentPlan:
    """Return the region indices to select from atlas ``source``, and any resampling, to obtain a model's ``target``.

    Regions are matched by name. Another atlas raises InputError unless ``by_position``, which resamples by weighted
    means or, if ``one_to_one`` or the centres coincide, pairs the nearest centres.
    """
    if training_atlas := target.mapped.get(source.atlas):
        # The mapping must be the one from training, whichever of the atlas's files are available.
        return plan_alignment(source, training_atlas, by_position, one_to_one=True)._replace(source=training_atlas)
    order = None
    if _can_be_same_atlas(source, target):
        order = _pair_by_name(source, target)
        if (order is None or ABSENT in order) and (numeric_order := _pair_by_number(source, target)) is not None:
            unnamed = "files do" if source.is_anonymous else "model does"
            note = f"The {unnamed} not name the {len(source)} regions, so both are taken to use the same atlas."
            return AlignmentPlan(numeric_order, (note,))
    if order is not None and ABSENT not in order and not _is_finer(source, target):
        extra_count = len(source) - len(target)
        note = f"{extra_count} regions that the model does not use were left out."
        return AlignmentPlan(order, (note,) if extra_count else ())
    if not by_position:
        problem = f"The cohort is in {source.title} and the model in {target.title}"
        if order is not None:
            example = target.names[order.argmin()]
            if is_nearly_complete_subset(source.names, target.names):
                return AlignmentPlan(order, (f"Regions that the scans lack, such as {example!r}, are dead.",))
            if ABSENT in order:
                problem = f"The cohort lacks {(order == ABSENT).sum()} of the model's regions, such as {example!r}"
        raise InputError(f"{problem}. Use the model's atlas, or set align=position to align by region coordinates.")
    warnings = () if have_same_centres(source, target) else (OTHER_ATLAS_WARNING,)
    # Cohorts that were joined by pairing contain some of the model's regions, which pairing recovers.
    if one_to_one or target.atlas in source.aliases or not warnings:
        order = pair_by_centres(source, target)
        return AlignmentPlan(order, (*warnings, describe_pairing(source, target, order, "position")))
    return AlignmentPlan(np.arange(len(source)), warnings, source=source)


def have_same_centres(source: Regions, target: Regions) -> bool:
    """Return whether the atlases' region centres coincide in the median. Raise InputError if one has no centres."""
    small, large = sorted(_get_centres(source, target), key=len)
    distances = np.linalg.norm(small[:, None] - large, axis=-1).min(axis=1)
    # A fine atlas has a centre near any point, so the tolerance shrinks with its spacing.
    spacing = np.partition(np.linalg.norm(large[:, None] - large, axis=-1), 1)[:, 1]
    return bool(np.median(distances) < min(CENTRE_TOLERANCE, np.median(spacing) / 4))


def pair_by_keys(source: Regions, target: Regions) -> np.ndarray:
    return _find_indices(source.keys, target.keys)


def _find_indices(source_keys: Sequence[str], target_keys: Sequence[str]) -> np.ndarray:
    indices = {key: index for index, key in enumerate(source_keys)}
    return np.array([indices.get(key, ABSENT) for key in target_keys])


def _pair_by_name(source: Regions, target: Regions) -> np.ndarray | None:
    """Return each ``target`` region's index in ``source`` (or ``ABSENT``) by name; None if the atlases differ."""
    if not source.atlas or not target.atlas:
        # Never by label: unrelated atlases use the same numbers.
        order = _find_indices(source.names, target.names)
        return order if (order != ABSENT).any() else None
    source_keys, target_keys = ({regions.atlas: regions.keys, **regions.aliases} for regions in (source, target))
    orders = [_find_indices(source_keys[atlas], target_keys[atlas]) for atlas in target_keys if atlas in source_keys]
    conflicting_atlases = source.mapped.keys() & target.aliases.keys() or source.aliases.keys() & target.mapped.keys()
    if conflicting_atlases or any(not np.array_equal(order, orders[0]) for order in orders):
        raise InputError(
            "The new cohorts' atlases were aligned with each other differently than in the model's training run. "
            "Set data.align to that run's value, or evaluate one cohort at a time."
        )
    return orders[0] if orders else None


def _is_finer(source: Regions, target: Regions) -> bool:
    """Return whether ``source`` continues the numbering of ``target`` (ROI_11 after ROI_10), as a finer atlas does."""
    if source.atlas and target.atlas:
        return False
    target_stems = {re.sub(r"\d+", "", name) for name in target.names}
    return any(re.sub(r"\d+", "", name) in target_stems for name in set(source.names) - set(target.names))


def _can_be_same_atlas(source: Regions, target: Regions) -> bool:
    """Return False if an atlas has only region numbers, and equally numbered regions have distant centres."""
    if not (source.is_anonymous or target.is_anonymous) or source.centres is None or target.centres is None:
        return True
    order = _pair_by_number(source, target)
    return order is None or np.median(np.linalg.norm(source.centres[order] - target.centres, axis=1)) < CENTRE_TOLERANCE


def _pair_by_number(source: Regions, target: Regions) -> np.ndarray | None:
    """Return each ``target`` region's index in ``source`` if one has only numbers and the sizes match; else None."""
    if len(source) != len(target) or not (source.is_anonymous or (target.is_anonymous and not source.atlas)):
        return None
    if set(source.keys) == set(target.keys):
        return pair_by_keys(source, target)
    is_unlabelled = any(
        side.is_anonymous and side.keys == create_numeric_labels(len(side)) for side in (source, target)
    )
    return np.arange(len(source)) if is_unlabelled else None


def pair_by_centres(source: Regions, target: Regions) -> np.ndarray:
    """Return each ``target`` region's index in ``source`` (or ``ABSENT``), one-to-one with minimal total distance."""
    from scipy.optimize import linear_sum_assignment

    source_centres, target_centres = _get_centres(source, target)
    rows, columns = linear_sum_assignment(np.linalg.norm(target_centres[:, None] - source_centres, axis=-1))
    order = np.full(len(target), ABSENT)
    order[rows] = columns
    return order


def describe_pairing(source: Regions, target: Regions, order: np.ndarray, align: str) -> str:
    paired = order != ABSENT
    note = f"Aligned by {align}: {paired.sum()} regions of {source.title} are paired with {target.title}"
    if source.centres is None or target.centres is None or not paired.any():
        return f"{note}."
    distances = np.linalg.norm(source.centres[order[paired]] - target.centres[paired], axis=1)
    return f"{note}, a median {np.median(distances):.1f} mm apart and at most {distances.max():.1f} mm."


def _get_centres(source: Regions, target: Regions) -> tuple[np.ndarray, np.ndarray]:
    if source.centres is None or target.centres is None:
        title = (source if source.centres is None else target).title
        raise InputError(
            f"Aligning by position needs the centres of the regions, which {title} lacks. Add its atlas file to the "
            "cohort's directory, or use an atlas that has centres."
        )
    return source.centres, target.centres
