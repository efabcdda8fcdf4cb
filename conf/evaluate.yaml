defaults:
  - common
  - _self_
  # The saved model defines these; the groups exist so that a data config can override them.
  - features: null
  - model: null
  - data: null  # by default, the cohort that the run was trained on
  - experiment: null
  - override hydra/help: evaluate

run: null        # the run whose model to apply
network: null    # for a run of model=torch, its class, as my_file.py:MyNetwork
data_root: null  # null is the run's data_root if no data is named, and otherwise data/
align: name      # position accepts another atlas, by region coordinates
check_resemblance: true  # refuse scans that do not resemble the training scans
check_ranges: true       # refuse a target in another unit, and an age or motion far outside the training range
recalibrate: false  # fit the level, slope and intervals to these subjects, and save that model in out
permutations: 1000  # permutations of the labels within site, against the fixed predictions, for p-values
subgroups: null     # score these groups separately, as in 'subgroups=[sex,age,Handedness]'
seed: 0             # of the permutations, and of the folds of the covariate baseline and of recalibration
report: true        # write report.html and figures/

compare: null         # instead of run: [RUN_A,RUN_B,...], trained on the same folds; or another tool's TSV
metric: null          # what to compare; null is auroc or pearson_r
against_first: false  # true tests the first run against each other one, and not every pair
