# @package _global_
# An ensemble of MMoEs on tangent views, projected on the training subjects' span.
defaults:
  - override /data: abide
  - override /features: tangent_span
  - override /model: mmoe
  - override /cv: repeated10

ensemble: 4
trainer:
  max_epochs: 10
