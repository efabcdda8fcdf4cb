defaults:
  - _network
  - _self_

name: shared_bottom
hidden: 400
tower: [64, 10]     # a list of lists is a grid
dropout: 0.5        # on the towers' first layer
standardize: false  # true gives each input zero mean and unit variance in the training set
