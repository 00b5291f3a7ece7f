# Optimizer state and gradients are sharded over all ranks.
defaults:
  - _keys
  - _self_
stage: 2
