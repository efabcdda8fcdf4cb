# Several jobs at once on this machine. Needs the extra neuromtl[parallel].
defaults:
  - joblib

n_jobs: 2  # each uses up to memory_gb
