"""The inputs that a saved model expects, and reading them from the arguments of ``SavedModel.predict``."""

import glob
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from os import PathLike
from typing import Any, Self

import numpy as np
import pandas as pd

from neuromtl.data.checks.resemblance import MeanConnectomes
from neuromtl.data.cohort import SCANS, Cohort, Input
from neuromtl.data.inference.format_inference import FormatSettings
from neuromtl.data.participants.table_keys import ID_NAMES, find_columns
from neuromtl.data.participants.tables import Table
from neuromtl.data.regions.atlas import Regions
from neuromtl.data.sources.arrays import from_scans
from neuromtl.data.tabular_features import select_feature_columns
from neuromtl.errors import InputError

#: Format settings of the training files, which apply to new files whose format is ambiguous.
INHERITED_FORMAT_KEYS = ("fisher_z", "triangle", "region_columns")
#: The keys that an item of ``inputs`` may have besides ``scans``.
SCAN_KEYS = (
    *("region_names", "layout", "orientation", "weights", "variable", "keep_columns", "symmetrize"),
    *INHERITED_FORMAT_KEYS,
)


@dataclass(frozen=True)
class InputSpecification:
    """One input's expected format. ``weights``: connection weights, not correlations; ``columns``: feature names."""

    regions: Regions | None
    feature_count: int
    weights: bool
    columns: tuple[str, ...] = ()
    mean_connectomes: MeanConnectomes | None = None

    @classmethod
    def from_cohort(cls, cohort: Cohort) -> Self:
        first_input = cohort.primary_input
        means = MeanConnectomes.from_cohort(cohort) if cohort.regions else None
        return cls(first_input.regions, first_input.edges.shape[1], first_input.weights, first_input.columns, means)


def read_inputs(
    specifications: Sequence[InputSpecification],
    data: Mapping[str, Any],
    scans: Any,
    reading: Mapping[str, Any],
    inputs: Sequence[Any],
) -> Cohort:
    """Return a cohort of ``scans``, read with the keys in ``reading``, and of the additional ``inputs``.

    ``specifications`` describes each input of the model, and ``data`` has the settings of its training cohort.
    """
    if not isinstance(inputs, list | tuple):
        raise InputError(f"inputs has type {type(inputs).__name__}; expected a list with an item for each other input.")
    if len(inputs) >= len(specifications):
        raise InputError(
            f"inputs has {len(inputs)} items, but the model takes {len(specifications) - 1} besides its scans. "
            "Pass one item for each additional input of its training cohort, with all subjects in that item."
        )
    overrides = dict(enumerate(data.get("inputs") or ()))
    settings = [{**data, **overrides.get(index, {})} for index in range(len(specifications))]
    if specifications[0].regions is None:
        edges = np.atleast_2d(np.asarray(scans, np.float32))
        subjects = pd.DataFrame({"subject": range(len(edges)), "cohort": "", "site": ""})
        cohort = Cohort(subjects, subjects, {SCANS: Input(edges)}, (), np.empty((len(edges), 0)), subjects)
    else:
        cohort = _read_connectomes(scans, specifications[0], settings[0], reading)
    if not inputs:
        return cohort
    values = {"input 1": cohort.primary_input}
    for index, item in enumerate(inputs, 1):
        try:
            values[f"input {index + 1}"] = _read_item(item, specifications[index], settings[index], len(cohort))
        except InputError as error:
            raise InputError(f"Input {index + 1} (inputs[{index - 1}]): {error}") from None
    return replace(cohort, inputs=values)


def _read_connectomes(
    scans: Any, expected: InputSpecification, data: Mapping[str, Any], reading: Mapping[str, Any]
) -> Cohort:
    assert expected.regions is not None
    settings: dict[str, Any] = {key: data.get(key) for key in INHERITED_FORMAT_KEYS}
    settings = {key: value for key, value in settings.items() if not isinstance(value, list)}
    keep_columns = tuple(map(glob.escape, expected.regions.names))
    symmetrize = data.get("symmetrize") is True
    defaults = FormatSettings(weights=expected.weights, keep_columns=keep_columns, symmetrize=symmetrize, **settings)
    return from_scans(scans, expected_regions=expected.regions, trained=defaults, **reading)


def _read_item(item: Any, expected: InputSpecification, data: Mapping[str, Any], scan_count: int) -> Input:
    main_key, *other_keys = ("features",) if expected.regions is None else ("scans", *SCAN_KEYS)
    keys = dict(item) if isinstance(item, Mapping) else {main_key: item}
    if main_key not in keys or keys.keys() - {main_key, *other_keys}:
        optional = f", and optionally {', '.join(other_keys)}" if other_keys else ""
        raise InputError(
            f"it has the keys {list(keys)[:5]}; expected {main_key!r}{optional}. List the model's inputs in their "
            "training order, each with its subjects in the order of scans."
        )
    values = keys.pop(main_key)
    result = (
        _read_features(values, expected)
        if expected.regions is None
        else _read_connectomes(values, expected, data, keys).primary_input
    )
    if len(result.edges) != scan_count:
        raise InputError(f"it has {len(result.edges):,} subjects; expected one for each of the {scan_count:,} scans.")
    return result


def _read_features(values: Any, expected: InputSpecification) -> Input:
    if isinstance(values, pd.Series) and expected.feature_count > 1:
        values = values.to_frame().T
    if isinstance(values, str | PathLike):
        raise InputError(f"features={values} is a path; expected a DataFrame or an array with a row for each scan.")
    if isinstance(values, pd.DataFrame):
        if id_columns := set(find_columns(Table.from_frame(values), ID_NAMES)) - set(expected.columns):
            raise InputError(
                f"it has the ID column {min(id_columns)}, but scans have no IDs to match. Put its rows in the order "
                "of scans, and drop that column."
            )
        names = tuple(map(str, values.columns))
        values = select_feature_columns(Input(values.to_numpy(na_value=np.nan), columns=names), expected.columns).edges
    try:
        rows = np.asarray(values, np.float32)
    except (TypeError, ValueError) as error:
        raise InputError(f"expected a table of numbers ({error}). Use NaN for missing values.") from None
    if np.isinf(rows).any():
        raise InputError("it has an infinite feature. Replace it with NaN.")
    is_column = rows.ndim < 2 and expected.feature_count == 1
    return Input(rows.reshape(-1, 1) if is_column else np.atleast_2d(rows), columns=expected.columns)
