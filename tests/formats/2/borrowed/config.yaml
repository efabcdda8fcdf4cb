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
out: borrowed
memory_gb: null
pretrained: earlier
features:
  name: log_views
  combat: false
  keep:
  - age
  - sex
  confounds: []
  covariates: []
  shrinkage:
  - 0.35
  scaled_volumes: true
  magnitudes: 0.3
  diagonal: 0.01
  autocorrelation: 0.01
  amplitude: 0.03
  other_inputs: 0.4
  span: false
model:
  name: centralized_ridge
  alpha:
  - 0.015
  - 0.06
  - 0.25
  - 0.5
  - 1.0
  - 4.0
  - 16.0
  coupling:
  - 0.0
  - 0.5
  - 0.85
  - 1.0
  lending:
  - 0.0
  - 0.03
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
  inputs: aaad199436ab4b16dd17ad109914bf0c1c76a3d824838531c6d2f71a3c5f74fb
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
