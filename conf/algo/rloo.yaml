# @package _global_
# REINFORCE with a leave-one-out baseline.
defaults:
  - _online
  - _self_
algo:
  name: rloo
  num_generations: 4
  beta: 0.05  # weight of the KL that is taken from the reward; at 0 no reference is loaded
  entropy_coef: null  # weight of a bonus for the mean entropy of the step's tokens; null is 0
  epsilon: 0.2  # the ratio is clipped below 1 - epsilon
  epsilon_high: null  # and above 1 + epsilon_high; null is epsilon
  normalize_advantages: false  # standardize advantages over the batch
optim:
  lr: ${demo:2.0e-5,1.0e-6}
