"""Decodes the ``facts`` argument of ``SavedModel.predict`` with the rules for a participants table's cells."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from neuromtl.data.cohort import Cohort
from neuromtl.data.covariates import PREFIX, get_metadata_key, parse_covariate, read_trained_covariates, split_kind
from neuromtl.data.participants.sex import OTHER_SEXES, SEXES
from neuromtl.data.participants.tables import Table, parse_cell, parse_label
from neuromtl.errors import InputError
from neuromtl.features.base import Features
from neuromtl.features.combat import ComBat
from neuromtl.features.covariates import list_learned_levels
from neuromtl.features.pipeline import list_covariate_entries
from neuromtl.fits import State

LABEL_NAMES = ("site", "cohort")
NON_NEGATIVE_NAMES = ("motion", "volumes", "minutes", "dead_regions")
STANDARD_NAMES = (*LABEL_NAMES, "age", "sex", *NON_NEGATIVE_NAMES)


def decode_metadata(
    metadata: Any, subjects: pd.DataFrame, data: Mapping[str, Any], kinds: Mapping[str, str], learned: State
) -> pd.DataFrame:
    """Return ``subjects`` with a parsed column per key of ``metadata``, such as age; ``InputError`` if invalid.

    ``data`` holds the settings that read the training table, and ``learned`` the fitted feature steps. The
    covariates in ``kinds``, from ``list_covariate_kinds``, are accepted in addition to ``STANDARD_NAMES``.
    """
    if not isinstance(metadata, Mapping | pd.DataFrame | pd.Series):
        raise InputError(f"predict(facts=...) got a {type(metadata).__name__}; expected a dict such as {{'age': 12}}.")
    accepted_names = list(dict.fromkeys([*STANDARD_NAMES, *(split_kind(entry)[0] for entry in kinds)]))
    kind_by_key = {get_metadata_key(entry): kind for entry, kind in kinds.items()}
    columns: dict[str, Any] = {}
    for name, values in dict(metadata).items():
        key = get_metadata_key(str(name))
        if key not in kind_by_key and name not in STANDARD_NAMES:
            raise InputError(f"predict(facts=...): unknown key {name!r}; expected one of {', '.join(accepted_names)}.")
        table = _create_table(name, values, len(subjects)).mask_values(data.get("missing") or ())
        if key in kind_by_key:
            columns[key] = parse_covariate(table, name, kind_by_key[key])
        elif name in LABEL_NAMES:
            columns[name] = table.parse_labels(name)
        elif name == "sex":
            _check_sex_coding(learned)
            columns[name] = table.decode_column(name, _get_sex_codes(data.get("male")))
        else:
            columns[name] = numbers = table.parse_numbers(name)
            if name in NON_NEGATIVE_NAMES and (numbers < 0).any():
                raise InputError(f"predict(facts=...) got {name}={np.nanmin(numbers):g}; expected 0 or more, or None.")
    return subjects.assign(**columns)


def list_covariate_kinds(features: Features, learned: State) -> dict[str, str]:
    """Return ``numeric`` or ``categorical``, as in training, for each column of the table that ``features`` uses."""
    levels = list_learned_levels(learned)
    keys = {entry: get_metadata_key(entry) for entry in list_covariate_entries(features)}
    return {
        entry: "categorical" if key in levels else "numeric" for entry, key in keys.items() if key.startswith(PREFIX)
    }


def match_metadata(cohort: Cohort, features: Features, learned: State, data: Mapping[str, Any]) -> Cohort:
    """Return ``cohort`` with its labels, and its table's columns that ``features`` uses, read as in training."""
    cohort = replace(cohort, missing_codes=cohort.missing_codes or tuple(data.get("missing") or ()))
    cohort = read_trained_covariates(cohort, list_covariate_kinds(features, learned))
    return replace(cohort, subjects=match_labels(cohort.subjects, learned))


def _list_labels(learned: State) -> dict[str, list[str]]:
    sites: set[str] = set()
    cohorts: set[str] = set()
    for step in learned.values():
        if not isinstance(step, dict):
            continue
        sites.update(name for name in step.get("sites", ()) if isinstance(name, str))
        cohorts.update(name for name in step.get("cohorts", ()) if isinstance(name, str))
    combat = learned.get(ComBat.name, {})
    for batch in combat.get("batches", ()):
        cohort, site = batch.split("/", 1) if combat.get("by_cohort") else ("", batch)
        cohorts.add(cohort)
        sites.add(site)
    return {"site": sorted(sites), "cohort": sorted(cohorts)}


def match_labels(subjects: pd.DataFrame, learned: State) -> pd.DataFrame:
    """Return ``subjects`` with each site and cohort spelled as in training, so that ``nyu`` matches ``NYU``."""
    labels = _list_labels(learned)
    return subjects.assign(**{key: _normalize_spelling(subjects[key], names) for key, names in labels.items() if names})


def _normalize_spelling(column: pd.Series, names: list[str]) -> list[str]:
    spellings = {parse_label(name): name for name in names if parse_label(name)}
    return [cell if cell in names else spellings.get(parse_label(str(cell)), cell) for cell in column]


def _create_table(name: str, values: Any, scan_count: int) -> Table:
    cells = np.asarray(values, object)
    if cells.shape not in ((), (scan_count,)):
        raise InputError(
            f"predict(facts=...) got {name} with shape {cells.shape}; expected a single value, or one for each of the "
            f"{scan_count} scans."
        )
    if not all(map(pd.api.types.is_scalar, cells.flat)):
        raise InputError(f"predict(facts=...) got a nested collection for {name}; expected a number or text per scan.")
    frame = Table.from_frame(pd.DataFrame({name: np.broadcast_to(cells, scan_count).tolist()})).frame
    return Table(frame, tuple(f"predict(facts=...), scan {index + 1}" for index in range(scan_count)), "facts")


def _check_sex_coding(learned: State) -> None:
    steps = [step for step in learned.values() if isinstance(step, dict)]
    if any("sex_codes" in step and not step["has_decoded_sex"] for step in steps):
        raise InputError(
            "predict(facts=...) got sex, but the model does not record which code of its training table is male. "
            "Retrain with data.male set to that code, or omit the key 'sex' to use the training mean."
        )


def _get_sex_codes(male_code: str | None) -> dict[str, float]:
    """Return each accepted spelling of sex with its value (male 1, female 0, other NaN), given ``male_code``."""
    codes: dict[str, float] = {**SEXES, **dict.fromkeys(OTHER_SEXES, np.nan)}
    male_value = None if male_code is None else parse_cell(male_code)
    if not isinstance(male_value, float) or male_value == 1:
        codes |= {"1": 1, "0": 0}
    if male_code is not None and male_value not in (0, *map(parse_cell, codes)):
        codes[male_code] = 1
    return codes
