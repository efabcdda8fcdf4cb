data:
  name: table
  pipeline: null
  atlas: null
  task: null
  acq: null
  space: null
  reg: null
  session: null
  run: null
  layout: auto
  combine_sessions: false
  orientation: auto
  fisher_z: null
  weights: null
  triangle: null
  region_columns: null
  variable: null
  stack_ids: null
  stack_axis: null
  confounds: auto
  sheet: null
  id: null
  site: null
  cohort: null
  group: null
  age: null
  sex: null
  male: null
  motion: null
  missing: null
  extremes: null
  one_cohort: false
  query: null
  labels: null
  networks: null
  network_labels: null
  max_motion: null
  min_minutes: null
  min_volumes: null
  repetition_time: null
  target: null
  positive: null
  split_by: null
  inputs: null
  tasks:
  - name: null
    column: dx
    kind: null
    cases: null
    controls: null
    classes: null
    filter: null
  - name: null
    column: age
    kind: null
    cases: null
    controls: null
    classes: null
    filter: null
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
  inputs: 185f5d3724e0e774822f4d1f3ab1cd364e7e53724febb8d9e1002c8d559dff6e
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
