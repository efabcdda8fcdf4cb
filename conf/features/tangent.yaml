defaults:
  - pearson
  - _self_

name: tangent
shrinkage: 0.5         # towards the identity; a list is a grid for the inner folds
reference: arithmetic  # or geometric
span: false            # project on the training subjects' span, which makes a network far smaller
