"""Reader of the CONN toolbox's ROI-to-ROI results. ``Z`` is ``[source, target]``, or ``[source, target, subject]``."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from neuromtl.data.readers import matlab
from neuromtl.data.readers.blocks import Block
from neuromtl.data.readers.formats import TOLERANCE
from neuromtl.errors import InputError

SUBJECT_FILE = re.compile(r"resultsROI_Subject(\d+)_Condition\d+\.mat", re.IGNORECASE)
CONDITION = re.compile(r"Condition\d+(?=.*\.mat$)")


@dataclass(frozen=True)
class Results:
    """CONN's Fisher z ``[subject, source ROI, target ROI]``, the source ROIs' names, and their target-axis indices."""

    scans: np.ndarray
    names: tuple[str, ...]
    target_indices: list[int]

    @classmethod
    def from_variables(cls, path: Path, variables: Mapping[str, np.ndarray], variable: str | None) -> Self | None:
        """Return the CONN results in a MAT-file's ``variables``; None if absent or ``variable`` names another."""
        if not {"Z", "names", "names2"} <= set(variables) or (variable != "Z" and variable in variables):
            return None
        z = variables["Z"]
        names = matlab.convert_to_strings(variables["names"])
        targets = matlab.convert_to_strings(variables["names2"])
        remedy = "In CONN's ROI-to-ROI analysis, select every region as a source and a target."
        if len(names) < 3:
            raise InputError(
                f"{path} has {len(names)} sources and no connectome; expected at least 3 sources. {remedy}"
            )
        if absent_names := sorted(set(names) - set(targets)):
            raise InputError(f"{path} has the source ROI {absent_names[0]}, which is not a target ROI. {remedy}")
        if z.shape[:2] != (len(names), len(targets)) or z.ndim > 3 or z.dtype.kind != "f":
            raise InputError(
                f"{path} names {len(names)} sources and {len(targets)} targets, but its Z holds {z.dtype} values "
                f"of shape {z.shape}; expected floats of [source, target, subject]. Use the unmodified CONN file."
            )
        return cls(np.moveaxis(np.atleast_3d(z), 2, 0), tuple(names), _find_indices(names, targets))

    def create_block(self, name: str, z: np.ndarray) -> Block:
        """Return one subject's ``z`` as ``[source ROI, source ROI]``. Raise InputError about ``name`` if asymmetric."""
        values = z[:, self.target_indices].astype(float)
        np.fill_diagonal(values, 0)
        with np.errstate(invalid="ignore"):
            is_asymmetric = (np.abs(values - values.T) > TOLERANCE).any()
        if is_asymmetric:
            raise InputError(
                f"{name} is a CONN result whose Z is not symmetric, as after a regression, semipartial or gPPI "
                "analysis. Use the results of a bivariate correlation analysis."
            )
        return Block(values, self.names, layout="matrices", fisher_z=True)


def _find_indices(names: Sequence[str], targets: Sequence[str]) -> list[int]:
    index_by_name = {name: column for column, name in reversed(list(enumerate(targets)))}
    return [index_by_name[name] for name in names]


def read_coordinates(path: Path, labels: Sequence[str]) -> np.ndarray | None:
    """Return the ``[region, 3]`` coordinates of ``labels``; None unless ``path`` is a CONN file that has them all."""
    if not matlab.is_matlab(path):
        return None
    variables = matlab.read_variables(path, ("names", "names2", "xyz"))
    if not {"names", "names2", "xyz"} <= set(variables):
        return None
    for key in ("names2", "names"):
        names = matlab.convert_to_strings(variables[key])
        if len(names) == len(variables["xyz"]) and set(labels) <= set(names):
            points = [np.ravel(point) for point in variables["xyz"][_find_indices(labels, names)]]
            if all(len(point) == 3 and point.dtype.kind in "fiu" and np.isfinite(point).all() for point in points):
                return np.array(points, float)
    return None


def parse_subject_numbers(paths: Sequence[Path]) -> list[int] | None:
    """Return each N of ``resultsROI_SubjectN_*.mat``; None if no name is such, or several files all have one N.

    Raise InputError if ``paths`` mix CONN's conditions, or these files with others.
    """
    conditions = sorted({condition for path in paths for condition in CONDITION.findall(path.name)})
    if len(conditions) > 1:
        raise InputError(
            f"data.files matches several of CONN's conditions: {', '.join(conditions)}. Restrict it to one, as in "
            f"resultsROI_Subject*_{conditions[0]}.mat, or list each in data.inputs."
        )
    numbers = [int(match[1]) for path in paths if (match := SUBJECT_FILE.fullmatch(path.name))]
    if numbers and len(numbers) < len(paths):
        other = next(path for path in paths if not SUBJECT_FILE.fullmatch(path.name))
        raise InputError(f"data.files matches CONN's per-subject results and also {other}. Use resultsROI_Subject*.")
    # With one project per subject, the number is constant, and the directory identifies the subject.
    return None if not numbers or (len(paths) > 1 and len(set(numbers)) == 1) else numbers


def match_subject_ids(
    numbers: Sequence[int], ids: Sequence[str] | None, table_ids: Sequence[str]
) -> tuple[list[str], str]:
    """Return the subject ID for each of CONN's 1-based subject ``numbers``, and a note on how they were matched.

    ``ids`` lists the project's subjects in order. If None, the table's normalised IDs must be those numbers.
    """
    last = max(numbers)
    if ids is not None:
        if len(ids) != last or min(numbers) < 1:
            raise InputError(
                f"CONN's files run from Subject{min(numbers):03d} to Subject{last:03d}, but data.stack_ids gives "
                f"{len(ids):,} IDs. List one ID for each subject from Subject001 to Subject{last:03d}."
            )
        return [ids[number - 1] for number in numbers], f"CONN's Subject001 is {ids[0]}, by data.stack_ids."
    id_by_number = {int(match[1]): name for name in table_ids if (match := re.fullmatch(r"subject_?(\d+)", name))}
    # Table IDs with gaps overlap the subject numbers only in part, and then denote different people.
    is_nested = set(id_by_number) <= set(numbers) or set(numbers) <= set(id_by_number)
    has_conn_ids = len(id_by_number) == len(table_ids) and is_nested
    if has_conn_ids or set(table_ids) in (set(map(str, numbers)), set(map(str, range(1, last + 1)))):
        return [id_by_number.get(number, str(number)) for number in numbers], (
            "CONN's Subject001 is matched to the table's subject 1, and so on. If the project has them in another "
            "order, list their IDs in a file and set data.stack_ids."
        )
    raise InputError(
        f"CONN's Subject001 to Subject{last:03d} are positions in its project, not IDs, and the IDs in data.table are "
        f"not 1 to {last}. Set data.stack_ids to a text file with the IDs in the project's order, or set "
        "data.stack_ids=table if the table's rows are in that order."
    )
