"""Access to the files in ``conf/``, the single source of the defaults of the Python classes."""

from functools import cache
from pathlib import Path
from typing import Any

import yaml

_PACKAGE = Path(__file__).resolve().parent
#: Inside the package when installed from a wheel, and at the top of a checkout.
CONFIG_DIRECTORY = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parents[1] / "conf"


def list_option_names(group: str) -> list[str]:
    return sorted(path.stem for path in (CONFIG_DIRECTORY / group).glob("[!_]*.yaml"))


@cache
def read_option(option: str) -> dict[str, Any]:
    """Return the mapping in ``conf/OPTION.yaml``, such as ``model/mmoe``, with the keys inherited within its group."""
    keys = _read_yaml(option)
    group = option.rpartition("/")[0]
    inherited: dict[str, Any] = {}
    for parent in keys.pop("defaults", ()):
        if group and isinstance(parent, str) and parent != "_self_":
            inherited |= read_option(f"{group}/{parent}")
    return inherited | keys


def read_recommended_options(option: str) -> dict[str, str]:
    """Return ``{config group: option name}`` from the defaults list of ``conf/OPTION.yaml``, such as ``data/table``."""
    overrides = (entry for entry in _read_yaml(option)["defaults"] if isinstance(entry, dict))
    return {group.rpartition(".")[2]: name for entry in overrides for group, name in entry.items()}


def _read_yaml(option: str) -> dict[str, Any]:
    return load_yaml(CONFIG_DIRECTORY / f"{option}.yaml") or {}


def load_yaml(path: Path) -> Any:
    """Return ``yaml.safe_load`` of the file ``path``, with the ten times faster LibYAML parser if it is installed."""
    content = path.read_bytes()
    try:
        return yaml.load(content, getattr(yaml, "CSafeLoader", yaml.SafeLoader))
    except yaml.scanner.ScannerError:
        # LibYAML rejects the escaped surrogates that represent a file name which is not UTF-8.
        return yaml.safe_load(content)


def read_default(option: str, key: str) -> Any:
    """Return the value of ``key`` in ``conf/OPTION.yaml``, such as ``model/mmoe``, with a list as a tuple."""
    value = read_option(option)[key]
    return tuple(value) if isinstance(value, list) else value
