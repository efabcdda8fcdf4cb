defaults:
  - _network
  - _self_
  - override /features@_global_.features: pearson

name: torch
network: ???        # an nn.Module class, as my_file.py:MyNetwork or my_package.module:MyNetwork
input: vector       # or matrix, series
parameters: null    # its keyword arguments, as in 'model.parameters={hidden:[16,64]}'; a list is a grid
module: null        # a subclass of NetworkModule with another loss, named like network
standardize: false  # true gives each feature zero mean and unit variance in the training set
volumes: null       # the window length for input=series; null is one that 90% of the training series reach
