"""The brain-age gap and its group differences. ``python -m tests.study.test_brain_age N`` prints error rates."""

import sys
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from neuromtl import Cohort, Design
from neuromtl.report.reading import Run
from neuromtl.report.sections.brain_age import build_brain_age_section
from neuromtl.report.sections.methods import build_study_methods
from neuromtl.statistics.adjusted_difference import estimate_adjusted_difference
from neuromtl.study.assessment.brain_age import GAP_COLUMN, compare_gaps
from tests.studies import EXACT_TRAINER, compute_final_predictions, run_study

CV = {"name": "column", "column": "fold", "inner_folds": 3}
DESIGN = Design("pearson", "centralized_ridge", CV, EXACT_TRAINER, stability=False)


def create_age_cohort(effect=0.0, **keys):
    """Return 120 subjects whose edges follow age. Patients are 4 years older, and look ``effect`` years older still."""
    generator = np.random.default_rng(0)
    indices = np.arange(120)
    is_patient = indices % 5 < 2
    ages = generator.uniform(10, 30, 120) + 4 * is_patient
    brain_ages = ages + effect * is_patient + 3 * generator.normal(size=120)
    series = generator.normal(size=(120, 150, 6))
    series += generator.normal(size=(120, 150, 1)) * np.sqrt(brain_ages.clip(1) / 30)[:, None, None]
    table = pd.DataFrame(
        {
            "age": ages,
            "sex": np.where(indices % 2, "F", "M"),
            "diagnosis": np.where(is_patient, "patient", "control"),
            "hand": np.array(["left", "right", "right", None])[generator.integers(0, 4, 120)],
            "iq": generator.normal(100, 15, 120),
            "fold": indices % 3,
        }
    )
    return Cohort.from_arrays(series, table, target="age", orientation="time_by_region", **keys)


def test_difference_without_covariates_has_the_standard_error_of_welch():
    values = np.random.default_rng(0).normal(size=30)
    mask = np.arange(30) < 15
    interval, p = estimate_adjusted_difference(values, mask, np.empty((30, 0)), np.arange(30))
    # In groups of equal size, Welch's standard error is Student's, and so are the degrees of freedom of CR2.
    expected = stats.ttest_ind(values[mask], values[~mask])
    assert [interval.low, interval.high, p] == pytest.approx([*expected.confidence_interval(), expected.pvalue])
    rows = np.tile(np.arange(30), 3)
    copied, _ = estimate_adjusted_difference(values[rows], mask[rows], np.empty((90, 0)), rows)
    assert [copied.low, copied.high] == pytest.approx([interval.low, interval.high])
    assert estimate_adjusted_difference(values, mask, mask[:, None] * 2.0, np.arange(30))[0].value is None


def measure_false_positive_rate(draw_count, subject_count, family_size):
    """Return the fraction of draws with a difference, where patients differ only in age, sex and site."""
    generator = np.random.default_rng(0)
    template = create_age_cohort().take(np.arange(subject_count))
    families = np.arange(subject_count) // family_size
    p_values = []
    for _ in range(draw_count):
        is_patient = families % 5 < 2
        ages = generator.uniform(10, 30, subject_count) + 6 * is_patient
        sexes = generator.random(subject_count) < 0.35 + 0.3 * is_patient
        sites = generator.random(subject_count)[families] < 0.25 + 0.5 * is_patient
        noise = generator.normal(size=subject_count)[families] + generator.normal(size=subject_count)
        gaps = 6 * np.tanh((ages - 20) / 8) + 2 * sexes + 3 * sites + noise * (1 + is_patient / 2)
        cohort = replace(
            template,
            subjects=template.subjects.assign(sex=sexes * 1.0, site=sites.astype(str), group=families),
            columns=template.columns.assign(diagnosis=is_patient.astype(str)),
        )
        predictions = pd.DataFrame({"task": "age", "target": ages, GAP_COLUMN: gaps})
        (difference,) = compare_gaps(cohort, predictions, pd.DataFrame(index=predictions.index))
        p_values.append(difference.p)
    return np.mean([p is not None and p <= 0.05 for p in p_values])


def test_groups_that_differ_only_in_age_sex_and_site_show_no_difference():
    # The limit is 5% plus two standard errors.
    assert measure_false_positive_rate(60, 40, 2) <= 0.1


@pytest.mark.parametrize("model", ["centralized_ridge", {"name": "ridge", "alpha": 1.0}], ids=["inner", "stacking"])
def test_the_correction_learns_nothing_from_test_subjects(model):
    cohort = create_age_cohort()
    design = replace(DESIGN, model=model)
    rows = np.arange(0, 120, 6)
    targets = cohort.targets.copy()
    edges = cohort.edges.copy()
    targets[rows] += 20
    edges[rows[::2]] *= 0.5
    before = compute_final_predictions(cohort, design)
    after = compute_final_predictions(replace(cohort.replace_input(edges=edges), targets=targets), design)
    changes = after[[GAP_COLUMN, "prediction"]] - before[[GAP_COLUMN, "prediction"]]
    assert (changes.iloc[rows + 3].abs() < 1e-9).all(axis=None)
    assert (changes["prediction"].iloc[rows[1::2]].abs() < 1e-9).all()
    assert (changes[GAP_COLUMN].iloc[rows[1::2]] < -2).all()
    # The uncorrected gap falls with age, and the corrected one is the prediction minus a line in age.
    assert (before["prediction"] - before["target"]).corr(before["target"]) < -0.4
    assert abs(before[GAP_COLUMN].corr(before["target"])) < 0.25
    fold = before[before["fold"] == "0"]
    assert (fold["prediction"] - fold[GAP_COLUMN]).corr(fold["target"]) == pytest.approx(1)


def test_a_planted_gap_is_found_with_age_split_by_sex(tmp_path):
    cohort = create_age_cohort(12, split_by="sex", auxiliary=["iq"])
    run = run_study(cohort, replace(DESIGN, subgroups=["hand", "diagnosis", "age"]), tmp_path)
    assert run.predictions[GAP_COLUMN].notna().all()
    for task, rows in run.predictions.groupby("task"):
        assessment = run.read_results().assessment[task]
        diagnosis, hand = assessment.brain_age
        assert (diagnosis.group, hand.group) == ("diagnosis=patient", "hand=left")
        assert diagnosis.difference.exceeds(0) and hand.p_holm > 0.05
        assert "gap differs" in assessment.findings[-1].text
        assert assessment.intervals["mae"].value == pytest.approx((rows["prediction"] - rows["target"]).abs().mean())
        assert assessment.primary_interval.value == pytest.approx(rows["decision_score"].corr(rows["target"]))
    assert len(next(build_brain_age_section(Run(run))).rows) == 6
    methods = next(build_study_methods(Run(run))).text
    assert "brain-age gap" in methods and "conformal 90% prediction interval," in methods and "ICC" not in methods


if __name__ == "__main__":
    for subject_count, family_size in ((30, 1), (40, 2), (120, 3)):
        print(subject_count, family_size, measure_false_positive_rate(int(sys.argv[1]), subject_count, family_size))
