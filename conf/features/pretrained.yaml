defaults:
  - pearson
  - _self_

# The features of the run that pretrained= names, frozen.
name: pretrained
