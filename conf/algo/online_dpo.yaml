# @package _global_
# DPO on each prompt's best and worst sample.
defaults:
  - _online
  - _self_
algo:
  name: online_dpo
  num_generations: 2
  beta: 0.1  # higher stays closer to the reference
optim:
  lr: ${demo:2.0e-5,1.0e-6}
