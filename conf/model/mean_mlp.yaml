defaults:
  - _network
  - _self_
  - override /features@_global_.features: pearson

name: mean_mlp
hidden: 160
dropout: 0.49
volumes: null  # the window length; null is one that 90% of the training series reach
learning_rate: 0.005
batch_size: 32
