# @package _global_
# The MMoE paper's fine-tuning ablation: each fold trains its shared layers, then freezes it.
defaults:
  - mmoe
  - override /model: mmoe_finetune
