# @package _global_
# Sequence likelihood calibration, on pairs, with no reference.
defaults:
  - _loss
  - _self_
algo:
  name: slic
  delta: 1.0  # the margin aimed at
  likelihood_weight: 0.1
optim:
  lr: 1.0e-6
