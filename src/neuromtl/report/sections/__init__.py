"""A report's sections: functions that yield a run's paragraphs, tables and figures. Empty ones are omitted."""

from collections.abc import Callable, Iterator

from neuromtl.report.blocks import Block
from neuromtl.report.reading import Run
from neuromtl.report.sections import methods, subjects, verdicts
from neuromtl.statistics.findings import join_names
from neuromtl.study.outputs.populations import COHORT_TITLES

COHORTS = {"table": "your cohort", **COHORT_TITLES}
Section = Callable[[Run], Iterator[Block]]


def format_title(run: Run) -> str:
    if run.comparisons:
        return "Comparison of runs"
    data = run.config.get("data", {})
    names = [task.name for task in run.tasks]
    targets = f"{len(names)} targets" if len(names) > 3 else join_names(names) or "its targets"
    if data.get("split_by"):
        # These tasks are named after their groups, not after the target.
        targets = f"{data.get('target') or 'the target'}, for each {data['split_by']},"
    source = data.get("name", "table")
    cohort = COHORTS.get(source, f"the {source} cohort")
    return f"{'Predicting' if 'cv' in run.config else 'A saved model predicting'} {targets} in {cohort}"


def select_sections(run: Run) -> dict[str, Section]:
    """Return, by heading and in page order, the functions that yield the content of each report section of ``run``."""
    appendix: dict[str, Section] = {
        "Subjects": subjects.build_subjects_section,
        "Methods": methods.build_study_methods if "cv" in run.config else methods.build_evaluation_methods,
    }
    if not run.has_scores:
        return {"Result": verdicts.build_result_section, "Predictions": verdicts.build_unscored_section, **appendix}
    # These import matplotlib.
    from neuromtl.report.sections import (
        brain_age,
        comparison,
        confounding,
        coverage,
        cpm,
        demographics,
        edges,
        input_contributions,
        learning,
        networks,
        predictions,
        scores,
        subgroups,
        training,
        transfer,
        visits,
    )

    if run.comparisons:
        return {
            "Result": comparison.build_result_section,
            "Differences": comparison.build_differences_section,
            "Score and time": comparison.build_time_section,
            "Methods": methods.build_comparison_methods,
        }
    return {
        "Result": verdicts.build_result_section,
        "Demographics": demographics.build_demographics_section,
        "Scores": scores.build_scores_section,
        "Confounding": confounding.build_confounding_section,
        "Transfer": transfer.build_transfer_section,
        "Predictions": predictions.build_predictions_section,
        "Recalibration": coverage.build_recalibration_section,
        "Prediction intervals": coverage.build_coverage_section,
        "Sites": scores.build_sites_section,
        "Subgroups": subgroups.build_subgroups_section,
        "Visits": visits.build_visits_section,
        "Brain-age gap": brain_age.build_brain_age_section,
        "Repeats": predictions.build_repeats_section,
        "Learning curve": learning.build_learning_curve_section,
        "Training": training.build_training_section,
        "Edges": edges.build_edges_section,
        "Inputs": input_contributions.build_inputs_section,
        "CPM's networks": cpm.build_cpm_section,
        "Networks": networks.build_networks_section,
        **appendix,
    }
