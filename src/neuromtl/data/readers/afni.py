"""AFNI's ``.netcc`` (3dNetCorr) and ``.grid`` (3dTrackID): several named matrices under one header."""

from itertools import pairwise
from pathlib import Path

from neuromtl.data.readers.blocks import Block
from neuromtl.data.readers.registry import SCAN_READERS
from neuromtl.data.readers.text import REPLACE_REMEDY, parse_numbers, read_text
from neuromtl.errors import InputError


@SCAN_READERS.register(".netcc", ".grid")
def read_netcc(path: Path, variable: str | None = None) -> Block:
    """Return the matrix ``variable`` and its region labels; by default the first matrix, which 3dNetCorr names ``CC``.

    The file has comments, an optional row of names, a row of atlas labels, and each matrix below ``# NAME``.
    """
    lines = read_text(path).splitlines()
    comment_indices = [index for index, line in enumerate(lines) if line.lstrip().startswith("#")]
    spans = [(start, end) for start, end in pairwise([*comment_indices, len(lines)]) if any(lines[start + 1 : end])]
    header = [line for start, end in spans[:1] for line in lines[start + 1 : end] if line.strip()]
    matrices = {lines[start].strip("# \t"): (start + 1, end) for start, end in spans[1:]}
    if not matrices:
        raise InputError(f"{path} lacks the row of labels or the '# CC' line that AFNI writes. {REPLACE_REMEDY}")
    if len(header) not in (1, 2):
        raise InputError(f"{path} has {len(header)} rows of region labels; expected 1 or 2. {REPLACE_REMEDY}")
    if variable and variable not in matrices:
        raise InputError(f"{path} has no matrix {variable}. Set data.variable to one of: {', '.join(matrices)}.")
    start, end = matrices[variable or next(iter(matrices))]
    labels = header[-1].split()
    values = parse_numbers(path, "\n".join(lines[:end]), column_count=len(labels), skip_lines=start)
    if len(values) != len(labels):
        raise InputError(f"{path} has {len(values)} rows for {len(labels)} regions; expected as many. Replace it.")
    names = [name.strip() for name in header[0].strip().split("\t" if "\t" in header[0] else None)]
    # Without a label table, AFNI writes the zero-padded labels as the names.
    has_names = len(names) == len(set(names)) == len(labels) and not all(map(str.isdecimal, names))
    return Block(values, tuple(names if has_names else labels))
