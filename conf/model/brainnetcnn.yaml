defaults:
  - _network
  - _self_
  - override /features@_global_.features: pearson

name: brainnetcnn
channels: [32, 64]  # of the edge-to-edge layers
hidden: 256
tower: [128, 30]
dropout: 0.5
standardize: false
learning_rate: 0.0001
weight_decay: 0.0001
batch_size: 16
mixup: 1.0
scheduler: cosine
