defaults:
  - lasso
  - _self_

name: con_lasso
