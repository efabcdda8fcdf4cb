"""How to create one network: from a seed, or from its saved state, which is checked against the code."""

import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain

import numpy as np
import torch
from torch import Tensor, nn

from neuromtl.errors import InputError
from neuromtl.fits import State
from neuromtl.models.networks.inputs import InputKind, format_features

CPU = torch.device("cpu")
#: The number of fixed inputs whose outputs are saved with a network, and the relative error allowed in them.
CHECK_INPUT_COUNT = 4
CHECK_TOLERANCE = 2e-3


@contextmanager
def use_seed(seed: int, device: torch.device = CPU) -> Iterator[None]:
    """Seed the global generators of Python, NumPy, the CPU and ``device``, and restore their states afterwards."""
    generators = [torch.default_generator]
    if device.type == "cuda":
        generators += torch.cuda.default_generators[device.index or 0 :][:1]
    states = [generator.get_state() for generator in generators]
    python_state = random.getstate()
    numpy_state = np.random.get_state()  # noqa: NPY002
    for generator in generators:
        generator.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed % 2**32)  # noqa: NPY002
    try:
        yield
    finally:
        for generator, state in zip(generators, states, strict=True):
            generator.set_state(state)
        random.setstate(python_state)
        np.random.set_state(numpy_state)  # noqa: NPY002


@contextmanager
def use_default_dtype(dtype: torch.dtype) -> Iterator[None]:
    previous = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(previous)


def get_tensors(network: nn.Module) -> dict[str, Tensor]:
    """Return the parameters and buffers of ``network`` by name, including those that ``state_dict`` omits."""
    return dict(chain(network.named_parameters(), network.named_buffers()))


@dataclass(frozen=True)
class NetworkSpecification:
    """An architecture with one value for each of its keywords.

    Attributes:
        factory: takes the input size (features or regions) and the number of outputs.
        standardize: whether each feature gets zero mean and unit variance in the training set.
        volumes: the window length for series, or None to select it from the training set.
    """

    name: str
    factory: Callable[[int, int], nn.Module]
    input: InputKind = "vector"
    standardize: bool = False
    volumes: int | None = None

    def create_example(self, shape: tuple[int, ...], subject_count: int, dtype: torch.dtype) -> Tensor:
        """Return fixed ``[subject, *shape]`` inputs that need no random generator, and hold no subject's data."""
        size = (shape[0] * (shape[0] - 1) // 2,) if self.input == "matrix" else shape
        indices = torch.arange(subject_count * int(np.prod(size)), dtype=torch.float64)
        return format_features((indices.square() % 1009 / 1009 - 0.5).view(-1, *size).to(dtype), self.input)

    def create(self, shape: tuple[int, ...], output_count: int, seed: int, dtype: torch.dtype) -> nn.Module:
        """Return a network on the CPU for one subject's input ``shape``, with the initial weights of ``seed``."""
        with use_seed(seed), use_default_dtype(torch.float32):
            network = self.factory(shape[-1], output_count)
            if not isinstance(network, nn.Module):
                raise InputError(f"{self.name} returned a {type(network).__name__}; expected a torch.nn.Module.")
            if any(map(nn.parameter.is_lazy, get_tensors(network).values())):
                network.eval()(self.create_example(shape, 2, torch.float32))
                network.train()
        return network.to(dtype)

    def check_outputs(self, outputs: object, x: Tensor, output_count: int) -> Tensor:
        """Return ``outputs`` for the inputs ``x``, or raise ``InputError`` unless they are ``[subject, output]``."""
        expected = [len(x), output_count]
        if isinstance(outputs, Tensor) and list(outputs.shape) == expected:
            return outputs
        actual = f"shape {list(outputs.shape)}" if isinstance(outputs, Tensor) else f"a {type(outputs).__name__}"
        raise InputError(
            f"{self.name}.forward returned {actual} for an input of shape {list(x.shape)}; expected a tensor of shape "
            f"{expected}, which is [subject, output_count]."
        )

    def save(self, network: nn.Module, shape: tuple[int, ...], seed: int, dtype: torch.dtype) -> State:
        """Return the state from which ``restore`` recreates ``network``, which is moved to the CPU."""
        with torch.no_grad(), use_default_dtype(dtype), use_seed(0):
            outputs = network.cpu().eval()(self.create_example(shape, CHECK_INPUT_COUNT, dtype))
        tensors = {name: tensor.detach() for name, tensor in get_tensors(network).items()}
        return {"network": tensors, "shape": list(shape), "seed": seed, "check_outputs": outputs.to(dtype)}

    def restore(self, state: State) -> nn.Module:
        """Return the saved network on the CPU, in evaluation mode; ``InputError`` unless it repeats its outputs."""
        expected = state["check_outputs"]
        shape = tuple(state["shape"])
        network = self.create(shape, expected.shape[1], state["seed"], expected.dtype).eval().requires_grad_(False)
        tensors = get_tensors(network)
        for name in sorted(tensors.keys() | state["network"].keys()):
            actual, saved = (list(part[name].shape) if name in part else None for part in (tensors, state["network"]))
            if actual != saved:
                raise InputError(
                    f"{self.name} is not the network that was trained: its tensor {name} has shape {actual}, and the "
                    f"saved one {saved}. Pass the class as it was in training."
                )
            tensors[name].copy_(state["network"][name])
        # A smaller batch than in ``save`` reveals an output that depends on other subjects.
        with torch.no_grad(), use_default_dtype(expected.dtype), use_seed(1):
            x = self.create_example(shape, 2, expected.dtype)
            outputs = self.check_outputs(network(x), x, expected.shape[1]).to(expected)
        tolerance = CHECK_TOLERANCE * float(expected.nan_to_num(0, 0, 0).abs().max()) + 1e-6
        if not torch.allclose(outputs, expected[:2], rtol=0, atol=tolerance, equal_nan=True):
            raise InputError(
                f"{self.name} does not repeat its outputs in evaluation mode. Expected them to depend only on one "
                "subject's input, and on parameters and buffers. Check for dropout without training=self.training, "
                "statistics or attention across the batch's first axis, or a forward that changed after training."
            )
        return network
