"""What a run records about each checklist item. An item that it cannot answer has no entry."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from neuromtl.report.reading import Run
from neuromtl.report.sections import cohorts, inputs, methods
from neuromtl.report.tables import METRIC_LABELS, format_interval
from neuromtl.statistics.findings import METRIC_NAMES, join_names
from neuromtl.study.outputs.model_card import CARD_FILE
from neuromtl.study.outputs.population_text import MAX_NAMED_TASKS, format_cohort


class Answer(NamedTuple):
    """The ``text`` for the item ``number``, and the headings of the report's sections that have the details."""

    number: str
    text: str
    sections: tuple[str, ...] = ()


def collect_answers(run: Run) -> dict[str, Answer]:
    """Return the answers of a training run or a scored evaluation, by item number."""
    answers = [*_describe_data(run), *_describe_results(run), *_describe_test_set(run)]
    answers += _describe_development(run) if "cv" in run.config else _describe_evaluation(run)
    return {answer.number: answer for answer in answers if answer.text}


def _join_tasks(phrases: Iterable[str]) -> str:
    """Return the first ``MAX_NAMED_TASKS`` of ``phrases``, which has one for each task, as a sentence."""
    items = list(phrases)
    suffix = f"; and {len(items) - MAX_NAMED_TASKS} more" if len(items) > MAX_NAMED_TASKS else ""
    return f"{'; '.join(items[:MAX_NAMED_TASKS])}{suffix}." if items else ""


def _describe_data(run: Run) -> Iterator[Answer]:
    data = run.config.get("data", {})
    summary = cohorts.summarise_subjects(run)
    subjects = run.read_table("subjects.tsv", ["used", "dead_regions"])
    yield Answer("5a", f"{format_cohort(summary)}.", ("Methods",))
    yield Answer("6a", f"{summary.sites} sites." if (summary.sites or 0) > 1 else "", ("Sites",))
    keys = ("query", "max_motion", "min_minutes", "min_volumes")
    filters = "; ".join(f"data.{key}={data[key]}" for key in keys if data.get(key) is not None)
    yield Answer("6b", filters and f"The run selected subjects by {filters}.", ("Subjects",))
    yield Answer("7", "The run's exclusions, and its notes on reading the scans, are listed.", ("Subjects",))
    yield Answer("8a", _join_tasks(f"{task.name} ({task.kind})" for task in run.tasks), ("Demographics",))
    if summaries := cohorts.list_inputs(run):
        sentences = [
            *inputs.describe_measures(summaries, data, methods.reads_series(run)),
            *cohorts.describe_pipelines(data),
        ]
        yield Answer("9b", " ".join(sentences), ("Methods",))
    yield Answer("10", f"Subjects used: {summary.subjects:,}. The run made no sample size calculation.")
    missing = "A subject without a target was not scored on it."
    if "dead_regions" in subjects:
        missing += f" Subjects with a region without signal: {subjects.query('used')['dead_regions'].gt(0).sum():,}."
    yield Answer("11", missing, ("Subjects",))
    excluded_count = len(subjects) - subjects["used"].sum()
    yield Answer(
        "20a", f"Listed: {len(subjects):,}. Excluded: {excluded_count:,}. Used: {summary.subjects:,}.", ("Subjects",)
    )
    if (run.directory.path / "demographics.tsv").is_file():
        yield Answer("20b", "Counts, and any known age, sex and motion, are in demographics.tsv.", ("Demographics",))
    version = run.config["provenance"]["versions"]["neuromtl"]
    yield Answer("18f", f"neuromtl {version}. config.yaml has the settings and library versions.", ("Methods",))


def _describe_results(run: Run) -> Iterator[Answer]:
    metrics = run.metrics
    assessments = metrics.assessment
    counts = _join_tasks(
        f"{target.subjects:,} for {task}" + ("" if target.cases is None else f" ({target.cases:,} cases)")
        for task, target in metrics.targets.items()
    )
    folds = " folds.tsv has each training set." if (run.directory.path / "folds.tsv").is_file() else ""
    yield Answer("21", f"Scored: {counts}{folds}", ("Scores",))
    names = dict.fromkeys(METRIC_LABELS[name] for scores in metrics.tasks.values() for name in scores)
    has_classes = any(task.kind.is_classification for task in run.tasks)
    plots = "ROC and calibration curves" if has_classes else "plots of predicted against true values"
    yield Answer("12e", f"{', '.join(names)}; {plots}.", ("Scores", "Predictions"))
    scores = _join_tasks(
        f"{task}, {'mean ' if item.classes else ''}{METRIC_NAMES[item.metric]} {format_interval(item.primary_interval)}"
        for task, item in assessments.items()
    )
    yield Answer("23a", scores and f"With 95% intervals: {scores}", ("Result", "Scores", "Subgroups"))
    if columns := list(next(iter(metrics.subgroups.values()), ())):
        yield Answer("14", f"Scores were compared by {join_names(columns)}.", ("Subgroups",))
    else:
        yield Answer("14", "Scores were not compared between demographic groups; subgroups=[sex,age] does that.")
    if any(item.within_site for item in assessments.values()):
        handling = "Scores were also computed within sites, and for each site."
        if metrics.mean_over_sites:
            handling = "Each site was left out in turn, and scores are means over sites."
        if run.config.get("features", {}).get("combat"):
            handling += " Features were harmonised with ComBat."
        yield Answer("12d", handling, ("Scores", "Sites"))
        yield Answer("23b", "sites.tsv has each site's scores.", ("Sites",))
    warning_count = sum(finding.warning for item in assessments.values() for finding in item.findings)
    if warning_count := warning_count + len(run.directory.list_warnings()):
        yield Answer("26", f"Warnings that the run raised: {warning_count}.", ("Result",))


def _describe_test_set(run: Run) -> Iterator[Answer]:
    populations = run.metrics.populations
    if populations and populations.test and populations.training.subjects is not None:
        text = f"Training: {format_cohort(populations.training)}. Test: {format_cohort(populations.test)}."
        yield Answer("16", text, ("Demographics",))
        yield Answer("20c", "The targets, and any known age, sex and motion, are compared.", ("Demographics",))
    elif run.config.get("cv", {}).get("name") not in (None, "holdout"):
        yield Answer("16", "Training and test sets were folds of one cohort. There was no external test set.")
        yield Answer("20c", "Cross-validation has no separate test cohort to compare.")
    if run.config.get("recalibrate"):
        yield Answer("12f", "The model was recalibrated to these subjects.", ("Methods",))
        yield Answer("24", "model/ holds the recalibrated model.", ("Scores",))
    else:
        yield Answer("12f", "The model was not updated from its test results.")
        yield Answer("24", "None: the model was not updated.")


def _describe_development(run: Run) -> Iterator[Answer]:
    config = run.config
    yield Answer(
        "4", f"Developing a model of {cohorts.format_targets(run)}, and testing it within the cohort.", ("Result",)
    )
    yield Answer("12a", " ".join(methods.describe_splits(run)), ("Methods",))
    yield Answer("12b", f"features={config['features']['name']}, as the methods describe.", ("Methods",))
    sentences = [
        next(methods.describe_model(config)),
        *methods.describe_tuning(run),
        *cohorts.describe_pretraining(run),
    ]
    yield Answer("12c", " ".join(sentences), ("Methods", "Training"))
    yield Answer("12g", "Each scored prediction came from a model that was not trained on that subject.", ("Methods",))
    if any(task.kind.is_classification for task in run.tasks):
        is_balanced = config["class_weight"] == "balanced"
        weighting = "Classes were weighted equally" if is_balanced else "The run applied no class weights"
        yield Answer("13", f"{weighting} (class_weight={config['class_weight']}).", ("Methods",))
    else:
        yield Answer("13", "Every scored target is continuous.")
    outputs = dict.fromkeys(
        "Probabilities." if task.kind.is_classification else "Values in the target's unit." for task in run.tasks
    )
    yield Answer("15", " ".join([*outputs, *methods.describe_threshold(run)]), ("Predictions",))
    if (run.directory.path / "model" / "model.json").is_file():
        has_card = (run.directory.path / "model" / CARD_FILE).is_file()
        yield Answer("22", "model/ holds it" + (f", and {CARD_FILE} there shows how to load it." if has_card else "."))


def _describe_evaluation(run: Run) -> Iterator[Answer]:
    yield Answer("4", f"Evaluating a saved model of {cohorts.format_targets(run)}.", ("Result",))
    yield Answer("12g", " ".join(cohorts.describe_evaluated_model(run)), ("Methods",))
    yield Answer("13", "The evaluation did not resample any class.")
