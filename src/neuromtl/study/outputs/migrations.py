"""Convert saved models and run directories from earlier formats to the current format."""

from pathlib import Path
from typing import Any

import pandas as pd
import torch

from neuromtl.data.checks.fingerprints import Fingerprints
from neuromtl.data.checks.overlap import TrainingScans
from neuromtl.files import create_damaged_file_error
from neuromtl.fits import State
from neuromtl.study.outputs.value_ranges import RANGE_MARGINS, ValueRange, summarize_columns

#: Format 2 has no bounds for a covariate, so they are assumed to lie this many SDs from its mean.
BOUND_STD_COUNT = 3


def migrate_format_1_config(config: dict[str, Any]) -> dict[str, Any]:
    """Return ``config`` with format 1's key ``always_inner`` renamed to ``inner_score``."""
    return {("inner_score" if key == "always_inner" else key): value for key, value in config.items()}


def check_format_1_run(directory: Path, metrics: dict[str, Any]) -> None:
    """Raise ``InputError`` if a table in ``directory``, a run stored without checksums (format 1), is truncated."""
    for path in directory.glob("*.tsv"):
        if path.stem in ("predictions", "subjects", "sites", "edges", "curves", "selection", "regions", "comparison"):
            with path.open("rb") as file:
                file.seek(max(0, path.stat().st_size - 1))
                if file.read() != b"\n":
                    raise create_damaged_file_error(path, "its last line is truncated")
    if "assessment" in metrics:
        path = directory / "predictions.tsv"
        expected = sum(target["subjects"] for target in metrics["targets"].values())
        if not path.is_file() or set(pd.read_csv(path, sep="\t", usecols=["repeat"]).value_counts()) != {expected}:
            raise create_damaged_file_error(path, f"expected {expected:,} rows for each repeat")


def migrate_format_1_model(state: State, weights_path: Path, scans: State | None) -> tuple[State, State | None]:
    """Return a model's ``(state, scan fingerprints)`` in format 2, from 1; ``InputError`` if a slope is zero."""
    # Format 1 has no checksum. A valid slope is never zero, so this detects a zero-filled file.
    if not state["calibration"][:, 0].all():
        raise create_damaged_file_error(weights_path, "a calibration slope is zero")
    data = state["data"]
    cases = {task.get("name") or task["column"]: task["cases"] for task in data.get("tasks") or () if task["cases"]}
    tasks = [
        {**task, "cases": (cases.get(task["name"]) or data.get("positive") or ()) if task["kind"] == "binary" else ()}
        for task in state["tasks"]
    ]
    means = _estimate_mean_connectomes(scans["cohorts"][0]) if scans and state["regions"] else None
    migrated = {
        **state,
        "fits": state["members"],
        "tasks": tasks,
        "weights": False,
        "mean_connectomes": means,
        "other_inputs": [],
        **dict.fromkeys(("fallback", "lender", "skill")),
    }
    if scans is None:
        return migrated, None
    return migrated, {"cohorts": [_convert_scans(item).describe() for item in scans["cohorts"]], "lender": None}


def migrate_format_2_model(state: State, predictions: pd.DataFrame | None) -> State:
    """Return a saved model's ``state`` in format 3, adding ranges of targets (from ``predictions``) and covariates."""
    targets = {}
    if predictions is not None:
        names = [task["name"] for task in state["tasks"] if task["kind"] == "continuous"]
        targets = {name: predictions["target"][predictions["task"] == name].to_numpy(float) for name in names}
    return {
        **state,
        "target_ranges": {name: vars(item) for name, item in summarize_columns(targets).items()},
        "metadata_ranges": _estimate_metadata_ranges(state["fits"][0]),
        "lender": state["lender"] and migrate_format_2_model(state["lender"], None),
    }


def migrate_format_3_model(state: State, scans: State | None) -> tuple[State, State | None]:
    """Return a model's ``(state, scan fingerprints)`` in format 4, where a list replaces the optional source model."""
    sources = [migrate_format_3_model(state["lender"], scans and scans["lender"])] if state["lender"] else []
    migrated = {**state, "source_models": [source_state for source_state, _ in sources]}
    if scans is None:
        return migrated, None
    return migrated, {**scans, "source_models": [source_scans for _, source_scans in sources]}


def _estimate_metadata_ranges(fit: State) -> State:
    ranges = {}
    for step_name, key in (("combat", "keep"), ("confounds", "confounds"), ("covariates", "covariates")):
        step = fit["learned"].get(step_name, {})
        names = [name for name in fit["features"].get(key, ()) if name != "site"]
        for name, mean, inverse_std in zip(names, step.get("mean", ()), step.get("inverse_scale", ()), strict=False):
            if name in RANGE_MARGINS and inverse_std > 0:
                center = float(mean)
                std = 1 / float(inverse_std)
                distance = BOUND_STD_COUNT * std
                ranges[name] = vars(ValueRange(center, std, center - distance, center + distance))
    return ranges


def _convert_scans(scans: State) -> TrainingScans:
    edge_count = len(scans["mean"])
    sketches = scans["sketches"] * edge_count**0.5
    fingerprints = Fingerprints(sketches, scans["detailed"] * edge_count, scans["mean"], scans["signs"])
    return TrainingScans(fingerprints, "plain", torch.zeros_like(scans["ids"]), None, scans["ids"], scans["groups"])


def _estimate_mean_connectomes(scans: State) -> State:
    # A sketch's squared norm is the variance of its scan around the mean.
    noise = scans["sketches"].square().sum(1).median()
    signal = (scans["mean"].var() - noise / len(scans["sketches"])).clamp(min=0)
    return {"means": scans["mean"][None], "typical": (signal / (signal + noise)).sqrt()[None]}
