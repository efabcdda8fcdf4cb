# Your own cohort: a participants table and a file for each scan. See docs/own-cohort.md.
defaults:
  - _self_
  - override /features@_global_.features: log_views
  - override /model@_global_.model: centralized_ridge

name: table
table: ???      # text, a spreadsheet, SPSS, Stata or Parquet; a list for several cohorts
files: ???      # a pattern such as series/*.tsv, an XCP-D or C-PAC directory, or a list of either
inputs: null    # several for each subject, as in 'data.inputs=[{files:rest/*.tsv},{features:thickness.tsv}]'
join: null      # tables with more columns for the same subjects, joined by ID, such as phenotype/wisc.tsv
one_cohort: false  # true if several tables are parts of one cohort
target: null    # the column to predict
positive: null  # the target's value, or list of values, that means a case
kind: null      # continuous, multiclass or binary, if the target's values are ambiguous
targets: null   # more columns to predict, as names or patterns: 'data.targets=[iq,score_*]'
auxiliary: null # likewise, columns to train on and not score
split_by: null  # a column whose values become tasks
tasks: null     # instead of target: a list of {name, column, kind, cases, controls, filter, auxiliary}
query: null     # the rows to use, as in 'data.query=Age > 5'

# Columns. null infers a column from its conventional names, and none declares that the table has no such column.
sheet: null     # of a spreadsheet that has several; a list reads them as one table, with a column called sheet
id: null        # if it has no conventional name
file_column: null  # each row's scan file, if the files' paths do not contain the IDs
site: null
cohort: null    # used as the site if there is no site column
group: null     # a family, whose rows stay in one fold
person: null    # the person of each visit; id_prefix is the ID without its suffix
age: null
sex: null
motion: null
male: null      # the sex column's code for male, if it holds numbers
covariates: null  # more columns to use like age and sex, as in 'data.covariates=[iq,medication]'
missing: null   # additional missing-value codes, as in 'data.missing=[999,-1]'
extremes: null  # outliers to accept as valid values

# Scans. Except for the atlas, these and the labels below take a list, with a value for each cohort.
atlas: null        # a table of the regions, a NIfTI parcellation, or the label in a pipeline's file names
layout: auto       # series or matrices; auto infers it from shape and symmetry
orientation: auto  # time_by_region or region_by_time
fisher_z: null     # true or false; null infers it from the matrices' values
weights: null      # true for streamline counts, z statistics and similar values, which are not transformed
triangle: null     # the order of a row of edges without a header: upper or lower, each row by row
region_columns: null  # the regions to read, counted from 1, as in 1-116
keep_columns: null    # columns that are regions although their names suggest otherwise, as in [GlobalSignal]
symmetrize: false  # true averages each matrix with its transpose, as for probabilistic tractography
censor_motion: null  # drop the volumes above this framewise displacement, in mm
variable: null     # the array to read from a .mat or .npz file that has several; a field is struct.field
stack_ids: null    # for one array of all subjects, or CONN: a file or variable of IDs, or table for the rows' order
stack_axis: null   # its subjects' axis, 0 or 2, if the shape is ambiguous
confounds: auto    # for NIfTI: none, simple, scrubbing or compcor; auto is simple if fMRIPrep's exist

# Regions
labels: null          # a table of the regions' names, and optionally their networks; see docs/networks.md
networks: null        # a NIfTI image of networks, such as Yeo's
network_labels: null  # a table of the names of that image's labels

# Labels in the files' names
pipeline: null  # xcpd or cpac
task: null
acq: null
space: null
reg: null
entities: null         # any other labels to select, as in 'data.entities={feature:Basic}'
ignore_entities: null  # labels that may differ between files, as in [site]
session: null   # null uses each subject's first
run: null       # null combines the session's runs
combine_sessions: false

# Thresholds
max_motion: null       # exclude subjects above this mean framewise displacement, in mm
min_minutes: null      # or with fewer minutes of scan after censoring
min_volumes: null      # or with fewer volumes
repetition_time: null  # seconds per volume, if the files do not record it
