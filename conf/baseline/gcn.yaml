# @package _global_
defaults:
  - override /features: pearson
  - override /model: gcn
