# @package _global_
# Simple preference optimization, on pairs, with no reference.
defaults:
  - _loss
  - _self_
algo:
  name: simpo
  beta: 2.0
  simpo_gamma: 0.5  # the margin aimed at
  label_smoothing: 0.0
  cpo_alpha: 0.0  # weight of the chosen side's likelihood
optim:
  lr: 1.0e-6
