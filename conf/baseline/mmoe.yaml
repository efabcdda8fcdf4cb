# @package _global_
defaults:
  - override /features: log_span
  - override /model: mmoe
