# @package _global_
defaults:
  - override /features: log_views
  - override /model: centralized_ridge
