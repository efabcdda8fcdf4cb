"""A study's model from a PyTorch or Lightning object."""

from typing import Any

from torch import nn

from neuromtl.errors import InputError
from neuromtl.models.base import Model
from neuromtl.models.networks.torch_model import TorchModel


def is_network(value: Any) -> bool:
    return isinstance(value, nn.Module) or (isinstance(value, type) and issubclass(value, nn.Module))


def convert_network(network: Any) -> Model:
    """Return the model that trains ``network``: an ``nn.Module`` class or instance, or a ``NetworkModule``."""
    from neuromtl.models.networks.lightning_module import NetworkModule
    from neuromtl.models.networks.module import MMoEModule

    if isinstance(network, type) and issubclass(network, MMoEModule):
        network = network()
    if type(network) is MMoEModule:
        return network.settings
    if isinstance(network, type) and issubclass(network, NetworkModule):
        raise InputError(f"Design(model={network.__name__}) names no network; expected {network.__name__}(MyNetwork).")
    if not isinstance(network, NetworkModule):
        return TorchModel(network)
    if network.tasks:
        raise InputError(f"This {type(network).__name__} already has weights; a study needs a new one without tasks=.")
    return TorchModel(
        network.network_class,
        input=network.input_kind,
        parameters={name: [value] for name, value in network.network_parameters.items()},
        module=network,
        standardize=network.hparams["standardize"],
        volumes=network.hparams.get("volumes"),
        **network.controls.model_dump(),
    )
