"""Reader of NumPy and MATLAB files that hold one scan or a stack of scans. Nothing is ever unpickled."""

import zipfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from neuromtl.data.readers import conn, matlab
from neuromtl.data.readers.blocks import Block, convert_to_matrix, strip_index
from neuromtl.data.readers.limits import MAX_ARRAY_BYTES, SPLIT_REMEDY, check_bytes
from neuromtl.data.readers.registry import SCAN_READERS
from neuromtl.data.readers.scan_sources import PartSource, ScanSource
from neuromtl.data.readers.text import read_text, translate_read_errors
from neuromtl.errors import InputError

# Converts one scan's display name and array to a block.
BlockConverter = Callable[[str, np.ndarray], Block]


def read_variables(path: Path) -> dict[str, np.ndarray]:
    """Return the arrays in ``path`` by name. A ``.npy`` file is memory-mapped."""
    if matlab.is_matlab(path):
        return matlab.read_variables(path)
    remedy = "If it holds Python objects, save them as numeric arrays: pickles can run code, and are never loaded."
    with translate_read_errors(path, "NumPy arrays", remedy):
        if path.suffix.casefold() == ".npy":
            return {path.stem: np.lib.format.open_memmap(path, mode="r")}
        with zipfile.ZipFile(path) as archive:
            check_bytes(path, sum(member.file_size for member in archive.infolist()), MAX_ARRAY_BYTES, SPLIT_REMEDY)
        with np.load(path, allow_pickle=False) as arrays:
            return dict(arrays)


def read_content(path: Path, variable: str | None) -> tuple[np.ndarray, BlockConverter]:
    """Return the array ``variable`` (by default the only scan-like one), and a function from one scan to a Block."""
    return _select_content(path, read_variables(path), variable)


@SCAN_READERS.register(".npy", ".npz", ".mat")
def read_array(path: Path, variable: str | None) -> Block:
    array, convert = read_content(path, variable)
    if array.dtype != object:
        return convert(str(path), array)
    if array.size != 1:
        raise InputError(
            f"{path} holds {array.size:,} cells or structs; expected one scan. If it holds all subjects, set "
            "data.files to this file alone and set data.stack_ids."
        )
    return convert(str(path), array[0])


def is_array_file(path: Path) -> bool:
    return SCAN_READERS.find_reader(path) is read_array


def create_parts(path: Path, scans: Iterable[np.ndarray], convert: BlockConverter) -> list[ScanSource]:
    return [PartSource(path, index, scan, convert) for index, scan in enumerate(scans)]


def _select_content(
    path: Path, arrays: Mapping[str, np.ndarray], variable: str | None
) -> tuple[np.ndarray, BlockConverter]:
    if results := conn.Results.from_variables(path, arrays, variable):
        return np.fromiter(results.scans, object, len(results.scans)), results.create_block
    array = _select_variable(path, arrays, variable)
    return array, lambda name, scan: strip_index(convert_to_matrix(name, np.atleast_2d(scan)))


def read_ids(ids: str, table_ids: Sequence[str], variables: Mapping[str, np.ndarray]) -> list[str]:
    """Return subject IDs: ``variables[ids]``, else ``table_ids`` if ``ids`` is "table", else the lines of that file."""
    if ids in variables:
        return matlab.convert_to_strings(variables[ids])
    if ids == "table":
        return list(table_ids)
    if variables and not (path := Path(ids).expanduser()).exists() and not path.is_symlink():
        raise InputError(
            f"data.stack_ids={ids} is neither a file nor a readable variable ({', '.join(variables)}). MATLAB strings "
            "and tables cannot be read, so save such IDs with cellstr."
        )
    return [line.strip() for line in read_text(Path(ids).expanduser()).splitlines() if line.strip()]


def read_stack(
    path: Path, variable: str | None, ids: str, axis: int | None, table_ids: Sequence[str]
) -> list[tuple[str, ScanSource]]:
    """Return ``(subject ID, scan source)`` for each scan in ``path``, a NumPy or MATLAB file that holds all subjects.

    ``ids`` is a variable or text file of IDs, or "table" for ``table_ids``. ``axis`` (0 or 2) is the subject axis.
    """
    variables = read_variables(path)
    names = read_ids(ids, table_ids, variables)
    variables.pop(ids, None)
    stack, convert = _select_content(path, variables, variable)
    scans = _split_stack(path, stack, ids, len(names), axis)
    reopen = partial(read_stack, path, variable, ids, axis, table_ids)
    parts = [PartSource(path, index, scan, convert, reopen) for index, scan in enumerate(scans)]
    return list(zip(names, parts, strict=True))


def _split_stack(path: Path, stack: np.ndarray, ids: str, id_count: int, axis: int | None) -> np.ndarray:
    if stack.dtype == object:
        if stack.size != id_count:
            raise InputError(
                f"{path} holds {stack.size:,} scans, but data.stack_ids={ids} gives {id_count:,} IDs. List one "
                "ID per scan, in order."
            )
        return stack
    if id_count == 1 and stack.ndim < 3:
        return stack[None]
    if stack.ndim == 2 and id_count in stack.shape:
        # A row of edges for each subject, or a column.
        return stack if len(stack) == id_count and axis != 2 else stack.T
    candidates = (0, 2) if axis is None else (axis,)
    axes = [index for index in candidates if stack.ndim == 3 and stack.shape[index] == id_count]
    if not axes:
        raise InputError(
            f"{path} has shape {stack.shape}, but data.stack_ids={ids} gives {id_count:,} IDs. Expected a "
            "three-dimensional array whose first or last axis has one entry per ID. Correct the IDs or data.stack_axis."
        )
    if len(axes) > 1:
        raise InputError(f"{path}, shape {stack.shape}: the subject axis is ambiguous. Set data.stack_axis=0 or 2.")
    return np.moveaxis(stack, axes[0], 0)


def _select_variable(path: Path, variables: Mapping[str, np.ndarray], variable: str | None) -> np.ndarray:
    if not variables:
        raise InputError(f"{path} holds no array. Save the scan as a numeric matrix.")
    if variable is not None and variable in variables:
        return variables[variable]
    if len(variables) == 1:
        return next(iter(variables.values()))
    candidates = [name for name, array in variables.items() if _can_hold_scans(array)]
    remedy = f"Set data.variable to one of: {', '.join(candidates or variables)}."
    if variable:
        raise InputError(f"{path} has no variable {variable!r}. {remedy}")
    if len(candidates) != 1:
        raise InputError(f"Cannot determine which variable of {path} holds the scan. {remedy}")
    return variables[candidates[0]]


def _can_hold_scans(array: np.ndarray) -> bool:
    if array.dtype == object:
        return any(map(_can_hold_scans, array))
    return array.dtype.kind in "fiu" and sum(length > 1 for length in array.shape) > 1
