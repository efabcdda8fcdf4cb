# The 10 x 10-fold protocol.
defaults:
  - kfold
  - _self_

repeats: 10
