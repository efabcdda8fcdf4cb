# The Philadelphia Neurodevelopmental Cohort (age in tasks Female and Male), anywhere below <data_root>/PNC.
name: pnc
# The labels in the files' names. null requires a single value in the files; otherwise the error lists the values.
pipeline: null  # xcpd or cpac
atlas: null     # such as 4S156Parcels or CC200
task: rest
acq: null       # such as singleband, which includes singlebandVARIANT*; none means the files without acq-
space: null
reg: null       # C-PAC's nuisance regression, such as 36Parameter
entities: null         # any other labels to select, as in 'data.entities={den:91k}'
ignore_entities: null  # labels that may differ between files, as in [acq]
session: null   # null uses each subject's first
run: null       # null combines the session's runs
layout: auto    # series or matrices; auto selects the series if any exist
inputs: null    # several for each subject, as in 'data.inputs=[{atlas:4S156Parcels},{atlas:Gordon}]'
table: null     # null finds study-PNC_desc-participants.tsv
qc_table: null  # null finds study-PNC_desc-functional_qc.tsv; none reads no QC table
qc_exclude: true  # exclude the runs that it flags with fmriExclude
query: null     # the rows to use, as in 'data.query=age < 18'
site: null      # these three columns are inferred from their conventional names, as for data=table
group: null
person: null
labels: null          # a table of the regions' names, and optionally their networks; see docs/networks.md
networks: null        # a NIfTI image of networks, such as Yeo's
network_labels: null  # a table of the names of that image's labels
target: age
positive: null  # the target's value, or list of values, that means a case
kind: null      # continuous, multiclass or binary, if the target's values are ambiguous
targets: null   # more columns to predict, as names or patterns: 'data.targets=[iq,score_*]'
auxiliary: null # likewise, columns to train on and not score
split_by: sex   # null pools the subjects in one task
combine_sessions: false  # true combines the runs of all sessions
censor_motion: null    # drop the volumes above this framewise displacement, in mm
max_motion: null       # exclude subjects above this mean framewise displacement, in mm
min_minutes: null      # or with fewer minutes of scan after censoring
min_volumes: null      # or with fewer volumes
repetition_time: null  # seconds per volume, if the files do not record it
covariates: null  # more columns to use like age and sex, as in 'data.covariates=[iq,medication]'
missing: null   # additional missing-value codes, as in 'data.missing=[999,-1]'
extremes: null  # outliers to accept as valid values
