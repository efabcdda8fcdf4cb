defaults:
  - pearson
  - _self_

name: log_views
shrinkage: [0.35]      # towards the identity, before the matrix logarithm; several are concatenated
scaled_volumes: true   # correlate series after scaling every volume to the same norm
# Each view's squared norm, as a fraction of the edges'. 0 omits it.
magnitudes: 0.3        # the edges' absolute values
diagonal: 0.01         # the logarithm's diagonal
autocorrelation: 0.01  # each region's, at lag 1
amplitude: 0.03        # each region's log SD
other_inputs: 0.4      # each of data.inputs after the first
span: false            # project on the training subjects' span, which makes a network far smaller
