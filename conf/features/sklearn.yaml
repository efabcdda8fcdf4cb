defaults:
  - pearson
  - _self_

name: sklearn
estimator: ???  # a transformer such as PCA, or a selector such as SelectKBest
parameters: null  # its keyword arguments, as in 'features.parameters={n_components:50}'
selector: null    # whether it selects columns by the labels; null infers it
