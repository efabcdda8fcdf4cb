"""Validated, frozen settings, and the lookup of a cohort, feature step or model by its name.

Configs and saved models hold names, never import paths, so loading one cannot execute code.
"""

import importlib
import pkgutil
import warnings
from collections.abc import Iterator, Mapping
from functools import cache
from importlib.metadata import entry_points
from typing import Annotated, Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from neuromtl.configs import list_option_names, read_option
from neuromtl.errors import InputError

#: The entry-point group that lists the modules in which installed plug-ins define components.
PLUGIN_ENTRY_POINT_GROUP = "neuromtl.components"
#: The package or module that defines the built-in options of each config group.
GROUP_MODULES = {
    "data": "data",
    "features": "features",
    "model": "models",
    "cv": "study.splitters",
    "callbacks": "models.callbacks",
    "logger": "tracking",
}
#: Option discovery skips modules with these names. They define no options, and import Lightning or numba, which are
#: slow to import, or Triton, which may be absent.
LAZY_MODULES = {
    "modules", "module", "trainer", "kernels", "compiled", "coordinate_descent", "lightning_module", "upgrad",
}  # fmt: skip

#: A single value, or several for inner cross-validation to select from.
type Choices[T] = T | Annotated[tuple[T, ...], Field(min_length=1)]


class Settings(BaseModel):
    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        validate_default=True,
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        # A command uses few of the options that it imports.
        defer_build=True,
    )

    @classmethod
    def parse(cls, config: Mapping[str, Any], key: str = "") -> Self:
        """Return the settings in ``config``, or raise InputError naming the bad key under the dotted path ``key``."""
        try:
            return cls.model_validate(config)
        except ValidationError as exception:
            error = exception.errors()[0]
        # Pydantic's location includes the union member that it tried, which is not a config key.
        path = [key] if key else []
        node: Any = config
        for part in error["loc"]:
            if isinstance(node, Mapping) and (part in node or error["type"] == "missing"):
                path.append(str(part))
                node = node.get(part)
        name = ".".join(path)
        if error["type"] == "extra_forbidden":
            raise InputError(f"Unknown key {name}. Check its spelling, or remove it.")
        if error["type"] == "missing" or error["input"] is None:
            problem = "missing" if error["type"] == "missing" else "null"
            raise InputError(f"The key {name} needs a value, but is {problem}. Set {name}=VALUE.")
        reason = error["msg"].removeprefix("Value error, ")
        assignment = "" if isinstance(error["input"], Mapping) else f"={error['input']!r}"
        raise InputError(f"{name}{assignment}: {reason}" if name else reason)


class Component(Settings):
    """An option of a config group, such as ``model=ridge``. A subclass that sets ``name`` needs no registration."""

    name: ClassVar[str]
    config_group: ClassVar[str]

    @classmethod
    def get_options(cls) -> dict[str, type[Self]]:
        """Return the subclasses by ``name``: built-in ones, those of plug-ins, and any defined in this process."""
        _import_options(cls.config_group)
        named = [option for option in _iter_subclasses(cls) if "name" in vars(option)]
        # Built-in options sort last, so that they override external ones with the same name.
        options = {option.name: option for option in sorted(named, key=_is_built_in)}
        for option in named:
            if _is_built_in(options[option.name]) and not _is_built_in(option):
                class_name = _get_qualified_name(option)
                warnings.warn(
                    f"{class_name} is ignored: the name {option.name!r} is taken by a built-in.", stacklevel=1
                )
        return options

    @classmethod
    def build(cls, config: Mapping[str, Any], key: str = "") -> Self:
        """Return the subclass ``config["name"]`` built from the other keys, or raise InputError citing path ``key``."""
        settings = dict(config)
        name = settings.pop("name", None)
        options = cls.get_options()
        if not isinstance(name, str) or name not in options:
            raise InputError(
                f"Unknown {key or cls.config_group} {name!r}: use one of {', '.join(sorted(options))}, or install "
                "the plug-in that defines it."
            )
        module_names = {option.__module__ for option in _iter_subclasses(cls) if vars(option).get("name") == name}
        if len(module_names) > 1 and not _is_built_in(options[name]):
            raise InputError(f"Modules {', '.join(sorted(module_names))} each define the option {name!r}. Rename one.")
        return options[name].parse(settings, key)

    def describe(self) -> dict[str, Any]:
        """Return the JSON-compatible config from which ``build`` recreates this component."""
        return {"name": self.name, **self.model_dump(mode="json")}


def resolve_component(group: str, value: Any) -> Any:
    """Return the ``Component`` of config ``group`` for a name, mapping or (sklearn) instance, or raise InputError."""
    _import_options(group)
    base = next(base for base in Component.__subclasses__() if getattr(base, "config_group", None) == group)
    if isinstance(value, str | Mapping):
        config = {"name": value} if isinstance(value, str) else dict(value)
        if config.get("name") in list_option_names(group):
            # A file in conf/ may be a preset of another option, as log_edges is of log_views.
            preset = read_option(f"{group}/{config.pop('name')}")
            config = {key: setting for key, setting in preset.items() if setting != "???"} | config
        return base.build(config, group)
    if not isinstance(value, base):
        if isinstance(value, Component | type) or (adapter := base.get_options().get("sklearn")) is None:
            raise InputError(f"Invalid {group}={value!r}; expected an option name or an instance of {base.__name__}.")
        return adapter.from_sklearn(value)  # type: ignore[attr-defined]
    registered = base.get_options().get(getattr(value, "name", ""))
    # Compare names rather than classes, because a notebook may have redefined the class.
    if registered is None or _get_qualified_name(registered) != _get_qualified_name(type(value)):
        reason = "" if registered is None else f", since {_get_qualified_name(registered)} uses {value.name!r}"
        raise InputError(f'Class {type(value).__name__} needs a unique name{reason}. Add name: ClassVar[str] = "...".')
    return value


def has_external_components() -> bool:
    """Return whether a plug-in or the user's script has defined a ``Component`` subclass in this process."""
    return not all(map(_is_built_in, _iter_subclasses(Component)))


@cache
def _import_options(group: str) -> None:
    package = importlib.import_module(f"neuromtl.{GROUP_MODULES[group]}")
    for module in pkgutil.walk_packages(getattr(package, "__path__", []), f"{package.__name__}."):
        if LAZY_MODULES.isdisjoint(module.name.split(".")):
            importlib.import_module(module.name)
    _load_plugins()


@cache
def _load_plugins() -> None:
    for plugin in entry_points(group=PLUGIN_ENTRY_POINT_GROUP):
        try:
            plugin.load()
        except Exception as error:
            warnings.warn(f"The plug-in {plugin.name} could not be loaded: {error!r}", stacklevel=1)


def _get_qualified_name(option: type) -> str:
    return f"{option.__module__}.{option.__qualname__}"


def _is_built_in(option: type) -> bool:
    return option.__module__.startswith("neuromtl.")


def _iter_subclasses(parent: Any) -> Iterator[Any]:
    for child in parent.__subclasses__():
        yield child
        yield from _iter_subclasses(child)
