"""``model=torch``: the user's own ``nn.Module``."""

import copy
import inspect
import warnings
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Self

from pydantic import BeforeValidator, JsonValue, PlainSerializer, PositiveInt, PrivateAttr, field_validator
from torch import nn

from neuromtl.configs import read_default
from neuromtl.data.cohort import Cohort
from neuromtl.errors import InputError
from neuromtl.models.networks.inputs import InputKind
from neuromtl.models.networks.module_model import ModuleModel
from neuromtl.models.networks.references import create_instance_factory, get_reference_name, resolve_reference
from neuromtl.models.networks.specification import NetworkSpecification
from neuromtl.object_hashing import ObjectHasher

if TYPE_CHECKING:
    from neuromtl.models.networks.lightning_module import NetworkModule

PARAMETER_PREFIX = "parameters."
Reference = Annotated[Any, PlainSerializer(get_reference_name, when_used="json-unless-none")]


def _convert_tuples(value: Any) -> Any:
    return [_convert_tuples(part) for part in value] if isinstance(value, tuple | list) else value


def _normalize_parameter(value: Any) -> Any:
    """Return ``value`` as JSON, in which a list is always a grid. A tuple is one value."""
    if isinstance(value, list) and not value:
        raise ValueError("a list is a grid, and needs at least one value; write [[]] for an empty list")
    return _convert_tuples([value] if isinstance(value, tuple) else value)


class TorchModel(ModuleModel):
    """Any ``nn.Module`` as a study's model. It also takes the keys of every network, such as ``optimizer``.

    Attributes:
        network: a class, called as ``network(input_size, output_count, **parameters)``, or text such as
            ``my_file.py:MyNetwork``. Its ``forward`` returns ``[subject, output]`` logits or standardised values.
        input: ``vector`` for ``[subject, feature]``, ``matrix`` for ``[subject, region, region]``, or ``series`` for
            ``[subject, volume, region]``. ``input_size`` is the length of the last axis.
        parameters: numbers, text or booleans by keyword. A list is a grid for the inner folds, and a tuple one value.
        module: a subclass of ``NetworkModule``, to change the loss.
        standardize: scale each feature to zero mean and unit variance in the training set.
        volumes: the length of the windows that are cut from series.

    Example:
        ``Design("pearson", TorchModel(MyNetwork, input="matrix", parameters={"hidden": [16, 64]}))``
    """

    name: ClassVar[str] = "torch"

    network: Reference
    input: InputKind = read_default("model/torch", "input")
    parameters: dict[str, Annotated[JsonValue, BeforeValidator(_normalize_parameter)]] | None = None
    module: Reference = None
    standardize: bool = read_default("model/torch", "standardize")
    volumes: PositiveInt | None = None

    #: Whether the settings were read from a run's files, so that ``network`` must not be imported.
    _is_saved: bool = PrivateAttr(False)

    def __init__(self, network: Any = None, **keys: Any) -> None:
        super().__init__(**{"network": network, **keys})

    @field_validator("network")
    @classmethod
    def _check_network(cls, value: Any) -> Any:
        if not (isinstance(value, str) or callable(value)):
            raise ValueError("expected an nn.Module class, or text such as my_file.py:MyNetwork")
        return value

    @property
    def input_kind(self) -> InputKind:
        return self.input

    def get_axes(self) -> dict[str, Sequence[Any]]:
        parameters = (self.parameters or {}).items()
        grids = {PARAMETER_PREFIX + name: value for name, value in parameters if isinstance(value, list)}
        return super().get_axes() | grids

    def create_variant(self, point: dict[str, Any]) -> Self:
        parameters = dict(self.parameters or {})
        keys = {}
        for name, value in point.items():
            if name.startswith(PARAMETER_PREFIX):
                parameters[name.removeprefix(PARAMETER_PREFIX)] = [value]
            else:
                keys[name] = value
        return super().create_variant({**keys, "parameters": parameters})

    def get_parameters(self) -> dict[str, Any]:
        return {name: value[0] if isinstance(value, list) else value for name, value in (self.parameters or {}).items()}

    def describe_for_storage(self) -> dict[str, Any]:
        return {**self.describe(), "network": get_reference_name(self.network).rpartition(":")[2], "module": None}

    def attach_network(self, network: Any) -> Self:
        model = self.model_copy(update={"module": None})
        model._is_saved = network is None
        return model if network is None else model.model_copy(update={"network": resolve_reference(network, "network")})

    def _get_network(self) -> Any:
        if self._is_saved:
            name = self.network.rpartition(":")[2]
            raise InputError(
                f"This model needs the code of its network, {name}, which a run does not store. Pass "
                f"load_model(run, network={name}) in Python, or network=my_file.py:{name} to evaluate.py."
            )
        return resolve_reference(self.network, "model.network")

    def create_specification(self, parameters: dict[str, Any]) -> NetworkSpecification:
        network = self._get_network()
        name = get_reference_name(network)
        if isinstance(network, nn.Module):
            network = create_instance_factory(network)
        try:
            inspect.signature(network).bind(1, 1, **parameters)
        except TypeError as error:
            raise InputError(
                f"{name} cannot be called as {name}(input_size, output_count) with "
                f"model.parameters={parameters}: {error}."
            ) from None
        return NetworkSpecification(name, partial(network, **parameters), self.input, self.standardize, self.volumes)

    def create_module(self) -> "NetworkModule":
        from neuromtl.models.networks.lightning_module import NetworkModule

        module = resolve_reference(self.module, "model.module")
        if module is None:
            return super().create_module()
        if isinstance(module, NetworkModule):
            return copy.deepcopy(module)
        if not (isinstance(module, type) and issubclass(module, NetworkModule)):
            name = get_reference_name(self.module)
            raise InputError(f"model.module={name} is invalid; expected a subclass of neuromtl.NetworkModule.")
        return module(nn.Identity)

    def check(self, cohort: Cohort) -> None:
        super().check(cohort)
        self.create_specification(self.list_variants()[0].get_parameters())
        if self.module is not None:
            self.create_module().prepare_for_study(cohort.tasks)
        if hasattr(self._get_network(), "training_step"):
            warnings.warn(
                f"A study uses only the forward of {get_reference_name(self.network)}, not its training_step or "
                "optimizers. To change the loss, subclass neuromtl.NetworkModule.",
                stacklevel=2,
            )

    def compute_code_digest(self) -> str:
        network = self._get_network()
        module = resolve_reference(self.module, "model.module")
        parts = [(type(network), repr(network)) if isinstance(network, nn.Module) else network, module]
        if isinstance(module, nn.Module):
            # The state that a subclass adds, such as the exponent of a focal loss.
            standard_names = vars(super().create_module()).keys()
            parts[1] = type(module), {name: value for name, value in vars(module).items() if name not in standard_names}
        return ObjectHasher().compute_digest(parts)
