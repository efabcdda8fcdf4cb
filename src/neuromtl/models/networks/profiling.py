"""Trial steps of a network, which show its memory use and whether ``torch.func`` can batch it over fits."""

import random
import warnings
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from neuromtl.errors import InputError
from neuromtl.models.networks.loss import has_batch_norm
from neuromtl.models.networks.specification import NetworkSpecification, get_tensors, use_default_dtype, use_seed
from neuromtl.object_hashing import ObjectHasher

TRIAL_SUBJECT_COUNT = 3


@dataclass(frozen=True)
class NetworkProfile:
    """The bytes of a network's weights, and of the activations that its backward pass keeps for each subject."""

    weight_bytes: int
    subject_bytes: int
    has_batch_norm: bool


def profile_network(
    specification: NetworkSpecification, shape: tuple[int, ...], output_count: int, dtype: torch.dtype
) -> NetworkProfile:
    """Return the memory use for one subject's input ``shape``. Raise ``InputError`` for a wrong output shape."""
    network = specification.create(shape, output_count, 0, dtype)
    if not any(weight.requires_grad for weight in network.parameters()):
        raise InputError(f"{specification.name} has no trainable parameters; expected at least one.")
    sizes: dict[int, int] = {}

    def record_size(tensor: Tensor) -> Tensor:
        if tensor.layout == torch.strided:
            sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    x = specification.create_example(shape, TRIAL_SUBJECT_COUNT, dtype)
    hooks = torch.autograd.graph.saved_tensors_hooks(record_size, lambda tensor: tensor)
    with use_seed(0), use_default_dtype(dtype), torch.enable_grad(), hooks:
        try:
            outputs = network(x)
        except (RuntimeError, ValueError, IndexError) as error:
            raise InputError(
                f"{specification.name}.forward failed on input={specification.input} of shape {list(x.shape)}, with "
                f"input_size={shape[-1]}: {error}. Check that model.input is the kind that the network takes."
            ) from error
    specification.check_outputs(outputs, x, output_count)
    weights = get_tensors(network).values()
    for weight in weights:
        sizes.pop(weight.untyped_storage().data_ptr(), None)
    subject_bytes = (sum(sizes.values()) + x.nbytes) // len(x)
    return NetworkProfile(sum(weight.nbytes for weight in weights), subject_bytes, has_batch_norm(network))


def find_batching_error(networks: list[nn.Module], run_step: Callable[[], None]) -> str | None:
    """Return why ``networks``, from different seeds, cannot train as one stack, or None.

    ``run_step`` trains and evaluates their stack once, through the first network. A stack holds only parameters and
    buffers, so any other state would be shared between fits.
    """
    attributes = _hash_attributes(networks[0])
    if any(_hash_attributes(network) != attributes for network in networks[1:]):
        return "it has weights or random values outside its parameters and buffers"
    with use_seed(0), warnings.catch_warnings():
        warnings.filterwarnings("error", "There is a performance drop")
        random_states = _get_random_states()
        try:
            run_step()
        except Exception as error:
            return str(error).strip().partition("\n")[0]
        if _get_random_states() != random_states:
            return "its forward draws from Python's or NumPy's generator"
    return None if _hash_attributes(networks[0]) == attributes else "its forward changes its attributes"


def _get_random_states() -> tuple[object, str]:
    return random.getstate(), ObjectHasher().compute_digest(np.random.get_state())  # noqa: NPY002


def _hash_attributes(network: nn.Module) -> str:
    standard_names = vars(nn.Module()).keys()
    return ObjectHasher().compute_digest(
        [
            {name: value for name, value in vars(part).items() if name not in standard_names}
            for part in network.modules()
        ]
    )
