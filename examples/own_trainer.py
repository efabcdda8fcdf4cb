"""One fold of a multi-gate mixture of experts, under your own Trainer and callbacks."""

import lightning as L
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint

import neuromtl
from neuromtl.data.simulated import Simulated

torch.manual_seed(0)
cohort = Simulated(subjects=300, regions=16, effect=3).load()
data = neuromtl.CohortDataModule(cohort, batch_size=32, features="tangent", fold=0)

best = ModelCheckpoint(monitor="val/asd/auroc", mode="max")
trainer = L.Trainer(max_epochs=10, callbacks=[best, EarlyStopping("val/loss")], default_root_dir="runs/trainer")
trainer.fit(neuromtl.MMoEModule(experts=4, hidden=32, learning_rate=0.01), data)

module = neuromtl.MMoEModule.load_from_checkpoint(best.best_model_path)
(scores,) = trainer.test(module, data)
