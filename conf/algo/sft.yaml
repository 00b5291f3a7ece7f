# @package _global_
# Supervised fine-tuning.
defaults:
  - _loss
  - _self_
algo:
  name: sft
  completion_only_loss: true  # false trains on the prompt too
optim:
  lr: 2.0e-5
