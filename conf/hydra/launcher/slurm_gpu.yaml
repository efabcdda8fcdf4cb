# The same with a GPU for each job.
defaults:
  - slurm

gpus_per_node: 1
