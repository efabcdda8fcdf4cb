"""Any nn.Module, trained singly or in a stack, against a hand-written PyTorch loop."""

import math
import random
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from neuromtl import InputError, NetworkModule, TorchModel
from neuromtl.fits import Fits, Split, draw_epoch
from neuromtl.models.base import FeatureMatrix, Problem, encode_grid
from neuromtl.models.networks import module_training
from neuromtl.models.networks.mmoe import MMoE
from neuromtl.models.networks.upgrad import compute_upgrad_factors
from neuromtl.tasks import Task
from tests.studies import TINY_NETWORK, create_engine, create_random_problem

EQUAL = {"rtol": 0, "atol": 1e-8, "equal_nan": True}
#: Equal step counts with different last minibatches, one of a single subject, and a fit with fewer steps.
TRAIN_SIZES = (48, 44, 44, 33, 20)
EPOCH_COUNT = 3


class Network(nn.Module):
    def __init__(self, input_size, output_count, hidden=5, dropout=0.0):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Linear(input_size, hidden, bias=False),
            nn.BatchNorm1d(hidden),
            nn.Tanh(),
            nn.Dropout(dropout),
            nn.Linear(hidden, output_count),
        )

    def forward(self, x):
        return self.layers(x)


def create_problem(model, dtype=torch.float64, validation=False):
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(60, 6, generator=generator, dtype=torch.float64)
    targets = torch.stack([(x[:, 0] > 0).double(), 50 + 10 * x[:, 1]], 1)
    targets[:15, 0] = targets[45:, 1] = torch.nan
    orders = torch.rand(len(TRAIN_SIZES), 60, generator=generator).argsort(1).numpy()
    splits = [
        Split(order < size, order >= 50, seed, validation=(order < 6) & validation)
        for seed, (order, size) in enumerate(zip(orders, TRAIN_SIZES, strict=True))
    ]
    grid = encode_grid(model.grid())
    points = torch.arange(len(splits)) % len(model.grid())
    fits = replace(Fits.from_splits(splits), settings={name: values[points] for name, values in grid.items()})
    tasks = (Task("case", "binary"), Task("score", "continuous"))
    return Problem([FeatureMatrix(x.to(dtype))], targets[None], tasks, fits)


def train_by_hand(problem, fit, create_optimizer, create_scheduler=None, clip=None, mixup=0, weighting=(1, 1)):
    x, y, train = problem.matrices[0].base, problem.targets[0].clone(), problem.fits.splits.train[fit]
    seed = int(problem.fits.seed[fit])
    observed = y[train, 1][~y[train, 1].isnan()]
    y[:, 1] = (y[:, 1] - observed.mean()) / observed.std(correction=0)
    torch.manual_seed(seed)
    network = Network(6, 2).double()
    log_variances = torch.zeros(2, dtype=torch.float64, requires_grad=True)
    optimizer = create_optimizer([*network.parameters(), log_variances])
    scheduler = create_scheduler and create_scheduler(optimizer)

    def compute_losses(output, target):
        first, second = ~target.isnan().T
        cases = F.binary_cross_entropy_with_logits(output[first, 0], target[first, 0], reduction="sum")
        return torch.stack([cases, F.mse_loss(output[second, 1], target[second, 1], reduction="sum")]) / len(target)

    for epoch in range(EPOCH_COUNT):
        order = draw_epoch(seed, epoch, int(train.sum()), (), x.device)[0]
        generator = np.random.default_rng([seed, epoch])
        for rows in train.nonzero()[order, 0].split(16):
            if len(rows) == 1:
                continue
            fraction, others = generator.beta(mixup, mixup) if mixup else 1.0, rows.roll(1)
            output = network(fraction * x[rows] + (1 - fraction) * x[others])
            losses = fraction * compute_losses(output, y[rows]) + (1 - fraction) * compute_losses(output, y[others])
            if weighting == "uncertainty":
                losses = losses / log_variances.exp() + log_variances * (~y[rows].isnan()).double().mean(0)
            else:
                losses = losses * torch.tensor(weighting)
            optimizer.zero_grad()
            losses.sum().backward()
            if clip:
                nn.utils.clip_grad_norm_(network.parameters(), clip)
            optimizer.step()
        if scheduler:
            scheduler.step()
    expected = network.eval()(x).detach()
    expected[:, 1] = expected[:, 1] * observed.std(correction=0) + observed.mean()
    return expected


RECIPES = {
    "adam": (
        {"weight_decay": 0.1},
        {"create_optimizer": lambda weights: torch.optim.Adam(weights, 0.01, weight_decay=0.1)},
    ),
    "adamw, cosine, mixup": (
        {"optimizer": "adamw", "weight_decay": 0.1, "scheduler": "cosine", "mixup": 0.4},
        {
            "create_optimizer": lambda weights: torch.optim.AdamW(weights, 0.01, weight_decay=0.1),
            "create_scheduler": lambda optimizer: torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, EPOCH_COUNT),
            "mixup": 0.4,
        },
    ),
    "sgd, step, clipping, fixed": (
        {"optimizer": "sgd", "scheduler": "step", "task_weighting": "fixed", "task_weights": {"score": 3}},
        {
            "create_optimizer": lambda weights: torch.optim.SGD(weights, 0.01, momentum=0.9),
            "create_scheduler": lambda optimizer: torch.optim.lr_scheduler.StepLR(optimizer, 1),
            "clip": 2.0,
            "weighting": (1, 3),
        },
    ),
    "uncertainty": (
        {"task_weighting": "uncertainty"},
        {"create_optimizer": lambda weights: torch.optim.Adam(weights, 0.01), "weighting": "uncertainty"},
    ),
}


@pytest.fixture
def stack_sizes(monkeypatch):
    """The number of fits in each stack that is trained."""
    sizes = []
    monkeypatch.setattr(module_training.StackedFits, "enable_cuda_graphs", lambda self: sizes.append(len(self.members)))
    return sizes


@pytest.mark.parametrize("recipe", RECIPES)
def test_stacked_and_single_fits_equal_a_hand_written_loop(recipe, stack_sizes):
    keys, reference = RECIPES[recipe]
    engine = create_engine(max_epochs=EPOCH_COUNT, gradient_clip_val=reference.get("clip"))
    models = [TorchModel(Network, learning_rate=0.01, batch_size=16, batch_fits=flag, **keys) for flag in (True, False)]
    problem = create_problem(models[0])
    results = [model.train(problem, engine) for model in models]
    assert stack_sizes == [2, 3]
    for fit in range(len(TRAIN_SIZES)):
        expected = train_by_hand(problem, fit, **reference)
        indices = problem.get_prediction_indices(fit)
        for model, trained in zip(models, results, strict=True):
            assert_close(trained.scores[fit, : len(indices[0])], expected[indices], **EQUAL)
            assert_close(model.predict(trained.state(fit), problem.matrices[0].base), expected, **EQUAL)


def test_early_stopping_restores_batch_statistics_in_a_stack():
    model = TorchModel(Network, learning_rate=0.2, batch_size=16, patience=2, batch_fits=True)
    problem = create_problem(model, validation=True)
    stopped = model.train(problem, create_engine(max_epochs=40))
    best_epochs = stopped.curves["validation_loss"].nan_to_num(torch.inf).argmin(1).tolist()
    assert len(set(best_epochs)) > 1
    for fit, best in enumerate(best_epochs):
        alone = replace(problem, fits=problem.fits.take(torch.tensor([fit])))
        fixed = model.model_copy(update={"patience": None}).train(alone, create_engine(max_epochs=best + 1))
        assert_close(stopped.scores[fit], fixed.scores[0], **EQUAL)


@pytest.mark.parametrize(
    ("model", "single_keys"),
    [
        (TorchModel(Network, parameters={"hidden": [3, 7]}), [{"parameters": {"hidden": size}} for size in (3, 7)]),
        (MMoE(experts=2, hidden=4, tower=[[3], [4, 2]]), [{"tower": (3,)}, {"tower": (4, 2)}]),
        (MMoE(experts=[2, 3], hidden=4), [{"experts": 2}, {"experts": 3}]),
    ],
)
def test_each_point_of_a_grid_of_sizes_equals_that_size_alone(model, single_keys):
    trained = model.train(create_problem(model), create_engine())
    for point, keys in enumerate(single_keys):
        single = model.model_copy(update=keys)
        assert_close(
            trained.scores[point::2], single.train(create_problem(single), create_engine()).scores[point::2], **EQUAL
        )
    x = create_problem(model).matrices[0].base
    indices = create_problem(model).get_prediction_indices(3)
    assert_close(model.predict(trained.state(3), x)[indices], trained.scores[3, : len(indices[0])])


def test_the_fused_mmoe_equals_the_general_route(monkeypatch):
    model = MMoE(experts=3, dropout=0, standardize=True, task_weights={"case": 2}, **TINY_NETWORK)
    problem = create_random_problem(model)
    fused = model.train(problem, create_engine())
    monkeypatch.setattr(MMoE, "can_fuse", False)
    general = model.train(problem, create_engine())
    assert_close(general.scores, fused.scores, **EQUAL)
    assert_close(general.state(1), fused.state(1), **EQUAL)


@pytest.mark.parametrize("batch_fits", [True, False])
def test_dropout_is_seeded_and_independent_between_fits_and_off_in_tests(batch_fits):
    masks = []

    class Recording(Network):
        def forward(self, x):
            mask = F.dropout(torch.ones(200), 0.25, self.training)
            self.total.add_(mask * self.training)
            masks.append(None if self.training else mask)
            return super().forward(x)

        def __init__(self, *sizes):
            super().__init__(*sizes, dropout=0.5)
            self.register_buffer("total", torch.zeros(200))

    model = TorchModel(Recording, batch_size=16, batch_fits=batch_fits)
    problem = create_problem(model)
    state = torch.get_rng_state()
    first, second = (model.train(problem, create_engine(max_epochs=4)) for _ in range(2))
    assert torch.equal(state, torch.get_rng_state())
    assert_close(first.scores, second.scores, rtol=0, atol=0, equal_nan=True)
    totals = torch.stack([first.state(fit)["network"]["total"] for fit in range(3)])
    assert totals.mean().item() == pytest.approx(12, abs=0.4)
    assert totals.var(1).mean().item() == pytest.approx(12 / 3, rel=0.25)
    assert totals.corrcoef().triu(1).abs().max() < 0.25
    assert all(mask.eq(1).all() for mask in masks if mask is not None)


class Branching(Network):
    def forward(self, x):
        return super().forward(x if x[0, 0].item() < 100 else -x)


class RandomProjection(Network):
    def __init__(self, input_size, output_count):
        super().__init__(input_size, output_count)
        self.projection = np.float32(random.random()) * torch.randn(input_size, input_size)

    def forward(self, x):
        return super().forward(x @ self.projection.to(x))


class Recurrent(nn.Module):
    def __init__(self, input_size, output_count):
        super().__init__()
        self.lstm = nn.LSTM(1, output_count, batch_first=True)

    def forward(self, x):
        return self.lstm(x[..., None])[0][:, -1]


@pytest.mark.parametrize("network", [Branching, RandomProjection, Recurrent])
def test_a_module_that_cannot_be_stacked_trains_one_fit_at_a_time(network, stack_sizes):
    model = TorchModel(network, batch_size=16)
    problem = create_problem(model)
    trained = model.train(problem, create_engine())
    assert not stack_sizes
    indices = problem.get_prediction_indices(1)
    predicted = model.predict(trained.state(1), problem.matrices[0].base)
    assert_close(predicted[indices], trained.scores[1, : len(indices[0])], **EQUAL)
    with pytest.raises(InputError, match="cannot be batched"):
        TorchModel(network, batch_fits=True).train(problem, create_engine())


@pytest.mark.parametrize(
    ("forward", "message"),
    [
        (lambda self, x: self.layers(x)[:, 0], r"returned shape \[3\] .* expected a tensor of shape \[3, 2\]"),
        (lambda self, x: (self.layers(x), x), "returned a tuple"),
        (lambda self, x: self.layers(x.mT), "failed on input=vector"),
        (lambda self, x: F.dropout(self.layers(x)), "does not repeat its outputs"),
        (lambda self, x: self.layers(x - x.mean(0)), "does not repeat its outputs"),
        (lambda self, x: self.layers(x) * math.inf, "not finite"),
    ],
)
def test_a_faulty_network_is_refused(forward, message):
    model = TorchModel(type("Faulty", (Network,), {"forward": forward}))
    problem = create_problem(model)
    with pytest.raises(InputError, match=message):
        model.bytes_per_fit(problem, 6, 8)
        model.train(problem, create_engine())


def test_an_instance_starts_from_new_weights():
    trained_elsewhere = Network(6, 2)
    trained_elsewhere(torch.randn(9, 6))
    scores = [
        model.train(create_problem(model), create_engine()).scores
        for model in map(TorchModel, (trained_elsewhere, Network(6, 2)))
    ]
    assert_close(*scores, **EQUAL)


def test_a_subclass_changes_the_loss():
    class Doubled(NetworkModule):
        def compute_subject_losses(self, outputs, targets, observed_mask):
            return 2 * super().compute_subject_losses(outputs, targets, observed_mask)

    doubled = TorchModel(Network, module=Doubled, optimizer="sgd", learning_rate=0.01)
    faster = TorchModel(Network, optimizer="sgd", learning_rate=0.02)
    assert_close(*(model.train(create_problem(model), create_engine()).scores for model in (doubled, faster)), **EQUAL)


@pytest.mark.parametrize("keys", [{"precision": "bf16-mixed"}, {"precision": "16-mixed"}, {"task_weighting": "upgrad"}])
def test_mixed_precision_and_upgrad_reach_a_similar_loss(keys):
    keys = {"precision": 32, **keys}
    engine = create_engine(max_epochs=8, precision=keys.pop("precision"))
    models = [TorchModel(Network, learning_rate=0.05, batch_size=16, **part) for part in (keys, {})]
    problem = create_problem(models[0], torch.float32)
    losses = models[0].train(problem, engine).curves["train_loss"].mean(0)
    expected = models[1].train(problem, create_engine(max_epochs=8, precision=32)).curves["train_loss"].mean(0)
    assert losses[-1] < 0.6 * losses[0]
    assert losses[-1].item() == pytest.approx(expected[-1].item(), rel=0.25)


def test_upgrad_projects_conflicting_gradients_onto_the_dual_cone():
    gradients = torch.tensor([[-4.0, 1.0, 1.0], [6.0, 1.0, 1.0]], dtype=torch.float64)
    weight = torch.zeros(3, dtype=torch.float64, requires_grad=True)
    # For two tasks, each gradient loses its component along the other.
    first, second = gradients
    expected = first + second - (first @ second) * (second / (second @ second) + first / (first @ first))
    assert_close(compute_upgrad_factors(gradients @ weight, [weight]) @ gradients, expected, rtol=0, atol=2e-3)
    assert_close(compute_upgrad_factors(gradients.abs() @ weight, [weight]), torch.ones(2, dtype=torch.float64))
