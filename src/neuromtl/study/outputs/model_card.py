"""``model/model_card.md``: a description that is shared with a saved model.

It has no path and no subject ID, and no statistic of fewer than ``MIN_SHARED_GROUP_COUNT`` unrelated people.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from neuromtl.files import write_text
from neuromtl.statistics.findings import METRIC_NAMES, join_names
from neuromtl.statistics.results import Interval
from neuromtl.statistics.run_metrics import CohortSummary, InputSummary, Populations, RunMetrics
from neuromtl.statistics.serialization import from_json
from neuromtl.study.outputs import population_text
from neuromtl.study.outputs.model_files import FINGERPRINTS_FILE, WEIGHTS_FILE
from neuromtl.study.outputs.populations import MIN_SHARED_GROUP_COUNT
from neuromtl.study.run_folder import RunFolder, read_json
from neuromtl.tasks import Task

CARD_FILE = "model_card.md"
MEASURES = {
    "series": "time series of",
    "matrices": "correlations between",
    "both": "time series of, or correlations between,",
    "weights": "connection weights between",
}
OUTPUTS = {
    "binary": "the probability of being a case",
    "multiclass": "a probability for each class",
    "continuous": "a value in the target's unit",
}
VERDICTS = {"beats": "yes", "chance": "not shown", "mixed": "mixed evidence", "undefined": "undefined"}


def write_model_card(run: RunFolder) -> None:
    """Write ``model/model_card.md`` in the finished ``run``, unless it exists or the run has no saved model."""
    directory = run.path / "model"
    if (directory / CARD_FILE).exists() or not (directory / "model.json").is_file():
        return
    description = read_json(directory / "model.json")
    if description["format"] == 1:
        # The model.json of format 1 has other keys.
        return
    config = run.config()
    metrics = run.read_results()
    populations = from_json(Populations, description["populations"]) if description.get("populations") else None
    tasks = [Task(**task) for task in description["tasks"] if not task.get("auxiliary")]
    names = _escape(population_text.format_task_names(list(dict.fromkeys(task.name for task in tasks))))
    sections = {
        "Intended use and limits": _describe_use(config),
        "Inputs": _describe_inputs(description, populations, metrics),
        "Tasks": _describe_tasks(description, populations),
        "Training population": _describe_training(populations),
        "Scores": _describe_scores(run, config, metrics, tasks),
        "Pretraining": _describe_pretraining(populations),
        "What the files hold about subjects": _describe_files(description),
        "Loading the model": _describe_loading(description),
    }
    features = description["fits"][0]["features"]["name"]
    paragraphs = [
        f"# Model card: {names}",
        f"Saved by neuromtl {config['provenance']['versions']['neuromtl']}, with "
        f"`model={description['model']['name']}` and `features={features}`.",
    ]
    for heading, section in sections.items():
        paragraphs += [f"## {heading}", *section]
    write_text(directory / CARD_FILE, "\n\n".join(paragraphs) + "\n")


def _escape(text: str) -> str:
    """Return the user's ``text`` on one line, with a backslash before each character that Markdown interprets."""
    return re.sub(r"([\\`*_\[\]<>|&$~])", r"\\\1", " ".join(text.split()))


def _format_table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [headings, ["---"] * len(headings), *rows]
    return "\n".join(f"| {' | '.join(map(_escape, cells))} |" for cells in lines)


def _format_interval(interval: Interval | None) -> str:
    if interval is None or interval.value is None:
        return "-"
    limits = "" if interval.low is None else f" ({interval.low:.2f} to {interval.high:.2f})"
    return f"{interval.value:.2f}{limits}"


def _describe_use(config: dict[str, Any]) -> Iterator[str]:
    yield (
        "For research on people like the training population, with scans that are preprocessed in the same way. It is "
        "not a diagnostic device, and no decision about a person should be based on it."
    )
    yield (
        "At another site, or in another age range, predictions can be shifted and less accurate. Evaluate the model "
        "there on subjects with known targets first. Its predictions may partly reflect age, sex, motion or site."
    )
    if config.get("data", {}).get("name") in ("simulated", "synthetic"):
        yield "**These data are simulated, so the scores say nothing about real people.**"


def _format_input(summary: InputSummary) -> str:
    if summary.measure not in MEASURES:
        return f"a table of {summary.size:,} features"
    atlas = f"the atlas {_escape(summary.atlas)}" if summary.atlas else "an unnamed atlas"
    return f"{MEASURES[summary.measure]} {summary.size:,} regions of {atlas}"


def _list_metadata(description: dict[str, Any]) -> Iterator[str]:
    """Yield the covariates that the features of a model, or of its source models, read."""
    features = description["fits"][0]["features"]
    yield from (*features.get("confounds", ()), *features.get("covariates", ()))
    if features.get("combat"):
        yield from ("site", *features.get("keep", ()))
    for source in description.get("source_models", ()):
        yield from _list_metadata(source)


def _describe_inputs(
    description: dict[str, Any], populations: Populations | None, metrics: RunMetrics
) -> Iterator[str]:
    source = populations.training if populations else metrics.methods
    if source and source.inputs:
        yield "\n".join(
            f"{number}. The {_format_input(item).removeprefix('a ')}." for number, item in enumerate(source.inputs, 1)
        )
    yield "`model.json` lists the regions or features, in order."
    if metadata := list(dict.fromkeys(_list_metadata(description))):
        yield f"The features also read each subject's {_escape(join_names(metadata))}."
    if description.get("fallback"):
        yield "Scans without time series, or without a further input, get an edges-only model with other scores."


def _describe_tasks(description: dict[str, Any], populations: Populations | None) -> Iterator[str]:
    summaries = {task.name: task for task in populations.training.tasks} if populations else {}
    rows = {}
    for task in description["tasks"]:
        if task.get("auxiliary"):
            continue
        output = OUTPUTS[task["kind"]]
        if task.get("cases") and not task.get("label"):
            output += f" (coded {join_names(task['cases'], 'or')})"
        summary = summaries.get(task["name"])
        target = (
            population_text.format_target(summary, populations.training.subjects) if summary and populations else "-"
        )
        rows[task["name"]] = [task["name"], output, target]
    yield _format_table(["Task", "Output", "Training targets: counts, or mean (SD)"], rows.values())
    if auxiliary := list(dict.fromkeys(task["name"] for task in description["tasks"] if task.get("auxiliary"))):
        yield f"It was also trained on {_escape(join_names(auxiliary))}, which it does not return."


def _describe_training(populations: Populations | None) -> Iterator[str]:
    if populations is None or populations.training.subjects is None:
        yield "The release that trained this model did not record its population."
        return
    training = populations.training
    yield f"The model was trained on {population_text.format_cohort(training)}."
    yield _format_table(
        ["Variable", "Counts, or mean (SD)"],
        [
            ["Age", population_text.format_distribution(training.age, training.subjects)],
            ["Sex", population_text.format_counts(training.sexes)],
            [
                "Mean framewise displacement, mm",
                population_text.format_distribution(training.motion, training.subjects),
            ],
        ],
    )
    yield f"A dash marks a value that is unknown, or would describe fewer than {MIN_SHARED_GROUP_COUNT} people."


def _list_shareable_tasks(run: RunFolder) -> list[str]:
    """Return the tasks that ``run`` scored on at least ``MIN_SHARED_GROUP_COUNT`` unrelated people."""
    subjects = run.table("subjects.tsv").query("used")
    groups = dict(zip(subjects["subject"], subjects.get("group", subjects["subject"]), strict=True))
    tested: dict[str, set[Any]] = {}
    for rows in run.read_table_chunks("predictions.tsv", ["subject", "task", "target", "in_training_set"]):
        if "in_training_set" in rows:
            rows = rows[rows["in_training_set"].ne(True)]
        for task, subject_ids in rows.dropna(subset="target").groupby("task")["subject"]:
            tested.setdefault(str(task), set()).update(groups.get(subject) for subject in subject_ids.unique())
    return [task for task, members in tested.items() if len(members) >= MIN_SHARED_GROUP_COUNT]


def _describe_scores(run: RunFolder, config: dict[str, Any], metrics: RunMetrics, tasks: list[Task]) -> Iterator[str]:
    if "cv" not in config:
        yield (
            "The model was then recalibrated to new subjects, and its predictions and intervals apply to people like "
            "those. These scores were cross-validated among them."
        )
        if unchanged := list(dict.fromkeys(task.name for task in tasks if task.title not in metrics.recalibration)):
            yield f"This recalibration did not change {_escape(join_names(unchanged))}."
    elif config["cv"]["name"] == "holdout":
        yield "These scores are from one locked test set, on which the model was not trained."
    else:
        design = "leaving out one site at a time" if metrics.mean_over_sites else "cross-validation"
        yield f"These scores are from {design}. The saved model was then trained on all subjects."
    shareable = _list_shareable_tasks(run)
    rows = []
    for task, assessment in metrics.assessment.items():
        if task not in shareable:
            rows.append([task, *["-"] * 6])
            continue
        metric = ("mean " if assessment.classes else "") + METRIC_NAMES[assessment.metric]
        score = f"{metric} {_format_interval(assessment.primary_interval)}"
        baseline = _format_interval(assessment.covariates.score)
        gain = _format_interval(assessment.covariates.gain)
        verdict = VERDICTS.get(assessment.verdict or "", "-")
        error = _format_interval(assessment.intervals.get("mae"))
        rows.append([task, f"{metrics.targets[task].subjects:,}", score, verdict, error, baseline, gain])
    headings = ["Task", "Subjects", "Score", "Beats chance", "Mean absolute error", "Covariates alone", "Imaging adds"]
    columns = [index for index in range(len(headings)) if any(row[index] != "-" for row in rows)]
    if rows:
        yield _format_table([headings[index] for index in columns], [[row[index] for index in columns] for row in rows])
        yield "Parentheses hold 95% intervals."
    if any(assessment.p_holm is not None for assessment in metrics.assessment.values()):
        yield "Whether a task beats chance is corrected for the number of tasks (Holm); its interval is not."
    if not metrics.assessment.keys() <= set(shareable):
        yield f"Scores of fewer than {MIN_SHARED_GROUP_COUNT} unrelated people are omitted."
    used = dict.fromkeys(name for item in metrics.assessment.values() for name in item.covariates.used)
    if used:
        yield f"The covariates are {_escape(join_names(list(used)))}."


def _format_pretraining(summary: CohortSummary) -> str:
    tasks = _escape(population_text.format_task_names([task.name for task in summary.tasks]))
    inputs = "".join(f"; {_format_input(item)}" for item in summary.inputs)
    return f"- Trained to predict {tasks} in {population_text.format_cohort(summary)}{inputs}."


def _describe_pretraining(populations: Populations | None) -> Iterator[str]:
    if populations is None or populations.training.subjects is None:
        yield "Not recorded."
    elif populations.pretraining:
        yield "This model builds on earlier models, whose cohorts' terms of use apply too:"
        yield "\n".join(map(_format_pretraining, populations.pretraining))
    else:
        yield "No earlier neuromtl model was used."


def _list_individual_values(description: dict[str, Any]) -> Iterator[str]:
    """Yield a sentence for each part of the weights of a model, or of its source models, that holds individual data."""
    model = description["model"]
    features = description["fits"][0]["features"]
    if model.get("kernel", "linear") != "linear":
        yield "**Its kernel model holds training subjects' features.**"
    if "sklearn" in (model["name"], features["name"]):
        yield "**Its scikit-learn estimator may hold training subjects' features and targets.**"
    if features.get("span"):
        yield "**Its basis of features derives from individual scans.**"
    for source in description.get("source_models", ()):
        yield from _list_individual_values(source)


def _describe_files(description: dict[str, Any]) -> Iterator[str]:
    warnings = "".join(f" {sentence}" for sentence in dict.fromkeys(_list_individual_values(description)))
    yield (
        "- `model.json`: settings, counts, the means, SDs and rounded ranges of targets and numeric covariates, and "
        "the names of the sites and categories that the features read.\n"
        f"- `{WEIGHTS_FILE}`: learned weights and mean connectomes, with no formal guarantee of privacy.{warnings}\n"
        f"- `{FINGERPRINTS_FILE}`, if present: **a fingerprint of each scan used in training, pretraining or "
        "recalibration**, and digests of its ID and family. Someone who has a scan can tell whether it was used. "
        "Without this file the model predicts, but cannot recognise its training subjects or serve as `pretrained`."
    )
    yield "Share the files only as the cohort's terms allow."


def _describe_loading(description: dict[str, Any]) -> Iterator[str]:
    argument = option = ""
    if reference := description["model"].get("network"):
        name = str(reference).rpartition(":")[2]
        argument = f', network="my_file.py:{name}"'
        option = f" network=my_file.py:{name}"
        yield f"The code of the network `{name}` is not stored. Obtain it from the authors."
    yield "`MODEL` is the directory of this file. Loading runs no stored code."
    yield f'```python\nimport neuromtl\n\nneuromtl.load_model("MODEL"{argument}).predict("scan.tsv")\n```'
    yield f"```bash\npython evaluate.py run=MODEL{option} data=table data.table=new.tsv 'data.files=new/*.tsv'\n```"
