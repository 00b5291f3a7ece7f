# @package _global_
# DAPO: a higher upper clip, a mean over tokens, dynamic sampling and over-length shaping.
defaults:
  - _online
  - _self_
algo:
  name: dapo
  beta: 0.0  # weight of the KL to the reference; at 0 no reference is loaded
  use_bias_correction_kl: false  # multiply the KL by the importance ratio
  entropy_coef: null  # weight of a bonus for the mean entropy of the step's tokens; null is 0
  epsilon: 0.2  # the ratio is clipped below 1 - epsilon
  epsilon_high: 0.28  # and above 1 + epsilon_high; null is epsilon
  scale_rewards: group  # divide advantages by the deviation of the group, of the batch, or by none
  mask_truncated_completions: ${demo:false,true}
  soft_punish_cache: 0.2
  dynamic_sampling_rounds: 3
optim:
  lr: ${demo:2.0e-5,1.0e-6}
