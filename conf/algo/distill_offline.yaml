# @package _global_
# Distillation on the data's own completions.
defaults:
  - _loss
  - _self_
algo:
  name: distill_offline
  beta: 1.0  # of the generalised JSD: 1 is the reverse KL, and 0 the forward KL
optim:
  lr: 2.0e-5
