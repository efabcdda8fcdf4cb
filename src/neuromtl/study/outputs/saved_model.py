"""A run's final model: the state that is required to predict new subjects, without executable code."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from neuromtl.data.assembly.alignment import is_mapped, map_edges_to_regions, match_regions
from neuromtl.data.checks.overlap import TrainingScans
from neuromtl.data.checks.resemblance import MeanConnectomes
from neuromtl.data.cohort import SCANS, Cohort, Input
from neuromtl.data.participants.classes import check_classes
from neuromtl.data.regions.atlas import Regions
from neuromtl.data.tabular_features import check_feature_limits, select_feature_columns
from neuromtl.errors import InputError
from neuromtl.features.base import Features
from neuromtl.features.combat import ComBat
from neuromtl.features.covariates import get_unknown_value_warnings
from neuromtl.features.pipeline import get_prediction_warnings, get_required_metadata
from neuromtl.fits import State
from neuromtl.models.base import Model
from neuromtl.statistics.conformal import create_intervals
from neuromtl.statistics.run_metrics import Populations
from neuromtl.study.fitting.calibration import convert_to_predictions
from neuromtl.study.outputs.attribution import Attribution, FitExplainer, attribute_sources
from neuromtl.study.outputs.explanation import Explanation, ExplanationBuilder, combine_attributions
from neuromtl.study.outputs.model_inputs import InputSpecification, read_inputs
from neuromtl.study.outputs.subject_metadata import decode_metadata, list_covariate_kinds, match_metadata
from neuromtl.study.outputs.value_ranges import ValueRange, check_range
from neuromtl.tasks import Task, apply_link, group_by_name

DISSIMILAR_SCAN_REASON = "looks nothing like the model's training scans"
#: Predictions are computed in batches of at most this many input values.
MAX_BATCH_VALUE_COUNT = 1 << 24
#: A larger fraction of dissimilar scans indicates an error in the whole cohort, not in single scans.
MAX_DISSIMILAR_FRACTION = 0.1
#: Keyed by whether a connectome holds connection weights.
CONNECTOME_TYPES = {False: "correlations", True: "connection weights"}


@dataclass(frozen=True, repr=False)
class SavedModel:
    """A run's final model, with its fitted features and what it needs to validate and predict new scans.

    Attributes:
        feature_count: the number of edges or tabular features in the first input.
        fits: the fits whose scores are averaged. Each has the keys ``features`` (the pipeline's settings),
            ``learned`` (its fitted state), ``state`` (the model's state), ``share`` (``[task]``, the fit's weight)
            and, since format 4, ``feature_mean`` (the training mean of the model's input).
        calibration: ``[task, 2]``, the slope and intercept from a binary task's score to its logit.
        thresholds: ``[task]``, the probability above which a subject is classified as a case.
        data: the ``data`` settings of the training cohort, which are the defaults for reading a new table.
        populations: aggregates of the training and pretraining cohorts, if they were recorded.
        fingerprints: identify the scans of each training and pretraining cohort; None if their file was removed.
        has_connection_weights: whether the first input holds connection weights instead of correlations.
        mean_connectomes: the mean training connectomes of the first input, if they were recorded.
        fallback: the ``fits`` and ``calibration`` of an edges-only model, for scans without time series or an input.
        secondary_inputs: the inputs after the first.
        source_models: the pretrained models whose predictions contribute to this model's scores.
        skill: ``[task, 2]``, the slope of targets on held-out predictions and those predictions' SD, for a later run.
        coverage, margins: the level of prediction intervals, and their ``[task]`` conformal margins (NaN if none).
        target_ranges: the training distribution of each continuous task, by title.
        feature_limits: for each tabular input, the accepted range of values.
        metadata_ranges: the training distributions of age and motion.
    """

    model: Model
    tasks: tuple[Task, ...]
    regions: Regions | None
    feature_count: int
    fits: list[State]
    calibration: Tensor
    thresholds: Tensor
    data: dict[str, Any]
    fingerprints: list[TrainingScans] | None
    has_connection_weights: bool = False
    mean_connectomes: MeanConnectomes | None = None
    fallback: State | None = None
    secondary_inputs: tuple[InputSpecification, ...] = ()
    source_models: tuple["SavedModel", ...] = ()
    populations: Populations | None = None
    skill: Tensor | None = None
    coverage: float = 0.9
    margins: Tensor | None = None
    target_ranges: dict[str, ValueRange] = field(default_factory=dict)
    metadata_ranges: dict[str, ValueRange] = field(default_factory=dict)
    feature_limits: Sequence[Tensor | None] = ()

    @property
    def scored_tasks(self) -> tuple[Task, ...]:
        """The tasks that ``predict`` returns: those that are not auxiliary."""
        return tuple(task for task in self.tasks if not task.auxiliary)

    def __repr__(self) -> str:
        tasks = ", ".join(f"{task.name} ({task.kind})" for task, _ in group_by_name(self.scored_tasks))
        inputs = [item.regions.title if item.regions else f"{item.feature_count:,} features" for item in self._inputs]
        network = self.model.describe_for_storage().get("network")
        model = f"{self.model.name} ({network})" if network else self.model.name
        return (
            f"SavedModel: model={model}, features={self.features.name}\n  Tasks: {tasks}\n  Inputs: {'; '.join(inputs)}"
        )

    def predict(self, scans: Any, *, intervals: bool = False, **options: Any) -> pd.DataFrame:
        """Return a ``[scan, task]`` table of probabilities, or of values in the target's unit.

        ``scans`` is one or several files, arrays or DataFrames, each a time series or a connectivity matrix.
        ``intervals`` adds the columns ``TASK_lower`` and ``TASK_upper``, or ``TASK_set`` for classes.
        ``options`` are those of ``read_scans``, such as ``inputs``, ``facts`` and ``region_names``.
        """
        cohort = self.read_scans(scans, **options)
        names = [task.title for task in self.tasks]
        table = pd.DataFrame(self.predict_cohort(cohort), pd.Index(cohort.subjects["subject"]), names)
        columns = self._create_interval_columns(table.to_numpy(), cohort) if intervals else {}
        return table[[task.title for task in self.scored_tasks]].assign(**columns)

    def explain(
        self, scans: Any, *, tasks: Sequence[str] | None = None, max_rows: int | None = 100, **options: Any
    ) -> Explanation:
        """Return what each edge, pair of networks and other term adds to each scan's score.

        Args:
            scans: as for ``predict``.
            tasks: the columns of ``predict`` to explain; by default all.
            max_rows: the number of largest edges, regions or tabular features to list for each scan, task and term.
                None lists all. Sums always include all of them.
            **options: as for ``predict``.
        """
        titles = [task.title for task in self.scored_tasks]
        selected = titles if tasks is None else list(dict.fromkeys([tasks] if isinstance(tasks, str) else tasks))
        if not selected or set(selected) - set(titles):
            raise InputError(f"tasks={tasks!r} is invalid; expected some of {titles}.")
        if max_rows is not None and not (isinstance(max_rows, int | np.integer) and max_rows > 0):
            raise InputError(f"max_rows={max_rows!r} is invalid; expected a positive integer, or None for all rows.")
        cohort = self.read_scans(scans, **options)
        indices = torch.tensor([[task.title for task in self.tasks].index(title) for title in selected])
        builder = ExplanationBuilder(cohort.subjects["subject"], selected, self._inputs, max_rows)
        # Contributions take several arrays of this size for each task.
        value_count = 8 * len(selected) * sum(item.feature_count for item in self._inputs)
        for rows, batch, fits, calibration in self._iterate_batches(cohort, value_count):
            scores, baseline, terms = combine_attributions(
                self._attribute_fits(batch, fits, indices), calibration, indices
            )
            predictions = apply_link(scores, self.tasks)[:, indices].numpy()
            builder.add_batch(rows, Attribution(scores[:, indices], baseline[indices], terms), predictions)
        return builder.build_explanation()

    def _attribute_fits(
        self, cohort: Cohort, fits: list[State], task_indices: Tensor
    ) -> Iterator[tuple[Attribution, Tensor]]:
        """Yield each part of the scores of the tasks at ``task_indices``, with its ``[task]`` weight."""
        # The probability of a class also depends on the scores of its task's other classes.
        task_names = {self.tasks[index].name for index in task_indices.tolist()}
        required_mask = torch.tensor([task.name in task_names for task in self.tasks])
        previous_key = None
        for fit in fits:
            if (key := _create_identity_key([fit["features"], fit["learned"]])) != previous_key:
                explainer = FitExplainer(self.model, fit, cohort)
                previous_key = key
            if fit["share"][required_mask].any():
                yield explainer.attribute_scores(fit, task_indices), fit["share"]
        if self.source_models:
            predictions = predict_sources(self.source_models, cohort)
            sources = enumerate(self.source_models, 1)
            names = [f"pretrained {number}: {task.title}" for number, source in sources for task in source.tasks]
            for fit in fits:
                yield attribute_sources(fit, predictions, names, task_indices), fit["share"]

    def read_scans(
        self,
        scans: Any,
        *,
        inputs: Sequence[Any] = (),
        region_names: Sequence[str] | None = None,
        facts: Mapping[str, Any] | None = None,
        check_resemblance: bool = True,
        check_ranges: bool = True,
        **reading: Any,
    ) -> Cohort:
        """Return ``scans`` as a validated cohort in this model's regions, and warn of what the model lacks.

        Args:
            scans: one or several files, arrays or DataFrames, each a time series or a connectivity matrix.
            inputs: the model's additional inputs in their training order, each in the form of ``scans`` or a
                dictionary such as ``{"scans": counts, "weights": True}`` or ``{"features": thickness}``. Their
                subjects are in the order of ``scans``.
            region_names: for scans that do not name their regions and are not in the model's order.
            facts: ``site``, ``cohort``, ``age``, ``sex`` (``"M"``, ``"F"``, or 1 for male and 0 for female),
                ``motion`` or another covariate, one value or one for each scan, for a model whose features use them.
            check_resemblance: refuse scans that do not resemble the training scans.
            check_ranges: refuse an age or motion far outside the training range.
            reading: ``layout``, ``orientation``, ``fisher_z``, ``weights``, ``variable``, ``triangle``,
                ``region_columns``, ``keep_columns`` or ``symmetrize``, as for ``data=table``.
        """
        cohort = read_inputs(self._inputs, self.data, scans, {"region_names": region_names, **reading}, inputs)
        cohort = self.match_cohort(cohort)
        if check_resemblance and (dissimilar_mask := self.find_dissimilar_scans(cohort)).any():
            subject_id = cohort.subjects["subject"][dissimilar_mask].iloc[0]
            raise InputError(f"{subject_id} {DISSIMILAR_SCAN_REASON}. Check its regions' atlas and order.")
        if check_ranges:
            check_feature_limits(cohort, self.feature_limits)
        if facts is not None:
            subjects = decode_metadata(
                facts, cohort.subjects, self.data, self._list_covariate_kinds(), self.fits[0]["learned"]
            )
            cohort = self._match_labels(replace(cohort, subjects=subjects))
            if check_ranges:
                self.check_metadata(cohort, set(subjects.columns))
        for message in self.list_warnings(cohort):
            warnings.warn(message, stacklevel=3)
        return cohort

    def match_cohort(self, cohort: Cohort, by_position: bool = False) -> Cohort:
        """Return ``cohort`` in this model's regions, without the inputs that the model does not use.

        ``by_position`` maps another atlas's regions by spatial location. Incompatible scans raise ``InputError``.
        """
        inputs = {}
        subject_tables = []
        for index, (name, expected) in enumerate(zip(cohort.inputs, self._inputs, strict=False)):
            single_input_cohort = replace(cohort, inputs={name: cohort.inputs[name]})
            if index == 0:
                matched = self._match_input(single_input_cohort, expected, by_position)
            else:
                matched = self._match_secondary_input(single_input_cohort, expected, by_position, index + 1)
            inputs[name] = matched.primary_input
            cohort = replace(cohort, notes=matched.notes)
            subject_tables.append(matched.subjects)
        return self._match_labels(replace(cohort, inputs=inputs, subjects=subject_tables[0]))

    def _match_labels(self, cohort: Cohort) -> Cohort:
        return match_metadata(cohort, self.features, self.fits[0]["learned"], self.data)

    def _list_covariate_kinds(self) -> dict[str, str]:
        kinds = {entry: kind for model in self.source_models for entry, kind in model._list_covariate_kinds().items()}
        return kinds | list_covariate_kinds(self.features, self.fits[0]["learned"])

    def get_used_metadata(self, cohort: Cohort) -> set[str]:
        """Return the names of the metadata, such as age, that affect predictions for a ``match_cohort`` result."""
        return {name for model, matched in self.iterate_models(cohort) for name in model._get_feature_metadata(matched)}

    def _get_feature_metadata(self, cohort: Cohort) -> set[str]:
        features = self.features
        if features.combat and ComBat.count_unharmonized_subjects(
            self.fits[0]["learned"][ComBat.name], cohort.subjects
        ) == len(cohort):
            features = features.model_copy(update={"keep": ()})
        return get_required_metadata(features)

    def iterate_models(self, cohort: Cohort) -> Iterator[tuple["SavedModel", Cohort]]:
        """Yield this model and all its source models, each with ``cohort``'s metadata as that model reads it."""
        cohort = self._match_labels(cohort)
        yield self, cohort
        for source in self.source_models:
            yield from source.iterate_models(cohort)

    def list_imputation_warnings(self, cohort: Cohort) -> list[str]:
        """Return a warning for each covariate that this model or a source model uses and ``cohort`` lacks."""
        return [
            message
            for model, matched in self.iterate_models(cohort)
            for message in get_unknown_value_warnings(
                model.fits[0]["learned"], model._get_feature_metadata(matched), matched.subjects
            )
        ]

    def check_metadata(self, cohort: Cohort, names: set[str]) -> None:
        """Raise ``InputError`` if age or motion is in ``names`` and has a value far outside its training range."""
        subjects = cohort.subjects
        for name in sorted(names & self.metadata_ranges.keys() & set(subjects.columns)):
            values = subjects[name].to_numpy(float)
            check_range(name, values, subjects["subject"].to_numpy(), self.metadata_ranges[name])

    def _match_input(self, cohort: Cohort, expected: InputSpecification, by_position: bool) -> Cohort:
        if expected.regions is None:
            cohort = replace(cohort, inputs={SCANS: select_feature_columns(cohort.primary_input, expected.columns)})
            if cohort.edges.shape[1:] != (expected.feature_count,):
                count = expected.feature_count
                raise InputError(f"The model takes {count} features per row; the data has shape {cohort.edges.shape}.")
            return cohort.replace_input(regions=None)
        if cohort.weights != expected.weights:
            raise InputError(
                f"The model takes {CONNECTOME_TYPES[expected.weights]}, and these scans hold "
                f"{CONNECTOME_TYPES[cohort.weights]}. Pass scans of the expected type, or correct data.weights."
            )
        return match_regions(cohort, expected.regions, by_position, self.features.describe_edges().needs_same_regions)

    def _match_secondary_input(
        self, cohort: Cohort, expected: InputSpecification, by_position: bool, number: int
    ) -> Cohort:
        actual_type = _describe_input_type(cohort.primary_input)
        expected_type = _describe_input_type(expected)
        remedy = "Set data.inputs to the model's training inputs in the same order, or only the first."
        if actual_type != expected_type:
            raise InputError(f"Input {number} holds {actual_type}, but the model expects {expected_type}. {remedy}")
        try:
            return self._match_input(cohort, expected, by_position)
        except InputError as error:
            raise InputError(f"Input {number} does not match the model's. {error} {remedy}") from None

    @property
    def features(self) -> Features:
        return Features.build(self.fits[0]["features"], "features")

    @property
    def _inputs(self) -> tuple[InputSpecification, ...]:
        return InputSpecification(
            self.regions, self.feature_count, self.has_connection_weights, mean_connectomes=self.mean_connectomes
        ), *self.secondary_inputs

    def find_dissimilar_scans(self, cohort: Cohort) -> np.ndarray:
        """Return a ``[subject]`` mask of the scans unlike the training scans, for a ``match_cohort`` result.

        Raises ``InputError`` if their fraction in any input exceeds ``MAX_DISSIMILAR_FRACTION``.
        """
        dissimilar_mask = np.zeros(len(cohort), bool)
        for name, expected in zip(cohort.inputs, self._inputs, strict=False):
            present_mask = cohort.inputs[name].present_mask
            if expected.mean_connectomes is None or not present_mask.any():
                continue
            scans = cohort.select_input(name)
            mask, statistics = expected.mean_connectomes.find_outliers(
                scans if present_mask.all() else scans.take(present_mask)
            )
            if mask.mean() > MAX_DISSIMILAR_FRACTION:
                input_label = f" of {name}" if len(cohort.inputs) > 1 else ""
                raise InputError(
                    f"{mask.sum():,} of {len(mask):,} scans{input_label} look nothing like those that the model was "
                    f"trained on: {statistics}. They are probably in another atlas, or have their regions in another "
                    "order. If you are sure that they are not, set check_resemblance=false."
                )
            dissimilar_mask[present_mask] |= mask
        return dissimilar_mask

    def prepare_cohort(
        self,
        cohort: Cohort,
        by_position: bool = False,
        check_resemblance: bool = True,
        has_declared_classes: bool = True,
    ) -> tuple[Cohort, np.ndarray | None]:
        """Return ``cohort`` in the model's regions, and a mask of training subjects and relatives (None if unknown).

        ``check_resemblance`` drops scans unlike the training scans. Over 10% of such scans, incompatible scans, or
        class labels unlike the model's raise ``InputError``; ``has_declared_classes`` means the user named the classes.
        """
        tasks_by_name = {task.name.casefold(): task for task in self.scored_tasks}
        for task in cohort.tasks:
            trained_task = tasks_by_name.get(task.name.casefold())
            if trained_task and not trained_task.kind.is_multiclass:
                check_classes(trained_task, task, has_declared_classes)
        matched = self.match_cohort(cohort, by_position)
        mapped_edges = None
        needs_same_regions = self.features.describe_edges().needs_same_regions
        if self.regions and not is_mapped(cohort, self.regions, by_position, needs_same_regions):
            mapped_edges = map_edges_to_regions(cohort, self.regions)
        overlap_mask = self.find_training_subjects(matched, mapped_edges)
        if check_resemblance and (dissimilar_mask := self.find_dissimilar_scans(matched)).any():
            note = f"{dissimilar_mask.sum():,} subjects are left out, since each one's scan {DISSIMILAR_SCAN_REASON}."
            remaining = matched.leave_out(dissimilar_mask, f"its scan {DISSIMILAR_SCAN_REASON}")
            matched = replace(remaining, notes=(*matched.notes, note))
            overlap_mask = None if overlap_mask is None else overlap_mask[~dissimilar_mask]
        return matched, overlap_mask

    def list_warnings(self, cohort: Cohort) -> list[str]:
        """Return warnings for metadata, time series or extra inputs that the features use but ``cohort`` lacks."""
        messages = get_prediction_warnings(self.features, self.fits[0]["learned"], cohort.subjects)
        for source in self.source_models:
            messages += [message for message in source.list_imputation_warnings(cohort) if message not in messages]
        if incomplete_count := (~self.features.get_supported_mask(cohort)).sum():
            messages.append(
                f"{incomplete_count:,} subjects lack a view or an input that the model was trained with, as matrices "
                "and standardised series do. They are predicted by a fallback model that was trained on edges alone."
            )
        return messages

    def find_training_subjects(self, cohort: Cohort, mapped_edges: np.ndarray | None = None) -> np.ndarray | None:
        """Return a ``[subject]`` mask of the training subjects and their relatives in a ``match_cohort`` result.

        Pretrained models' training subjects count too. The result is None if any model has no record of its scans.
        ``mapped_edges`` is a second version of ``cohort.edges``, from another mapping to the model's regions.
        """
        if self.fingerprints is None:
            return None
        versions = [cohort.edges] if mapped_edges is None else [cohort.edges, mapped_edges]
        overlap_mask = np.any(
            [scans.find_overlap(edges, cohort) for scans in self.fingerprints for edges in versions], 0
        )
        for source in self.source_models:
            _, source_mask = source.prepare_cohort(replace(cohort, tasks=()), by_position=True, check_resemblance=False)
            if source_mask is None:
                return None
            overlap_mask |= source_mask
        return cohort.subjects["group"].isin(cohort.subjects["group"][overlap_mask]).to_numpy()

    def predict_cohort(self, cohort: Cohort) -> np.ndarray:
        """Return ``[subject, task]`` probabilities or target values for ``cohort``, already in the model's regions."""
        predictions = np.empty((len(cohort), len(self.tasks)))
        for rows, batch, fits, calibration in self._iterate_batches(cohort, self.feature_count):
            predictions[rows] = self._predict_batch(batch, fits, calibration)
        return predictions

    def _iterate_batches(
        self, cohort: Cohort, row_value_count: int
    ) -> Iterator[tuple[np.ndarray, Cohort, list[State], Tensor]]:
        """Yield each batch's row indices and subjects, and the fits and calibration of this model or its fallback."""
        complete_mask = self.features.get_supported_mask(cohort)
        batch_size = max(1, MAX_BATCH_VALUE_COUNT // row_value_count)
        for is_complete in (True, False):
            indices = np.flatnonzero(complete_mask == is_complete)
            for start in range(0, len(indices), batch_size):
                rows = indices[start : start + batch_size]
                if is_complete:
                    yield rows, cohort.take(rows), self.fits, self.calibration
                else:
                    assert self.fallback is not None
                    yield rows, cohort.take(rows).keep_edges_only(), self.fallback["fits"], self.fallback["calibration"]

    def get_margins(self, cohort: Cohort) -> np.ndarray:
        """Return ``[subject, task]`` conformal margins, the fallback model's where it predicts; NaN if none."""
        margins = np.full((len(cohort), len(self.tasks)), np.nan)
        complete_mask = self.features.get_supported_mask(cohort)
        for mask, values in ((complete_mask, self.margins), (~complete_mask, (self.fallback or {}).get("margins"))):
            if values is not None:
                margins[mask] = values.numpy()
        return margins

    def _create_interval_columns(self, predictions: np.ndarray, cohort: Cohort) -> dict[str, np.ndarray]:
        margins = self.get_margins(cohort)
        if np.isnan(margins).all():
            raise InputError(
                f"intervals=True needs held-out residuals of enough subjects for coverage={self.coverage}, which this "
                "model lacks. Train it again with inner_score=true or a lower coverage, or recalibrate it."
            )
        columns = {}
        for task, indices in group_by_name(self.tasks):
            if not task.auxiliary:
                classes = [self.tasks[index] for index in indices]
                for name, values in create_intervals(classes, predictions[:, indices], margins[:, indices[0]]).items():
                    columns[f"{task.name}_{name.removeprefix('prediction_')}"] = values
        return columns

    def _predict_batch(self, cohort: Cohort, fits: list[State], calibration: Tensor) -> np.ndarray:
        scores = torch.zeros(len(cohort), len(self.tasks), dtype=torch.float64)
        if self.source_models:
            source_predictions = predict_sources(self.source_models, cohort)
            scores += sum(source_predictions @ fit["state"]["lent"].T * fit["share"] for fit in fits)
        previous_key = None
        for fit in fits:
            # Fits that differ only in their seed or hyperparameters refer to the same feature state.
            key = _create_identity_key([fit["features"], fit["learned"]])
            if key != previous_key:
                features = Features.build(fit["features"], "features")
                inputs = torch.tensor(features.read(cohort), dtype=torch.float64)
                x = features.apply(fit["learned"], inputs, cohort.subjects)
                previous_key = key
            model_inputs: Any = cohort.load_series() if self.model.reads_series else x
            scores += self.model.predict(fit["state"], model_inputs) * fit["share"]
        return convert_to_predictions(scores, calibration, self.tasks, torch.arange(len(self.tasks))).numpy()


def predict_sources(sources: Sequence[SavedModel], cohort: Cohort) -> Tensor:
    """Return the ``[subject, source task]`` predictions of all ``sources`` in order, each in its own regions."""
    predictions = [source.predict_cohort(source.match_cohort(cohort, by_position=True)) for source in sources]
    return torch.from_numpy(np.concatenate(predictions, 1))


def _describe_input_type(item: Input | InputSpecification) -> str:
    return "tabular features" if item.regions is None else CONNECTOME_TYPES[item.weights]


def _create_identity_key(value: object) -> object:
    """Return a version of the nested ``value`` that compares scalars by value and other objects by identity."""
    if isinstance(value, dict):
        return {key: _create_identity_key(part) for key, part in value.items()}
    if isinstance(value, list):
        return [_create_identity_key(part) for part in value]
    return value if isinstance(value, str | int | float | None) else id(value)
