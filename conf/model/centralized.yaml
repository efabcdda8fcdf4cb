defaults:
  - lasso
  - _self_

name: centralized
penalty: squared  # or paper
gamma: [0.7, 0.5, 0.35, 0.25, 0.17, 0.11, 0.06]
coupling: null    # null is [0, 0.1, 1, 10] times a task's subjects for squared, and 1 for paper
path_end: 0.03    # with more features than subjects, the minimum relative gamma x relative residual; 0 stops at the floor
