# @package _global_
# The three networks of the MMoE paper, with and without GBFS.
inner_score: false  # a fixed comparison, with no model selection

hydra:
  sweeper:
    params:
      features: gbfs,pearson
      model: mmoe,shared_bottom,single_task
