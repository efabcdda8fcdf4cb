# @package _global_
defaults:
  - override /features: partial
  - override /model: centralized_ridge
