"""Conversion between result dataclasses and the JSON values that ``metrics.json`` stores."""

from collections.abc import Mapping
from dataclasses import MISSING, dataclass, field, fields
from functools import cache
from types import UnionType
from typing import Any, NamedTuple, Union, cast, get_args, get_origin


@dataclass(frozen=True, kw_only=True)
class Result:
    """The base class of results stored as JSON. Field names are the keys, so renaming one changes the stored format.

    A field that has its default value is omitted from the JSON, unless ``explicit_keys`` lists it.
    """

    explicit_keys: tuple[str, ...] = field(default=(), compare=False, repr=False)


def always_write(*keys: str) -> Any:
    """Return a field for ``Result.explicit_keys``, so that ``to_json`` includes ``keys`` even at their defaults."""
    return field(default=keys, compare=False, repr=False)


def to_json(value: Any) -> Any:
    """Return a ``Result``, or lists and dicts of them, as JSON types. Defaults not in ``explicit_keys`` are omitted."""
    if isinstance(value, Result):
        return {
            key: to_json(getattr(value, key))
            for key, spec in _get_field_specs(cast(type, type(value))).items()
            if key in value.explicit_keys or getattr(value, key) != spec.default
        }
    if isinstance(value, dict):
        return {key: to_json(item) for key, item in value.items()}
    return [to_json(item) for item in value] if isinstance(value, list) else value


def from_json[T: Result](result_type: type[T], content: Mapping[str, Any]) -> T:
    """Convert the parsed JSON object ``content`` to ``result_type``. Keys that are not fields are ignored."""
    specs = _get_field_specs(cast(type, result_type))
    values = {key: _parse_value(specs[key].annotation, value) for key, value in content.items() if key in specs}
    return result_type(**values, explicit_keys=tuple(values))


def _parse_value(annotation: Any, value: Any) -> Any:
    if not isinstance(value, dict | list):
        return value
    if get_origin(annotation) in (Union, UnionType):
        # The only unions are ``X | None``.
        annotation = get_args(annotation)[0]
    if isinstance(value, list):
        return [_parse_value(get_args(annotation)[0], item) for item in value]
    if get_origin(annotation) is dict:
        return {key: _parse_value(get_args(annotation)[1], item) for key, item in value.items()}
    return from_json(annotation, value)


class _FieldSpec(NamedTuple):
    annotation: Any
    default: Any


@cache
def _get_field_specs(result_type: Any) -> dict[str, _FieldSpec]:
    return {
        item.name: _FieldSpec(item.type, item.default if item.default_factory is MISSING else item.default_factory())
        for item in fields(result_type)
        if item.name != "explicit_keys"
    }
