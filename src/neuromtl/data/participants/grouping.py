"""The site, person and family of each row: from the keys, from conventional column names and from the IDs."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from operator import itemgetter

from neuromtl.data.participants.person_ids import (
    MAX_VISITS,
    get_id_prefixes,
    infer_persons,
    merge_groups,
    remove_visit_labels,
)
from neuromtl.data.participants.tables import Table, normalise_id, normalise_name, parse_label
from neuromtl.errors import InputError

#: The value of a column key that says that the table has no such column.
NONE = "none"
#: The value of ``data.person`` that says that an ID without its suffix names the person.
ID_PREFIX = "id_prefix"

# Patterns for ``normalise_name`` of a column. Field 54 at instance 2 is UK Biobank's imaging centre.
SITE_NAMES = (
    r"(study|scan|scanning|imaging|acquisition|mri?|data|collection|recruitment|assessment"
    r"|scanner|clinic(al)?|test(ing)?|enroll?ment|research|visit)?"
    r"(site|cent(er|re))(id|idl|name|code|key|num|number|no|label)?|institution(name)?|hospital(id)?"
    r"|abgdyndesignsite|[fx]?5420|(participant)?p54i2|ukbiobankassessmentcentre(f5420|\|?instance2)?"
)
SCANNER_NAMES = r"scanner(id|name)?|(mriinfo)?deviceserialnumber"
FAMILY_NAMES = (
    r"(rel)?(family|fam|household|pedigree|sibship|twinpair)(id|code|num|number|no)?"
    r"|fid|(pair|sibling|sib|twin)id|familyuserdefid|abgstcdesignidfam"
)
PARENT_NAMES = r"(mother|father|maternal|paternal|parent)id"
PERSON_NAMES = (
    r"(participant|subject|subj|sub|person|individual)(id|code|key|num|number|no|label)?"
    r"|patient(id|code|num|number|no)|srcsubjectid|(r|pt|e|fe|p|i|gu)id"
)
#: A column that gives one value to more persons than this may hold a category, such as family history.
MAX_FAMILY_SIZE = 12
#: In a table with fewer rows, nearly every row may have a different site.
MIN_ROWS_FOR_SITE_CHECK = 20


def is_none(value: str | None) -> bool:
    return (value or "").casefold() == NONE


@dataclass
class GroupingReader:
    """Reads a table's site, person and family columns, and records its inferences in ``columns`` and ``notes``."""

    table: Table
    ids: Sequence[str]
    scopes: Sequence[str]  # Each row's cohort name. An ID or a person's label is compared within its scope only.
    selected: Sequence[int]  # The indices of the rows in use; only these can make a column ambiguous.
    columns: dict[str, str] = field(default_factory=dict)  # The column that was read for each key.
    notes: list[str] = field(default_factory=list)

    def read_sites(self, key: str | None, target_columns: Sequence[str]) -> list[str] | None:
        """Return each row's site from column ``key`` (inferred if None), empty if missing; None without a column.

        An inferred column is ignored if it is the only one of ``target_columns``, and raises InputError if implausible.
        """
        if is_none(key):
            return None
        names = (
            [self.table.resolve_column(key)]
            if key
            else self._find_columns(SITE_NAMES) or self._find_columns(SCANNER_NAMES)
        )
        # If the site is all that is predicted, no score within sites exists.
        if not names or (not key and set(map(normalise_name, target_columns)) == {normalise_name(names[0])}):
            return None
        labels = self._merge_columns("site", names)
        counts = Counter(labels[row] for row in self.selected if labels[row])
        if not key:
            if counts.total() >= MIN_ROWS_FOR_SITE_CHECK and 2 * len(counts) > counts.total():
                raise self._create_error(
                    "site",
                    names,
                    f"it has {len(counts)} values in {counts.total()} rows (limit: {counts.total() // 2})",
                )
            self._add_note("site", names, f"{len(counts):,} sites")
        self.columns["site"] = names[0]
        return labels

    def read_persons(
        self, key: str | None, group: str | None, id_columns: Sequence[str], attributes: Sequence[Sequence[str]]
    ) -> list[list[str]]:
        """Return ``[source][row]`` person labels. The sources are a person column, if any, and then the rows' IDs.

        ``key`` and ``group`` are ``data.person`` and ``data.group``, and ``id_columns`` is each table's ID column.
        ``attributes`` are per-row values, such as site and sex, that must be equal within an inferred person.
        """
        stems = self._map_scopes(remove_visit_labels)
        if is_none(key):
            return [stems]
        if key == ID_PREFIX:
            return [self._map_scopes(get_id_prefixes)]
        if key:
            names = [self.table.resolve_column(key)]
        else:
            stems = self._map_scopes(lambda ids: infer_persons(ids)[0])
            self._check_stems(stems, attributes)
            names = [name for name in self._find_columns(PERSON_NAMES) if not self._contains_row_ids(name)]
            declared = [name for name in names if normalise_name(name) == normalise_name(group or "")]
            if declared and self._get_max_count(self._read_labels(declared[0])) <= MAX_VISITS:
                labels = list(map(normalise_id, self._read_labels(declared[0])))
                return [[label or stem for label, stem in zip(labels, stems, strict=True)], stems]
            names = [name for name in names if name not in declared]
            repeating = [name for name in names if self._get_max_count(self._read_labels(name)) > 1]
            # A column without repeats still identifies persons to a saved model, if the IDs are those of scans.
            has_person_ids = any(re.fullmatch(PERSON_NAMES, normalise_name(name)) for name in id_columns)
            names = repeating or ([] if has_person_ids else names[:1])
        if not names:
            return [stems]
        labels = list(map(normalise_id, self._merge_columns("person", names)))
        if not key:
            self._check_persons(names, labels, attributes)
            self._add_note("person", names, "rows with the same value stay in one fold")
        self.columns["person"] = names[0]
        return [[label or stem for label, stem in zip(labels, stems, strict=True)], stems]

    def read_families(self, key: str | None, persons: Sequence[str]) -> list[list[str]]:
        """Return ``[column][row]`` family labels, ``''`` if missing, from column ``key`` and then inferred columns.

        ``key=none`` gives ``[]``. ``persons`` names each row's person, so that family sizes can be checked: without
        ``key``, an implausibly large family raises InputError.
        """
        if is_none(key):
            return []
        names = self._find_columns(FAMILY_NAMES)
        if not key:
            return self._infer_families(names, persons)
        declared = self.table.resolve_column(key)
        label_lists = []
        # A declared group, such as the person, does not make relatives independent.
        if declared not in names:
            try:
                label_lists = self._infer_families(names, persons)
            except InputError as error:
                self.notes.append(f"Only data.group={key} is read as a group. {str(error).partition(' Set data.')[0]}")
        self.columns["group"] = declared
        return [self._read_labels(declared), *label_lists]

    def create_groups(
        self, subjects: Sequence[str], persons: Sequence[Sequence[str]], families: Sequence[Sequence[str]]
    ) -> list[str]:
        """Return each row's group. Rows that match in ``persons`` or ``families`` (``[column][row]``) share one."""
        groups = list(subjects)
        for labels in families[:1]:
            column = self.columns["group"]
            groups = [
                f"{column} {normalise_id(label)}" if label else group
                for label, group in zip(labels, groups, strict=True)
            ]
        for labels in families:
            groups = merge_groups(groups, _get_index_lists(map(normalise_id, labels)))
        for labels in persons:
            links = _get_index_lists(zip(self.scopes, labels, strict=True))
            if pair := _find_split_pair(groups, links):
                self.notes.append(
                    f"IDs such as {subjects[pair[0]]} and {subjects[pair[1]]} belong to one person, and stay in one "
                    "fold."
                )
            groups = merge_groups(groups, links)
        return groups

    def check_ambiguous_ids(self, groups: Sequence[str]) -> None:
        """Raise InputError if IDs that differ only in a suffix have different ``groups`` (one group name per row)."""
        prefixes = self._map_scopes(lambda ids: infer_persons(ids)[1])
        selected = set(self.selected)
        keys = (key if row in selected else "" for row, key in enumerate(zip(self.scopes, prefixes, strict=True)))
        if pair := _find_split_pair(groups, _get_index_lists(keys)):
            raise InputError(
                f"{self.table.title}: IDs such as {self.ids[pair[0]]} and {self.ids[pair[1]]} differ only in a "
                f"suffix, and may be visits of one person. Set data.person={ID_PREFIX} if they are, "
                f"data.person={NONE} if they are different persons, or data.person to a column that names the person."
            )

    def _infer_families(self, family_names: list[str], persons: Sequence[str]) -> list[list[str]]:
        names = family_names or self._find_columns(PARENT_NAMES)
        if not names:
            return []
        if family_names:
            label_lists = [self._merge_columns("group", names)]
        else:
            # Pedigree files write 0 for an unknown parent.
            label_lists = [["" if label == "0" else label for label in self._read_labels(name)] for name in names]
        person_count = len({(self.scopes[row], persons[row]) for row in self.selected})
        for labels in label_lists:
            members = {(labels[row], self.scopes[row], persons[row]) for row in self.selected if labels[row]}
            for (label, _), size in Counter(member[:2] for member in sorted(members)).most_common(1):
                if size > min(MAX_FAMILY_SIZE, max(6, person_count // 3)):
                    raise self._create_error("group", names, f"{size:,} persons have the value {label!r}")
        self._add_note("group", names, "relatives stay in one fold")
        self.columns["group"] = names[0]
        return label_lists

    def _check_stems(self, stems: Sequence[str], attributes: Sequence[Sequence[str]]) -> None:
        """Raise InputError if the persons inferred from ID suffixes coincide with sites, as with C1_M01 and C1_M02."""
        stem_count = len({stems[row] for row in self.selected})
        for values in attributes if 2 < stem_count < len(self.selected) else ():
            pair_count = len({(stems[row], values[row]) for row in self.selected})
            if pair_count == stem_count == len({values[row] for row in self.selected}):
                raise InputError(
                    f"{self.table.title}: IDs such as {self.ids[self.selected[0]]} seem to end in a visit label, but "
                    f"their prefixes coincide with the sites. Set data.person={NONE} if each row is a different "
                    "person, or data.person to a column that names the person."
                )

    def _check_persons(self, names: list[str], labels: list[str], attributes: Sequence[Sequence[str]]) -> None:
        row_count = self._get_max_count(labels)
        if row_count > (limit := min(MAX_VISITS, max(6, len(self.selected) // 3))):
            raise self._create_error(
                "person", names, f"{row_count:,} rows have the same value (one person may have at most {limit} rows)"
            )
        for values in attributes:
            first_values: dict[tuple[str, str], str] = {}
            for row in self.selected:
                person = (self.scopes[row], labels[row])
                if labels[row] and values[row] and first_values.setdefault(person, values[row]) != values[row]:
                    raise self._create_error(
                        "person",
                        names,
                        f"rows with the value {labels[row]!r} differ in site or sex "
                        f"({first_values[person]!r} and {values[row]!r})",
                    )

    def _find_columns(self, pattern: str) -> list[str]:
        """Return the non-empty columns whose names match ``pattern``, the most complete first."""
        names = [name for name in self.table.frame if re.fullmatch(pattern, normalise_name(name))]
        counts = {name: sum(map(bool, self._read_labels(name))) for name in names}
        return sorted(filter(counts.get, names), key=lambda name: -counts[name])

    def _read_labels(self, name: str) -> list[str]:
        return [label if parse_label(label) else "" for label in self.table.parse_labels(name)]

    def _merge_columns(self, key: str, names: list[str]) -> list[str]:
        """Return each row's first non-empty value in the columns ``names``; raise if they group rows differently."""
        columns = list(map(self._read_labels, names))
        merged = [next(filter(None, labels), "") for labels in zip(*columns, strict=True)]
        for labels in columns:
            pairs = {(merged[row], labels[row]) for row in self.selected if labels[row]}
            if any(len(set(side)) < len(pairs) for side in zip(*pairs, strict=True)):
                raise self._create_error(key, names, "they group the rows differently")
        return merged

    def _contains_row_ids(self, name: str) -> bool:
        pairs = zip(self.table.get_cells(name), self.ids, strict=True)
        return all(normalise_id(cell) == normalise_id(subject) for cell, subject in pairs if cell)

    def _get_max_count(self, labels: Sequence[str]) -> int:
        counts = Counter((self.scopes[row], normalise_id(labels[row])) for row in self.selected if labels[row])
        return max(counts.values(), default=0)

    def _map_scopes(self, function: Callable[[Sequence[str]], list[str]]) -> list[str]:
        """Apply ``function`` to each cohort's IDs separately, and return the concatenated results, one per row."""
        blocks = groupby(zip(self.scopes, self.ids, strict=True), key=itemgetter(0))
        return [label for _, block in blocks for label in function([subject for _, subject in block])]

    def _add_note(self, key: str, names: Sequence[str], effect: str) -> None:
        self.notes.append(
            f"data.{key} is inferred from the column name {', '.join(names)}: {effect}. "
            f"data.{key}={NONE} disables this."
        )

    def _create_error(self, key: str, names: Sequence[str], reason: str) -> InputError:
        meaning = "family" if key == "group" else key
        return InputError(
            f"{self.table.title}: cannot infer whether {' or '.join(names)} names the {meaning}, since {reason}. Set "
            f"data.{key} to the {meaning} column, as in data.{key}={names[0]}, or data.{key}={NONE} if there is none."
        )


def _get_index_lists(keys: Iterable[Hashable]) -> list[list[int]]:
    indices = defaultdict(list)
    for index, key in enumerate(keys):
        if key:
            indices[key].append(index)
    return list(indices.values())


def _find_split_pair(groups: Sequence[str], links: Iterable[Sequence[int]]) -> tuple[int, int] | None:
    """Return two row indices that are in one list of ``links`` but in different ``groups``; None if there are none."""
    return next(((rows[0], row) for rows in links for row in rows if groups[row] != groups[rows[0]]), None)
