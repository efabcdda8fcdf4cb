defaults:
  - _network
  - _self_
  - override /features@_global_.features: pearson

name: brain_transformer
layers: 2
heads: 4
feedforward: 1024
clusters: 100
hidden: 8  # features of each cluster
tower: [256, 32]
dropout: 0.1
standardize: false
learning_rate: 0.0001
weight_decay: 0.0001
batch_size: 16
mixup: 1.0
scheduler: cosine
