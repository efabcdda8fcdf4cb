# Eq. 4 of Zhu, Li and Fan as printed, with their grid.
defaults:
  - centralized
  - _self_

penalty: paper
relative: false
gamma: [1000, 100, 10, 1, 0.1, 0.01, 0.001]
