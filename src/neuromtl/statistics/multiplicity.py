"""Holm's correction, which keeps the chance of any false claim among a study's scored tasks at 5% or less."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from neuromtl.statistics.results import MultiTaskGain, PermutationTest, TaskAssessment

SIGNIFICANCE_LEVEL = 0.05
#: A smaller gain in AUROC or r rounds to 0.00, and is not claimed however precise it is.
MIN_CLAIMED_GAIN = 0.005


def adjust_holm(p: np.ndarray) -> np.ndarray:
    """Return the p-values ``p`` after Holm's step-down adjustment. A NaN stays NaN, and does not count as a test."""
    order = np.argsort(p)[: np.isfinite(p).sum()]
    adjusted = np.full(len(p), np.nan)
    adjusted[order] = np.maximum.accumulate(p[order] * np.arange(len(order), 0, -1)).clip(max=1)
    return adjusted


def correct_p_values(p_values: Mapping[str, float | None]) -> dict[str, float | None]:
    """Return Holm's adjusted ``p_values``. A value of None stays None, and counts as a test that is not significant."""
    adjusted = adjust_holm(np.nan_to_num(np.array(list(p_values.values()), float), nan=1.0)).tolist()
    return {name: None if p_values[name] is None else p for name, p in zip(p_values, adjusted, strict=True)}


def correct_assessments(assessments: dict[str, TaskAssessment]) -> dict[str, TaskAssessment]:
    """Return ``assessments`` with ``above_chance`` and ``multi_task.effect`` corrected for their number."""
    chance_p = correct_p_values({task: item.p for task, item in assessments.items()})
    gain_p = correct_p_values({task: item.multi_task.p for task, item in assessments.items() if item.multi_task})
    corrected = {}
    for task, assessment in assessments.items():
        if assessment.multi_task:
            assessment = replace(assessment, multi_task=_add_effect(assessment, assessment.multi_task, gain_p[task]))
        p_holm = chance_p[task]
        if len(assessments) > 1 and p_holm is not None:
            above_chance = assessment.above_chance and p_holm <= SIGNIFICANCE_LEVEL
            assessment = replace(assessment, p_holm=p_holm, above_chance=above_chance)
        corrected[task] = assessment
    return corrected


def _add_effect(assessment: TaskAssessment, multi_task: MultiTaskGain, p_holm: float | None) -> MultiTaskGain:
    multi_task = replace(multi_task, p_holm=p_holm)
    if p_holm is None or p_holm > SIGNIFICANCE_LEVEL or abs(multi_task.gain.value or 0) < MIN_CLAIMED_GAIN:
        return multi_task
    # A difference between two scores that are both at or below chance is neither a benefit nor a loss.
    if multi_task.gain.exceeds(0) and assessment.primary_interval.exceeds(assessment.chance):
        return replace(multi_task, effect="helps")
    if multi_task.gain.is_below(0) and multi_task.single_task.exceeds(assessment.chance):
        return replace(multi_task, effect="harms")
    return multi_task


def correct_permutation_tests(tests: dict[str, PermutationTest], tasks: list[str]) -> dict[str, PermutationTest]:
    """Return the ``tests`` of the scored ``tasks``, with ``p_holm`` and ``task_count`` if there are several."""
    p_values = correct_p_values({task: tests[task].p if task in tests else None for task in tasks})
    return {
        task: replace(test, p_holm=p_values[task], task_count=len(tasks)) if len(tasks) > 1 else test
        for task, test in tests.items()
        if task in tasks
    }
