"""Digests of Python objects that cover the user's code and every value it references.

A digest holds no memory address, file name or line number, so unchanged code has the same digest in every process.
Functions and classes of installed packages are identified by name.
"""

import dis
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property, reduce
from importlib.machinery import PathFinder
from pathlib import Path
from types import CodeType, FunctionType, MappingProxyType, MethodType, ModuleType
from typing import Any

import numpy as np

from neuromtl import hashing

INSTALLATION_DIRECTORIES = {"site-packages", "dist-packages"}
METHOD_TYPES = (FunctionType, staticmethod, classmethod, property)
#: Class attributes that Python generates, and that do not affect behaviour.
GENERATED_ATTRIBUTES = {"_abc_impl", "__annotate__", "__annotate_func__"}


def is_library_module(module_name: str | None) -> bool:
    """Return whether the module belongs to the standard library, to neuromtl or to an installed package."""
    package_name = (module_name or "__main__").partition(".")[0]
    if package_name == "__main__":
        return False
    if package_name == "neuromtl" or package_name in sys.stdlib_module_names:
        return True
    file_name = getattr(sys.modules.get(package_name), "__file__", None) or ""
    return not INSTALLATION_DIRECTORIES.isdisjoint(Path(file_name).parts)


def is_library_function(function: Any) -> bool:
    """Return whether ``function`` can be imported from a library under its qualified name."""
    if not is_library_module(function.__module__):
        return False
    try:
        return reduce(getattr, function.__qualname__.split("."), sys.modules[function.__module__]) is function
    except (AttributeError, KeyError):
        return False


def compute_class_digest(instance: object) -> str | None:
    """Return the digest of the code of ``instance``'s class, or None if neuromtl or a library defines it."""
    if is_library_module(type(instance).__module__):
        return None
    return ObjectHasher().compute_digest(type(instance))


class ObjectHasher:
    """Hashes an object and all it references. ``matches_pickle`` is whether hashing its pickle would do as well.

    It turns False for user code, which a pickle stores by name, or if an object's pickle differs between processes.
    """

    def __init__(self) -> None:
        self.matches_pickle = True
        # Each object is retained, so that its id is not reused.
        self._visited: dict[int, tuple[object, str]] = {}

    def compute_digest(self, value: Any) -> str:
        if value is None or type(value) in (bool, int, float, complex, str):
            return hashing.compute_digest(repr(value).encode())
        if type(value) in (bytes, bytearray):
            return hashing.compute_digest(value)
        if id(value) not in self._visited:
            self._visited[id(value)] = value, "cycle"
            digests = [self.compute_digest(part) for part in self._list_parts(value)]
            self._visited[id(value)] = value, hashing.compute_digest(" ".join(digests).encode())
        return self._visited[id(value)][1]

    def _list_parts(self, value: Any) -> list[Any]:
        if type(value) in (list, tuple):
            return [type(value).__name__, *value]
        if type(value) in (dict, MappingProxyType):
            return ["dict", *value.items()]
        if isinstance(value, set | frozenset):
            return ["set", *sorted(map(self.compute_digest, value))]
        if isinstance(value, type):
            return self._list_class_parts(value)
        if isinstance(value, FunctionType):
            return self._list_function_parts(value)
        if isinstance(value, MethodType):
            return [value.__func__, value.__self__]
        if isinstance(value, CodeType):
            signature = value.co_argcount, value.co_kwonlyargcount, value.co_varnames
            return [value.co_code, value.co_exceptiontable, value.co_consts, value.co_names, signature]
        if isinstance(value, ModuleType):
            return [value.__name__, _read_user_source(value.__name__)]
        if isinstance(value, np.random.RandomState) and value is getattr(np.random.rand, "__self__", None):
            # NumPy's global generator, which every SciPy distribution refers to, differs between processes.
            self.matches_pickle = False
            return ["numpy.random"]
        torch = sys.modules.get("torch")
        if torch and isinstance(value, torch.Tensor):
            self.matches_pickle = False
            content = value.detach().cpu().to_dense().flatten().contiguous().view(torch.uint8)
            return [str(value.dtype), tuple(value.shape), content.numpy()]
        return [type(value), *_list_state(value)]

    def _list_class_parts(self, cls: type) -> list[Any]:
        if is_library_module(cls.__module__):
            return [cls.__module__, cls.__qualname__]
        self.matches_pickle = False
        attributes = {
            name: value
            for name, value in sorted(vars(cls).items())
            if name not in GENERATED_ATTRIBUTES and (not name.startswith("__") or isinstance(value, METHOD_TYPES))
        }
        return [cls.__qualname__, cls.__bases__, attributes]

    def _list_function_parts(self, function: FunctionType) -> list[Any]:
        if is_library_function(function):
            return [function.__module__, function.__qualname__]
        self.matches_pickle = False
        references = []
        for cell in function.__closure__ or ():
            # The cell of an unassigned variable is empty.
            with suppress(ValueError):
                references.append(cell.cell_contents)
        instructions = list(_iterate_instructions(function.__code__))
        if not is_library_module(function.__globals__.get("__name__")):
            for instruction in instructions:
                if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
                    references.append(function.__globals__.get(instruction.argval))
                elif instruction.opname == "IMPORT_NAME":
                    references.append(_read_user_source(instruction.argval))
        names = sorted({item.argval for item in instructions if item.opname == "LOAD_ATTR"})
        references = [_select_module_attributes(reference, names) for reference in references]
        attributes = {name: value for name, value in vars(function).items() if not name.startswith("__")}
        return [function.__code__, function.__defaults__, function.__kwdefaults__, attributes, references]


def _list_state(value: Any) -> list[Any]:
    if isinstance(value, staticmethod | classmethod):
        return [value.__func__]
    if isinstance(value, property):
        return [value.fget, value.fset]
    if isinstance(value, cached_property):
        return [value.func]
    if isinstance(value, np.ndarray) and not value.dtype.hasobject and not np.ma.isMaskedArray(value):
        return [str(value.dtype), value.shape, value.tobytes()]
    attributes = getattr(value, "__dict__", {})
    if "__wrapped__" in attributes and is_library_module(type(value).__module__):
        # A decorator such as functools.cache or numba.njit, whose own state varies between processes.
        return [attributes["__wrapped__"]]
    try:
        reduction = value.__reduce_ex__(4)
    except Exception:
        # Locks, open files and extension types raise various errors.
        return [attributes]
    if isinstance(reduction, str):
        return [reduction]
    return [list(part) if isinstance(part, Iterator) else part for part in reduction]


def _iterate_instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _iterate_instructions(constant)


def _select_module_attributes(value: Any, names: list[str]) -> Any:
    if not isinstance(value, ModuleType) or is_library_module(value.__name__):
        return value
    return {
        name: _select_module_attributes(vars(value)[name], [other for other in names if other != name])
        for name in names
        if name in vars(value)
    }


def _read_user_source(module_name: str) -> bytes | None:
    """Return the source of a user's module without importing it, or None for a library's module."""
    search_path = None
    for name in module_name.split("."):
        spec = PathFinder.find_spec(name, search_path)
        if spec is None or (search_path is None and (name == "neuromtl" or name in sys.stdlib_module_names)):
            return None
        search_path = list(spec.submodule_search_locations or ())
    if spec is None or spec.origin is None or INSTALLATION_DIRECTORIES.intersection(Path(spec.origin).parts):
        return None
    return Path(spec.origin).read_bytes()
