import gc
import weakref
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from neuromtl.fits import draw_epoch
from neuromtl.models.base import FeatureMatrix
from neuromtl.models.networks import mmoe
from neuromtl.models.networks.fused import input_layer
from neuromtl.models.networks.fused.training import FusedFits
from neuromtl.models.networks.mmoe import MMoE, SharedBottom, SingleTask
from tests.studies import TINY_NETWORK, create_engine, create_random_problem

MODEL = MMoE(experts=3, learning_rate=0.01, standardize=True, **TINY_NETWORK)
EQUAL = {"rtol": 1e-9, "atol": 1e-9, "equal_nan": True}


@pytest.fixture(autouse=True, params=[input_layer.TiledInputLayer, input_layer.InputLayer])
def layer(request, monkeypatch):
    """Every test holds for the CPU's input layer, cut into several tiles, and for the GPU's."""
    monkeypatch.setattr(input_layer, "TILE_WEIGHTS", 100)
    monkeypatch.setattr(mmoe, "select_input_layer", lambda *_: request.param)


class ReferenceMMoE(nn.Module):
    def __init__(self, initial_state, experts=3, hidden=6, tasks=2):
        super().__init__()

        def create_linear(weight, bias=None):
            layer = nn.Linear(*weight.shape, bias=bias is not None, dtype=torch.float64)
            layer.load_state_dict({"weight": weight.T} | ({} if bias is None else {"bias": bias.flatten()}))
            return layer

        columns = initial_state["input"].split([hidden] * experts + [experts] * tasks, 1)
        self.experts = nn.ModuleList(
            map(create_linear, columns[:experts], initial_state["expert_bias"].split(hidden, 1))
        )
        self.gates = nn.ModuleList(map(create_linear, columns[experts:]))
        self.towers = nn.ModuleList(
            nn.ModuleList(
                create_linear(initial_state[f"tower{n}_weight"][task], initial_state[f"tower{n}_bias"][task])
                for n in range(3)
            )
            for task in range(tasks)
        )

    def forward(self, x, dropout=None):
        outputs = []
        for task, (gate, (first, second, last)) in enumerate(zip(self.gates, self.towers, strict=True)):
            gate_weights = gate(x).softmax(1)
            values = first(sum(gate_weights[:, [n]] * expert(x).relu() for n, expert in enumerate(self.experts))).relu()
            outputs.append(last(second(values if dropout is None else values * dropout[:, task]).relu()))
        return torch.cat(outputs, 1)


@pytest.mark.parametrize("clip", [None, 0.05])
def test_each_fit_equals_a_reference_network_under_torch_adam(clip):
    problem = create_random_problem(MODEL)
    trained = MODEL.train(problem, create_engine(max_epochs=3, gradient_clip_val=clip))
    for fit, seed in enumerate(problem.fits.seed.tolist()):
        x, y, train = problem.matrices[fit].base, problem.targets[0].clone(), problem.fits.splits.train[fit]
        x = (x - x[train].mean(0)) / x[train].std(0, correction=0)
        scores = y[train, 1][~y[train, 1].isnan()]
        y[:, 1] = (y[:, 1] - scores.mean()) / scores.std(correction=0)
        reference = ReferenceMMoE(
            MODEL.create_architecture(2).initialize_weights(x.shape[1], torch.Generator().manual_seed(seed), x.dtype)
        )
        adam = torch.optim.Adam(reference.parameters(), lr=0.01)
        for epoch in range(3):
            order, draws = draw_epoch(seed, epoch, int(train.sum()), (2, 5), x.device)
            for rows, draw in zip(train.nonzero()[order, 0].split(16), draws.split(16), strict=True):
                output, target = reference(x[rows], (draw >= 0.5) * 2.0), y[rows]
                first, second = ~target.isnan().T
                loss = F.binary_cross_entropy_with_logits(output[first, 0], target[first, 0], reduction="sum")
                loss = loss + F.mse_loss(output[second, 1], target[second, 1], reduction="sum")
                adam.zero_grad()
                (loss / len(rows)).backward()
                if clip:
                    nn.utils.clip_grad_norm_(reference.parameters(), clip)
                adam.step()
        expected = reference(x).detach()
        expected[:, 1] = expected[:, 1] * scores.std(correction=0) + scores.mean()
        indices = problem.get_prediction_indices(fit)
        assert_close(trained.scores[fit, : len(indices[0])], expected[indices], **EQUAL)
        assert_close(MODEL.predict(trained.state(fit), problem.matrices[fit].base), expected, **EQUAL)


@pytest.mark.parametrize(
    "model",
    [
        MODEL,
        SharedBottom(**TINY_NETWORK),
        SingleTask(**TINY_NETWORK),
        MMoE(experts=2, patience=1, learning_rate=0.1, **TINY_NETWORK),
    ],
)
def test_a_batch_of_fits_equals_individual_fits(model):
    problem, runner = create_random_problem(model, validation=model.patience is not None), create_engine(max_epochs=4)
    batched = model.train(problem, runner)
    for fit in range(3):
        individual = model.train(replace(problem, fits=problem.fits.take(torch.tensor([fit]))), runner)
        assert_close(individual.scores[0], batched.scores[fit], **EQUAL)
        indices = problem.get_prediction_indices(fit)
        predicted = model.predict(batched.state(fit), problem.matrices[fit].base)
        assert_close(predicted[indices], batched.scores[fit, : len(indices[0])], **EQUAL)


@pytest.mark.parametrize("precision", ["64-true", 32, "bf16-mixed", "16-mixed"])
def test_an_infinity_in_one_fit_does_not_affect_other_fits(precision):
    runner = create_engine(precision=precision, gradient_clip_val=1.0)
    problem = create_random_problem(MODEL, runner.dtype)
    clean = MODEL.train(problem, runner)
    problem.matrices[1].base[problem.fits.splits.train[1].nonzero()[0], 0] = torch.inf
    broken = MODEL.train(problem, runner)
    assert_close(broken.scores[[0, 2]], clean.scores[[0, 2]], rtol=0, atol=0, equal_nan=True)
    assert not broken.scores[1].isfinite().any()
    assert not any(fits.any() for fits in clean.warning_masks.values())


def test_an_overflow_lowers_only_that_fits_loss_scale(monkeypatch):
    modules = []
    start = FusedFits.train_epoch

    def overflow_once(self, *arguments):
        modules.append(self)
        self.adam.loss_scale[:] = 8.0
        self.adam.loss_scale[1] = 2.0**40
        return start(self, *arguments)

    monkeypatch.setattr(FusedFits, "train_epoch", overflow_once)
    MODEL.train(create_random_problem(MODEL, torch.float32), create_engine(precision="16-mixed", max_epochs=1))
    assert modules[0].adam.loss_scale.tolist() == [8.0, 2.0**36, 8.0]
    assert modules[0].adam.count.tolist() == [4, 0, 2]


@pytest.mark.parametrize("precision", [32, "bf16-mixed", "16-mixed"])
def test_lower_precisions_reach_a_similar_loss(precision):
    exact = MODEL.train(create_random_problem(MODEL), create_engine(max_epochs=30)).curves["train_loss"]
    lower = MODEL.train(create_random_problem(MODEL, torch.float32), create_engine(max_epochs=30, precision=precision))
    final_loss = lower.curves["train_loss"][:, -10:].mean()
    assert final_loss < 0.8 * exact[:, 0].mean()
    assert final_loss.item() == pytest.approx(exact[:, -10:].mean().item(), rel=0.15)


def test_early_stopping_returns_the_best_validation_epoch():
    model = MMoE(experts=3, patience=2, learning_rate=0.05, **TINY_NETWORK)
    problem = create_random_problem(model, validation=True)
    stopped = model.train(problem, create_engine(max_epochs=60))
    losses = stopped.curves["validation_loss"]
    assert losses.shape[1] < 60
    for fit, best in enumerate(losses.nan_to_num(torch.inf).argmin(1).tolist()):
        assert losses[fit].isfinite().sum() == best + 3
        fixed = model.model_copy(update={"patience": None}).train(problem, create_engine(max_epochs=best + 1))
        assert_close(stopped.scores[fit], fixed.scores[fit], **EQUAL)


def test_a_single_task_network_ignores_the_other_task():
    model = SingleTask(**TINY_NETWORK)
    problem = create_random_problem(model)
    changed = problem.targets.clone()
    changed[..., 1] = changed[..., 1].square()
    first, second = (
        model.train(replace(problem, targets=y), create_engine()).scores[0] for y in (problem.targets, changed)
    )
    task_indices = (problem.get_prediction_indices(0)[1] == 0).nonzero()[:, 0]
    assert torch.equal(first[task_indices], second[task_indices])
    assert not torch.allclose(first, second, equal_nan=True)


def test_the_default_network_has_the_papers_sizes():
    start = MMoE().create_architecture(2).initialize_weights(7, torch.Generator(), torch.float32)
    assert start["input"].shape == (7, 12 * 400 + 2 * 12)
    assert [start[f"tower{n}_weight"].shape for n in range(3)] == [(2, 400, 64), (2, 64, 10), (2, 10, 1)]


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_gpu_reaches_a_similar_loss_to_the_cpu(monkeypatch):
    monkeypatch.undo()
    problem = create_random_problem(MODEL)
    on_gpu = replace(problem, matrices=[FeatureMatrix(view.base.cuda()) for view in problem.matrices])
    cpu = MODEL.train(problem, create_engine(max_epochs=30)).curves["train_loss"]
    gpu = MODEL.train(on_gpu, create_engine(max_epochs=30, accelerator="gpu")).curves["train_loss"]
    assert gpu[:, -10:].mean().item() == pytest.approx(cpu[:, -10:].mean().item(), rel=0.3)


def test_a_chunks_weights_are_freed_with_its_results_without_garbage_collection(monkeypatch):
    instances, build = [], mmoe.Networks
    monkeypatch.setattr(mmoe, "Networks", lambda *parts: instances.append(build(*parts)) or instances[0])
    gc.disable()
    try:
        trained = MODEL.train(create_random_problem(MODEL), create_engine())
        layer = weakref.ref(instances.pop().layer)
        assert layer() is not None
        del trained
        assert layer() is None
    finally:
        gc.enable()
