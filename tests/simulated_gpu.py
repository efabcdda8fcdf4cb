"""A simulated GPU for a CPU build of PyTorch, which raises the same device errors as CUDA.

Values stay in the CPU's memory, and their storage carries a flag that ``device``, ``is_cuda`` and ``is_cpu`` read. So
the GPU's branches run, Lightning's among them. CUDA's rounding, streams, graphs and memory are not simulated.
"""

import warnings
from collections import Counter
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

CPU, GPU = torch.device("cpu"), torch.device("cuda", 0)
#: The result is on the first argument's device, and the other arguments may be on any device.
FIRST_ARGUMENT_OPERATIONS = {
    "copy_",
    "view_as",
    "expand_as",
    "reshape_as",
    "_has_compatible_shallow_copy_type",
    "new_tensor",
}
PRODUCTS = {"matmul", "__matmul__", "__rmatmul__", "mm", "bmm", "mv", "dot", "einsum", "tensordot"}
#: Unlike pointwise operations, these refuse even a zero-dimensional CPU tensor.
NO_SCALARS = PRODUCTS | {
    "cat",
    "stack",
    "addcmul",
    "addcmul_",
    "addcdiv_",
    "clamp",
    "clamp_",
    "searchsorted",
    "isin",
    "index_select",
    "gather",
}
INDEXING = {"__getitem__", "__setitem__", "index_put", "index_put_"}
HOST_READS = {"item", "tolist", "nonzero", "__bool__", "__float__", "__int__"}


def _get_storage(tensor):
    # A tensor inside vmap wraps the one that has the storage.
    while torch._C._functorch.is_batchedtensor(tensor):
        tensor = torch._C._functorch.get_unwrapped(tensor)
    return tensor.untyped_storage()


def is_on_gpu(tensor):
    return hasattr(_get_storage(tensor), "on_gpu")


def _is_gpu_device(device):
    return isinstance(device, int) or torch.device(device).type == "cuda"


def _set_gpu_flag(tensor, gpu=True):
    if gpu:
        _get_storage(tensor).on_gpu = True
    return tensor


def _iter_tensors(values):
    for value in values:
        if isinstance(value, tuple | list):
            yield from _iter_tensors(value)
        elif isinstance(value, Tensor):
            yield value


def _move_tensor(tensor, *targets, copy=False, **keywords):
    gpu, dtype = is_on_gpu(tensor), tensor.dtype
    for target in (*targets, *keywords.values()):
        if isinstance(target, Tensor):
            gpu, dtype = is_on_gpu(target), target.dtype
        elif isinstance(target, torch.dtype):
            dtype = target
        elif isinstance(target, str | torch.device):
            gpu = _is_gpu_device(target)
    return _set_gpu_flag(tensor.to(dtype, copy=copy or gpu != is_on_gpu(tensor)), gpu)


def _check_indexing(tensor, key, value=None, *_):
    parts = key if isinstance(key, tuple) else (key,)
    # A zero-dimensional integer tensor is treated as a Python integer.
    arrays = [index for index in _iter_tensors(parts) if index.dim() or index.dtype == torch.bool]
    if not is_on_gpu(tensor) and any(map(is_on_gpu, arrays)):
        raise RuntimeError("indices should be either on cpu or on the same device as the indexed tensor")
    # A slice is filled by a copy, which may cross devices.
    scattered = arrays or any(isinstance(index, list | np.ndarray) for index in parts)
    if scattered and isinstance(value, Tensor) and value.dim() and is_on_gpu(value) != is_on_gpu(tensor):
        raise RuntimeError("Expected all tensors to be on the same device, in an indexed assignment")


def _check_operands(name, tensors, out):
    in_place = (name.endswith("_") and not name.endswith("__")) or name in ("__iand__", "__ior__")
    written = tensors[0] if in_place else out
    if any(not is_on_gpu(tensor) and (tensor.dim() or name in NO_SCALARS or tensor is written) for tensor in tensors):
        operands = [("cuda" if is_on_gpu(tensor) else "cpu", *tensor.shape) for tensor in tensors]
        raise RuntimeError(f"Expected all tensors to be on the same device, in {name}: {operands}")
    if name in PRODUCTS and not tensors[0].is_floating_point():
        raise RuntimeError(f'"addmm_cuda" not implemented for {tensors[0].dtype}')


def _is_synchronizing(name, args, result):
    if name in ("to", "type_as", "cpu", "cuda", "tensor", "as_tensor"):
        return is_on_gpu(result) != (isinstance(args[0], Tensor) and is_on_gpu(args[0]))
    return name in HOST_READS and is_on_gpu(args[0])


class _DeviceCheckMode(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.operations = Counter()
        self.sync_debug_mode = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = self.call_function(function, args, kwargs)
        is_checked = self.sync_debug_mode and not (kwargs or {}).get("non_blocking")
        if is_checked and _is_synchronizing(getattr(function, "__name__", ""), args, result):
            warnings.warn("called a synchronizing CUDA operation", stacklevel=2)
        return result

    def call_function(self, function, args, kwargs):
        name, kwargs = getattr(function, "__name__", ""), dict(kwargs or {})
        if name == "__get__":
            return self.get_attribute(function, args[0])
        if name in ("device", "_parse_to", "__set__"):
            return function(*args, **kwargs)
        if name in ("cpu", "cuda"):
            return _move_tensor(args[0], name)
        if name in ("to", "type_as"):
            return _move_tensor(*args, **kwargs)
        tensors = list(_iter_tensors((*args, *kwargs.values())))
        gpu = any(map(is_on_gpu, tensors))
        if gpu and name in ("numpy", "__array__"):
            raise TypeError("can't convert cuda:0 device type tensor to numpy. Use Tensor.cpu() first.")
        if kwargs.get("device") is not None:
            gpu, kwargs["device"] = _is_gpu_device(kwargs["device"]), CPU
            if name in ("as_tensor", "asarray"):
                return _move_tensor(function(*args, **kwargs), GPU if gpu else CPU)
        elif gpu and name in ("tensor", "as_tensor"):
            gpu = isinstance(args[0], Tensor)
        elif gpu and name in INDEXING | FIRST_ARGUMENT_OPERATIONS:
            if name in INDEXING:
                _check_indexing(*args)
            gpu = is_on_gpu(args[0])
        elif gpu:
            _check_operands(name, tensors, kwargs.get("out"))
        if (generator := kwargs.get("generator")) is not None and (generator.device == GPU) != gpu:
            raise RuntimeError(f"Expected a '{'cuda' if gpu else 'cpu'}' device type for generator")
        result = function(*args, **kwargs)
        if gpu:
            self.operations[name] += 1
            for output in _iter_tensors((result,)):
                if not any(_get_storage(output) is _get_storage(tensor) for tensor in tensors):
                    _set_gpu_flag(output)
        return result

    def get_attribute(self, getter, tensor):
        name = getattr(getter.__self__, "__name__", "")
        if name in ("device", "is_cuda", "is_cpu"):
            gpu = is_on_gpu(tensor)
            return {"device": GPU if gpu else CPU, "is_cuda": gpu, "is_cpu": not gpu}[name]
        value = getter(tensor)
        # Autograd bypasses this mode, so gradients are flagged on access.
        return _set_gpu_flag(value, is_on_gpu(tensor)) if name == "grad" and value is not None else value


class _Generator(torch.Generator):
    device = CPU

    def __new__(cls, device="cpu"):
        return super().__new__(cls)

    def __init__(self, device="cpu"):
        self.device = GPU if _is_gpu_device(device) else CPU


@contextmanager
def simulate_gpu(free_bytes=40e9, name="Simulated"):
    """Simulate a GPU, and yield a counter of the operations that run on it."""
    return_values = {
        "is_available": True,
        "device_count": 1,
        "current_device": 0,
        "get_device_name": name,
        "get_device_capability": (9, 0),
        "get_device_properties": SimpleNamespace(name=name, major=9, minor=0),
        "mem_get_info": (int(free_bytes), int(free_bytes)),
        "memory_reserved": 0,
        "memory_allocated": 0,
        "is_current_stream_capturing": False,
        "get_rng_state_all": [],
        **dict.fromkeys(("set_device", "empty_cache", "synchronize", "set_rng_state_all")),
    }
    functions = {
        key: lambda *_, return_value=return_value, **__: return_value for key, return_value in return_values.items()
    }
    mode = _DeviceCheckMode()
    functions["get_sync_debug_mode"] = lambda: mode.sync_debug_mode
    functions["set_sync_debug_mode"] = lambda value: setattr(mode, "sync_debug_mode", value)
    with (
        mock.patch.multiple(torch.cuda, **functions),
        # An optimizer asks the current stream whether it is capturing a graph.
        mock.patch.object(torch.accelerator, "current_stream", lambda: SimpleNamespace(is_capturing=lambda: False)),
        mock.patch.object(torch, "Generator", _Generator),
        mode,
    ):
        yield mode.operations
