"""Reader of MATLAB files of every version, as arrays by name. A struct's field is named ``struct.field``."""

import warnings
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from neuromtl.data.readers import limits
from neuromtl.data.readers.text import translate_read_errors

# The layout of a file of v5 to v7, from MathWorks' "MAT-File Format".
HEADER_BYTES, TAG_BYTES, COMPRESSED = 128, 8, 15

# pymatreader warns about each table, string or other object that it skips, in every subject's file.
warnings.filterwarnings("ignore", category=UserWarning, module="pymatreader")


def is_matlab(path: Path) -> bool:
    return path.suffix.casefold() == ".mat"


def read_variables(path: Path, names: Sequence[str] | None = None) -> dict[str, np.ndarray]:
    """Return all variables, or those in ``names``, by name. Cell arrays and struct array fields are 1-D arrays."""
    from pymatreader import read_mat

    with translate_read_errors(
        path, "a MATLAB file", "If it is text, as FSL's and Octave's can be, rename it to .txt."
    ):
        with path.open("rb") as file:
            _check_size(path, path.stat().st_size)
            _check_size(path, _read_uncompressed_size(file))
        content = read_mat(path, names)
        return {
            name: _convert_to_array(path, value)
            for variable, root in content.items()
            if not variable.startswith(("__", "#"))
            for name, value in _flatten_fields(variable, root)
        }


def convert_to_strings(array: np.ndarray) -> list[str]:
    """Return the names or IDs in a cell array, character matrix or numeric ``array`` as strings."""
    items = array.ravel().tolist()
    if array.dtype == object:
        return [" ".join(convert_to_strings(item)) for item in items]
    return [(item.decode(errors="replace") if isinstance(item, bytes) else str(item)).strip() for item in items]


def _check_size(path: Path, size: int) -> None:
    limits.check_bytes(path, size, limits.MAX_ARRAY_BYTES, limits.SPLIT_REMEDY)


def _read_uncompressed_size(file: BinaryIO) -> int:
    """Return the declared size in bytes of a MAT-file's variables. SciPy's ``whosmat`` omits structs and cells."""
    from scipy.io.matlab import matfile_version

    version = matfile_version(file)[0]
    sizes = []
    if version == 2:
        import h5py

        with h5py.File(file.name) as tree:
            tree.visititems(lambda _, item: sizes.append(getattr(item, "nbytes", 0)))
    elif version == 1:
        tag_dtype = np.dtype("<u4" if file.read(HEADER_BYTES).endswith(b"IM") else ">u4")
        while len(tag := file.read(TAG_BYTES)) == TAG_BYTES:
            data_type, size = np.frombuffer(tag, tag_dtype).tolist()
            end = file.tell() + size
            if data_type == COMPRESSED:
                tag = zlib.decompressobj().decompress(file.read(min(size, 1024)), TAG_BYTES)
            sizes.append(int(np.frombuffer(tag, tag_dtype)[1]))
            file.seek(end)
    return sum(sizes)


def _flatten_fields(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, list) and any(isinstance(item, dict) for item in value):
        # Structs in cells, or within a struct array. A missing field becomes empty, to keep indices aligned.
        structs = [item if isinstance(item, dict) else {} for item in value]
        keys = dict.fromkeys(key for struct in structs for key in struct)
        value = {key: [struct.get(key, []) for struct in structs] for key in keys}
    if isinstance(value, dict):
        for key, inner in value.items():
            yield from _flatten_fields(f"{name}.{key}", inner)
    elif value is not None:
        yield name, value


def _convert_to_array(path: Path, value: Any) -> np.ndarray:
    if isinstance(value, list):
        if value and all(isinstance(item, str) for item in value):
            return np.array(value)
        return np.fromiter((_convert_to_array(path, item) for item in value), object, len(value))
    if hasattr(value, "toarray"):
        _check_size(path, 8 * value.shape[0] * value.shape[1])
        return value.toarray()
    return np.array(value, copy=None, ndmin=2)
