"""Extracts from a fold's fits the edges used, each feature view's contribution, Haufe patterns and the final model."""

from collections import defaultdict
from collections.abc import Iterator

import torch
from torch import Tensor

from neuromtl.data.large_arrays import split_rows
from neuromtl.features.base import Features
from neuromtl.features.imputation import Imputation
from neuromtl.features.log_views import LogViews
from neuromtl.features.pipeline import project_to_edges
from neuromtl.fits import State, get_prediction_indices
from neuromtl.models.base import FeatureMatrix, FeatureSetModel, Model, PathModel, Trained
from neuromtl.models.linear.base import LinearModel
from neuromtl.statistics.networks import find_network_pairs
from neuromtl.statistics.patterns import compute_edge_p_values, compute_haufe_patterns
from neuromtl.study.fitting.features import FoldFeatures
from neuromtl.study.fitting.results import FoldResult


def add_fit(
    result: FoldResult,
    model: Model,
    features: FoldFeatures,
    matrix: FeatureMatrix,
    trained: Trained,
    fit_index: int,
    task_weights: Tensor,
) -> None:
    """Record in ``result`` fit ``fit_index``'s used edges (outer fold), or its state and weights (final model).

    ``task_weights`` is the fit's ``[task]`` weight in the fold's averaged outputs.
    """
    pipeline = features.pipeline
    learned = features.get_state(matrix)
    edge_count = features.cohort.edges.shape[1]
    membership = ~torch.from_numpy(features.cohort.targets).isnan()
    sets = {}
    if isinstance(model, FeatureSetModel) and not pipeline.last_steps() and result.split.role != "half":
        for name, mask in model.get_feature_sets(trained.state(fit_index)).items():
            on_edges = project_to_edges(pipeline, learned, mask.float(), edge_count)
            if on_edges is not None:
                sets[name] = (on_edges != 0) & (task_weights > 0)[:, None]
                result.sets[name] = result.sets.get(name, False) | sets[name]
    if result.split.role == "score":
        used = torch.ones_like(result.used)
        if sets:
            used = torch.stack(list(sets.values())).any(0)
        elif isinstance(model, PathModel) or matrix.columns is not None:
            support = torch.ones(len(task_weights), matrix.feature_count)
            if isinstance(model, PathModel):
                support = (model.weights(trained.state(fit_index), matrix.base[:0], membership[:0]) != 0).float()
            on_edges = project_to_edges(pipeline, learned, support, edge_count)
            if on_edges is not None:
                used = on_edges != 0
        result.used = result.used | used & (task_weights > 0)[:, None]
        result.curves = result.curves or {name: curve[fit_index] for name, curve in trained.curves.items()}
    elif result.split.role == "final":
        state = trained.state(fit_index)
        membership = (membership & torch.from_numpy(result.split.train)[:, None]).to(matrix.device)
        if isinstance(model, LinearModel):
            # Its weights do not depend on the subjects, so a lazy matrix is not computed.
            x = matrix.copy_rows(torch.arange(0))
            membership = membership[:0]
        else:
            x = matrix.values()
        if not result.fits:
            result.gates = model.gate_use(state, x, membership)
        mean = matrix.combine_rows(torch.from_numpy(result.split.train / result.split.train.sum())).cpu()
        # A tensor that several fits refer to is stored once.
        mean = next((fit["feature_mean"] for fit in result.fits if fit["feature_mean"].equal(mean)), mean)
        fit = {"features": pipeline.serialize(), "learned": learned, "state": state, "share": task_weights}
        result.fits.append({**fit, "feature_mean": mean})
        feature_weights = model.weights(state, x, membership).float().cpu()
        for number, values in _project_to_secondary_inputs(pipeline, learned, feature_weights).items():
            name = get_input_map_name("weight", number)
            result.maps[name] = result.maps.get(name, 0) + values * task_weights[:, None].float()
        weights = project_to_edges(pipeline, learned, feature_weights, edge_count)
        weights = torch.full((len(task_weights), edge_count), torch.nan) if weights is None else weights
        result.maps["weight"] = result.maps.get("weight", 0) + weights * task_weights[:, None].float()


def get_input_map_name(name: str, input_number: int) -> str:
    """Return the key in ``FoldResult.maps`` of the map ``name`` of an input after the first, counted from 1."""
    return f"{name}_input_{input_number}"


def _project_to_secondary_inputs(pipeline: Features, state: State, values: Tensor) -> dict[int, Tensor]:
    """Return ``[n, feature]`` ``values`` as ``[n, edge]`` for each input after the first, by its number."""
    if not isinstance(pipeline, LogViews):
        return {}
    return {index + 1: pipeline.project_to_input(state, values, index) for index in pipeline.list_secondary_inputs()}


def add_view_scores(
    result: FoldResult, model: Model, features: FoldFeatures, trained: Trained, fit_index: int, task_weights: Tensor
) -> None:
    """With 2 or more views (feature subsets), add to ``result.views`` each one's test output, others at their mean."""
    view_columns = features.pipeline.get_view_columns()
    if len(view_columns) < 2:
        return
    if trained.column_weights is None or features.pipeline.last_steps():
        state = trained.state(fit_index)
        reference, *isolated = (model.predict(state, x).cpu() for x in features.isolate_views(view_columns))
        parts = {name: scores - reference for name, scores in zip(view_columns, isolated, strict=True)}
    else:
        parts = _split_linear_scores(features, view_columns, trained, fit_index)
    membership = ~torch.from_numpy(features.cohort.targets[result.split.test]).isnan()
    for name in view_columns:
        result.views[name] = result.views.get(name, 0) + (parts[name] * task_weights)[membership]


def _split_linear_scores(
    features: FoldFeatures, view_columns: dict[str, Tensor], trained: Trained, fit_index: int
) -> dict[str, Tensor]:
    """Return each feature subset's centred ``[test subject, task]`` part of a linear model's output, by name."""
    assert trained.column_weights is not None
    fold = features.fold
    membership = ~torch.from_numpy(features.cohort.targets).isnan()
    training_mask = membership & torch.from_numpy(fold.train)[:, None]

    def centre_test_rows(values: Tensor) -> Tensor:
        return values[fold.test] - (values * training_mask).sum(0) / training_mask.sum(0)

    widest = max(view_columns, key=lambda name: len(view_columns[name]))
    is_remaining = torch.ones(features.matrix.feature_count, dtype=torch.bool).index_fill_(
        0, view_columns[widest], False
    )
    columns = is_remaining.nonzero()[:, 0]
    weights = trained.column_weights(fit_index, columns)
    x = features.matrix.get_columns(columns).double().cpu()
    outputs = torch.zeros(membership.shape, dtype=torch.float64)
    scored_indices = get_prediction_indices(membership, fold.train | fold.test)
    outputs[scored_indices] = trained.scores[fit_index, : len(scored_indices[0])]
    parts = {widest: centre_test_rows(outputs - x @ weights.T)}
    for name in view_columns.keys() - {widest}:
        indices = torch.searchsorted(columns, view_columns[name])
        parts[name] = centre_test_rows(x[:, indices] @ weights[:, indices].T)
    return parts


def add_patterns(
    result: FoldResult, features: list[FoldFeatures], scores: Tensor, subject: Tensor, task: Tensor, targets: Tensor
) -> None:
    """Add ``[task, edge]`` Haufe patterns to ``result.maps``, for the final model or a split-half stability fit.

    Args:
        features: the features of each task.
        scores: ``[prediction]``, the model's outputs for its training subjects.
        subject, task: the ``[prediction]`` subject and task indices.
        targets: ``[permutation, subject, task]``. With permutations, the final model also gets edge p-values.
    """
    cohort = features[0].cohort
    member_mask = torch.zeros(len(features), len(cohort), dtype=torch.bool)
    member_mask[task, subject] = True
    task_scores = scores.new_zeros(member_mask.shape).index_put_((task, subject), scores)
    pattern = torch.empty(len(features), cohort.edges.shape[1], dtype=features[0].matrix.dtype)
    rows = member_mask.any(0).nonzero()[:, 0]
    for task_features in dict.fromkeys(features):
        indices = torch.tensor([index for index, other in enumerate(features) if other is task_features])
        blocks = _iter_edge_features(task_features, rows)
        pattern[indices] = compute_haufe_patterns(blocks, task_scores[indices][:, rows], member_mask[indices][:, rows])
    result.maps["pattern"] = pattern
    # A pipeline with several inputs has one variant, which all tasks share.
    if len(cohort.inputs) > 1:
        blocks = _iter_row_blocks(features[0].matrix, rows)
        patterns = compute_haufe_patterns(blocks, task_scores[:, rows], member_mask[:, rows])
        inputs = _project_to_secondary_inputs(features[0].pipeline, features[0].state, patterns)
        for number, input_pattern in inputs.items():
            result.maps[get_input_map_name("pattern", number)] = input_pattern
    if result.split.role == "final" and len(targets) > 1:
        result.maps |= _test_edges(features, member_mask, targets)
    if result.split.role == "half":
        result.projections = _project_other_subjects(result, features)


def _test_edges(features: list[FoldFeatures], member_mask: Tensor, targets: Tensor) -> dict[str, Tensor]:
    """Return ``compute_edge_p_values`` by task, on its subjects in the ``[task, subject]`` mask; NaN if auxiliary."""
    cohort = features[0].cohort
    task_sets = defaultdict(list)
    for index, task_features in enumerate(features):
        if not cohort.tasks[index].auxiliary:
            task_sets[task_features, member_mask[index].numpy().tobytes()].append(index)
    pairs = find_network_pairs(cohort.regions)
    pair = None if pairs is None else torch.from_numpy(pairs.pair_indices)
    sites = torch.from_numpy(cohort.subjects.groupby(["cohort", "site"]).ngroup().to_numpy(copy=True))
    maps = []
    for (task_features, _), indices in task_sets.items():
        rows = member_mask[indices[0]].nonzero()[:, 0]
        labels = targets[..., indices][:, rows].permute(2, 0, 1)
        x = torch.cat([block.contiguous() for block in _iter_edge_features(task_features, rows)])
        maps.append(compute_edge_p_values(x, labels, sites[rows], pair))
    order = torch.tensor([index for indices in task_sets.values() for index in indices])
    scored_maps = {name: torch.cat([set_maps[name] for set_maps in maps]) for name in maps[0]}
    return {
        name: values.new_full((len(features), *values.shape[1:]), torch.nan).index_copy_(0, order, values)
        for name, values in scored_maps.items()
    }


def _project_other_subjects(result: FoldResult, features: list[FoldFeatures]) -> Tensor:
    """Return ``[task, subject]`` dot products of edges with ``result``'s centred Haufe pattern; 0 if trained on."""
    rows = torch.from_numpy(~result.split.train).nonzero()[:, 0]
    pattern = result.maps["pattern"]
    # Stability is a correlation over edges, which ignores a pattern's mean.
    pattern = pattern - pattern.mean(1, keepdim=True)
    projections = pattern.new_zeros(len(features), len(result.split.train))
    for task_features in dict.fromkeys(features):
        indices = torch.tensor([index for index, other in enumerate(features) if other is task_features])
        products = [(pattern[indices].to(x) @ x.T).cpu() for x in _iter_edge_features(task_features, rows)]
        projections[indices[:, None], rows] = torch.cat(products, 1)
    return projections


def _iter_row_blocks(matrix: FeatureMatrix, rows: Tensor) -> Iterator[Tensor]:
    """Yield copies of the rows of ``matrix`` at the indices ``rows``, in consecutive blocks."""
    return (matrix.copy_rows(rows[block]) for block in split_rows(len(rows), matrix.feature_count))


def _iter_edge_features(features: FoldFeatures, rows: Tensor) -> Iterator[Tensor]:
    """Yield the ``[subject, edge]`` features at ``rows`` in blocks, or the connectomes if features are not by edge."""
    edges = features.cohort.edges
    for values in _iter_row_blocks(features.matrix, rows):
        projected = project_to_edges(features.pipeline, features.state, values, edges.shape[1])
        if projected is None:
            x = torch.from_numpy(edges)[rows].to(values)
            step = Imputation()
            yield step.apply(step.learn(x, features.subjects), x, features.subjects)
            return
        yield projected
