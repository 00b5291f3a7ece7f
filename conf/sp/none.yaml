# Data parallelism only.
defaults:
  - _keys
  - _self_
name: none
