# ABIDE I (task asd), in <data_root>/ABIDE_pcp.
name: abide
atlas: cc200                     # or cc400, aal, dosenbach160, ez, ho, tt
band_pass: true
global_signal_regression: false
download: auto                   # auto: when absent; complete: also complete a partial copy; never
inputs: null    # several for each subject, as in 'data.inputs=[{atlas:cc200},{atlas:ho,band_pass:false}]'
labels: null          # a table of the regions' names, and optionally their networks; see docs/networks.md
networks: null        # a NIfTI image of networks, such as Yeo's
network_labels: null  # a table of the names of that image's labels
target: null    # a column to predict instead of the diagnosis: age, motion, or any in the table
positive: null  # the target's value, or list of values, that means a case
kind: null      # continuous, multiclass or binary, if the target's values are ambiguous
targets: null   # more columns to predict, as names or patterns: 'data.targets=[iq,score_*]'
auxiliary: null # likewise, columns to train on and not score
split_by: null  # a column whose values become tasks: sex, site, or any in the table
tasks: null     # instead of target: a list of {name, column, kind, cases, controls, filter, auxiliary}
query: null     # the rows to use, as in 'data.query=site != NYU and age < 18'
max_motion: null       # exclude subjects above this mean framewise displacement, in mm
min_minutes: null      # or with fewer minutes of scan after censoring
min_volumes: null      # or with fewer volumes
repetition_time: null  # seconds per volume, if the files do not record it
covariates: null  # more columns to use like age and sex, as in 'data.covariates=[iq,medication]'
missing: null   # additional missing-value codes, as in 'data.missing=[999,-1]'
extremes: null  # outliers to accept as valid values
