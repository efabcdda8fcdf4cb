# @package _global_
# BrainNetCNN, a transformer, a GCN, meanMLP, PLE and MMoE, each tested against the default.
inner_score: false  # a fixed comparison, with no model selection
compare_jobs: true

hydra:
  sweeper:
    params:
      baseline: default,brainnetcnn,brain_transformer,gcn,mean_mlp,ple,mmoe
