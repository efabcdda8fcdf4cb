# @package _global_
# New outputs on the frozen bottom of pretrained=RUN, for the cohort that data= names.
defaults:
  - override /features: pretrained
  - override /model: finetune
