"""Conventional implementations of MMoE and other networks: one model and one training loop for each fold.

Each function trains on ``x`` and ``y``, which is NaN outside a task, and returns its logits for ``x_test``.
"""

import logging
import random
import sys
import types
from collections.abc import Iterator

import lightning.pytorch as pl
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from neuromtl.models.networks.base import NetworkModel

EXPERT_COUNT = 12
HIDDEN_SIZE = 400
BATCH_SIZE = 64
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def create_trainer(epoch_count: int, precision: str) -> pl.Trainer:
    logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
    flags = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    return pl.Trainer(max_epochs=epoch_count, precision=precision, accelerator=DEVICE, devices=1, **flags)


def compute_loss(logits: Tensor, y: Tensor) -> Tensor:
    losses = F.binary_cross_entropy_with_logits(logits, y.nan_to_num(), reduction="none")
    return (losses * ~y.isnan()).sum() / len(y)


class ReferenceModule(pl.LightningModule):
    """Trains ``network`` with Adam, and with the batch size, rates, mixup and cosine schedule of ``model``."""

    def __init__(self, network: nn.Module, model: NetworkModel) -> None:
        super().__init__()
        self.network = network
        self.model = model

    def training_step(self, batch: tuple[Tensor, Tensor]) -> Tensor:
        x, y = batch
        if not self.model.mixup:
            return compute_loss(self.network(x), y)
        fraction = random.betavariate(self.model.mixup, self.model.mixup)
        logits = self.network(fraction * x + (1 - fraction) * x.roll(1, 0))
        return fraction * compute_loss(logits, y) + (1 - fraction) * compute_loss(logits, y.roll(1, 0))

    def configure_optimizers(self) -> object:
        optimizer = torch.optim.Adam(self.parameters(), self.model.learning_rate, weight_decay=self.model.weight_decay)
        if self.model.scheduler == "none":
            return optimizer
        return [optimizer], [torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, self.trainer.max_epochs)]

    def fit_and_predict(self, x: Tensor, y: Tensor, x_test: Tensor, epoch_count: int) -> Tensor:
        batches = DataLoader(TensorDataset(x, y), batch_size=self.model.batch_size, shuffle=True)
        create_trainer(epoch_count, "32-true").fit(self, batches)
        with torch.no_grad():
            return self.network.eval()(x_test)


class ReferenceMMoE(pl.LightningModule):
    def __init__(self, feature_count: int, task_count: int) -> None:
        super().__init__()
        self.experts = self.create_experts(feature_count)
        self.gates = nn.ModuleList(nn.Linear(feature_count, EXPERT_COUNT, bias=False) for _ in range(task_count))
        self.towers = nn.ModuleList(
            nn.Sequential(
                nn.Linear(HIDDEN_SIZE, 64), nn.ReLU(), nn.Dropout(0.5), nn.Linear(64, 10), nn.ReLU(), nn.Linear(10, 1)
            )
            for _ in range(task_count)
        )

    def create_experts(self, feature_count: int) -> nn.Module:
        return nn.ModuleList(nn.Linear(feature_count, HIDDEN_SIZE) for _ in range(EXPERT_COUNT))

    def compute_expert_outputs(self, x: Tensor) -> Tensor:
        return torch.stack([expert(x).relu() for expert in self.experts], 1)

    def forward(self, x: Tensor) -> Tensor:
        experts = self.compute_expert_outputs(x)
        mixtures = [(gate(x).softmax(1)[:, None] @ experts)[:, 0] for gate in self.gates]
        return torch.cat([tower(values) for tower, values in zip(self.towers, mixtures, strict=True)], 1)

    def training_step(self, batch: tuple[Tensor, Tensor]) -> Tensor:
        x, y = batch
        return compute_loss(self(x), y)

    def configure_optimizers(self) -> torch.optim.Adam:
        return torch.optim.Adam(self.parameters(), lr=1e-3)

    def fit_and_predict(self, batches: object, x_test: Tensor, epoch_count: int, precision: str) -> Tensor:
        create_trainer(epoch_count, precision).fit(self, batches)
        with torch.no_grad():
            return self.eval()(x_test)


class OptimizedMMoE(ReferenceMMoE):
    def create_experts(self, feature_count: int) -> nn.Module:
        return nn.Linear(feature_count, EXPERT_COUNT * HIDDEN_SIZE)

    def compute_expert_outputs(self, x: Tensor) -> Tensor:
        return self.experts(x).relu().unflatten(1, (EXPERT_COUNT, HIDDEN_SIZE))

    def configure_optimizers(self) -> torch.optim.Adam:
        return torch.optim.Adam(self.parameters(), lr=1e-3, fused=True)


class DeviceBatches:
    def __init__(self, x: Tensor, y: Tensor) -> None:
        self.x = x.to(DEVICE)
        self.y = y.to(DEVICE)

    def __len__(self) -> int:
        return -(-len(self.x) // BATCH_SIZE)

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        return ((self.x[rows], self.y[rows]) for rows in torch.randperm(len(self.x), device=DEVICE).split(BATCH_SIZE))


def run_reference(x: Tensor, y: Tensor, x_test: Tensor, epoch_count: int) -> Tensor:
    """Train with a Linear layer for each expert, a DataLoader and float32."""
    batches = DataLoader(TensorDataset(x, y), batch_size=BATCH_SIZE, shuffle=True)
    return ReferenceMMoE(x.shape[1], y.shape[1]).fit_and_predict(batches, x_test, epoch_count, "32-true")


def run_optimized(x: Tensor, y: Tensor, x_test: Tensor, epoch_count: int) -> Tensor:
    """Train with one Linear layer for all experts, fused Adam, the data on the device, and bfloat16 on a GPU."""
    precision = "bf16-mixed" if DEVICE == "cuda" else "32-true"
    return OptimizedMMoE(x.shape[1], y.shape[1]).fit_and_predict(DeviceBatches(x, y), x_test, epoch_count, precision)


def run_deepctr(x: Tensor, y: Tensor, x_test: Tensor, epoch_count: int) -> Tensor:
    """Train DeepCTR-Torch's MMOE with fused Adam. Dropout is disabled, since its rate cannot be set per layer."""
    # Its import would otherwise ask PyPI for the latest version.
    sys.modules.setdefault("deepctr_torch.utils", types.SimpleNamespace(check_version=lambda version: None))
    from deepctr_torch.inputs import DenseFeat
    from deepctr_torch.models import MMOE

    def compute_masked_loss(output: Tensor, target: Tensor, reduction: str) -> Tensor:
        return (F.binary_cross_entropy(output, target.nan_to_num(), reduction="none") * ~target.isnan()).sum()

    sizes = {"expert_dnn_hidden_units": (HIDDEN_SIZE,), "gate_dnn_hidden_units": (), "tower_dnn_hidden_units": (64, 10)}
    columns = [DenseFeat("x", x.shape[1])]
    model = MMOE(columns, EXPERT_COUNT, **sizes, l2_reg_linear=0, l2_reg_embedding=0, init_std=0.02, device=DEVICE)
    model.compile(torch.optim.Adam(model.parameters(), lr=1e-3, fused=True), "binary_crossentropy")
    model.loss_func = [compute_masked_loss] * y.shape[1]
    model.fit({"x": x.numpy()}, y.numpy(), batch_size=BATCH_SIZE, epochs=epoch_count, verbose=0)
    return torch.from_numpy(model.predict({"x": x_test.numpy()})).logit(1e-12)
