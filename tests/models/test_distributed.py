"""The LightningModules and CohortDataModule under DDP. This file is also the script that both ranks run."""

import contextlib
import os
import runpy
import signal
import subprocess
import sys
from functools import partial
from pathlib import Path
from unittest.mock import patch

import lightning as L
import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

from neuromtl import CentralizedModule, Cohort, CohortDataModule, InputError, MMoEModule
from neuromtl.data.simulated import Simulated

EXAMPLE = Path(__file__).parents[2] / "examples" / "own_trainer.py"
TIMEOUT_SECONDS = 240
SUBJECT_COUNT = 55
QUIET = {"accelerator": "cpu", "logger": False, "enable_progress_bar": False, "enable_model_summary": False}
MODULES = {
    "mmoe": partial(MMoEModule, experts=3, hidden=6, dropout=0.2, learning_rate=0.01, standardize=True),
    "shared_bottom": partial(MMoEModule, experts=1, hidden=6),
    "centralized": partial(CentralizedModule, gamma=0.5, steps=20),
    "backbone": partial(CentralizedModule, gamma=0.1, steps=20, learning_rate=0.01),
}
COMPARED_CASES = [*MODULES, "one_validation_subject", "unsharded_loader", "custom_module"]


class CustomModule(L.LightningModule):
    """A user's module, with no code for DDP."""

    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(28, 1)

    def training_step(self, batch):
        return self.predict_step(batch).square().mean()

    def validation_step(self, batch):
        self.log("val/loss", self.training_step(batch), batch_size=len(batch[0]))

    def predict_step(self, batch):
        return self.linear(batch[0].float())

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def create_cohort():
    """Return a cohort whose continuous task has so few subjects that some batches have none."""
    source = Simulated(subjects=SUBJECT_COUNT, regions=8, volumes=40, dead_fraction=0, effect=3)
    table = source.table()
    table["rare"] = (50 + 10 * table["case"] + table["age"]).where(table.index % 4 == 0)
    return Cohort.from_arrays(source.series(), table, tasks=[{"column": "case"}, {"column": "rare"}])


def create_trainer(rank_count, **options):
    return L.Trainer(devices=rank_count, max_epochs=2, enable_checkpointing="callbacks" in options, **QUIET, **options)


def create_backbone():
    return nn.Sequential(nn.Linear(28, 8), nn.Dropout(0.1), nn.BatchNorm1d(8), nn.Tanh())


def fit_module(trainer, module, data):
    trainer.fit(module, data)
    state = {name: tensor.clone() for name, tensor in module.state_dict().items()}
    return {"state": state, "metrics": dict(trainer.callback_metrics), "step_count": trainer.global_step}


def run_documented_sequence(name, data, rank_count, output_directory):
    torch.manual_seed(0)
    arguments = {"backbone": create_backbone()} if name == "backbone" else {}
    module = MODULES[name](**arguments)
    checkpoint = ModelCheckpoint(output_directory, monitor="val/loss")
    trainer = create_trainer(rank_count, callbacks=[checkpoint, EarlyStopping("val/loss")])
    result = fit_module(trainer, module, data)
    loaded = type(module).load_from_checkpoint(checkpoint.best_model_path, **arguments)
    return result | {
        "best_score": checkpoint.best_model_score,
        "test": trainer.test(loaded, data, verbose=False),
        "predictions": torch.cat(trainer.predict(loaded, data)),
        "reversed": torch.cat(trainer.predict(loaded, data.loader(data.cohort.take(np.arange(9)[::-1])))),
        "single": torch.cat(trainer.predict(loaded, data.loader(data.cohort.take(np.arange(1))))),
    }


def run_compared_cases(rank_count, output_directory):
    cohort = create_cohort()
    data = CohortDataModule(cohort, batch_size=7, validation=0.25)
    results = {name: run_documented_sequence(name, data, rank_count, output_directory / name) for name in MODULES}
    small_data = CohortDataModule(cohort, batch_size=7, validation=0.25)
    dataset = small_data.dataset("validation")
    small_data.val_dataloader = lambda: small_data._create_loader(TensorDataset(*dataset[:1]))
    results["one_validation_subject"] = run_documented_sequence(
        "mmoe", small_data, rank_count, output_directory / "small"
    )

    torch.manual_seed(0)
    results["unsharded_loader"] = fit_module(
        create_trainer(rank_count, use_distributed_sampler=False),
        MODULES["mmoe"](width=data.width, tasks=data.tasks),
        DataLoader(data.dataset("train"), 7, shuffle=True),
    )

    torch.manual_seed(0)
    trainer = create_trainer(rank_count)
    module = CustomModule()
    results["custom_module"] = fit_module(trainer, module, data)
    results["custom_module"]["predictions"] = torch.cat(trainer.predict(module, data))
    return results


def run_unseeded_cases(data, rank):
    """Fit with a different random state on each rank, and features that differ by rounding."""
    torch.manual_seed(rank)
    x, targets = data.dataset("train").tensors
    loader = DataLoader(TensorDataset(x * (1 + 1e-6 * rank), targets), 7)
    sizes = {"width": data.width, "tasks": data.tasks}
    modules = [MODULES["mmoe"](**sizes), MODULES["backbone"](backbone=create_backbone(), **sizes)]
    results = []
    for module in modules:
        trainer = create_trainer(2, use_distributed_sampler=False)
        result = fit_module(trainer, module, loader)
        results.append(result | {"test": trainer.test(module, loader, verbose=False)})
    return results


def collect_sharding_errors(data, rank):
    dataset = TensorDataset(*data.dataset("train")[:21])
    loaders = {
        "injected_sampler": DataLoader(dataset, 7),
        "uneven_shards": DataLoader(dataset, 21),
        "explicit_sampler": DataLoader(dataset, 7, sampler=DistributedSampler(dataset, 2, rank)),
    }
    errors = {}
    for name, loader in loaders.items():
        for method in ("fit", "validate", "test", "predict"):
            module = MMoEModule(2, 4, width=data.width, tasks=data.tasks)
            errors[name, method] = "no error"
            try:
                getattr(create_trainer(2), method)(module, loader)
            except InputError as error:
                errors[name, method] = str(error)
            assert not module.has_scales
    return errors


def run_rank(output_directory):
    rank = int(os.environ.get("LOCAL_RANK", "0"))
    with pytest.warns(UserWarning, match="gets every batch") if rank == 0 else contextlib.nullcontext():
        results = run_compared_cases(2, output_directory)
    data = CohortDataModule(create_cohort(), validation=0.25)
    results["unseeded"] = run_unseeded_cases(data, rank)
    results["errors"] = collect_sharding_errors(data, rank)
    with patch.object(L, "Trainer", partial(L.Trainer, devices=2, **QUIET)):
        results["example"] = runpy.run_path(str(EXAMPLE))["scores"]
    torch.save(results, output_directory / f"rank{rank}.pt")
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()


@pytest.fixture(scope="module")
def single_process_results(tmp_path_factory):
    return run_compared_cases(1, tmp_path_factory.mktemp("single_process"))


@pytest.fixture(scope="module")
def rank_results(tmp_path_factory):
    if sys.platform != "linux":
        pytest.skip("The launch uses POSIX process groups and the loopback interface 'lo'.")
    output_directory = tmp_path_factory.mktemp("ddp")
    environment = os.environ | {"MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    environment.pop("MASTER_PORT", None)
    command = [sys.executable, __file__, str(output_directory)]
    with subprocess.Popen(command, cwd=output_directory, env=environment, start_new_session=True) as process:
        try:
            assert process.wait(TIMEOUT_SECONDS) == 0
        finally:
            # Lightning starts rank 1 as a child of rank 0, in the same process group.
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
    return [torch.load(output_directory / f"rank{rank}.pt") for rank in range(2)]


def test_the_cohort_has_uneven_batches_and_a_batch_without_the_rare_task():
    data = CohortDataModule(create_cohort(), batch_size=7, validation=0.25)
    subject_counts = [len(data.dataset(part)) for part in ("train", "validation", "test", "predict")]
    assert all(count % 7 and count % 2 for count in subject_counts)
    assert any(targets[:, 1].isnan().all() for _, targets in data.train_dataloader())


@pytest.mark.parametrize("case", COMPARED_CASES)
def test_two_ranks_equal_a_single_process(single_process_results, rank_results, case):
    assert_close(rank_results[0][case], single_process_results[case], rtol=1e-4, atol=1e-5, equal_nan=True)


@pytest.mark.parametrize("case", [*COMPARED_CASES, "unseeded", "example"])
def test_the_ranks_are_identical(rank_results, case):
    assert_close(rank_results[0][case], rank_results[1][case], rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("name", MODULES)
def test_every_rank_predicts_every_subject_in_order(rank_results, name):
    for results in rank_results:
        predictions = results[name]["predictions"]
        assert len(predictions) == SUBJECT_COUNT
        assert_close(results[name]["reversed"], predictions[:9].flip(0), rtol=1e-5, atol=1e-5)
        assert_close(results[name]["single"], predictions[:1], rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("name", ["centralized", "backbone"])
def test_the_solver_counts_each_training_subject_once(rank_results, name):
    targets = CohortDataModule(create_cohort(), validation=0.25).dataset("train").tensors[1]
    state = rank_results[1][name]["state"]
    assert state["subjects"].tolist() == (~targets.isnan()).sum(0).tolist()
    assert state["weights"].any()


def test_a_sharded_loader_raises_on_every_rank(rank_results):
    for results in rank_results:
        for case, message in results["errors"].items():
            assert "use_distributed_sampler=False" in message, case


def test_the_example_recovers_the_planted_effect(rank_results):
    assert rank_results[0]["example"]["test/asd/auroc"] > 0.7


def test_metric_states_are_not_gathered():
    data = CohortDataModule(create_cohort())
    metric = MMoEModule(width=data.width, tasks=data.tasks).scores["val"][1]["mae"]
    metric.update(torch.ones(3), torch.zeros(3))
    with patch("torch.distributed.is_initialized", return_value=True):
        assert metric.compute() == 1


@pytest.mark.parametrize("strategy", ["ddp_spawn", "ddp_notebook"])
def test_a_strategy_that_spawns_or_forks_raises(strategy):
    module = MMoEModule()
    module.trainer = create_trainer(2, strategy=strategy)
    with pytest.raises(InputError, match="spawn or fork"):
        module.setup("fit")


if __name__ == "__main__":
    run_rank(Path(sys.argv[1]))
