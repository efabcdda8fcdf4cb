"""Exclusion of the rows and columns of a scan whose names show that they are not regions."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import lru_cache

from neuromtl.data.readers.blocks import Block, is_index

#: Nuisance regressors and row metadata, as fMRIPrep, C-PAC, CONN and nilearn name them. A name is matched whole,
#: without case and punctuation, so an atlas's ``Left-Cerebral-White-Matter`` is a region.
NON_REGION_NAME = re.compile(
    r"(global(signal|mean)?|gsr?|meansignal|wholebrain|csf|wm|csfwm|whitematter|(trans|rot)[xyz]|roll|pitch|yaw"
    r"|fd|framewisedisplacement|(non)?(std)?dvars|rmsd)(mean)?(derivative1)?(power2)?"
    r"|([atcw]?compcor|cosine|motionoutlier|nonsteadystate(outlier)?|aromamotion)\d+"
    r"|constant|intercept|(linear|quadratic)trend|censor(ed)?|outliers?|background"
    r"|time(point|s|sec|seconds|stamp)?|volume|frame|index|run|session|(subject|participant)(id)?"
)
#: Names that a region may have too, so the column's values must also rise in equal steps. pandas and R give
#: ``Unnamed: 0`` and ``X`` to the row numbers of a table that is read and written again.
COUNTER_NAME = re.compile(r"tr?|x(\.\d+)?|unnamed: [\d.]+", re.IGNORECASE)
STATISTIC = r"(?i:(?:nz)?(?:mean|median|med|mode|min|max|sum|count|voxels|sigma|std|sd|var))"
STATISTIC_FORMS = (
    re.compile(rf"(?P<statistic>{STATISTIC})[_ ](?P<region>.+)"),
    re.compile(rf"(?P<region>.+)[_ ](?P<statistic>{STATISTIC})"),
)
#: The statistics that measure a region's signal, in order of preference. The parser removes AFNI's ``Mean_``.
SIGNAL_STATISTICS = ("", "mean", "nzmean", "median", "med", "nzmed")


def exclude_non_regions(block: Block, keep_patterns: tuple[str, ...], is_matrix: bool) -> Block:
    """Return the labelled array ``block`` without non-region rows and columns, such as ``csf``; a note lists any.

    Names that match the globs ``keep_patterns`` are retained. If ``is_matrix``, both axes share one axis's labels.
    """
    rows = block.rows or (block.columns if is_matrix else None)
    columns = block.columns or (block.rows if is_matrix else None)
    excluded = _find_non_regions(columns or (), keep_patterns) + _find_non_regions(rows or (), keep_patterns)
    if not is_matrix:
        excluded += _find_counter_columns(block, keep_patterns)
    if not excluded:
        return block
    values = block.values
    if rows:
        values = values[[name not in excluded for name in rows]]
    if columns:
        values = values[:, [name not in excluded for name in columns]]
    names = ", ".join(dict.fromkeys(excluded))
    rows = block.rows and tuple(name for name in block.rows if name not in excluded)
    columns = block.columns and tuple(name for name in block.columns if name not in excluded)
    note = f"Excluded as non-regions, unless listed in data.keep_columns: {names}."
    return replace(block, values=values, rows=rows, columns=columns, notes=(*block.notes, note))


def is_non_region_name(name: str) -> bool:
    return bool(NON_REGION_NAME.fullmatch(re.sub(r"[\W_]", "", name.casefold())))


def _find_counter_columns(block: Block, keep_patterns: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(
        name
        for index, name in enumerate(block.columns or ())
        if COUNTER_NAME.fullmatch(name)
        and is_index(block.values[:, index])
        and not any(fnmatchcase(name, pattern) for pattern in keep_patterns)
    )


@lru_cache(maxsize=16)
def _find_non_regions(labels: tuple[str, ...], keep_patterns: tuple[str, ...]) -> tuple[str, ...]:
    names = list(filter(is_non_region_name, labels))
    names += _find_other_statistics([name for name in labels if name not in names])
    return tuple(name for name in names if not any(fnmatchcase(name, pattern) for pattern in keep_patterns))


def _find_other_statistics(labels: Sequence[str]) -> list[str]:
    """Return the labels to drop, such as ``std_A`` beside ``mean_A``, if every region has several statistics."""
    for form in STATISTIC_FORMS:
        labels_by_statistic: dict[str, dict[str, str]] = defaultdict(dict)
        for label in labels:
            match = form.fullmatch(label)
            statistic, region = (match["statistic"].casefold(), match["region"]) if match else ("", label)
            labels_by_statistic[statistic][region] = label
        region_sets = {frozenset(by_region) for by_region in labels_by_statistic.values()}
        if len(labels_by_statistic) > 1 and len(region_sets) == 1:
            signal = next((name for name in SIGNAL_STATISTICS if name in labels_by_statistic), None)
            signal_labels = set(labels_by_statistic[signal].values()) if signal is not None else set()
            return [label for label in labels if label not in signal_labels]
    return []
