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
  loss_type: null  # one of TRL's, such as hinge or apo_zero, or a list of them to mix; null is sigmoid
  loss_weights: null  # one for each of that list; null is 1 for each
  discopop_tau: null  # the temperature of loss_type=discopop; null is 0.05
optim:
  lr: 1.0e-6
