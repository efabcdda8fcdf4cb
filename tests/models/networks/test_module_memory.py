"""The warning for a single fit that exceeds the memory limit."""

import warnings

import pytest

from neuromtl import TorchModel
from neuromtl.models.engine import Engine, TrainerSettings
from neuromtl.models.networks import module_training
from tests.models.networks.test_torch_model import Network, create_problem


def test_a_fit_above_memory_gb_warns_once_and_still_trains():
    module_training._warn_once.cache_clear()
    model = TorchModel(Network, batch_size=16, batch_fits=False, parameters={"hidden": 1000})
    problem = create_problem(model)
    settings = TrainerSettings(max_epochs=1, precision=64, accelerator="cpu")
    # One layer's activations take 16 x 1,000 x 8 bytes, which exceeds 0.0001 GB.
    with pytest.warns(UserWarning, match=r"model\.batch_size=16 .* memory_gb=0\.0001\. Lower model\.batch_size"):
        trained = model.train(problem, Engine.create(settings, 1e-4))
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*memory_gb")
        model.train(problem, Engine.create(settings, 1e-4))
        expected = model.train(problem, Engine.create(settings, 0.01))
    assert trained.scores.nan_to_num().equal(expected.scores.nan_to_num())
