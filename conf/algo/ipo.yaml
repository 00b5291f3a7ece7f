# @package _global_
# Identity preference optimization, on pairs, against a reference.
defaults:
  - _loss
  - _self_
algo:
  name: ipo
  beta: 0.1  # the margin aimed at is 1 / (2 beta)
optim:
  lr: 1.0e-6
