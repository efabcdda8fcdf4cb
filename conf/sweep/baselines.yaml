# @package _global_
# CPM, logistic regression, an SVM, kernel ridge and partial correlations, each tested against the default.
inner_score: false  # a fixed comparison, with no model selection
compare_jobs: true

hydra:
  sweeper:
    params:
      baseline: default,cpm,logistic,svm,kernel_ridge,partial
