# @package _global_
# CISPO: REINFORCE with a capped importance weight, so that no token loses its gradient.
defaults:
  - _online
  - _self_
algo:
  name: cispo
  beta: 0.0  # weight of the KL to the reference; at 0 no reference is loaded
  use_bias_correction_kl: false  # multiply the KL by the importance ratio
  entropy_coef: 0.0  # weight of a bonus for the mean entropy of the step's tokens
  scale_rewards: group  # divide advantages by the deviation of the group, of the batch, or by none
  epsilon_high: 5.0  # the cap itself, as in TRL
optim:
  lr: ${demo:2.0e-5,1.0e-6}
