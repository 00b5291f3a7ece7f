# @package _global_
# Contrastive preference optimization, on pairs, with no reference.
defaults:
  - _loss
  - _self_
algo:
  name: cpo
  beta: 0.1
  label_smoothing: 0.0
  cpo_alpha: 1.0  # weight of the chosen side's likelihood
optim:
  lr: 1.0e-6
