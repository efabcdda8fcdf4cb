# For sparse models: one feature for each edge.
defaults:
  - log_views
  - _self_

magnitudes: 0.0
diagonal: 0.0
autocorrelation: 0.0
amplitude: 0.0
