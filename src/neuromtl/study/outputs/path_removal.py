"""Removes the user's file paths from the settings that a saved model records."""

from collections.abc import Mapping
from pathlib import Path, PureWindowsPath
from typing import Any

#: Keys of ``data`` that locate the training files or select the training subjects. No new cohort inherits them.
TRAINING_KEYS = ("table", "join", "files", "features", "labels", "networks", "network_labels", "stack_ids", "query")


def remove_data_paths(data: Mapping[str, Any]) -> dict[str, Any]:
    """Return the ``data`` settings without file paths or ``TRAINING_KEYS``. An atlas file path becomes None."""
    settings = {key: value for key, value in data.items() if key not in TRAINING_KEYS}
    if isinstance(settings.get("atlas"), str) and Path(settings["atlas"]).suffix:
        settings["atlas"] = None
    if isinstance(settings.get("inputs"), list | tuple):
        settings["inputs"] = [
            remove_data_paths(item) if isinstance(item, Mapping) else item for item in settings["inputs"]
        ]
    # A plug-in's source can have a path under any key.
    return _remove_paths(settings)


def remove_estimator_paths(structure: Any) -> Any:
    """Return ``structure`` without paths in scikit-learn ``parameters``, which a fitted estimator does not need."""
    if isinstance(structure, list):
        return [remove_estimator_paths(item) for item in structure]
    if not isinstance(structure, dict):
        return structure
    if structure.get("name") == "sklearn" and "parameters" in structure:
        return {**structure, "parameters": _remove_paths(structure["parameters"])}
    return {key: remove_estimator_paths(value) for key, value in structure.items()}


def _remove_paths(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _remove_paths(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_remove_paths(item) for item in value]
    return None if isinstance(value, str) and _is_path(value) else value


def _is_path(text: str) -> bool:
    """Return whether ``text`` is a file path, as opposed to a column name or a label such as ``ADHD/Combined``."""
    path = PureWindowsPath(text)
    if path.root:
        return len(path.parts) > 1
    if len(path.parts) > 1:
        return text.startswith(("~", ".")) or any(entry.name == path.parts[0] for entry in Path().iterdir())
    return bool(path.suffix) and any(entry.name == text for entry in Path().iterdir())
