defaults:
  - common
  - _self_
  - features: gbfs
  - model: mmoe
  - data: simulated  # after features and model, so that a data config can override them
  - cv: kfold
  - trainer: default
  - callbacks: none
  - logger: local
  - experiment: null
  - sweep: null
  - baseline: null  # features and a model together, for sweep=baselines and sweep=networks
  - override hydra/help: train

data_root: data  # the directory of the public cohorts
seed: 0
ensemble: 1         # seeds of a network to average
class_weight: none  # or balanced
calibrate: false    # fit a network's probabilities in inner folds; a linear model's always are
threshold: 0.5      # or balanced: the best for balanced accuracy, from inner folds
coverage: 0.9       # of each subject's prediction interval or set of classes, from inner folds
permutations: 0     # permutations of the labels within site, for p-values
stability: true     # also train on split halves, to measure whether their edge patterns agree
lesions: false      # also cross-validate without each network, and with it alone
compare_single_task: false  # also retrain each task alone, to measure its gain from the other tasks
subgroups: null     # also score these groups separately, as in 'subgroups=[sex,age,Handedness]'
dry_run: false   # read and check the cohort, then stop
debug: false     # also train two minibatches of one fold and print shapes; writes nothing
pretrained: null # a run to fine-tune with experiment=finetune, or a run or list of runs to borrow from
align: name      # position accepts another atlas, by region coordinates
check_resemblance: true  # refuse scans that do not resemble its training scans
memory_gb: null  # for one chunk of fits; null is 3 on a CPU and 80% of a GPU's free memory
report: true     # write report.html and figures/

inner_score: null  # run inner folds even with nothing to choose, to rank jobs by; null is true in a sweep
compare_jobs: false  # end a sweep with paired tests of its first job against each other one
shards: 1          # split one study into this many jobs: -m shards=4 'shard=range(4)'
shard: null        # the shard to run, from 0; null runs all unfinished work
chunk_folds: null  # the maximum number of folds trained and saved together; null is limited by memory

hydra:
  sweep:
    dir: ${sweep_folder:${out},${shards}}
    subdir: ${job_folder:${hydra.job.num}}
  callbacks:
    sweep:
      _target_: neuromtl.cli.sweeping.SweepStart
