"""Virtual lesions: cross-validation without a brain network, and with that network alone.

The regions are removed before any feature is computed, since a matrix logarithm or a tangent projection would mix
them into every edge.
"""

import time
from dataclasses import replace
from typing import Literal, NamedTuple

import numpy as np
import torch

from neuromtl.data.assembly.alignment import select_regions
from neuromtl.data.cohort import Cohort
from neuromtl.errors import InputError
from neuromtl.fits import Split, State
from neuromtl.models.engine import Engine
from neuromtl.study.design import Design
from neuromtl.study.fitting.chunks import read_inputs, run_within_memory

#: Two regions have one edge, and no pattern of edges.
MIN_REGION_COUNT = 3


class Lesion(NamedTuple):
    """An analysis ``without`` a brain network or with it ``alone``. ``regions`` is its size in the first input."""

    network: str
    lesion: Literal["without", "alone"]
    regions: int

    @property
    def title(self) -> str:
        return f"{self.network} alone" if self.lesion == "alone" else f"Without {self.network}"


def plan_lesions(cohort: Cohort, design: Design) -> list[Lesion]:
    """Return two lesions per brain network (without it; alone), [] unless ``design.lesions``; raise if impossible."""
    if not design.lesions:
        return []
    if design.pretrained:
        raise InputError("lesions=true cannot remove a network from a pretrained model. Omit pretrained or lesions.")
    networks = []
    for title in cohort.inputs:
        networks.append(_get_networks(cohort, title))
        if len(set(networks[-1])) < 2:
            input_name = title if len(cohort.inputs) > 1 else "this cohort"
            raise InputError(
                f"lesions=true needs regions in two or more networks, which {input_name} lacks. Set data.networks to "
                "an image of networks, or data.labels to a table with a column network."
            )
    if any(not set(names) & set(networks[0]) for names in networks):
        raise InputError(
            f"lesions=true needs the same networks in every input, but one has none of the first input's: "
            f"{', '.join(sorted(set(networks[0])))}. Set data.networks to an image."
        )
    kinds: tuple[Literal["without", "alone"], ...] = ("without", "alone")
    return [Lesion(name, kind, networks[0].count(name)) for name in sorted(set(networks[0])) for kind in kinds]


def _get_networks(cohort: Cohort, input_name: str) -> tuple[str, ...]:
    """Return the networks of an input's regions. Inferred ones are not mixed with the user's, which differ."""
    regions = cohort.inputs[input_name].regions
    if regions is None:
        return ()
    has_user_networks = any(scans.regions and scans.regions.networks for scans in cohort.inputs.values())
    return (regions.networks if has_user_networks else regions.inferred_networks) or ()


def apply_lesion(cohort: Cohort, lesion: Lesion) -> Cohort:
    """Return ``cohort`` with only the regions that ``lesion`` leaves; ``InputError`` if an input has fewer than 3."""
    inputs = {}
    for title in cohort.inputs:
        network_mask = np.array(_get_networks(cohort, title)) == lesion.network
        remaining = np.flatnonzero(network_mask == (lesion.lesion == "alone"))
        if len(remaining) < MIN_REGION_COUNT:
            raise InputError(
                f"The lesion leaves {len(remaining)} regions in input {title!r}; expected at least {MIN_REGION_COUNT}."
            )
        # Lesioned inputs are not cached, since each network would need as much disk space as the cohort.
        inputs[title] = replace(select_regions(cohort.select_input(title), remaining).primary_input, cache=None)
    return replace(cohort, inputs=inputs)


def run_lesion(cohort: Cohort, design: Design, folds: list[Split], lesion: Lesion, engine: Engine) -> State:
    """Return per-fold ``predictions`` and ``decision_scores`` lists under ``lesion``; on failure only ``warnings``."""
    start_time = time.perf_counter()
    folds = [fold for fold in folds if fold.role == "score"]
    try:
        cohort = apply_lesion(cohort, lesion)
        features = design.features.adapt_to_cohort(cohort)[0]
        design = replace(design, features=features, permutations=0, compare_single_task=False)
        design.features.check(cohort)
        inputs = read_inputs(cohort, design, engine)
        targets = torch.from_numpy(cohort.targets)[None]
        result = run_within_memory(cohort, inputs, targets, design, folds, engine, skip_views=True)
    except InputError as error:
        return {"warnings": [f"{lesion.title}: no score. {error}"]}
    return {
        "predictions": [fold.predictions for fold in result.folds],
        "decision_scores": [fold.decision_scores for fold in result.folds],
        "warnings": [f"{lesion.title}: {count:,} fits {warning}." for warning, count in result.warning_counts.items()],
        "seconds": time.perf_counter() - start_time,
    }
