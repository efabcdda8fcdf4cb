# All shards at once on this machine, shard N with trainer.devices=[N]. Needs the extra neuromtl[parallel].
defaults:
  - joblib

n_jobs: ${shards}
batch_size: 1
