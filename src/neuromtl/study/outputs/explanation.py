"""The tables of ``SavedModel.explain``: what each edge and each other term adds to a subject's score."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from neuromtl.features.log_views import EDGES
from neuromtl.statistics.networks import find_network_pairs
from neuromtl.study.outputs.attribution import Attribution, Term
from neuromtl.study.outputs.model_inputs import InputSpecification

#: The columns of each table between ``task`` and ``contribution``.
LABEL_COLUMNS = {
    "terms": ("input", "term"),
    "edges": ("input", "region_1", "region_2"),
    "networks": ("input", "network_1", "network_2"),
    "features": ("input", "term", "feature"),
}


@dataclass(frozen=True, repr=False)
class Explanation:
    """Contributions to each subject's scores, relative to the mean training subject.

    Every table starts with ``subject`` and ``task``. A score is in the target's unit, or is a class's calibrated logit.
    ``input`` counts from 1.

    Attributes:
        scores: the ``prediction``, its ``score``, the mean training subject's score (``baseline``), and the
            ``remainder``: the score minus the baseline and all ``terms``. That is 0 for a linear model.
        terms: the total ``contribution`` of each ``input`` and ``term``: ``edges``, a view by region such as
            ``amplitude``, tabular ``features``, a covariate, or a pretrained model's prediction.
        edges: the largest contributions of each input's edges, with ``region_1`` and ``region_2``.
        networks: the summed contribution of all edges between ``network_1`` and ``network_2``, for inputs whose
            regions have networks.
        features: the largest contributions within each view by region and each tabular input. ``feature`` names the
            region or column.
    """

    scores: pd.DataFrame
    terms: pd.DataFrame
    edges: pd.DataFrame
    networks: pd.DataFrame
    features: pd.DataFrame

    def __repr__(self) -> str:
        return "Explanation: " + ", ".join(f"{name} ({len(table):,} rows)" for name, table in vars(self).items())


def combine_attributions(
    parts: Iterable[tuple[Attribution, Tensor]], calibration: Tensor, task_indices: Tensor
) -> Attribution:
    """Return the sum of ``parts`` with their ``[task]`` weights, after the ``[task, 2]`` slope and intercept.

    The terms of ``parts`` are those of the tasks at ``task_indices``, and are overwritten.
    """
    slope, intercept = calibration.double().T
    scores = baseline = intercept
    terms: dict[Term, Tensor] = {}
    for part, weights in parts:
        factors = weights * slope
        scores = scores + part.scores * factors
        baseline = baseline + part.baseline * factors
        for term, values in part.terms.items():
            values.mul_(factors[task_indices, None])
            terms[term] = terms[term].add_(values) if term in terms else values
    return Attribution(scores, baseline, terms)


class ExplanationBuilder:
    """Collects the tables of batches of subjects, keeping ``max_rows`` edges or features per subject, task and term.

    Labels are stored as integer codes until the tables are built.
    """

    def __init__(
        self, subjects: pd.Series, tasks: Sequence[str], inputs: Sequence[InputSpecification], max_rows: int | None
    ) -> None:
        self.subjects = subjects
        self.tasks = tasks
        self.inputs = inputs
        self.max_rows = max_rows
        self.network_pairs = [find_network_pairs(item.regions) for item in inputs]
        self.endpoints = [item.regions.get_edge_endpoints() if item.regions else () for item in inputs]
        self.label_codes: dict[Any, int] = {}
        self.batches: dict[str, list[dict[str, np.ndarray]]] = defaultdict(list)

    def add_batch(self, rows: np.ndarray, attribution: Attribution, predictions: np.ndarray) -> None:
        """Add the subjects at the indices ``rows``. ``attribution`` and ``predictions`` have only ``self.tasks``."""
        scores, baseline, terms = attribution
        remainder = scores - baseline - sum(values.sum(-1) for values in terms.values())
        columns = {"prediction": predictions, "score": scores, "baseline": baseline, "remainder": remainder}
        self._add_rows("scores", rows, {name: np.asarray(values)[..., None] for name, values in columns.items()})
        for term, values in terms.items():
            number = np.int8(0 if term.input is None else term.input + 1)
            for name, labels, contributions in self._split_term(term, values):
                self._add_rows(name, rows, {"input": number, **labels, "contribution": contributions.numpy()})

    def _encode_labels(self, labels: Iterable[Any]) -> np.ndarray:
        return np.array([self.label_codes.setdefault(label, len(self.label_codes)) for label in labels], np.int32)

    def _split_term(self, term: Term, values: Tensor) -> Iterator[tuple[str, dict[str, np.ndarray], Tensor]]:
        """Yield the name, label codes and ``[subject, task, row]`` contributions of each table that has ``term``."""
        term_code = self._encode_labels([term.name])
        yield "terms", {"term": term_code}, values.sum(-1, keepdim=True)
        if term.input is None:
            return
        specification = self.inputs[term.input]
        regions = specification.regions
        order = values.abs().topk(min(self.max_rows or values.shape[-1], values.shape[-1])).indices
        largest = values.gather(-1, order)
        codes = self._encode_labels(
            regions.display_names if regions else specification.columns or range(values.shape[-1])
        )
        if regions is None or term.name != EDGES:
            yield "features", {"term": term_code, "feature": codes[order.numpy()]}, largest
            return
        first, second = (codes[ends[order.numpy()]] for ends in self.endpoints[term.input])
        yield "edges", {"region_1": first, "region_2": second}, largest
        if pairs := self.network_pairs[term.input]:
            sums = values.new_zeros(*values.shape[:2], len(pairs.first))
            sums.scatter_add_(-1, torch.from_numpy(pairs.pair_indices).expand_as(values), values)
            first, second = (self._encode_labels(names.tolist()) for names in (pairs.first, pairs.second))
            yield "networks", {"network_1": first, "network_2": second}, sums

    def _add_rows(self, name: str, rows: np.ndarray, columns: dict[str, Any]) -> None:
        """Append to the table ``name`` the ``columns``, which broadcast to ``[subject, task, row]``."""
        tasks = np.arange(len(self.tasks), dtype=np.int32)
        columns = {"subject": rows.astype(np.int32)[:, None, None], "task": tasks[:, None], **columns}
        self.batches[name].append(
            dict(zip(columns, map(np.ravel, np.broadcast_arrays(*columns.values())), strict=True))
        )

    def build_explanation(self) -> Explanation:
        return Explanation(**{name: self._join_batches(name) for name in ("scores", *LABEL_COLUMNS)})

    def _join_batches(self, name: str) -> pd.DataFrame:
        batches = self.batches.pop(name, [])
        if not batches:
            return pd.DataFrame(columns=["subject", "task", *LABEL_COLUMNS[name], "contribution"])
        arrays = {key: np.concatenate([batch.pop(key) for batch in batches]) for key in list(batches[0])}
        order = np.lexsort([arrays["task"], arrays["subject"]])
        columns: dict[str, Any] = {key: arrays.pop(key)[order] for key in list(arrays)}
        subject_codes, subjects = self.subjects.factorize()
        columns["subject"] = pd.Categorical.from_codes(subject_codes[columns["subject"]], subjects)
        columns["task"] = pd.Categorical.from_codes(columns["task"], pd.Index(self.tasks))
        labels = list(self.label_codes)
        for key in LABEL_COLUMNS.get(name, ()):
            if key == "input":
                columns[key] = pd.arrays.IntegerArray(columns[key], mask=columns[key] == 0)
            else:
                codes, used_codes = pd.factorize(columns[key], sort=True)
                columns[key] = pd.Categorical.from_codes(codes, pd.Index([labels[code] for code in used_codes]))
        return pd.DataFrame(columns, copy=False)
