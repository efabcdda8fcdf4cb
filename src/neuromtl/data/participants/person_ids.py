"""Inference of which IDs belong to one person."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence

from neuromtl.data.participants.tables import normalise_id

#: A visit or run label at any position in an ID, as in sub-01_ses-pre, S01_visit2 and 17-baseline.
VISIT_LABEL = re.compile(
    r"[-_ .](?:ses|run|task|acq|dir)-[^\W_]+"
    r"|(?<![a-z])[-_ .]?(?:ses|session|visit|run|wave|timepoint|tp|rest)[-_ ]?\d+"
    r"|[-_ .](?:baseline|\d+_year_follow_up)_\w*arm_\d"
    r"|[-_ .](?:pre|post|baseline|bl|followup|fu|retest|test)\d*(?![a-z\d])"
    r"|^(?:pre|post|baseline|followup|retest|test)[-_ .]"
)
TIME_UNIT = r"(?:m|mo|months?|y|yr|years?|w|wk|weeks?|d|days?)"
#: A person's code that ends in a letter, before a separator: it holds a digit, or is a GUID's run of letters.
LETTER_PREFIX = r"(?:.*?\d[a-z]+|.*?(?:inv[a-z]{8}|[a-z]{12,}))(?=[-_ .])"
#: A suffix that names a time point: S001_m06, S001_12mo, OAS30001_MR_d0129, S001_V02, S001_2020-01-31.
TIME_SUFFIX = re.compile(
    rf"(.*?\d|{LETTER_PREFIX})(?:[-_ .](?:mr|mri|fmri))?"
    rf"(?:[-_ .]?(?:v|scan|month|year|week|day)[-_]?\d+|[-_ .](?:(?:{TIME_UNIT}|t|mri?)\d+|\d+{TIME_UNIT}"
    r"|sc|scmri|screening|init|(?:19|20)\d\d-?(?:0[1-9]|1[0-2])-?[0-3]\d))"
)
#: An ending that may count visits or siblings: 112-2, 112_v2, 112b.
ENDING = re.compile(r"(.*\d)(?:[-_ .]?[a-z]{1,4}[-_]?(\d+)|[-_ .](\d+)|[-_ .]?[a-d])")
#: Any suffix after such a prefix or a number, and a separator: S001_02, S001_placebo.
ANY_SUFFIX = re.compile(rf"(.*\d|{LETTER_PREFIX})[-_ .](.+)")
#: More rows than this under one name are a study or a site.
MAX_VISITS = 32
#: Up to this many rows with one prefix are visits, however few prefixes the table has.
TYPICAL_VISITS = 4


def remove_visit_labels(ids: Sequence[str]) -> list[str]:
    """Return each normalised ID without its explicit visit or run labels, such as ``ses-2``."""
    normalised = list(map(normalise_id, ids))
    return _restore_large_groups([VISIT_LABEL.sub("", text) or text for text in normalised], normalised)


def get_id_prefixes(ids: Sequence[str]) -> list[str]:
    """Return each normalised ID without its visit labels and any suffix: ``s01`` for ``S01_placebo``."""
    stems = remove_visit_labels(ids)
    matches = [TIME_SUFFIX.fullmatch(stem) or ANY_SUFFIX.fullmatch(stem) or ENDING.fullmatch(stem) for stem in stems]
    return [normalise_id(match[1]) if match else stem for match, stem in zip(matches, stems, strict=True)]


def infer_persons(ids: Sequence[str]) -> tuple[list[str], list[str]]:
    """Return ``ids`` twice: without definite visit suffixes (``_ses-2``), and without possible ones too."""
    stems = remove_visit_labels(ids)
    persons = [match[1] if (match := TIME_SUFFIX.fullmatch(stem)) else stem for stem in stems]
    endings = [
        ENDING.fullmatch(person) if person == stem else None for person, stem in zip(persons, stems, strict=True)
    ]
    # Endings that count past 9 may number the subjects of a site.
    if all(len(match[2] or match[3] or "") <= 1 for match in endings if match):
        persons = [match[1] if match else person for person, match in zip(persons, endings, strict=True)]
    persons = _restore_large_groups(persons, stems)
    stem_counts = Counter(person for person, _ in set(zip(persons, stems, strict=True)))
    if max(stem_counts.values(), default=0) > max(TYPICAL_VISITS, len(stem_counts)):
        # Few prefixes with many suffixes each: site1_M01 ... site3_M20, or densely sampled persons.
        return stems, persons
    return persons, get_id_prefixes(ids) if _has_shared_suffixes(persons) else persons


def _has_shared_suffixes(ids: Sequence[str]) -> bool:
    """Return whether many prefixes occur with the same few suffixes, which indicates visits rather than sites."""
    id_set = set(ids)
    pairs = [(normalise_id(match[1]), match[2]) for match in map(ANY_SUFFIX.fullmatch, id_set) if match]
    row_counts = Counter(prefix for prefix, _ in pairs)
    repeated = {prefix for prefix, count in row_counts.items() if count + (prefix in id_set) > 1}
    suffixes = {suffix for prefix, suffix in pairs if prefix in repeated}
    return len(repeated) >= max(3, len(suffixes))


def _restore_large_groups(persons: Sequence[str], ids: Sequence[str]) -> list[str]:
    """Return normalised ``persons``, or the row's entry of ``ids`` where a person has implausibly many rows."""
    persons = [normalise_id(person.strip("-_ .")) for person in persons]
    counts = Counter(persons)
    limit = min(MAX_VISITS, max(TYPICAL_VISITS, len(ids) // 2))
    return [person if counts[person] <= limit else text for person, text in zip(persons, ids, strict=True)]


def merge_groups(groups: Sequence[str], links: Sequence[Sequence[int]]) -> list[str]:
    """Return each row's group after merging the ``groups`` of each list of row indices in ``links`` into its first."""
    merged = list(groups)
    members = defaultdict(list)
    for row, group in enumerate(groups):
        members[group].append(row)
    for first, *others in links:
        for other in others:
            if merged[other] != merged[first]:
                for row in members.pop(merged[other]):
                    merged[row] = merged[first]
                    members[merged[first]].append(row)
    return merged
