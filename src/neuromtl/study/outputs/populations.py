"""Aggregate descriptions of a model's training, pretraining and test cohorts."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from neuromtl.data.cohort import Cohort
from neuromtl.fits import Split
from neuromtl.statistics.metrics import count_people
from neuromtl.statistics.run_metrics import CohortSummary, Distribution, InputSummary, Populations, TaskPopulation
from neuromtl.study.outputs.demographics import MIN_SUMMARY_SIZE
from neuromtl.study.outputs.methods import describe_input
from neuromtl.study.outputs.saved_model import SavedModel
from neuromtl.tasks import group_by_name

#: A saved model and its card have no statistic of fewer unrelated people than this.
MIN_SHARED_GROUP_COUNT = 10
#: By ``data.name``, the titles of the public cohorts.
COHORT_TITLES = {
    "abide": "ABIDE I",
    "adhd200": "ADHD-200",
    "abide_adhd200": "ABIDE I and ADHD-200",
    "pnc": "the PNC",
    "simulated": "the simulated cohort",
    "synthetic": "the synthetic cohort",
}


def summarise_cohort(cohort: Cohort, source: str | None, is_shared: bool) -> CohortSummary:
    """Return the aggregates of ``cohort``, whose ``data.name`` is ``source``, without those of too few people.

    With ``is_shared``, a statistic needs ``MIN_SHARED_GROUP_COUNT`` unrelated people; else ``MIN_SUMMARY_SIZE`` rows.
    """
    groups = cohort.subjects["group"].factorize()[0] if is_shared else np.arange(len(cohort))
    min_count = MIN_SHARED_GROUP_COUNT if is_shared else MIN_SUMMARY_SIZE

    def is_large(mask: np.ndarray) -> bool:
        return len(np.unique(groups[mask])) >= min_count

    def summarise_values(values: np.ndarray) -> Distribution | None:
        observed_mask = np.isfinite(values)
        if not is_large(observed_mask):
            return None
        observed = values[observed_mask]
        mean = float(observed.mean())
        sd = float(observed.std(ddof=1)) if np.ptp(observed) else 0.0
        if is_shared:
            # The exact means of two overlapping sets would give the value of a subject who is in only one.
            decimal_count = count_decimals(sd or mean)
            return Distribution(len(observed), round(mean, decimal_count), round(sd, decimal_count))
        return Distribution(len(observed), mean, sd)

    def count_classes(masks: dict[str, np.ndarray]) -> dict[str, int] | None:
        # One omitted count would follow from the others and the total.
        sizes_allowed = [is_large(mask) or not is_shared for mask in masks.values() if mask.any()]
        return {name: int(mask.sum()) for name, mask in masks.items()} if sizes_allowed and all(sizes_allowed) else None

    tasks = []
    for task, columns in group_by_name(cohort.tasks):
        target = cohort.targets[:, columns[0]]
        class_masks = task.kind.get_class_masks(cohort.targets[:, columns], [cohort.tasks[i].label for i in columns])
        distribution = None if task.kind.is_classification else summarise_values(target)
        if not task.auxiliary:
            subject_count = int(np.isfinite(target).sum())
            tasks.append(TaskPopulation(task.name, subject_count, distribution, count_classes(class_masks)))
    age, sex, motion = cohort.subjects.reindex(columns=["age", "sex", "motion"]).to_numpy(float).T
    return CohortSummary(
        source=source,
        inputs=list(map(describe_input, cohort.inputs.values())),
        tasks=tasks,
        subjects=len(cohort),
        people=count_people(cohort.subjects),
        sites=cohort.subjects["site"].nunique(),
        age=summarise_values(age),
        motion=summarise_values(motion),
        sexes=count_classes({"male": sex == 1, "female": sex == 0}),
    )


def describe_model_populations(cohort: Cohort, source: str | None, pretrained: Sequence[SavedModel]) -> Populations:
    """Return what a model stores about its training ``cohort``, and about the cohorts of its ``pretrained`` models."""
    earlier = list(map(get_populations, pretrained))
    pretraining = [item.training for item in earlier] + [summary for item in earlier for summary in item.pretraining]
    return Populations(summarise_cohort(cohort, source, is_shared=True), pretraining)


def describe_study_populations(cohort: Cohort, splits: Sequence[Split], model: SavedModel) -> Populations:
    """Return ``model``'s populations, with the test set if the final model left one out. ``splits[0]`` trained it."""
    populations = get_populations(model)
    if splits[0].train.all():
        return populations
    test_mask = np.any([split.test for split in splits if split.role == "score"], 0)
    training, test = (
        summarise_cohort(cohort.take(mask), populations.training.source, is_shared=False)
        for mask in (splits[0].train, test_mask)
    )
    return replace(populations, training=training, test=test)


def describe_evaluation_populations(cohort: Cohort, source: str | None, model: SavedModel) -> Populations:
    """Return ``model``'s populations, with the scored subjects ``cohort``, if there are any, as the test set."""
    test = summarise_cohort(cohort, source, is_shared=False) if len(cohort) else None
    return replace(get_populations(model), test=test)


def get_populations(model: SavedModel) -> Populations:
    """Return the populations stored in ``model``; for an earlier release's, only its source, atlas and task names."""
    if model.populations:
        return model.populations
    regions = model.regions
    inputs = []
    if regions:
        measure = "weights" if model.has_connection_weights else "both"
        inputs.append(InputSummary(measure, None if regions.is_anonymous else regions.atlas or None, len(regions)))
    tasks = [TaskPopulation(task.name) for task, _ in group_by_name(model.scored_tasks)]
    return Populations(CohortSummary(source=model.data.get("name"), inputs=inputs, tasks=tasks))


def count_decimals(value: float) -> int:
    """Return the number of decimals that shows at least two significant digits of ``value``."""
    return max(0, 1 - math.floor(math.log10(abs(value)))) if value else 0
