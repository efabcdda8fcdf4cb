data_root: data
cache_dir: null
out: ridge
data:
  name: simulated
  target: null
  positive: null
  split_by: null
  subjects: 48
  regions: 8
  volumes: 150
  sites: 2
  effect: 2.0
  site_effect: 0.2
  dead_fraction: 0.02
  seed: 0
features:
  name: tangent_views
  combat: true
  keep:
  - age
  - sex
  confounds: []
  covariates:
  - age
  - site
  shrinkage:
  - 0.25
  - 0.75
  reference: arithmetic
  span: false
  diagonal: 0.03
  magnitudes: 0.3
model:
  name: ridge
  standardize: false
  alpha:
  - 0.3
  - 3.0
cv:
  name: kfold
  inner_folds: 2
  folds: 2
  repeats: 1
trainer:
  max_epochs: 2
  precision: 32
  accelerator: auto
  devices: 1
  gradient_clip_val: null
  enable_progress_bar: true
seed: 0
ensemble: 1
class_weight: none
calibrate: false
threshold: balanced
permutations: 0
stability: true
dry_run: false
pretrained: null
align: name
memory_gb: null
always_inner: false
provenance:
  format: 1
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
