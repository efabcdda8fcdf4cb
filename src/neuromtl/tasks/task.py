"""A task, and the kinds that it can have."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from neuromtl.tasks.binary import Binary
from neuromtl.tasks.continuous import Continuous
from neuromtl.tasks.kind import Kind
from neuromtl.tasks.multiclass import Multiclass

KINDS: dict[str, Kind] = {kind: kind for kind in (Binary("binary"), Continuous("continuous"), Multiclass("multiclass"))}


@dataclass(frozen=True, init=False)
class Task:
    """One target column. A multiclass task is one ``Task`` per class, all with the same ``name``.

    Attributes:
        quantity: what is measured. Tasks with equal ``kind`` and ``quantity`` have the same unit, as age by sex does.
        cases, controls, outside: the table's values that mean a case, a control, and exclusion from the task.
        label: the class name in a multiclass task, and otherwise empty.
        auxiliary: whether the task is trained on and not scored.
    """

    name: str
    kind: Kind
    quantity: str = field(default="", compare=False)
    cases: tuple[str, ...] = field(default=(), compare=False, repr=False)
    controls: tuple[str, ...] = field(default=(), compare=False, repr=False)
    outside: tuple[str, ...] = field(default=(), compare=False, repr=False)
    label: str = field(default="", repr=False)
    auxiliary: bool = field(default=False, compare=False, repr=False)

    def __init__(
        self,
        name: str,
        kind: str,
        quantity: str = "",
        cases: Sequence[str] = (),
        controls: Sequence[str] = (),
        outside: Sequence[str] = (),
        label: str = "",
        auxiliary: bool = False,
    ) -> None:
        classes = {"cases": tuple(cases), "controls": tuple(controls), "outside": tuple(outside)}
        vars(self).update(name=name, kind=KINDS[kind], quantity=quantity, **classes, label=label, auxiliary=auxiliary)

    @property
    def title(self) -> str:
        """The display name of this target column: ``name``, or ``name: label`` for a class of a multiclass task."""
        return f"{self.name}: {self.label}" if self.label else self.name

    def describe(self) -> dict[str, Any]:
        """Return the constructor's keyword arguments as JSON values, with ``auxiliary`` only if it is true."""
        keys = {key: value for key, value in vars(self).items() if key != "auxiliary"}
        description = {key: list(value) if isinstance(value, tuple) else str(value) for key, value in keys.items()}
        return {**description, "auxiliary": True} if self.auxiliary else description


def group_by_kind(tasks: Sequence[Task]) -> Iterator[tuple[Kind, list[int]]]:
    """Yield each kind in ``tasks`` with the indices of its tasks."""
    for kind in dict.fromkeys(task.kind for task in tasks):
        yield kind, [index for index, task in enumerate(tasks) if task.kind == kind]


def group_by_name(tasks: Sequence[Task]) -> Iterator[tuple[Task, list[int]]]:
    """Yield a (task, indices into ``tasks``) pair per name: an index per class if multiclass, else a single index."""
    columns_by_name = defaultdict(list)
    for index, task in enumerate(tasks):
        columns_by_name[task.name].append(index)
    for columns in columns_by_name.values():
        task = tasks[columns[0]]
        yield replace(task, label="", cases=()) if task.label else task, columns


def apply_link(scores: Tensor, tasks: Sequence[Task], task: Tensor | None = None) -> Tensor:
    """Return probabilities for calibrated logits ``scores``, summing to 1 over classes. Continuous ones are unchanged.

    ``scores`` is ``[..., task]``, or ``[..., prediction]`` sorted by subject with ``task`` indexing ``tasks`` for each.
    """
    task = torch.arange(len(tasks)) if task is None else task
    predictions = scores.clone()
    for kind, columns in group_by_kind(tasks):
        mask = torch.isin(task, torch.tensor(columns)).to(scores.device)
        predictions[..., mask] = kind.apply_link(scores[..., mask])
    for named_task, columns in group_by_name(tasks):
        if named_task.kind.is_multiclass:
            mask = torch.isin(task, torch.tensor(columns)).to(scores.device)
            log_probabilities = torch.nn.functional.logsigmoid(scores[..., mask]).unflatten(-1, (-1, len(columns)))
            predictions[..., mask] = log_probabilities.softmax(-1).flatten(-2)
    return predictions
