defaults:
  - tangent
  - _self_

name: tangent_views
shrinkage: [0.25, 0.75]  # all are concatenated
diagonal: 0.03           # the variance of the matrices' diagonals, as a fraction of the edges'
magnitudes: 0.3          # and that of the edges' distances from the mean
