# @package _global_
# Group sequence policy optimization: one ratio for each sequence.
defaults:
  - _online
  - _self_
algo:
  name: gspo
  beta: 0.0  # weight of the KL to the reference; at 0 no reference is loaded
  use_bias_correction_kl: false  # multiply the KL by the importance ratio
  entropy_coef: null  # weight of a bonus for the mean entropy of the step's tokens; null is 0
  epsilon: 3.0e-4  # the ratio is clipped below 1 - epsilon
  epsilon_high: 4.0e-4  # and above 1 + epsilon_high; null is epsilon
  scale_rewards: group  # divide advantages by the deviation of the group, of the batch, or by none
optim:
  lr: ${demo:2.0e-5,1.0e-6}
