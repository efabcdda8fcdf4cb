import copy
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.func import functional_call, stack_module_state, vmap
from torch.testing import assert_close

from neuromtl.models.networks.architectures import brainnetcnn
from neuromtl.models.networks.architectures.brain_transformer import BrainNetworkTransformer, EncoderLayer
from neuromtl.models.networks.architectures.brainnetcnn import BrainNetCNN
from neuromtl.models.networks.architectures.gcn import GCN, normalize_adjacency
from neuromtl.models.networks.architectures.layers import UniformDropout
from neuromtl.models.networks.architectures.mean_mlp import MeanMLP
from neuromtl.models.networks.architectures.ple import PLE

pytestmark = pytest.mark.filterwarnings("error")

SIZES = {
    BrainNetCNN: {"channels": (3, 4), "hidden": 6, "tower": (12, 5)},
    BrainNetworkTransformer: {"feedforward": 10, "hidden": 3, "tower": (6,)},
    GCN: {"hidden": 6, "node_features": 3, "tower": (12,)},
    MeanMLP: {"hidden": 6},
    PLE: {"hidden": 5, "experts": 2, "shared_experts": 3, "tower": (12,)},
}
EQUAL = {"rtol": 1e-10, "atol": 1e-10}
OUTPUT_COUNT = 3
each_architecture = pytest.mark.parametrize("architecture", SIZES)


@pytest.fixture(autouse=True)
def seed_generator():
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        yield


def create_network(architecture, input_size=7, dropout=0.0, **sizes):
    return architecture(input_size, OUTPUT_COUNT, dropout=dropout, **SIZES[architecture] | sizes).double()


def draw_input(architecture, input_size=7, subject_count=4):
    if architecture is PLE:
        return torch.randn(subject_count, input_size, dtype=torch.float64)
    if architecture is MeanMLP:
        return torch.randn(subject_count, 9, input_size, dtype=torch.float64)
    upper = torch.randn(subject_count, input_size, input_size, dtype=torch.float64).triu(1)
    return upper + upper.mT


def call_batched(networks, inputs):
    """Return the outputs of ``networks`` under vmap, with their stacked parameters and buffers."""
    parameters, buffers = stack_module_state(networks)
    template = copy.deepcopy(networks[0]).to("meta")
    call = vmap(lambda state, x: functional_call(template, state, (x,)), randomness="different")
    # This private switch turns vmap's slow fallback into an error.
    torch._C._functorch._set_vmap_fallback_enabled(False)
    try:
        return call((parameters, buffers), inputs), parameters, buffers
    finally:
        torch._C._functorch._set_vmap_fallback_enabled(True)


def assert_same_function(network, reference, x):
    """Compare the outputs, and their gradients with respect to ``x`` and every parameter."""
    variables = [x.requires_grad_(), *network.parameters()]
    actual = network(x)
    expected = reference(x)
    direction = torch.randn_like(expected)
    assert_close(actual, expected, **EQUAL)
    assert_close(
        torch.autograd.grad(actual, variables, direction), torch.autograd.grad(expected, variables, direction), **EQUAL
    )


@each_architecture
@pytest.mark.parametrize(("input_size", "subject_count"), [(3, 1), (111, 2)])
def test_default_network_applies_head_last_to_an_embedding(architecture, input_size, subject_count):
    network = architecture(input_size, OUTPUT_COUNT).eval()
    head_inputs = []
    network.head.register_forward_pre_hook(lambda _, inputs: head_inputs.append(inputs))
    output = network(draw_input(architecture, input_size, subject_count).float())
    [(embedding,)] = head_inputs
    assert output.shape == (subject_count, OUTPUT_COUNT)
    assert len(embedding) == subject_count
    assert embedding[0].numel() < 1000
    assert torch.equal(network.head(embedding), output)


@each_architecture
@pytest.mark.parametrize("training", [True, False])
def test_vmap_equals_a_loop(architecture, training):
    networks = [create_network(architecture).train(training) for _ in range(2)]
    inputs = torch.stack([draw_input(architecture) for _ in networks])
    outputs, parameters, buffers = call_batched(networks, inputs)
    outputs.square().sum().backward()
    for index, network in enumerate(networks):
        expected = network(inputs[index])
        expected.square().sum().backward()
        assert_close(outputs[index], expected, **EQUAL)
        for name, parameter in network.named_parameters():
            assert_close(parameters[name].grad[index], parameter.grad, **EQUAL)
        for name, buffer in network.named_buffers():
            assert_close(buffers[name][index], buffer, **EQUAL)


@each_architecture
def test_dropout_differs_between_batched_fits(architecture):
    network = create_network(architecture, dropout=0.5)
    x = draw_input(architecture)
    outputs, _, _ = call_batched([network, network], torch.stack([x, x]))
    assert not torch.allclose(outputs[0], outputs[1])


@each_architecture
def test_eval_output_depends_on_one_subject_only(architecture):
    network = create_network(architecture, dropout=0.5).eval()
    x = draw_input(architecture)
    assert_close(network(x), torch.cat([network(subject) for subject in x.split(1)]), **EQUAL)


@each_architecture
@pytest.mark.parametrize("training", [True, False])
def test_bfloat16_autocast_approximates_float32(architecture, training):
    network = create_network(architecture).float().train(training)
    x = draw_input(architecture).float()
    expected = network(x)
    with torch.autocast("cpu", torch.bfloat16):
        batched, parameters, _ = call_batched([network, network], torch.stack([x, x]))
        outputs = torch.cat([batched, network(x)[None]]).float()
    outputs.sum().backward()
    assert_close(outputs, expected.expand_as(outputs), rtol=0, atol=0.05)
    assert all(parameter.grad.isfinite().all() for parameter in [*parameters.values(), *network.parameters()])


@each_architecture
def test_training_step_reads_no_tensor_value(architecture):
    """Meta tensors hold no values, so host synchronisation and data-dependent control flow raise errors."""
    network = create_network(architecture, dropout=0.5).to("meta")
    network(draw_input(architecture).to("meta")).sum().backward()
    assert all(parameter.grad is not None for parameter in network.parameters())


@each_architecture
def test_global_seed_determines_initial_state(architecture):
    states = []
    for _ in range(2):
        torch.manual_seed(1)
        states.append(create_network(architecture).state_dict())
    assert_close(*states, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_uniform_dropout_zeroes_a_fraction_and_rescales_the_rest(dtype):
    output = UniformDropout(0.2)(torch.ones(100_000, dtype=dtype))
    assert output.dtype == dtype
    assert output.unique().tolist() == [0, 1.25]
    assert (output == 0).double().mean().item() == pytest.approx(0.2, abs=0.005)


@pytest.mark.parametrize("channels", [(3,), (3, 4), (2, 3, 4)])
def test_brainnetcnn_equals_convolutions(channels, monkeypatch):
    monkeypatch.setattr(brainnetcnn, "CHUNK_EDGE_COUNT", 3 * 7 * 7)
    network = create_network(BrainNetCNN, channels=channels)

    def convolve_rows(edges, layer):
        return F.conv2d(edges, layer.weight.unflatten(1, (-1, 1, 7)), layer.bias)

    def convolve_columns(edges, layer):
        return F.conv2d(edges, layer.weight.unflatten(1, (7, 1, -1)).permute(0, 3, 1, 2), layer.bias)

    def compute_reference(x):
        edges = x[:, None]
        for layer in network.edge_to_edge:
            crosses = convolve_rows(edges, layer.row_filter) + convolve_columns(edges, layer.column_filter)
            edges = F.leaky_relu(crosses, 0.33)
        nodes = F.leaky_relu(convolve_rows(edges, network.edge_to_node.row_filter), 0.33)
        return network.head(F.leaky_relu(convolve_columns(nodes, network.node_to_graph), 0.33).flatten(1))

    x = draw_input(BrainNetCNN)
    x[0] = 0  # All columns of this subject are tied in the sort.
    assert_same_function(network, compute_reference, x)


def test_encoder_layer_equals_pytorch_layer():
    reference = nn.TransformerEncoderLayer(8, 4, 10, dropout=0.0, batch_first=True).double()
    for parameter in reference.parameters():
        nn.init.normal_(parameter)
    layer = EncoderLayer(8, 4, 10, dropout=0.0).double()
    layer.input_projection.weight = reference.self_attn.in_proj_weight
    layer.input_projection.bias = reference.self_attn.in_proj_bias
    layer.output_projection = reference.self_attn.out_proj
    layer.feedforward[0] = reference.linear1
    layer.feedforward[2] = reference.linear2
    layer.attention_norm = reference.norm1
    layer.feedforward_norm = reference.norm2
    assert_same_function(layer, reference, draw_input(BrainNetworkTransformer, 8))


@pytest.mark.parametrize(("clusters", "expected_count"), [(4, 4), (100, 7)])
def test_readout_pools_to_fixed_orthonormal_centers(clusters, expected_count):
    readout = create_network(BrainNetworkTransformer, clusters=clusters).readout
    assert not readout.centers.requires_grad
    assert_close((readout.centers @ readout.centers.T).float(), torch.eye(expected_count))

    def compute_reference(tokens):
        assignment = torch.einsum("srf,cf->src", tokens, readout.centers).softmax(-1)
        return readout.projection(torch.einsum("src,srf->scf", assignment, tokens))

    assert_same_function(readout, compute_reference, draw_input(BrainNetworkTransformer))


@pytest.mark.parametrize("layers", [1, 3])
def test_gcn_equals_separate_message_and_update_layers(layers):
    network = create_network(GCN, layers=layers)
    for convolution in network.convolutions:
        nn.init.normal_(convolution.message.bias)

    def compute_reference(x):
        nodes = x
        for convolution, node_layer in zip(network.convolutions, network.node_layers, strict=True):
            summed = normalize_adjacency(x) @ nodes @ convolution.message.weight.T + convolution.message.bias
            nodes = node_layer(F.leaky_relu(convolution.update(summed), 0.2).reshape(28, -1)).reshape(4, 7, -1)
        return network.head(nodes.flatten(1))

    assert_same_function(network, compute_reference, draw_input(GCN))


def test_adjacency_keeps_signs_and_isolated_regions():
    matrix = torch.tensor([[0.0, -1, 2, 0], [-1, 0, 0, 0], [2, 0, 0, 0], [0, 0, 0, 0]])
    negative = -1 / math.sqrt(4 * 2)
    positive = 2 / math.sqrt(4 * 3)
    expected = [[1 / 4, negative, positive, 0], [negative, 1 / 2, 0, 0], [positive, 0, 1 / 3, 0], [0, 0, 0, 1]]
    assert_close(normalize_adjacency(matrix), torch.tensor(expected))


def test_gcn_is_bounded_with_400_regions():
    signed = draw_input(GCN, 400, subject_count=1)
    x = torch.cat([signed, signed.abs(), -signed.abs()]).float()
    assert torch.linalg.eigvalsh(normalize_adjacency(x)).abs().max() < 1 + 1e-5
    network = GCN(400, OUTPUT_COUNT)
    assert network(x).abs().max() < 3
    assert network.eval()(x).abs().max() < 3


def test_mean_mlp_equals_mean_of_volume_outputs():
    network = create_network(MeanMLP)
    assert_same_function(network, lambda x: network.head(network.encoder(x)).mean(1), draw_input(MeanMLP))


@pytest.mark.parametrize("layers", [1, 2, 3])
def test_ple_equals_separate_experts_and_gates(layers):
    network = create_network(PLE, layers=layers)
    tasks = range(OUTPUT_COUNT)
    task_size = 2 * 5 + 2 + 3

    def apply_task_layer(layer, task, x):
        return x @ layer.weight[task] + layer.bias[task]

    def mix_experts(logits, experts):
        return sum(gate[:, None] * expert for gate, expert in zip(logits.softmax(1).T, experts, strict=True))

    def compute_reference(x):
        projected = network.input_layer(x)
        paths = [projected[:, task * task_size : (task + 1) * task_size] for task in tasks]
        shared_path = projected[:, OUTPUT_COUNT * task_size :]
        for level in range(layers):
            task_experts = [path[:, :10].relu().split(5, 1) for path in paths]
            shared_experts = shared_path[:, :15].relu().split(5, 1)
            mixed = [mix_experts(paths[task][:, 10:], task_experts[task] + shared_experts) for task in tasks]
            if level < layers - 1:
                all_experts = sum(task_experts, ()) + shared_experts
                shared_path = network.shared_layers[level](mix_experts(shared_path[:, 15:], all_experts))
                paths = [apply_task_layer(network.task_layers[level], task, mixed[task]) for task in tasks]
        hidden = [apply_task_layer(network.head[0], task, mixed[task]).relu() for task in tasks]
        return torch.cat([apply_task_layer(network.head[3], task, hidden[task]) for task in tasks], 1)

    assert_same_function(network, compute_reference, draw_input(PLE))
