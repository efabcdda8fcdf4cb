data_root: data
cache_dir: null
out: centralized
data:
  name: simulated
  target: age
  positive: null
  split_by: sex
  subjects: 48
  regions: 8
  volumes: 150
  sites: 2
  effect: 2.0
  site_effect: 0.2
  dead_fraction: 0.02
  seed: 0
features:
  name: pearson
  combat: false
  keep:
  - age
  - sex
  confounds:
  - motion
  covariates: []
model:
  name: centralized
  gamma: 0.3
  relative: true
  standardize: true
  tolerance: 0.001
  max_steps: 5000
  penalty: squared
  coupling: 1.0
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
threshold: 0.5
permutations: 0
stability: true
dry_run: false
pretrained: null
align: name
memory_gb: null
always_inner: false
provenance:
  format: 1
  inputs: 130701048d9b5aa75dc336da7904e5979ba3df7406a9549a8b540b9a1647dfc9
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
      - 3
      - 4
