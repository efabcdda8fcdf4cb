# @package _global_
# Huang, Liu and Tan: MMoE with GBFS on ABIDE and ADHD-200, 10 x 10-fold.
defaults:
  - override /data: abide_adhd200
  - override /features: gbfs
  - override /model: mmoe
  - override /cv: repeated10
