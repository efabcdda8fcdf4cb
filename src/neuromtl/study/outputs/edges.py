"""The tables of results by edge, and the split-half stability of the Haufe patterns."""

import numpy as np
import pandas as pd

from neuromtl.data.cohort import Cohort
from neuromtl.data.regions.reference_atlases import DOSENBACH, SEITZMAN
from neuromtl.statistics.results import TaskAssessment, nan_to_none
from neuromtl.statistics.run_metrics import EdgeSummary
from neuromtl.statistics.stability import compute_stability_p_values
from neuromtl.study.design import Design
from neuromtl.study.fitting.explaining import get_input_map_name
from neuromtl.study.fitting.results import FoldResult, filter_scored_folds

#: The length of each list in ``top_edges.tsv``.
TOP_EDGE_COUNT = 50


def _create_edge_names(cohort: Cohort) -> pd.DataFrame:
    if cohort.regions is None:
        return pd.DataFrame({"feature": np.arange(cohort.edges.shape[1])})
    names = cohort.regions.display_names
    ends = enumerate(cohort.regions.get_edge_endpoints(), 1)
    return pd.DataFrame({f"region_{end}": pd.Categorical.from_codes(codes, names) for end, codes in ends})


def collect_edge_values(results: list[FoldResult], is_sparse: bool) -> dict[str, np.ndarray]:
    """Return ``[task, edge]`` arrays by column name: weights, Haufe patterns, p-values, selection frequencies."""
    maps = results[0].maps
    folds = filter_scored_folds(results)
    values: dict[str, np.ndarray] = {
        name: maps[name].float().numpy() for name in ("weight", "pattern", "target_r", "p_corrected") if name in maps
    }
    use_counts = sum(result.used.numpy().astype(int) for result in folds)
    values["frequency"] = use_counts / len(folds) + np.zeros(values["weight"].shape)
    for name, mask in results[0].sets.items():
        values[name] = mask.numpy().astype(np.int8)
        values[f"frequency_{name}"] = np.mean([result.sets[name].numpy() for result in folds], 0)
    for result in results:
        if result.split.role == "half":
            values[f"pattern_half_{result.split.name}"] = result.maps["pattern"].float().numpy()
    weights = values["weight"]
    if is_sparse and len(weights) > 1:
        common = np.broadcast_to(weights.mean(0), weights.shape)
        values |= {"common_weight": common, "specific_weight": weights - common}
    return values


def create_edges_table(cohort: Cohort, values: dict[str, np.ndarray]) -> pd.DataFrame:
    names = _create_edge_names(cohort)
    task_indices, edge_indices = np.divmod(np.arange(len(cohort.tasks) * len(names)), len(names))
    columns = {
        "task": pd.Categorical.from_codes(task_indices, pd.Index([task.title for task in cohort.tasks])),
        **{name: column.array.take(edge_indices) for name, column in names.items()},
        **{name: column.ravel() for name, column in values.items()},
    }
    return pd.DataFrame(columns, copy=False)


def create_input_edges_table(cohort: Cohort, results: list[FoldResult]) -> pd.DataFrame | None:
    """Return the weights and Haufe patterns of each input after the first; None if the model reads only the first."""
    halves = {f"pattern_half_{result.split.name}": result for result in results if result.split.role == "half"}
    tables = []
    for number, (name, item) in enumerate(cohort.inputs.items(), 1):
        weight_key, pattern_key = (get_input_map_name(column, number) for column in ("weight", "pattern"))
        if weight_key in results[0].maps:
            maps = {"weight": results[0].maps[weight_key], "pattern": results[0].maps[pattern_key]}
            maps |= {column: result.maps[pattern_key] for column, result in halves.items()}
            values = {column: tensor.float().numpy() for column, tensor in maps.items()}
            table = create_edges_table(cohort.select_input(name), values)
            if item.regions is None:
                labels = item.columns or [f"feature {index}" for index in range(item.edges.shape[1])]
                table["feature"] = np.tile(labels, len(cohort.tasks))
            tables.append(table.assign(input=number))
    if not tables:
        return None
    table = pd.concat(tables, ignore_index=True)
    task_indices = {task.title: index for index, task in enumerate(cohort.tasks)}
    table = table.sort_values("task", key=lambda titles: titles.map(task_indices), kind="stable")
    return table[["task", "input", *(name for name in ("region_1", "region_2", "feature") if name in table), *values]]


def create_top_edges_table(cohort: Cohort, values: dict[str, np.ndarray]) -> pd.DataFrame:
    """Return up to 50 edges most often selected in all tasks, then up to 50 most specific to each of several tasks."""
    frequency = values["frequency"]
    weights = values["weight"]
    lists = [("common", "", frequency.min(0), weights.mean(0))]
    for index, task in enumerate(cohort.tasks if len(cohort.tasks) > 1 else ()):
        margin = frequency[index] - np.delete(frequency, index, 0).max(0)
        lists.append(("specific", task.title, margin, weights[index] - weights.mean(0)))
    names = _create_edge_names(cohort)
    parts = []
    for pattern, name, score, weight in lists:
        top_edges = np.lexsort([-np.abs(weight), -score.round(9)])[:TOP_EDGE_COUNT]
        top_edges = top_edges[score[top_edges] > 0]
        columns = {"pattern": pattern, "task": name, "rank": np.arange(len(top_edges)) + 1}
        parts.append(
            names.iloc[top_edges].assign(**columns, frequency=score[top_edges].round(9), weight=weight[top_edges])
        )
    return pd.concat(parts)[["pattern", "task", "rank", *names.columns, "frequency", "weight"]]


def create_regions_table(cohort: Cohort) -> pd.DataFrame | None:
    regions = cohort.regions
    if regions is None:
        return None
    centres = {} if regions.centres is None else dict(zip("xyz", regions.centres.T, strict=True))
    networks = {"network": regions.display_networks} if regions.display_networks else {}
    sources = {"name_source": f"{DOSENBACH}; {SEITZMAN}"} if regions.inferred_names else {}
    if regions.inferred_networks:
        sources["network_source"] = SEITZMAN
    return pd.DataFrame({"region": regions.display_names, **centres, **networks, **sources})


def summarise_edge_maps(
    cohort: Cohort,
    design: Design,
    results: list[FoldResult],
    values: dict[str, np.ndarray],
    assessments: dict[str, TaskAssessment],
) -> dict[str, EdgeSummary]:
    """Return, by task title, the Haufe patterns' split-half correlation and p (None if not computed), and warnings."""
    half_results = [result for result in results if result.split.role == "half"]
    p_values = np.full(len(cohort.tasks), np.nan)
    if half_results:
        projections = [half.projections.double().numpy() for half in half_results if half.projections is not None]
        p_values = compute_stability_p_values(
            cohort, [half.split.train for half in half_results], projections, design.seed
        )
    feature_warning = design.features.describe_edges().warning
    summaries = {}
    for index, task in enumerate(cohort.tasks):
        stability = np.nan
        if half_results:
            with np.errstate(invalid="ignore", divide="ignore"):
                stability = np.corrcoef(values["pattern_half_1"][index], values["pattern_half_2"][index])[0, 1]
        warnings = [feature_warning] if feature_warning else []
        if not assessments[task.name].above_chance:
            warnings.append("The model is not shown to beat chance, so its edge map may be noise.")
        summaries[task.title] = EdgeSummary(
            stability=nan_to_none(stability), stability_p=nan_to_none(p_values[index]), caveats=warnings
        )
    return summaries
