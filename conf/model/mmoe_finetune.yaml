defaults:
  - mmoe
  - _self_

name: mmoe_finetune
tuning_epochs: 5  # for the towers, after trainer.max_epochs for the whole network
