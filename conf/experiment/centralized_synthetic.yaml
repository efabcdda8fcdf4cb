# @package _global_
# Zhu, Li and Fan: centralized regression on their synthetic data, 20 x 10-fold.
defaults:
  - override /data: synthetic
  - override /features: pearson
  - override /model: centralized
  - override /cv: repeated20
