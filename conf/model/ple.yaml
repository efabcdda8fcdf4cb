defaults:
  - _network
  - _self_
  - override /features@_global_.features: log_span

name: ple
hidden: 128
layers: 2
experts: 1  # of each task, in each layer
shared_experts: 2
tower: [64]
dropout: 0.5
standardize: false
