data:
  name: simulated
  max_motion: null
  min_minutes: null
  min_volumes: null
  repetition_time: null
  target: null
  positive: null
  split_by: null
  missing: null
  extremes: null
  subjects: 48
  regions: 8
  volumes: 150
  sites: 2
  effect: 2.0
  site_effect: 0.2
  dead_fraction: 0.02
  seed: 0
  query: null
data_root: data
cache_dir: null
out: cpm
memory_gb: null
pretrained: null
features:
  name: partial
  combat: false
  keep:
  - age
  - sex
  confounds: []
  covariates: []
  shrinkage: 0.35
model:
  name: cpm
  threshold: 0.2
  networks: both
cv:
  name: kfold
  inner_folds: 5
  train_sizes: null
  folds: 2
  repeats: 1
trainer:
  max_epochs: 20
  precision: 32
  accelerator: auto
  devices: 1
  gradient_clip_val: null
  enable_progress_bar: true
seed: 0
ensemble: 1
class_weight: none
calibrate: false
threshold: 0.5
permutations: 0
stability: false
lesions: false
subgroups: null
inner_score: false
align: name
check_resemblance: true
provenance:
  inputs: 10da6598b267377d38b4ada0201ba0cfe30d167c4b79c02ce946cd110411dd9b
  versions:
    neuromtl: 0.1.0
    torch: 2.13.0+cpu
    lightning: 2.6.6
    torchmetrics: 1.9.0
    numpy: 2.4.6
    pandas: 3.1.2
    scikit-learn: 1.9.1
    nilearn: 0.14.1
  device: cpu
  plan:
    memory: 3000000000.0
    chunks:
    - - 0
      - 1
      - 2
  format: 2
