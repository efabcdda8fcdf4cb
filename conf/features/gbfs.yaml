defaults:
  - pearson
  - _self_

name: gbfs
alpha: 4.0     # SDs from a group's mean edge at which an edge is extreme
neighbours: 6  # nearest regions added at each end of a seed (the paper's K)
