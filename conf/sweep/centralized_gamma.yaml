# @package _global_
# The score at each fixed gamma (the centralized paper's Figure 3).
hydra:
  sweeper:
    params:
      model.gamma: 0.9,0.7,0.5,0.35,0.25,0.17,0.11,0.06,0.03
