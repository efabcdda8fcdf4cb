"""The methods text's sentences on the cohorts: a run's own, its model's training cohort, and any pretraining cohort."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import PurePath
from typing import Any

from neuromtl.report.reading import Run
from neuromtl.report.sections.inputs import ATLASES
from neuromtl.statistics.findings import join_names
from neuromtl.statistics.run_metrics import CohortSummary, InputSummary
from neuromtl.study.outputs.population_text import format_cohort, format_task_names
from neuromtl.study.outputs.populations import COHORT_TITLES

#: By ``data.name``.
CITATIONS = {
    "abide": "Di Martino et al., 2014",
    "adhd200": "ADHD-200 Consortium, 2012",
    "abide_adhd200": "Di Martino et al., 2014; ADHD-200 Consortium, 2012",
    "pnc": "Satterthwaite et al., 2014",
}


def summarise_subjects(run: Run) -> CohortSummary:
    """Return the source and size of the subjects that ``run`` used."""
    used = run.read_table("subjects.tsv", ["site", "used"]).query("used")
    return CohortSummary(
        source=run.config.get("data", {}).get("name"),
        inputs=[],
        tasks=[],
        subjects=len(used),
        people=run.metrics.methods.people if run.metrics.methods else None,
        sites=used["site"].nunique(),
    )


def cite_cohort(summary: CohortSummary) -> str:
    return format_cohort(summary) + (f" ({CITATIONS[summary.source]})" if summary.source in CITATIONS else "")


def format_targets(run: Run) -> str:
    data = run.config.get("data", {})
    names = format_task_names([task.name for task in run.tasks])
    if data.get("split_by"):
        # These tasks are named after their groups, not after the target.
        return f"{data.get('target') or 'the target'}, with a task for each {data['split_by']} ({names})"
    return names


def list_inputs(run: Run) -> list[InputSummary]:
    """Return the inputs of ``run``. One whose scans name no atlas takes the file name in its ``data.atlas``."""
    data = run.config.get("data", {})
    summaries = run.metrics.methods.inputs if run.metrics.methods else []
    items = data.get("inputs") or [{}]
    named = []
    for index, summary in enumerate(summaries):
        atlas = (data | items[index]).get("atlas") if index < len(items) else None
        is_unnamed = summary.atlas is None and summary.measure != "plain"
        named.append(replace(summary, atlas=PurePath(str(atlas)).name) if atlas and is_unnamed else summary)
    return named


def describe_pipelines(data: dict[str, Any]) -> Iterator[str]:
    """Yield the preprocessing of each ABIDE series in ``data.inputs``, if that is set."""
    if data.get("name") != "abide" or not data.get("inputs"):
        return
    numbers_by_pipeline: dict[str, list[str]] = {}
    for number, item in enumerate(data["inputs"], 1):
        if not item.keys() & {"features", "columns"}:
            keys = data | item
            filtered, regressed = (
                "with" if keys[key] else "without" for key in ("band_pass", "global_signal_regression")
            )
            pipeline = f"{filtered} band-pass filtering and {regressed} global signal regression"
            numbers_by_pipeline.setdefault(pipeline, []).append(str(number))
    phrases = [
        f"{pipeline} (input {join_names(numbers)})" if len(numbers_by_pipeline) > 1 else pipeline
        for pipeline, numbers in numbers_by_pipeline.items()
    ]
    yield f"The series came from the C-PAC pipeline, {', and '.join(phrases)}."


def describe_trained_model(summary: CohortSummary, run_path: object = None) -> str:
    """Return "trained to predict TASKS in COHORT, with ATLAS". ``run_path`` names a cohort that is not public."""
    tasks = format_task_names([task.name for task in summary.tasks])
    name = f" (the run {_get_run_name(run_path)})" if run_path and summary.source not in COHORT_TITLES else ""
    # The run's own atlases are cited with its inputs.
    atlases = [ATLASES.get(item.atlas, f"the atlas {item.atlas}") for item in summary.inputs if item.atlas]
    atlases = list(dict.fromkeys(atlas.partition(" (")[0] for atlas in atlases))
    suffix = f", with {join_names(atlases)}" if atlases else ""
    return f"trained to predict {tasks} in {cite_cohort(summary)}{name}{suffix}"


def _get_run_name(run_path: object) -> str:
    path = PurePath(str(run_path))
    return path.parent.name if path.name == "model" and path.parent.name else path.name


def describe_pretraining(run: Run) -> Iterator[str]:
    """Yield a sentence on the cohort of each pretrained model."""
    summaries = run.metrics.populations.pretraining if run.metrics.populations else []
    paths = run.config.get("pretrained") or []
    paths = paths if isinstance(paths, list) else [paths]
    for index, summary in enumerate(summaries):
        subject = f"Pretrained model {index + 1}" if len(summaries) > 1 else "The pretrained model"
        yield f"{subject} had been {describe_trained_model(summary, paths[index] if index < len(paths) else None)}."
    if summaries and "cv" in run.config:
        yield "Anyone recognised as a pretraining subject, or as a relative of one, was excluded."


def describe_evaluated_model(run: Run) -> Iterator[str]:
    """Yield sentences on the saved model that the evaluation ``run`` applied, and on its subjects."""
    populations = run.metrics.populations
    run_path = run.config.get("run")
    if populations:
        yield f"We used a saved model that had been {describe_trained_model(populations.training, run_path)}."
        yield from describe_pretraining(run)
    else:
        yield f"We used the saved model of {f'the run {_get_run_name(run_path)}' if run_path else 'an earlier run'}."
    change = "" if run.config.get("recalibrate") else " or recalibration"
    yield f"It was applied to {cite_cohort(summarise_subjects(run))}, without retraining{change}."
    rows = run.read_table("predictions.tsv", ["subject", "in_training_set"])
    if "in_training_set" not in rows or rows["in_training_set"].isna().all():
        yield "Overlap with its training subjects could not be checked."
    elif overlap_count := rows.loc[rows["in_training_set"].eq(True), "subject"].nunique():
        yield f"Of these, {overlap_count:,} were training subjects or their relatives, and were not scored."
    else:
        yield "None was recognised as one of its training subjects."
