"""The options of installed plug-ins, which have no file in ``conf/``."""

import importlib
from typing import Any

from hydra.core.config_store import ConfigStore

from neuromtl.configs import list_option_names

#: The config groups that plug-ins can add to, and the base class of each.
BASES = {
    "data": "data.cohort.Source",
    "features": "features.base.Features",
    "model": "models.base.Model",
    "cv": "study.folds.CrossValidation",
    "callbacks": "models.callbacks.Callback",
    "logger": "tracking.base.Logger",
}


def register_plug_in_options(group: str, name: str) -> None:
    """Register with Hydra all plug-in options of config ``group``, unless the selected option ``name`` is built in."""
    # Looking for a plug-in imports PyTorch, which a built-in name does not need.
    if group not in BASES or name in list_option_names(group):
        return
    module, _, base = f"neuromtl.{BASES[group]}".rpartition(".")
    for option_name, option in getattr(importlib.import_module(module), base).get_options().items():
        if option_name not in list_option_names(group):
            keys = _get_default_keys(option)
            node = {option_name: keys} if group == "callbacks" else {"name": option_name, **keys}
            ConfigStore.instance().store(option_name, node, group=group, replace=True)


def _get_default_keys(option: Any) -> dict[str, Any]:
    from pydantic_core import to_jsonable_python

    return {
        key: "???" if field.is_required() else to_jsonable_python(field.get_default(call_default_factory=True))
        for key, field in option.model_fields.items()
    }
