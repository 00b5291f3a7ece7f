# @package _global_
# DPO on your own pairs of up to 128k tokens: give data.path. Each pack is spread over all ranks, and a pair's prompt is
# computed once.
defaults:
  - override /algo: dpo
  - override /sp: zigzag
  - override /zero: stage3
model:
  path: Qwen/Qwen2.5-7B-Instruct
  config_overrides:  # the model's own context is 32k; remove this for a model that is already long
    max_position_embeddings: 131072
    rope_parameters: {rope_type: yarn, factor: 4.0, original_max_position_embeddings: 32768}
data:
  path: []  # yours
  max_length: 131072
algo:
  beta: 0.1
  rpo_alpha: 0.1  # keeps the chosen answers likely
optim:
  lr: 5.0e-7
schedule:
  warmup: 0.05
train:
  batch_size: 16
