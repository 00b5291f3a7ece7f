# @package _global_
# SAPO: a smooth gate on the ratio in place of a clip.
defaults:
  - _online
  - _self_
algo:
  name: sapo
  beta: 0.0  # weight of the KL to the reference; at 0 no reference is loaded
  use_bias_correction_kl: false  # multiply the KL by the importance ratio
  entropy_coef: 0.0  # weight of a bonus for the mean entropy of the step's tokens
  scale_rewards: group  # divide advantages by the deviation of the group, of the batch, or by none
  sapo_temperature_pos: 1.0  # how sharp the gate is where the advantage is positive
  sapo_temperature_neg: 1.05  # and elsewhere
optim:
  lr: ${demo:2.0e-5,1.0e-6}
