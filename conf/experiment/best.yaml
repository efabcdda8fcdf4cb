# @package _global_
# The best pipeline on the panel of real targets, here on ABIDE: centralized ridge on log views, 10 x 10-fold.
defaults:
  - override /data: abide
  - override /features: log_views
  - override /model: centralized_ridge
  - override /cv: repeated10
