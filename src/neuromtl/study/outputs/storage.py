"""Serialize nested state as JSON and safetensors, with estimators as skops archives. None of these contains code."""

import json
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from neuromtl.errors import InputError
from neuromtl.estimator_storage.serialization import dump_estimator, load_estimator
from neuromtl.files import create_damaged_file_error, write_atomically
from neuromtl.fits import State
from neuromtl.hashing import compute_digest

TENSOR_KEY = "$tensor"
ARRAY_KEY = "$array"
ESTIMATOR_KEY = "$estimator"
LARGE_TENSOR_BYTES = 1 << 24


def flatten_state(state: State) -> tuple[State, dict[str, Tensor]]:
    """Return ``state`` with each tensor, array and estimator replaced by a reference, and the tensors by name.

    An object that occurs several times is stored once. One that cannot be stored safely raises ``InputError``.
    """
    tensors: dict[str, Tensor] = {}
    names_by_id: dict[int, str] = {}
    converted_by_id: dict[int, Tensor] = {}

    def encode(value: Any, path: str) -> Any:
        if isinstance(value, Tensor):
            name = names_by_id.setdefault(id(value), f"{len(names_by_id)}{path}")
            if name not in tensors:
                # safetensors refuses tensors that share memory; a large tensor that fills its storage is not copied.
                skip_copy = value.nbytes > LARGE_TENSOR_BYTES and value.untyped_storage().nbytes() == value.nbytes
                tensors[name] = value.detach().to("cpu", copy=not skip_copy).contiguous()
            return {TENSOR_KEY: name}
        if isinstance(value, dict):
            return {key: encode(part, f"{path}.{key}") for key, part in value.items()}
        if isinstance(value, list | tuple):
            return [encode(part, f"{path}.{index}") for index, part in enumerate(value)]
        if isinstance(value, np.generic):
            return value.item()
        if isinstance(value, str | int | float | None):
            return value
        is_numeric_array = isinstance(value, np.ndarray) and value.dtype.kind in "biuf"
        if id(value) not in converted_by_id:
            array = value if is_numeric_array else np.frombuffer(dump_estimator(value), np.uint8)
            converted_by_id[id(value)] = torch.from_numpy(array.copy())
        return {ARRAY_KEY if is_numeric_array else ESTIMATOR_KEY: encode(converted_by_id[id(value)], path)[TENSOR_KEY]}

    return encode(state, ""), tensors


def unflatten_state(value: Any, tensors: dict[str, Tensor]) -> Any:
    """Return ``value`` with each reference replaced by the object that ``tensors`` stores for it."""
    if isinstance(value, dict):
        if value.keys() == {TENSOR_KEY}:
            return tensors[value[TENSOR_KEY]]
        if value.keys() == {ARRAY_KEY}:
            return tensors[value[ARRAY_KEY]].numpy()
        if value.keys() == {ESTIMATOR_KEY}:
            return load_estimator(tensors[value[ESTIMATOR_KEY]].numpy().tobytes())
        return {key: unflatten_state(part, tensors) for key, part in value.items()}
    return [unflatten_state(part, tensors) for part in value] if isinstance(value, list) else value


def write_tensors(path: Path, tensors: dict[str, Tensor], metadata: dict[str, str] | None = None) -> None:
    with write_atomically(path) as temporary_path:
        try:
            # safetensors makes its file private to the user; a run's files follow the user's umask.
            temporary_path.touch()
            mode = temporary_path.stat().st_mode
            save_file(tensors, temporary_path, metadata)
            temporary_path.chmod(mode)
        except SafetensorError as error:
            raise OSError(f"Cannot write {path}: {error}") from None


def read_tensors(path: Path) -> tuple[dict[str, Tensor], dict[str, str]]:
    try:
        with safe_open(path, "pt") as file:
            return {name: file.get_tensor(name) for name in file.keys()}, file.metadata() or {}  # noqa: SIM118
    except (SafetensorError, FileNotFoundError) as error:
        raise create_damaged_file_error(path, error) from None


def save_state(path: Path, state: State) -> None:
    """Write ``state`` and its checksum atomically to a single safetensors file."""
    structure, tensors = flatten_state(state)
    text = json.dumps(structure)
    write_tensors(path, tensors, {"outline": text, "checksum": _compute_checksum(text, tensors)})


def load_state(path: Path, has_checksum: bool = True) -> State:
    """Return the nested dictionary in safetensors file ``path``; ``InputError`` if missing or damaged."""
    tensors, metadata = read_tensors(path)
    if has_checksum and metadata.get("checksum") != _compute_checksum(metadata.get("outline", ""), tensors):
        raise create_damaged_file_error(path, "checksum mismatch")
    return unflatten_state(json.loads(metadata["outline"]), tensors)


def is_state_valid(path: Path) -> bool:
    """Return whether ``path`` is a readable checkpoint with a matching checksum; a power failure can corrupt it."""
    try:
        load_state(path)
    except InputError:
        return False
    return True


def _compute_checksum(structure: str, tensors: dict[str, Tensor]) -> str:
    # Generators, so that the tensors are copied one at a time.
    flattened = (tensors[name].flatten() for name in sorted(tensors) if tensors[name].numel())
    buffers = (item.clone(memory_format=torch.contiguous_format).view(torch.uint8).numpy().data for item in flattened)
    return compute_digest(chain([structure.encode()], buffers))
