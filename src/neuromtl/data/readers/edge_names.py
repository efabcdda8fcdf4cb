"""Parsing of names that identify an edge by its two regions."""

import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import takewhile

import numpy as np

# Separators between the two regions of an edge name. Those least likely inside a region name come first.
SEPARATORS = ("<->", "->", "--", "__", "_to_", " to ", "_x_", "_vs_", "~", "|", ":", ",", "-", "_", ".", " ")


def infer_region_count(edge_count: int) -> int | None:
    """Return the size of the matrix with ``edge_count`` values above its diagonal; None if there is none."""
    region_count = (1 + math.isqrt(1 + 8 * edge_count)) // 2
    return region_count if region_count > 2 and region_count * (region_count - 1) == 2 * edge_count else None


@lru_cache(maxsize=8)
def parse_edge_names(header: tuple[str, ...]) -> tuple[tuple[str, ...], np.ndarray, np.ndarray] | None:
    """Return (region names, index of each A, index of each B) of edge names like ``A-B``; None if a pair is absent."""
    for pairs in _split_header(header) if len(header) > 2 else ():
        # In either triangle order, the first two edges have the first region in common.
        common_names = [name for name in pairs[0] if name in pairs[1]]
        names = list(dict.fromkeys([*common_names, *(name for pair in pairs for name in pair)]))
        if all(map(str.isdecimal, names)):
            names.sort(key=lambda name: (len(name), name))
        edges = {frozenset(pair) for pair in pairs if pair[0] != pair[1]}
        if infer_region_count(len(edges)) == len(names) and len(set(pairs)) == len(pairs):
            index_by_name = {name: index for index, name in enumerate(names)}
            first, second = np.array([[index_by_name[name] for name in pair] for pair in pairs]).T
            return tuple(names), first, second
    return None


def find_edge_columns(header: Sequence[str]) -> list[int]:
    """Return the indices of the columns, named like ``A-B``, that cover every pair of regions; empty if none do."""
    for separator in (*SEPARATORS, None):
        pairs = {index: pair for index, name in enumerate(header) if (pair := _split_name(name, separator))}
        degrees = Counter(region for pair in pairs.values() for region in pair)
        threshold = max(degrees.values(), default=0) / 2
        indices = [index for index, pair in pairs.items() if min(map(degrees.__getitem__, pair)) > threshold]
        if parse_edge_names(tuple(header[index] for index in indices)):
            return indices
    return []


def _split_header(header: Sequence[str]) -> Iterator[list[tuple[str, ...]]]:
    for separator in (*SEPARATORS, None):
        pairs = list(takewhile(bool, (_split_name(name, separator) for name in header)))
        if len(pairs) == len(header):
            yield pairs


def _split_name(name: str, separator: str | None) -> tuple[str, ...]:
    """Return the two region names around ``separator`` (if None, the two numbers in ``name``); empty if not two."""
    if separator is None:
        numbers = tuple(number.lstrip("0") or "0" for number in re.findall("[0-9]+", name))
        return numbers if len(numbers) == 2 else ()
    # The region names may contain the separator too, if both contain it equally often.
    if not name.count(separator) % 2:
        return ()
    parts = name.split(separator)
    middle = len(parts) // 2
    return tuple(separator.join(half).strip(" '\"()[]") for half in (parts[:middle], parts[middle:]))
