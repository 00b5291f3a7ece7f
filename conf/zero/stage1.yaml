# Optimizer state is sharded over all ranks.
defaults:
  - _keys
  - _self_
stage: 1
