"""The base class of the models whose network is an ordinary ``nn.Module``."""

from typing import Any

import torch
from torch import Tensor, nn

from neuromtl.data.cohort import Cohort
from neuromtl.data.series import Series
from neuromtl.errors import InputError
from neuromtl.features.base import Features
from neuromtl.features.log_views import LogViews
from neuromtl.features.pearson import Pearson
from neuromtl.fits import State
from neuromtl.models.base import Problem, Trained
from neuromtl.models.engine import Engine
from neuromtl.models.networks.base import NetworkModel
from neuromtl.models.networks.inputs import FeatureInputs, InputKind, Inputs, SeriesInputs, compute_outputs
from neuromtl.models.networks.module_training import estimate_module_bytes, scatter_columns, train_modules
from neuromtl.models.networks.specification import NetworkSpecification, use_default_dtype

#: The keys of ``features=log_views`` that add columns to the edges.
EXTRA_VIEWS = ("magnitudes", "diagonal", "autocorrelation", "amplitude")


class ModuleModel(NetworkModel):
    """A subclass gives its ``input_kind``, its network's keywords, and the specification for given keywords."""

    @property
    def input_kind(self) -> InputKind:
        raise NotImplementedError

    def get_parameters(self) -> dict[str, Any]:
        """Return a variant's keyword arguments of the network, as JSON values."""
        raise NotImplementedError

    def create_specification(self, parameters: dict[str, Any]) -> NetworkSpecification:
        raise NotImplementedError

    @property
    def reads_series(self) -> bool:
        return self.input_kind == "series"

    def adapt_features(self, features: Features, cohort: Cohort) -> tuple[Features, list[str]]:
        kind = self.input_kind
        if kind == "vector":
            return features, []
        model = f"model={self.name}, whose input is {kind},"
        if cohort.regions is None or len(cohort.inputs) > 1:
            raise InputError(f"{model} needs one input of scans. Omit data.inputs and tabular features.")
        unsupported = ("covariates", "span", *(("combat", "confounds") if kind == "series" else ()))
        for key in unsupported:
            if value := getattr(features, key, None):
                raise InputError(f"{model} cannot use features.{key}={value}. Omit it, or use a model of vectors.")
        if kind == "series":
            note = f"model={self.name} reads the time series, so features={features.name} is not used."
            return Pearson(), [] if type(features) is Pearson else [note]
        if isinstance(features, LogViews) and any(getattr(features, view) for view in EXTRA_VIEWS):
            note = f"model={self.name} reads a matrix, so the features are the logarithm's edges, without other views."
            return features.model_copy(update=dict.fromkeys(EXTRA_VIEWS, 0.0)), [note]
        return features, []

    def check_features(self, features: Features, cohort: Cohort) -> None:
        edge_count = cohort.edges.shape[1]
        feature_count = features.estimate_feature_count(edge_count)
        if self.input_kind == "matrix" and (features.last_steps() or feature_count != edge_count):
            raise InputError(
                f"model={self.name} reads a matrix, but features={features.name} does not give one value for each of "
                f"the {edge_count:,} edges. Use features=pearson, partial, tangent or log_edges, with one shrinkage."
            )

    def estimate_variant_bytes(self, problem: Problem, feature_count: int, itemsize: int) -> float:
        return estimate_module_bytes(self, self.create_specification(self.get_parameters()), problem, itemsize)

    def train_variant(self, problem: Problem, engine: Engine) -> Trained:
        parameters = self.get_parameters()
        trained = train_modules(self, self.create_specification(parameters), problem, engine)
        return trained.convert_states(lambda state: {**state, "parameters": parameters})

    def restore_network(self, state: State, device: torch.device) -> nn.Module:
        """Return the network of one fit's ``state``, in evaluation mode and without gradients."""
        return self.create_specification(state["parameters"]).restore(state).to(device)

    def apply_network(self, network: Any, state: State, x: Tensor | Series) -> Tensor:
        """Return the ``[subject, output]`` result of the callable ``network`` on ``x``, prepared as ``state`` says."""
        like = state["check_outputs"]
        inputs: Inputs
        if isinstance(x, Series):
            inputs = SeriesInputs(x, state["shape"][0], like)
        else:
            like = like.to(x.device)
            region_count = state["shape"][0]
            if "columns" in state:
                x = scatter_columns(x, state["columns"], region_count * (region_count - 1) // 2)
            inputs = FeatureInputs([x.to(like)], [state], self.input_kind)
        rows = torch.arange(len(x), device=like.device)[None]
        with use_default_dtype(like.dtype):
            return compute_outputs(lambda values: network(values[0])[None], inputs, rows, self.get_batch_size())[0]

    def predict(self, state: State, x: Tensor | Series) -> Tensor:
        device = torch.device("cpu") if isinstance(x, Series) else x.device
        outputs = self.apply_network(self.restore_network(state, device), state, x)
        return outputs.double() * state["target_scale"].to(device) + state["target_mean"].to(device)

    def weights(self, state: State, x: Tensor, membership: Tensor) -> Tensor:
        """Return the mean gradients, one minibatch at a time; NaN if the network does not read the features."""
        total = x.new_zeros(membership.shape[1], x.shape[1])
        if self.reads_series:
            return total.fill_(torch.nan)
        network = self.restore_network(state, x.device)
        factors = membership * state["target_scale"].to(x) / membership.sum(0)
        # cuDNN's recurrent layers have no backward pass in evaluation mode.
        with torch.enable_grad(), torch.backends.cudnn.flags(enabled=False):
            for block, block_factors in zip(*(part.split(self.get_batch_size()) for part in (x, factors)), strict=True):
                block = block.detach().requires_grad_()
                sums = (self.apply_network(network, state, block) * block_factors).sum(0)
                if not sums.requires_grad:
                    return total.fill_(torch.nan)
                total += torch.stack([torch.autograd.grad(value, block, retain_graph=True)[0].sum(0) for value in sums])
                # Otherwise the retained graph would stay in memory during the next forward pass.
                del sums
        return total
