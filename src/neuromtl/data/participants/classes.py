"""Checks that a task's classes mean the same in a new table as in a model's training table."""

from collections.abc import Iterable, Sequence

import numpy as np

from neuromtl.data.participants.sex import SEXES
from neuromtl.data.participants.tables import parse_cell, parse_label
from neuromtl.data.participants.task_keys import format_values
from neuromtl.errors import InputError
from neuromtl.tasks import Task

SEX_LABELS = {parse_label(word): "male" if male else "female" for word, male in SEXES.items()}


def check_sexes(trained: Task, new: Task, target: np.ndarray, male: np.ndarray) -> None:
    """Raise InputError if ``trained`` predicts sex, ``new`` uses other codes, and ``male`` does not confirm them.

    ``target`` holds the new task's labels and ``male`` the decoded sex column, both ``[subject]`` of 0, 1 or NaN.
    """
    sexes = set(SEX_LABELS.values())
    cases = _normalise_labels(trained.cases)
    if cases | _normalise_labels(trained.controls) != sexes or _normalise_labels((*new.cases, *new.controls)) <= sexes:
        return
    observed_mask = ~np.isnan(target + male)
    if not observed_mask.any() or (target != (male if "male" in cases else 1 - male))[observed_mask].any():
        raise InputError(
            f"The model's task {trained.name} predicts {format_values(trained.cases)}, and {format_values(new.cases)} "
            f"in column {new.quantity} is not known to mean that. Name the same cases as in training, and set data.sex "
            "to the column and data.male to its code for male."
        )


def check_classes(trained: Task, new: Task, declared: bool) -> None:
    """Raise InputError if task ``new`` is multiclass and ``trained`` is not, or swaps its cases and controls.

    A class that was not seen in training also raises, unless the user has listed the classes (``declared``).
    """
    if new.kind.is_multiclass and not trained.kind.is_multiclass:
        raise InputError(
            f"Column {new.quantity} holds classes such as {new.label}, but the model's task {trained.name} is "
            f"{trained.kind}. Set data.positive, or cases in data.tasks, to the values that mean a case."
        )
    cases = _normalise_labels(trained.cases)
    controls = _normalise_labels(trained.controls)
    prediction = format_values(trained.cases) + (
        f" against {format_values(trained.controls)}" if trained.controls else ""
    )
    swapped = [cell for cell in new.cases if _normalise_label(cell) in controls]
    swapped += [cell for cell in new.controls if _normalise_label(cell) in cases]
    # The same number in another column is another code.
    if new.quantity.casefold() != trained.quantity.casefold():
        swapped = [cell for cell in swapped if isinstance(parse_cell(cell), str)]
    if swapped:
        raise InputError(
            f"The model's task {trained.name} predicts {prediction}, but this table swaps case and control for "
            f"{format_values(swapped)}. Name the same cases as in training, or recode column {new.quantity}."
        )
    if declared or not cases:
        return
    trained_on = cases | controls | _normalise_labels(trained.outside)
    new_cells = [cell for cell in (*new.cases, *new.controls, *new.outside) if _normalise_label(cell) not in trained_on]
    # A model of format 1 names only its cases, and any one other class may be its controls.
    if new_cells and (controls or (len(_normalise_labels(new_cells)) > 1 and not new.cases)):
        raise InputError(
            f"Column {new.quantity} holds {format_values(new_cells)}, which the model's task {trained.name} was not "
            f"trained on: it predicts {prediction}. Set data.positive, or cases in data.tasks, to the case values."
        )


def match_classes(trained: Task, classes: Sequence[Task]) -> list[int]:
    """Return 1 for each of ``classes`` within the binary task ``trained``'s cases, -1 within its controls, else 0.

    A class that is named like ``trained`` is within its cases. All are 0 if no class is within its cases.
    """
    cases = _normalise_labels(trained.cases)
    controls = _normalise_labels(trained.controls)
    signs = []
    for task in classes:
        # The same number in another column is another code.
        is_same_column = task.quantity.casefold() == trained.quantity.casefold()
        versions = [
            _normalise_labels(cells)
            for cells in (task.cases, [task.label] * isinstance(parse_cell(task.label), str))
            if cells and (is_same_column or all(isinstance(parse_cell(cell), str) for cell in cells))
        ]
        is_case = task.label.casefold() == trained.name.casefold() or any(labels <= cases for labels in versions)
        signs.append(int(is_case) - any(labels <= controls for labels in versions))
    return signs if 1 in signs else [0] * len(classes)


def _normalise_labels(cells: Iterable[str]) -> set[str | None]:
    return set(map(_normalise_label, cells))


def _normalise_label(cell: str) -> str | None:
    label = parse_label(cell)
    return SEX_LABELS.get(label, label)
