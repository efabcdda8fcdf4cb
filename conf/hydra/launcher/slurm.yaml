# One SLURM job for each job of a sweep, or each shard. Needs the extra neuromtl[slurm].
defaults:
  - submitit_slurm

name: neuromtl
timeout_min: 240
cpus_per_task: 4
mem_gb: 16
max_num_timeout: 3  # a job that times out is requeued, and resumes from its finished chunks
