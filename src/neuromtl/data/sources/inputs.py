"""``data.inputs``: several inputs for each subject, read separately and then joined by subject."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
from pydantic import PrivateAttr

from neuromtl.data.assembly.cohort_reader import create_summary_notes
from neuromtl.data.assembly.region_naming import RegionKeys
from neuromtl.data.assembly.targets import TargetedSource
from neuromtl.data.checks.quality import THRESHOLDS, Quality
from neuromtl.data.cohort import Cohort, Input, Locations
from neuromtl.data.participants.person_ids import merge_groups
from neuromtl.data.tabular_features import TabularKeys, check_tabular_leakage
from neuromtl.errors import InputError

NO_VALUES = "no values"
SECONDARY_SERIES = "only those of the first input are kept. List these scans first in data.inputs"


@dataclass(frozen=True)
class SecondaryInput:
    """An input, such as a second atlas, whose ``values`` have a row for each subject of the first input's cohort."""

    values: Input
    reasons: np.ndarray  # Why each subject lacks this input; empty for those who have it.
    notes: Sequence[str]
    links: Sequence[Sequence[int]] = ()  # Lists of the row indices that this input assigns to one person or family.
    duplicate_of: pd.Series | None = None  # By subject ID.

    @classmethod
    def from_tabular(cls, values: Input, notes: Sequence[str]) -> Self:
        return cls(values, np.where(values.present_mask, "", NO_VALUES), notes)

    @classmethod
    def from_cohort(cls, cohort: Cohort, first: Cohort, quality: Quality) -> Self:
        """Return ``cohort``'s input in the subject order of ``first``; NaN if absent or a series fails ``quality``."""
        subjects = first.subjects["subject"]
        groups = cohort.subjects.set_index("subject")["group"]
        if cohort.subjects["volumes"].notna().any():
            disabled = {key: None for key, column, _ in THRESHOLDS if cohort.subjects[column].isna().all()}
            rejections = quality.model_copy(update=disabled).get_exclusion_reasons(cohort.subjects)
            for reason in sorted(set(rejections) - {""}):
                rejected = groups.index[rejections == reason]
                cohort = cohort.leave_out(cohort.subjects["subject"].isin(rejected).to_numpy(), reason)
        rows = pd.Index(cohort.subjects["subject"]).get_indexer(pd.Index(subjects))
        if (rows < 0).all():
            raise InputError(
                f"No subject is in every item of data.inputs: the first has {len(first):,} usable subjects, and a "
                f"later one has {len(cohort):,} others. Check their IDs and the quality thresholds."
            )
        values = cohort.primary_input.drop_series(SECONDARY_SERIES).take(rows)
        for array in (values.edges, *values.views.values()):
            array[rows < 0] = np.nan
        inclusion = cohort.inclusion_table.drop_duplicates("subject").set_index("subject")
        links = pd.Series(range(len(first))).groupby(subjects.map(groups)).indices.values()
        notes = [note for note in cohort.notes if note not in first.notes and " subjects used" not in note]
        reasons = np.where(rows < 0, subjects.map(inclusion["reason"]), "")
        return cls(values, reasons, notes, [np.asarray(link).tolist() for link in links], inclusion["duplicate_of"])


def join_inputs(name: str, cohort: Cohort, others: Sequence[SecondaryInput], predicting: bool) -> Cohort:
    """Return ``cohort`` with the inputs ``others``. A subject that lacks one is excluded, unless ``predicting``."""
    titles = [f"input {number}" for number in range(1, len(others) + 2)]
    old_summary = create_summary_notes(name, cohort.inclusion_table, cohort.subjects)[0]
    groups = cohort.subjects["group"].tolist()
    inclusion = cohort.inclusion_table
    reasons = np.full(len(cohort), "", object)
    notes = []
    for title, other in zip(titles[1:], others, strict=True):
        groups = merge_groups(groups, other.links)
        if other.duplicate_of is not None:
            combined = inclusion["duplicate_of"] + "; " + inclusion["subject"].map(other.duplicate_of).fillna("")
            duplicates = ["; ".join(sorted(set(names.split("; ")) - {""})) for names in combined]
            inclusion = inclusion.assign(duplicate_of=duplicates)
        notes += [f"{title.capitalize()}: {note}" for note in other.notes]
        missing_mask = other.reasons != ""
        if missing_mask.any():
            counts = ", ".join(f"{n:,} {reason}" for reason, n in Counter(other.reasons[missing_mask]).most_common())
            outcome = "are predicted without it" if predicting else "are excluded"
            notes.append(f"{missing_mask.sum():,} subjects lack {title} ({counts}), and {outcome}.")
        reasons = np.where(missing_mask & (reasons == ""), f"lacks {title}: " + other.reasons.astype(object), reasons)
    inputs = dict(zip(titles, [cohort.primary_input, *(other.values for other in others)], strict=True))
    cohort = replace(cohort, inputs=inputs, subjects=cohort.subjects.assign(group=groups), inclusion_table=inclusion)
    if not predicting:
        by_subject = pd.Series(reasons, cohort.subjects["subject"])
        for reason in sorted(set(reasons) - {""}):
            cohort = cohort.leave_out((cohort.subjects["subject"].map(by_subject) == reason).to_numpy(), reason)
        for task, target in zip(cohort.tasks, cohort.targets.T, strict=True):
            if np.isnan(target).all() and not task.auxiliary:
                raise InputError(f"No subject of task {task.name} has every input. Fix data.inputs. {' '.join(notes)}")
        check_tabular_leakage(cohort)
    new_summary = create_summary_notes(name, cohort.inclusion_table, cohort.subjects)[0]
    return replace(cohort, notes=(*(new_summary if note == old_summary else note for note in cohort.notes), *notes))


class MultiInputSource(TargetedSource, Quality, RegionKeys):
    """A cohort config whose ``inputs`` each override its file settings (``scan_keys``) or name tabular features."""

    scan_keys: ClassVar[tuple[str, ...]]

    inputs: tuple[dict[str, Any], ...] | None = None

    #: The source of each input, if a training run has supplied their unset keys.
    _input_sources: Sequence[Any] = PrivateAttr(())

    def prepare_input(self, locations: Locations) -> None:
        """Download the missing files of a single-input source."""

    def load_input(self, locations: Locations, predicting: bool) -> Cohort:
        """Read the cohort of a single-input source."""
        raise NotImplementedError

    def prepare(self, locations: Locations) -> None:
        for source in self.list_input_sources():
            if not isinstance(source, TabularKeys):
                source.prepare_input(locations)

    def load(self, locations: Locations, predicting: bool = False) -> Cohort:
        first, *rest = self.list_input_sources()
        if isinstance(first, TabularKeys):
            raise InputError("The first item of data.inputs must be scans. List tabular features after it.")
        cohort = first.load_input(locations, predicting)
        others = [
            SecondaryInput.from_tabular(*source.read(cohort, first))
            if isinstance(source, TabularKeys)
            else SecondaryInput.from_cohort(source.disable_thresholds().load_input(locations, predicting), cohort, self)
            for source in rest
        ]
        if others:
            cohort = join_inputs(self.name, cohort, others, predicting)
        cohort = self.add_covariates(self.apply_region_names(cohort), predicting)
        return replace(cohort, origin=self.describe()) if self.inputs else cohort

    def list_input_sources(self) -> "Sequence[Self | TabularKeys]":
        """Return a config for each input: a single-input copy of this one for scans, or TabularKeys for features."""
        return self._input_sources or [self.create_input_source(item) for item in self.inputs or ()] or [self]

    def create_input_source(self, item: Mapping[str, Any]) -> "Self | TabularKeys":
        if item.keys() & {"features", "columns"}:
            return TabularKeys.parse(item, "data.inputs")
        return self.override_scan_keys(item)

    def override_scan_keys(self, item: Mapping[str, Any]) -> Self:
        """Return a single-input copy of this config with the keys in ``item``, which must be among ``scan_keys``."""
        if unknown := [key for key in item if key not in self.scan_keys]:
            raise InputError(
                f"An item of data.inputs cannot set {unknown[0]}. It takes {', '.join(self.scan_keys)}; or, for "
                "tabular features, features and columns."
            )
        base_keys = {key: value for key, value in self.describe().items() if key not in ("name", "inputs")}
        return self.parse(base_keys | dict(item), "data.inputs")

    def disable_thresholds(self) -> Self:
        return self.model_copy(update={key: None for key, *_ in THRESHOLDS})
