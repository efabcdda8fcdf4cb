data:
  name: simulated
  max_motion: null
  min_minutes: null
  min_volumes: null
  repetition_time: null
  target: null
  positive: null
  kind: null
  targets: null
  auxiliary: null
  split_by: null
  covariates: null
  missing: null
  extremes: null
  subjects: 48
  regions: 8
  volumes: 150
  sites: 4
  effect: 2.0
  site_effect: 0.2
  dead_fraction: 0.02
  seed: 0
  query: null
data_root: data
cache_dir: null
out: gcn
memory_gb: null
pretrained: null
features:
  name: pearson
  combat: false
  keep:
  - age
  - sex
  confounds: []
  covariates: []
model:
  name: gcn
  optimizer: adam
  learning_rate: 0.0001
  weight_decay: 0.0001
  momentum: 0.9
  scheduler: none
  mixup: 1.0
  task_weighting: equal
  task_weights: null
  batch_size: 16
  patience: null
  validation: 0.1
  batch_fits: auto
  dropout: 0.0
  hidden: 4
  layers: 2
  node_features: 2
  tower:
  - 4
  standardize: false
cv:
  name: kfold
  inner_folds: 2
  train_sizes: null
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
threshold: 0.5
coverage: 0.9
permutations: 0
stability: false
lesions: false
compare_single_task: false
subgroups: null
inner_score: false
align: name
check_resemblance: true
provenance:
  inputs: 9142c04ebf5fbc397fabbabde896eb5e29c0e09170c30db76e60404ff1f71e23
  versions:
    neuromtl: 0.2.0
    torch: 2.16.0
    lightning: 2.6.6
    torchmetrics: 1.9.0
    numpy: 2.5.5
    numba: 0.68.1
    pandas: 3.1.2
    scikit-learn: 1.10.0
    nilearn: 0.14.1
  device: cpu
  plan:
    memory: 3000000000.0
    chunks:
    - - 0
      - 1
      - 2
    - - 3
      - 4
  format: 4
