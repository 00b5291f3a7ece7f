# Optimizer state, gradients and weights are sharded over all ranks.
defaults:
  - _keys
  - _self_
stage: 3
