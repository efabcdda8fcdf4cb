"""The user's network or LightningModule as a config value: an object, or text that names one."""

import copy
import importlib
import importlib.util
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn

from neuromtl.errors import InputError
from neuromtl.hashing import compute_digest


def get_reference_name(value: Any) -> str:
    """Return ``value`` if it is text, and otherwise the name of that class or function, or of its class."""
    return value if isinstance(value, str) else getattr(value, "__name__", type(value).__name__)


def resolve_reference(value: Any, key: str) -> Any:
    """Return ``value``, or the object that it names as ``FILE.py:NAME`` or ``MODULE:NAME``. Errors cite ``key``.

    This runs the user's code, so ``value`` must come from their own command or script, never from a run's files.
    """
    if not isinstance(value, str):
        return value
    location, _, name = value.rpartition(":")
    if not location:
        raise InputError(f"{key}={value} does not say where {value} is defined; expected {key}=my_file.py:{value}.")
    if location.endswith(".py"):
        module = _import_file(Path(location).expanduser().resolve(), f"{key}={value}")
    else:
        try:
            module = importlib.import_module(location)
        except ModuleNotFoundError as error:
            raise InputError(f"{key}={value}: {error}. For a file, write {key}=my_file.py:{name}.") from None
    if not hasattr(module, name):
        classes = [
            item.__name__ for item in vars(module).values() if getattr(item, "__module__", "") == module.__name__
        ]
        raise InputError(f"{key}={value}: {location} defines no {name}. It defines: {', '.join(classes) or 'nothing'}.")
    return getattr(module, name)


def _import_file(path: Path, assignment: str) -> Any:
    if not path.is_file():
        raise InputError(f"{assignment}: there is no file {path}.")
    source = path.read_bytes()
    name = f"{path.stem}_{compute_digest(source, 12)}"
    if name not in sys.modules:
        specification = importlib.util.spec_from_file_location(name, path)
        assert specification is not None
        module = sys.modules[name] = importlib.util.module_from_spec(specification)
        # As for a script, the files beside it can be imported.
        sys.path.append(str(path.parent))
        try:
            exec(compile(source, path, "exec"), vars(module))
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def create_instance_factory(network: nn.Module) -> Callable[[int, int], nn.Module]:
    """Return a factory of copies of ``network`` with new weights, since its own may have seen test subjects."""

    def create_copy(input_size: int, output_count: int) -> nn.Module:
        duplicate = copy.deepcopy(network).to("cpu", torch.float32).train()
        with torch.no_grad():
            for weight in duplicate.parameters():
                if not nn.parameter.is_lazy(weight):
                    weight.fill_(torch.nan)
        # A parent comes after its children, as in construction.
        for part in reversed(list(duplicate.modules())):
            getattr(part, "reset_parameters", getattr(part, "_reset_parameters", lambda: None))()
        for name, weight in duplicate.named_parameters():
            if not nn.parameter.is_lazy(weight) and weight.isnan().any():
                raise InputError(
                    f"The parameter {name} of this {type(network).__name__} instance has no reset_parameters method, "
                    "so each fit cannot start from new weights. Pass the network's class instead of an instance."
                )
        return duplicate

    return create_copy
