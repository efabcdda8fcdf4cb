# @package _global_
# MMoE on autism, age, sex and IQ in ABIDE: a network to freeze, with experiment=finetune pretrained=RUN.
defaults:
  - override /data: abide_targets
  - override /features: log_span
  - override /model: mmoe
  - override /cv: kfold

trainer:
  max_epochs: 10
