# @package _global_
# DAPO (Yu et al., 2025) on its own competition problems, scaled down to a 7B model on eight 80 GB GPUs.
# It needs the extras vllm and math.
defaults:
  - override /algo: dapo
  - override /generation: vllm
  - override /zero: stage3
  - override /schedule: constant
model:
  path: Qwen/Qwen2.5-7B-Instruct
data:
  path:
    - {path: open-r1/DAPO-Math-17k-Processed, subset: en}
  system_prompt: Work through the problem step by step, and put the final answer in \boxed{}.
  max_length: 10240
generation:
  max_new_tokens: 8192
reward:
  functions: [math]
  sample_timeout_seconds: 30  # an answer that the checker chokes on is left unscored
algo:
  num_generations: 16
  steps_per_generation: 4
  soft_punish_cache: 2048
optim:
  lr: 1.0e-6
schedule:
  warmup: 20
train:
  batch_size: 32
  steps: 1000
