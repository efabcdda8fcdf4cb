# ABIDE I and ADHD-200 together (tasks asd and adhd).
name: abide_adhd200
align: position  # pair the nearest regions; map averages them; label pairs equal numbers, whose locations differ
target: null    # a column to predict instead of the diagnosis: age, motion, or any in the table
positive: null  # the target's value, or list of values, that means a case
kind: null      # continuous, multiclass or binary, if the target's values are ambiguous
targets: null   # more columns to predict, as names or patterns: 'data.targets=[iq,score_*]'
auxiliary: null # likewise, columns to train on and not score
split_by: null  # a column whose values become tasks: sex, site, or any in the table
query: null     # the rows to use, as in 'data.query=age < 18'
# These thresholds apply to both cohorts, which must both support them. data.abide.max_motion applies to ABIDE only.
max_motion: null       # exclude subjects above this mean framewise displacement, in mm
min_minutes: null      # or with fewer minutes of scan after censoring
min_volumes: null      # or with fewer volumes
repetition_time: null  # seconds per volume, if the files do not record it
covariates: null  # more columns to use like age and sex, as in 'data.covariates=[iq,medication]'
missing: null   # additional missing-value codes, as in 'data.missing=[999,-1]'
extremes: null  # outliers to accept as valid values
abide:           # the keys of data=abide
  atlas: cc200
  band_pass: true
  global_signal_regression: false
  download: auto
  inputs: null
  labels: null
  networks: null
  network_labels: null
  tasks: null
  query: null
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
adhd200:         # the keys of data=adhd200
  layout: auto
  labels: null
  networks: null
  network_labels: null
  tasks: null
  query: null
  max_motion: null
  min_minutes: null
  min_volumes: null
  repetition_time: null
  band_pass: true
  target: null
  positive: null
  kind: null
  targets: null
  auxiliary: null
  split_by: null
  covariates: null
  missing: null
  extremes: null
