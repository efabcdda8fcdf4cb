defaults:
  - pearson
  - _self_

name: partial
shrinkage: 0.35  # towards the identity, before the inverse
