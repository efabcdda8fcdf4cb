# @package _global_
# A Bayesian search over the network's size and training.
defaults:
  - override /hydra/sweeper: bayesian

hydra:
  sweeper:
    params:
      model.experts: range(2, 9)  # 2 to 8
      model.dropout: interval(0.0, 0.7)
      model.learning_rate: tag(log, interval(0.0001, 0.01))
