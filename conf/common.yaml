defaults:
  - _self_
  - override /hydra/job_logging: none
  - override /hydra/hydra_logging: default

cache_dir: null  # connectome cache; null is the user's cache directory
out: null        # run directory; null is a directory under runs/, named after the study

# neuromtl writes the run directory itself, after checking that it contains no other run.
hydra:
  output_subdir: null
  run:
    dir: .
  job:
    chdir: false
  # In a sweep, Hydra's default would print every library's INFO lines.
  hydra_logging:
    root:
      level: WARNING
    loggers:
      hydra:
        level: INFO
      hydra_plugins:
        level: INFO
