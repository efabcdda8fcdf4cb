"""Read and write a saved model: ``model.json``, its tensors, and a separate file of training scan fingerprints."""

import json
from contextlib import suppress
from os import PathLike
from pathlib import Path
from typing import Any

import pandas as pd
from torch import Tensor

from neuromtl.data.checks.overlap import TrainingScans
from neuromtl.data.checks.resemblance import MeanConnectomes
from neuromtl.data.regions.atlas import Regions
from neuromtl.errors import InputError
from neuromtl.files import create_damaged_file_error, verify_checksum, write_text
from neuromtl.fits import State
from neuromtl.hashing import compute_file_checksum
from neuromtl.models.base import Model
from neuromtl.statistics.run_metrics import Populations
from neuromtl.statistics.serialization import from_json, to_json
from neuromtl.statistics.skill import estimate_skill
from neuromtl.study.outputs import storage
from neuromtl.study.outputs.migrations import migrate_format_1_model, migrate_format_2_model, migrate_format_3_model
from neuromtl.study.outputs.model_inputs import InputSpecification
from neuromtl.study.outputs.path_removal import remove_data_paths, remove_estimator_paths
from neuromtl.study.outputs.saved_model import SavedModel
from neuromtl.study.outputs.value_ranges import ValueRange
from neuromtl.study.run_folder import RunFolder, read_json
from neuromtl.tasks import Task

FORMAT = 4
WEIGHTS_FILE = "weights.safetensors"
FINGERPRINTS_FILE = "training_scans.safetensors"
NOT_SAVED_FILE = "not_saved.txt"


def save_model(model: SavedModel, directory: Path) -> str | None:
    """Write ``model`` to ``directory``. Return a note if it uses skops or cannot be stored safely, otherwise None."""
    if reason := next((fit["unsaved"] for fit in model.fits if "unsaved" in fit), None):
        note = f"The model was not saved, so this run cannot predict new subjects: {reason}."
        write_text(directory / NOT_SAVED_FILE, note + "\n")
        return note
    structure, tensors = storage.flatten_state(_serialize_model(model))
    storage.write_tensors(directory / WEIGHTS_FILE, tensors)
    if scans := _serialize_fingerprints(model):
        storage.save_state(directory / FINGERPRINTS_FILE, scans)
    header = {
        "format": FORMAT,
        "checksum": compute_file_checksum(directory / WEIGHTS_FILE),
        "data": remove_data_paths(model.data),
    }
    text = json.dumps(header | remove_estimator_paths(structure), indent=1)
    write_text(directory / "model.json", text)
    return "The fitted estimators are saved with skops." if f'"{storage.ESTIMATOR_KEY}": ' in text else None


def load_model(run: str | PathLike[str], network: Any = None, *, require_network: bool = True) -> SavedModel:
    """Load the model in run directory ``run`` or its ``model`` subdirectory; ``InputError`` if absent or damaged.

    A model of ``TorchModel`` needs its ``network``: the class, or text such as ``my_file.py:Name``. With
    ``require_network=False`` it loads without one, and can be inspected but cannot predict.

    Example:
        ``load_model("runs/age").predict("new/sub-101.tsv")``
    """
    run = Path(run).expanduser()
    directory = run if (run / "model.json").is_file() else run / "model"
    path = directory / "model.json"
    if (directory / NOT_SAVED_FILE).is_file():
        raise InputError(f"{run}: {(directory / NOT_SAVED_FILE).read_text(encoding='utf-8').strip()}")
    if not path.is_file():
        raise InputError(f"{run} holds no saved model (model.json). Specify the directory of a finished training run.")
    try:
        description = read_json(path)
        version = description["format"]
        if version > FORMAT:
            raise InputError(f"{path} has format {version}, and this release reads up to {FORMAT}. Upgrade neuromtl.")
        if version > 1:
            verify_checksum(directory / WEIGHTS_FILE, description["checksum"])
        state = storage.unflatten_state(description, storage.read_tensors(directory / WEIGHTS_FILE)[0])
        scans_path = directory / FINGERPRINTS_FILE
        scans = storage.load_state(scans_path, has_checksum=version > 1) if scans_path.exists() else None
        # Formats 1 and 2 lack statistics that can be computed from the run's predictions.
        predictions = _read_predictions(directory) if version < 3 else None
        if version < 2:
            state, scans = migrate_format_1_model(state, directory / WEIGHTS_FILE, scans)
            if predictions is not None:
                state["skill"] = estimate_skill(predictions, [task["name"] for task in state["tasks"]])
        if version < 3:
            state = migrate_format_2_model(state, predictions)
        if version < 4:
            state, scans = migrate_format_3_model(state, scans)
        if require_network and network is None:
            _check_needs_no_network(state, run)
        return _deserialize_model(state, scans, network)
    except (KeyError, TypeError) as error:
        raise create_damaged_file_error(path, repr(error)) from None


def list_tensors(model: SavedModel) -> list[Tensor]:
    """Return ``model``'s fitted tensors (weights, features, calibration), with any source model's, for hashing."""
    state = {"fits": model.fits, "calibration": model.calibration, "fallback": model.fallback, "skill": model.skill}
    return [
        *storage.flatten_state(state)[1].values(),
        *(tensor for source in model.source_models for tensor in list_tensors(source)),
    ]


def _check_needs_no_network(state: State, run: Path) -> None:
    """Raise ``InputError`` if the model in ``state``, or one that it borrows from, runs a user's network."""
    if reference := state["model"].get("network"):
        name = str(reference).rpartition(":")[2]
        raise InputError(
            f"{run} needs the code of its network, {name}, which a run does not store. Pass "
            f"network=my_file.py:{name} to evaluate.py, or call load_model(run, network={name})."
        )
    for source in state["source_models"]:
        _check_needs_no_network(source, run)


def _read_predictions(model_directory: Path) -> pd.DataFrame | None:
    run_directory = model_directory.parent
    if model_directory.name != "model" or not (run_directory / "predictions.tsv").is_file():
        return None
    # The model does not depend on the run's other files, so damage to them is no error here.
    with suppress(InputError):
        return RunFolder(run_directory).table("predictions.tsv")
    return None


def _serialize_model(model: SavedModel) -> State:
    """Return the state of ``model``. Its keys belong to the file format, and are independent of attribute names."""
    return {
        "model": model.model.describe_for_storage(),
        "tasks": [task.describe() for task in model.tasks],
        "populations": to_json(model.populations),
        "width": model.feature_count,
        "weights": model.has_connection_weights,
        "fits": model.fits,
        "calibration": model.calibration,
        "thresholds": model.thresholds,
        "coverage": model.coverage,
        "margins": model.margins,
        "fallback": model.fallback,
        "skill": model.skill,
        "target_ranges": {name: vars(item) for name, item in model.target_ranges.items()},
        "metadata_ranges": {name: vars(item) for name, item in model.metadata_ranges.items()},
        "feature_limits": list(model.feature_limits),
        "mean_connectomes": _serialize_means(model.mean_connectomes),
        "regions": model.regions and model.regions.get_state(),
        "other_inputs": [_serialize_input(specification) for specification in model.secondary_inputs],
        "source_models": list(map(_serialize_model, model.source_models)),
    }


def _serialize_input(specification: InputSpecification) -> State:
    return {
        "regions": specification.regions and specification.regions.get_state(),
        "width": specification.feature_count,
        "weights": specification.weights,
        "columns": list(specification.columns),
        "means": _serialize_means(specification.mean_connectomes),
    }


def _serialize_means(connectomes: MeanConnectomes | None) -> State | None:
    return None if connectomes is None else {"means": connectomes.means, "typical": connectomes.typical}


def _deserialize_means(state: State | None) -> MeanConnectomes | None:
    return MeanConnectomes(state["means"], state["typical"]) if state else None


def _serialize_fingerprints(model: SavedModel) -> State | None:
    if model.fingerprints is None:
        return None
    cohorts = [scans.describe() for scans in model.fingerprints]
    return {"cohorts": cohorts, "source_models": list(map(_serialize_fingerprints, model.source_models))}


def _deserialize_input(state: State) -> InputSpecification:
    regions = state["regions"] and Regions.restore(state["regions"])
    return InputSpecification(
        regions, state["width"], state["weights"], tuple(state["columns"]), _deserialize_means(state["means"])
    )


def _deserialize_model(state: State, scans: State | None, network: Any = None) -> SavedModel:
    sources = state["source_models"]
    source_scans = [None] * len(sources) if scans is None else scans["source_models"]
    return SavedModel(
        model=Model.build(state["model"], "model").attach_network(None if sources else network),
        tasks=tuple(Task(**task) for task in state["tasks"]),
        regions=state["regions"] and Regions.restore(state["regions"]),
        populations=from_json(Populations, state["populations"]) if state.get("populations") else None,
        feature_count=state["width"],
        fits=state["fits"],
        calibration=state["calibration"],
        thresholds=state["thresholds"],
        data=state.get("data", {}),
        fingerprints=None if scans is None else [TrainingScans.restore(item) for item in scans["cohorts"]],
        has_connection_weights=state["weights"],
        mean_connectomes=_deserialize_means(state["mean_connectomes"]),
        fallback=state["fallback"],
        secondary_inputs=tuple(map(_deserialize_input, state["other_inputs"])),
        source_models=tuple(_deserialize_model(*pair, network) for pair in zip(sources, source_scans, strict=True)),
        coverage=state.get("coverage", SavedModel.coverage),
        margins=state.get("margins"),
        skill=state["skill"],
        target_ranges={name: ValueRange(**item) for name, item in state["target_ranges"].items()},
        metadata_ranges={name: ValueRange(**item) for name, item in state["metadata_ranges"].items()},
        feature_limits=state.get("feature_limits", ()),
    )
