"""The field's architectures as models. Each key that is not common to all networks is a keyword of its class."""

from functools import partial
from typing import Any, ClassVar

from pydantic import PositiveInt
from torch import nn

from neuromtl.components import Choices
from neuromtl.configs import read_option
from neuromtl.models.networks.architectures import brain_transformer, brainnetcnn, gcn, mean_mlp, ple
from neuromtl.models.networks.base import Dropout, LayerSizes
from neuromtl.models.networks.inputs import InputKind
from neuromtl.models.networks.module_model import ModuleModel
from neuromtl.models.networks.specification import NetworkSpecification

Size = Choices[PositiveInt]
INPUT_KEYS = {"standardize", "volumes"}


class BuiltInModel(ModuleModel):
    """A subclass names its ``architecture`` and ``input``, and declares its keys. ``conf/model`` has their defaults."""

    architecture: ClassVar[type[nn.Module]]
    input: ClassVar[InputKind]
    layer_keys: ClassVar[tuple[str, ...]] = ("tower", "channels")

    dropout: Dropout

    def __init__(self, **keys: Any) -> None:
        defaults = {key: value for key, value in read_option(f"model/{self.name}").items() if key != "name"}
        super().__init__(**defaults | keys)

    @property
    def input_kind(self) -> InputKind:
        return self.input

    def get_parameters(self) -> dict[str, Any]:
        return self.model_dump(mode="json", exclude={*ModuleModel.model_fields, *INPUT_KEYS})

    def create_specification(self, parameters: dict[str, Any]) -> NetworkSpecification:
        factory = partial(self.architecture, **parameters)
        return NetworkSpecification(self.name, factory, self.input, **self.model_dump(include=INPUT_KEYS))


class BrainNetCNN(BuiltInModel):
    """Edge-to-edge, edge-to-node and node-to-graph convolutions (Kawahara et al., 2017)."""

    name: ClassVar[str] = "brainnetcnn"
    architecture: ClassVar[type[nn.Module]] = brainnetcnn.BrainNetCNN
    input: ClassVar[InputKind] = "matrix"

    channels: LayerSizes
    hidden: Size
    tower: LayerSizes
    standardize: bool


class BrainTransformer(BuiltInModel):
    """The Brain Network Transformer (Kan et al., 2022), whose tokens are the rows of the matrix."""

    name: ClassVar[str] = "brain_transformer"
    architecture: ClassVar[type[nn.Module]] = brain_transformer.BrainNetworkTransformer
    input: ClassVar[InputKind] = "matrix"

    layers: Size
    heads: Size
    feedforward: Size
    clusters: Size
    hidden: Size
    tower: LayerSizes
    standardize: bool


class GCN(BuiltInModel):
    """A graph convolutional network on the dense matrix, as in BrainGB (Cui et al., 2022)."""

    name: ClassVar[str] = "gcn"
    architecture: ClassVar[type[nn.Module]] = gcn.GCN
    input: ClassVar[InputKind] = "matrix"

    hidden: Size
    layers: Size
    node_features: Size
    tower: LayerSizes
    standardize: bool


class MeanMLP(BuiltInModel):
    """One MLP for every volume, averaged over time (Popov et al., 2024)."""

    name: ClassVar[str] = "mean_mlp"
    architecture: ClassVar[type[nn.Module]] = mean_mlp.MeanMLP
    input: ClassVar[InputKind] = "series"

    hidden: Size
    volumes: PositiveInt | None


class PLE(BuiltInModel):
    """Progressive layered extraction (Tang et al., 2020): levels of shared and task-specific experts."""

    name: ClassVar[str] = "ple"
    architecture: ClassVar[type[nn.Module]] = ple.PLE
    input: ClassVar[InputKind] = "vector"

    hidden: Size
    layers: Size
    experts: Size
    shared_experts: Size
    tower: LayerSizes
    standardize: bool
