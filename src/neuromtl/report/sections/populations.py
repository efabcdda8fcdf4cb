"""The demographics and targets of a test set, beside those of the model's training set."""

import math
from collections.abc import Iterator

from neuromtl.report.blocks import Block, Note, Table
from neuromtl.statistics.run_metrics import CohortSummary, Distribution, Populations
from neuromtl.study.outputs.population_text import format_distribution

#: A cell's text, and the distribution that it shows.
Cell = tuple[str, Distribution | None]
EMPTY_CELL: Cell = ("-", None)


def compare_training_and_test_sets(populations: Populations | None) -> Iterator[Block]:
    if populations is None or populations.test is None:
        return
    if populations.training.subjects is None:
        yield Note("The model is from an earlier release, which stored no demographics of its training set.")
        return
    task_names = [task.name for task in populations.test.tasks]
    training, test = (_create_cells(summary, task_names) for summary in (populations.training, populations.test))
    rows = []
    for key, (test_text, test_values) in test.items():
        training_text, training_values = training.get(key, EMPTY_CELL)
        if (training_text, test_text) != ("-", "-"):
            rows.append([key[1], training_text, test_text, _format_difference(training_values, test_values)])
    yield Table(["", "Training set", "Test set", "SMD"], rows)
    yield Note(
        "SMD, the standardised mean difference, is test minus training, over the root of their average variance. "
        "A dash marks a value that is unknown, or would describe too few people."
    )


def _create_cells(summary: CohortSummary, task_names: list[str]) -> dict[tuple[str, str], Cell]:
    """Return the column of ``summary``, keyed by task name ("" for demographics) and row label."""

    def describe_values(values: Distribution | None) -> Cell:
        return format_distribution(values, summary.subjects), values

    cells: dict[tuple[str, str], Cell] = {
        ("", "Subjects"): (f"{summary.subjects:,}", None),
        ("", "Sites"): (f"{summary.sites:,}", None),
        ("", "Age"): describe_values(summary.age),
        ("", "Male"): _describe_proportion(summary.sexes, "male") if summary.sexes else EMPTY_CELL,
        ("", "Mean FD, mm"): describe_values(summary.motion),
    }
    for task in summary.tasks:
        if task.name not in task_names:
            continue
        if task.classes:
            for label in task.classes:
                if label != "controls" or len(task.classes) > 2:
                    cells[task.name, f"{task.name}: {label}"] = _describe_proportion(task.classes, label)
        elif task.target != summary.age or task.name.casefold() != "age":
            cells[task.name, task.name] = describe_values(task.target)
    return cells


def _describe_proportion(counts: dict[str, int], name: str) -> Cell:
    total = sum(counts.values())
    proportion = counts[name] / total
    values = Distribution(total, proportion, math.sqrt(proportion * (1 - proportion)))
    return f"{counts[name]:,} ({proportion:.0%})", values


def _format_difference(training: Distribution | None, test: Distribution | None) -> str:
    if training is None or test is None or not (training.sd or test.sd):
        return ""
    return f"{(test.mean - training.mean) / math.sqrt((training.sd**2 + test.sd**2) / 2):+z.2f}"
