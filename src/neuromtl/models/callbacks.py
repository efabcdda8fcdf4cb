"""The options of the config group ``callbacks``. Each applies to every Trainer of a study."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar

from pydantic import PositiveInt

from neuromtl.components import Component, resolve_component
from neuromtl.configs import read_option
from neuromtl.errors import InputError
from neuromtl.models.base import Model

if TYPE_CHECKING:
    import lightning.pytorch as pl


class Callback(Component):
    """A subclass implements ``create`` for a Lightning callback, or ``adapt`` to change the model's settings."""

    config_group: ClassVar[str] = "callbacks"
    needs_logger: ClassVar[bool] = False

    def create(self) -> "pl.Callback | None":
        return None

    def adapt(self, model: Model) -> Model:
        return model


class EarlyStopping(Callback):
    """Stops each fit after ``patience`` epochs without a lower validation loss. Lightning's would stop all at once."""

    name: ClassVar[str] = "early_stopping"

    patience: PositiveInt = read_option("callbacks/early_stopping")["early_stopping"]["patience"]

    def adapt(self, model: Model) -> Model:
        if "patience" not in type(model).model_fields:
            raise InputError(f"callbacks=early_stopping needs a neural network; {model.name} has no epochs. Omit it.")
        return model.model_copy(update={"patience": self.patience})


class DeviceStats(Callback):
    """Logs GPU memory, or CPU load and memory, at every step."""

    name: ClassVar[str] = "device_stats"
    needs_logger: ClassVar[bool] = True

    def create(self) -> "pl.Callback":
        from lightning.pytorch.callbacks import DeviceStatsMonitor

        return DeviceStatsMonitor()


def parse_callbacks(value: Any) -> list["Callback | pl.Callback"]:
    """Return a flat list of the callbacks in ``value``, or raise InputError if it is invalid.

    ``value`` is None or "none" (no callbacks), a name, a config, a callback, a list of those, or ``{name: config}``.
    """
    if value is None or value == "none":
        return []
    if isinstance(value, list | tuple):
        return [callback for item in value for callback in parse_callbacks(item)]
    if isinstance(value, str):
        return [Callback.build({"name": value})]
    if isinstance(value, Mapping):
        if "name" in value:
            return [Callback.build(value, "callbacks")]
        if unknown := [name for name, keys in value.items() if not isinstance(keys, Mapping | None)]:
            raise InputError(f"Unknown key callbacks.{unknown[0]}; expected the form callbacks.NAME.KEY.")
        return [Callback.build({**(keys or {}), "name": name}, f"callbacks.{name}") for name, keys in value.items()]
    if isinstance(value, Callback):
        return [resolve_component("callbacks", value)]
    import lightning.pytorch as pl

    if not isinstance(value, pl.Callback):
        raise InputError(f"callbacks={value!r} is not a callback; expected a callback's name or an instance of one.")
    return [value]


def adapt_model(model: Model, callbacks: list["Callback | pl.Callback"], has_logger: bool) -> Model:
    """Return ``model`` after each callback's ``adapt``. Raise ``InputError`` if one needs a missing logger."""
    for callback in callbacks:
        if isinstance(callback, Callback):
            if callback.needs_logger and not has_logger:
                raise InputError(f"callbacks={callback.name} needs a logger, but none is set. Add logger=csv.")
            model = callback.adapt(model)
    return model


def create_lightning_callbacks(callbacks: list["Callback | pl.Callback"]) -> tuple["pl.Callback", ...]:
    created = (item.create() if isinstance(item, Callback) else item for item in callbacks)
    return tuple(callback for callback in created if callback is not None)
