defaults:
  - lasso
  - _self_

name: mix_lasso
