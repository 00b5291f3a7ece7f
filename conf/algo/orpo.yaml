# @package _global_
# Odds-ratio preference optimization, on pairs, with no reference.
defaults:
  - _loss
  - _self_
algo:
  name: orpo
  beta: 0.1  # weight of the odds-ratio term
optim:
  lr: 5.0e-6
