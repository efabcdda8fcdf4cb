# @package _global_
# The seven methods of the centralized paper on one cohort (its Table 4).
inner_score: false  # a fixed comparison, with no model selection

hydra:
  sweeper:
    params:
      model: regression,lasso,con_regression,con_lasso,mix_lasso,mkl,centralized
