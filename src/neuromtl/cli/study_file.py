"""``experiment=FILE.yaml``: a user's own study, from any directory."""

import re
from pathlib import Path
from typing import Any

import yaml
from hydra.core.config_store import ConfigStore
from omegaconf import OmegaConf

from neuromtl.cli.plug_ins import register_plug_in_options
from neuromtl.configs import CONFIG_DIRECTORY, read_option
from neuromtl.errors import InputError

GROUPS = ("data", "features", "model", "cv", "callbacks", "logger")


def register_study_files(arguments: list[str], command: str = "train") -> list[str]:
    """Register each ``experiment=FILE.yaml`` with Hydra; return ``arguments`` with registered names for the paths."""
    result = []
    keys = {argument.partition("=")[0].lstrip("+").partition(".")[0] for argument in arguments}
    needs_cohort = command == "train" and not keys & {"data", "--help", "-h"}
    for argument in arguments:
        key, _, value = argument.partition("=")
        if key == "experiment" and value.endswith((".yaml", ".yml")):
            names = [_register(Path(path).expanduser(), command, needs_cohort) for path in value.split(",")]
            argument = f"experiment={','.join(names)}"
        result.append(argument)
    return result


def _has_cohort(study: dict[str, Any]) -> bool:
    """Return whether experiment config ``study``, or one that it extends, sets ``data``; True for an unknown parent."""
    entries = [study.get("experiment"), *(study.get("defaults") or ())]
    for entry in entries:
        if isinstance(entry, dict) and any(re.search(r"\bdata$", str(group)) for group in entry):
            return True
        if isinstance(entry, str) and entry != "_self_":
            parent = CONFIG_DIRECTORY / "experiment" / f"{entry}.yaml"
            # Hydra reports an unknown name.
            if not parent.is_file() or _has_cohort(yaml.safe_load(parent.read_bytes())):
                return True
    return bool(study.get("data"))


def _register(path: Path, command: str, needs_cohort: bool) -> str:
    """Register the YAML file with Hydra as an experiment and return its name. Raise InputError if it is invalid."""
    try:
        # OmegaConf's loader, unlike PyYAML's, refuses a repeated key and reads 1e-3 as a number.
        study: Any = OmegaConf.to_container(OmegaConf.create(path.read_text(encoding="utf-8-sig")))
    except (OSError, UnicodeDecodeError, yaml.YAMLError, AssertionError) as error:
        raise InputError(f"Cannot read experiment={path}: {error}") from None
    if not isinstance(study, dict):
        raise InputError(f"experiment={path} is a YAML list; expected keys and values, such as 'model: ridge'.")
    if not study:
        raise InputError(f"experiment={path} is empty; expected keys and values, such as 'data: abide'.")
    # A misspelled key has a more specific error, which is raised once the config is composed.
    valid_keys = {*GROUPS, "defaults", "experiment", "trainer", *read_option("train"), *read_option("common")}
    if needs_cohort and study.keys() <= valid_keys and not _has_cohort(study):
        raise InputError(
            f"experiment={path} names no cohort. Add the key data to the file, or data=NAME to the command line "
            "(data=simulated for the simulated cohort)."
        )
    if command == "evaluate":
        # The file that trained a model can also apply it.
        training = {*GROUPS, "experiment", "trainer", *read_option("train")} - {"data", *read_option(command)}
        if unused := [key for key in study if key in training]:
            print(f"The saved model is applied as it is, so these keys of {path} are not used: {', '.join(unused)}.")
        study = {key: value for key, value in study.items() if key not in unused}
    defaults = study.pop("defaults", [])
    if "experiment" in study:
        defaults.insert(0, str(study.pop("experiment")))
    for group in GROUPS:
        group_value = study.get(group)
        if isinstance(group_value, str) or (group == "callbacks" and isinstance(group_value, list)):
            selected = study.pop(group)
        elif isinstance(group_value, dict) and "name" in group_value:
            selected = group_value.pop("name")
        else:
            continue
        for option in selected if isinstance(selected, list) else [selected]:
            register_plug_in_options(group, str(option))
        defaults.append({f"override /{group}": selected})
    name = re.sub(r"[^A-Za-z0-9]", "_", f"file_{path}")
    ConfigStore.instance().store(
        name, {"defaults": defaults, **study}, group="experiment", package="_global_", replace=True
    )
    return name
