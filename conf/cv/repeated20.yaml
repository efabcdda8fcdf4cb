# The 20 x 10-fold protocol.
defaults:
  - kfold
  - _self_

repeats: 20
