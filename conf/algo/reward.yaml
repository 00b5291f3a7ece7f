# @package _global_
# A reward model: one score, trained on pairs. A `margin` column is used if the rows have one.
defaults:
  - _loss
  - _self_
algo:
  name: reward
  center_rewards_coefficient: 0.0  # weight of a penalty that keeps the mean score near 0; 0.01 is usual
optim:
  lr: 1.0e-5
