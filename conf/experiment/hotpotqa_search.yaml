# @package _global_
# GRPO on HotpotQA (Yang et al., 2018): the model searches a question's ten pages, and submits an answer that is scored
# by F1. It needs the extra vllm, and is sized for eight 80 GB GPUs. It has not been trained, and nothing in it is tuned.
defaults:
  - override /algo: grpo
  - override /env: tools
  - override /generation: vllm
  - override /zero: stage3
  - override /schedule: constant
model:
  path: Qwen/Qwen3-4B-Instruct-2507
data:
  path:
    - {path: hotpotqa/hotpot_qa, subset: distractor}
  eval_share: 0.005
  system_prompt: Search for each fact that you need, and then submit the answer.
  max_length: 8192
env:
  factory: framework_plugins.recipes.hotpotqa:Library
  max_turns: 8
  max_tokens: 2048
generation:
  max_new_tokens: 512
algo:
  num_generations: 8
optim:
  lr: 1.0e-6
schedule:
  warmup: 10
train:
  batch_size: 64
  steps: 300
eval:
  every: 50
  num_generations: 1
  temperature: 0
