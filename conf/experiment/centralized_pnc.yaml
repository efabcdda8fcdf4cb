# @package _global_
# Zhu, Li and Fan: centralized regression of age by sex on PNC, 20 x 10-fold.
defaults:
  - override /data: pnc
  - override /features: pearson
  - override /model: centralized
  - override /cv: repeated20
