# Two simulated case-control studies, asd and adhd, with planted edges. Needs no files.
name: simulated
subjects: 400        # half in each study, and half of those are cases
regions: 40
volumes: 150
sites: 4
effect: 2.0          # cases' liability above controls', in SDs; 0 is no signal
site_effect: 0.2     # strength of the site-specific signal
dead_fraction: 0.02  # fraction of subjects with a dead region
seed: 0              # samples other subjects from the same population
target: null    # a column to predict instead of the diagnosis: age, motion, or any in the table
positive: null  # the target's value, or list of values, that means a case
kind: null      # continuous, multiclass or binary, if the target's values are ambiguous
targets: null   # more columns to predict, as names or patterns: 'data.targets=[iq,score_*]'
auxiliary: null # likewise, columns to train on and not score
split_by: null  # a column whose values become tasks: sex, site, or any in the table
query: null     # the rows to use, as in 'data.query=age < 18'
max_motion: null       # exclude subjects above this mean framewise displacement, in mm
min_minutes: null      # or with fewer minutes of scan after censoring
min_volumes: null      # or with fewer volumes
repetition_time: null  # seconds per volume, if the files do not record it
covariates: null  # more columns to use like age and sex, as in 'data.covariates=[iq,medication]'
missing: null   # additional missing-value codes, as in 'data.missing=[999,-1]'
extremes: null  # outliers to accept as valid values
