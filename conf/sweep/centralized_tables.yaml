# @package _global_
# The centralized paper's seven methods on its four synthetic data sets (Tables 1 to 3).
defaults:
  - centralized_baselines
  - _self_

hydra:
  sweeper:
    params:
      data.dataset: 1,2,3,4
