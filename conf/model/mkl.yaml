defaults:
  - lasso
  - _self_

name: mkl
