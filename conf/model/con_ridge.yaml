defaults:
  - ridge
  - _self_

name: con_ridge
