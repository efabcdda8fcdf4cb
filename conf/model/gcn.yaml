defaults:
  - _network
  - _self_
  - override /features@_global_.features: pearson

name: gcn
hidden: 360
layers: 2
node_features: 8
tower: [256, 32]
dropout: 0.0
standardize: false
learning_rate: 0.0001
weight_decay: 0.0001
batch_size: 16
mixup: 1.0
