"""The settings that determine a run's results, by which a command is recognised as a stored run."""

from collections.abc import Mapping
from typing import Any

from neuromtl.configs import list_option_names, read_option

#: Keys that affect where and how a run executes, but not its results. The cohort is compared by its digest.
OPERATIONAL_KEYS = {
    "out",
    "data_root",
    "cache_dir",
    "memory_gb",
    "provenance",
    "pretrained",
    "align",
    "check_resemblance",
    "dry_run",
    "trainer.enable_progress_bar",
    "trainer.accelerator",
    "trainer.devices",
}
#: The values that count as the default of a key that has none in ``conf/``, such as a plug-in's.
UNSET_VALUES = (None, False, "auto")


def flatten_result_settings(config: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Return the settings in ``config`` that determine a run's results, under dotted keys."""
    flat = {}
    for key, value in config.items():
        name = f"{prefix}{key}"
        if name not in OPERATIONAL_KEYS:
            flat.update(flatten_result_settings(value, f"{name}.") if isinstance(value, Mapping) else {name: value})
    return flat


def _read_default_settings(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return the defaults in ``conf/`` of the command and the options that ``config`` selects, under dotted keys."""
    defaults = {**read_option("train" if "cv" in config else "evaluate"), "trainer": read_option("trainer/default")}
    for group, keys in config.items():
        if isinstance(keys, Mapping) and keys.get("name") in list_option_names(group):
            defaults[group] = read_option(f"{group}/{keys['name']}")
    return flatten_result_settings(defaults)


def list_changed_keys(recorded: Mapping[str, Any], config: Mapping[str, Any], current_format: int) -> list[str]:
    """Return the result settings in which ``config`` differs. A key that ``recorded`` lacks counts as its default."""
    old = flatten_result_settings(recorded)
    new = flatten_result_settings(config)
    defaults = _read_default_settings(config)
    is_current = recorded["provenance"]["format"] == current_format

    def is_default(key: str) -> bool:
        if key in defaults:
            return new[key] == defaults[key] or (not is_current and new[key] in UNSET_VALUES)
        # The default of a network's keyword argument is in the user's code.
        is_network_argument = "model.network" in new and key.startswith("model.parameters.")
        return new[key] in UNSET_VALUES and not is_network_argument

    return [key for key in new | old if (old[key] != new.get(key) if key in old else not is_default(key))]
