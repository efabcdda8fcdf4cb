# Optuna's TPE search for the best inner score. Needs the extra neuromtl[optuna].
defaults:
  - optuna

direction: maximize
n_trials: 20
n_jobs: 1              # trials proposed at a time
max_failure_rate: 1.0  # a failed trial does not end the search
sampler:
  seed: 0  # the same command then proposes the same trials, and reuses the finished trials in their directories
