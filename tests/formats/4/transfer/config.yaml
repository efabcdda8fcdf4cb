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
  auxiliary:
  - age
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
out: transfer
memory_gb: null
pretrained:
- ../f4src1
- ../f4src2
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
  sharing:
  - 0.0
  - 0.04
  - 0.25
  lending:
  - 0.0
  - 0.03
  solver: auto
cv:
  name: kfold
  inner_folds: 2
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
  inputs: 7bca5bbf973934e3ec4d7d8178826d48117f2d887d80b167c499f18c1cad767c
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
  format: 4
