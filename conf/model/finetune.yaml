defaults:
  - _network
  - _self_

name: finetune
dropout: 0.5
network: null  # for a pretrained run of model=torch, its class, as in my_file.py:MyNetwork
