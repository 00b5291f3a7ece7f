# @package _global_
# Direct preference optimization, on pairs, against a reference.
defaults:
  - _loss
  - _self_
algo:
  name: dpo
  beta: 0.1  # higher stays closer to the reference
  label_smoothing: 0.0  # the share of pairs thought to be the wrong way round
  rpo_alpha: 0.0  # weight of the chosen side's likelihood (RPO)
optim:
  lr: 1.0e-6
