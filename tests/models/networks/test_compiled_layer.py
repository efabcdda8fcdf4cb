"""The compiled CPU input layer against the reference layer. It compiles on any processor, but may run slowly."""

from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

from neuromtl.models.base import FeatureMatrix
from neuromtl.models.networks import mmoe
from neuromtl.models.networks.fused import compiled
from neuromtl.models.networks.fused.input_layer import InputLayer
from neuromtl.models.networks.mmoe import MMoE
from tests.studies import create_engine, create_random_problem


@pytest.fixture
def train(monkeypatch):
    monkeypatch.setattr(compiled, "JOB_WEIGHTS", 1)

    def train_model(layer, model, thread_count=1, **trainer):
        monkeypatch.setattr(mmoe, "select_input_layer", lambda *_: layer)
        problem, previous_thread_count = (
            create_random_problem(model, validation=model.patience is not None),
            torch.get_num_threads(),
        )
        problem = replace(problem, matrices=[FeatureMatrix(matrix.base.float()) for matrix in problem.matrices])
        torch.set_num_threads(thread_count)
        try:
            trained = model.train(problem, create_engine(max_epochs=4, **{"precision": 32, **trainer}))
            assert torch.get_num_threads() == thread_count
        finally:
            torch.set_num_threads(previous_thread_count)
        return trained.scores, trained.curves, [trained.state(fit) for fit in range(len(problem.fits))]

    return train_model


@pytest.mark.parametrize(
    ("settings", "trainer"),
    [
        ({"batch_size": 16}, {}),
        ({"batch_size": 7}, {"gradient_clip_val": 0.05}),
        ({"patience": 1, "batch_size": 16}, {}),
    ],
)
def test_the_compiled_layer_matches_the_reference_layer(train, settings, trainer):
    model = MMoE(experts=3, hidden=50, tower=(5, 4), learning_rate=0.01, **settings)
    actual, reference = (train(layer, model, **trainer) for layer in (compiled.PanelInputLayer, InputLayer))
    assert_close(actual, reference, rtol=1e-3, atol=1e-4, equal_nan=True)


def test_results_are_independent_of_the_thread_count(train):
    model = MMoE(experts=3, hidden=50, tower=(5, 4), batch_size=16)
    assert_close(*(train(compiled.PanelInputLayer, model, n) for n in (1, 3)), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("precision", ["bf16-mixed", "16-mixed"])
def test_mixed_precision_stays_near_float32(train, precision):
    model = MMoE(experts=3, hidden=50, tower=(5, 4), batch_size=16)
    mixed, reference = (train(compiled.PanelInputLayer, model, precision=name)[0] for name in (precision, 32))
    assert_close(mixed, reference, rtol=0, atol=0.1 * float(reference.nan_to_num().std()), equal_nan=True)
