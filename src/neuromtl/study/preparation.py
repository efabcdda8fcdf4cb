"""The steps before training: validation of the cohort and the design, the splits, and the digest of a study."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from neuromtl.data.assembly.filtering import drop_tasks
from neuromtl.data.assembly.region_naming import describe_inferred_anatomy
from neuromtl.data.cohort import Cohort
from neuromtl.errors import InputError
from neuromtl.features.pipeline import add_feature_covariates
from neuromtl.fits import Split
from neuromtl.object_hashing import compute_class_digest
from neuromtl.statistics.subgroups import assign_subgroups, hash_subgroups
from neuromtl.study.auxiliary import find_untrainable_tasks
from neuromtl.study.design import Design
from neuromtl.study.fitting.lesions import plan_lesions
from neuromtl.study.fitting.selection import resolve_solver
from neuromtl.study.fitting.stacking import create_stacking_splits
from neuromtl.study.folds import create_split_half_folds
from neuromtl.study.learning_curves import create_learning_curve_splits
from neuromtl.study.outputs.model_files import list_tensors
from neuromtl.study.pretraining import attach_pretrained_model, exclude_pretraining_subjects
from neuromtl.study.run_folder import compute_cohort_digest
from neuromtl.study.workload import check_grid_size, check_workload, estimate_workload


def load_cohort(source: Any) -> Cohort:
    """Return ``source`` if it is a cohort, or the cohort that it reads if it is a DataModule; else ``InputError``."""
    if isinstance(source, Cohort):
        return source
    if not hasattr(source, "prepare_data"):
        raise InputError(f"run_study(cohort=...) got a {type(source).__name__}; expected a Cohort or a DataModule.")
    source.prepare_data()
    source.setup("fit")
    return source.cohort


def prepare_study(
    cohort: Cohort, design: Design, say: Callable[[str], None] | None = None
) -> tuple[Cohort, Design, list[Split]]:
    """Return ``(validated cohort, design adapted to it, splits)``, final split first. ``say`` gets each added note."""
    check_grid_size(design)
    initial_note_count = len(cohort.notes)
    cohort = exclude_pretraining_subjects(cohort, design)
    cohort = _drop_rare_auxiliary_tasks(cohort, design)
    cohort = add_feature_covariates(design.features, cohort)
    design, notes = adapt_design(cohort, design)
    cohort = cohort.add_notes(*notes, *describe_inferred_anatomy(cohort))
    if say:
        for note in cohort.notes[initial_note_count:]:
            say(note)
    design.features.check(cohort)
    design.model.check(cohort)
    if design.compare_single_task and len({task.name for task in cohort.tasks}) < 2:
        raise InputError(
            f"compare_single_task=true expects at least two tasks, but the only one is {cohort.tasks[0].name}. "
            "Add tasks to data.tasks, or omit compare_single_task."
        )
    lesions = plan_lesions(cohort, design)
    # This call only validates design.subgroups.
    assign_subgroups(cohort, design.subgroups)
    splits = _create_splits(cohort, design)
    size_note = check_workload(estimate_workload(cohort, design, splits, len(lesions)), design)
    if say and size_note:
        say(size_note)
    return cohort, design, splits


def _drop_rare_auxiliary_tasks(cohort: Cohort, design: Design) -> Cohort:
    if cohort.tasks and not cohort.scored_mask.any():
        raise InputError("Every task is auxiliary; expected at least one scored task. Set data.target or data.targets.")
    # Dropping a task can remove subjects, which changes the folds of those who have only auxiliary targets.
    names: set[str] = set()
    remaining = cohort
    while not remaining.scored_mask.all():
        untrainable = find_untrainable_tasks(remaining, design, _create_splits(remaining, design))
        if not untrainable:
            break
        names |= untrainable
        remaining = drop_tasks(cohort, names, "they are auxiliary and a training set has too few of their values")
    return remaining


def _create_splits(cohort: Cohort, design: Design) -> list[Split]:
    splits = design.cv.split(cohort, design.seed)
    splits += create_learning_curve_splits(cohort, splits, design.cv.train_sizes)
    if design.stability:
        splits += create_split_half_folds(cohort, design.seed, splits[0].train)
    return splits + create_stacking_splits(cohort, design, splits)


def adapt_design(cohort: Cohort, design: Design) -> tuple[Design, list[str]]:
    """Return ``design`` adapted to the data in ``cohort``, with any pretrained model attached, and notes on changes."""
    design, pretraining_notes = attach_pretrained_model(cohort, design)
    features, model_notes = design.model.adapt_features(design.features, cohort)
    features, feature_notes = features.adapt_to_cohort(cohort)
    design.model.check_features(features, cohort)
    if len(cohort.inputs) > 1 and not features.get_extra_inputs(cohort):
        raise InputError(
            f"features={features.name} reads one input, but the cohort has {len(cohort.inputs)}. "
            "Use features=log_views, or omit data.inputs."
        )
    design = replace(design, features=features, model=design.model.adapt_to_cohort(cohort))
    return resolve_solver(cohort, design), [*pretraining_notes, *model_notes, *feature_notes]


def compute_study_digest(cohort: Cohort, design: Design, splits: list[Split]) -> str:
    """Return a hash of what determines the results besides the config: data, folds, pretrained model, custom code."""
    arrays = list(design.features.get_extra_inputs(cohort))
    if not cohort.scored_mask.all():
        arrays.append(cohort.scored_mask)
    if design.pretrained:
        arrays += [tensor.numpy() for model in design.pretrained for tensor in list_tensors(model)]
        if cohort.regions and cohort.regions.parcellation:
            # A parcellation image maps regions to the pretrained atlas by voxel overlap instead of by distance.
            arrays.append(np.ones(1))
    digests = [
        compute_class_digest(design.features),
        design.model.compute_code_digest(),
        compute_class_digest(design.cv),
    ]
    if design.model.reads_series:
        digests.append(cohort.load_series().compute_digest())
    arrays += [np.frombuffer(digest.encode(), np.uint8) for digest in digests if digest]
    arrays += hash_subgroups(assign_subgroups(cohort, design.subgroups))
    return compute_cohort_digest(
        cohort, np.stack([split.test for split in splits if split.role != "stacking"]), *arrays
    )
