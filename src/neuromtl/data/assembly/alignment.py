"""Alignment of connectomes from different atlases to one set of regions."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

import numpy as np
import pandas as pd

from neuromtl.data.checks.duplicates import find_duplicates, mark_duplicates
from neuromtl.data.cohort import SCANS, Cohort, Input
from neuromtl.data.lazy_series import LazySeries, concatenate_series
from neuromtl.data.regions import pairing
from neuromtl.data.regions.atlas import Regions
from neuromtl.data.regions.mapping import compute_mapping_weights, map_connectomes
from neuromtl.data.regions.pairing import ABSENT, have_same_centres, plan_alignment
from neuromtl.data.series import Series
from neuromtl.data.views.connectivity import count_dead_regions, get_edge_indices
from neuromtl.data.views.series import SCALED_VOLUMES
from neuromtl.errors import InputError

Align = Literal["position", "label", "map"]
RESAMPLED_SERIES = (
    "its connectomes were resampled from another atlas, and time series are not. Use scans in the same atlas or, "
    "to join cohorts, data.align=position"
)


def match_regions(cohort: Cohort, regions: Regions, by_position: bool = False, one_to_one: bool = False) -> Cohort:
    """Return ``cohort`` with its connectomes converted to a saved model's ``regions``.

    Regions of the same atlas are matched by name, and extra ones are dropped. An atlas that was aligned in training
    is aligned in the same way. Unnamed regions are accepted if their count is the model's. Another atlas raises
    InputError unless ``by_position``, and is resampled by weighted means of regions, which discards views and series.
    With ``one_to_one``, connection weights or equal centres, nearest regions are paired, and unpaired ones are dead.
    """
    plan = plan_alignment(_get_regions(cohort), regions, by_position, one_to_one or cohort.weights)
    matched = _reorder_cohort(cohort, plan.order, plan.source or regions).add_notes(*plan.notes)
    if plan.source:
        matched = _map_cohort(matched, regions)
    if matched.edges is cohort.edges:
        return matched
    return replace(matched, subjects=cohort.subjects.assign(dead_regions=count_dead_regions(matched.edges)))


def is_mapped(cohort: Cohort, regions: Regions, by_position: bool, one_to_one: bool) -> bool:
    """Return whether conversion to a model's ``regions`` averages ``cohort``'s regions, instead of pairing them."""
    return plan_alignment(_get_regions(cohort), regions, by_position, one_to_one or cohort.weights).source is not None


def join_cohorts(cohorts: Sequence[Cohort], align: Align = "position") -> Cohort:
    """Return ``cohorts`` concatenated in the atlas with the fewest regions. Equal tasks are merged.

    ``align`` pairs regions by nearest centre (``position``) or atlas label (``label``), or resamples them (``map``).
    Only regions paired in every atlas are kept. Raise InputError if fewer than 3 remain or needed centres are missing.
    """
    cohorts = _make_ids_unique(cohorts)
    reference = min(map(_get_regions, cohorts), key=len)
    mapped = {}
    if align == "map":
        for atlas, cohort in zip(map(_get_regions, cohorts), cohorts, strict=True):
            if atlas is not reference and not cohort.weights and not have_same_centres(atlas, reference):
                mapped[atlas.atlas] = atlas
        cohorts = [_map_cohort(part, reference) if _get_regions(part).atlas in mapped else part for part in cohorts]
        align = "position"
    atlases = [_get_regions(cohort) for cohort in cohorts]
    pair_regions = pairing.pair_by_centres if align == "position" else pairing.pair_by_keys
    orders = [np.arange(len(atlas)) if atlas is reference else pair_regions(atlas, reference) for atlas in atlases]
    paired = [(atlas, order) for atlas, order in zip(atlases, orders, strict=True) if atlas is not reference]
    notes = [pairing.describe_pairing(atlas, reference, order, align) for atlas, order in paired]
    common = np.flatnonzero((np.stack(orders) != ABSENT).all(axis=0))
    if len(common) < 3:
        raise InputError(f"The atlases share only {len(common)} region labels; 3 are needed. Set data.align=position.")
    aliases = {atlas.atlas: atlas.take(order[common]).keys for atlas, order in zip(atlases, orders, strict=True)}
    regions = replace(reference.take(common), aliases=aliases, mapped=mapped)

    tasks = tuple(dict.fromkeys(task for cohort in cohorts for task in cohort.tasks))
    ends = np.cumsum([len(cohort) for cohort in cohorts])
    edges = np.empty((ends[-1], len(regions.get_edge_endpoints()[0])), np.float32)
    targets = np.full((ends[-1], len(tasks)), np.nan)
    eligible = np.zeros(targets.shape, bool)
    for cohort, atlas, order, end in zip(cohorts, atlases, orders, ends, strict=True):
        rows = slice(end - len(cohort), end)
        _reorder_edges(cohort.edges, len(atlas), order[common], edges[rows])
        columns = [tasks.index(task) for task in cohort.tasks]
        targets[rows, columns] = cohort.targets
        eligible[rows, columns] = True if cohort.eligible is None else cohort.eligible

    views = {}
    for name in cohorts[0].primary_input.views:
        if all(name in cohort.primary_input.views for cohort in cohorts):
            parts = zip(
                [cohort.primary_input.views[name] for cohort in cohorts], map(len, atlases), orders, strict=True
            )
            views[name] = np.concatenate([_reorder_view(name, view, n, order[common]) for view, n, order in parts])
    series_parts = [_reorder_series(cohort, order[common]) for cohort, order in zip(cohorts, orders, strict=True)]
    series = concatenate_series(series_parts, list(map(len, cohorts)))
    scans = Input(edges, regions, cohorts[0].weights, views, cohorts[0].primary_input.cache, series=series)
    if any(cohort.primary_input.no_series_reason == RESAMPLED_SERIES for cohort in cohorts):
        scans = replace(scans, series=None, no_series_reason=RESAMPLED_SERIES)
    subjects = pd.concat([cohort.subjects for cohort in cohorts], ignore_index=True)
    joined = Cohort(
        subjects=subjects.assign(dead_regions=count_dead_regions(edges)),
        columns=pd.concat([cohort.columns for cohort in cohorts], ignore_index=True).fillna(""),
        inputs={SCANS: scans},
        tasks=tasks,
        targets=targets,
        eligible=None if all(cohort.eligible is None for cohort in cohorts) else eligible,
        inclusion_table=pd.concat([cohort.inclusion_table for cohort in cohorts], ignore_index=True),
        notes=(*(note for cohort in cohorts for note in cohort.notes), *notes),
    )
    return mark_duplicates(joined, _find_cross_cohort_duplicates(cohorts, joined))


def map_edges_to_regions(cohort: Cohort, regions: Regions) -> np.ndarray | None:
    """Return ``[subject, edge]`` correlations resampled to ``regions``, which identifies people better than pairing.

    Return None for connection weights, or if the two atlases' centres are missing or equal.
    """
    atlas = _get_regions(cohort)
    if atlas.centres is None or regions.centres is None or cohort.weights or have_same_centres(atlas, regions):
        return None
    return _map_cohort(cohort, regions).edges


def select_regions(cohort: Cohort, order: np.ndarray) -> Cohort:
    """Return ``cohort`` with only the regions whose indices are in ``order``, in that order, in its first input."""
    return _reorder_cohort(cohort, order, _get_regions(cohort).take(order))


def _map_cohort(cohort: Cohort, regions: Regions) -> Cohort:
    weights, note = compute_mapping_weights(_get_regions(cohort), regions)
    edges = map_connectomes(cohort.edges, weights)
    reason = cohort.primary_input.drop_series(RESAMPLED_SERIES).no_series_reason
    return cohort.replace_input(edges=edges, regions=regions, no_series_reason=reason).add_notes(note)


def _reorder_cohort(cohort: Cohort, order: np.ndarray, regions: Regions) -> Cohort:
    count = len(_get_regions(cohort))
    if np.array_equal(order, np.arange(count)):
        return cohort.replace_input(regions=regions)
    edges = np.empty((len(cohort), len(regions.get_edge_endpoints()[0])), np.float32)
    _reorder_edges(cohort.edges, count, order, edges)
    views = {name: _reorder_view(name, view, count, order) for name, view in cohort.primary_input.views.items()}
    return cohort.replace_input(edges=edges, views=views, regions=regions, series=_reorder_series(cohort, order))


def _reorder_series(cohort: Cohort, order: np.ndarray) -> Series | LazySeries | None:
    series = cohort.primary_input.series
    return None if series is None else series.select_regions(order)


def _find_cross_cohort_duplicates(cohorts: Sequence[Cohort], joined: Cohort) -> np.ndarray:
    cohort_indices = np.repeat(np.arange(len(cohorts)), list(map(len, cohorts)))
    parts = []
    for index, cohort in enumerate(cohorts):
        mapped = map_edges_to_regions(cohort, _get_regions(joined))
        parts.append(joined.edges[cohort_indices == index] if mapped is None else mapped)
    pairs = find_duplicates(np.concatenate(parts), joined.primary_input.basis, joined.subjects["cohort"].tolist())
    return pairs[np.ptp(cohort_indices[pairs[:, :2].astype(int)], axis=1) > 0]


def _get_regions(cohort: Cohort) -> Regions:
    if cohort.regions is None:
        raise InputError("This cohort has tabular features and no regions to match. Use a cohort of connectomes.")
    return cohort.regions


def _reorder_edges(edges: np.ndarray, region_count: int, order: np.ndarray, out: np.ndarray) -> None:
    # The default mode would build the result in a buffer as large as ``out``.
    np.take(edges, get_edge_indices(order, region_count), axis=1, out=out, mode="clip")
    first, second = np.triu_indices(len(order), 1)
    out[:, (order[first] == ABSENT) | (order[second] == ABSENT)] = np.nan


def _reorder_view(name: str, view: np.ndarray, region_count: int, order: np.ndarray) -> np.ndarray:
    if name != SCALED_VOLUMES:
        return np.where(order == ABSENT, np.float32(np.nan), view[:, order])
    out = np.empty((len(view), len(order) * (len(order) - 1) // 2), np.float32)
    _reorder_edges(view, region_count, order, out)
    return out


def _make_ids_unique(cohorts: Sequence[Cohort]) -> Sequence[Cohort]:
    if not pd.concat([cohort.inclusion_table["subject"] for cohort in cohorts]).duplicated().any():
        return cohorts

    def add_prefixes(frame: pd.DataFrame, *columns: str) -> pd.DataFrame:
        frame = frame.copy()
        for column in columns:
            cells = zip(frame["cohort"], frame[column], strict=True)
            frame[column] = ["; ".join(f"{prefix}:{name}" for name in ids.split("; ") if name) for prefix, ids in cells]
        return frame

    cohorts = [replace(cohort, subjects=add_prefixes(cohort.subjects, "subject", "group")) for cohort in cohorts]
    return [
        replace(cohort, inclusion_table=add_prefixes(cohort.inclusion_table, "subject", "duplicate_of"))
        for cohort in cohorts
    ]
